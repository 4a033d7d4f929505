"""The Hopper forward kernel in 8 bits. A program is one warpgroup with 64 queries, and loads its own tiles.

The products take half as long as in 16 bits, which leaves the exponentials as the limit. Three plain programs on an
SM keep those busier than two warpgroups that overlap their own steps.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import tile_arguments
from vidattn.backends.triton.eight_bit import Scales, quantize
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, rows_of
from vidattn.backends.triton.sm90.eight_bit_step import (
    add_values,
    key_bias,
    load_queries,
    no_sums,
    start_scores,
    store_results,
    take_scores,
    tile_scales,
)
from vidattn.backends.triton.sm90.pipeline import allocate_tiles, barrier, boxes_of, descriptor, make_barriers, tile_at
from vidattn.backends.triton.softmax import SoftmaxParams
from vidattn.backends.triton.tiles import Tiles, padded_head_dim
from vidattn.backends.triton.traversal import Sizes, Tables, WorkTile, half_starts, inner_loop, program_tile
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
    stream: _Stream, slot: gl.tensor, starts: gl.tuple, wanted: gl.tensor, work: WorkTile, cfg: gl.constexpr
) -> None:
    """Loads a tile of keys and one of values, each as one box or as two."""
    parts: gl.constexpr = cfg.BLOCK_N // cfg.QUANT_BLOCK
    head, full = work.key_head, stream.full.index(slot)
    keys, values = boxes_of(stream.key_tiles, stream.k), boxes_of(stream.value_tiles, stream.v)
    mbarrier.expect(full, parts * (stream.k.block_type.nbytes + stream.v.block_type.nbytes), pred=wanted)
    for part in gl.static_range(parts):
        box, row = slot * parts + part, starts[part] // cfg.QUANT_BLOCK * cfg.BLOCK_DV
        tma.async_copy_global_to_shared(
            stream.k, [work.batch, head, starts[part], 0], full, keys.index(box), pred=wanted
        )
        tma.async_copy_global_to_shared(stream.v, [work.batch, head, row, 0], full, values.index(box), pred=wanted)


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
    tiles = allocate_tiles(k, 2, cfg.BLOCK_N, cfg.BLOCK_D), allocate_tiles(v, 2, cfg.BLOCK_DV, cfg.BLOCK_N)
    stream = _Stream(k, v, tiles[0], tiles[1], make_barriers(2, 1))
    fence_async_shared()
    barrier()
    zero, one = gl.to_tensor(0), gl.to_tensor(1.0)
    first, second, own_scales = (zero, zero), (zero, zero), ((one, one), (one, one))
    if loop.steps > 0:
        first, second = half_starts(loop, 0, cfg), half_starts(loop, gl.minimum(1, loop.steps - 1), cfg)
        _tma_load(stream, 0, first, True, work, cfg)
        own_scales = tile_scales(scales, work, first, cfg)
    query, query_scale = load_queries(q, scales, work, work.first, tables, softmax, cfg)

    sums = no_sums(cfg)
    for masked in gl.static_range(1, -1, -1):
        for step in range(0 if masked else loop.masked_steps, loop.masked_steps if masked else loop.steps):
            slot = step % 2
            mbarrier.wait(stream.full.index(slot), (step // 2) & 1)
            scoring = start_scores(query, tile_at(stream.key_tiles, slot))
            # While that runs, the next step's loads start.
            barrier()
            _tma_load(stream, 1 - slot, second, step + 1 < loop.steps, work, cfg)
            third = half_starts(loop, gl.minimum(step + 2, loop.steps - 1), cfg)
            upcoming = tile_scales(scales, work, second, cfg)
            bias = key_bias(work, first, sizes, tables, softmax, cfg) if masked else None
            scores = warpgroup_mma_wait(0, deps=[scoring])
            weights, factor, sums = take_scores(scores, bias, query_scale, own_scales, sums, cfg)
            sums = add_values(weights, factor, tile_at(stream.value_tiles, slot), sums)
            first, second, own_scales = second, third, upcoming
    store_results(out, lse, sums, scales, work, work.first, sizes, tables, softmax, cfg)


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    assert isinstance(params.layout, Blocks) and params.eight_bit is not None
    keys, values, scales = quantize(plan, k, v, params.layout, params.eight_bit)
    programs, _, shared = tile_arguments(plan, q, v, params, _TILES, use_tma=True, gathers=True)
    tensors = rows_of(q), descriptor(keys, values.shape[3]), descriptor(values, padded_head_dim(v.shape[3]))
    results = rows_of(into.out), into.lse
    launch(
        plan, _hopper_eight_bit_kernel, programs, *tensors, *results, scales, *shared, num_warps=4, maxnreg=_REGISTERS
    )
