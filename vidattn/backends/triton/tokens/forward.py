"""The forward pass: a partial result for each pair, then a merge for each token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.softmax import (
    SoftmaxParams,
    finalize,
    initial_max,
    mask_scores,
    online_softmax_step,
    softmax_params,
)
from vidattn.backends.triton.tiles import Tiles, tiles_for
from vidattn.backends.triton.tokens.pairs import (
    MERGE_ROWS,
    Pairs,
    TokenPart,
    find_piece,
    merged_rows,
    partial_rows,
    partition,
    piece_rows,
    sees,
    sorted_parts,
    tile_keys,
)
from vidattn.core.layouts import Tokens
from vidattn.core.params import AttentionParams, Output


@triton.jit
def store_partials(
    partials: tl.tensor,
    statistics: tl.tensor,
    targets: tl.tensor,
    live: tl.tensor,
    dims: tl.tensor,
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Stores some rows' normalised results. Each row's maximum and sum share one int64."""
    places = partials + targets[:, None] * cfg.HEAD_DIM_V + dims[None, :]
    # Partial results are far larger than the cache, and must not push q out of it.
    tl.store(places, out, live[:, None] & (dims < cfg.HEAD_DIM_V)[None, :], eviction_policy="evict_first")
    low, high = row_max.to(tl.uint32, bitcast=True), row_sum.to(tl.uint32, bitcast=True)
    tl.store(statistics + targets, low.to(tl.int64) | (high.to(tl.int64) << 32), live)


@triton.jit
def _token_forward_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    partials: tl.tensor,
    statistics: tl.tensor,
    pairs: Pairs,
    part: TokenPart,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> None:
    piece = find_piece(pairs, part, cfg)
    if piece.first < piece.end:
        batch, key_head, keys = tile_keys(piece.tile, tl.arange(0, cfg.BLOCK_N), pairs, part, cfg)
        dims, value_dims = tl.arange(0, cfg.BLOCK_D), tl.arange(0, cfg.BLOCK_DV)
        key = load_rows(k, batch, key_head, keys, keys >= 0, dims, cfg.HEAD_DIM)
        value = load_rows(v, batch, key_head, keys, keys >= 0, value_dims, cfg.HEAD_DIM_V)
        zeros = tl.zeros([cfg.BLOCK_M], tl.float32)
        for first in range(piece.first, piece.end, cfg.BLOCK_M):
            live, tokens, members, targets = piece_rows(piece, first + tl.arange(0, cfg.BLOCK_M), pairs, cfg)
            query = load_rows(q, batch, (key_head * cfg.GROUP + members)[:, None], tokens, live, dims, cfg.HEAD_DIM)
            scores = tl.dot(query, key.T, input_precision=cfg.INPUT_PRECISION)
            scores = mask_scores(scores, sees(tokens[:, None], keys[None, :], part, cfg), cfg)
            weights, _, row_max, row_sum = online_softmax_step(scores, initial_max(zeros, cfg), zeros, softmax, cfg)
            out = tl.dot(weights.to(value.dtype), value, input_precision=cfg.INPUT_PRECISION)
            out *= (1.0 / tl.where(row_sum == 0.0, 1.0, row_sum))[:, None]
            store_partials(partials, statistics, targets, live, value_dims, out, row_max, row_sum, cfg)


@triton.jit
def _merge_kernel(
    partials: tl.tensor,
    statistics: tl.tensor,
    out: Rows,
    lse: tl.tensor,
    pairs: Pairs,
    part: TokenPart,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> None:
    batch, live, tokens, heads, pair = merged_rows(part, cfg)
    dims = tl.arange(0, cfg.BLOCK_DV)
    row_sum = tl.zeros([MERGE_ROWS, 1], tl.float32)
    row_max = initial_max(row_sum, cfg)
    acc = tl.zeros([MERGE_ROWS, cfg.BLOCK_DV], tl.float32)
    for slot in tl.range(part.slots, loop_unroll_factor=4):
        used, source = partial_rows(pairs, pair + slot, heads, live, cfg)
        both = tl.load(statistics + source, used, other=0)
        part_max = tl.where(used, both.to(tl.int32).to(tl.float32, bitcast=True), -3e38)
        weight = (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        partial = tl.load(partials + source * cfg.HEAD_DIM_V + dims, used & (dims < cfg.HEAD_DIM_V), other=0.0)
        new_max = tl.maximum(row_max, part_max)
        rescale, weight = tl.exp2(row_max - new_max), weight * tl.exp2(part_max - new_max)
        acc, row_sum, row_max = acc * rescale + weight * partial.to(tl.float32), row_sum * rescale + weight, new_max
    inverse, row_lse = finalize(row_max, row_sum, softmax)
    store_rows(out, batch, heads[:, None], tokens, live, dims, cfg.HEAD_DIM_V, acc * inverse)
    rows = (batch.to(tl.int64) * part.key_heads * cfg.GROUP + heads) * part.queries + tokens
    tl.store(lse + rows[:, None], row_lse, live[:, None])


def forward(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    into: Output,
    kernel: Any = _token_forward_kernel,
    tiles: Tiles | None = None,
) -> None:
    """A GPU may bring its own `kernel` for the partial results, and its `tiles`."""
    assert isinstance(params.layout, Tokens)
    tiles = tiles or tiles_for("token_forward", max(q.shape[3], v.shape[3]), q.element_size())
    cuts, softmax = partition(tiles, q, v, params.layout, params.softmax), softmax_params(params)
    rows = cuts.pairs * q.shape[2] // k.shape[2]
    tensors = *map(rows_of, (q, k, v)), plan.empty((rows, v.shape[3]), q.dtype), plan.empty((rows,), torch.int64)
    for work in sorted_parts(plan, q, v, params.layout, cuts):
        shared = work.pairs, work.part, softmax, cuts.cfg
        launch(plan, kernel, work.pieces, *tensors, *shared, **cuts.tiles.options)
        launch(plan, _merge_kernel, work.merges, *tensors[3:], rows_of(into.out), into.lse, *shared)
