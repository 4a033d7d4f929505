"""Token orders: which token each slot of each block holds.

An order is an int32 tensor [B or 1, H or 1, slots], with -1 in the holes that end the video's last block and the
context's.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from vidattn.core.checks import BLOCK_SIZES
from vidattn.core.grid import Grid
from vidattn.core.scalars import plain_numbers

Chunk = tuple[int, int, int]


def as_chunk(name: str, value: Sequence[int]) -> Chunk:
    """Returns the argument `name` as the shape of a block, or refuses it."""
    sizes = plain_numbers(name, value)
    integers = isinstance(sizes, list) and all(isinstance(n, int) and not isinstance(n, bool) for n in sizes)
    if not integers or len(sizes) != 3:
        raise TypeError(f"{name} must be three integers (frames, height, width), got {value!r}")
    frames, height, width = sizes
    if min(sizes) < 1 or frames * height * width not in BLOCK_SIZES:
        raise ValueError(f"{name} must hold 16, 32, 64, 128 or 256 tokens, as [4, 4, 8] does, got {sizes}")
    return frames, height, width


def cdiv(count: int, size: int) -> int:
    return (count + size - 1) // size


class SerpentineOrder(NamedTuple):
    """The default order, which docs/bsa.md explains. It had the least error in `benchmarks.choices order`.

    The video's tokens follow a path, one chunk thick and high, that winds to and fro through the grid. Holes fill its
    last block. Then comes the context, in its own order, and holes again.
    """

    grid: Grid
    length: int  # of the whole sequence
    chunk: Chunk

    @classmethod
    def of(cls, grid: Grid | None, length: int, chunk: Chunk) -> Self:
        """Returns the order for a grid. With none, blocks are runs of tokens."""
        return cls(Grid(1, 1, length) if grid is None else grid, length, chunk)

    @classmethod
    def runs(cls, length: int, block: int) -> Self:
        """Returns the order that leaves the tokens as they lie."""
        return cls.of(None, length, (1, 1, block))

    @property
    def block(self) -> int:
        return self.chunk[0] * self.chunk[1] * self.chunk[2]

    @property
    def video_blocks(self) -> int:
        return cdiv(self.grid.tokens, self.block)

    @property
    def blocks(self) -> int:
        return self.video_blocks + cdiv(self.length - self.grid.tokens, self.block)

    @property
    def slots(self) -> int:
        return self.blocks * self.block

    @property
    def is_identity(self) -> bool:
        return self.grid.width == self.length
