"""The ops of `cluster`: one that orders the tokens in each call, and one that reuses an order."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.layouts import Blocks
from vidattn.core.params import InputGrads, Output, OutputGrads
from vidattn.core.selection import Selection
from vidattn.ops import band, blocks
from vidattn.ops.attention import Inputs, empty_output, side_pass
from vidattn.ops.blocks import Blocking, BlockResult, Orders
from vidattn.ops.cache import run_planned
from vidattn.ops.library import attention_op, planned_result, stateful_op
from vidattn.variants.cluster import pooling
from vidattn.variants.cluster.order import content_orders, empty_orders, passes_of, sample, split_orders
from vidattn.variants.cluster.pooling import Weighting
from vidattn.variants.cluster.reuse import OrderCache
from vidattn.variants.cluster.selection import Budget, select


class ClusterCall(NamedTuple):
    inputs: Inputs
    blocking: Blocking  # with the video as runs of tokens
    selection: Selection
    exact_rows: int  # the queries that also attend densely, for the correction
    corrects: bool  # The op applies the correction itself, which has no gradient. Otherwise its caller does.
    masks_queries: bool  # The key mask also hides queries from the selection and from the correction's fit.
    max_error: float | None

    @property
    def query_mask(self) -> Tensor | None:
        return self.inputs.key_mask if self.masks_queries else None

    @property
    def budget(self) -> Budget:
        return Budget(self.selection, self.blocking, self.max_error)


class ReusingCall(NamedTuple):
    call: ClusterCall
    handle: Tensor  # of an OrderCache


class _Attended(NamedTuple):
    exact: Output
    rows: Tensor  # int64: the queries of `exact`, for a caller that applies the correction
    blocks: BlockResult
    keep: Tensor
    weighting: Weighting


class _Result(NamedTuple):
    attended: _Attended
    orders: Tensor


def _empty_attended(call: ClusterCall) -> _Attended:
    q, _, v, _ = call.inputs
    exact = empty_output(q, v, call.exact_rows)
    rows = q.new_empty(0 if call.corrects else call.exact_rows, dtype=torch.int64)
    result, keep = blocks.empty_result(call.inputs, call.blocking), blocks.empty_keep(q, call.blocking)
    return _Attended(exact, rows, result, keep, pooling.empty_weighting(call.inputs, call.blocking))


def _empty_orders(call: ClusterCall) -> Tensor:
    return empty_orders(call.inputs.q, call.inputs.k, call.blocking.queries, call.blocking.keys)


def _orders(call: ClusterCall, flat: Tensor) -> Orders:
    return split_orders(flat, call.inputs.q, call.blocking.queries, call.blocking.keys)


def _layout(call: ClusterCall, orders: Orders, result: _Attended) -> Blocks:
    layout = blocks.layout_of(call.blocking, orders, result.blocks.occupancy, result.keep, call.budget.max_pairs)
    return layout._replace(centroid_bias=result.weighting.bias) if call.blocking.fill else layout


def _exact_call(plan: Plan, call: ClusterCall, rows: Tensor) -> band.BandCall:
    q = call.inputs.q
    queries = plan.compute((q.shape[0], len(rows), *q.shape[2:]), q.dtype, Tensor.index_select, q, 1, rows)
    return band.BandCall(call.inputs._replace(q=queries), call.blocking.softmax)


def _attend(plan: Plan, call: ClusterCall, orders: Orders, into: _Attended) -> None:
    q, blocking, layout = call.inputs.q, call.blocking, _layout(call, orders, into)
    probed = call.max_error is not None
    pooled = pooling.pool(plan, call.inputs, call.query_mask, blocking, orders, into.blocks, into.weighting, probed)
    select(plan, call.budget, q, call.query_mask, pooled, layout)
    blocks.forward(plan, q, pooled.permuted, blocking, layout, into.blocks)
    if call.exact_rows:
        rows = sample(plan, call.exact_rows, blocking.queries.grid.tokens, blocking.queries.grid.start)
        with side_pass("exact rows"):
            band.forward(plan, _exact_call(plan, call, rows), into.exact)
        if call.corrects:
            out, grid = into.blocks.output.out, blocking.queries.grid
            passes_of(plan).correct(plan, out, into.exact.out, rows, grid, call.query_mask)
        else:
            plan.call(Tensor.copy_, into.rows, rows)


def _forward(plan: Plan, call: ClusterCall, into: _Result) -> None:
    content_orders(plan, call.inputs, call.blocking.queries, call.blocking.keys, into.orders)
    _attend(plan, call, _orders(call, into.orders), into.attended)


def _backward(plan: Plan, call: ClusterCall, result: _Result, grads: tuple[Tensor, ...], into: InputGrads) -> None:
    if call.corrects:
        raise RuntimeError("cluster's correction was traced for inference, and has no gradient: trace it with one")
    orders, attended, (out_grad, exact_grad) = _orders(call, result.orders), result.attended, grads
    q, layout = call.inputs.q, _layout(call, orders, attended)
    arguments = plan, q, call.blocking, orders.keys, layout, attended.blocks, OutputGrads(out_grad), into
    if call.blocking.fill:
        pooling.backward(*arguments, attended.weighting)
    else:
        blocks.backward(*arguments)
    if call.exact_rows and exact_grad is not None:
        exact = _exact_call(plan, call, attended.rows)
        q_grad = plan.empty_like(exact.inputs.q)
        band.add_backward(plan, exact, attended.exact, exact_grad, into._replace(q=q_grad))
        plan.call(Tensor.index_add_, into.q, 1, attended.rows, q_grad)


def _plan_orders(plan: Plan, call: ClusterCall) -> list[Tensor]:
    orders = plan.empty_like(_empty_orders(call))
    content_orders(plan, call.inputs, call.blocking.queries, call.blocking.keys, orders)
    return [orders]


def _plan_attention(plan: Plan, call: ClusterCall, flat: Tensor) -> list[Tensor]:
    orders = _orders(call, flat)
    return planned_result(plan, call, _empty_attended, lambda plan, call, into: _attend(plan, call, orders, into))


def _run_reusing(reusing: ReusingCall) -> tuple[Tensor, ...]:
    call, (q, k, _, _) = reusing.call, reusing.call.inputs
    # A CUDA graph would replay one choice for ever, so it always orders afresh.
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        orders = run_planned(_plan_orders, call)
    else:
        key = q.shape, k.shape, q.device, call.blocking.queries, call.blocking.keys
        orders = OrderCache.of(reusing.handle).get(key, lambda: run_planned(_plan_orders, call))
    return run_planned(_plan_attention, call, *orders)


# The leaves that both return start with the exact rows' output and LSE, their numbers, and the sparse output.
cluster_op = attention_op(
    "cluster",
    ClusterCall,
    _Result,
    lambda call: _Result(_empty_attended(call), _empty_orders(call)),
    _forward,
    _backward,
    differentiable=("attended_blocks_output_out", "attended_exact_out"),
    reads_kv=lambda call: call.exact_rows > 0,
)
reusing_op = stateful_op(
    "cluster_reusing", ReusingCall, _Attended, lambda reusing: _empty_attended(reusing.call), _run_reusing
)
