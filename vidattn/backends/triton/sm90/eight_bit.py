"""The Hopper forward kernel in 8 bits. A program is one warpgroup with 64 queries, and loads its own tiles.

The products take half as long as in 16 bits, which leaves the exponentials as the limit. Three plain programs on an
SM keep those busier than two warpgroups that overlap their own steps.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import tile_arguments
from vidattn.backends.triton.eight_bit import Scales, quantize
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, rows_of
from vidattn.backends.triton.sm90.eight_bit_step import (
    add_values,
    init_softmax_state,
    key_bias,
    load_queries,
    load_tiles,
    make_stream,
    start_scores,
    store_results,
    take_scores,
    tile_scales,
)
from vidattn.backends.triton.sm90.pipeline import barrier, descriptor, tile_at
from vidattn.backends.triton.softmax import SoftmaxParams
from vidattn.backends.triton.tiles import Tiles, padded_head_dim
from vidattn.backends.triton.traversal import Sizes, Tables, half_starts, inner_loop, program_tile
from vidattn.core.params import AttentionParams, Output

_TILES = Tiles(block_m=64, block_n=128, num_warps=4, num_stages=2)
_REGISTERS = 168  # the most that leaves room for three programs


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
    work = program_tile(sizes, tables, cfg)
    loop = inner_loop(work, work.head, sizes, tables, cfg)
    stream = make_stream(k, v, 2, cfg)
    fence_async_shared()
    barrier()
    zero, one = gl.to_tensor(0), gl.to_tensor(1.0)
    first, second, own_scales = (zero, zero), (zero, zero), ((one, one), (one, one))
    if loop.steps > 0:
        first, second = half_starts(loop, 0, cfg), half_starts(loop, gl.minimum(1, loop.steps - 1), cfg)
        load_tiles(stream, 0, first, True, work, cfg)
        own_scales = tile_scales(scales, work, first, cfg)
    query, query_scale = load_queries(q, scales, work, work.first, tables, softmax, cfg)

    sums = init_softmax_state(cfg)
    for masked in gl.static_range(1, -1, -1):
        for step in range(0 if masked else loop.masked_steps, loop.masked_steps if masked else loop.steps):
            slot = step % 2
            mbarrier.wait(stream.full.index(slot), (step // 2) & 1)
            scoring = start_scores(query, tile_at(stream.key_tiles, slot))
            # While that runs, the next step's loads start.
            barrier()
            load_tiles(stream, 1 - slot, second, step + 1 < loop.steps, work, cfg)
            third = half_starts(loop, gl.minimum(step + 2, loop.steps - 1), cfg)
            upcoming = tile_scales(scales, work, second, cfg)
            bias = key_bias(work, first, sizes, tables, softmax, cfg) if masked else None
            scores = warpgroup_mma_wait(0, deps=[scoring])
            weights, factor, sums = take_scores(scores, bias, query_scale, own_scales, sums, cfg)
            sums = add_values(weights, factor, tile_at(stream.value_tiles, slot), sums)
            first, second, own_scales = second, third, upcoming
    store_results(out, lse, sums, scales, work, work.first, sizes, tables, softmax, cfg)


def kernel_arguments(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output
) -> tuple[int, tuple[Any, ...]]:
    """Quantizes k and v. Returns the query tiles of a head, and the arguments of either 8-bit kernel."""
    keys, values, scales = quantize(plan, k, v, params)
    shared = tile_arguments(plan, q, v, params, _TILES, use_tma=True, gathers=True).shared
    tensors = rows_of(q), descriptor(keys, values.shape[3]), descriptor(values, padded_head_dim(v.shape[3]))
    return shared[0].tiles, (*tensors, rows_of(into.out), into.lse, scales, *shared)


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    tiles, arguments = kernel_arguments(plan, q, k, v, params, into)
    launch(plan, _hopper_eight_bit_kernel, q.shape[0] * q.shape[2] * tiles, *arguments, num_warps=4, maxnreg=_REGISTERS)
