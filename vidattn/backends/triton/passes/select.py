"""One launch that scores the key blocks of each query block, keeps the best and lists them.

It finds each row's threshold by bisection on a float's bits. A sort would need the row's length at compile time, and
so a build for each length.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.passes.lists import (
    COLUMNS,
    ROWS,
    Mask,
    count_blocks,
    empty_lists,
    entries_per_head,
    keep_addresses,
    mask_of,
    write_lists,
)
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core import settings
from vidattn.core.layouts import BlockLists, Blocks
from vidattn.core.order import cdiv
from vidattn.core.selection import EMPTY_SCORE, SCORE_LIMIT, Quota

_EMPTY, _LIMIT = tl.constexpr(EMPTY_SCORE), tl.constexpr(SCORE_LIMIT)
_PROGRAMS = 2048  # Each reuses its own rows of scores, which keeps their memory linear in the length.


class _ScoreInputs(NamedTuple):
    """Block means to multiply, or else ready scores."""

    query_means: Any
    key_means: Any
    scores: Any


class _QuotaArguments(NamedTuple):
    """A Quota. Scores are multiplied by `sharpness` in the softmax that `share` is of."""

    rows: int
    columns: int
    wanted: int
    share: float
    sharpness: float


class _Listing(NamedTuple):
    """Where the lists go. Each row's room is known beforehand: `row_room` within the quota, and all columns past it."""

    lists: BlockLists
    head_room: int
    row_room: int


@triton.jit
def _scores(
    source: _ScoreInputs,
    mask: Mask,
    rule: _QuotaArguments,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of scores, clamped and free of NaN. Columns past the quota's get NaN, which is never counted."""
    in_rows, in_columns = rows < rule.rows, columns < rule.columns
    key_blocks = head // mask.group * mask.key_blocks + columns
    if source.scores is None:
        queries = source.query_means + (head * mask.rows + rows)[:, None] * cfg.HEAD_DIM
        keys = source.key_means + key_blocks[:, None] * cfg.HEAD_DIM
        scores = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, cfg.HEAD_DIM, cfg.BLOCK_K):
            dims = (first + tl.arange(0, cfg.BLOCK_K))[None, :]
            query = tl.load(queries + dims, in_rows[:, None] & (dims < cfg.HEAD_DIM), other=0.0)
            key = tl.load(keys + dims, in_columns[:, None] & (dims < cfg.HEAD_DIM), other=0.0)
            scores = tl.dot(query, key.T, scores, input_precision=cfg.INPUT_PRECISION)
    else:
        places = (head * rule.rows + rows)[:, None] * rule.columns + columns[None, :]
        scores = tl.load(source.scores + places, in_rows[:, None] & in_columns[None, :], other=0.0)
    scores = tl.where(scores > -_LIMIT, tl.minimum(scores, _LIMIT), -_LIMIT)
    filled = tl.load(mask.key_counts + key_blocks, in_columns, other=0) > 0
    return tl.where(in_columns[None, :], tl.where(filled[None, :], scores, _EMPTY), float("nan"))


@triton.jit
def _float_at(rank: tl.tensor) -> tl.tensor:
    """Returns the float with this rank among all 2^32 bit patterns, from the lowest. Both ends are NaN."""
    return tl.where(rank < 0, rank & 0x7FFFFFFF, ~rank).to(tl.float32, bitcast=True)


@triton.jit
def _above(
    table: tl.tensor, rule: _QuotaArguments, limit: tl.tensor, top: tl.tensor, strict: tl.constexpr
) -> tuple[Any, Any]:
    """Returns the number and the softmax mass of each row's scores from `limit` up, or above it if `strict`."""
    count, mass = tl.zeros([ROWS, COLUMNS], tl.int32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, rule.columns, COLUMNS):
        scores = tl.load(table + first)
        above = scores > limit if strict else scores >= limit
        count += above.to(tl.int32)
        mass += tl.where(above, tl.exp((scores - top) * rule.sharpness), 0.0)
    return tl.sum(count, 1, keep_dims=True), tl.sum(mass, 1, keep_dims=True)


