"""The Hopper forward kernel in 8 bits, where every query sees every key.

Three consumer warpgroups of 64 queries share the tiles that a producer warp loads. That reads a third as much from L2
as the block-sparse kernel does.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from vidattn.backends.plan import Plan
from vidattn.backends.triton.eight_bit import Scales
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows
from vidattn.backends.triton.sm90.eight_bit import kernel_arguments
from vidattn.backends.triton.sm90.eight_bit_step import (
    Stream,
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
from vidattn.backends.triton.sm90.pipeline import make_barriers, tile_at
from vidattn.backends.triton.softmax import SoftmaxParams
from vidattn.backends.triton.traversal import Sizes, Tables, WorkTile, half_starts, inner_loop, work_tile
from vidattn.core.order import cdiv
from vidattn.core.params import AttentionParams, Output

_CONSUMERS, _STAGES = gl.constexpr(3), gl.constexpr(4)


@gluon.jit
def _work(group: gl.constexpr, sizes: Sizes, tables: Tables, cfg: gl.constexpr) -> WorkTile:
    """Returns a consumer's tile. One past the end of a head repeats the last, and stores the same results."""
    programs = gl.cdiv(sizes.tiles, _CONSUMERS)
    tile = gl.minimum(gl.program_id(0) % programs * _CONSUMERS + group, sizes.tiles - 1)
    return work_tile(gl.program_id(0) // programs * sizes.tiles + tile, sizes, tables, cfg)


@gluon.jit
def _producer(
    stream: Stream, empty: gl.shared_memory_descriptor, sizes: Sizes, tables: Tables, cfg: gl.constexpr
) -> None:
    work = _work(0, sizes, tables, cfg)
    loop = inner_loop(work, work.head, sizes, tables, cfg)
    for step in range(loop.steps):
        starts = half_starts(loop, step, cfg)
        mbarrier.wait(empty.index(step % _STAGES), ((step // _STAGES) & 1) ^ 1)
        load_tiles(stream, step % _STAGES, starts, True, work, cfg)


@gluon.jit
def _consumer(
    q: Rows,
    out: Rows,
    lse: gl.tensor,
    stream: Stream,
    empty: gl.shared_memory_descriptor,
    scales: Scales,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    # All follow the first one's list, as each list may start at another key.
    work, own = _work(0, sizes, tables, cfg), _work(group, sizes, tables, cfg).first
    loop = inner_loop(work, work.head, sizes, tables, cfg)
    zero, one = gl.to_tensor(0), gl.to_tensor(1.0)
    first, second, own_scales = (zero, zero), (zero, zero), ((one, one), (one, one))
    if loop.steps > 0:
        first, second = half_starts(loop, 0, cfg), half_starts(loop, gl.minimum(1, loop.steps - 1), cfg)
        own_scales = tile_scales(scales, work, first, cfg)
    query, query_scale = load_queries(q, scales, work, own, tables, softmax, cfg)

    sums = init_softmax_state(cfg)
    for masked in gl.static_range(1, -1, -1):
        for step in range(0 if masked else loop.masked_steps, loop.masked_steps if masked else loop.steps):
            slot = step % _STAGES
            mbarrier.wait(stream.full.index(slot), (step // _STAGES) & 1)
            scoring = start_scores(query, tile_at(stream.key_tiles, slot))
            third = half_starts(loop, gl.minimum(step + 2, loop.steps - 1), cfg)
            upcoming = tile_scales(scales, work, second, cfg)
            bias = key_bias(work, first, sizes, tables, softmax, cfg) if masked else None
            scores = warpgroup_mma_wait(0, deps=[scoring])
            weights, factor, sums = take_scores(scores, bias, query_scale, own_scales, sums, cfg)
            sums = add_values(weights, factor, tile_at(stream.value_tiles, slot), sums)
            mbarrier.arrive(empty.index(slot))
            first, second, own_scales = second, third, upcoming
    store_results(out, lse, sums, scales, work, own, sizes, tables, softmax, cfg)


@gluon.jit
def _hopper_eight_bit_dense_kernel(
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
    stream, empty = make_stream(k, v, _STAGES, cfg), make_barriers(_STAGES, _CONSUMERS)
    fence_async_shared()
    upper: gl.constexpr = 0
    middle: gl.constexpr = 1
    lower: gl.constexpr = 2
    gl.warp_specialize(
        [
            (_consumer, (q, out, lse, stream, empty, scales, sizes, tables, softmax, upper, cfg)),
            (_consumer, (q, out, lse, stream, empty, scales, sizes, tables, softmax, middle, cfg)),
            (_consumer, (q, out, lse, stream, empty, scales, sizes, tables, softmax, lower, cfg)),
            (_producer, (stream, empty, sizes, tables, cfg)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    tiles, arguments = kernel_arguments(plan, q, k, v, params, into)
    programs = q.shape[0] * q.shape[2] * cdiv(tiles, _CONSUMERS.value)
    launch(plan, _hopper_eight_bit_dense_kernel, programs, *arguments, num_warps=4)
