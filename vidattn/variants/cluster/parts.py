"""The steps of `cluster` as ops of their own, for `vidattn.blocks`: the order, the centroids, and attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.records import map_leaves
from vidattn.ops import blocks
from vidattn.ops.blocks import Orders
from vidattn.ops.library import attention_op, gradient_free_op
from vidattn.ops.orders import TokenOrder, slot_tokens
from vidattn.variants.cluster import op, pooling
from vidattn.variants.cluster.centroids import KEY_BLOCK
from vidattn.variants.cluster.choices import ALONE, Lead
from vidattn.variants.cluster.op import ClusterCall, ClusterResult
from vidattn.variants.cluster.tree import LEAF


class OrderedCall(NamedTuple):
    """A call whose orders the caller has chosen. Its blocking has as many slots as they have."""

    call: ClusterCall
    queries: TokenOrder
    keys: TokenOrder
    query_tokens: Tensor | None  # int32 [B, H, slots], in place of the order's own
    key_tokens: Tensor | None


class _MaskedCall(NamedTuple):
    ordered: OrderedCall
    keep: Tensor  # bool [B or 1, H or 1, query blocks, runs of keys]


def _empty_orders(call: ClusterCall) -> list[Tensor]:
    sides = (call.inputs.q, call.blocking.queries), (call.inputs.k, call.blocking.keys)
    return [x.new_empty((x.shape[0], x.shape[2], order.slots), dtype=torch.int32) for x, order in sides]


def _plan_orders(plan: Plan, call: ClusterCall) -> list[Tensor]:
    op.plan_orders(plan, call, flat := plan.empty_like(op.empty_call_orders(call)))
    return [plan.compute(x.shape, x.dtype, Tensor.clone, x) for x in op.orders_of(call, flat)[:2]]


def _copy_orders(plan: Plan, ordered: OrderedCall, flat: Tensor) -> Orders:
    """Fills the flat orders, in which each sample and head has its own."""
    orders = op.orders_of(ordered.call, flat)
    plan.call(Tensor.copy_, orders.queries, slot_tokens(plan, ordered.queries, ordered.query_tokens))
    plan.call(Tensor.copy_, orders.keys, slot_tokens(plan, ordered.keys, ordered.key_tokens))
    return orders


def empty_centroids(ordered: OrderedCall) -> list[Tensor]:
    """Allocates the query groups' means and sizes, and the key groups' keys, values, biases and risks."""
    q, _, v, _ = ordered.call.inputs
    rows, columns = ordered.queries.slots // LEAF, ordered.keys.slots // LEAF
    shapes = (rows, q.shape[3]), (rows,), (columns, q.shape[3]), (columns, v.shape[3]), (columns,), (columns,)
    return [q.new_empty((q.shape[0], q.shape[2], *shape), dtype=torch.float32) for shape in shapes]


def _plan_centroids(plan: Plan, ordered: OrderedCall) -> list[Tensor]:
    inputs, blocking, query_mask = ordered.call.inputs, ordered.call.blocking, ordered.call.query_mask
    orders = _copy_orders(plan, ordered, plan.empty_like(op.empty_call_orders(ordered.call)))
    result = map_leaves(plan.empty_like, blocks.empty_result(inputs, blocking))
    weighting = map_leaves(plan.empty_like, pooling.empty_weighting(inputs, blocking))
    pooling.sample_moments(plan, inputs, query_mask, blocking, orders.keys, weighting.query)
    pooled = pooling.pool(
        plan, inputs, query_mask, blocking, orders, result, weighting, None, probed=False, lead=ALONE, in_groups=True
    )
    assert pooled.queries is not None
    pairs = zip((*pooled.queries, *pooled.centroids), empty_centroids(ordered), strict=True)
    return [plan.compute(like.shape, like.dtype, _for_each_head, x, like.shape[1]) for x, like in pairs]


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.shape[1], 1).float()


def _forward(plan: Plan, masked: _MaskedCall, into: ClusterResult) -> None:
    call, orders = masked.ordered.call, _copy_orders(plan, masked.ordered, into.orders)
    eight_bit = op.prepare(plan, call, orders, into.attended)
    op.attend(plan, call, orders, eight_bit, into.attended, Lead(mask=masked.keep))


orders_op = gradient_free_op("cluster_orders", ClusterCall, 2, _empty_orders, _plan_orders)
centroids_op = gradient_free_op("cluster_centroids", OrderedCall, 6, empty_centroids, _plan_centroids)
_masked_op = attention_op(
    "cluster_masked",
    _MaskedCall,
    ClusterResult,
    lambda masked: op.empty_result(masked.ordered.call),
    _forward,
    lambda plan, masked, *rest: op.backward(plan, masked.ordered.call, *rest),
    differentiable=op.DIFFERENTIABLE,
    reads_kv=lambda masked: masked.ordered.call.exact_rows > 0,
)


def attend_by_mask(ordered: OrderedCall, keep: Tensor) -> Tensor:
    """Attends as `cluster` does once it has chosen `keep`, bool [B or 1, H or 1, query blocks, key blocks]."""
    if ordered.keys.block > KEY_BLOCK:
        keep = keep.repeat_interleave(ordered.keys.block // KEY_BLOCK, 3)
    return ordered.call.output(_masked_op(_MaskedCall(ordered, keep)))
