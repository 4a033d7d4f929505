"""The portable forward kernel: dense, causal, windowed, packed and block-sparse attention."""

import math

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import can_use_tma, tile_arguments, zero_unowned_rows
from vidattn.backends.triton.eight_bit import (
    Scales,
    interleave,
    load_scales,
    load_values,
    quantize,
    quantize_queries,
    value_centre,
)
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, load_rows, load_tile, rows_of, store_rows, streamed
from vidattn.backends.triton.softmax import (
    SoftmaxParams,
    dropout_keeps,
    finalize,
    initial_max,
    online_softmax_step,
    soft_cap,
)
from vidattn.backends.triton.tiles import Tiles, tiles_for
from vidattn.backends.triton.traversal import (
    Sizes,
    Tables,
    head_row,
    inner_loop,
    mask_partial_tile,
    program_tile,
    query_tokens,
    step_start,
)
from vidattn.core.layouts import Band, Blocks
from vidattn.core.params import AttentionParams, Output


@triton.jit
def _forward_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    lse: tl.tensor,
    scales: Scales,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> None:
    work = program_tile(sizes, tables, cfg)
    key_end = work.key_start + work.keys
    rows = work.first + tl.arange(0, cfg.BLOCK_M)
    tokens, live = query_tokens(work, rows, tables, cfg)
    query_rows = head_row(work, work.head, sizes) * sizes.queries + tokens
    query = load_rows(q, work.batch, work.head, tokens, live, tl.arange(0, cfg.BLOCK_D), cfg.HEAD_DIM)
    if cfg.QUANT_BLOCK:
        query, query_scale = quantize_queries(query, scales, work, tl.arange(0, cfg.BLOCK_D), cfg)
    if cfg.DROPOUT:
        seeds = tl.load(tables.dropout_seeds + query_rows, live, other=0)

    row_sum = tl.zeros([cfg.BLOCK_M], tl.float32)
    row_max = initial_max(row_sum, cfg)
    acc = tl.zeros([cfg.BLOCK_M, cfg.BLOCK_DV], tl.float32)
    loop = inner_loop(work, work.head, sizes, tables, cfg)
    for masked in tl.static_range(1, -1, -1):
        for step in range(0 if masked else loop.masked_steps, loop.masked_steps if masked else loop.steps):
            first = step_start(loop, step, cfg)
            columns, start = first + tl.arange(0, cfg.BLOCK_N), work.key_start + first
            key = load_tile(k, work.batch, work.key_head, start, key_end, cfg.HEAD_DIM, cfg.BLOCK_D, masked, cfg)
            if cfg.QUANT_BLOCK:
                key_scale, value_scale = load_scales(scales, work, first, cfg)
                scores = tl.dot(query, key.T, out_dtype=tl.int32).to(tl.float32) * (query_scale * key_scale)[:, None]
            else:
                scores = soft_cap(tl.dot(query, key.T, input_precision=cfg.INPUT_PRECISION), softmax, cfg)
            if masked:
                scores = mask_partial_tile(scores, work, rows, columns, sizes, tables, softmax, cfg)
            weights, rescale, row_max, row_sum = online_softmax_step(scores, row_max, row_sum, softmax, cfg)
            if cfg.DROPOUT:
                weights = tl.where(dropout_keeps(seeds[:, None], columns[None, :], softmax), weights, 0.0)
            if cfg.QUANT_BLOCK:
                value = load_values(v, work.batch, work.key_head, first, cfg)
                acc = acc * rescale[:, None] + tl.dot(interleave(weights).to(value.dtype), value) * value_scale
            else:
                value = load_tile(
                    v, work.batch, work.key_head, start, key_end, cfg.HEAD_DIM_V, cfg.BLOCK_DV, masked, cfg
                )
                acc = tl.dot(
                    weights.to(value.dtype), value, acc * rescale[:, None], input_precision=cfg.INPUT_PRECISION
                )

    inverse, row_lse = finalize(row_max, row_sum, softmax)
    acc *= (inverse * softmax.dropout_scale)[:, None]
    if cfg.QUANT_BLOCK:
        acc += tl.where((row_sum > 0.0)[:, None], value_centre(scales, work, tl.arange(0, cfg.BLOCK_DV), cfg), 0.0)
    store_rows(out, work.batch, work.head, tokens, live, tl.arange(0, cfg.BLOCK_DV), cfg.HEAD_DIM_V, acc)
    tl.store(lse + query_rows, row_lse, live)


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    layout, head_size, scales = params.layout, max(q.shape[3], v.shape[3]), None
    zero_unowned_rows(plan, layout, into.out)
    if isinstance(layout, Band) and layout.query_bounds is not None:
        plan.call(Tensor.fill_, into.lse, -math.inf)
    keys, values, tiles = k, v, tiles_for("forward", head_size, q.element_size())
    if params.eight_bit is not None:
        assert isinstance(layout, Blocks)
        keys, values, scales = quantize(plan, k, v, layout, params.eight_bit)
        tiles = Tiles(128 if head_size <= 128 else 64, 64, 4, 2)
    use_tma = can_use_tma(layout, keys, values)
    programs, tiles, shared = tile_arguments(plan, q, v, params, tiles, use_tma=use_tma)
    tensors = rows_of(q), *(streamed(x, tiles.block_n, use_tma) for x in (keys, values)), rows_of(into.out), into.lse
    launch(plan, _forward_kernel, programs, *tensors, scales, *shared, **tiles.options)
