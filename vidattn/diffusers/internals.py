"""Every use of an attribute that diffusers keeps private. Check this file first when diffusers changes.

Objects are found by their public classes where they can be. If a name is gone, only the feature that needs it raises.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from vidattn.config.tensor_files import read_tensor
from vidattn.diffusers.extra import LazyModule, is_a

diffusers, attention_dispatch = LazyModule("diffusers"), LazyModule("diffusers.models.attention_dispatch")

ACTIVE_BACKEND = "active"  # Stands for whichever back end diffusers' dispatcher picks by itself.

# Where a model's forward may be, innermost first. Offloading puts it aside, and brings it back after each video.
FORWARDS = "_old_forward", "forward"

H3_ROPE = "_apply_rotary_emb"  # MiniMax H3's function, in its module. Without it, that model runs the stock norm.


def _changed(feature: str, name: str) -> ValueError:
    return ValueError(
        f"vidattn needs {name} for {feature}, and diffusers {diffusers.__version__} has changed that private name. "
        "Upgrade vidattn, or install an earlier diffusers."
    )


def _required(owner: object, name: str, feature: str) -> Any:
    if not hasattr(owner, name):
        raise _changed(feature, f"{type(owner).__name__}.{name}")
    return getattr(owner, name)


def _hooks(module: nn.Module) -> dict[str, Any]:
    """Returns diffusers' hooks on a module, by name."""
    return next((value.hooks for value in vars(module).values() if is_a(value, "diffusers.hooks.HookRegistry")), {})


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
    fixed = {"_attention_backend": diffusers.AttentionBackendName.NATIVE, "_parallel_config": None}
    return type(stock.__name__, (stock,), {name: _constant(value) for name, value in fixed.items()})


def _constant(value: Any) -> property:
    return property(lambda self: value)


def chosen_backend(processor: Any) -> str | None:
    """Returns the back end that the user chose for a processor, or None if that is plain SDPA or it has no choice."""
    if not hasattr(processor, "_attention_backend"):
        return None
    registry = getattr(attention_dispatch, "_AttentionBackendRegistry", None)
    active = getattr(registry, "get_active_backend", lambda: [ACTIVE_BACKEND])
    backend = processor._attention_backend or active()[0]
    return None if backend == diffusers.AttentionBackendName.NATIVE else backend


def unfused_processors(model: nn.Module) -> dict[str, Any]:
    """Returns the processors that fusing the projections has put aside, by name. Unfusing restores them."""
    return getattr(model, "original_attn_processors", None) or {}


def has_cache(model: nn.Module) -> bool:
    """Tells whether a hook of the model keeps state between forwards, as those of `enable_cache` do."""
    hooks = (hook for module in model.modules() for hook in _hooks(module).values())
    return any(_required(hook, "_is_stateful", "telling whether a cache is enabled") for hook in hooks)


def _parallel_config_of(model: nn.Module) -> Any:
    return next((value for value in vars(model).values() if is_a(value, "diffusers.ParallelConfig")), None)


def context_parallel_config(model: nn.Module) -> Any:
    """Returns the model's `ContextParallelConfig`, or None if context parallelism is off."""
    return getattr(_parallel_config_of(model), "context_parallel_config", None)


def is_parallel(model: nn.Module) -> bool:
    """Tells whether `enable_parallelism` has split the model's tokens or heads among ranks."""
    return _parallel_config_of(model) is not None


def check_exchange_can_be_left_out(model: nn.Module) -> None:
    """Refuses a diffusers whose processors would exchange tokens among the ranks although `native_view` is used."""
    if "_parallel_config" not in vars(model):
        raise _changed("context parallelism", "_parallel_config")


def has_context_parallel_plan(model: nn.Module) -> bool:
    """Tells whether the model's class says how to split its tokens among ranks."""
    return getattr(model, "_cp_plan", None) is not None


def enable_context_parallelism_on_cpu(model: Any, config: Any) -> None:
    """Does the work of `enable_parallelism`, which divides by the number of accelerators. `config` has a mesh."""
    split, whole = _required(model, "_apply_context_parallel", "ranks on a CPU"), diffusers.ParallelConfig(config)
    whole.setup(torch.distributed.get_rank(), config.mesh.size(), torch.device("cpu"), mesh=config.mesh)
    model._parallel_config = whole
    split(whole)


