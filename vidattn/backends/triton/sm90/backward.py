"""The Hopper backward kernel: one pass of five products, as in FlashAttention-3 (Shah et al., 2024).

Programs are persistent, and take tile after tile of 128 keys, or 64. A producer warp streams their queries, and each
consumer warpgroup loops over them for 64 keys. The order in which programs add to dq depends on timing.

With heads of 256, a warpgroup has no room for all of dk and dv. Two then take the same 64 keys: both compute the
scores and their gradients, and each makes half the columns of dq, dk and dv.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import sequence_count, tile_arguments
from vidattn.backends.triton.launch import Descriptor, launch
from vidattn.backends.triton.memory import Rows, add_rows, fits_tma, rows_of, store_rows
from vidattn.backends.triton.passes.preprocess import preprocess
from vidattn.backends.triton.sm90.backward_loop import QueryHead, loop_with_fill, plain_loop
from vidattn.backends.triton.sm90.backward_step import (
    KeyTile,
    ScoreGradBuffers,
    Streamed,
    add_last_piece,
    first_column,
    first_key,
    own_width,
)
from vidattn.backends.triton.sm90.dq_accum import postprocess
from vidattn.backends.triton.sm90.pipeline import (
    Pipeline,
    allocate,
    barrier,
    consumer_release,
    consumer_wait,
    copy_tile,
    descriptor,
    fetch_tile,
    make_barriers,
    make_pipeline,
    make_scheduler,
    make_tile_counter,
    persistent_programs,
    producer_acquire,
    receive_tile,
    tile_at,
)
from vidattn.backends.triton.sm90.segments import query_segments, segment_count
from vidattn.backends.triton.sm90.warpgroup import memory_layout, mma_layout, operand_layout
from vidattn.backends.triton.softmax import SoftmaxParams
from vidattn.backends.triton.tiles import Tiles, padded_head_dim
from vidattn.backends.triton.traversal import (
    Sizes,
    Tables,
    WorkTile,
    first_slot,
    inner_loop,
    step_start,
    valid_keys,
    work_tile,
)
from vidattn.core.layouts import Blocks, Layout
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads


class _Results(NamedTuple):
    dq_accum: Any
    k_grad: Rows
    v_grad: Rows


@gluon.jit
def _key_tile(tile_id: gl.tensor, num_tiles: gl.tensor, sizes: Sizes, tables: Tables, cfg: gl.constexpr) -> WorkTile:
    """Returns a tile. Those of centroids visit every query: all heads' go first, in step, to share the L2 cache."""
    if cfg.FILL_GROUP:
        long = sizes.tiles - sizes.key_slots // cfg.BLOCK_N
        short, rest = gl.maximum(sizes.tiles - long, 1), tile_id - num_tiles // sizes.tiles * long
        row = gl.where(rest < 0, tile_id // long, rest // short)
        tile_id = row * sizes.tiles + gl.where(rest < 0, tile_id % long, long + rest % short)
    return work_tile(tile_id, sizes, tables, cfg)


@gluon.jit
def _producer(
    sources: Streamed,
    buffers: Streamed,
    scheduler: Pipeline,
    tile_counter: gl.tensor,
    num_tiles: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    cfg: gl.constexpr,
) -> None:
    size: gl.constexpr = 2 * sources.queries.block_type.nbytes + 8 * cfg.BLOCK_M
    tile_id, turn, done = gl.program_id(0), 0, 0
    while tile_id < num_tiles:
        work = _key_tile(tile_id, num_tiles, sizes, tables, cfg)
        keys, queries = (work.batch, work.key_start, work.keys), (work.batch, work.query_start, work.queries)
        full = producer_acquire(buffers.keys, turn, 2 * sources.keys.block_type.nbytes)
        copy_tile(sources.keys, keys, work.head, work.first, full, buffers.keys.tiles.index(0))
        copy_tile(sources.value_tiles, keys, work.head, work.first, full, buffers.value_tiles.index(0))
        for member in range(sizes.group if cfg.GQA else 1):
            head = work.head * sizes.group + member
            loop, stats = inner_loop(work, head, sizes, tables, cfg), first_slot(work, head, sizes).to(gl.int32)
            for step in range(loop.steps):
                first, slot = step_start(loop, step, cfg), (done + step) % cfg.NUM_STAGES
                ready = producer_acquire(buffers.queries, done + step, size)
                copy_tile(sources.queries, queries, head, first, ready, buffers.queries.tiles.index(slot))
                copy_tile(sources.grads, queries, head, first, ready, buffers.grads.index(slot))
                tma.async_copy_global_to_shared(sources.lse_rows, [stats + first], ready, buffers.lse_rows.index(slot))
                tma.async_copy_global_to_shared(sources.deltas, [stats + first], ready, buffers.deltas.index(slot))
            done += loop.steps
        tile_id, turn = fetch_tile(scheduler, turn, tile_counter, num_tiles), turn + 1


@gluon.jit
def _mainloop(
    dq_accum: gl.tensor,
    buffers: Streamed,
    exchange: ScoreGradBuffers,
    turn: gl.tensor,
    done: gl.tensor,
    work: WorkTile,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Runs the inner loop for a consumer's keys. Returns their dk and dv, and the new count of steps `done`."""
    rows = work.first + first_key(group, cfg.BLOCK_N) + gl.arange(0, 64, gl.SliceLayout(1, mma_layout(64)))
    valid = valid_keys(work, rows, sizes, tables, cfg)
    # A hole's weight can overflow, and its key of zeros would turn that into NaN in dq.
    is_full = gl.min(valid.to(gl.int32), 0) > 0 if cfg.KEY_MASK else work.first + cfg.BLOCK_N <= work.keys
    keys = consumer_wait(buffers.keys, turn)
    in_registers: gl.constexpr = cfg.BLOCK_N == 128 and cfg.BLOCK_D == 64
    key = keys.slice(64 * group, 64).load(operand_layout(64)) if in_registers else None
    value = tile_at(buffers.value_tiles, 0).slice(64 * group, 64).load(operand_layout(64)) if in_registers else None
    own = KeyTile(work, rows, valid, key, value, done)
    key_acc = gl.zeros([64, own_width(cfg.BLOCK_D)], gl.float32, mma_layout(own_width(cfg.BLOCK_D)))
    value_acc, previous_dq = key_acc, dq_accum
    for member in range(sizes.group if cfg.GQA else 1):
        head = work.head * sizes.group + member
        loop = inner_loop(work, head, sizes, tables, cfg)
        masked_steps = gl.where(is_full, loop.masked_steps, loop.steps)
        head_dq = dq_accum + first_slot(work, head, sizes) * cfg.BLOCK_D
        queries, state = QueryHead(head, loop, masked_steps, done, head_dq), (key_acc, value_acc, previous_dq)
        if cfg.FILL_GROUP:
            state = loop_with_fill(state, own, queries, buffers, exchange, sizes, tables, softmax, group, cfg)
        else:
            state = plain_loop(state, own, queries, buffers, exchange, sizes, softmax, group, cfg)
        key_acc, value_acc, previous_dq = state
        done += loop.steps
    if cfg.BLOCK_N == 128:  # noqa: SIM102
        if done > own.begin:
            add_last_piece(previous_dq, done - 1, keys, exchange, group, cfg)
    barrier()
    consumer_release(buffers.keys, turn)
    return key_acc * softmax.scale, value_acc, done


@gluon.jit
def _write_grad(
    x: Rows,
    work: WorkTile,
    grad: gl.tensor,
    steps: gl.tensor,
    size: gl.constexpr,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """Stores a consumer's dk or dv, or adds it to the sum of the segments, which is in fp32."""
    adds: gl.constexpr = x.data.dtype.element_ty == gl.float32
    layout: gl.constexpr = grad.type.layout if adds else memory_layout(grad.shape[1])
    first = work.first + first_key(group, cfg.BLOCK_N)
    dims = first_column(group, cfg.BLOCK_D) + gl.arange(0, grad.shape[1], gl.SliceLayout(0, layout))
    slots = first + gl.arange(0, 64, gl.SliceLayout(1, layout))
    if not adds:
        result = gl.convert_layout(grad.to(x.data.dtype.element_ty), layout)
        store_rows(x, work.batch, work.head, work.key_start + slots, slots < work.keys, dims, size, result)
    elif (steps > 0) & (first < work.keys):
        add_rows(x, work.batch, work.head, slots, dims, size, grad, size < cfg.BLOCK_D)


@gluon.jit
def _consumer(
    results: _Results,
    buffers: Streamed,
    exchange: ScoreGradBuffers,
    scheduler: Pipeline,
    num_tiles: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    tile_id, turn, done = gl.program_id(0), 0, 0
    while tile_id < num_tiles:
        work, begin = _key_tile(tile_id, num_tiles, sizes, tables, cfg), done
        key_grad, value_grad, done = _mainloop(
            results.dq_accum, buffers, exchange, turn, done, work, sizes, tables, softmax, group, cfg
        )
        _write_grad(results.k_grad, work, key_grad, done - begin, cfg.HEAD_DIM, group, cfg)
        _write_grad(results.v_grad, work, value_grad, done - begin, cfg.HEAD_DIM_V, group, cfg)
        tile_id, turn = receive_tile(scheduler, turn), turn + 1


@gluon.jit
def _hopper_backward_kernel(
    k: gl.tensor,
    v: gl.tensor,
    q: gl.tensor,
    out_grad: gl.tensor,
    row_lse: gl.tensor,
    delta: gl.tensor,
    results: _Results,
    tile_counter: gl.tensor,
    num_tiles: gl.tensor,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: gl.constexpr,
) -> None:
    consumers: gl.constexpr = 2 if cfg.BLOCK_N == 128 or cfg.BLOCK_D == 256 else 1
    sources, scheduler = Streamed(k, v, q, out_grad, row_lse, delta), make_scheduler(consumers)
    buffers = Streamed(
        make_pipeline(k, 1, consumers),
        allocate(v, 1),
        make_pipeline(q, cfg.NUM_STAGES, consumers),
        allocate(out_grad, cfg.NUM_STAGES),
        allocate(row_lse, cfg.NUM_STAGES),
        allocate(delta, cfg.NUM_STAGES),
    )
    tiles = gl.allocate_shared_memory(k.dtype, [consumers, cfg.BLOCK_N, cfg.BLOCK_M], gl.NVMMASharedLayout(128, 16))
    # No barrier may go unused: Triton would hand out its memory again, where the barrier's state can overwrite data.
    exchange = ScoreGradBuffers(tiles, make_barriers(2, consumers) if cfg.BLOCK_N == 128 else None)
    fence_async_shared()
    upper: gl.constexpr = 0
    lower: gl.constexpr = 1
    if consumers == 2:
        gl.warp_specialize(
            [
                (_consumer, (results, buffers, exchange, scheduler, num_tiles, sizes, tables, softmax, upper, cfg)),
                (_consumer, (results, buffers, exchange, scheduler, num_tiles, sizes, tables, softmax, lower, cfg)),
                (_producer, (sources, buffers, scheduler, tile_counter, num_tiles, sizes, tables, cfg)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (results, buffers, exchange, scheduler, num_tiles, sizes, tables, softmax, upper, cfg)),
                (_producer, (sources, buffers, scheduler, tile_counter, num_tiles, sizes, tables, cfg)),
            ],
            [1],
            [24],
        )


def _tiles(layout: Layout, width: int) -> Tiles:
    """Returns the tiles for heads of a padded width. Two programs with one consumer each share an SM.

    Two consumers need a step whose dq has two pieces. Key blocks of 64 go in pairs only with centroids: a pair lets a
    skipped block's NaN into dq, which its centroid would do anyway.
    """
    if width == 256:
        return Tiles(64, 64, 4, 2)
    if isinstance(layout, Blocks) and (
        (layout.key_block == 64 and not layout.fill_group) or layout.query_block == width == 64
    ):
        return Tiles(64, 64, 4, 2, 128)
    return Tiles(2 * 64 * 64 // width, 128, 4, 3)


def _launch(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    output: Output,
    grads: OutputGrads,
    into: InputGrads,
) -> None:
    layout, width = params.layout, padded_head_dim(q.shape[3])
    # TMA reads zeros past the last token, so queries that are in order are streamed from where they lie.
    permute = isinstance(layout, Blocks) and not (layout.in_order and fits_tma(q) and fits_tma(grads.out))
    stats, queries, out_grad = preprocess(plan, q, v, params, output, grads, permute)
    tiles, packed = _tiles(layout, width), sequence_count(layout) > 0
    gathers = tiles.block_n == 128
    num_tiles, _, shared = tile_arguments(plan, q, v, params, tiles, use_tma=True, over_keys=True, gathers=gathers)
    dq_accum = plan.zeros((*stats.delta.shape, width), torch.float32)
    flat = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
    launch(
        plan,
        _hopper_backward_kernel,
        persistent_programs(num_tiles, tiles),
        *(descriptor(x, tiles.block_n, packed) for x in (k, v)),
        *(descriptor(x, tiles.block_m, packed) for x in (queries, out_grad)),
        *(Descriptor(TensorDescriptor.from_tensor(x.flatten(), [tiles.block_m], flat)) for x in stats),
        _Results(dq_accum, rows_of(into.k), rows_of(into.v)),
        make_tile_counter(plan),
        num_tiles,
        *shared,
        num_warps=4,
        maxnreg=tiles.maxnreg,
    )
    postprocess(plan, dq_accum, into.q, v, params)


def backward(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    output: Output,
    grads: OutputGrads,
    into: InputGrads,
) -> None:
    layout, width = params.layout, padded_head_dim(q.shape[3])
    if (
        not isinstance(layout, Blocks)
        or (count := segment_count(layout, width, _tiles(layout, width).block_n == 64)) == 1
    ):
        return _launch(plan, q, k, v, params, output, grads, into)
    k_sum, v_sum = (plan.zeros(x.shape, torch.float32) for x in (into.k, into.v))
    for segment in query_segments(plan, layout, q.shape[0], q.shape[2], count):
        _launch(plan, q, k, v, params._replace(layout=segment), output, grads, InputGrads(into.q, k_sum, v_sum))
    plan.call(Tensor.copy_, into.k, k_sum)
    plan.call(Tensor.copy_, into.v, v_sum)
