"""Attention and its gradients in fp32, one slab of queries at a time."""

import math

import torch
from torch import Tensor

from vidattn.backends.eager.eight_bit import find_rounding, round_keys_and_values, round_queries, round_weights
from vidattn.backends.eager.passes import put, slots_of, take
from vidattn.backends.eager.slabs import Slab, dropout_keeps, slabs
from vidattn.backends.plan import Plan
from vidattn.core.layouts import Blocks, Layout, Tokens
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads
from vidattn.core.softmax import Dropout, Softmax


def _to_slots(x: Tensor, layout: Layout, hole: float = 0.0) -> Tensor:
    """Returns x [B, H, S, D] in fp32, in the order that slabs count queries in."""
    if not isinstance(layout, Blocks):
        return x.float()
    return take(x, layout.query_order).float().masked_fill_(layout.query_order[..., None] < 0, hole)


def _to_tokens(x: Tensor, layout: Layout, length: int) -> Tensor:
    return put(x, layout.query_order, length) if isinstance(layout, Blocks) else x


def _key_rows(x: Tensor, layout: Layout) -> Tensor:
    """Returns x as fp32 [B, Hk, Sk, D]. Keys in no block are zeroed, as a weight of 0 does not cancel NaN."""
    if isinstance(layout, Tokens):
        x = x.where(slots_of(layout.key_order, x.shape[1])[:, :, None, None] >= 0, 0)
    return x.transpose(1, 2).float().contiguous()


def _runs(x: Tensor, slab: Slab) -> Tensor:
    """Returns the slab's rows of x as a view [B, H, R, run, D]."""
    return x[:, :, slab.rows].unflatten(2, (1 if isinstance(slab.keys, slice) else slab.keys.shape[2], -1))


def _flat_rows(x: Tensor, slots: Tensor) -> Tensor:
    """Returns the numbers of these slots among all rows of x [B, Hk, S, D]."""
    batch, heads = slots.shape[:2]
    key_heads = torch.arange(batch * heads, device=x.device).view(batch, heads, 1, 1) // (heads // x.shape[1])
    return (key_heads * x.shape[2] + slots).flatten()


