"""Pools a `cluster` call's queries into leaves and its keys into weighted centroids; and the gradient of that."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.layouts import Blocks
from vidattn.core.params import InputGrads, OutputGrads
from vidattn.core.permutation import Occupancy, Permutation
from vidattn.core.precision import EightBit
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


def sample_moments(
    plan: Plan, inputs: Inputs, query_mask: Tensor | None, blocking: Blocking, key_order: Tensor, into: MeanQuery
) -> EightBit | None:
    """Adds the steps that need only a sample of the tokens, and so need not wait for `key_order` to be filled."""
    jobs: list[Permutation] = []
    eight_bit = None
    if blocking.eight_bit:
        *jobs, eight_bit = blocks.eight_bit_statistics(plan, inputs, blocking, key_order)
    with plan.aside(*into, *(eight_bit.moments if eight_bit else ())):
        passes_of(plan).average_queries(plan, inputs.q, query_mask, _drawn(plan, blocking), into)
        if jobs:
            backend_of(plan).permute_and_pool(plan, *jobs)
    return eight_bit


def _leaves(plan: Plan, q: Tensor, mask: Tensor | None, order: Tensor, blocking: Blocking, parts: int) -> Leaves:
    """Pools the queries of the batch's first part."""
    q, order, sizes = first_part(q, parts), first_part(order, parts), (blocking.queries.block, LEAF)
    mask = None if mask is None else first_part(mask, parts)
    occupancy = map_leaves(plan.empty_like, Occupancy.empty(q, blocking.queries.slots, *sizes))
    means = blocks.empty_means(plan, q, occupancy.sizes.shape[2], q.dtype)
    with plan.aside(means, occupancy.sizes):
        backend_of(plan).permute_and_pool(plan, Permutation(q, order, mask, *sizes, means=means, occupancy=occupancy))
    return Leaves(means, occupancy.sizes)


def pool(
    plan: Plan,
    inputs: Inputs,
    query_mask: Tensor | None,
    blocking: Blocking,
    orders: Orders,
    into: BlockResult,
    weighting: Weighting,
    eight_bit: EightBit | None,
    probed: bool,
    lead: Lead,
    in_groups: bool,
) -> Pooled:
    """Fills the bias, and all of `into` but its output.

    In 8 bits or `in_groups` of heads, k and v are permuted later, and now only if the call is `probed`.
    """
    (q, k, v, key_mask), passes, slots, leaves = inputs, passes_of(plan), blocking.keys.slots, None
    if lead.given.keep is None and lead.mask is None:
        leaves = _leaves(plan, q, query_mask, orders.queries, blocking, lead.parts)
    if lead.given.mean_query is not None:
        plan.call(Tensor.copy_, by_part(weighting.query.mean, lead.parts), lead.given.mean_query)
    else:
        repeat_first_part(plan, weighting.query.mean, lead.parts)
    permutes = not (blocking.eight_bit or in_groups)
    if blocking.fill and permutes:
        rows = [x[:, :, slots:] for x in (into.k, into.v)]
    else:
        rows = [blocks.empty_means(plan, x, slots // LEAF, x.dtype) for x in (k, v)]
    centroids = Centroids(rows[0], rows[1], weighting.bias, plan.empty_like(weighting.bias))
    keys = Keys(k, v, orders.keys, into.occupancy, into.k, into.v)
    if not permutes:
        k_rows, v_rows = (blocks.empty_means(plan, x, slots, x.dtype) if probed else None for x in (k, v))
        keys = keys._replace(k_rows=k_rows, v_rows=v_rows)
    passes.make_centroids(plan, keys, key_mask, weighting.query, blocking.softmax.scale, centroids)
    if eight_bit is not None and blocking.fill:
        eight_bit = eight_bit._replace(key_centroids=centroids.k, value_centroids=centroids.v)
    sources = (into.k.transpose(1, 2), into.v.transpose(1, 2)) if permutes else (k, v)
    permuted = Permuted(sources[0], sources[1], eight_bit, None)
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
