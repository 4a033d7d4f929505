"""The Hopper forward kernel: one warp loads keys and values, and each warpgroup attends for 64 queries.

A warpgroup issues the next Q.K together with the last P.V, and normalises while P.V runs, as in
FlashAttention-3 (Shah et al., 2024). Programs stay on their multiprocessor and take tile after tile from a counter,
so that the next tile's loads overlap the end of the last.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from vidattn.kernels import settings
from vidattn.kernels.hopper.ring import (
    Ring,
    acquire,
    barrier,
    descriptor,
    fill,
    make_mailbox,
    make_ring,
    receive,
    release,
    send,
)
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
    mask_edge,
    place_of,
    plan,
    query_tokens,
    step_start,
)
from vidattn.patterns import Problem

TILES = Tiles(own=128, step=128, warps=4, stages=2)


class _Pipes(NamedTuple):
    keys: Ring
    value_tiles: Ring
    tasks: Ring


@gluon.jit
def _load(
    k: gl.tensor,
    v: gl.tensor,
    pipes: _Pipes,
    taken: gl.tensor,
    tasks: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    cfg: gl.constexpr,
) -> None:
    task, turn, done = gl.program_id(0), 0, 0
    while task < tasks:
        at = place_of(task, sizes, tables, cfg)
        walk = plan(at, at.head, sizes, tables, cfg)
        for step in range(walk.steps):
            first = step_start(walk, step, cfg)
            fill(pipes.keys, done + step, k, at.batch, at.key_head, first)
            fill(pipes.value_tiles, done + step, v, at.batch, at.key_head, first)
        task = gl.num_programs(0) + gl.atomic_add(taken, 1, sem="relaxed")
        send(pipes.tasks, turn, task)
        turn, done = turn + 1, done + walk.steps


@gluon.jit
def _follow(
    query: gl.shared_memory_descriptor,
    pipes: _Pipes,
    done: gl.tensor,
    at: Place,
    walk: Walk,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    offset: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The output and the log-sums of a warpgroup's rows. The rings have already served `done` steps."""
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cfg.step, 16])
    out_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cfg.value_width, 16])
    weight_layout: gl.constexpr = gl.DotOperandLayout(0, out_layout, 2)
    out_rows: gl.constexpr = gl.SliceLayout(1, out_layout)
    dtype: gl.constexpr = query.dtype

    keys, values = pipes.keys, pipes.value_tiles
    rows = at.first + offset + gl.arange(0, 64, gl.SliceLayout(1, score_layout))
    columns = gl.arange(0, cfg.step, gl.SliceLayout(0, score_layout))
    unused = gl.zeros([64, cfg.step], gl.float32, score_layout)
    total = gl.zeros([64], gl.float32, gl.SliceLayout(1, score_layout))
    row_max = first_max(total, cfg)
    acc = gl.zeros([64, cfg.value_width], gl.float32, out_layout)
    if walk.steps > 0:
        scores = warpgroup_mma(query, acquire(keys, done).permute((1, 0)), unused, use_acc=False, is_async=True)
        scores = cap(warpgroup_mma_wait(0, deps=[scores]), factors, cfg)
        release(keys, done)
        if walk.edges > 0:
            scores = mask_edge(scores, at, rows, step_start(walk, 0, cfg) + columns, sizes, tables, factors, cfg)
        exact, shrink, row_max, total = advance(scores, row_max, total, factors, cfg)
        for edge in gl.static_range(1, -1, -1):
            for step in range(1 if edge else gl.maximum(walk.edges, 1), walk.edges if edge else walk.steps):
                # Rounding here, not at the step's end: 16-bit values carried round a loop get unpacked and repacked.
                weights = gl.convert_layout(exact.to(dtype), weight_layout)
                key = acquire(keys, done + step).permute((1, 0))
                product = warpgroup_mma(query, key, unused, use_acc=False, is_async=True)
                summing = warpgroup_mma(weights, acquire(values, done + step - 1), acc, is_async=True)
                if edge and cfg.fill_group:
                    # One key for each thread, while the products run. In the scores' layout, each would take 32.
                    spread = step_start(walk, step, cfg) + gl.arange(0, cfg.step, gl.BlockedLayout([1], [32], [4], [0]))
                    bias = fill_bias(at, at.head, at.first, spread, sizes, tables, factors.scale, cfg)
                scores = warpgroup_mma_wait(1, deps=[product])
                release(keys, done + step)
                scores = cap(scores, factors, cfg)
                if edge and cfg.fill_group:
                    scores += gl.convert_layout(bias, columns.type.layout)[None, :]
                elif edge:
                    keys_here = step_start(walk, step, cfg) + columns
                    scores = mask_edge(scores, at, rows, keys_here, sizes, tables, factors, cfg)
                exact, shrink, row_max, total = advance(scores, row_max, total, factors, cfg)
                acc, weights = warpgroup_mma_wait(0, deps=[summing, weights])
                release(values, done + step - 1)
                acc *= gl.convert_layout(shrink, out_rows)[:, None]
        last = gl.convert_layout(exact.to(dtype), weight_layout)
        acc = warpgroup_mma(last, acquire(values, done + walk.steps - 1), acc, is_async=True)
        acc, last = warpgroup_mma_wait(0, deps=[acc, last])
        release(values, done + walk.steps - 1)
    inverse, log_sum = finish(row_max, total, factors)
    return (acc * gl.convert_layout(inverse, out_rows)[:, None]).to(dtype), log_sum


