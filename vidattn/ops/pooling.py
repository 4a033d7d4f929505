"""The ops from tokens to their blocks and back. Up to the blocks' sizes, each is the gradient of the other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.permutation import Permutation
from vidattn.core.records import map_leaves
from vidattn.ops.cache import run_planned
from vidattn.ops.dispatch import define_op
from vidattn.ops.orders import TokenOrder, block_sizes, slot_tokens, token_blocks
from vidattn.ops.schema import Schema


class _MeansCall(NamedTuple):
    x: Tensor
    mask: Tensor | None  # bool [B, S]
    order: TokenOrder


_SCHEMA = Schema(_MeansCall)
_NO_GRADIENTS = (None,) * (len(_SCHEMA.arguments) - 1)


def block_means(x: Tensor, mask: Tensor | None, order: TokenOrder) -> tuple[Tensor, Tensor]:
    """Averages x [B, S, H, D] over each block's unmasked tokens.

    Returns the means, fp32 [B, H, blocks, D], and the numbers of those tokens, int32 [B, 1, blocks].
    """
    means, sizes = _means_op(*_SCHEMA.flatten(_MeansCall(x, mask, order)))
    return means, sizes


def spread(x: Tensor, order: TokenOrder) -> Tensor:
    """Gives each token its block's row of x [B, H, blocks, D], and returns [B, S, H, D]."""
    return _spread_op(*_SCHEMA.flatten(_MeansCall(x, None, order)))[0]


def _empty_means(*flat: Any) -> tuple[Tensor, Tensor]:
    x, _, order = _SCHEMA.unflatten(flat)
    means = x.new_empty((x.shape[0], x.shape[2], order.blocks, x.shape[3]), dtype=torch.float32)
    return means, x.new_empty((x.shape[0], 1, order.blocks), dtype=torch.int32)


def _plan_means(plan: Plan, *flat: Any) -> tuple[Tensor, Tensor]:
    (x, mask, order), (means, sizes) = _SCHEMA.unflatten(flat), map_leaves(plan.empty_like, _empty_means(*flat))
    job = Permutation(x, slot_tokens(plan, order), mask, order.block, order.block, means=means)
    backend_of(plan).permute_and_pool(plan, job)
    plan.call(Tensor.copy_, sizes, block_sizes(plan, order, mask, x.shape[0]))
    return means, sizes


def _save_means(ctx: Any, flat: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, mask, ctx.order = _SCHEMA.unflatten(flat)
    ctx.dtype = x.dtype
    ctx.save_for_backward(output[1], None if mask is None else ~mask)  # A copy, as masks are often refilled.
    ctx.mark_non_differentiable(output[1])


def _means_gradients(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    sizes, masked = ctx.saved_tensors
    x_grad = spread((grad / sizes.clamp(min=1)[..., None]).to(ctx.dtype), ctx.order)
    return x_grad if masked is None else x_grad.masked_fill(masked[:, :, None, None], 0), *_NO_GRADIENTS


def _empty_spread(*flat: Any) -> tuple[Tensor, Tensor]:
    """Allocates the result, and an empty tensor, as the dispatcher takes no tuple of one."""
    x, _, order = _SCHEMA.unflatten(flat)
    return x.new_empty((x.shape[0], order.length, x.shape[1], x.shape[3])), x.new_empty(0, dtype=torch.bool)


def _plan_spread(plan: Plan, *flat: Any) -> tuple[Tensor, Tensor]:
    (x, _, order), (like, nothing) = _SCHEMA.unflatten(flat), _empty_spread(*flat)
    rows = plan.contiguous(x.transpose(1, 2))
    out = plan.compute(like.shape, like.dtype, torch.index_select, rows, 1, token_blocks(plan, order))
    return out, plan.empty_like(nothing)


def _save_spread(ctx: Any, flat: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.order = _SCHEMA.unflatten(flat).order


def _spread_gradients(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    """Sums in fp32 and in a fixed order, where the gradient of `index_select` would add atomically in 16 bits."""
    means, sizes = block_means(grad, None, ctx.order)
    return (means * sizes[..., None]).to(grad.dtype), *_NO_GRADIENTS


_means_op = define_op(
    "block_means",
    _SCHEMA.arguments,
    results=2,
    run=lambda *flat: run_planned(_plan_means, *flat),
    fake=_empty_means,
    gradients=_means_gradients,
    save=_save_means,
)
_spread_op = define_op(
    "block_spread",
    _SCHEMA.arguments,
    results=2,
    run=lambda *flat: run_planned(_plan_spread, *flat),
    fake=_empty_spread,
    gradients=_spread_gradients,
    save=_save_spread,
)
