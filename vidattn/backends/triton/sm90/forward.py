"""The Hopper forward kernel: a producer warp loads K and V, and each consumer warpgroup takes 64 queries.

A consumer issues the next Q.K together with the last P.V, and runs its softmax beside the other's products, as in
FlashAttention-3 (Shah et al., 2024). Programs are persistent and take tile after tile from a counter, so that the
next tile's loads overlap the end of the last.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import sequence_count, tile_arguments
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.sm90.pipeline import (
    Pipeline,
    allocate_tiles,
    barrier,
    box_descriptor,
    consumer_release,
    consumer_wait,
    descriptor,
    fetch_tile,
    make_barriers,
    make_scheduler,
    make_tile_counter,
    persistent_programs,
    receive_tile,
    tma_gather,
    tma_load,
)
from vidattn.backends.triton.sm90.softmax import (
    choose_rescale_threshold,
    exponentiate,
    raised_max,
    round_weights,
    scale_rows,
    thread_sums,
    update_max,
)
from vidattn.backends.triton.sm90.warpgroup import (
    any_above,
    await_turn,
    memory_layout,
    mma_layout,
    pass_turn,
)
from vidattn.backends.triton.softmax import SoftmaxParams, finalize, initial_max, soft_cap
from vidattn.backends.triton.tiles import Tiles
from vidattn.backends.triton.traversal import (
    InnerLoop,
    Sizes,
    Tables,
    WorkTile,
    fill_bias,
    half_starts,
    inner_loop,
    mask_partial_tile,
    query_tokens,
    result_rows,
    step_keys,
    work_tile,
)
from vidattn.core.layouts import Blocks, Layout
from vidattn.core.params import AttentionParams, Output


class _Pipelines(NamedTuple):
    keys: Pipeline
    value_tiles: Pipeline
    scheduler: Pipeline


@gluon.jit
def _make_pipeline(source: gl.tensor, width: gl.constexpr, consumers: gl.constexpr, cfg: gl.constexpr) -> Pipeline:
    tiles = allocate_tiles(source, cfg.NUM_STAGES, cfg.BLOCK_N, width)
    return Pipeline(tiles, make_barriers(cfg.NUM_STAGES, 1), make_barriers(cfg.NUM_STAGES, consumers))


@gluon.jit
def _producer(
    k: gl.tensor,
    v: gl.tensor,
    pipelines: _Pipelines,
    tile_counter: gl.tensor,
    num_tiles: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    cfg: gl.constexpr,
) -> None:
    tile_id, turn, done = gl.program_id(0), 0, 0
    while tile_id < num_tiles:
        work = work_tile(tile_id, sizes, tables, cfg)
        loop = inner_loop(work, work.head, sizes, tables, cfg)
        tile_id = fetch_tile(pipelines.scheduler, turn, tile_counter, num_tiles)
        sequence = work.batch, work.key_start, work.keys
        for step in range(loop.steps):
            starts = half_starts(loop, step, cfg)
            if cfg.GATHER:
                tma_gather(pipelines.keys, done + step, k, work.batch, work.key_head, starts)
                tma_gather(pipelines.value_tiles, done + step, v, work.batch, work.key_head, starts)
            else:
                tma_load(pipelines.keys, done + step, k, sequence, work.key_head, starts[0])
                tma_load(pipelines.value_tiles, done + step, v, sequence, work.key_head, starts[0])
        turn, done = turn + 1, done + loop.steps


@gluon.jit
def _mainloop(
    query: gl.shared_memory_descriptor,
    pipelines: _Pipelines,
    done: gl.tensor,
    work: WorkTile,
    loop: InnerLoop,
    rescale_threshold: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Runs the main loop for one query tile, but leaves the last P.V to the caller, to overlap with the next Q load.

    Returns that step's weights, and each row's maximum, sums and output so far. The pipelines have served `done` steps.
    """
    layout: gl.constexpr = mma_layout(cfg.BLOCK_N)
    by_thread: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    keys, values = pipelines.keys, pipelines.value_tiles
    rows = work.first + 64 * group + gl.arange(0, 64, gl.SliceLayout(1, layout))
    columns = gl.arange(0, cfg.BLOCK_N, gl.SliceLayout(0, layout))
    unused = gl.zeros([64, cfg.BLOCK_N], gl.float32, layout)
    weights_f32, row_sum = unused, thread_sums(unused)
    row_max = initial_max(gl.zeros([64], gl.float32, gl.SliceLayout(1, layout)), cfg)
    acc = gl.zeros([64, cfg.BLOCK_DV], gl.float32, mma_layout(cfg.BLOCK_DV))
    if loop.steps > 0:
        key = consumer_wait(keys, done).permute((1, 0))
        await_turn(group, cfg)
        product = warpgroup_mma(query, key, unused, use_acc=False, is_async=True)
        pass_turn(group, cfg)
        scores = soft_cap(warpgroup_mma_wait(0, deps=[product]), softmax, cfg)
        consumer_release(keys, done)
        if loop.masked_steps > 0:
            first_keys = step_keys(work, half_starts(loop, 0, cfg), columns, cfg)
            scores = mask_partial_tile(scores, work, rows, first_keys, sizes, tables, softmax, cfg)
        row_max = raised_max(row_max, scores, softmax)
        weights_f32, row_sum = exponentiate(scores, row_max, softmax, cfg)
        for masked in gl.static_range(1, -1, -1):
            end = loop.masked_steps if masked else loop.steps
            for step in range(1 if masked else gl.maximum(loop.masked_steps, 1), end):
                # Rounding here, not at the step's end: 16-bit values carried round a loop get unpacked and repacked.
                weights = round_weights(weights_f32, query.dtype, cfg.BLOCK_DV, cfg)
                key, value = consumer_wait(keys, done + step).permute((1, 0)), consumer_wait(values, done + step - 1)
                await_turn(group, cfg)
                product = warpgroup_mma(query, key, unused, use_acc=False, is_async=True)
                summing = warpgroup_mma(weights, value, acc, is_async=True)
                pass_turn(group, cfg)
                if masked and cfg.FILL_GROUP:
                    # One key for each thread, while the products run. In the scores' layout, each would take 32.
                    spread = step_keys(work, half_starts(loop, step, cfg), gl.arange(0, cfg.BLOCK_N, by_thread), cfg)
                    bias = fill_bias(work, work.head, work.first, spread, sizes, tables, softmax.scale, cfg)
                scores = warpgroup_mma_wait(1, deps=[product])
                consumer_release(keys, done + step)
                scores = soft_cap(scores, softmax, cfg)
                if masked and cfg.FILL_GROUP:
                    scores += gl.convert_layout(bias, columns.type.layout)[None, :]
                elif masked:
                    keys_here = step_keys(work, half_starts(loop, step, cfg), columns, cfg)
                    scores = mask_partial_tile(scores, work, rows, keys_here, sizes, tables, softmax, cfg)
                weights_f32, sums = exponentiate(scores, row_max, softmax, cfg)
                outgrown = any_above(sums, rescale_threshold)
                acc, weights = warpgroup_mma_wait(0, deps=[summing, weights])
                consumer_release(values, done + step - 1)
                if outgrown:
                    row_max, rescale = update_max(scores, row_max, sums, rescale_threshold, softmax)
                    weights_f32, sums = exponentiate(scores, row_max, softmax, cfg)
                    row_sum, acc = scale_rows(row_sum, rescale), scale_rows(acc, rescale)
                row_sum += sums
    return weights_f32, row_max, row_sum, acc


