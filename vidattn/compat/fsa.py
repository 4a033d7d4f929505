"""The function of Flash Sparse Attention, on packed tensors [total, H, D]."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.compat.packing import sequence_blocks, sequence_bounds
from vidattn.core.checks import as_block_size, as_scale, check_device, check_tensor, checked_inputs
from vidattn.core.layouts import Tokens
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads
from vidattn.core.softmax import Softmax, with_positive_scale
from vidattn.ops.attention import Inputs, attend, empty_output, nothing_to_attend
from vidattn.ops.library import attention_op


class _FsaCall(NamedTuple):
    inputs: Inputs
    layout: Tokens
    softmax: Softmax


def _params(plan: Plan, call: _FsaCall) -> AttentionParams:
    chosen, key_order = plan.contiguous(call.layout.chosen), plan.contiguous(call.layout.key_order)
    return AttentionParams(call.layout._replace(chosen=chosen, key_order=key_order), call.softmax)


def _forward(plan: Plan, call: _FsaCall, into: Output) -> None:
    attend(plan, *call.inputs[:3], _params(plan, call), into)


def _backward(plan: Plan, call: _FsaCall, output: Output, grads: tuple[Tensor, ...], into: InputGrads) -> None:
    backend_of(plan).backward(plan, *call.inputs[:3], _params(plan, call), output, OutputGrads(*grads), into)


_op = attention_op(
    "fsa", _FsaCall, Output, lambda call: empty_output(call.inputs.q, call.inputs.v), _forward, _backward, ["out"]
)


def FSA_topk_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    topk_idx: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    softmax_scale: float | None = None,
) -> Tensor:
    """Computes causal attention from each token to the key blocks that `topk_idx` lists for it.

    Args:
        topk_idx: int32 [key heads, total, k]: block numbers within the token's own sequence, in any order.
            -1, any other number out of range, and repeats are ignored. A token with no key gives 0.
        cu_seqlens: where each sequence starts, and where the last one ends.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, "[total, H, D]")
    q, k, v = checked_inputs(q[None], k[None], v[None])
    softmax_scale = as_scale("softmax_scale", softmax_scale)
    total, key_heads = k.shape[1:3]
    if q.shape[1] != total:
        raise ValueError(f"k must have as many tokens as q, {q.shape[1]}, got {total}")
    block_size = as_block_size("block_size", block_size)
    check_tensor("topk_idx", topk_idx, "[key heads, total, k]")
    check_device("topk_idx", topk_idx, q)
    if topk_idx.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"topk_idx must be int32 or int64, got {topk_idx.dtype}")
    if topk_idx.shape[0] != key_heads or topk_idx.shape[1] != total:
        raise ValueError(f"topk_idx must have the shape [{key_heads}, {total}, k], got {list(topk_idx.shape)}")
    bounds = sequence_bounds("cu_seqlens", cu_seqlens, q)
    if topk_idx.numel() == 0:
        return nothing_to_attend(Inputs(q, k, v)).out[0]

    order, first_blocks, open_blocks = sequence_blocks(bounds, total, block_size)
    is_open = (topk_idx >= 0) & (topk_idx < open_blocks[:, None])
    chosen = torch.where(is_open, topk_idx + first_blocks[:, None], -1).int()
    q, scale = with_positive_scale(q, softmax_scale)
    layout = Tokens(chosen[None], order[None], block_size, causal=True, bounds=bounds)
    return _op(_FsaCall(Inputs(q, k, v), layout, Softmax(scale)))[0][0]
