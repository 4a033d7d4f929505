"""Dense, causal, windowed and packed attention: as steps of any plan, and as an op of its own."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.layouts import Band
from vidattn.core.order import SerpentineOrder
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads
from vidattn.core.permutation import Occupancy, Permutation
from vidattn.core.records import map_leaves
from vidattn.core.softmax import Dropout, Softmax
from vidattn.ops.attention import Inputs, attend, empty_output, nothing_to_attend
from vidattn.ops.library import attention_op

_BLOCK = 128


class BandCall(NamedTuple):
    """The fields after `softmax` are those of Band, Dropout and AttentionParams."""

    inputs: Inputs
    softmax: Softmax
    left: int = -1
    right: int = -1
    query_bounds: Tensor | None = None
    key_bounds: Tensor | None = None
    dropout_p: float = 0.0
    dropout_seeds: Tensor | None = None
    deterministic: bool = False


def _operands(plan: Plan, call: BandCall) -> tuple[Tensor, Tensor, Tensor, AttentionParams]:
    """Returns q, k, v and the params for a back end. Masked keys are zeroed, as a weight of 0 does not cancel NaN."""
    (q, k, v, key_mask), valid = call.inputs, None
    if key_mask is not None:
        backend, (batch, length, heads, _) = backend_of(plan), k.shape
        runs = SerpentineOrder.runs(length, _BLOCK)
        with plan.once():
            order = backend.serpentine_order(plan, runs)
        occupancy = map_leaves(plan.empty_like, Occupancy.empty(k, runs.slots, _BLOCK, _BLOCK))
        keys, values = (plan.empty((batch, heads, runs.slots, x.shape[3]), x.dtype).transpose(1, 2) for x in (k, v))
        backend.permute_and_pool(
            plan,
            Permutation(k, order, key_mask, _BLOCK, _BLOCK, keys, occupancy=occupancy),
            Permutation(v, order, key_mask, _BLOCK, _BLOCK, values),
        )
        k, v, valid = keys[:, :length], values[:, :length], occupancy.valid
    tables = call.query_bounds, call.key_bounds, call.dropout_seeds
    query_bounds, key_bounds, seeds = (x if x is None else plan.contiguous(x) for x in tables)
    layout, dropout = Band(call.left, call.right, valid, query_bounds, key_bounds), None
    if seeds is not None:
        dropout = Dropout(call.dropout_p, seeds)
    return q, k, v, AttentionParams(layout, call.softmax, dropout, deterministic=call.deterministic)


def forward(plan: Plan, call: BandCall, into: Output) -> None:
    attend(plan, *_operands(plan, call), into)


def backward(plan: Plan, call: BandCall, output: Output, grads: tuple[Tensor, ...], into: InputGrads) -> None:
    backend_of(plan).backward(plan, *_operands(plan, call), output, OutputGrads(*grads), into)
    if call.inputs.key_mask is not None:
        plan.call(_zero_masked, call.inputs.key_mask, into.k, into.v)


def add_backward(plan: Plan, call: BandCall, output: Output, out_grad: Tensor, into: InputGrads) -> None:
    """Fills `into.q`, and adds to `into.k` and `into.v`, for a band that is one part of a larger call."""
    own = InputGrads(into.q, plan.empty_like(into.k), plan.empty_like(into.v))
    backward(plan, call, output, (out_grad,), own)
    plan.call(Tensor.add_, into.k, own.k)
    plan.call(Tensor.add_, into.v, own.v)


def _zero_masked(key_mask: Tensor, *grads: Tensor) -> None:
    masked = torch.logical_not(key_mask)[:, :, None, None]
    for grad in grads:
        grad.masked_fill_(masked, 0)


_op = attention_op(
    "band", BandCall, Output, lambda call: empty_output(call.inputs.q, call.inputs.v), forward, backward, ("out", "lse")
)


def band_attention(call: BandCall) -> Output:
    """Returns the output and each row's LSE. Both are differentiable."""
    return nothing_to_attend(call.inputs) if call.inputs.is_empty else Output(*_op(call))
