"""The op of `cluster` that chooses everything in each call, and the steps that it shares with `sharing` and `parts`."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.grid import same_grid
from vidattn.core.layouts import Blocks
from vidattn.core.params import InputGrads, Output, OutputGrads
from vidattn.core.precision import EightBit
from vidattn.core.selection import Selection
from vidattn.ops import band, blocks
from vidattn.ops.attention import Inputs, empty_output, side_pass
from vidattn.ops.blocks import Blocking, BlockResult, Orders
from vidattn.ops.library import attention_op
from vidattn.variants.cluster import eager, pooling
from vidattn.variants.cluster.choices import ALONE, Lead
from vidattn.variants.cluster.correction import EXACT_ROWS, MAX_FUSED_HEAD_SIZE, corrected
from vidattn.variants.cluster.memory import attend_in_groups
from vidattn.variants.cluster.order import content_orders, empty_orders, sample, split_orders
from vidattn.variants.cluster.passes import ClusterPasses, passes_of
from vidattn.variants.cluster.pooling import Weighting
from vidattn.variants.cluster.selection import Budget, select

_KEEP_ALL = Selection(0.0, None)


def may_need_gradient(*tensors: Tensor) -> bool:
    """Returns whether autograd may reach a call. A traced graph may later get other inputs, and vmap hides them."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return any(x.requires_grad or torch.func.debug_unwrap(x) is not x for x in tensors)


class ClusterCall(NamedTuple):
    inputs: Inputs
    blocking: Blocking  # Its chunks only give the size of a block.
    selection: Selection
    exact_rows: int  # the queries that also attend densely, for the correction
    corrects: bool  # The op applies the correction itself, which has no gradient. Otherwise its caller does.
    masks_queries: bool  # The key mask also hides queries from the selection and from the correction's fit.
    max_error: float | None
    across_heads: bool

    @staticmethod
    def of(
        inputs: Inputs,
        blocking: Blocking,
        correction: bool = False,
        is_inference: bool = False,
        selection: Selection = _KEEP_ALL,
        max_error: float | None = None,
        across_heads: bool = False,
    ) -> "ClusterCall":
        (q, k, _, key_mask), grids = inputs, (blocking.queries.grid, blocking.keys.grid)
        # In self-attention, a masked token's query is padding too.
        padded = key_mask is not None and q.shape[1] == k.shape[1] and same_grid(*grids)
        exact_rows, fused = EXACT_ROWS if correction else 0, correction and is_inference
        return ClusterCall(inputs, blocking, selection, exact_rows, bool(fused), padded, max_error, across_heads)

    def output(self, result: tuple[Tensor, ...]) -> Tensor:
        """Returns the output among the leaves of a `ClusterResult`, with any correction that the op has left."""
        exact, _, rows, out = result[:4]
        if self.corrects or not self.exact_rows:
            return out
        return corrected(out, exact, rows, self.blocking.queries.grid, self.query_mask)

    @property
    def query_mask(self) -> Tensor | None:
        return self.inputs.key_mask if self.masks_queries else None

    @property
    def budget(self) -> Budget:
        return Budget(self.selection, self.blocking, self.max_error, self.across_heads)

    def with_eight_bits(self, eight_bit: bool) -> "ClusterCall":
        return self._replace(blocking=self.blocking._replace(eight_bit=eight_bit))


class _Attended(NamedTuple):
    exact: Output
    rows: Tensor  # int64: the queries of `exact`, for a caller that applies the correction
    blocks: BlockResult
    keep: Tensor
    weighting: Weighting


class ClusterResult(NamedTuple):
    """Its leaves start with the exact rows' output and LSE, their numbers, and the sparse output."""

    attended: _Attended
    orders: Tensor


DIFFERENTIABLE = "attended_blocks_output_out", "attended_exact_out"


def empty_attended(call: ClusterCall) -> _Attended:
    q, _, v, _ = call.inputs
    exact = empty_output(q, v, call.exact_rows)
    rows = q.new_empty(0 if call.corrects else call.exact_rows, dtype=torch.int64)
    result, keep = blocks.empty_result(call.inputs, call.blocking), blocks.empty_keep(q, call.blocking)
    return _Attended(exact, rows, result, keep, pooling.empty_weighting(call.inputs, call.blocking))