@triton.jit
def _threshold(table: tl.tensor, rule: _QuotaArguments, cfg: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's best score that is refused, and how many scores equal to it still have room."""
    tops = tl.full([ROWS, COLUMNS], -_LIMIT, tl.float32)
    if cfg.BY_MASS:
        for first in range(0, rule.columns, COLUMNS):
            scores = tl.load(table + first)
            tops = tl.where(scores > tops, scores, tops)
    top = tl.max(tops, 1, keep_dims=True)
    if cfg.BY_MASS:
        allowed = _above(table, rule, _EMPTY, top, False)[1] * rule.share

    # The highest limit that lets in more than either rule allows.
    rank = tl.zeros([ROWS, 1], tl.int32)
    for bit in range(32):
        trial = rank | (tl.full([], 1, tl.int32) << (31 - bit))
        count, mass = _above(table, rule, _float_at(trial), top, False)
        too_many = count > rule.wanted
        if cfg.BY_MASS:
            too_many &= mass > allowed
        rank = tl.where(too_many, trial, rank)
    limit = tl.where(rank == 0, _EMPTY, _float_at(rank))

    count, mass = _above(table, rule, limit, top, True)
    room = rule.wanted - count
    if cfg.BY_MASS:
        each = tl.maximum(tl.exp((limit - top) * rule.sharpness), 1e-30)
        room = tl.maximum(room, tl.minimum(tl.maximum(allowed - mass, 0.0) / each, 1e9).to(tl.int32))
    return limit, room


@triton.jit
def _select_rows(
    source: _ScoreInputs,
    table: tl.tensor,
    mask: Mask,
    rule: _QuotaArguments,
    head: tl.tensor,
    rows: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Fills these rows of the mask. Equal scores at a row's threshold are kept from the lowest block number up."""
    for first in range(0, rule.columns, COLUMNS):
        tl.store(table + first, _scores(source, mask, rule, head, rows, first + tl.arange(0, COLUMNS), cfg))
    tl.debug_barrier()
    limit, room = _threshold(table, rule, cfg)
    for first in range(0, mask.key_blocks, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        scores = tl.load(table + first, first < rule.columns, other=float("nan"))
        tied = (scores == limit).to(tl.int32)
        chosen = ((scores > limit) | ((tied > 0) & (tl.cumsum(tied, 1) <= room))) & (scores > _EMPTY)
        chosen |= (rows >= rule.rows)[:, None] | (columns >= rule.columns)[None, :]
        inside = (rows < mask.rows)[:, None] & (columns < mask.key_blocks)[None, :]
        tl.store(keep_addresses(mask, head, rows, columns), chosen, inside)
        room -= tl.sum(tied, 1, keep_dims=True)
    tl.debug_barrier()


@triton.jit
def _select_kernel(
    source: _ScoreInputs,
    scratch: tl.tensor,
    mask: Mask,
    rule: _QuotaArguments,
    listing: _Listing,
    tiles: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    own_rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    table = scratch + own_rows[:, None] * tl.cdiv(rule.columns, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    head_tiles = tl.cdiv(mask.rows, ROWS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        head, rows = tl.cast(tile // head_tiles, tl.int64), tile % head_tiles * ROWS + tl.arange(0, ROWS)
        _select_rows(source, table, mask, rule, head, rows, cfg)
        if listing is not None:
            within = tl.minimum(rows, rule.rows).to(tl.int64)
            offsets = head * listing.head_room + within * listing.row_room + (rows - within) * mask.columns
            partials, fulls = count_blocks(mask, head, rows, cfg)
            write_lists(mask, listing.lists, head, rows, offsets, partials, fulls, cfg)


def _launch(
    plan: Plan,
    source: _ScoreInputs,
    mask: Mask,
    quota: Quota,
    sharpness: float,
    listing: _Listing | None,
    **constants: Any,
) -> None:
    tiles = len(mask.keep) * mask.heads * cdiv(mask.rows, ROWS.value)
    columns = quota.columns if quota.rows else 0
    scores = ROWS.value * cdiv(max(columns, 1), COLUMNS.value) * COLUMNS.value
    table_size = settings.current().table_size
    programs = min(tiles, _PROGRAMS if table_size is None else max(1, table_size // scores))
    rule = _QuotaArguments(quota.rows, columns, quota.top, quota.share or 0.0, sharpness)
    cfg = kernel_config(BY_MASS=quota.share is not None, **constants)
    scratch = plan.empty((programs, scores), torch.float32)
    # The bisection waits on its loads, so two programs should share an SM.
    options = {"num_warps": 8, "num_stages": 1} | gpu.register_limit(128)
    launch(plan, _select_kernel, programs, source, scratch, mask, rule, listing, tiles, cfg, **options)


def select_by_means(
    plan: Plan, query_means: Tensor, key_means: Tensor, quota: Quota, layout: Blocks, token_bytes: int
) -> Blocks:
    batch, heads, _, size = query_means.shape
    mask = mask_of(layout, heads, False, gpu.wave(layout.key_length * token_bytes, layout.query_block))
    lists = empty_lists(plan, layout, batch, mask)
    skipped = quota.columns - quota.top if quota.share is None else 0
    _launch(
        plan,
        _ScoreInputs(query_means, key_means, None),
        mask,
        quota,
        size**-0.5,
        _Listing(lists, entries_per_head(layout), mask.columns - skipped),
        HEAD_DIM=size,
        BLOCK_K=min(padded_head_dim(size), 32),
        INPUT_PRECISION=gpu.dot_precision(4),
        OVER_KEYS=False,
        PAIRS=False,
        KEY_BLOCK=layout.key_block,
    )
    return layout._replace(lists=lists)


def select_by_scores(plan: Plan, scores: Tensor, quota: Quota, key_counts: Tensor, keep: Tensor) -> None:
    _, heads, rows, key_blocks = keep.shape
    batch, head, row, column = keep.stride()
    group = heads // key_counts.shape[1]
    mask = Mask(keep, batch, head, row, column, key_counts, key_blocks, heads, group, rows, key_blocks, 1)
    _launch(plan, _ScoreInputs(None, None, scores), mask, quota._replace(rows=scores.shape[2]), 1.0, None)
