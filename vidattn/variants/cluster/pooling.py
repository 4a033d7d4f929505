"""Pools a `cluster` call's queries into leaves and its keys into weighted centroids; and the gradient of that."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.layouts import Blocks
from vidattn.core.params import InputGrads, OutputGrads
from vidattn.core.permutation import Occupancy, Permutation
from vidattn.core.records import map_leaves
from vidattn.ops import blocks
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Blocking, BlockResult, Orders, Permuted
from vidattn.variants.cluster.centroids import QUERY_SAMPLE, Centroids, Keys, MeanQuery
from vidattn.variants.cluster.choices import Lead, by_part, first_part, repeat_first_part
from vidattn.variants.cluster.order import sample
from vidattn.variants.cluster.passes import passes_of
from vidattn.variants.cluster.tree import LEAF, Leaves


class Weighting(NamedTuple):
    """What the backward pass needs of the centroids, beside their rows."""

    query: MeanQuery
    bias: Tensor


class Pooled(NamedTuple):
    queries: Leaves | None  # of the part of the batch that chooses a mask, if one does
    keys: Keys
    centroids: Centroids
    permuted: Permuted


def empty_weighting(inputs: Inputs, blocking: Blocking) -> Weighting:
    (batch, _, heads, size), key_heads = inputs.q.shape, inputs.k.shape[2]
    shapes = (key_heads, size), (key_heads, size), (heads, QUERY_SAMPLE), (key_heads, blocking.keys.slots // LEAF)
    *query, bias = (inputs.q.new_empty((batch, *shape), dtype=torch.float32) for shape in shapes)
    return Weighting(MeanQuery(*query), bias)


def _drawn(plan: Plan, blocking: Blocking) -> Tensor:
    """Returns the queries of the mean. In a short video, some are drawn more than once."""
    return sample(plan, QUERY_SAMPLE, blocking.queries.grid.tokens, blocking.queries.grid.start)


def pool(
    plan: Plan,
    inputs: Inputs,
    query_mask: Tensor | None,
    blocking: Blocking,
    orders: Orders,
    into: BlockResult,
    weighting: Weighting,
    probed: bool,
    lead: Lead,
) -> Pooled:
    """Fills `weighting`, and all of `into` but its output. A `probed` call permutes k and v even in 8 bits."""
    (q, k, v, key_mask), passes, slots = inputs, passes_of(plan), blocking.keys.slots
    passes.average_queries(plan, q, query_mask, _drawn(plan, blocking), weighting.query)
    if lead.given.mean_query is not None:
        plan.call(Tensor.copy_, by_part(weighting.query.mean, lead.parts), lead.given.mean_query)
    else:
        repeat_first_part(plan, weighting.query.mean, lead.parts)
    if blocking.fill and not blocking.eight_bit:
        rows = [x[:, :, slots:] for x in (into.k, into.v)]
    else:
        rows = [blocks.empty_means(plan, x, slots // LEAF, x.dtype) for x in (k, v)]
    centroids = Centroids(rows[0], rows[1], weighting.bias, plan.empty_like(weighting.bias))
    keys = Keys(k, v, orders.keys, into.occupancy, into.k, into.v)
    if blocking.eight_bit:
        k_rows, v_rows = (blocks.empty_means(plan, x, slots, x.dtype) if probed else None for x in (k, v))
        keys = keys._replace(k_rows=k_rows, v_rows=v_rows)
    passes.make_centroids(plan, keys, key_mask, weighting.query, blocking.softmax.scale, centroids)

    leaves, jobs = None, []
    if lead.given.keep is None:
        q, order, sizes = (
            first_part(q, lead.parts),
            first_part(orders.queries, lead.parts),
            (blocking.queries.block, LEAF),
        )
        mask = None if query_mask is None else first_part(query_mask, lead.parts)
        occupancy = map_leaves(plan.empty_like, Occupancy.empty(q, blocking.queries.slots, *sizes))
        leaves = Leaves(blocks.empty_means(plan, q, occupancy.sizes.shape[2], q.dtype), occupancy.sizes)
        jobs = [Permutation(q, order, mask, *sizes, means=leaves.means, occupancy=occupancy)]
    permuted = Permuted(into.k.transpose(1, 2), into.v.transpose(1, 2), None, None)
    if blocking.eight_bit:
        key_job, value_job, eight_bit = blocks.eight_bit_statistics(plan, inputs, blocking, orders.keys)
        if blocking.fill:
            eight_bit = eight_bit._replace(key_centroids=centroids.k, value_centroids=centroids.v)
        jobs, permuted = [key_job, value_job, *jobs], Permuted(k, v, eight_bit, None)
    if jobs:
        backend_of(plan).permute_and_pool(plan, *jobs)
    return Pooled(leaves, keys, centroids, permuted)


def backward(
    plan: Plan,
    q: Tensor,
    blocking: Blocking,
    key_order: Tensor,
    layout: Blocks,
    result: BlockResult,
    grads: OutputGrads,
    into: InputGrads,
    weighting: Weighting,
) -> None:
    """Fills the gradients of a call with fill. They pass through the weights too, and so through the mean query."""
    bias_grad = plan.zeros(weighting.bias.shape, torch.float32)
    rows = blocks.permuted_grads(
        plan, q, blocking, layout._replace(centroid_bias_grad=bias_grad), result, grads, into.q
    )
    keys = Keys(into.k, into.v, key_order, result.occupancy, rows.k.transpose(1, 2), rows.v.transpose(1, 2))
    mean, _, shares = weighting.query
    mean_grad = passes_of(plan).key_grads(plan, keys, (result.k, result.v), bias_grad, mean, blocking.softmax.scale)
    plan.call(_add_mean_grad, into.q, _drawn(plan, blocking), shares, mean_grad)


def _add_mean_grad(q_grad: Tensor, drawn: Tensor, shares: Tensor, mean_grad: Tensor) -> None:
    # Each draw of a query gets the shares of all its draws, so that all write the same sum.
    shares = (shares[..., None] * (drawn[:, None] == drawn)).sum(2)
    grads = shares.mT[..., None] * mean_grad.repeat_interleave(shares.shape[1] // mean_grad.shape[1], 1)[:, None]
    q_grad.index_copy_(1, drawn, (q_grad.index_select(1, drawn) + grads).to(q_grad.dtype))
