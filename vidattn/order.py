"""Token orders: which token each slot of each block holds. docs/bsa.md gives the reasons for this one.

An order is int32 [1, 1, slots], with -1 in the holes that end the video's last block and the context's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vidattn.checks import BLOCK_SIZES
from vidattn.grid import Grid
from vidattn.patterns import blocks_in

Chunk = tuple[int, int, int]


def as_chunk(name: str, value: Sequence[int]) -> Chunk:
    integers = isinstance(value, Sequence) and all(isinstance(n, int) and not isinstance(n, bool) for n in value)
    if not integers or len(value) != 3:
        raise TypeError(f"{name} must be three integers (frames, height, width), got {value!r}")
    frames, height, width = value
    if min(value) < 1 or frames * height * width not in BLOCK_SIZES:
        raise ValueError(f"{name} must hold 16, 32, 64, 128 or 256 tokens, as [4, 4, 8] does, got {list(value)}")
    return frames, height, width


def _ribbon(grid: Grid, chunk: Chunk, device: torch.device) -> Tensor:
    """The video's tokens along a ribbon, one chunk thick and high, that winds to and fro through the grid."""
    frames, height, width = grid.frames, grid.height, grid.width
    place = torch.arange(grid.tokens, device=device)
    slab, place = place // (chunk[0] * height * width), place % (chunk[0] * height * width)
    thickness = (frames - slab * chunk[0]).clamp(max=chunk[0])
    # A very thin slab gets higher strips, or its blocks would be long and narrow.
    pitch = torch.where(4 * thickness <= chunk[0], 2 * chunk[1], chunk[1])
    strip, place = place // (thickness * pitch * width), place % (thickness * pitch * width)
    rows = torch.minimum(height - strip * pitch, pitch)
    column, place = place // (thickness * rows), place % (thickness * rows)
    frame, row = slab * chunk[0] + place // rows, strip * pitch + place % rows
    row = torch.where(slab % 2 == 1, height - 1 - row, row)
    column = torch.where((slab * blocks_in(height, chunk[1]) + strip) % 2 == 1, width - 1 - column, column)
    return grid.start + (frame * height + row) * width + column


def _whole_blocks(tokens: Tensor, block: int) -> Tensor:
    return torch.nn.functional.pad(tokens, (0, -tokens.shape[0] % block), value=-1).int()


def _run_order(length: int, block: int, device: torch.device) -> Tensor:
    return _whole_blocks(torch.arange(length, device=device), block)[None, None]


def _chunk_order(grid: Grid, chunk: Chunk, length: int, device: torch.device) -> Tensor:
    context = torch.arange(length - grid.tokens, device=device)
    context = torch.where(context < grid.start, context, context + grid.tokens)
    parts = [_whole_blocks(tokens, math.prod(chunk)) for tokens in (_ribbon(grid, chunk, device), context)]
    return torch.cat(parts)[None, None]


@functools.lru_cache(maxsize=64)
def _remembered(make: Callable[..., Tensor], _stream: int, *arguments: Any) -> Tensor:
    with torch.inference_mode(False):
        return make(*arguments)


def _order(make: Callable[..., Tensor], like: Tensor, *arguments: Any) -> Tensor:
    """A compiled or captured graph must own its tensors, so only plain eager calls share an order."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return make(*arguments, like.device)
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return make(*arguments, like.device)
    stream = torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else 0
    return _remembered(make, stream, *arguments, like.device)


def run_order(x: Tensor, block: int) -> Tensor:
    """Blocks are runs of the tokens of x, [B, S, H, D]."""
    return _order(_run_order, x, x.shape[1], block)


def token_order(x: Tensor, grid: Grid | None, chunk: Chunk) -> tuple[Tensor, int]:
    """The order for x, and how many of its blocks are video. The rest are context."""
    block = chunk[0] * chunk[1] * chunk[2]
    if grid is None:
        return run_order(x, block), blocks_in(x.shape[1], block)
    return _order(_chunk_order, x, grid, chunk, x.shape[1]), blocks_in(grid.tokens, block)
