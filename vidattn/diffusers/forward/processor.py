"""Runs a stock attention processor, or a layer that has none, with a variant in place of its SDPA call.

The rest of the processor stays diffusers' own, so one wrapper serves every model.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vidattn.core.torch_internals import SDPA, in_backward
from vidattn.diffusers.forward.backend import is_plain_dense
from vidattn.diffusers.forward.fused import fused_arguments
from vidattn.diffusers.forward.mounts import mount, mounted
from vidattn.diffusers.forward.recompute import forward_of_running_node
from vidattn.diffusers.forward.sdpa import ReplaceSdpa
from vidattn.diffusers.forward.state import Forward, LayerState
from vidattn.diffusers.internals import StockSettings, native_view, unfused_processors
from vidattn.diffusers.models.quirks import Quirks
from vidattn.recording import noted_sdpa, sees_calls
from vidattn.recording.state import at_site
from vidattn.schedule import LayerSchedule

_OWN = "stock", "native", "variants", "quirks", "slot", "training"  # The attributes of a `Processor` itself.


class _Slot(threading.local):
    """Holds a layer's state for the forward that this thread is running. torch.compile can read it."""

    def __init__(self) -> None:
        self.state: LayerState | None = None
        self.forward: Forward | None = None  # Compiled code must not read it.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, ()


