"""A warpgroup's work in Hopper's 8-bit forward: 64 queries against tile after tile of 128 keys.

Each half of a tile has scales of its own. Those of the keys join the factor that every score gets anyway. Those of
the values join the weights, as one product sums over both halves.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from vidattn.backends.triton.eight_bit import Scales, interleave, load_scales, quantize_queries, value_centre
from vidattn.backends.triton.memory import Rows, load_rows, store_rows
from vidattn.backends.triton.sm90.pipeline import allocate_tiles, barrier, boxes_of, make_barriers
from vidattn.backends.triton.sm90.softmax import scale_rows, thread_sums
from vidattn.backends.triton.sm90.warpgroup import memory_layout
from vidattn.backends.triton.softmax import SoftmaxParams, finalize, fp8_reference, initial_max, raised_floor
from vidattn.backends.triton.traversal import (
    Sizes,
    Tables,
    WorkTile,
    fill_bias,
    head_row,
    query_tokens,
    step_keys,
    valid_keys,
)


class Stream(NamedTuple):
    """The descriptors of k and v, their tiles in shared memory, and the barriers on which those arrive."""

    k: Any
    v: Any
    key_tiles: Any
    value_tiles: Any
    full: Any


class RunningSums(NamedTuple):
    acc: Any
    v_scale: Any  # `acc` counts in this scale: the larger of the latest values' two.
    row_max: Any  # an `fp8_reference`
    floor: Any  # of that
    row_sum: Any  # as `thread_sums`


@gluon.constexpr_function
def _mma(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.constexpr_function
def _memory(dim: int | None = None) -> Any:
    layout = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    return layout if dim is None else gl.SliceLayout(dim, layout)


@gluon.jit
def make_stream(k: gl.tensor, v: gl.tensor, stages: gl.constexpr, cfg: gl.constexpr) -> Stream:
    key_tiles = allocate_tiles(k, stages, cfg.BLOCK_N, cfg.BLOCK_D)
    return Stream(k, v, key_tiles, allocate_tiles(v, stages, cfg.BLOCK_DV, cfg.BLOCK_N), make_barriers(stages, 1))


@gluon.jit
def load_tiles(
    stream: Stream, slot: gl.tensor, starts: gl.tuple, wanted: gl.tensor, work: WorkTile, cfg: gl.constexpr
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
def load_queries(
    q: Rows, scales: Scales, work: WorkTile, first: gl.tensor, tables: Tables, softmax: SoftmaxParams, cfg: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, gl.tensor]:
    """Rounds 64 queries into shared memory. Also returns each one's scale, times that of the logits in base 2."""
    dims = gl.arange(0, cfg.BLOCK_D, _memory(0))
    tokens, live = query_tokens(work, first + gl.arange(0, 64, _memory(1)), tables, cfg)
    gathered = load_rows(q, work.batch, work.head, tokens, live, dims, cfg.HEAD_DIM)
    rounded, query_scales = quantize_queries(gathered, scales, work, dims, cfg)
    query_scale = gl.convert_layout(query_scales, gl.SliceLayout(1, _mma(128))) * softmax.scale_log2
    query = gl.allocate_shared_memory(gl.int8, [64, cfg.BLOCK_D], gl.NVMMASharedLayout(cfg.BLOCK_D, 8), rounded)
    fence_async_shared()
    barrier()
    return query, query_scale


@gluon.jit
def init_softmax_state(cfg: gl.constexpr) -> RunningSums:
    row_max = initial_max(gl.zeros([64], gl.float32, gl.SliceLayout(1, _mma(128))), cfg)
    row_sum = thread_sums(_halves(gl.zeros([64, 128], gl.float32, _mma(128)))[0])
    acc = gl.zeros([64, cfg.BLOCK_DV], gl.float32, _mma(cfg.BLOCK_DV))
    return RunningSums(acc, gl.to_tensor(1.0), row_max, row_max, row_sum)


@gluon.jit
def tile_scales(scales: Scales, work: WorkTile, starts: gl.tuple, cfg: gl.constexpr) -> gl.tuple:
    """Loads the K and V scales of each half of a tile."""
    left = load_scales(scales, work, starts[0], cfg)
    return left, load_scales(scales, work, starts[1], cfg) if cfg.GATHER else left


@gluon.jit
def start_scores(query: gl.shared_memory_descriptor, key: gl.shared_memory_descriptor) -> gl.tensor:
    unused = gl.zeros([64, 128], gl.int32, _mma(128))
    return warpgroup_mma(query, key.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def key_bias(
    work: WorkTile, starts: gl.tuple, sizes: Sizes, tables: Tables, softmax: SoftmaxParams, cfg: gl.constexpr
) -> gl.tensor:
    """Returns what a partial tile adds to each key's logit in base 2, with one key in each thread."""
    keys = step_keys(work, starts, gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), cfg)
    if cfg.FILL_GROUP:
        bias = fill_bias(work, work.head, work.first, keys, sizes, tables, softmax.scale / softmax.scale_log2, cfg)
    else:
        bias = gl.where(valid_keys(work, keys, sizes, tables, cfg), 0.0, float("-inf"))
    return bias


