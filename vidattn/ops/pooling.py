"""The ops from tokens to their blocks and back. Up to the blocks' sizes, each is the gradient of the other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.permutation import Occupancy, Permutation
from vidattn.core.records import map_leaves
from vidattn.ops.cache import run_planned
from vidattn.ops.dispatch import define_op
from vidattn.ops.orders import TokenOrder, slot_tokens, token_blocks
from vidattn.ops.schema import Schema


class OrderedTokens(NamedTuple):
    x: Tensor | None  # [B, S, H, D], or for `spread` a row for each block
    mask: Tensor | None  # bool [B, S]
    order: TokenOrder
    tokens: Tensor | None = None  # int32 [B, H, slots], in place of the order's own


class _MeansCall(NamedTuple):
    sides: tuple[OrderedTokens, OrderedTokens, OrderedTokens]  # The last ones may have no x.


_MEANS, _SPREAD = Schema(_MeansCall), Schema(OrderedTokens)


def block_means(*sides: OrderedTokens) -> list[tuple[Tensor, Tensor]]:
    """Averages up to three tensors over each block's unmasked tokens, in one launch.

    Returns each one's means, fp32 [B, H, blocks, D], and the numbers of those tokens, int32 [B, H, blocks].
    """
    first, second, third = [*sides, *[OrderedTokens(None, None, sides[0].order)] * 2][:3]
    results = _means_op(*_MEANS.flatten(_MeansCall((first, second, third))))
    return [(results[2 * number], results[2 * number + 1]) for number in range(len(sides))]


def spread(x: Tensor, order: TokenOrder, tokens: Tensor | None = None) -> Tensor:
    """Gives each token its block's row of x [B, H, blocks, D], and returns [B, S, H, D]."""
    return _spread_op(*_SPREAD.flatten(OrderedTokens(x, None, order, tokens)))[0]


def _empty_means(*flat: Any) -> tuple[Tensor, ...]:
    results = []
    for x, _, order, _ in _MEANS.unflatten(flat).sides:
        shape = (0, 0, 0, 0) if x is None else (x.shape[0], x.shape[2], order.blocks, x.shape[3])
        results += [flat[0].new_empty(shape, dtype=torch.float32), flat[0].new_empty(shape[:3], dtype=torch.int32)]
    return tuple(results)


def _plan_means(plan: Plan, *flat: Any) -> tuple[Tensor, ...]:
    results, jobs = map_leaves(plan.empty_like, _empty_means(*flat)), []
    sides = _MEANS.unflatten(flat).sides
    for (x, mask, order, tokens), means, sizes in zip(sides, results[::2], results[1::2], strict=True):
        if x is not None:
            occupancy = Occupancy(
                plan.empty((*sizes.shape[:2], order.slots), torch.bool), sizes, plan.empty_like(sizes)
            )
            job = Permutation(x, slot_tokens(plan, order, tokens), mask, order.block, order.block)
            jobs.append(job._replace(means=means, occupancy=occupancy))
    backend_of(plan).permute_and_pool(plan, *jobs)
    return results


def _save_means(ctx: Any, flat: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    sides = _MEANS.unflatten(flat).sides
    ctx.orders, ctx.dtypes = [side.order for side in sides], [None if x is None else x.dtype for x, *_ in sides]
    masked = (None if side.mask is None else ~side.mask for side in sides)  # Copies, as masks are often refilled.
    ctx.save_for_backward(*output[1::2], *masked, *(side.tokens for side in sides))
    ctx.mark_non_differentiable(*output[1::2])
    ctx.set_materialize_grads(False)


def _means_gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    result: dict[str, Tensor | None] = dict.fromkeys(_MEANS.arguments)
    for number, grad in enumerate(grads[::2]):
        if grad is not None and ctx.dtypes[number] is not None:
            sizes, masked, tokens = saved[number::3]
            x_grad = spread((grad / sizes.clamp(min=1)[..., None]).to(ctx.dtypes[number]), ctx.orders[number], tokens)
            result[f"sides_{number}_x"] = x_grad if masked is None else x_grad.masked_fill(masked[:, :, None, None], 0)
    return tuple(result.values())


def _empty_spread(*flat: Any) -> tuple[Tensor, Tensor]:
    """Allocates the result, and an empty tensor, as the dispatcher takes no tuple of one."""
    x, _, order, _ = _SPREAD.unflatten(flat)
    return x.new_empty((x.shape[0], order.length, x.shape[1], x.shape[3])), x.new_empty(0, dtype=torch.bool)


def _plan_spread(plan: Plan, *flat: Any) -> tuple[Tensor, Tensor]:
    (x, _, order, tokens), (like, nothing) = _SPREAD.unflatten(flat), _empty_spread(*flat)
    rows = plan.contiguous(x.transpose(1, 2))
    blocks = token_blocks(plan, order, slot_tokens(plan, order, tokens))
    return plan.compute(like.shape, like.dtype, _rows_of_tokens, rows, blocks), plan.empty_like(nothing)


def _rows_of_tokens(rows: Tensor, blocks: Tensor) -> Tensor:
    if blocks.shape[:2] == (1, 1):
        return rows.index_select(1, blocks.flatten())
    return rows.take_along_dim(blocks.mT.long()[..., None], 1)


def _save_spread(ctx: Any, flat: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, ctx.order, tokens = _SPREAD.unflatten(flat)
    ctx.save_for_backward(tokens)


def _spread_gradients(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    """Sums in fp32 and in a fixed order, where the gradient of `index_select` would add atomically in 16 bits."""
    ((means, sizes),) = block_means(OrderedTokens(grad, None, ctx.order, *ctx.saved_tensors))
    return (means * sizes[..., None]).to(grad.dtype), *[None] * (len(_SPREAD.arguments) - 1)


_means_op = define_op(
    "block_means",
    _MEANS.arguments,
    results=6,
    run=lambda *flat: run_planned(_plan_means, *flat),
    fake=_empty_means,
    gradients=_means_gradients,
    save=_save_means,
)
_spread_op = define_op(
    "block_spread",
    _SPREAD.arguments,
    results=2,
    run=lambda *flat: run_planned(_plan_spread, *flat),
    fake=_empty_spread,
    gradients=_spread_gradients,
    save=_save_spread,
)
