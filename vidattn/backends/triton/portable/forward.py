"""The portable forward kernel: dense, causal, windowed, packed and block-sparse attention.

Where the weights have fp32's range, a block-sparse loop can keep the row maximum of its first steps, so that the others
take no maximum and rescale nothing. The rare row whose later weights grow too large is computed again the usual way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.arguments import can_use_tma, tile_arguments
from vidattn.backends.triton.eight_bit import Scales, quantize, quantize_queries, value_centre
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows, streamed
from vidattn.backends.triton.portable.forward_step import Queries, Running, run_steps
from vidattn.backends.triton.softmax import SoftmaxParams, finalize, initial_max
from vidattn.backends.triton.tiles import forward_tiles, padded_head_dim
from vidattn.backends.triton.traversal import (
    InnerLoop,
    Sizes,
    Tables,
    head_row,
    inner_loop,
    program_tile,
    query_tokens,
    result_rows,
)
from vidattn.core.layouts import Blocks
from vidattn.core.params import AttentionParams, Output

_MAX_ROW_SUM = tl.constexpr(2.0**90)  # It leaves 2^38 of fp32's range for the values.


@triton.jit
def _attend(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    lse: tl.tensor,
    scales: Scales,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    again: tl.tensor,
    mode: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Computes and stores the program's rows. Returns those that it left out, as their fixed maximum was too low.

    Given such rows as `again`, it stores only those, and updates the maximum in every step.
    """
    work = program_tile(sizes, tables, cfg)
    rows = work.first + tl.arange(0, cfg.BLOCK_M)
    tokens, live = query_tokens(work, rows, tables, cfg)
    query = load_rows(q, work.batch, work.head, tokens, live, tl.arange(0, cfg.BLOCK_D), cfg.HEAD_DIM)
    query_scales, seeds = 1.0, 0
    if cfg.QUANT_BLOCK:
        query, query_scales = quantize_queries(query, scales, work, tl.arange(0, cfg.BLOCK_D), cfg)
    if cfg.DROPOUT:
        seeds = tl.load(tables.dropout_seeds + head_row(work, work.head, sizes) * sizes.queries + tokens, live, other=0)

    loop = inner_loop(work, work.head, sizes, tables, cfg)
    if mode.FIXED_MAX:  # The first full tile gives each row a maximum, where the partial ones may not.
        online_steps = tl.minimum(loop.masked_steps + 1, loop.steps) if again is None else loop.steps
        loop = InnerLoop(online_steps, loop.steps, loop.origin, loop.end)
    zeros = tl.zeros([cfg.BLOCK_M], tl.float32)
    width: tl.constexpr = cfg.BLOCK_DV // mode.PARTS
    accs, lowest = (tl.zeros([cfg.BLOCK_M, width], tl.float32),) * mode.PARTS, initial_max(zeros, cfg)
    running = Running(accs, lowest, zeros, 1.0, lowest)
    queries = Queries(query, rows, query_scales, seeds)
    running = run_steps(running, queries, k, v, scales, work, loop, sizes, tables, softmax, True, mode, cfg)
    if again is None:
        running = run_steps(running, queries, k, v, scales, work, loop, sizes, tables, softmax, False, mode, cfg)

    tokens, live = query_tokens(work, rows, tables, cfg)
    tokens, places = result_rows(work, tokens, sizes, cfg)
    too_large = live & (running.row_sum > _MAX_ROW_SUM)
    if mode.FIXED_MAX:
        live &= ~too_large if again is None else again
    inverse, row_lse = finalize(running.row_max, running.row_sum, softmax)
    for part in tl.static_range(mode.PARTS):
        dims = tl.arange(part * width, (part + 1) * width)
        acc = running.accs[part] * (inverse * (softmax.dropout_scale * running.v_scale))[:, None]
        if cfg.QUANT_BLOCK and scales.value_centres is not None:
            acc += tl.where((running.row_sum > 0.0)[:, None], value_centre(scales, work, dims, cfg), 0.0)
        store_rows(out, work.batch, work.head, tokens, live, dims, cfg.HEAD_DIM_V, acc)
    tl.store(lse + places, row_lse, live)
    return too_large


@triton.jit
def _forward_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    lse: tl.tensor,
    scales: Scales,
    mode: tl.constexpr,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> None:
    left_out = _attend(q, k, v, out, lse, scales, sizes, tables, softmax, None, mode, cfg)
    if mode.FIXED_MAX:  # noqa: SIM102  It is known at compile time.
        if tl.max(left_out.to(tl.int32)) > 0:
            _attend(q, k, v, out, lse, scales, sizes, tables, softmax, left_out, mode, cfg)


def _is_contiguous(x: Tensor) -> bool:
    """Tells whether each head's rows follow one another in memory."""
    return x.stride(1) == x.shape[3] and x.stride(3) == 1


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    layout, head_size, scales = params.layout, max(q.shape[3], v.shape[3]), None
    keys, values = k, v
    if params.eight_bit is not None:
        keys, values, scales = quantize(plan, k, v, params)
    contiguous = (
        isinstance(layout, Blocks)
        and gpu.architecture().mma_sync
        and keys.shape[1] == layout.key_length
        and all(map(_is_contiguous, (keys, values)))
    )
    query_block = layout.query_block if isinstance(layout, Blocks) and contiguous else None
    tiles = forward_tiles(head_size, keys.element_size(), values.element_size(), query_block)
    use_tma = can_use_tma(layout, keys, values)
    programs, tiles, shared = tile_arguments(plan, q, v, params, tiles, use_tma=use_tma)
    mode = kernel_config(
        CONTIGUOUS=contiguous,
        FIXED_MAX=contiguous and values.dtype == torch.bfloat16 and params.softmax.softpick_eps is None,
        FP8=values.dtype == torch.float8_e4m3fn,
        # Triton gives each warp rows of its own only in a product that is no wider than it is high.
        PARTS=max(1, padded_head_dim(v.shape[3]) // tiles.block_m) if contiguous and tiles.block_m >= 64 else 1,
    )
    tensors = rows_of(q), *(streamed(x, tiles.block_n, use_tma) for x in (keys, values)), rows_of(into.out), into.lse
    launch(plan, _forward_kernel, programs, *tensors, scales, mode, *shared, **tiles.options)
