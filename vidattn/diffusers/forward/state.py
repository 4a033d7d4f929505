"""The state of one forward of a transformer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from vidattn.core.context import Context
from vidattn.diffusers.models.quirks import Quirks
from vidattn.diffusers.ranks import ContextParallel
from vidattn.recording.entries import Site
from vidattn.schedule import Choice


class LayerState(NamedTuple):
    """What one layer does in one forward. It holds no step or layer number, which compiled code would guard on."""

    choice: Choice
    grid: Tensor  # See `core.shapes`.
    causal_frames: int = 1  # Above 1, each block of so many frames sees only itself and the blocks before it.
    parallel: ContextParallel | None = None  # Under context parallelism, the layer sees one rank's tokens.
    stock_below: int = 0  # With fewer queries, the layer runs as stock, and its SDPA call is not intercepted.
    fuses: bool = False  # q's and k's norm and RoPE may run in one kernel.
    position: Tensor | None = None  # only for a variant that takes it. See `Position.as_shape`.
    context_parts: Tensor | None = None  # only for a variant with `split_context`. See `core.shapes`.


@dataclass(eq=False)
class Forward:
    """All that was decided when a forward began. Nothing later changes it, so checkpointing can run it again."""

    layers: dict[nn.Module, LayerState]
    quirks: Quirks
    context: Context
    settings: int  # The config's distinct variants, each of which torch.compile needs graphs of its own for.
    site: Callable[[int], Site]  # For a recording, given a position in `layers`.
