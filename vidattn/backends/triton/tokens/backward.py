"""The backward pass: dk and dv for each piece and a partial dq for each pair, then sums in a fixed order."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.passes.preprocess import RowStats, preprocess
from vidattn.backends.triton.softmax import SoftmaxParams, mask_scores, softmax_backward, softmax_params
from vidattn.backends.triton.tiles import backward_tiles, padded_head_dim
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
from vidattn.backends.triton.traversal import SLOT_ALIGNMENT
from vidattn.core.layouts import Band, Tokens
from vidattn.core.order import cdiv
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads
from vidattn.core.softmax import Softmax


class _Scratch(NamedTuple):
    """A partial dq for each pair. dk and dv for each piece that starts at a multiple of the cut."""

    q: Any
    k: Any
    v: Any


@triton.jit
def _add_rows(x: Rows, batch: tl.tensor, head: tl.tensor, keys: tl.tensor, size: tl.constexpr, tile: tl.tensor) -> None:
    dims = tl.arange(0, tile.shape[1])
    before = load_rows(x, batch, head, keys, keys >= 0, dims, size)
    store_rows(x, batch, head, keys, keys >= 0, dims, size, before.to(tl.float32) + tile)


@triton.jit
def _piece_tile(scratch: tl.tensor, multiple: tl.tensor, rows: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    return (
        scratch
        + tl.cast(multiple, tl.int64) * (rows * width)
        + tl.arange(0, rows)[:, None] * width
        + tl.arange(0, width)
    )


@triton.jit
def _token_grads_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    out_grad: Rows,
    stats: RowStats,
    scratch: _Scratch,
    k_grad: Rows,
    v_grad: Rows,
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
        key_acc = tl.zeros([cfg.BLOCK_N, cfg.BLOCK_D], tl.float32)
        value_acc = tl.zeros([cfg.BLOCK_N, cfg.BLOCK_DV], tl.float32)
        first_head = batch.to(tl.int64) * part.key_heads * cfg.GROUP
        for first in range(piece.first, piece.end, cfg.BLOCK_M):
            live, tokens, members, targets = piece_rows(piece, first + tl.arange(0, cfg.BLOCK_M), pairs, cfg)
            heads = key_head * cfg.GROUP + members
            query = load_rows(q, batch, heads[:, None], tokens, live, dims, cfg.HEAD_DIM)
            grad = load_rows(out_grad, batch, heads[:, None], tokens, live, value_dims, cfg.HEAD_DIM_V)
            rows = (first_head + heads) * (tl.cdiv(part.queries, SLOT_ALIGNMENT) * SLOT_ALIGNMENT) + tokens
            row_lse = tl.load(stats.lse + rows, live, other=float("inf"))
            delta = tl.load(stats.delta + rows, live, other=0.0)
            scores = tl.dot(key, query.T, input_precision=cfg.INPUT_PRECISION)
            scores = mask_scores(scores, sees(tokens[None, :], keys[:, None], part, cfg), cfg)
            weight_grads = tl.dot(value, grad.T, input_precision=cfg.INPUT_PRECISION)
            weights, score_grads = softmax_backward(
                scores, weight_grads, row_lse[None, :], delta[None, :], softmax, cfg
            )
            score_grads = score_grads.to(key.dtype)
            value_acc = tl.dot(weights.to(grad.dtype), grad, value_acc, input_precision=cfg.INPUT_PRECISION)
            key_acc = tl.dot(score_grads, query, key_acc, input_precision=cfg.INPUT_PRECISION)
            partial = tl.dot(key.T, score_grads, input_precision=cfg.INPUT_PRECISION) * softmax.scale
            places = scratch.q + targets[None, :] * cfg.HEAD_DIM + dims[:, None]
            tl.store(places, partial, live[None, :] & (dims < cfg.HEAD_DIM)[:, None], eviction_policy="evict_first")

        multiple = tl.program_id(0) - part.batch_heads * part.tiles
        if multiple < 0:
            _add_rows(k_grad, batch, key_head, keys, cfg.HEAD_DIM, key_acc * softmax.scale)
            _add_rows(v_grad, batch, key_head, keys, cfg.HEAD_DIM_V, value_acc)
        else:
            tl.store(_piece_tile(scratch.k, multiple, cfg.BLOCK_N, cfg.BLOCK_D), key_acc * softmax.scale)
            tl.store(_piece_tile(scratch.v, multiple, cfg.BLOCK_N, cfg.BLOCK_DV), value_acc)


@triton.jit
def _sum_pieces_kernel(
    scratch: _Scratch, k_grad: Rows, v_grad: Rows, pairs: Pairs, part: TokenPart, cfg: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    first, end = tl.load(pairs.starts + tile) // cfg.CUT + 1, tl.cdiv(tl.load(pairs.starts + tile + 1), cfg.CUT)
    if first < end:
        batch, key_head, keys = tile_keys(tile, tl.arange(0, cfg.BLOCK_N), pairs, part, cfg)
        key_acc = tl.zeros([cfg.BLOCK_N, cfg.BLOCK_D], tl.float32)
        value_acc = tl.zeros([cfg.BLOCK_N, cfg.BLOCK_DV], tl.float32)
        for multiple in range(first, end):
            key_acc += tl.load(_piece_tile(scratch.k, multiple, cfg.BLOCK_N, cfg.BLOCK_D))
            value_acc += tl.load(_piece_tile(scratch.v, multiple, cfg.BLOCK_N, cfg.BLOCK_DV))
        _add_rows(k_grad, batch, key_head, keys, cfg.HEAD_DIM, key_acc)
        _add_rows(v_grad, batch, key_head, keys, cfg.HEAD_DIM_V, value_acc)


@triton.jit
def _sum_pairs_kernel(partials: tl.tensor, q_grad: Rows, pairs: Pairs, part: TokenPart, cfg: tl.constexpr) -> None:
    batch, live, tokens, heads, pair = merged_rows(part, cfg)
    dims = tl.arange(0, cfg.BLOCK_D)
    acc = tl.zeros([MERGE_ROWS, cfg.BLOCK_D], tl.float32)
    for slot in tl.range(part.slots, loop_unroll_factor=4):
        used, source = partial_rows(pairs, pair + slot, heads, live, cfg)
        used &= dims < cfg.HEAD_DIM
        acc += tl.load(partials + source * cfg.HEAD_DIM + dims, used, other=0.0).to(tl.float32)
    store_rows(q_grad, batch, heads[:, None], tokens, live, dims, cfg.HEAD_DIM, acc)


def backward(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    output: Output,
    grads: OutputGrads,
    into: InputGrads,
) -> None:
    assert isinstance(params.layout, Tokens)
    stats = preprocess(plan, q, v, AttentionParams(Band(), Softmax(1.0)), output, grads, permute=False)[0]
    tiles = backward_tiles("token_grads", q, v)
    cuts, softmax = partition(tiles, q, v, params.layout, params.softmax), softmax_params(params)
    # Where a head takes several parts, each adds to dk and dv, and must not round them again.
    in_place = cuts.tokens == q.shape[1]
    sums = [x if in_place else plan.empty(x.shape, torch.float32) for x in (into.k, into.v)]
    for x in sums:
        plan.call(Tensor.zero_, x)
    pieces = cdiv(cuts.pairs, cuts.cut), cuts.tiles.block_n
    scratch = _Scratch(
        plan.empty((cuts.pairs * q.shape[2] // k.shape[2], q.shape[3]), q.dtype),
        *(plan.empty((*pieces, padded_head_dim(x.shape[3])), torch.float32) for x in (k, v)),
    )
    sources = *map(rows_of, (q, k, v, grads.out)), stats
    for work in sorted_parts(plan, q, v, params.layout, cuts):
        targets = scratch, *map(rows_of, sums), work.pairs, work.part
        launch(plan, _token_grads_kernel, work.pieces, *sources, *targets, softmax, cuts.cfg, **cuts.tiles.options)
        launch(plan, _sum_pieces_kernel, work.tiles, *targets, cuts.cfg, num_warps=8)
        launch(plan, _sum_pairs_kernel, work.merges, scratch.q, rows_of(into.q), work.pairs, work.part, cuts.cfg)
    if not in_place:
        plan.call(Tensor.copy_, into.k, sums[0])
        plan.call(Tensor.copy_, into.v, sums[1])
