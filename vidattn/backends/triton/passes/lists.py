"""Turns a mask of block pairs into the lists that the inner loops follow, with no host sync.

`wave` blocks run at one time, and start one by one. Each list starts where the running ones are by then in theirs,
and wraps round, so that all read the same part of the head while it is in the L2 cache. A wave of 1 rotates nothing.

With `cfg.PAIRS`, two neighbouring key blocks share one list, of the query blocks that keep either. Its entries have
two more low bits, which tell whether the first and the second is kept.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import broadcast_strides
from vidattn.core.layouts import BlockLists, Blocks, ListRoom
from vidattn.core.order import cdiv

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(128)  # of the mask, at one time


class Mask(NamedTuple):
    """The mask, with the blocks of the outer loop as its rows. The blocks of centroids lie past it, and are kept."""

    keep: Any
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int
    key_counts: Any
    key_blocks: int  # in `keep`
    heads: int
    group: int  # query heads for each key head
    rows: int
    columns: int
    wave: int


@triton.jit
def keep_addresses(mask: Mask, head: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Returns the addresses of a tile of the mask. `head` counts over the whole batch."""
    keep = mask.keep + head // mask.heads * mask.batch_stride + head % mask.heads * mask.head_stride
    return keep + rows.to(tl.int64)[:, None] * mask.row_stride + columns.to(tl.int64)[None, :] * mask.column_stride


