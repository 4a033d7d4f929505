"""The portable backward pass: one kernel for dq and one for dk and dv, so that no sum depends on timing."""

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import can_use_tma, tile_arguments
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, load_rows, load_tile, rows_of, store_rows, streamed
from vidattn.backends.triton.passes.preprocess import RowStats, preprocess
from vidattn.backends.triton.softmax import SoftmaxParams, dropout_keeps, mask_scores, soft_cap, softmax_backward
from vidattn.backends.triton.tiles import backward_tiles
from vidattn.backends.triton.traversal import (
    Sizes,
    Tables,
    add_bias_grads,
    fill_bias,
    first_slot,
    head_row,
    in_window,
    inner_loop,
    mask_partial_tile,
    program_tile,
    query_tokens,
    step_start,
    valid_keys,
)
from vidattn.core.layouts import Blocks
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads


@triton.jit
def _query_grads_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    out_grad: Rows,
    stats: RowStats,
    q_grad: Rows,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> None:
    work = program_tile(sizes, tables, cfg)
    key_end = work.key_start + work.keys
    rows, dims = work.first + tl.arange(0, cfg.BLOCK_M), tl.arange(0, cfg.BLOCK_D)
    slots, inside = work.query_start + rows, rows < work.queries
    query = load_rows(q, work.batch, work.head, slots, inside, dims, cfg.HEAD_DIM)
    grad = load_rows(out_grad, work.batch, work.head, slots, inside, tl.arange(0, cfg.BLOCK_DV), cfg.HEAD_DIM_V)
    row, places = head_row(work, work.head, sizes), first_slot(work, work.head, sizes) + rows
    row_lse = tl.load(stats.lse + places, inside, other=float("inf"))
    delta = tl.load(stats.delta + places, inside, other=0.0)
    if cfg.DROPOUT:
        seeds = tl.load(tables.dropout_seeds + row * sizes.queries + slots, inside, other=0)

    acc = tl.zeros([cfg.BLOCK_M, cfg.BLOCK_D], tl.float32)
    loop = inner_loop(work, work.head, sizes, tables, cfg)
    for masked in tl.static_range(1, -1, -1):
        for step in range(0 if masked else loop.masked_steps, loop.masked_steps if masked else loop.steps):
            first = step_start(loop, step, cfg)
            columns, start = first + tl.arange(0, cfg.BLOCK_N), work.key_start + first
            key = load_tile(k, work.batch, work.key_head, start, key_end, cfg.HEAD_DIM, cfg.BLOCK_D, masked, cfg)
            value = load_tile(v, work.batch, work.key_head, start, key_end, cfg.HEAD_DIM_V, cfg.BLOCK_DV, masked, cfg)
            scores = soft_cap(tl.dot(query, key.T, input_precision=cfg.INPUT_PRECISION), softmax, cfg)
            weight_grads = tl.dot(grad, value.T, input_precision=cfg.INPUT_PRECISION)
            if masked:
                scores = mask_partial_tile(scores, work, rows, columns, sizes, tables, softmax, cfg)
            if cfg.DROPOUT:
                weight_grads *= tl.where(
                    dropout_keeps(seeds[:, None], columns[None, :], softmax), softmax.dropout_scale, 0.0
                )
            _, score_grads = softmax_backward(scores, weight_grads, row_lse[:, None], delta[:, None], softmax, cfg)
            acc = tl.dot(score_grads.to(key.dtype), key, acc, input_precision=cfg.INPUT_PRECISION)

    tokens, live = query_tokens(work, rows, tables, cfg)
    store_rows(q_grad, work.batch, work.head, tokens, live, dims, cfg.HEAD_DIM, acc * softmax.scale)


