"""Launch settings. Tests and benchmarks override them, to reach at small sizes what only large ones would."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple


class Settings(NamedTuple):
    """None leaves a choice to the code that makes it. The settings are part of each plan's key."""

    backend: Literal["eager", "triton"] | None = None
    architecture: str | None = None  # whose kernels and tiles to take, such as "sm89"
    wave: int | None = None  # the blocks that run at one time, for the rotation of their lists
    segments: int | None = None  # of a head's queries, in Hopper's block-sparse backward pass
    key_splits: int | None = None  # of a call with few queries, where it may be split
    table_size: int | None = None  # the entries of any table that is worked through in slabs
    token_scratch_bytes: int = 3 * 2**29  # for the partial results of the per-token kernels
    token_split_rows: int = 2048  # A key tile that more queries chose is split among programs.
    constant_bytes: int = 2**27  # A plan with more rebuilds its constants in each call.
    free_bytes: int | None = None  # of the device's memory
    times_choices: bool | None = None  # The presets time their choices.


_current = Settings()


def current() -> Settings:
    return _current


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Changes the settings within the block, for all threads, since autograd runs a backward pass on its own."""
    global _current
    before, _current = _current, _current._replace(**changes)
    try:
        yield
    finally:
        _current = before


def slabs(rows: int, row_size: int, table_size: int) -> list[slice]:
    """Cuts `rows` into slices of about `table_size` entries, and of at least one row."""
    height = max(1, (_current.table_size or table_size) // max(1, row_size))
    return [slice(first, min(first + height, rows)) for first in range(0, rows, height)]
