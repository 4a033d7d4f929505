"""The Hopper backward kernel: one pass of five products, as in FlashAttention-3 (Shah et al., 2024).

A program owns 128 keys, or 64. One warp streams their queries. A warpgroup keeps dk and dv for 64 keys, and adds each
step's part of dq to fp32 sums in memory. The order of those additions depends on timing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vidattn.kernels.hopper.ring import acquire, allocate, barrier, claim, descriptor, make_ring, release, tile_at
from vidattn.kernels.launch import prepare
from vidattn.kernels.memory import Rows, load_rows, reveal, rows_of, store_rows
from vidattn.kernels.normalizer import Factors, hide, logit_grads, recover
from vidattn.kernels.settings import Tiles, padded
from vidattn.kernels.statistics import Statistics
from vidattn.kernels.traversal import (
    Place,
    Sizes,
    Tables,
    fill_bias,
    head_row,
    in_window,
    locate,
    plan,
    query_tokens,
    step_start,
    valid_keys,
)
from vidattn.patterns import Problem


class _Stream(NamedTuple):
    """What a step reads. As buffers, all four share the barriers of the first, a Ring."""

    queries: Any
    grads: Any
    log_sums: Any
    deltas: Any


@gluon.jit
def _load(sources: _Stream, buffers: _Stream, at: Place, sizes: Sizes, tables: Tables, cfg: gl.constexpr) -> None:
    size: gl.constexpr = sources.queries.block_type.nbytes + sources.grads.block_type.nbytes + 8 * cfg.step
    done = 0
    for member in range(reveal(sizes.group) if cfg.grouped else 1):
        head = at.head * reveal(sizes.group) + member
        walk, row = plan(at, head, sizes, tables, cfg), head_row(at, head, sizes).to(gl.int32)
        for step in range(walk.steps):
            first, slot = step_start(walk, step, cfg), (done + step) % cfg.stages
            full = claim(buffers.queries, done + step, size)
            place = [at.batch, head, first, 0]
            tma.async_copy_global_to_shared(sources.queries, place, full, buffers.queries.tiles.index(slot))
            tma.async_copy_global_to_shared(sources.grads, place, full, buffers.grads.index(slot))
            start = row * reveal(sizes.query_slots) + first
            tma.async_copy_global_to_shared(sources.log_sums, [start], full, buffers.log_sums.index(slot))
            tma.async_copy_global_to_shared(sources.deltas, [start], full, buffers.deltas.index(slot))
        done += walk.steps


@gluon.jit
def _add_to(places: gl.tensor, tile: gl.tensor) -> None:
    """A thread's four values of one fragment lie side by side in the sums, so that one instruction adds them."""
    gl.inline_asm_elementwise(
        "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};",
        "=r,=r,=r,=r,l,l,l,l,f,f,f,f",
        [places.to(gl.int64), tile],
        dtype=gl.int32,
        is_pure=False,
        pack=4,
    )


