"""One step of Hopper's backward pass: the five products of a warpgroup's 64 keys with a tile of queries.

The warpgroup keeps dk and dv, and adds a piece of dq to `dq_accum`. Where two warpgroups share a tile of
keys, a piece needs the score gradients of both. It is then computed a step late, so that neither waits for the other,
and one's exponentials run beside the other's products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from vidattn.backends.triton.sm90.dq_accum import add_piece
from vidattn.backends.triton.sm90.pipeline import barrier, consumer_release, consumer_wait, tile_at
from vidattn.backends.triton.sm90.softmax import round_weights
from vidattn.backends.triton.sm90.warpgroup import mma_layout, operand_layout
from vidattn.backends.triton.softmax import SoftmaxParams, logit_grads, mask_scores, recompute_weights
from vidattn.backends.triton.traversal import Sizes, WorkTile, in_window


class Streamed(NamedTuple):
    """The six streamed tensors, or their buffers. There V shares the barriers of K, and the last three those of Q."""

    keys: Any
    value_tiles: Any
    queries: Any
    grads: Any
    lse_rows: Any
    deltas: Any


class ScoreGradBuffers(NamedTuple):
    """The score gradients of two steps, keys by queries, and the barriers that tell when each is whole."""

    tiles: Any
    full: Any


class KeyTile(NamedTuple):
    """What stays the same along the inner loop. `key` and `value` are in registers, or None if those do not suffice."""

    work: WorkTile
    rows: Any
    valid: Any
    key: Any
    value: Any
    begin: Any  # the count of the loop's first step


class QueryStep(NamedTuple):
    count: Any  # of the program's steps before it
    first: Any
    bias: Any  # on each key's scores, in a masked step with centroids. Otherwise None
    head_dq: Any  # the address of the head's dq
    previous_dq: Any  # that of the dq of the step before


@gluon.constexpr_function
def first_key(group: int, keys: int) -> int:
    """Returns where a consumer's keys start in a tile of so many."""
    return 64 * group if keys == 128 else 0


@gluon.constexpr_function
def own_width(width: int) -> int:
    """Returns how many columns of the gradients a consumer makes."""
    return min(width, 128)


@gluon.constexpr_function
def first_column(group: int, width: int) -> int:
    return 128 * group if width == 256 else 0


