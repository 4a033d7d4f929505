"""What is known during one run of a sampler, and during one forward of the model."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from vidattn.comfyui.calls import AttentionCall, Declined, as_key_mask
from vidattn.comfyui.grids import Conds
from vidattn.comfyui.layers import Layer, control_layers, numbered_layers
from vidattn.comfyui.steps import Sigmas
from vidattn.comfyui.summary import Summary
from vidattn.core.context import Context
from vidattn.core.runs import Run


class Shared:
    """Stays one object when ComfyUI or a node makes a deep copy of the options that hold it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Position(NamedTuple):
    """Layer `layer` of `layers`. A call whose layer is unknown is layer 0 of None."""

    layer: int
    layers: int | None
    first_query: int = 0  # among the layer's tokens


@dataclass
class Sampling(Shared):
    """One run of a sampler."""

    sigmas: Sigmas | None
    run: Run | None
    summary: Summary = field(default_factory=Summary)


@dataclass
class _Running:
    """A layer that is running. It may split its attention into several calls: by heads, or by queries in order."""

    layer: Layer
    tokens: int | None  # of its input, if that shows them
    calls: int = 0
    queries: int = 0  # of its calls so far


@dataclass
class ComfyForward(Shared):
    """One forward of `model`, the diffusion transformer. It travels in ComfyUI's `transformer_options`."""

    sampling: Sampling
    context: Context
    model: nn.Module
    latent: Sequence[int]
    conds: Conds
    text_tokens: int | None
    other: Callable[..., Tensor] | None  # Another node's override.
    layers: int = 0  # Those that were found in the model.
    running: _Running | None = None
    seen: set[int] = field(default_factory=set)  # The values of `block_index` that have had a call.
    last_mask: tuple[weakref.ref[Tensor], Tensor] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Keeps `running` up to date. All clones of a model share its modules, so the hooks end with the block."""
        numbered = numbered_layers(self.model)
        self.layers = len(numbered)
        with contextlib.ExitStack() as hooks:
            for layer in (*numbered, *control_layers(self.model)):
                hooks.enter_context(layer.module.register_forward_pre_hook(_Mark(self, layer)))
                hooks.enter_context(layer.module.register_forward_hook(_Mark(self, None)))
            yield

    def claim(self, queries: int, keys: int, options: Mapping[str, Any]) -> Position | None:
        """Returns the position of a call of the video's self-attention, and None for any other call."""
        if self.layers:
            return None if self.running is None else self._claim_in(self.running, queries, keys)
        if "block_index" in options and "total_blocks" in options and options.get("block_type") != "single":
            is_first = options["block_index"] not in self.seen  # Self-attention comes first in a block.
            self.seen.add(options["block_index"])
            return Position(options["block_index"], options["total_blocks"]) if is_first and queries == keys else None
        return Position(0, None) if queries == keys != self.text_tokens else None

    def _claim_in(self, running: _Running, queries: int, keys: int) -> Position:
        if running.layer.is_block:
            self.running, running.tokens = None, None  # Its input may be the video or the text alone.
        if queries == keys and not running.calls:
            running.tokens = keys
        first = running.queries % keys if keys else 0
        running.calls, running.queries = running.calls + 1, running.queries + queries
        if keys != running.tokens or first + queries > keys:
            raise Declined("calls whose keys are not their layer's tokens, as the video's place in them is unknown")
        return Position(running.layer.number, self.layers, first)

    def stock(self, func: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Returns what would answer the running call without vidattn. `func` is ComfyUI's attention function."""
        if (other := self.other) is not None:
            return lambda *args, **kwargs: other(func, *args, **kwargs)
        # A checkpoint may choose a layer's attention. ComfyUI does not tell an override of that.
        chosen = getattr(self.running and self.running.layer.module, "comfy_attention", None)
        return getattr(chosen, "function", None) or func

    def key_mask(self, call: AttentionCall) -> Tensor | None:
        """Returns a call's mask as `[B, Sk]`. Checking one waits for the GPU, so layers that share it share that."""
        if call.mask is None:
            return None
        if self.last_mask is None or self.last_mask[0]() is not call.mask:
            # The model's own mask must be freed where the model frees it, so neither it nor a view of it is kept.
            self.last_mask = weakref.ref(call.mask), as_key_mask(call.mask, *call.k.shape[:2]).clone()
        return self.last_mask[1]


@dataclass
class _Mark:
    """A module hook that notes which layer is running."""

    forward: ComfyForward
    layer: Layer | None

    @torch.compiler.disable
    def __call__(self, module: nn.Module, inputs: tuple[Any, ...], *output: Any) -> None:
        tokens = inputs[0].shape[-2] if inputs and isinstance(inputs[0], Tensor) and inputs[0].ndim > 1 else None
        self.forward.running = None if self.layer is None else _Running(self.layer, tokens)