@gluon.jit
def _differentiate(
    k: Rows,
    v: Rows,
    q_sums: gl.tensor,
    k_grad: Rows,
    v_grad: Rows,
    buffers: _Stream,
    at: Place,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    cfg: gl.constexpr,
) -> None:
    """Tiles of scores are keys by queries."""
    warps: gl.constexpr = cfg.own // 16
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, cfg.step, 16])
    key_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, cfg.head_width, 16])
    value_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, cfg.value_width, 16])
    query_layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, warps // 4], [16, cfg.head_width * 4 // warps, 16]
    )
    by_query: gl.constexpr = gl.SliceLayout(0, score_layout)
    memory_layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])
    shared_layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    dtype: gl.constexpr = k.data.dtype.element_ty

    slots = at.first + gl.arange(0, cfg.own, gl.SliceLayout(1, memory_layout))
    dims = gl.arange(0, cfg.head_width, gl.SliceLayout(0, memory_layout))
    value_dims = gl.arange(0, cfg.value_width, gl.SliceLayout(0, memory_layout))
    own_keys = load_rows(k, at.batch, at.head, slots, slots < at.keys, dims, cfg.head_size)
    own_values = load_rows(v, at.batch, at.head, slots, slots < at.keys, value_dims, cfg.value_size)
    key = gl.allocate_shared_memory(dtype, [cfg.own, cfg.head_width], shared_layout, own_keys)
    value = gl.allocate_shared_memory(dtype, [cfg.own, cfg.value_width], shared_layout, own_values)
    exchange = gl.allocate_shared_memory(dtype, [cfg.own, cfg.step], shared_layout)
    fence_async_shared()

    rows = at.first + gl.arange(0, cfg.own, gl.SliceLayout(1, score_layout))
    valid = valid_keys(at, rows, sizes, tables, cfg)
    whole = gl.min(valid.to(gl.int32), 0) > 0
    down = gl.arange(0, cfg.step, gl.SliceLayout(1, query_layout))[:, None]
    across = gl.arange(0, cfg.head_width, gl.SliceLayout(0, query_layout))[None, :]
    fragments = (down >> 4) * (16 * cfg.head_width) + (down & 7) * 16 + (across >> 3) * 128 + (across & 6) * 2
    no_scores = gl.zeros([cfg.own, cfg.step], gl.float32, score_layout)
    no_sums = gl.zeros([cfg.step, cfg.head_width], gl.float32, query_layout)
    key_acc = gl.zeros([cfg.own, cfg.head_width], gl.float32, key_layout)
    value_acc = gl.zeros([cfg.own, cfg.value_width], gl.float32, value_layout)
    done = 0
    for member in range(reveal(sizes.group) if cfg.grouped else 1):
        head = at.head * reveal(sizes.group) + member
        walk = plan(at, head, sizes, tables, cfg)
        edges = gl.where(whole, walk.edges, walk.steps)
        head_sums = q_sums + head_row(at, head, sizes) * reveal(sizes.query_slots) * cfg.head_width
        for edge in gl.static_range(1, -1, -1):
            for step in range(0 if edge else edges, edges if edge else walk.steps):
                first, slot = step_start(walk, step, cfg), (done + step) % cfg.stages
                query, grad = acquire(buffers.queries, done + step), tile_at(buffers.grads, slot)
                scoring = warpgroup_mma(key, query.permute((1, 0)), no_scores, use_acc=False, is_async=True)
                weighing = warpgroup_mma(value, grad.permute((1, 0)), no_scores, use_acc=False, is_async=True)
                # Past this barrier, both warpgroups are done with the last step's tiles and with `exchange`.
                barrier()
                release(buffers.queries, done + step + cfg.stages - 1, done + step > 0)
                if edge and cfg.fill_group:
                    bias = fill_bias(at, head, first, rows, sizes, tables, factors.scale, cfg)
                log_sum = buffers.log_sums.index(slot).load(by_query)
                scores = warpgroup_mma_wait(1, deps=[scoring])
                if edge and cfg.fill_group:
                    scores += bias[:, None]
                elif edge:
                    seen = valid[:, None]
                    if cfg.windowed:
                        seen &= in_window(at, (first + gl.arange(0, cfg.step, by_query))[None, :], rows[:, None], sizes)
                    scores = hide(scores, seen, cfg)
                exact, slopes = recover(scores, log_sum[None, :], factors, cfg)
                weights = gl.convert_layout(exact.to(dtype), gl.DotOperandLayout(0, value_layout, 2))
                delta = buffers.deltas.index(slot).load(by_query)
                weight_grads = warpgroup_mma_wait(0, deps=[weighing])
                rounded = logit_grads(slopes, weight_grads, delta[None, :], cfg).to(dtype)
                score_grads = gl.convert_layout(rounded, gl.DotOperandLayout(0, key_layout, 2))
                value_sum = warpgroup_mma(weights, grad, value_acc, is_async=True)
                if warps == 4:
                    # A lone warpgroup has no registers for dq until these two are done.
                    key_sum = warpgroup_mma(score_grads, query, key_acc, is_async=True)
                # Each warpgroup has the scores of its own keys, and needs those of all for its columns of dq.
                exchange.store(rounded)
                fence_async_shared()
                barrier()
                if warps == 4:
                    key_acc, value_acc, weights, score_grads = warpgroup_mma_wait(
                        0, deps=[key_sum, value_sum, weights, score_grads]
                    )
                summing = warpgroup_mma(exchange.permute((1, 0)), key, no_sums, use_acc=False, is_async=True)
                places = head_sums + first.to(gl.int64) * cfg.head_width + fragments
                if warps == 4:
                    _add_to(places, warpgroup_mma_wait(0, deps=[summing]))
                else:
                    key_sum = warpgroup_mma(score_grads, query, key_acc, is_async=True)
                    part, value_acc, weights = warpgroup_mma_wait(1, deps=[summing, value_sum, weights])
                    _add_to(places, part)
                    key_acc, score_grads = warpgroup_mma_wait(0, deps=[key_sum, score_grads])
        done += walk.steps

    key_result = gl.convert_layout((key_acc * factors.scale).to(dtype), memory_layout)
    store_rows(k_grad, at.batch, at.head, slots, slots < at.keys, dims, cfg.head_size, key_result)
    value_result = gl.convert_layout(value_acc.to(dtype), memory_layout)
    store_rows(v_grad, at.batch, at.head, slots, slots < at.keys, value_dims, cfg.value_size, value_result)


