"""Where the video lies in a sequence of tokens."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from torch import SymInt

from vidattn.core.scalars import plain_numbers
from vidattn.core.torch_internals import constant_while_compiling

_LONG_PROMPT = 512  # tokens


class Grid(NamedTuple):
    """The video is tokens `start .. start + frames * height * width`, in frame, row, column order.

    Every other token is context: all queries see it, and it sees all keys.
    """

    frames: int
    height: int
    width: int
    start: int = 0

    @property
    def tokens(self) -> int:
        return self.frames * self.height * self.width


GridLike = Grid | Sequence[int]
Grids = tuple[Grid | None, Grid | None]  # of the queries and of the keys


def _are_integers(value: object) -> bool:
    return isinstance(value, Sequence) and all(isinstance(n, int | SymInt) and not isinstance(n, bool) for n in value)


def as_grid(name: str, value: GridLike, length: int) -> Grid:
    """Returns the argument `name` as a Grid that fits a sequence of `length` tokens."""
    sizes = value
    integers = _are_integers(sizes) or _are_integers(sizes := plain_numbers(name, value))
    if not integers or len(sizes) != (4 if isinstance(value, Grid) else 3):
        raise TypeError(f"{name} must be a Grid or three integers (frames, height, width), got {value!r}")
    grid = Grid(*sizes)
    if grid.frames < 1 or grid.height < 1 or grid.width < 1 or grid.start < 0:
        raise ValueError(f"{name} must have sizes of at least 1 and a start of at least 0, got {grid}")
    if grid.start + grid.tokens > length:
        raise ValueError(f"{name} {grid} needs {grid.start + grid.tokens} tokens, but the sequence has {length}")
    return grid


def as_grids(grid: GridLike | None, key_grid: GridLike | None, queries: int, keys: int, inherit: bool = True) -> Grids:
    """Returns the two grids of a variant's `forward`. With `inherit`, `key_grid` defaults to `grid`."""
    query_grid = None if grid is None else as_grid("grid", grid, queries)
    if key_grid is not None:
        return query_grid, as_grid("key_grid", key_grid, keys)
    if query_grid is None or not inherit:
        return query_grid, None
    if keys > queries and _looks_like_video(keys - queries, query_grid):
        _warn_of_key_grid()
    return query_grid, as_grid("key_grid (by default, grid)", query_grid, keys)


def _looks_like_video(tokens: int, grid: Grid) -> bool:
    """Guesses whether so many keys beyond the queries' number are more video. Text may show one sign, but not two."""
    whole_frames = tokens % (grid.height * grid.width) == 0
    over_video, over_prompt = tokens >= grid.tokens, tokens > _LONG_PROMPT
    # With `and` and `or`, torch.compile would guard on each sign.
    return whole_frames & (over_video | over_prompt) | over_video & over_prompt


@constant_while_compiling
def _warn_of_key_grid() -> None:
    warnings.warn(
        "k has more tokens than q, and they look like video, but there is no key_grid: every key outside `grid` "
        "counts as context, which all queries see. Pass key_grid for the keys' video, or key_grid=grid if they are "
        "context.",
        stacklevel=3,
    )


def or_whole(grid: Grid | None, length: int) -> Grid:
    """Returns the grid, or for None one in which all tokens are video, one to a frame."""
    return Grid(length, 1, 1) if grid is None else grid


def same_grid(first: Grid | None, second: Grid | None) -> bool:
    """Compares size by size, as torch.compile fixes the sizes of tuples that it compares whole."""
    if first is None or second is None:
        return first is None and second is None
    return all(first[i] == second[i] for i in range(len(first)))