def empty_call_orders(call: ClusterCall) -> Tensor:
    return empty_orders(call.inputs.q, call.inputs.k, call.blocking.queries, call.blocking.keys)


def empty_result(call: ClusterCall) -> ClusterResult:
    return ClusterResult(empty_attended(call), empty_call_orders(call))


def orders_of(call: ClusterCall, flat: Tensor) -> Orders:
    return split_orders(flat, call.inputs.q, call.blocking.queries, call.blocking.keys)


def _layout(call: ClusterCall, orders: Orders, result: _Attended) -> Blocks:
    layout = blocks.layout_of(call.blocking, orders, result.blocks.occupancy, result.keep, call.budget.max_pairs)
    return layout._replace(centroid_bias=result.weighting.bias) if call.blocking.fill else layout


def _exact_rows(plan: Plan, call: ClusterCall) -> Tensor:
    return sample(plan, call.exact_rows, call.blocking.queries.grid.tokens, call.blocking.queries.grid.start)


def _exact_call(plan: Plan, call: ClusterCall, rows: Tensor) -> band.BandCall:
    q = call.inputs.q
    queries = plan.compute((q.shape[0], len(rows), *q.shape[2:]), q.dtype, Tensor.index_select, q, 1, rows)
    return band.BandCall(call.inputs._replace(q=queries), call.blocking.softmax)


def prepare(plan: Plan, call: ClusterCall, orders: Orders, into: _Attended) -> EightBit | None:
    """Adds the steps that run beside the ordering, which leaves most of the GPU idle."""
    moments = pooling.sample_moments(
        plan, call.inputs, call.query_mask, call.blocking, orders.keys, into.weighting.query
    )
    if call.exact_rows:
        exact = _exact_call(plan, call, _exact_rows(plan, call))
        with side_pass("exact rows"), plan.aside(*into.exact):
            band.forward(plan, exact, into.exact)
    return moments


def attend(
    plan: Plan,
    call: ClusterCall,
    orders: Orders,
    eight_bit: EightBit | None,
    into: _Attended,
    lead: Lead = ALONE,
    heads: int | None = None,
) -> None:
    """Adds the steps that follow `prepare` and the ordering. Given `heads`, it attends with so many at a time."""
    q, blocking, layout = call.inputs.q, call.blocking, _layout(call, orders, into)
    probed, results = call.max_error is not None, (into.blocks, into.weighting)
    pooled = pooling.pool(
        plan, call.inputs, call.query_mask, blocking, orders, *results, eight_bit, probed, lead, heads is not None
    )
    select(plan, call.budget, q, call.query_mask, pooled, layout, lead)
    if heads is None:
        blocks.forward(plan, q, pooled.permuted, blocking, layout, into.blocks)
    else:
        attend_in_groups(plan, call.inputs, blocking, pooled, layout, into.blocks.output, heads)
    if call.corrects:
        out, grid = into.blocks.output.out, blocking.queries.grid
        passes: ClusterPasses = passes_of(plan) if out.shape[3] <= MAX_FUSED_HEAD_SIZE else eager
        passes.correct(plan, out, into.exact.out, _exact_rows(plan, call), grid, call.query_mask)
    elif call.exact_rows:
        plan.call(Tensor.copy_, into.rows, _exact_rows(plan, call))


def plan_orders(plan: Plan, call: ClusterCall, into: Tensor) -> None:
    """Fills the flat orders."""
    content_orders(plan, call.inputs, call.blocking.queries, call.blocking.keys, into, call.blocking.softmax.scale)


def _forward(plan: Plan, call: ClusterCall, into: ClusterResult) -> None:
    orders = orders_of(call, into.orders)
    eight_bit = prepare(plan, call, orders, into.attended)
    plan_orders(plan, call, into.orders)
    attend(plan, call, orders, eight_bit, into.attended)


def backward(plan: Plan, call: ClusterCall, result: ClusterResult, grads: tuple[Tensor, ...], into: InputGrads) -> None:
    if call.corrects:
        raise RuntimeError("cluster's correction was traced for inference, and has no gradient: trace it with one")
    orders, attended, (out_grad, exact_grad) = orders_of(call, result.orders), result.attended, grads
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


cluster_op = attention_op(
    "cluster",
    ClusterCall,
    ClusterResult,
    empty_result,
    _forward,
    backward,
    differentiable=DIFFERENTIABLE,
    reads_kv=lambda call: call.exact_rows > 0,
)
