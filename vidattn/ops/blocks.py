"""The steps that all block-sparse ops share. An op adds its own way to fill the mask of block pairs."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.layouts import Blocks
from vidattn.core.order import SerpentineOrder, cdiv
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads
from vidattn.core.permutation import Occupancy, Permutation, QuerySample
from vidattn.core.precision import EightBit, Moments, Precision, runs_in_eight_bits
from vidattn.core.softmax import Softmax
from vidattn.ops.attention import Inputs, attend, empty_output


class Blocking(NamedTuple):
    """How a call's tokens are cut into blocks, and what the kernel does with them."""

    queries: SerpentineOrder  # An op may put other tokens in these slots.
    keys: SerpentineOrder
    softmax: Softmax
    group: int  # the keys that are pooled together. It divides their block
    fill: bool = False  # A skipped group joins the softmax as its centroid.
    eight_bit: bool = False
    auto_precision: bool = False  # `precision: auto` chose the 8 bits, so the op turns them off under checkpointing.

    def in_precision(self, precision: Precision, inputs: Inputs) -> "Blocking":
        """Returns the blocking with a variant's `precision` decided for a call."""
        if not runs_in_eight_bits(precision, inputs.q, inputs.k, inputs.v):
            return self
        return Blocking(self.queries, self.keys, self.softmax, self.group, self.fill, True, precision == "auto")

    @property
    def key_length(self) -> int:
        """Returns the rows of the permuted k and v, centroids included."""
        slots, block = self.keys.slots, self.keys.block
        return slots + cdiv(slots // self.group, block) * block if self.fill else slots


class BlockResult(NamedTuple):
    """The output, and what the backward pass reads in place of k and v."""

    output: Output
    k: Tensor  # [B, Hk, rows, D]: each head's rows lie together, as kernels stream them. In 8 bits there are none
    v: Tensor
    occupancy: Occupancy


class Orders(NamedTuple):
    queries: Tensor  # int32 [B or 1, H or 1, slots]
    keys: Tensor
    in_order: bool = False  # Query i is in slot i.


class Permuted(NamedTuple):
    """What the forward kernel reads."""

    k: Tensor
    v: Tensor
    eight_bit: EightBit | None
    key_means: Tensor | None  # [B, Hk, groups, D], in fp32 or in the dtype of the queries' means


def empty_result(inputs: Inputs, blocking: Blocking) -> BlockResult:
    (q, k, v, _), rows = inputs, 0 if blocking.eight_bit else blocking.key_length
    keys, values = (x.new_empty((x.shape[0], x.shape[2], rows, x.shape[3])) for x in (k, v))
    occupancy = Occupancy.empty(k, blocking.keys.slots, blocking.keys.block, blocking.group)
    return BlockResult(empty_output(q, v), keys, values, occupancy)


def empty_keep(q: Tensor, blocking: Blocking) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], blocking.queries.blocks, blocking.keys.blocks), dtype=torch.bool)


