"""Where our module sits in an attention layer: in place of its processor, or if it has none, around its forward."""

import functools
from typing import Any

from torch import nn

from vidattn.diffusers.forward.entry import ForwardEntry, unwrap_forward, wrap_forward
from vidattn.diffusers.models.layers import has_processor, processor_of

_BESIDE = "vidattn"  # Its name in a layer with no processor.


def mounted(layer: nn.Module) -> Any:
    """Returns what sits in a layer: our module, a stock processor, or None."""
    return processor if callable(processor := processor_of(layer)) else layer._modules.get(_BESIDE)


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


class _LayerEntry(ForwardEntry):
    """Hands a layer's forward to our module."""

    __slots__ = ()

    def call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        ours, run = getattr(layer, _BESIDE, None), functools.partial(self.run, layer)
        return run(*args, **kwargs) if ours is None else ours.run(run, run, args, kwargs)
