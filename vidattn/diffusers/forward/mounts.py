"""Where our module sits in an attention layer: in place of its processor, or if it has none, around its forward."""

import functools
from typing import Any

from torch import nn

from vidattn.core.torch_internals import WRAPPED_MODULES
from vidattn.diffusers.forward.entry import Entry, unwrap_forward, wrap_forward

_BESIDE = "vidattn"  # Its name in a layer with no processor.


def _processor(layer: nn.Module) -> Any:
    return vars(layer).get("processor", layer._modules.get("processor"))


def has_processor(layer: nn.Module) -> bool:
    return callable(_processor(layer))


def unwrapped(layer: object, model: str) -> nn.Module:
    """Returns the attention layer itself, where `layer` may be a wrapper around it."""
    if not isinstance(layer, nn.Module):
        raise TypeError(f"the layers of {model} must be modules, got {type(layer).__name__}")
    holders = [module for module in layer.modules() if has_processor(module)]
    if holders and (holders[0] is layer or len(holders) == 1):
        return holders[0]
    if holders or isinstance(layer, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        raise TypeError(f"the layers of {model} must be attention layers, not containers, got {type(layer).__name__}")
    inner = next((layer._modules[name] for name in WRAPPED_MODULES if name in layer._modules), None)
    return layer if inner is None else unwrapped(inner, model)


def mounted(layer: nn.Module) -> Any:
    """Returns what sits in a layer: our module, a stock processor, or None."""
    return processor if callable(processor := _processor(layer)) else layer._modules.get(_BESIDE)


def mount(layer: nn.Module, module: Any) -> None:
    """Puts our module into a layer, or puts back what `mounted` gave before."""
    if has_processor(layer):
        # Another thread must always find a processor, and `setattr` cannot replace a module.
        homes: list[dict[str, Any]] = [layer._modules, vars(layer)]
        home, other = homes if isinstance(module, nn.Module) else homes[::-1]
        home["processor"] = module
        other.pop("processor", None)
    elif module is None:
        unwrap_forward(layer)
        layer._modules.pop(_BESIDE, None)
    else:
        if _BESIDE not in layer._modules:
            wrap_forward(layer, _LayerEntry)
        layer._modules[_BESIDE] = module


class _LayerEntry(Entry):
    """Hands a layer's forward to our module."""

    __slots__ = ()

    def call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        ours, run = getattr(layer, _BESIDE, None), functools.partial(self.run, layer)
        return run(*args, **kwargs) if ours is None else ours.run(run, run, args, kwargs)