def empty_means(plan: Plan, x: Tensor, groups: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return plan.empty((x.shape[0], x.shape[2], groups, x.shape[3]), dtype)


def serpentine_orders(plan: Plan, blocking: Blocking) -> Orders:
    """Returns the default orders, as constants."""
    with plan.once():
        tokens = {order: backend_of(plan).serpentine_order(plan, order) for order in dict.fromkeys(blocking[:2])}
    return Orders(tokens[blocking.queries], tokens[blocking.keys], blocking.queries.is_identity)


def eight_bit_statistics(
    plan: Plan, inputs: Inputs, blocking: Blocking, key_order: Tensor
) -> tuple[Permutation, Permutation, EightBit]:
    """Returns the jobs for k and for v that find the moments, and the record that they fill.

    The caller runs the jobs with `permute_and_pool`, and may first add other results to them, and centroids to the
    record. Where q is as long as k, the queries of masked tokens are taken for padding, and left out of the sample.
    """
    (q, k, v, key_mask), sizes = inputs, (blocking.keys.block, blocking.group)
    moments = Moments(*(plan.empty((x.shape[0], *x.shape[2:]), torch.float32) for x in (k, k, v, k, k)))
    queries = QuerySample(q, key_mask if q.shape[1] == k.shape[1] else None, moments.query_mean, moments.query_square)
    job = Permutation(k, key_order, key_mask, *sizes)
    keys = job._replace(mean=moments.key_mean, variance=moments.key_variance, queries=queries)
    return keys, job._replace(x=v, mean=moments.value_mean), EightBit(key_order, moments)


def permute(
    plan: Plan,
    inputs: Inputs,
    blocking: Blocking,
    orders: Orders,
    into: BlockResult,
    queries: Permutation | None = None,
) -> Permuted:
    """Permutes k and v in one launch. Given `queries`, it pools them too, and the keys, for a selection."""
    (_, k, v, key_mask), groups = inputs, blocking.keys.slots // blocking.group
    key_means = eight_bit = None
    if blocking.eight_bit and blocking.fill:  # They are the centroids too.
        key_means = empty_means(plan, k, groups)
    elif queries is not None and queries.means is not None:
        key_means = empty_means(plan, k, groups, queries.means.dtype)
    if blocking.eight_bit:  # The pass that quantizes k and v permutes them.
        keys, values, eight_bit = eight_bit_statistics(plan, inputs, blocking, orders.keys)
        if blocking.fill:
            values = values._replace(means=empty_means(plan, v, groups))
            eight_bit = eight_bit._replace(key_centroids=key_means, value_centroids=values.means)
    else:
        keys, values = (
            Permutation(x, orders.keys, key_mask, blocking.keys.block, blocking.group, rows.transpose(1, 2))
            for x, rows in ((k, into.k), (v, into.v))
        )
        k, v = into.k.transpose(1, 2), into.v.transpose(1, 2)
    keys = keys._replace(means=key_means, occupancy=into.occupancy)
    backend_of(plan).permute_and_pool(plan, values, keys, *([] if queries is None else [queries]))
    return Permuted(k, v, eight_bit, key_means)


def layout_of(blocking: Blocking, orders: Orders, occupancy: Occupancy, keep: Tensor, max_pairs: int) -> Blocks:
    sizes = blocking.queries.block, blocking.keys.block
    fill_group = blocking.group if blocking.fill else 0
    return Blocks(keep, orders.queries, occupancy, *sizes, max_pairs, fill_group, orders.in_order)


def forward(plan: Plan, q: Tensor, permuted: Permuted, blocking: Blocking, layout: Blocks, into: BlockResult) -> None:
    params = AttentionParams(layout, blocking.softmax, eight_bit=permuted.eight_bit)
    attend(plan, q, permuted.k, permuted.v, params, into.output)


def permuted_grads(
    plan: Plan, q: Tensor, blocking: Blocking, layout: Blocks, result: BlockResult, grads: OutputGrads, q_grad: Tensor
) -> InputGrads:
    """Fills `q_grad`, and returns it with the gradients of the permuted k and v, each [B, rows, Hk, D]."""
    if blocking.eight_bit:  # A traced graph may get inputs that need a gradient after the variant's own check.
        raise RuntimeError("precision 8bit is for inference and has no gradient: leave it out")
    k, v = result.k.transpose(1, 2), result.v.transpose(1, 2)
    into = InputGrads(q_grad, plan.empty_like(k), plan.empty_like(v))
    backend_of(plan).backward(plan, q, k, v, AttentionParams(layout, blocking.softmax), result.output, grads, into)
    return into


def backward(
    plan: Plan,
    q: Tensor,
    blocking: Blocking,
    key_order: Tensor,
    layout: Blocks,
    result: BlockResult,
    grads: OutputGrads,
    into: InputGrads,
) -> None:
    permuted = permuted_grads(plan, q, blocking, layout, result, grads, into.q)
    for x, rows in ((into.k, permuted.k), (into.v, permuted.v)):
        job = Permutation(x, key_order, None, blocking.keys.block, blocking.group, rows, occupancy=result.occupancy)
        backend_of(plan).unpermute(plan, job)
