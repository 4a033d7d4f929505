"""What is known during one run of a sampler, and during one forward of the model."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from vidattn.comfyui.calls import AttentionCall, as_key_mask
from vidattn.comfyui.grids import Conds
from vidattn.comfyui.layers import Layer, control_layers, numbered_layers
from vidattn.comfyui.steps import Sigmas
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


@dataclass
class Sampling(Shared):
    """One run of a sampler."""

    sigmas: Sigmas | None
    run: Run | None
    reached: bool = False  # Whether any self-attention has come to the override.


@dataclass
class ComfyForward(Shared):
    """One forward of `model`, the diffusion transformer. It travels in ComfyUI's `transformer_options`."""

    owner: object
    sampling: Sampling
    context: Context
    model: nn.Module
    latent: Sequence[int]
    conds: Conds
    text_tokens: int | None
    layers: int = 0  # Those that were found in the model.
    entered: Layer | None = None  # The layer that is running, until it has made its first attention call.
    calls: collections.Counter[Position] = field(default_factory=collections.Counter)
    last_mask: tuple[Tensor, Tensor] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Keeps `entered` up to date. All clones of a model share its modules, so the hooks end with the block."""
        numbered = numbered_layers(self.model)
        self.layers = len(numbered)
        with contextlib.ExitStack() as hooks:
            for layer in (*numbered, *control_layers(self.model)):
                hooks.enter_context(layer.module.register_forward_pre_hook(_Mark(self, layer)))
                hooks.enter_context(layer.module.register_forward_hook(_Mark(self, None)))
            yield

    def claim(self, queries: int, keys: int, options: Mapping[str, Any]) -> Position | None:
        """Counts an attention call and returns its layer, if it is the video's self-attention."""
        if self.layers:
            if (layer := self.entered) is None:
                return None
            self.entered, position = None, Position(layer.first + options.get("block_index", layer.block), self.layers)
        elif "block_index" in options and "total_blocks" in options and options.get("block_type") != "single":
            position = Position(options["block_index"], options["total_blocks"])
            if self.calls[position]:  # Self-attention comes first in a block.
                return None
        elif queries == keys != self.text_tokens:
            position = Position(0, None)
        else:
            return None
        self.calls[position] += 1
        self.sampling.reached = True
        return position

    def key_mask(self, call: AttentionCall) -> Tensor | None:
        """Returns a call's mask as `[B, Sk]`. Checking one waits for the GPU, so layers that share it share that."""
        if call.mask is None:
            return None
        if self.last_mask is None or self.last_mask[0] is not call.mask:
            self.last_mask = call.mask, as_key_mask(call.mask, *call.k.shape[:2])
        return self.last_mask[1]


@dataclass
class _Mark:
    """A module hook that notes which layer is running."""

    forward: ComfyForward
    layer: Layer | None

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> None:
        self.forward.entered = self.layer