@gluon.jit
def _attend(
    q: Rows,
    out: Rows,
    lse: gl.tensor,
    pipes: _Pipes,
    tasks: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    offset: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = offset + gl.arange(0, 64, gl.SliceLayout(1, layout))
    dims = gl.arange(0, cfg.head_width, gl.SliceLayout(0, layout))
    value_dims = gl.arange(0, cfg.value_width, gl.SliceLayout(0, layout))
    task, turn, done = gl.program_id(0), 0, 0
    start = place_of(task, sizes, tables, cfg)
    wanted, present = query_tokens(start, start.first + rows, tables, cfg)
    gathered = load_rows(q, start.batch, start.head, wanted, present, dims, cfg.head_size)
    query = gl.allocate_shared_memory(gathered.dtype, gathered.shape, gl.NVMMASharedLayout(128, 16), gathered)
    while task < tasks:
        at = place_of(task, sizes, tables, cfg)
        walk = plan(at, at.head, sizes, tables, cfg)
        fence_async_shared()
        barrier()
        result, log_sum = _follow(query, pipes, done, at, walk, sizes, tables, factors, offset, cfg)

        # The next queries are on their way while these results leave.
        task = receive(pipes.tasks, turn)
        upcoming = place_of(gl.minimum(task, tasks - 1), sizes, tables, cfg)
        next_tokens, next_live = query_tokens(upcoming, upcoming.first + rows, tables, cfg)
        tokens, live = query_tokens(at, at.first + rows, tables, cfg)
        following = load_rows(q, upcoming.batch, upcoming.head, next_tokens, next_live, dims, cfg.head_size)
        store_rows(out, at.batch, at.head, tokens, live, value_dims, cfg.value_size, gl.convert_layout(result, layout))
        places = lse + head_row(at, at.head, sizes) * reveal(sizes.queries) + tokens
        gl.store(places, gl.convert_layout(log_sum, gl.SliceLayout(1, layout)), live)
        query.store(following)
        turn, done = turn + 1, done + walk.steps


@gluon.jit(do_not_specialize=["tasks"])
def _hopper_forward_kernel(
    q: Rows,
    k: gl.tensor,
    v: gl.tensor,
    out: Rows,
    lse: gl.tensor,
    taken: gl.tensor,
    tasks: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    factors: Factors,
    cfg: gl.constexpr,
) -> None:
    readers: gl.constexpr = cfg.own // 64
    pipes = _Pipes(make_ring(k, cfg.stages, readers), make_ring(v, cfg.stages, readers), make_mailbox(readers))
    fence_async_shared()
    upper: gl.constexpr = 0
    lower: gl.constexpr = 64
    if cfg.own == 128:
        gl.warp_specialize(
            [
                (_attend, (q, out, lse, pipes, tasks, sizes, tables, factors, upper, cfg)),
                (_attend, (q, out, lse, pipes, tasks, sizes, tables, factors, lower, cfg)),
                (_load, (k, v, pipes, taken, tasks, sizes, tables, cfg)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (q, out, lse, pipes, tasks, sizes, tables, factors, upper, cfg)),
                (_load, (k, v, pipes, taken, tasks, sizes, tables, cfg)),
            ],
            [1],
            [24],
        )


def hopper_forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, problem: Problem) -> None:
    narrow = max(q.shape[3], v.shape[3]) <= 64
    # With one warpgroup and half the registers, two programs share a multiprocessor.
    single = problem.query_block == 64 or (narrow and problem.keep is not None)
    tiles = TILES._replace(own=64, step=128 if narrow else 64) if single else TILES
    (tasks,), tiles, arguments = prepare(q, v, problem, tiles, descriptors=True)
    keys, values = descriptor(k, tiles.step), descriptor(v, tiles.step)
    _hopper_forward_kernel[(min(tasks, settings.multiprocessors() * 128 // tiles.own),)](
        rows_of(q),
        keys,
        values,
        rows_of(out),
        lse,
        lse.new_zeros(1, dtype=torch.int32),
        tasks,
        *arguments,
        num_warps=4,
        maxnreg=128 if single else None,
    )
