"""The Hopper backward kernel: one pass of five products, as in FlashAttention-3 (Shah et al., 2024).

A program stays on its multiprocessor and takes tile after tile of 128 keys, or 64. One warp streams their queries.
A warpgroup keeps dk and dv for 64 keys, and adds a piece of each step's dq to fp32 sums in memory. The order of those
additions depends on timing.

A piece of dq needs the score gradients of both warpgroups. It is computed a step late, so that neither waits for the
other, and one's exponentials run beside the other's products.
"""

from typing import Any, NamedTuple

import torch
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
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vidattn.kernels import settings
from vidattn.kernels.hopper.query_sums import add_piece, unpack
from vidattn.kernels.hopper.ring import (
    Ring,
    acquire,
    allocate,
    barrier,
    claim,
    descriptor,
    make_barriers,
    make_mailbox,
    make_ring,
    receive,
    release,
    take_task,
    tile_at,
)
from vidattn.kernels.hopper.warpgroup import memory_layout, operand_layout, product_layout
from vidattn.kernels.launch import prepare
from vidattn.kernels.memory import Rows, reveal, rows_of, store_rows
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
    place_of,
    plan,
    step_start,
    valid_keys,
)
from vidattn.patterns import Problem


class _Inputs(NamedTuple):
    """As buffers, the values share the barriers of the keys, a Ring, and the last three those of the queries."""

    keys: Any
    value_tiles: Any
    queries: Any
    grads: Any
    log_sums: Any
    deltas: Any


class _Exchange(NamedTuple):
    """The score gradients of two steps, keys by queries, and the barriers that tell when each is whole."""

    tiles: Any
    full: Any


class _Results(NamedTuple):
    q_sums: Any
    k_grad: Rows
    v_grad: Rows


@gluon.jit
def _load(
    sources: _Inputs,
    buffers: _Inputs,
    mailbox: Ring,
    taken: gl.tensor,
    tasks: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    cfg: gl.constexpr,
) -> None:
    size: gl.constexpr = 2 * sources.queries.block_type.nbytes + 8 * cfg.step
    task, turn, done = gl.program_id(0), 0, 0
    while task < tasks:
        at = place_of(task, sizes, tables, cfg)
        full, place = claim(buffers.keys, turn, 2 * sources.keys.block_type.nbytes), [at.batch, at.head, at.first, 0]
        tma.async_copy_global_to_shared(sources.keys, place, full, buffers.keys.tiles.index(0))
        tma.async_copy_global_to_shared(sources.value_tiles, place, full, buffers.value_tiles.index(0))
        for member in range(reveal(sizes.group) if cfg.grouped else 1):
            head = at.head * reveal(sizes.group) + member
            walk, row = plan(at, head, sizes, tables, cfg), head_row(at, head, sizes).to(gl.int32)
            for step in range(walk.steps):
                first, slot = step_start(walk, step, cfg), (done + step) % cfg.stages
                ready, origin = claim(buffers.queries, done + step, size), [at.batch, head, first, 0]
                tma.async_copy_global_to_shared(sources.queries, origin, ready, buffers.queries.tiles.index(slot))
                tma.async_copy_global_to_shared(sources.grads, origin, ready, buffers.grads.index(slot))
                start = row * reveal(sizes.query_slots) + first
                tma.async_copy_global_to_shared(sources.log_sums, [start], ready, buffers.log_sums.index(slot))
                tma.async_copy_global_to_shared(sources.deltas, [start], ready, buffers.deltas.index(slot))
            done += walk.steps
        task, turn = take_task(mailbox, turn, taken), turn + 1


@gluon.jit
def _await_scores(exchange: _Exchange, step: gl.tensor) -> None:
    """Both warpgroups have then also finished the dq of the step before, whose buffer is free. Step -1 passes."""
    mbarrier.wait(exchange.full.index(step & 1), (step >> 1) & 1)