@gluon.jit
def _hopper_backward_kernel(
    q: gl.tensor,
    out_grad: gl.tensor,
    log_sum: gl.tensor,
    delta: gl.tensor,
    k: Rows,
    v: Rows,
    q_sums: gl.tensor,
    k_grad: Rows,
    v_grad: Rows,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    cfg: gl.constexpr,
) -> None:
    at, sources = locate(sizes, tables, cfg), _Stream(q, out_grad, log_sum, delta)
    buffers = _Stream(
        make_ring(q, cfg.stages, 1),
        allocate(out_grad, cfg.stages),
        allocate(log_sum, cfg.stages),
        allocate(delta, cfg.stages),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_differentiate, (k, v, q_sums, k_grad, v_grad, buffers, at, sizes, tables, factors, cfg)),
            (_load, (sources, buffers, at, sizes, tables, cfg)),
        ],
        [1],
        [24],
    )


@triton.jit
def _unpack_kernel(
    q_sums: tl.tensor, q_grad: Rows, sizes: Sizes, tables: Tables, factors: Factors, cfg: tl.constexpr
) -> None:
    """From sums in the order of the matrix unit's fragments to dq in the order of the tokens."""
    at = locate(sizes, tables, cfg)
    start = (head_row(at, at.head, sizes) * reveal(sizes.query_slots) + at.first) * cfg.head_width
    sums = tl.load(q_sums + start + tl.arange(0, cfg.own * cfg.head_width))
    tile = sums.reshape(cfg.own // 16, cfg.head_width // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
    tokens, live = query_tokens(at, at.first + tl.arange(0, cfg.own), tables, cfg)
    result = tile.reshape(cfg.own, cfg.head_width) * factors.scale
    store_rows(q_grad, at.batch, at.head, tokens, live, tl.arange(0, cfg.head_width), cfg.head_size, result)


def hopper_backward(
    q: Tensor, k: Tensor, v: Tensor, out_grad: Tensor, statistics: Statistics, grads: list[Tensor], problem: Problem
) -> None:
    """q and `out_grad` are in slot order. `grads` receives dq, dk and dv."""
    width = padded(q.shape[3])
    # With one warpgroup, half the registers and two stages let two programs share a multiprocessor.
    single = problem.key_block == 64
    tiles = Tiles(own=64, step=64, warps=4, stages=2) if single else Tiles(own=128, step=64, warps=8, stages=3)
    grid, _, arguments = prepare(grads[0], v, problem, tiles, descriptors=True, over_keys=True)
    q_sums = statistics.delta.new_zeros((*statistics.delta.shape, width))
    flat = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
    _hopper_backward_kernel[grid](
        descriptor(q, tiles.step),
        descriptor(out_grad, tiles.step),
        *(TensorDescriptor.from_tensor(x.flatten(), [tiles.step], flat) for x in statistics),
        rows_of(k),
        rows_of(v),
        q_sums,
        *map(rows_of, grads[1:]),
        *arguments,
        num_warps=tiles.warps,
        maxnreg=128 if single else None,
    )
    grid, _, arguments = prepare(grads[0], v, problem, Tiles(32, 32, 4, 1), walks=False)
    _unpack_kernel[grid](q_sums, rows_of(grads[0]), *arguments)
