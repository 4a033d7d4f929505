"""The Hopper forward kernel: one warp loads keys and values, and each warpgroup attends for 64 queries.

A warpgroup issues the next Q.K together with the last P.V, and normalises while P.V runs, as in
FlashAttention-3 (Shah et al., 2024).
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from vidattn.kernels.hopper.ring import Ring, acquire, descriptor, fill, make_ring, release
from vidattn.kernels.launch import prepare
from vidattn.kernels.memory import Rows, load_rows, reveal, rows_of, store_rows
from vidattn.kernels.normalizer import Factors, advance, cap, finish, first_max
from vidattn.kernels.settings import Tiles
from vidattn.kernels.traversal import (
    Place,
    Sizes,
    Tables,
    Walk,
    fill_bias,
    head_row,
    locate,
    mask_edge,
    plan,
    query_tokens,
    step_start,
)
from vidattn.patterns import Problem

TILES = Tiles(own=128, step=128, warps=4, stages=2)


@gluon.jit
def _load(k: gl.tensor, v: gl.tensor, keys: Ring, values: Ring, at: Place, walk: Walk, cfg: gl.constexpr) -> None:
    for step in range(walk.steps):
        first = step_start(walk, step, cfg)
        fill(keys, step, k, at.batch, at.key_head, first)
        fill(values, step, v, at.batch, at.key_head, first)


@gluon.jit
def _attend(
    q: Rows,
    out: Rows,
    lse: gl.tensor,
    keys: Ring,
    values: Ring,
    at: Place,
    walk: Walk,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    offset: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cfg.step, 16])
    out_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cfg.value_width, 16])
    weight_layout: gl.constexpr = gl.DotOperandLayout(0, out_layout, 2)
    out_rows: gl.constexpr = gl.SliceLayout(1, out_layout)
    memory_layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    memory_rows: gl.constexpr = gl.SliceLayout(1, memory_layout)
    memory_dims: gl.constexpr = gl.SliceLayout(0, memory_layout)
    dtype: gl.constexpr = q.data.dtype.element_ty

    tokens, live = query_tokens(at, at.first + offset + gl.arange(0, 64, memory_rows), tables, cfg)
    gathered = load_rows(q, at.batch, at.head, tokens, live, gl.arange(0, cfg.head_width, memory_dims), cfg.head_size)
    query = gl.allocate_shared_memory(dtype, [64, cfg.head_width], gl.NVMMASharedLayout(128, 16), gathered)
    fence_async_shared()

    rows = at.first + offset + gl.arange(0, 64, gl.SliceLayout(1, score_layout))
    columns = gl.arange(0, cfg.step, gl.SliceLayout(0, score_layout))
    unused = gl.zeros([64, cfg.step], gl.float32, score_layout)
    total = gl.zeros([64], gl.float32, gl.SliceLayout(1, score_layout))
    row_max = first_max(total, cfg)
    acc = gl.zeros([64, cfg.value_width], gl.float32, out_layout)
    if walk.steps > 0:
        scores = warpgroup_mma(query, acquire(keys, 0).permute((1, 0)), unused, use_acc=False, is_async=True)
        scores = cap(warpgroup_mma_wait(0, deps=[scores]), factors, cfg)
        release(keys, 0)
        if walk.edges > 0:
            scores = mask_edge(scores, at, rows, step_start(walk, 0, cfg) + columns, sizes, tables, factors, cfg)
        exact, shrink, row_max, total = advance(scores, row_max, total, factors, cfg)
        for edge in gl.static_range(1, -1, -1):
            for step in range(1 if edge else gl.maximum(walk.edges, 1), walk.edges if edge else walk.steps):
                # Rounding here, not at the step's end: 16-bit values carried round a loop get unpacked and repacked.
                weights = gl.convert_layout(exact.to(dtype), weight_layout)
                key = acquire(keys, step).permute((1, 0))
                product = warpgroup_mma(query, key, unused, use_acc=False, is_async=True)
                summing = warpgroup_mma(weights, acquire(values, step - 1), acc, is_async=True)
                if edge and cfg.fill_group:
                    # One key for each thread, while the products run. In the scores' layout, each would take 32.
                    spread = step_start(walk, step, cfg) + gl.arange(0, cfg.step, gl.BlockedLayout([1], [32], [4], [0]))
                    bias = fill_bias(at, at.head, at.first, spread, sizes, tables, factors.scale, cfg)
                scores = warpgroup_mma_wait(1, deps=[product])
                release(keys, step)
                scores = cap(scores, factors, cfg)
                if edge and cfg.fill_group:
                    scores += gl.convert_layout(bias, columns.type.layout)[None, :]
                elif edge:
                    keys_here = step_start(walk, step, cfg) + columns
                    scores = mask_edge(scores, at, rows, keys_here, sizes, tables, factors, cfg)
                exact, shrink, row_max, total = advance(scores, row_max, total, factors, cfg)
                acc, weights = warpgroup_mma_wait(0, deps=[summing, weights])
                release(values, step - 1)
                acc *= gl.convert_layout(shrink, out_rows)[:, None]
        last = gl.convert_layout(exact.to(dtype), weight_layout)
        acc = warpgroup_mma(last, acquire(values, walk.steps - 1), acc, is_async=True)
        acc, last = warpgroup_mma_wait(0, deps=[acc, last])

    inverse, log_sum = finish(row_max, total, factors)
    result = gl.convert_layout((acc * gl.convert_layout(inverse, out_rows)[:, None]).to(dtype), memory_layout)
    store_rows(out, at.batch, at.head, tokens, live, gl.arange(0, cfg.value_width, memory_dims), cfg.value_size, result)
    tokens, live = query_tokens(at, rows, tables, cfg)
    gl.store(lse + head_row(at, at.head, sizes) * reveal(sizes.queries) + tokens, log_sum, live)


@gluon.jit
def _hopper_forward_kernel(
    q: Rows,
    k: gl.tensor,
    v: gl.tensor,
    out: Rows,
    lse: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    cfg: gl.constexpr,
) -> None:
    at = locate(sizes, tables, cfg)
    walk = plan(at, at.head, sizes, tables, cfg)
    keys, values = make_ring(k, cfg.stages, cfg.own // 64), make_ring(v, cfg.stages, cfg.own // 64)
    fence_async_shared()
    upper: gl.constexpr = 0
    lower: gl.constexpr = 64
    if cfg.own == 128:
        gl.warp_specialize(
            [
                (_attend, (q, out, lse, keys, values, at, walk, sizes, tables, factors, upper, cfg)),
                (_attend, (q, out, lse, keys, values, at, walk, sizes, tables, factors, lower, cfg)),
                (_load, (k, v, keys, values, at, walk, cfg)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (q, out, lse, keys, values, at, walk, sizes, tables, factors, upper, cfg)),
                (_load, (k, v, keys, values, at, walk, cfg)),
            ],
            [1],
            [24],
        )


def hopper_forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, problem: Problem) -> None:
    narrow = max(q.shape[3], v.shape[3]) <= 64
    single = problem.query_block == 64 or (narrow and problem.keep is not None)
    tiles = TILES._replace(own=64, step=128 if narrow else 64) if single else TILES
    grid, tiles, arguments = prepare(q, v, problem, tiles, descriptors=True)
    keys, values = descriptor(k, tiles.step), descriptor(v, tiles.step)
    # With one warpgroup and half the registers, two programs share a multiprocessor and hide each other's start.
    _hopper_forward_kernel[grid](
        rows_of(q), keys, values, rows_of(out), lse, *arguments, num_warps=4, maxnreg=128 if single else None
    )