@gluon.jit
def _start_piece(
    score_grads: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, piece: gl.constexpr
) -> gl.tensor:
    """Issue 64 rows by 64 columns of a step's dq."""
    left = score_grads if score_grads.shape[1] == 64 else score_grads.slice(64 * piece, 64, 1)
    right = keys if keys.shape[1] == 64 else keys.slice(64 * piece, 64, 1)
    unused = gl.zeros([64, 64], gl.float32, product_layout(64))
    return warpgroup_mma(left.permute((1, 0)), right, unused, use_acc=False, is_async=True)


@gluon.jit
def _follow(
    q_sums: gl.tensor,
    buffers: _Inputs,
    exchange: _Exchange,
    turn: gl.tensor,
    done: gl.tensor,
    at: Place,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """dk and dv of a warpgroup's keys, and the new count of steps `done`. Scores are 64 keys by 64 queries."""
    layout: gl.constexpr = product_layout(64)
    by_query: gl.constexpr = gl.SliceLayout(0, layout)
    dtype: gl.constexpr = exchange.tiles.dtype
    parts: gl.constexpr = cfg.step // 64
    paired: gl.constexpr = cfg.own == 128
    # Narrow heads leave registers for k and v, and for starting dv early.
    roomy: gl.constexpr = paired and cfg.head_width == 64

    rows = at.first + 64 * group + gl.arange(0, 64, gl.SliceLayout(1, layout))
    valid = valid_keys(at, rows, sizes, tables, cfg)
    # A hole's weight can overflow, and its key of zeros would turn that into NaN in dq.
    whole = gl.min(valid.to(gl.int32), 0) > 0 if cfg.masked else at.first + cfg.own <= at.keys
    all_keys = acquire(buffers.keys, turn)
    if roomy:
        held_key = all_keys.slice(64 * group, 64).load(operand_layout(64))
        held_value = tile_at(buffers.value_tiles, 0).slice(64 * group, 64).load(operand_layout(64))
    unused = gl.zeros([64, 64], gl.float32, layout)
    key_acc = gl.zeros([64, cfg.head_width], gl.float32, product_layout(cfg.head_width))
    value_acc, begin, last_sums = key_acc, done, q_sums
    for member in range(reveal(sizes.group) if cfg.grouped else 1):
        head = at.head * reveal(sizes.group) + member
        walk = plan(at, head, sizes, tables, cfg)
        edges = gl.where(whole, walk.edges, walk.steps)
        head_sums = q_sums + head_row(at, head, sizes) * reveal(sizes.query_slots) * cfg.head_width
        for edge in gl.static_range(1, -1, -1):
            for step in range(0 if edge else edges, edges if edge else walk.steps):
                now, first = done + step, step_start(walk, step, cfg)
                # `now >> 31` is 0. Were that known, 24 tile addresses would move out of the loop and into registers.
                keys, slot = tile_at(buffers.keys.tiles, now >> 31), now % cfg.stages
                key = held_key if roomy else keys.slice(64 * group, 64)
                value = held_value if roomy else tile_at(buffers.value_tiles, now >> 31).slice(64 * group, 64)
                queries, grads = acquire(buffers.queries, now), tile_at(buffers.grads, slot)
                own_grads = exchange.tiles.index(now & 1 if paired else 0).slice(64 * group, 64)
                key_sum, value_sum = key_acc, value_acc
                weights, score_grads, rounded = None, None, None  # of the part before
                for part in gl.static_range(parts):
                    query, grad = queries.slice(64 * part, 64), grads.slice(64 * part, 64)
                    # Once the products run, they leave other reads of shared memory waiting.
                    log_sum = buffers.log_sums.index(slot).slice(64 * part, 64).load(by_query)
                    scoring = warpgroup_mma(key, query.permute((1, 0)), unused, use_acc=False, is_async=True)
                    weighing = warpgroup_mma(value, grad.permute((1, 0)), unused, use_acc=False, is_async=True)
                    if part == 1:
                        _await_scores(exchange, now - 1)
                        own_grads.slice(0, 64, 1).store(rounded)
                    elif edge and cfg.fill_group:
                        bias = fill_bias(at, head, first, rows, sizes, tables, factors.scale, cfg)
                    if part == 1:
                        scores, key_sum, value_sum, weights, score_grads = warpgroup_mma_wait(
                            1, deps=[scoring, key_sum, value_sum, weights, score_grads]
                        )
                    else:
                        scores = warpgroup_mma_wait(1, deps=[scoring])
                    if edge and cfg.fill_group:
                        scores += bias[:, None]
                    elif edge:
                        seen = valid[:, None]
                        if cfg.windowed:
                            columns = first + 64 * part + gl.arange(0, 64, by_query)
                            seen &= in_window(at, columns[None, :], rows[:, None], sizes)
                        scores = hide(scores, seen, cfg)
                    exact, slopes = recover(scores, log_sum[None, :], factors, cfg)
                    weights = gl.convert_layout(exact.to(dtype), operand_layout(cfg.head_width))
                    if roomy:
                        value_sum = warpgroup_mma(weights, grad, value_sum, is_async=True)
                    delta = buffers.deltas.index(slot).slice(64 * part, 64).load(by_query)
                    weight_grads = warpgroup_mma_wait(1 if roomy else 0, deps=[weighing])
                    rounded = logit_grads(slopes, weight_grads, delta[None, :], cfg).to(dtype)
                    score_grads = gl.convert_layout(rounded, operand_layout(cfg.head_width))
                    if paired and part == parts - 1:
                        if parts == 1:
                            _await_scores(exchange, now - 1)
                        summing = _start_piece(exchange.tiles.index((now - 1) & 1), keys, group)
                    if not roomy:
                        value_sum = warpgroup_mma(weights, grad, value_sum, is_async=True)
                    key_sum = warpgroup_mma(score_grads, query, key_sum, is_async=True)
                if paired:
                    piece = warpgroup_mma_wait(1 if roomy else 2, deps=[summing])
                own_grads.slice(cfg.step - 64, 64, 1).store(rounded)
                fence_async_shared()
                barrier()
                step_sums = head_sums + first.to(gl.int64) * cfg.head_width
                if paired:
                    mbarrier.arrive(exchange.full.index(now & 1))
                    # A tile's first piece is of no step, and is dropped: a product under a condition would stall.
                    if now > begin:
                        add_piece(last_sums, group, piece, cfg)
                    last_sums = step_sums
                else:
                    summing = _start_piece(own_grads, keys, 0)
                key_acc, value_acc, weights, score_grads = warpgroup_mma_wait(
                    0 if paired else 1, deps=[key_sum, value_sum, weights, score_grads]
                )
                release(buffers.queries, now)
                if not paired:
                    if cfg.head_width == 128:
                        second = _start_piece(own_grads, keys, 1)
                        add_piece(step_sums, 0, warpgroup_mma_wait(1, deps=[summing]), cfg)
                        summing = second
                    add_piece(step_sums, cfg.head_width // 64 - 1, warpgroup_mma_wait(0, deps=[summing]), cfg)
                    barrier()
        done += walk.steps
    if paired:  # noqa: SIM102
        if done > begin:
            _await_scores(exchange, done - 1)
            last = _start_piece(exchange.tiles.index((done - 1) & 1), all_keys, group)
            add_piece(last_sums, group, warpgroup_mma_wait(0, deps=[last]), cfg)
    barrier()
    release(buffers.keys, turn)
    return key_acc * factors.scale, value_acc, done


@gluon.jit
def _differentiate(
    results: _Results,
    buffers: _Inputs,
    exchange: _Exchange,
    mailbox: Ring,
    tasks: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    layout: gl.constexpr = memory_layout(cfg.head_width)
    dtype: gl.constexpr = exchange.tiles.dtype
    task, turn, done = gl.program_id(0), 0, 0
    while task < tasks:
        at = place_of(task, sizes, tables, cfg)
        key_grad, value_grad, done = _follow(
            results.q_sums, buffers, exchange, turn, done, at, sizes, tables, factors, group, cfg
        )
        slots = at.first + 64 * group + gl.arange(0, 64, gl.SliceLayout(1, layout))
        dims, live = gl.arange(0, cfg.head_width, gl.SliceLayout(0, layout)), slots < at.keys
        key_result = gl.convert_layout(key_grad.to(dtype), layout)
        store_rows(results.k_grad, at.batch, at.head, slots, live, dims, cfg.head_size, key_result)
        value_result = gl.convert_layout(value_grad.to(dtype), layout)
        store_rows(results.v_grad, at.batch, at.head, slots, live, dims, cfg.value_size, value_result)
        task, turn = receive(mailbox, turn), turn + 1


@gluon.jit(do_not_specialize=["tasks"])
def _hopper_backward_kernel(
    k: gl.tensor,
    v: gl.tensor,
    q: gl.tensor,
    out_grad: gl.tensor,
    log_sum: gl.tensor,
    delta: gl.tensor,
    results: _Results,
    taken: gl.tensor,
    tasks: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    cfg: gl.constexpr,
) -> None:
    readers: gl.constexpr = cfg.own // 64
    sources, mailbox = _Inputs(k, v, q, out_grad, log_sum, delta), make_mailbox(readers)
    buffers = _Inputs(
        make_ring(k, 1, readers),
        allocate(v, 1),
        make_ring(q, cfg.stages, readers),
        allocate(out_grad, cfg.stages),
        allocate(log_sum, cfg.stages),
        allocate(delta, cfg.stages),
    )
    tiles = gl.allocate_shared_memory(k.dtype, [readers, cfg.own, cfg.step], gl.NVMMASharedLayout(128, 16))
    # No barrier may go unused: Triton would hand out its memory again, where the barrier's state can overwrite data.
    exchange = _Exchange(tiles, make_barriers(2, readers) if readers == 2 else None)
    fence_async_shared()
    upper: gl.constexpr = 0
    lower: gl.constexpr = 1
    if cfg.own == 128:
        gl.warp_specialize(
            [
                (_differentiate, (results, buffers, exchange, mailbox, tasks, sizes, tables, factors, upper, cfg)),
                (_differentiate, (results, buffers, exchange, mailbox, tasks, sizes, tables, factors, lower, cfg)),
                (_load, (sources, buffers, mailbox, taken, tasks, sizes, tables, cfg)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_differentiate, (results, buffers, exchange, mailbox, tasks, sizes, tables, factors, upper, cfg)),
                (_load, (sources, buffers, mailbox, taken, tasks, sizes, tables, cfg)),
            ],
            [1],
            [24],
        )


def hopper_backward(
    q: Tensor, k: Tensor, v: Tensor, out_grad: Tensor, statistics: Statistics, grads: list[Tensor], problem: Problem
) -> None:
    """q and `out_grad` are in slot order. `grads` receives dq, dk and dv."""
    width = padded(q.shape[3])
    # Two warpgroups need a step whose dq has two pieces. With one, two programs share a multiprocessor.
    single = problem.key_block == 64 or problem.query_block == width == 64
    tiles = Tiles(64, 64, 4, 2) if single else Tiles(128, 2 * 64 * 64 // width, 4, 3)
    (tasks,), _, arguments = prepare(grads[0], v, problem, tiles, descriptors=True, over_keys=True)
    q_sums = statistics.delta.new_zeros((*statistics.delta.shape, width))
    flat = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
    _hopper_backward_kernel[(min(tasks, settings.multiprocessors() * 128 // tiles.own),)](
        *(descriptor(x, tiles.own) for x in (k, v)),
        *(descriptor(x, tiles.step) for x in (q, out_grad)),
        *(TensorDescriptor.from_tensor(x.flatten(), [tiles.step], flat) for x in statistics),
        _Results(q_sums, *map(rows_of, grads[1:])),
        q_sums.new_zeros(1, dtype=torch.int32),
        tasks,
        *arguments,
        num_warps=4,
        maxnreg=128 if single else None,
    )
    unpack(q_sums, grads[0], v, problem)