def split_hook(module: Any, path: str) -> Any:
    """Returns diffusers' hook that splits the inputs or outputs of the module at `path`, if it has one."""
    return _hooks(module).get(f"cp_input---{path}")


def meshes(config: Any) -> tuple[DeviceMesh, DeviceMesh, DeviceMesh]:
    """Returns the meshes of a `ContextParallelConfig`: for Ulysses, for the ring, and of both together."""
    get = functools.partial(_required, config, feature="context parallelism")
    return get("_ulysses_mesh"), get("_ring_mesh"), get("_flattened_mesh")


def execution_device(pipe: Any) -> torch.device:
    """Returns the device that a pipeline computes on, which under offloading is not where its weights rest."""
    if is_a(pipe, "diffusers.DiffusionPipeline"):
        return torch.device(_required(pipe, "_execution_device", "tuning"))
    return torch.device(getattr(pipe, "_execution_device", "cpu"))


def supports_checkpointing(model: nn.Module) -> bool:
    return _required(model, "_supports_gradient_checkpointing", "fine-tuning")


def loaded_from(model: Any) -> str | None:
    """Returns the folder or the hub name that `from_pretrained` was given for a model."""
    source = model.config.get("_name_or_path") if is_a(model, "diffusers.ModelMixin") else None
    return str(source) if source else None


def note_origin(model: Any, folder: str) -> None:
    """Notes a model's folder, as `from_pretrained` does."""
    model.register_to_config(_name_or_path=folder)


def check_origin_is_noted(model: nn.Module) -> None:
    """Refuses a diffusers in which `loaded_from` would take every model for one that came from no file."""
    if not is_a(model, "diffusers.ModelMixin"):
        return
    if "_name_or_path" not in getattr(diffusers.ModelMixin, "_automatically_saved_args", ["_name_or_path"]):
        raise _changed("finding a model's files, when apply is given no config or no weights", "_name_or_path")


def _accelerate_hooks(module: nn.Module) -> list[Any]:
    """Returns the hooks with which accelerate keeps a module's tensors on the meta device."""
    hook = getattr(module, "_hf_hook", None)
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def _offload_groups(module: nn.Module) -> list[Any]:
    """Returns the groups that diffusers' group offloading moves at a module."""
    hooks = (hook for name, hook in _hooks(module).items() if name == "group_offloading" or hasattr(hook, "group"))
    return [_required(hook, "group", "variants' weights under group offloading") for hook in hooks]


def onload_device(layer: nn.Module) -> torch.device | None:
    """Returns the device that a layer computes on, if its own modules are offloaded one by one."""
    for module in layer.modules():
        for hook in _accelerate_hooks(module):
            return torch.device(hook.execution_device)
        for group in _offload_groups(module):
            return torch.device(group.onload_device)
    return None


def offloaded_tensors(modules: Sequence[nn.Module]) -> dict[Tensor, Callable[[], Tensor] | None]:
    """Returns the tensors that an offload moves, each with a function that reads its values if it holds none itself."""
    found: dict[Tensor, Callable[[], Tensor] | None] = {}
    for module in modules:
        for hook in _accelerate_hooks(module):
            for name, x in (*module.named_parameters(), *module.named_buffers()):
                if x.is_meta and (hook.place_submodules or "." not in name):
                    found[x] = functools.partial(hook.weights_map.__getitem__, name)
    for group in {group: None for module in modules for group in _offload_groups(module)}:
        get = functools.partial(_required, group, feature="variants' weights under group offloading")
        if get("offload_to_disk_path") is not None:  # Its tensors hold uninitialised memory.
            file = Path(get("safetensors_file_path"))
            found |= {x: functools.partial(read_tensor, file, key) for x, key in get("tensor_to_key").items()}
        else:
            found |= dict.fromkeys(get("cpu_param_dict"))
    return found


def join_offload_groups(model: nn.Module, tensors: Mapping[nn.Module, Sequence[Tensor]]) -> None:
    """Lets each layer's tensors be used in a group that listed its own before they came."""
    for group in {group: None for module in model.modules() for group in _offload_groups(module)}:
        for x in (x for root in group.modules for layer in root.modules() for x in tensors.get(layer, ())):
            if group.offload_to_disk_path is not None and x not in group.tensor_to_key:
                x.data = x.data.to(group.onload_device)
            elif group.cpu_param_dict and x not in group.cpu_param_dict:
                x.data = group.cpu_param_dict[x] = x.data.cpu()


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
