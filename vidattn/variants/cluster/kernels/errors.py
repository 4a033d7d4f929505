"""Measures the probes' errors at all levels in one pass over the keys, and one over the centroids.

A step's keys lie in one block, so each probe keeps all or none of them at a level. The step's P.V is computed once,
and added to the sums of the levels that keep it.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.gpu import dot_precision
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of
from vidattn.backends.triton.softmax import LOG2_E
from vidattn.backends.triton.tiles import Tiles, padded_head_dim, tiles_for
from vidattn.variants.cluster.centroids import KEY_BLOCK
from vidattn.variants.cluster.kernels.budget import head_stride
from vidattn.variants.cluster.probes import CHANNELS, LADDER, BudgetTrial, ProbeQueries
from vidattn.variants.cluster.tree import LEAF

_LEVELS, _CHANNELS = tl.constexpr(len(LADDER)), tl.constexpr(CHANNELS)
_KEY_BLOCK, _LEAF, _GROUPS = map(tl.constexpr, (KEY_BLOCK, LEAF, 16))


class _ErrorTables(NamedTuple):
    query_order: Any
    key_valid: Any
    key_counts: Any
    scores: Any
    limits: Any
    bias: Any  # None without fill


class _ErrorSizes(NamedTuple):
    heads: int
    group: int  # query heads for each key head
    draws: int
    query_block: int
    query_slots: int
    key_blocks: int
    scores_head: int  # a stride


@triton.jit
def _in_layout_of(logits: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """Returns the scores, tied to the layout of some logits. Triton 3.8 would convert them once for each level."""
    return tl.where(logits < float("inf"), scores, 0)


@triton.jit
def _add_keys(outs: tl.tuple, sums: tl.tuple, step: tl.tuple, scores: tl.tensor, limits: tl.tuple) -> tuple[Any, Any]:
    """Rescales each level's sums, and adds the step's for the probes that keep its block."""
    rescale, own_out, own_sum = step
    new_outs: tl.tuple = ()
    new_sums: tl.tuple = ()
    for level in tl.static_range(_LEVELS):
        kept = scores >= limits[level]
        new_outs += (outs[level] * rescale[:, None] + kept.to(tl.float32)[:, None] * own_out,)
        new_sums += (sums[level] * rescale + tl.where(kept, own_sum, 0.0),)
    return new_outs, new_sums


@triton.jit
def _add_centroids(
    outs: tl.tuple, sums: tl.tuple, step: tl.tuple, scores: tl.tensor, limits: tl.tuple, cfg: tl.constexpr
) -> tuple[Any, Any]:
    """Adds to each level's sums the centroids of the blocks that it skips.

    The factor comes after the product: accumulating in place makes the compiler serialise all of Hopper's products.
    """
    factor, weights, value = step
    new_outs: tl.tuple = ()
    new_sums: tl.tuple = ()
    for level in tl.static_range(_LEVELS - 1):
        own = tl.where(scores < limits[level], weights, 0.0)
        product = tl.dot(own.to(value.dtype), value, input_precision=cfg.INPUT_PRECISION)
        new_outs += (outs[level] + factor[:, None] * product,)
        new_sums += (sums[level] + factor * tl.sum(own, 1),)
    new_outs += (outs[_LEVELS - 1],)
    new_sums += (sums[_LEVELS - 1],)
    return new_outs, new_sums


@triton.jit
def _store_squares(places: tl.tensor, outs: tl.tuple, sums: tl.tuple, weights: tl.tensor) -> None:
    levels = tl.arange(0, _LEVELS)[None, :]
    dense = outs[_LEVELS - 1] / tl.maximum(sums[_LEVELS - 1], 1e-30)[:, None]
    squares = tl.where(levels == _LEVELS - 1, tl.sum(dense * dense, 1)[:, None], 0.0)
    for level in tl.static_range(_LEVELS - 1):
        error = outs[level] / tl.maximum(sums[level], 1e-30)[:, None] - dense
        squares = tl.where(levels == level, tl.sum(error * error, 1)[:, None], squares)
    squares *= weights[:, None]
    tl.store(places[:, None] + levels, tl.where((tl.sum(squares, 1) < float("inf"))[:, None], squares, 0.0))


@triton.jit
def _errors_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    k_centroids: Rows,
    v_centroids: Rows,
    probes: ProbeQueries,
    tables: _ErrorTables,
    sizes: _ErrorSizes,
    scale: tl.tensor,
    squares: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Measures a tile of one head's probes, all of which look at the same channels."""
    tiles = sizes.draws // cfg.BLOCK_M * cfg.PARTS
    row, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    batch, key_head, part = row // sizes.heads, row % sizes.heads // sizes.group, tile % cfg.PARTS
    own = (row * sizes.draws + tile // cfg.PARTS * cfg.BLOCK_M + tl.arange(0, cfg.BLOCK_M)) * cfg.PARTS + part
    slots, dims, channels = (
        tl.load(probes.slots + own),
        tl.arange(0, cfg.BLOCK_D),
        part * _CHANNELS + tl.arange(0, _CHANNELS),
    )
    tokens = tl.load(tables.query_order + row * sizes.query_slots + slots)
    query = load_rows(q, batch, row % sizes.heads, tokens, tokens >= 0, dims, cfg.HEAD_DIM)
    scores = tables.scores + row * sizes.scores_head + (slots // sizes.query_block).to(tl.int64) * sizes.key_blocks
    limits: tl.tuple = ()
    outs: tl.tuple = ()
    sums: tl.tuple = ()
    for level in tl.static_range(_LEVELS):
        limits += (tl.load(tables.limits + row * _LEVELS + level),)
        outs += (tl.zeros([cfg.BLOCK_M, _CHANNELS], tl.float32),)
        sums += (tl.zeros([cfg.BLOCK_M], tl.float32),)

    key_row, row_max = row // sizes.group, tl.full([cfg.BLOCK_M], -3e38, tl.float32)
    counts, key_slots = tables.key_counts + key_row * sizes.key_blocks, sizes.key_blocks * _KEY_BLOCK
    everywhere = tl.full([cfg.BLOCK_N], True, tl.int1)
    for first in range(0, key_slots, cfg.BLOCK_N):
        block, keys = first // _KEY_BLOCK, first + tl.arange(0, cfg.BLOCK_N)
        block_scores, count = tl.load(scores + block), tl.load(counts + block)
        key = load_rows(k, batch, key_head, keys, everywhere, dims, cfg.HEAD_DIM)
        value = load_rows(v, batch, key_head, keys, everywhere, channels, cfg.HEAD_DIM_V)
        logits = tl.dot(query, key.T, input_precision=cfg.INPUT_PRECISION)
        if count < _KEY_BLOCK:
            valid = tl.load(tables.key_valid + key_row * key_slots + keys) != 0
            logits = tl.where(valid[None, :], logits, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1) * scale)
        weights = tl.exp2(logits * scale - new_max[:, None])
        product = tl.dot(weights.to(value.dtype), value, input_precision=cfg.INPUT_PRECISION)
        step = tl.exp2(row_max - new_max), product, tl.sum(weights, 1)
        outs, sums = _add_keys(outs, sums, step, _in_layout_of(new_max, block_scores), limits)
        row_max = new_max

    if tables.bias is not None:
        length = key_slots // _LEAF
        for first in range(0, length, _GROUPS):
            groups = first + tl.arange(0, _GROUPS)
            inside, columns = groups < length, groups // (_KEY_BLOCK // _LEAF)
            bias = tl.load(tables.bias + key_row * length + groups, inside, other=float("-inf"))
            group_scores = tl.load(scores[:, None] + columns[None, :], inside[None, :], other=0)
            key_means = load_rows(k_centroids, batch, key_head, groups, inside, dims, cfg.HEAD_DIM)
            value_means = load_rows(v_centroids, batch, key_head, groups, inside, channels, cfg.HEAD_DIM_V)
            logs = tl.dot(query, key_means.T, input_precision=cfg.INPUT_PRECISION) * scale + (bias * LOG2_E)[None, :]
            top = tl.maximum(tl.max(logs, 1), -3e38)
            centroids = tl.exp2(top - row_max), tl.exp2(logs - top[:, None]), value_means
            outs, sums = _add_centroids(outs, sums, centroids, _in_layout_of(logs, group_scores), limits, cfg)
    _store_squares(squares + own * _LEVELS, outs, sums, tl.load(probes.weights + own))


def _tiles(q: Tensor) -> Tiles:
    """Returns the forward kernel's tiles, with at most 16 probes for each warp, as their sums fill its registers."""
    tiles = tiles_for("forward", q.shape[3], q.element_size())
    return tiles._replace(block_m=min(tiles.block_m, 64), num_warps=4)


def measure_errors(
    plan: Plan, trial: BudgetTrial, probes: ProbeQueries, limits: Tensor, scale: float, into: Tensor
) -> None:
    (q, k, v, centroids, scores, layout), (batch, heads, draws, parts) = trial, probes.slots.shape
    tiles, bias = _tiles(q), centroids.bias if layout.fill_group else None
    cfg = kernel_config(
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        PARTS=parts,
        HEAD_DIM=q.shape[3],
        BLOCK_D=padded_head_dim(q.shape[3]),
        HEAD_DIM_V=v.shape[3],
        INPUT_PRECISION=dot_precision(q.element_size()),
    )
    rows = rows_of(q), *(rows_of(x.transpose(1, 2)) for x in (k, v, centroids.k, centroids.v))
    tables = _ErrorTables(layout.query_order, layout.occupancy.valid, layout.occupancy.counts, scores, limits, bias)
    queries = layout.query_block, layout.query_order.shape[2]
    sizes = _ErrorSizes(heads, heads // k.shape[1], draws, *queries, scores.shape[3], head_stride(scores))
    arguments = *rows, probes, tables, sizes, scale * math.log2(math.e), into, cfg
    launch(plan, _errors_kernel, batch * heads * parts * draws // tiles.block_m, *arguments, **tiles.options)
