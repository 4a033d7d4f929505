"""The inner loop of Hopper's backward pass: one query head's steps for a consumer's keys.

Each loop takes and returns a `state`: dk, dv and the address of the last step's dq.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vidattn.backends.triton.sm90.backward_step import (
    KeyTile,
    QueryStep,
    ScoreGradBuffers,
    Streamed,
    backward_step,
    first_column,
    skip_step,
)
from vidattn.backends.triton.softmax import SoftmaxParams
from vidattn.backends.triton.traversal import (
    InnerLoop,
    Sizes,
    Tables,
    add_bias_grads,
    entry_block,
    entry_start,
    kept_centroids,
    seen_bias,
    step_entry,
    step_start,
)


class QueryHead(NamedTuple):
    head: Any
    loop: InnerLoop
    masked_steps: Any
    begin: Any  # the count of its first step
    dq: Any  # the address


@gluon.jit
def plain_loop(
    state: gl.tuple,
    own: KeyTile,
    queries: QueryHead,
    buffers: Streamed,
    exchange: ScoreGradBuffers,
    sizes: Sizes,
    softmax: SoftmaxParams,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    dk, dv, previous_dq = state
    loop, masked_steps = queries.loop, queries.masked_steps
    for masked in gl.static_range(1, -1, -1):
        for number in range(0 if masked else masked_steps, masked_steps if masked else loop.steps):
            step = QueryStep(queries.begin + number, step_start(loop, number, cfg), None, queries.dq, previous_dq)
            dk, dv, previous_dq, _ = backward_step(
                dk, dv, own, step, buffers, exchange, sizes, softmax, masked, group, cfg
            )
    return dk, dv, previous_dq


@gluon.jit
def _entry_ahead(loop: InnerLoop, number: gl.tensor, cfg: gl.constexpr) -> gl.tensor:
    """Returns a step's entry, or past the end of a list that is not empty, its last."""
    return step_entry(loop, gl.minimum(number, loop.steps - 1), cfg)


@gluon.jit
def loop_with_fill(
    state: gl.tuple,
    own: KeyTile,
    queries: QueryHead,
    buffers: Streamed,
    exchange: ScoreGradBuffers,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    group: gl.constexpr,
    cfg: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Runs the steps of a call with centroids. What a step needs from global memory is loaded a step ahead."""
    dk, dv, previous_dq = state
    head, loop, masked_steps = queries.head, queries.loop, queries.masked_steps
    if masked_steps > 0:
        bias = seen_bias(own.work, own.rows, sizes, tables, softmax.scale, cfg)
        entry, following, bias_grad = _entry_ahead(loop, 0, cfg), _entry_ahead(loop, 1, cfg), gl.zeros_like(bias)
        kept = kept_centroids(own.work, head, entry_block(entry, cfg), own.rows, sizes, tables, cfg)
        for number in range(masked_steps):
            # A block of a pair that these queries skip is masked here, as a branch would cost registers.
            seen = (kept == 0) & ((entry >> group) & 1 != 0) if cfg.PAIRS else kept == 0
            first, step_bias = entry_start(entry, number, cfg), gl.where(seen, bias, float("-inf"))
            entry, following = following, _entry_ahead(loop, number + 2, cfg)
            kept = kept_centroids(own.work, head, entry_block(entry, cfg), own.rows, sizes, tables, cfg)
            step = QueryStep(queries.begin + number, first, step_bias, queries.dq, previous_dq)
            dk, dv, previous_dq, step_grad = backward_step(
                dk, dv, own, step, buffers, exchange, sizes, softmax, True, group, cfg
            )
            bias_grad += step_grad
        if tables.centroid_bias_grad is not None and first_column(group, cfg.BLOCK_D) == 0:
            add_bias_grads(own.work, own.rows, bias_grad, sizes, tables, cfg)
    if masked_steps < loop.steps:
        upcoming = step_entry(loop, masked_steps, cfg)
        for number in range(masked_steps, loop.steps):
            current, upcoming = upcoming, _entry_ahead(loop, number + 1, cfg)
            step = QueryStep(queries.begin + number, entry_start(current, number, cfg), None, queries.dq, previous_dq)
            if not cfg.PAIRS or (current >> group) & 1 != 0:
                dk, dv, previous_dq, _ = backward_step(
                    dk, dv, own, step, buffers, exchange, sizes, softmax, False, group, cfg
                )
            else:
                previous_dq = skip_step(own, step, buffers, exchange, group, cfg)
    return dk, dv, previous_dq