@triton.jit
def _key_grads_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    out_grad: Rows,
    stats: RowStats,
    k_grad: Rows,
    v_grad: Rows,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> None:
    """Computes dk and dv. Its tiles are transposed, keys by queries, so no product needs a transpose in registers."""
    work = program_tile(sizes, tables, cfg)
    rows = work.first + tl.arange(0, cfg.BLOCK_N)
    dims, value_dims = tl.arange(0, cfg.BLOCK_D), tl.arange(0, cfg.BLOCK_DV)
    slots, inside, query_end = work.key_start + rows, rows < work.keys, work.query_start + work.queries
    key = load_rows(k, work.batch, work.head, slots, inside, dims, cfg.HEAD_DIM)
    value = load_rows(v, work.batch, work.head, slots, inside, value_dims, cfg.HEAD_DIM_V)

    key_acc = tl.zeros([cfg.BLOCK_N, cfg.BLOCK_D], tl.float32)
    value_acc = tl.zeros([cfg.BLOCK_N, cfg.BLOCK_DV], tl.float32)
    bias_acc = tl.zeros([cfg.BLOCK_N], tl.float32)
    for member in range(sizes.group if cfg.GQA else 1):
        head = work.head * sizes.group + member
        loop = inner_loop(work, head, sizes, tables, cfg)
        row, base = head_row(work, head, sizes), first_slot(work, head, sizes)
        for masked in tl.static_range(0 if cfg.SPARSE and not cfg.FILL_GROUP else 1, -1, -1):
            for step in range(0 if masked else loop.masked_steps, loop.masked_steps if masked else loop.steps):
                first = step_start(loop, step, cfg)
                columns = first + tl.arange(0, cfg.BLOCK_M)
                if cfg.VARLEN:
                    first += work.query_start
                places = first + tl.arange(0, cfg.BLOCK_M)
                query = load_tile(q, work.batch, head, first, query_end, cfg.HEAD_DIM, cfg.BLOCK_D, masked, cfg)
                grad = load_tile(
                    out_grad, work.batch, head, first, query_end, cfg.HEAD_DIM_V, cfg.BLOCK_DV, masked, cfg
                )
                if masked:
                    row_lse = tl.load(stats.lse + base + columns, places < query_end, other=float("inf"))
                    delta = tl.load(stats.delta + base + columns, places < query_end, other=0.0)
                else:
                    row_lse = tl.load(stats.lse + base + columns)
                    delta = tl.load(stats.delta + base + columns)
                scores = soft_cap(tl.dot(key, query.T, input_precision=cfg.INPUT_PRECISION), softmax, cfg)
                weight_grads = tl.dot(value, grad.T, input_precision=cfg.INPUT_PRECISION)
                if masked and cfg.WINDOW:
                    scores = mask_scores(scores, in_window(work, columns[None, :], rows[:, None], sizes), cfg)
                if masked and cfg.FILL_GROUP:
                    scores += fill_bias(work, head, first, rows, sizes, tables, softmax.scale, cfg)[:, None]
                if cfg.DROPOUT:
                    seeds = tl.load(tables.dropout_seeds + row * sizes.queries + places, places < query_end)
                    kept = dropout_keeps(seeds[None, :], rows[:, None], softmax)
                    weight_grads = tl.where(kept, weight_grads * softmax.dropout_scale, 0.0)
                weights, score_grads = softmax_backward(
                    scores, weight_grads, row_lse[None, :], delta[None, :], softmax, cfg
                )
                if cfg.DROPOUT:
                    weights = tl.where(kept, weights, 0.0)
                if masked and tables.centroid_bias_grad is not None:
                    bias_acc += tl.sum(score_grads, 1)
                value_acc = tl.dot(weights.to(grad.dtype), grad, value_acc, input_precision=cfg.INPUT_PRECISION)
                key_acc = tl.dot(score_grads.to(query.dtype), query, key_acc, input_precision=cfg.INPUT_PRECISION)

    if tables.centroid_bias_grad is not None:
        add_bias_grads(work, rows, bias_acc, sizes, tables, cfg)
    # A masked key spoils only its own row, so the loop needs no mask for it.
    valid = valid_keys(work, rows, sizes, tables, cfg)[:, None]
    key_acc, value_acc = (
        tl.where(valid, key_acc * softmax.scale, 0.0),
        tl.where(valid, value_acc * softmax.dropout_scale, 0.0),
    )
    store_rows(k_grad, work.batch, work.head, slots, inside, dims, cfg.HEAD_DIM, key_acc)
    store_rows(v_grad, work.batch, work.head, slots, inside, value_dims, cfg.HEAD_DIM_V, value_acc)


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
    sparse = isinstance(params.layout, Blocks)
    stats, queries, out_grad = preprocess(plan, q, v, params, output, grads, permute=sparse)
    use_tma = can_use_tma(params.layout, queries, k, v, out_grad)

    tiles = backward_tiles("query_grads", q, v, sparse)
    programs, tiles, shared = tile_arguments(plan, q, v, params, tiles, use_tma=use_tma)
    tensors = rows_of(queries), *(streamed(x, tiles.block_n, use_tma) for x in (k, v)), rows_of(out_grad)
    launch(plan, _query_grads_kernel, programs, *tensors, stats, rows_of(into.q), *shared, **tiles.options)

    tiles = backward_tiles("key_grads", q, v, sparse)
    programs, tiles, shared = tile_arguments(plan, q, v, params, tiles, use_tma=use_tma, over_keys=True)
    query_tiles, grad_tiles = (streamed(x, tiles.block_m, use_tma) for x in (queries, out_grad))
    tensors, results = (query_tiles, rows_of(k), rows_of(v), grad_tiles), (rows_of(into.k), rows_of(into.v))
    launch(plan, _key_grads_kernel, programs, *tensors, stats, *results, *shared, **tiles.options)
