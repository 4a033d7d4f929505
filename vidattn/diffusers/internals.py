"""Every use of an attribute that diffusers keeps private. Check this file first when diffusers changes."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

# Where a model's forward may be, innermost first. Offloading puts it aside, and brings it back after each video.
FORWARDS = "_old_forward", "forward"


def _of_stock(name: str) -> property:
    """Returns a property that reads and writes the attribute `name` of `self.stock`."""
    return property(lambda self: getattr(self.stock, name), lambda self, value: setattr(self.stock, name, value))


class StockSettings:
    """Passes what diffusers sets on a wrapper to its `stock` processor, so that it still holds after `remove`."""

    _attention_backend = _of_stock("_attention_backend")
    _parallel_config = _of_stock("_parallel_config")


def local_copy(processor: Any) -> Any:
    """Returns a shallow copy of a processor that attends to this rank's tokens alone."""
    local = copy.copy(processor)
    local._parallel_config = None
    return local


def native_view(processor: Any) -> Any:
    """Returns a processor that shares this one's attributes, but calls SDPA on this rank's tokens."""
    if not (hasattr(processor, "_attention_backend") or hasattr(processor, "_parallel_config")):
        return processor
    kind: type = type(processor)
    view: Any = object.__new__(_native_class(kind))
    object.__setattr__(view, "__dict__", vars(processor))
    return view


@functools.cache
def _native_class(stock: type) -> type:
    fixed = {"_attention_backend": AttentionBackendName.NATIVE, "_parallel_config": None}
    return type(stock.__name__, (stock,), {name: _constant(value) for name, value in fixed.items()})


def _constant(value: Any) -> property:
    return property(lambda self: value)


def chosen_backend(processor: Any) -> str | None:
    """Returns the back end that the user chose for a processor, or None if that is plain SDPA or it has no choice."""
    if not hasattr(processor, "_attention_backend"):
        return None
    backend = processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0]
    return None if backend == AttentionBackendName.NATIVE else backend


def unfused_processors(model: nn.Module) -> dict[str, Any]:
    """Returns the processors that fusing the projections has put aside, by name. Unfusing restores them."""
    return getattr(model, "original_attn_processors", None) or {}


def has_cache(model: nn.Module) -> bool:
    """Tells whether a hook of the model keeps state between forwards, as those of `enable_cache` do."""
    registries = (getattr(module, "_diffusers_hook", None) for module in model.modules())
    return any(hook._is_stateful for registry in registries if registry for hook in registry.hooks.values())


def context_parallel_config(model: nn.Module) -> Any:
    """Returns the model's `ContextParallelConfig`, or None if context parallelism is off."""
    return getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None)


def is_parallel(model: nn.Module) -> bool:
    """Tells whether `enable_parallelism` has split the model's tokens or heads among ranks."""
    return getattr(model, "_parallel_config", None) is not None


def has_context_parallel_plan(model: nn.Module) -> bool:
    """Tells whether the model's class says how to split its tokens among ranks."""
    return getattr(model, "_cp_plan", None) is not None


def split_hook(module: Any, path: str) -> Any:
    """Returns diffusers' hook that splits the inputs or outputs of the module at `path`, if it has one."""
    registry = getattr(module, "_diffusers_hook", None)
    return None if registry is None else registry.get_hook(f"cp_input---{path}")


def meshes(config: Any) -> tuple[DeviceMesh, DeviceMesh, DeviceMesh]:
    """Returns the meshes of a `ContextParallelConfig`: for Ulysses, for the ring, and of both together."""
    return config._ulysses_mesh, config._ring_mesh, config._flattened_mesh


def execution_device(pipe: Any) -> torch.device:
    """Returns the device that a pipeline computes on, which under offloading is not where its weights rest."""
    return torch.device(getattr(pipe, "_execution_device", "cpu"))


def onload_device(layer: nn.Module) -> torch.device | None:
    """Returns the device that a layer computes on, if its own modules are offloaded one by one."""
    for module in layer.modules():
        hook: Any = getattr(module, "_hf_hook", None)
        if getattr(hook, "offload", False):
            return torch.device(hook.execution_device)
        registry = getattr(module, "_diffusers_hook", None)
        if (hook := registry and registry.get_hook("group_offloading")) is not None:
            return torch.device(hook.group.onload_device)
    return None


@contextlib.contextmanager
def progress_bar_hidden(pipe: Any) -> Iterator[None]:
    """Hides a pipeline's progress bar, and then restores its settings."""
    own = vars(pipe).get("_progress_bar_config")
    pipe._progress_bar_config = {"disable": True}
    try:
        yield
    finally:
        del pipe._progress_bar_config
        if own is not None:
            pipe._progress_bar_config = own