@gluon.jit
def _consumer(
    q: Rows,
    out: Rows,
    lse: gl.tensor,
    pipelines: _Pipelines,
    num_tiles: gl.tensor,
    rescale_threshold: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    layout: gl.constexpr = memory_layout(cfg.BLOCK_DV)
    rows = 64 * group + gl.arange(0, 64, gl.SliceLayout(1, layout))
    dims = gl.arange(0, cfg.BLOCK_D, gl.SliceLayout(0, layout))
    value_dims = gl.arange(0, cfg.BLOCK_DV, gl.SliceLayout(0, layout))
    tile_id, turn, done = gl.program_id(0), 0, 0
    work = work_tile(tile_id, sizes, tables, cfg)
    tokens, live = query_tokens(work, work.first + rows, tables, cfg)
    gathered = load_rows(q, work.batch, work.head, tokens, live, dims, cfg.HEAD_DIM)
    query = gl.allocate_shared_memory(gathered.dtype, gathered.shape, gl.NVMMASharedLayout(128, 16), gathered)
    if group == 1:
        pass_turn(group, cfg)
    while tile_id < num_tiles:
        loop = inner_loop(work, work.head, sizes, tables, cfg)
        fence_async_shared()
        barrier()
        tile_id = receive_tile(pipelines.scheduler, turn)
        upcoming = work_tile(gl.minimum(tile_id, num_tiles - 1), sizes, tables, cfg)
        next_tokens, next_live = query_tokens(upcoming, upcoming.first + rows, tables, cfg)
        weights_f32, row_max, row_sum, acc = _mainloop(
            query, pipelines, done, work, loop, rescale_threshold, sizes, tables, softmax, group, cfg
        )
        turn, done = turn + 1, done + loop.steps

        # The next queries are on their way while the last product runs.
        following = load_rows(q, upcoming.batch, upcoming.head, next_tokens, next_live, dims, cfg.HEAD_DIM)
        if loop.steps > 0:
            weights = round_weights(weights_f32, query.dtype, cfg.BLOCK_DV, cfg)
            value = consumer_wait(pipelines.value_tiles, done - 1)
            await_turn(group, cfg)
            summing = warpgroup_mma(weights, value, acc, is_async=True)
            pass_turn(group, cfg)
            acc, weights = warpgroup_mma_wait(0, deps=[summing, weights])
            consumer_release(pipelines.value_tiles, done - 1)
        query.store(following)

        inverse, row_lse = finalize(row_max, gl.convert_layout(gl.sum(row_sum, 1), row_max.type.layout), softmax)
        result = gl.convert_layout(scale_rows(acc, inverse).to(out.data.dtype.element_ty), layout)
        tokens, places = result_rows(work, tokens, sizes, cfg)
        store_rows(out, work.batch, work.head, tokens, live, value_dims, cfg.HEAD_DIM_V, result)
        gl.store(lse + places, gl.convert_layout(row_lse, gl.SliceLayout(1, layout)), live)
        work, tokens, live = upcoming, next_tokens, next_live


@gluon.jit
def _hopper_forward_kernel(
    q: Rows,
    k: gl.tensor,
    v: gl.tensor,
    out: Rows,
    lse: gl.tensor,
    tile_counter: gl.tensor,
    num_tiles: gl.tensor,
    rescale_threshold: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: gl.constexpr,
) -> None:
    consumers: gl.constexpr = cfg.BLOCK_M // 64
    pipelines = _Pipelines(
        _make_pipeline(k, cfg.BLOCK_D, consumers, cfg),
        _make_pipeline(v, cfg.BLOCK_DV, consumers, cfg),
        make_scheduler(consumers),
    )
    fence_async_shared()
    upper: gl.constexpr = 0
    lower: gl.constexpr = 1
    if cfg.BLOCK_M == 128:
        gl.warp_specialize(
            [
                (_consumer, (q, out, lse, pipelines, num_tiles, rescale_threshold, sizes, tables, softmax, upper, cfg)),
                (_consumer, (q, out, lse, pipelines, num_tiles, rescale_threshold, sizes, tables, softmax, lower, cfg)),
                (_producer, (k, v, pipelines, tile_counter, num_tiles, sizes, tables, cfg)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (q, out, lse, pipelines, num_tiles, rescale_threshold, sizes, tables, softmax, upper, cfg)),
                (_producer, (k, v, pipelines, tile_counter, num_tiles, sizes, tables, cfg)),
            ],
            [1],
            [24],
        )


def _tiles(layout: Layout, head_size: int) -> Tiles:
    single = isinstance(layout, Blocks) and layout.query_block == 64
    if head_size > 128:
        return Tiles(64 if single else 128, 64, 4, 2)
    if single:  # With one consumer and half the registers, two programs share an SM.
        return Tiles(64, 128 if head_size <= 64 else 64, 4, 2, 128)
    return Tiles(128, 128, 4, 3 if head_size <= 64 else 2)


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    tiles, packed = _tiles(params.layout, max(q.shape[3], v.shape[3])), sequence_count(params.layout) > 0
    num_tiles, tiles, shared = tile_arguments(plan, q, v, params, tiles, use_tma=True, gathers=True)
    gathers = isinstance(params.layout, Blocks) and params.layout.key_block < tiles.block_n
    launch(
        plan,
        _hopper_forward_kernel,
        persistent_programs(num_tiles, tiles),
        rows_of(q),
        *(box_descriptor(x, tiles.block_n // 2) if gathers else descriptor(x, tiles.block_n, packed) for x in (k, v)),
        rows_of(into.out),
        into.lse,
        make_tile_counter(plan),
        num_tiles,
        choose_rescale_threshold(params.softmax, q.dtype),
        *shared,
        num_warps=4,
        maxnreg=tiles.maxnreg,
    )
