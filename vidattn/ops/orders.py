"""The token orders that a variant may choose from: the serpentine path, or whole tiles."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.grid import Grid
from vidattn.core.order import Chunk, SerpentineOrder, cdiv


class TokenOrder(NamedTuple):
    """Which token each slot holds. The video's blocks come first, and then runs of the context.

    With `tiled`, a block is one box of the grid, in frame, row, column order. A box that the border cuts is short: its
    tokens come first, and holes fill the block. Otherwise it is the `SerpentineOrder`.
    """

    grid: Grid
    length: int  # of the whole sequence
    chunk: Chunk
    tiled: bool = False

    @classmethod
    def runs(cls, length: int, block: int) -> Self:
        """Returns the order that leaves the tokens as they lie."""
        return cls(*SerpentineOrder.runs(length, block))

    @property
    def block(self) -> int:
        return self.chunk[0] * self.chunk[1] * self.chunk[2]

    @property
    def tiles(self) -> tuple[int, int, int]:
        """Returns the number of boxes along each axis."""
        grid, chunk = self.grid, self.chunk
        return cdiv(grid.frames, chunk[0]), cdiv(grid.height, chunk[1]), cdiv(grid.width, chunk[2])

    @property
    def video_blocks(self) -> int:
        if not self.tiled:
            return cdiv(self.grid.tokens, self.block)
        frames, rows, columns = self.tiles
        return frames * rows * columns

    @property
    def blocks(self) -> int:
        return self.video_blocks + cdiv(self.length - self.grid.tokens, self.block)

    @property
    def slots(self) -> int:
        return self.blocks * self.block

    @property
    def is_identity(self) -> bool:
        return not self.tiled and self.grid.width == self.length


def slot_tokens(plan: Plan, order: TokenOrder, given: Tensor | None = None) -> Tensor:
    """Returns each slot's token or -1: those `given`, int32 [B, H, slots], or else a constant [1, 1, slots]."""
    if given is not None:
        return plan.contiguous(given)
    with plan.once():
        if order.tiled:
            return plan.compute((1, 1, order.slots), torch.int32, _tile_tokens, order, plan.target.device)
        return backend_of(plan).serpentine_order(plan, SerpentineOrder(order.grid, order.length, order.chunk))


def token_blocks(plan: Plan, order: TokenOrder, tokens: Tensor) -> Tensor:
    """Returns each token's block, int32 [B or 1, H or 1, length], for the `slot_tokens`."""
    with plan.once(tokens):
        return plan.compute((*tokens.shape[:2], order.length), torch.int32, _token_blocks, tokens, order)


def block_sizes(plan: Plan, order: TokenOrder, tokens: Tensor, mask: Tensor | None, batch: int) -> Tensor:
    """Returns the number of unmasked tokens in each block, int32 [B, H or 1, blocks], for the `slot_tokens`."""
    shape = batch, tokens.shape[1], order.blocks
    with plan.once(tokens, *([] if mask is None else [mask])):
        return plan.compute(shape, torch.int32, _block_sizes, tokens, mask, shape)


def _tile_tokens(order: TokenOrder, device: torch.device) -> Tensor:
    """Works on the device alone, so that a CUDA graph can build it too."""
    grid, (_, rows, columns) = order.grid, order.tiles
    tile, slot = torch.arange(order.video_blocks, device=device)[:, None], torch.arange(order.block, device=device)
    places = tile // (rows * columns), tile // columns % rows, tile % columns
    corner = [place * size for place, size in zip(places, order.chunk, strict=True)]
    depth, height, width = ((grid[axis] - corner[axis]).clamp(max=order.chunk[axis]) for axis in range(3))
    frame, row = corner[0] + slot // (height * width), corner[1] + slot // width % height
    video = grid.start + (frame * grid.height + row) * grid.width + corner[2] + slot % width
    video = video.where(slot < depth * height * width, -1)

    other = torch.arange(order.slots - video.numel(), device=device)
    context = other.where(other < grid.start, other + grid.tokens)
    return torch.cat([video.flatten(), context.where(context < order.length, -1)])[None, None].int()


def _token_blocks(tokens: Tensor, order: TokenOrder) -> Tensor:
    blocks = torch.arange(order.slots, dtype=torch.int32, device=tokens.device) // order.block
    places = tokens.long() % (order.length + 1)  # The holes land past the end.
    found = blocks.new_zeros((*tokens.shape[:2], order.length + 1))
    return found.scatter_(2, places, blocks.expand_as(places))[..., : order.length]


def _block_sizes(tokens: Tensor, mask: Tensor | None, shape: tuple[int, int, int]) -> Tensor:
    valid = tokens >= 0
    if mask is not None:
        valid = valid & mask[:, None].take_along_dim(tokens.long().clamp(min=0), 2)
    return valid.unflatten(2, (shape[2], -1)).sum(3, dtype=torch.int32).expand(shape)
