"""Neighbourhood-adaptive block-level attention, as Kandinsky 5 runs it (NABLA, Mikhailov et al., 2025)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn import blocks
from vidattn.blocks.order import Order
from vidattn.blocks.pooling import means_and_sizes
from vidattn.core.checks import as_count
from vidattn.core.grid import Grids
from vidattn.core.order import as_chunk
from vidattn.core.precision import Precision, as_precision, check_precision
from vidattn.core.scalars import plain_numbers
from vidattn.core.selection import EMPTY_SCORE
from vidattn.ops.attention import Inputs
from vidattn.ops.orders import TokenOrder
from vidattn.variants.base import Attention
from vidattn.variants.registry import register
from vidattn.variants.trained import as_share, without_autocast

_THRESHOLD, _WINDOW = 0.9, (11, 3, 3)
_WIDEST = 2**40  # No window needs more tiles.


@register("nabla")
class Nabla(Attention):
    """Each tile of queries attends to the tiles around it, and to those that hold most of its estimated attention.

    Args:
        cdf_threshold: keep the best tiles until their share of the softmax over tile scores exceeds this. 0.9 if
            unset.
        window: frames, rows and columns of the box that is always kept, in tiles. It reaches half of each, rounded
            down, both ways. With no grid, their product counts runs of tokens. [11, 3, 3] if unset.
        chunk: frames, rows and columns of a tile. Those at the grid's border are short.
        precision: as for `bsa`.
    """

    def __init__(
        self,
        cdf_threshold: float | None = None,
        window: tuple[int, int, int] | None = None,
        chunk: tuple[int, int, int] = (1, 8, 8),
        precision: Precision = None,
    ) -> None:
        super().__init__()
        self.given = cdf_threshold is not None, window is not None  # A model may have its own for the others.
        sizes = plain_numbers("window", _WINDOW if window is None else window)
        if not isinstance(sizes, list) or len(sizes) != 3:
            raise TypeError(f"window must be three integers (frames, height, width), got {window!r}")
        self.window = tuple(as_count("window", size) for size in sizes)
        self.cdf_threshold = as_share("cdf_threshold", _THRESHOLD if cdf_threshold is None else cdf_threshold)
        self.chunk = as_chunk("chunk", chunk)
        self.precision = as_precision(precision, math.prod(self.chunk))

    def _attend(self, inputs: Inputs, grids: Grids, scale: float | None) -> Tensor:
        (q, k, v, key_mask), (grid, key_grid) = inputs, grids
        queries, keys = blocks.orders(
            q, k, grid=grid, key_grid=key_grid, key_mask=key_mask, chunk=self.chunk, tiled=True
        )
        (query_means, _), (key_means, sizes) = means_and_sizes((q.detach(), queries), (k.detach(), keys))
        with without_autocast(q):
            scores = query_means * (q.shape[3] ** -0.5 if scale is None else scale) @ key_means.mT
        if key_mask is not None:
            scores = scores.masked_fill(sizes[:, :1, None] == 0, EMPTY_SCORE)
        window = (1, 1, math.prod(self.window)) if grid is None else self.window
        near = window_mask(queries._tokens, keys._tokens, window, q.device)
        keep = _by_mass(scores, queries, keys, self.cdf_threshold) | near
        return blocks.attention(q, k, v, keep, queries, keys, scale=scale, precision=self.precision)

    def _check_inference(self, inputs: Inputs) -> None:
        check_precision(self.precision, *inputs[:3])

    def extra_repr(self) -> str:
        boxes = f"window={self.window}, chunk={self.chunk}"
        return f"cdf_threshold={self.cdf_threshold}, {boxes}, precision={self.precision}"


def _by_mass(scores: Tensor, queries: Order, keys: Order, share: float) -> Tensor:
    """Keeps the best tiles up to and including the one that crosses `share`, which `top_k` stops short of."""
    keep = blocks.top_k(scores, queries, keys, cdf_threshold=share)
    # `top_k` always keeps the best tile, which may have crossed already.
    short = scores[..., : keys.video_blocks].softmax(3).amax(3, keepdim=True) <= share
    following = scores.masked_fill(keep, -math.inf).argmax(3, keepdim=True)
    return keep | short & (torch.arange(keys.blocks, device=scores.device) == following)


def window_mask(queries: TokenOrder, keys: TokenOrder, window: Sequence[int], device: torch.device) -> Tensor:
    """Returns the pairs of tiles within the window, bool [query blocks, key blocks].

    Where the grids differ, frames line up at their ends and pictures stretch, as in `tile`.
    """
    near = torch.ones((1, 1), dtype=torch.bool, device=device)
    for axis in range(3):
        first = torch.arange(queries.tiles[axis], device=device) * queries.chunk[axis]
        own, other = queries.grid[axis], keys.grid[axis]
        first = (first + other - own).clamp(min=0) if axis == 0 else first * other // own
        distance = first[:, None] // keys.chunk[axis] - torch.arange(keys.tiles[axis], device=device)
        within = distance.abs() <= min(window[axis], _WIDEST) // 2
        near = (near[:, None, :, None] & within[:, None]).flatten(2).flatten(0, 1)
    return F.pad(near, (0, keys.blocks - keys.video_blocks, 0, queries.blocks - queries.video_blocks))