@gluon.jit
def _halves(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    left, right = gl.split(tile.reshape(64, 2, 64).permute(0, 2, 1))
    return gl.convert_layout(left, _mma(64), True), gl.convert_layout(right, _mma(64), True)


@gluon.jit
def _by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _thread_maxima(half: gl.tensor) -> gl.tensor:
    return gl.max(gl.max(half.reshape(64, 8, 4, 2), 3), 1).to(gl.float32)


@gluon.jit
def _scaled(half: gl.tensor, factor: gl.tensor, addend: gl.tensor) -> gl.tensor:
    """Returns half * factor + addend, with a factor for each row. Left to itself, the compiler may not fuse them."""
    half = half.to(gl.float32)
    return gl.fma(half, gl.broadcast(_by_row(factor, half), half)[0], gl.broadcast(addend, half)[0])


@gluon.jit
def _weigh(half: gl.tensor, factor: gl.tensor, row_max: gl.tensor, shift: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns a half's weights over 2^shift, and the `thread_sums` of the plain ones. `shift` may be None."""
    weights = gl.exp2(_scaled(half, factor, _by_row(-row_max if shift is None else -shift - row_max, half)))
    return weights, thread_sums(weights) if shift is None else thread_sums(weights) * gl.exp2(shift)


@gluon.jit
def _log2(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def take_scores(
    scores: gl.tensor, bias: gl.tensor, query_scale: gl.tensor, scales: gl.tuple, sums: RunningSums, cfg: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, RunningSums]:
    """Takes in a tile of integer scores, and its `key_bias` or None.

    Returns the weights in fp8, the factor for `acc`, and the sums with all but `acc` brought up to date.
    """
    left, right = _halves(scores)
    left_factor, right_factor = query_scale * scales[0][0], query_scale * scales[1][0]
    if bias is not None:
        spread = gl.convert_layout(bias, gl.SliceLayout(0, _mma(128)))
        left_bias, right_bias = _halves(gl.broadcast(spread[None, :], scores)[0])
        left, right = _scaled(left, left_factor, left_bias), _scaled(right, right_factor, right_bias)
        left_factor = gl.full([64], 1.0, gl.float32, query_scale.type.layout)
        right_factor = left_factor
    tops = gl.maximum(scale_rows(_thread_maxima(left), left_factor), scale_rows(_thread_maxima(right), right_factor))
    top = gl.convert_layout(gl.max(tops, 1), query_scale.type.layout, assert_trivial=True)
    row_max = fp8_reference(top, sums.floor)
    floor = raised_floor(sums.floor, row_max)
    rescale, v_scale = gl.exp2(sums.row_max - row_max), gl.maximum(scales[0][1], scales[1][1])
    gap = _log2(scales[1][1]) - _log2(scales[0][1])
    left, left_sums = _weigh(left, left_factor, row_max, gl.maximum(gap, 0.0) if cfg.GATHER else None)
    right, right_sums = _weigh(right, right_factor, row_max, gl.maximum(-gap, 0.0) if cfg.GATHER else None)
    weights = interleave(gl.join(left, right).permute(0, 2, 1).reshape(64, 128))
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, _mma(cfg.BLOCK_DV), 4), True).to(gl.float8e4nv)
    row_sum = scale_rows(sums.row_sum, rescale) + left_sums + right_sums
    return weights, rescale * (sums.v_scale / v_scale), RunningSums(sums.acc, v_scale, row_max, floor, row_sum)


@gluon.jit
def add_values(
    weights: gl.tensor, factor: gl.tensor, value: gl.shared_memory_descriptor, sums: RunningSums
) -> RunningSums:
    """Adds P.V. The tensor cores keep only 14 bits of a sum of fp8 products, so each step's stays apart."""
    product = warpgroup_mma(weights, value.permute((1, 0)), gl.zeros_like(sums.acc), use_acc=False)
    return RunningSums(scale_rows(sums.acc, factor) + product, sums.v_scale, sums.row_max, sums.floor, sums.row_sum)


@gluon.jit
def store_results(
    out: Rows,
    lse: gl.tensor,
    sums: RunningSums,
    scales: Scales,
    work: WorkTile,
    first: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: gl.constexpr,
) -> None:
    row_sum = gl.convert_layout(gl.sum(sums.row_sum, 1), sums.row_max.type.layout)
    inverse, row_lse = finalize(sums.row_max, row_sum, softmax)
    centre = value_centre(scales, work, gl.arange(0, cfg.BLOCK_DV, gl.SliceLayout(0, sums.acc.type.layout)), cfg)
    acc = scale_rows(sums.acc, inverse * sums.v_scale)
    acc += gl.where(_by_row(row_sum > 0.0, sums.acc), centre[None, :], 0.0)
    layout: gl.constexpr = memory_layout(cfg.BLOCK_DV)
    result = gl.convert_layout(acc.to(out.data.dtype.element_ty), layout)
    tokens, live = query_tokens(work, first + gl.arange(0, 64, gl.SliceLayout(1, layout)), tables, cfg)
    dims = gl.arange(0, cfg.BLOCK_DV, gl.SliceLayout(0, layout))
    store_rows(out, work.batch, work.head, tokens, live, dims, cfg.HEAD_DIM_V, result)
    rows, present = query_tokens(work, first + gl.arange(0, 64, row_lse.type.layout), tables, cfg)
    gl.store(lse + head_row(work, work.head, sizes) * sizes.queries + rows, row_lse, present)
