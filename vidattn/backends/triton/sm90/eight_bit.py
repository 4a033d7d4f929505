"""The Hopper forward kernel in 8 bits. A program is one warpgroup with 64 queries, and loads its own tiles.

The products take half as long as in 16 bits, which leaves the exponentials as the limit. Three plain programs on an
SM keep those busier than two warpgroups that overlap their own steps.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import tile_arguments
from vidattn.backends.triton.eight_bit import Scales, interleave, load_scales, quantize, quantize_queries, value_centre
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.sm90.pipeline import allocate, barrier, descriptor, make_barriers, tile_at
from vidattn.backends.triton.softmax import SoftmaxParams, finalize, initial_max, online_softmax_step
from vidattn.backends.triton.tiles import Tiles, padded_head_dim
from vidattn.backends.triton.traversal import (
    Sizes,
    Tables,
    WorkTile,
    fill_bias,
    head_row,
    inner_loop,
    program_tile,
    query_tokens,
    step_start,
    valid_keys,
)
from vidattn.core.layouts import Blocks
from vidattn.core.params import AttentionParams, Output

_TILES = Tiles(block_m=64, block_n=128, num_warps=4, num_stages=2)
_REGISTERS = 168  # the most that leaves room for three programs


class _Stream(NamedTuple):
    k: Any
    v: Any
    key_tiles: Any
    value_tiles: Any
    full: Any


@gluon.jit
def _tma_load(
    stream: _Stream, slot: gl.tensor, first: gl.tensor, wanted: gl.tensor, work: WorkTile, cfg: gl.constexpr
) -> None:
    head, full, row = work.key_head, stream.full.index(slot), first // cfg.BLOCK_N * cfg.BLOCK_DV
    mbarrier.expect(full, stream.k.block_type.nbytes + stream.v.block_type.nbytes, pred=wanted)
    tma.async_copy_global_to_shared(
        stream.k, [work.batch, head, first, 0], full, stream.key_tiles.index(slot), pred=wanted
    )
    tma.async_copy_global_to_shared(
        stream.v, [work.batch, head, row, 0], full, stream.value_tiles.index(slot), pred=wanted
    )


@gluon.jit
def _hopper_eight_bit_kernel(
    q: Rows,
    k: gl.tensor,
    v: gl.tensor,
    out: Rows,
    lse: gl.tensor,
    scales: Scales,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: gl.constexpr,
) -> None:
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cfg.BLOCK_N, 32])
    out_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cfg.BLOCK_DV, 32])
    score_rows: gl.constexpr = gl.SliceLayout(1, score_layout)
    out_rows: gl.constexpr = gl.SliceLayout(1, out_layout)
    memory_layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    memory_rows: gl.constexpr = gl.SliceLayout(1, memory_layout)
    memory_dims: gl.constexpr = gl.SliceLayout(0, memory_layout)

    work = program_tile(sizes, tables, cfg)
    loop = inner_loop(work, work.head, sizes, tables, cfg)
    stream = _Stream(k, v, allocate(k, 2), allocate(v, 2), make_barriers(2, 1))
    fence_async_shared()
    barrier()
    first, second, key_scale, value_scale = 0, 0, 1.0, 1.0
    if loop.steps > 0:
        first, second = step_start(loop, 0, cfg), step_start(loop, gl.minimum(1, loop.steps - 1), cfg)
        _tma_load(stream, 0, first, True, work, cfg)
        key_scale, value_scale = load_scales(scales, work, first, cfg)

    tokens, live = query_tokens(work, work.first + gl.arange(0, cfg.BLOCK_M, memory_rows), tables, cfg)
    gathered = load_rows(q, work.batch, work.head, tokens, live, gl.arange(0, cfg.BLOCK_D, memory_dims), cfg.HEAD_DIM)
    rounded, query_scales = quantize_queries(gathered, scales, work, gl.arange(0, cfg.BLOCK_D, memory_dims), cfg)
    query_scale = gl.convert_layout(query_scales, score_rows)
    query = gl.allocate_shared_memory(
        gl.int8, [cfg.BLOCK_M, cfg.BLOCK_D], gl.NVMMASharedLayout(cfg.BLOCK_D, 8), rounded
    )
    fence_async_shared()
    barrier()

    no_scores = gl.zeros([cfg.BLOCK_M, cfg.BLOCK_N], gl.int32, score_layout)
    no_sums = gl.zeros([cfg.BLOCK_M, cfg.BLOCK_DV], gl.float32, out_layout)
    acc, unit = no_sums, 1.0  # `acc` counts in the latest values' scale.
    row_sum = gl.zeros([cfg.BLOCK_M], gl.float32, score_rows)
    row_max = initial_max(row_sum, cfg)
    for masked in gl.static_range(1, -1, -1):
        for step in range(0 if masked else loop.masked_steps, loop.masked_steps if masked else loop.steps):
            slot = step % 2
            mbarrier.wait(stream.full.index(slot), (step // 2) & 1)
            key, value = tile_at(stream.key_tiles, slot), tile_at(stream.value_tiles, slot)
            scoring = warpgroup_mma(query, key.permute((1, 0)), no_scores, use_acc=False, is_async=True)
            # While that runs, the next step's loads start.
            barrier()
            _tma_load(stream, 1 - slot, second, step + 1 < loop.steps, work, cfg)
            third = step_start(loop, gl.minimum(step + 2, loop.steps - 1), cfg)
            upcoming = load_scales(scales, work, second, cfg)
            if masked:
                keys = first + gl.arange(0, cfg.BLOCK_N, gl.BlockedLayout([1], [32], [4], [0]))
                if cfg.FILL_GROUP:
                    bias = fill_bias(work, work.head, work.first, keys, sizes, tables, softmax.scale, cfg)
                else:
                    valid = valid_keys(work, keys, sizes, tables, cfg)
                    bias = gl.where(valid, 0.0, float("-inf"))
            scores, row_scales = warpgroup_mma_wait(0, deps=[scoring]).to(gl.float32), query_scale * key_scale
            if masked:
                scores = (
                    scores * row_scales[:, None] + gl.convert_layout(bias, gl.SliceLayout(0, score_layout))[None, :]
                )
            weights_f32, rescale, row_max, row_sum = online_softmax_step(
                scores, row_max, row_sum, softmax, cfg, None if masked else row_scales
            )
            weights = gl.convert_layout(interleave(weights_f32), gl.DotOperandLayout(0, out_layout, 4)).to(
                gl.float8e4nv
            )
            # The tensor cores keep only 14 bits of a sum of fp8 products, so each step's stays apart.
            factor = gl.convert_layout(rescale * (unit / value_scale), out_rows)[:, None]
            acc = acc * factor + warpgroup_mma(weights, value.permute((1, 0)), no_sums, use_acc=False)
            first, second, unit = second, third, value_scale
            key_scale, value_scale = upcoming

    inverse, row_lse = finalize(row_max, row_sum, softmax)
    centre = value_centre(scales, work, gl.arange(0, cfg.BLOCK_DV, gl.SliceLayout(0, out_layout)), cfg)
    acc = acc * gl.convert_layout(inverse * unit, out_rows)[:, None]
    acc += gl.where(gl.convert_layout(row_sum > 0.0, out_rows)[:, None], centre[None, :], 0.0)
    result = gl.convert_layout(acc.to(out.data.dtype.element_ty), memory_layout)
    tokens, live = query_tokens(work, work.first + gl.arange(0, cfg.BLOCK_M, memory_rows), tables, cfg)
    store_rows(
        out, work.batch, work.head, tokens, live, gl.arange(0, cfg.BLOCK_DV, memory_dims), cfg.HEAD_DIM_V, result
    )
    rows, present = query_tokens(work, work.first + gl.arange(0, cfg.BLOCK_M, score_rows), tables, cfg)
    gl.store(lse + head_row(work, work.head, sizes) * sizes.queries + rows, row_lse, present)


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    assert isinstance(params.layout, Blocks) and params.eight_bit is not None
    keys, values, scales = quantize(plan, k, v, params.layout, params.eight_bit)
    programs, tiles, shared = tile_arguments(plan, q, v, params, _TILES, use_tma=True)
    tensors = rows_of(q), descriptor(keys, tiles.block_n), descriptor(values, padded_head_dim(v.shape[3]))
    results = rows_of(into.out), into.lse
    launch(
        plan, _hopper_eight_bit_kernel, programs, *tensors, *results, scales, *shared, num_warps=4, maxnreg=_REGISTERS
    )