def _read_keys(x: Tensor, slab: Slab, heads: int) -> Tensor:
    """Gathers the slab's keys or values as [B, H, R, W, D]."""
    if isinstance(slab.keys, slice):
        rows = x[:, :, None, slab.keys]
        return rows if heads == x.shape[1] else rows.repeat_interleave(heads // x.shape[1], 1)
    return x.flatten(0, 2).index_select(0, _flat_rows(x, slab.keys)).view(*slab.keys.shape, -1)


def _add_keys(x: Tensor, slab: Slab, grads: Tensor) -> None:
    if isinstance(slab.keys, slice):
        x[:, :, slab.keys] += grads.unflatten(1, (x.shape[1], -1)).sum((2, 3))
    else:
        x.flatten(0, 2).index_add_(0, _flat_rows(x, slab.keys), grads.flatten(0, 3))


def _logits(queries: Tensor, keys: Tensor, slab: Slab, softmax: Softmax) -> Tensor:
    """Computes a slab's logits. A hidden key gets the logit that its normalizer ignores."""
    logits = (queries @ keys.mT).mul_(softmax.scale)
    if softmax.softcap:
        logits.div_(softmax.softcap).tanh_().mul_(softmax.softcap)
    if slab.bias is not None:
        logits += slab.bias
    if slab.seen is not None and not slab.seen.all():
        logits.masked_fill_(~slab.seen, -math.inf if softmax.softpick_eps is None else 0.0)
    return logits


def _dropout_factors(slab: Slab, dropout: Dropout) -> Tensor:
    assert isinstance(slab.keys, slice)
    keys = torch.arange(slab.keys.start, slab.keys.stop, device=dropout.seeds.device) - slab.key_start
    return dropout_keeps(_runs(dropout.seeds[..., None], slab), keys, dropout.p) / (1 - dropout.p)


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> str:
    plan.call(_forward, q, k, v, params, into)
    return "pytorch"


def _forward(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    layout, softmax, dropout, eight_bit, _ = params
    queries = _to_slots(q.transpose(1, 2), layout)
    if eight_bit is not None:
        assert isinstance(layout, Blocks)
        rounding = find_rounding(k, v, layout, eight_bit, softmax.scale)
        queries, (k, v) = round_queries(queries, rounding), round_keys_and_values(k, v, layout, eight_bit, rounding)
    keys, values = (_key_rows(x, layout) for x in (k, v))
    out = queries.new_zeros((*queries.shape[:3], v.shape[3]))
    lse = queries.new_full(
        (*queries.shape[:3], 1), math.log(softmax.softpick_eps) if softmax.softpick_eps else -math.inf
    )
    for slab in slabs(q, k, layout):
        logits = _logits(_runs(queries, slab), _read_keys(keys, slab, q.shape[2]), slab, softmax)
        row_max = logits.amax(4, keepdim=True).clamp_(min=-3e38 if softmax.softpick_eps is None else 0.0)
        weights = logits.sub_(row_max).exp_()
        if softmax.softpick_eps is None:
            row_sum = weights.sum(4, keepdim=True)
        else:
            row_sum = weights.sub_((-row_max).exp()).abs().sum(4, keepdim=True) + softmax.softpick_eps
            weights.clamp_(min=0)
        if dropout is not None:
            weights *= _dropout_factors(slab, dropout)
        if eight_bit is not None:
            weights = round_weights(weights)
        _runs(out, slab).copy_(weights @ _read_keys(values, slab, q.shape[2]) / row_sum.masked_fill(row_sum == 0, 1))
        _runs(lse, slab).copy_(row_max + row_sum.log())
    if eight_bit is not None:
        out += rounding.value_centre[:, :, None].repeat_interleave(q.shape[2] // k.shape[2], 1) * (lse > -math.inf)
    out, lse = (_to_tokens(x, layout, q.shape[1]) for x in (out, lse))
    into.out.copy_(out.transpose(1, 2))
    into.lse.copy_(lse[..., 0])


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
    plan.call(_backward, q, k, v, params, output, grads, into)


def _backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, output: Output, given: OutputGrads, into: InputGrads
) -> None:
    (layout, softmax, dropout, _, _), (out, lse), (out_grad, lse_grad) = params, output, given
    queries, outputs, grads = (_to_slots(x.transpose(1, 2), layout) for x in (q, out, out_grad))
    keys, values = (_key_rows(x, layout) for x in (k, v))
    lse_rows = _to_slots(lse[..., None], layout, hole=-math.inf)
    empty = lse_rows == -math.inf
    lse_rows = lse_rows.masked_fill(empty, math.inf)
    deltas = (outputs * grads).sum(3, keepdim=True)
    if lse_grad is not None:
        deltas -= _to_slots(lse_grad[..., None], layout)
    deltas.masked_fill_(empty, 0)
    q_grad, k_grad, v_grad = (x.new_zeros(x.shape) for x in (queries, keys, values))
    bias_grad = keys.new_zeros((*keys.shape[:3], 1))
    for slab in slabs(q, k, layout):
        query, grad, row_lse, delta = (_runs(x, slab) for x in (queries, grads, lse_rows, deltas))
        key, value = (_read_keys(x, slab, q.shape[2]) for x in (keys, values))
        logits = _logits(query, key, slab, softmax)
        factors = 1.0 if dropout is None else _dropout_factors(slab, dropout)
        weights, weight_grads = (logits - row_lse).exp_(), (grad @ value.mT).mul_(factors)
        if softmax.softpick_eps is None:
            logit_grads = weight_grads.sub_(delta).mul_(weights)
        else:
            logit_grads = weight_grads.mul_(logits > 0).sub_(logits.sign() * delta).mul_(weights)
            weights.sub_((-row_lse).exp()).clamp_(min=0)
        if softmax.softcap:
            logit_grads *= (1 - (logits / softmax.softcap).square()).clamp_(min=0)
        _runs(q_grad, slab).copy_(logit_grads @ key)
        _add_keys(k_grad, slab, logit_grads.mT @ query)
        _add_keys(v_grad, slab, weights.mul_(factors).mT @ grad)
        if slab.bias is not None:
            _add_keys(bias_grad, slab, logit_grads.sum(3)[..., None])
    if isinstance(layout, Blocks) and (own := layout.centroid_bias_grad) is not None:
        own += bias_grad[..., 0].narrow(2, layout.occupancy.valid.shape[2], own.shape[2])
    q_grad = _to_tokens(q_grad, layout, q.shape[1])
    for target, grad in zip(into, (q_grad * softmax.scale, k_grad * softmax.scale, v_grad), strict=True):
        target.copy_(grad.transpose(1, 2))