@gluon.jit
def _own_columns(tile: gl.shared_memory_descriptor, group: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile.slice(first_column(group, 256), 128, 1) if tile.shape[1] == 256 else tile


@gluon.jit
def _await_scores(exchange: ScoreGradBuffers, count: gl.tensor) -> None:
    """Waits until both consumers have stored a step's dS. Step -1 passes.

    Both have then also finished the dq of the step before, whose buffer is free.
    """
    mbarrier.wait(exchange.full.index(count & 1), (count >> 1) & 1)


@gluon.jit
def _start_piece(
    score_grads: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, piece: gl.constexpr
) -> gl.tensor:
    """Issues the MMA for 64 rows by 64 columns of a step's dq."""
    left = score_grads if score_grads.shape[1] == 64 else score_grads.slice(64 * piece, 64, 1)
    right = keys if keys.shape[1] == 64 else keys.slice(64 * piece, 64, 1)
    unused = gl.zeros([64, 64], gl.float32, mma_layout(64))
    return warpgroup_mma(left.permute((1, 0)), right, unused, use_acc=False, is_async=True)


@gluon.jit
def _mask_unseen(scores: gl.tensor, first: gl.tensor, own: KeyTile, sizes: Sizes, cfg: gl.constexpr) -> gl.tensor:
    seen = own.valid[:, None]
    if cfg.WINDOW:
        columns = first + gl.arange(0, 64, gl.SliceLayout(0, mma_layout(64)))
        seen &= in_window(own.work, columns[None, :], own.rows[:, None], sizes)
    return mask_scores(scores, seen, cfg)


@gluon.jit
def _publish(own_grads: gl.shared_memory_descriptor, last_part: gl.tensor, cfg: gl.constexpr) -> None:
    own_grads.slice(cfg.BLOCK_M - 64, 64, 1).store(last_part)
    fence_async_shared()
    barrier()


@gluon.jit
def _add_whole_step(
    sums: gl.tensor,
    summing: gl.tensor,
    own_grads: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    first: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """Adds a consumer's pieces of a step's dq, where it has all the tile's keys. `summing` is the `first`, issued."""
    last: gl.constexpr = first + own_width(cfg.BLOCK_D) // 64 - 1
    if last > first:
        second = _start_piece(own_grads, keys, last)
        add_piece(sums, first, warpgroup_mma_wait(1, deps=[summing]), cfg)
        summing = second
    add_piece(sums, last, warpgroup_mma_wait(0, deps=[summing]), cfg)
    barrier()


@gluon.jit
def add_last_piece(
    sums: gl.tensor,
    count: gl.tensor,
    keys: gl.shared_memory_descriptor,
    exchange: ScoreGradBuffers,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """Adds the piece of dq that the loop's last step, `count`, left for later."""
    _await_scores(exchange, count)
    summing = _start_piece(exchange.tiles.index(count & 1), keys, group)
    add_piece(sums, group, warpgroup_mma_wait(0, deps=[summing]), cfg)


@gluon.jit
def skip_step(
    own: KeyTile, step: QueryStep, buffers: Streamed, exchange: ScoreGradBuffers, group: gl.constexpr, cfg: gl.constexpr
) -> gl.tensor:
    """Takes queries that keep only the other consumer's keys. Its dS is 0, but it still owes its piece of dq."""
    now = step.count
    _await_scores(exchange, now - 1)
    summing = _start_piece(exchange.tiles.index((now - 1) & 1), tile_at(buffers.keys.tiles, now >> 31), group)
    piece = warpgroup_mma_wait(0, deps=[summing])
    own_grads = exchange.tiles.index(now & 1).slice(64 * group, 64)
    zeros = gl.zeros([64, 64], exchange.tiles.dtype, mma_layout(64))
    if cfg.BLOCK_M == 128:
        own_grads.slice(0, 64, 1).store(zeros)
    consumer_wait(buffers.queries, now)
    _publish(own_grads, zeros, cfg)
    mbarrier.arrive(exchange.full.index(now & 1))
    consumer_release(buffers.queries, now)
    if now > own.begin:
        add_piece(step.previous_dq, group, piece, cfg)
    return step.head_dq + step.first.to(gl.int64) * cfg.BLOCK_D


@gluon.jit
def backward_step(
    dk: gl.tensor,
    dv: gl.tensor,
    own: KeyTile,
    step: QueryStep,
    buffers: Streamed,
    exchange: ScoreGradBuffers,
    sizes: Sizes,
    softmax: SoftmaxParams,
    masked: gl.constexpr,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Takes one tile of queries, in one or two parts of 64.

    Returns the new dk and dv, the address of its dq, and the gradient of its bias.
    """
    by_query: gl.constexpr = gl.SliceLayout(0, mma_layout(64))
    dtype: gl.constexpr = exchange.tiles.dtype
    parts: gl.constexpr = cfg.BLOCK_M // 64
    paired: gl.constexpr = cfg.BLOCK_N == 128
    in_registers: gl.constexpr = own.key is not None  # which also leaves registers for starting dv early
    row: gl.constexpr = first_key(group, cfg.BLOCK_N)
    first_piece: gl.constexpr = first_column(group, cfg.BLOCK_D) // 64

    now = step.count
    # `now >> 31` is 0. Were that known, 24 tile addresses would move out of the loop and into registers.
    keys, slot = tile_at(buffers.keys.tiles, now >> 31), now % cfg.NUM_STAGES
    key = own.key if in_registers else keys.slice(row, 64)
    value = own.value if in_registers else tile_at(buffers.value_tiles, now >> 31).slice(row, 64)
    queries, grads = consumer_wait(buffers.queries, now), tile_at(buffers.grads, slot)
    own_grads = exchange.tiles.index(now & 1 if paired else group).slice(row, 64)
    unused = gl.zeros([64, 64], gl.float32, mma_layout(64))
    weights, score_grads, rounded, bias_grad = None, None, None, None  # of the part before
    for part in gl.static_range(parts):
        query, grad = queries.slice(64 * part, 64), grads.slice(64 * part, 64)
        # Once the products run, they leave other reads of shared memory waiting.
        row_lse = buffers.lse_rows.index(slot).slice(64 * part, 64).load(by_query)
        scoring = warpgroup_mma(key, query.permute((1, 0)), unused, use_acc=False, is_async=True)
        weighing = warpgroup_mma(value, grad.permute((1, 0)), unused, use_acc=False, is_async=True)
        if part == 0:
            scores = warpgroup_mma_wait(1, deps=[scoring])
        else:
            _await_scores(exchange, now - 1)
            own_grads.slice(0, 64, 1).store(rounded)
            scores, dk, dv, weights, score_grads = warpgroup_mma_wait(1, deps=[scoring, dk, dv, weights, score_grads])
        if masked and cfg.FILL_GROUP:
            scores += step.bias[:, None]
        elif masked:
            scores = _mask_unseen(scores, step.first + 64 * part, own, sizes, cfg)
        weights_f32, slopes = recompute_weights(scores, row_lse[None, :], softmax, cfg, False)
        weights = round_weights(weights_f32, dtype, own_width(cfg.BLOCK_D), cfg)
        if in_registers:
            dv = warpgroup_mma(weights, grad, dv, is_async=True)
        delta = buffers.deltas.index(slot).slice(64 * part, 64).load(by_query)
        weight_grads = warpgroup_mma_wait(1 if in_registers else 0, deps=[weighing])
        grads_f32 = logit_grads(slopes, weight_grads, delta[None, :], cfg)
        bias_grad = gl.sum(grads_f32, 1) if part == 0 else bias_grad + gl.sum(grads_f32, 1)
        rounded = grads_f32.to(dtype)
        score_grads = gl.convert_layout(rounded, operand_layout(own_width(cfg.BLOCK_D)))
        if paired and part == parts - 1:
            if parts == 1:
                _await_scores(exchange, now - 1)
            summing = _start_piece(exchange.tiles.index((now - 1) & 1), keys, group)
        if not in_registers:
            dv = warpgroup_mma(weights, _own_columns(grad, group), dv, is_async=True)
        dk = warpgroup_mma(score_grads, _own_columns(query, group), dk, is_async=True)

    sums = step.head_dq + step.first.to(gl.int64) * cfg.BLOCK_D
    if paired:
        piece = warpgroup_mma_wait(1 if in_registers else 2, deps=[summing])
        _publish(own_grads, rounded, cfg)
        mbarrier.arrive(exchange.full.index(now & 1))
        # A loop's first piece is of no step, and is dropped: a product under a condition would stall.
        if now > own.begin:
            add_piece(step.previous_dq, group, piece, cfg)
    else:
        _publish(own_grads, rounded, cfg)
        summing = _start_piece(own_grads, keys, first_piece)
    dk, dv, weights, score_grads = warpgroup_mma_wait(0 if paired else 1, deps=[dk, dv, weights, score_grads])
    consumer_release(buffers.queries, now)
    if not paired:
        _add_whole_step(sums, summing, own_grads, keys, first_piece, cfg)
    return dk, dv, sums, bias_grad
