"""Reads and writes the true values of a variant's tensors, whatever has offloaded, sharded or wrapped them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vidattn.diffusers import internals

_ADAPTED = ".base_layer."  # PEFT keeps a layer that it adapts under this name.
_SAMPLE = 1024  # values


class StockSample(NamedTuple):
    """The first values of one of a model's own weights, by which it can be told from others."""

    name: str
    values: Tensor | None  # bf16, on the CPU, or None if they cannot be read whole


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Returns a module's parameters and buffers, by the names that they had before any adapter wrapped them."""
    state = module.state_dict(keep_vars=True)
    return {path.replace(_ADAPTED, "."): x for path, x in state.items() if isinstance(x, Tensor)}


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "full_tensor")


def is_quantised(x: Tensor) -> bool:
    """Tells whether a tensor has 8 bits or a class of its own. Only a buffer may hold integers by design."""
    local: Any = x.to_local() if is_sharded(x) else x  # type: ignore[attr-defined]
    is_narrow = x.element_size() == 1 if x.is_floating_point() else isinstance(x, nn.Parameter) and not x.is_complex()
    return is_narrow or type(local) not in (Tensor, nn.Parameter)


class Values:
    """Access to the tensors in some modules: a model, and those that are set aside from it."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        modules = [module for root in roots for module in root.modules()]
        for module in modules:
            if hasattr(module, "reshard") and hasattr(module, "unshard"):
                module.reshard()  # type: ignore[operator]  # After a forward, FSDP2 may hold a copy in 16 bits.
        self.offloaded = internals.offloaded_tensors(modules)

    def is_in_place(self, x: Tensor) -> bool:
        """Tells whether a tensor holds its values itself, at full precision."""
        return self.offloaded.get(x) is None and not x.is_meta and not is_quantised(x)

    def local(self, x: Tensor) -> Tensor | None:
        """Returns this rank's part of a tensor's values, or None if they cannot be had."""
        if (read := self.offloaded.get(x)) is not None:
            x = read()
        if x.is_meta or is_quantised(x):
            return None
        return (x.to_local() if is_sharded(x) else x).detach()  # type: ignore[attr-defined]

    def read(self, name: str, variant: nn.Module, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
        """Returns copies on the CPU of a variant's tensors, which it had in these `shapes` when it was built."""
        state, result = variant.state_dict(keep_vars=True), {}
        now = {path: x.shape for path, x in state.items() if isinstance(x, Tensor)}
        if changed := sorted(path for path, _ in now.items() ^ shapes.items()):
            raise ValueError(
                f"other code has renamed or sharded the variants' {name}.{changed[0]}, so its values cannot be read. "
                "Merge and unload an adapter on the variants, or keep it off them. Under FSDP1, use summon_full_params."
            )
        for path, x in state.items():
            if path in shapes:
                if (local := self.local(x)) is None:
                    raise ValueError(
                        f"the variants' {name}.{path} is quantised, cast to 8 bits or on the meta device, so its "
                        "values cannot be read: save before you enable layerwise casting, quantisation or that offload"
                    )
                result[path] = (x.full_tensor() if is_sharded(x) else local).detach().to("cpu", copy=True).contiguous()
        return result


@torch.no_grad()
def write(x: Tensor, value: Tensor) -> None:
    """Copies a whole value into a tensor that is in place, or into this rank's shard of it."""
    if is_sharded(x):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = x.device_mesh, x.placements  # type: ignore[attr-defined]
        value = distribute_tensor(value.to(x.device, x.dtype), mesh, placements, src_data_rank=None)
    x.copy_(value)


def stock_sample(model: nn.Module, layers: Sequence[nn.Module]) -> StockSample:
    """Returns a sample of the first matrix of the model's attention."""
    prefix = next((name for name, module in model.named_modules() if module is layers[0]), "")
    name, x = next(((name, x) for name, x in tensors_of(layers[0]).items() if x.ndim > 1), ("", None))
    local = None if x is None or is_sharded(x) else Values([model]).local(x)
    return StockSample(f"{prefix}.{name}", None if local is None else local.flatten()[:_SAMPLE].cpu().bfloat16())