class Runner(nn.Module):
    """Runs one layer's code with its variants. Without any, it only serves forwards that began before `remove`."""

    stock: Any
    variants: LayerSchedule | None

    def __init__(self, stock: Any, quirks: Quirks) -> None:
        super().__init__()
        self.stock = stock  # None in a layer with no processor.
        self.variants = None
        self.quirks = quirks
        self.slot = _Slot()

    def run(self, stock: Callable[..., Any], native: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls the layer's code: `stock` as the user set it up, or `native`, which calls SDPA, with a variant."""
        state = self.slot.state
        if state is None and self.variants is not None:
            state = self._recomputed_state()
        fuses = not torch.compiler.is_compiling() and state and state.fuses
        if fuses and (arguments := fused_arguments(self.stock, args, kwargs)):
            args, kwargs = (), arguments
        if state is None or (state.stock_below and _most_queries(args, kwargs) < state.stock_below):
            return stock(*args, **kwargs)
        if not sees_calls() or (forward := self.slot.forward or self._recomputed_forward()) is None:
            return self._run_variant(state, stock, native, args, kwargs)
        with at_site(forward.site(next(n for n, own in enumerate(forward.layers.values()) if own is state))):
            return self._run_variant(state, stock, native, args, kwargs)

    def _run_variant(
        self, state: LayerState, stock: Callable[..., Any], native: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        # The user's replacement is their back end.
        replaced = F.scaled_dot_product_attention is not SDPA and state.parallel is None
        if replaced and all(map(is_plain_dense, state.choice.variants())):
            return _noted(stock(*args, **kwargs))
        mode = ReplaceSdpa(state, self.quirks, _layer_input(args, kwargs, self.quirks))
        with mode:
            out = native(*args, **kwargs)
        if mode.calls or (self.quirks.skipped_by is not None and kwargs.get(self.quirks.skipped_by) is not None):
            return out
        if replaced and is_plain_dense(state.choice.variant(tokens := _tokens_of(out).shape[1], tokens)):
            return _noted(out)
        if self.stock is None:
            raise RuntimeError(
                "a registered layer never called scaled_dot_product_attention, so the variant did not run. If it "
                "calls flash-attn or a function of its own, call a vidattn.AttentionSchedule there in place of apply. "
                "That goes for nn.MultiheadAttention too, which hides its call."
            )
        raise RuntimeError(
            f"{type(self.stock).__name__} never called scaled_dot_product_attention, so the variant did not run. "
            "Use the model's stock processor and PyTorch's own function of that name, or call vidattn.remove."
        )

    @torch.compiler.disable
    def _recomputed_state(self) -> LayerState | None:
        """Returns the state of the forward that is being recomputed, or None if that one ran before `apply`."""
        if not in_backward():
            raise RuntimeError(
                "this attention layer ran outside a forward of its transformer, or in one that began before "
                "vidattn.apply, so the video's grid is unknown. Call the transformer rather than a block. If a "
                "function calls the blocks, wrap it in a module and pass that to register_model. If you replaced a "
                "block, call vidattn.apply again."
            )
        if (forward := self._recomputed_forward()) is None:
            return None
        return next(state for layer, state in forward.layers.items() if mounted(layer) is self)

    def _recomputed_forward(self) -> Forward | None:
        return forward_of_running_node(lambda forward: any(mounted(layer) is self for layer in forward.layers))


class Processor(StockSettings, Runner):
    """Stands in for the processor `stock` in one layer."""

    native: Callable[..., Any]

    def __init__(self, stock: Any, quirks: Quirks) -> None:
        super().__init__(stock, quirks)
        self.__dict__["native"] = native_view(stock)  # Never a submodule: any weights in it are those of `stock`.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.stock, self.native, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != "native"}
        return _new_processor, (type(self.stock),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__["native"] = native_view(self.stock)

    def __getattr__(self, name: str) -> Any:
        """Returns an attribute of `stock` too, as users reach that through the layer."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in _OWN or name.startswith("_"):
                raise
            return getattr(self.stock, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or name.startswith("_") or not hasattr(self.stock, name) or hasattr(nn.Module, name):
            super().__setattr__(name, value)
        else:
            setattr(self.stock, name, value)


def _most_queries(args: Any, kwargs: dict[str, Any]) -> int:
    """Returns the tokens of all a layer's inputs. It has no more queries than that."""
    return sum(x.shape[-2] for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim > 1)


def _layer_input(args: Any, kwargs: dict[str, Any], quirks: Quirks) -> Tensor | None:
    """Returns the argument `hidden_states`, or else the first tensor, or the second if causal text comes first."""
    tensors = [x for x in (kwargs.get("hidden_states"), *args, *kwargs.values()) if isinstance(x, Tensor)]
    x = tensors[1 if quirks.causal_text else 0] if tensors else None
    return x[None] if x is not None and x.ndim == 2 else x


def _tokens_of(out: Any) -> Tensor:
    """Returns one channel `[B, S, 1]` of a layer's result: the video's tokens, or those and the text's."""
    streams = [x[..., :1] for x in (out if isinstance(out, tuple) else (out,)) if isinstance(x, Tensor)]
    tokens = torch.cat(streams, -2)
    return tokens.reshape(-1, *tokens.shape[-2:])


def _noted(out: Any) -> Any:
    """Notes a call of SDPA from a layer's result."""
    noted_sdpa(_tokens_of(out))
    return out


class Processors:
    """The `Runner`s of one model."""

    def __init__(self) -> None:
        self.by_layer: dict[nn.Module, Runner] = {}

    def in_place(self, layer: Any, quirks: Quirks) -> Runner:
        """Returns the layer's `Runner`, and puts it in place. Other code may have replaced it, as fusing does."""
        ours = self.by_layer.get(layer)
        if ours is not None and layer._modules.get("processor") is ours:
            return ours
        stock = _unwrap(mounted(layer))
        if ours is None or ours.stock is not stock:
            kind: type = type(stock)
            earlier, ours = ours, (Runner if stock is None else _class_for(kind))(stock, quirks)
            ours.training = layer.training
            if earlier is not None:
                ours.variants, ours.slot, earlier.variants = earlier.variants, earlier.slot, None
            self.by_layer[layer] = ours
        mount(layer, ours)
        return ours

    def drop_variants(self) -> None:
        for processor in self.by_layer.values():
            processor.variants = None

    def take_out(self, model: nn.Module) -> None:
        """Puts the stock processors back."""
        for layer in self.by_layer:
            mount(layer, _unwrap(mounted(layer)))
        # Fusing projections puts the processors aside, and unfusing would bring ours back.
        unfused = unfused_processors(model)
        unfused.update({name: _unwrap(processor) for name, processor in unfused.items()})


def _unwrap(processor: Any) -> Any:
    """Returns the stock processor inside a `Runner`, and any other processor as it is."""
    return processor.stock if isinstance(processor, Runner) else processor


@functools.cache
def _class_for(stock: type) -> type[Processor]:
    """Makes a subclass with the signature of `stock`, as diffusers drops keywords that `__call__` does not name."""

    @functools.wraps(stock.__call__, assigned=(), updated=())
    def call(self: Processor, *args: Any, **kwargs: Any) -> Any:
        return nn.Module.__call__(self, *args, **kwargs)

    return type(Processor.__name__, (Processor,), {"__call__": call, "__module__": __name__})


def _new_processor(stock: type) -> Processor:
    """Makes an empty instance for pickle, which cannot find the class by its name."""
    return object.__new__(_class_for(stock))