@triton.jit
def _classify(mask: Mask, head: tl.tensor, rows: tl.tensor, columns: tl.tensor, cfg: tl.constexpr) -> tuple[Any, Any]:
    """Returns which pairs of a tile are kept and partial, as centroids are, and which are kept and full."""
    keys = rows[:, None] if cfg.OVER_KEYS else columns[None, :]
    inside = (rows < (2 * mask.rows if cfg.PAIRS else mask.rows))[:, None] & (columns < mask.columns)[None, :]
    kept = inside & (
        tl.load(keep_addresses(mask, head, rows, columns), inside & (keys < mask.key_blocks), other=1) != 0
    )
    count = tl.load(mask.key_counts + head // mask.group * mask.key_blocks + keys, keys < mask.key_blocks, other=-1)
    # A kernel over keys masks its own holes after the loop.
    full = count > 0 if cfg.OVER_KEYS else count == cfg.KEY_BLOCK
    return (kept & (count != 0) & ~full).to(tl.int32), (kept & full).to(tl.int32)


@triton.jit
def _entries(mask: Mask, head: tl.tensor, rows: tl.tensor, columns: tl.tensor, cfg: tl.constexpr) -> tuple[Any, ...]:
    """Returns where the rows' lists have a partial entry, where they have a full one, and the entries."""
    if cfg.PAIRS:
        first_partial, first_full = _classify(mask, head, 2 * rows, columns, cfg)
        second_partial, second_full = _classify(mask, head, 2 * rows + 1, columns, cfg)
        partial = first_partial | second_partial
        full = (first_full | second_full) & ~partial
        entries = 4 * columns[None, :] + (first_partial | first_full) + 2 * (second_partial | second_full)
    else:
        partial, full = _classify(mask, head, rows, columns, cfg)
        entries = columns[None, :]
    return partial, full, entries


@triton.jit
def count_blocks(mask: Mask, head: tl.tensor, rows: tl.tensor, cfg: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the numbers of partial and of full blocks in each row."""
    partials, fulls = tl.zeros([ROWS, COLUMNS], tl.int32), tl.zeros([ROWS, COLUMNS], tl.int32)
    for first in range(0, mask.columns, COLUMNS):
        partial, full, _ = _entries(mask, head, rows, first + tl.arange(0, COLUMNS), cfg)
        partials += partial
        fulls += full
    return tl.sum(partials, 1), tl.sum(fulls, 1)


@triton.jit
def write_lists(
    mask: Mask,
    lists: BlockLists,
    head: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    partials: tl.tensor,
    fulls: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Writes the rows' headers, and their lists from `offsets` on. Each half of a list is rotated on its own."""
    headers = lists.headers + 3 * (head * mask.rows + rows)
    tl.store(headers, offsets, rows < mask.rows)
    tl.store(headers + 1, partials, rows < mask.rows)
    tl.store(headers + 2, partials + fulls, rows < mask.rows)
    # The rows of centroids run apart from the others, and start together.
    rotated = mask.key_blocks // (2 if cfg.PAIRS else 1) if cfg.OVER_KEYS else mask.rows
    phase = ((((head // mask.group if cfg.OVER_KEYS else head) + 1) * rotated - 1 - rows) % mask.wave).to(tl.int32)
    if cfg.OVER_KEYS:
        phase = tl.where(rows < rotated, phase, 0)
    next_partial, next_full = partials - phase * partials // mask.wave, fulls - phase * fulls // mask.wave
    for first in range(0, mask.columns, COLUMNS):
        partial, full, entries = _entries(mask, head, rows, first + tl.arange(0, COLUMNS), cfg)
        marks = partial + (full << 16)  # Both counts share one running sum.
        sums, totals = tl.cumsum(marks, 1), tl.sum(marks, 1)
        places = tl.where(partial > 0, next_partial[:, None] + (sums & 0xFFFF), next_full[:, None] + (sums >> 16)) - 1
        length = tl.where(partial > 0, partials[:, None], fulls[:, None])
        places = tl.where(places < length, places, places - length) + tl.where(partial > 0, 0, partials[:, None])
        tl.store(lists.entries + offsets[:, None] + places, entries, marks > 0)
        next_partial += totals & 0xFFFF
        next_full += totals >> 16


@triton.jit
def _list_kernel(mask: Mask, lists: BlockLists, cursor: tl.tensor, cfg: tl.constexpr) -> None:
    tiles = tl.cdiv(mask.rows, ROWS)
    head, rows = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    partials, fulls = count_blocks(mask, head, rows, cfg)
    lengths = partials + fulls
    # Where a list lands depends on timing. What it holds does not.
    start = tl.atomic_add(cursor, tl.sum(lengths).to(tl.int64), sem="relaxed")
    write_lists(mask, lists, head, rows, start + tl.cumsum(lengths) - lengths, partials, fulls, cfg)


def mask_of(layout: Blocks, heads: int, over_keys: bool, wave: int) -> Mask:
    counts, (query_blocks, key_blocks) = layout.occupancy.counts, layout.keep.shape[2:]
    shape = query_blocks, key_blocks + layout.centroid_blocks
    rows, columns = reversed(shape) if over_keys else shape
    batch, head, row, column = map(int, broadcast_strides(layout.keep.mT if over_keys else layout.keep))
    group = heads // counts.shape[1]
    return Mask(layout.keep, batch, head, row, column, counts, key_blocks, heads, group, rows, columns, wave)


def entries_per_head(layout: Blocks) -> int:
    return layout.max_pairs + layout.keep.shape[2] * layout.centroid_blocks


def _empty_entries(plan: Plan, layout: Blocks, batch: int, heads: int) -> Tensor:
    return plan.empty((batch * heads * entries_per_head(layout),), torch.int32)


def _empty_headers(plan: Plan, batch: int, mask: Mask) -> Tensor:
    return plan.empty((batch, mask.heads, mask.rows, 3), torch.int64)


def empty_lists(plan: Plan, layout: Blocks, batch: int, mask: Mask) -> BlockLists:
    return BlockLists(_empty_headers(plan, batch, mask), _empty_entries(plan, layout, batch, mask.heads))


def list_room(plan: Plan, layout: Blocks, batch: int, heads: int) -> ListRoom:
    """Reserves the entries of all a layout's lists. A fixed pattern's are constants."""
    with plan.once(layout.keep, layout.occupancy.counts):
        return ListRoom(_empty_entries(plan, layout, batch, heads), plan.zeros((1,), torch.int64))


def block_lists(
    plan: Plan, layout: Blocks, batch: int, heads: int, over_keys: bool, wave: int, pairs: bool
) -> BlockLists:
    """Returns the lists of the query blocks, or of the key blocks if `over_keys`. A fixed pattern's are constants."""
    mask = mask_of(layout, heads, over_keys, wave)
    if pairs:
        mask = mask._replace(rows=cdiv(mask.rows, 2))
    cfg = kernel_config(OVER_KEYS=over_keys, PAIRS=pairs, KEY_BLOCK=layout.key_block)
    entries, cursor = layout.room or list_room(plan, layout, batch, heads)
    with plan.once(mask.keep, mask.key_counts):
        lists = BlockLists(_empty_headers(plan, batch, mask), entries)
        launch(plan, _list_kernel, batch * heads * cdiv(mask.rows, ROWS.value), mask, lists, cursor, cfg, num_warps=8)
    return lists
