"""`cluster` in inference, where a call takes over the choices of its step's first guidance branch, or an older order.

Guidance multiplies every error that differs between its branches, and the order is chaotic: the least change in the
tokens gives other blocks, and so other errors. With one order and one mask, the branches err alike. EchoSparse and
Token2Tile (2026) also share a choice between branches.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core import handles
from vidattn.core.context import CURRENT, Context, Numbers, is_capturing
from vidattn.core.handles import Handle
from vidattn.core.order import SerpentineOrder, cdiv
from vidattn.core.records import map_leaves
from vidattn.core.runs import BranchPlace
from vidattn.core.torch_internals import may_be_checkpointed
from vidattn.ops.attention import empty_output, sharing_pass
from vidattn.ops.cache import run_planned
from vidattn.ops.library import stateful_op
from vidattn.variants.cluster import memory, op, timing
from vidattn.variants.cluster.choices import Choices, Lead, fill_order, first_part
from vidattn.variants.cluster.op import ClusterCall
from vidattn.variants.cluster.passes import passes_of
from vidattn.variants.dense import exact_attention


class SharingCall(NamedTuple):
    call: ClusterCall
    variant: Tensor  # a handle
    reuse: int
    numbers: Numbers
    is_timed: bool  # `timing` may change the precision,
    allows_stock: bool  # or choose the stock attention.


class _Reused(NamedTuple):
    key: Hashable
    orders: Choices
    left: int  # the calls that it may still serve


def _leading_call(call: ClusterCall, parts: int) -> ClusterCall:
    return call._replace(inputs=map_leaves(lambda x: x if x is None else first_part(x, parts), call.inputs))


def _video_orders(call: ClusterCall, flat: Tensor) -> Choices:
    """Returns views of the video's part of the flat orders."""
    (queries, keys, _), grids = op.orders_of(call, flat), (call.blocking.queries.grid, call.blocking.keys.grid)
    return Choices(queries[..., : grids[0].tokens], keys[..., : grids[1].tokens], grids[0].start, grids[1].start)


def _spread_orders(plan: Plan, call: ClusterCall, given: Choices, flat: Tensor) -> None:
    """Fills the flat orders with the given video's in each part of the batch, and this call's own context."""
    sides = zip(op.orders_of(call, flat)[:2], call.blocking[:2], given[:2], given[2:4], strict=True)
    for order, runs, video, start in sides:
        in_place = SerpentineOrder(runs.grid._replace(frames=1, height=1, width=runs.grid.tokens), *runs[1:])
        with plan.once():
            slots = backend_of(plan).serpentine_order(plan, in_place)
        plan.call(fill_order, order, video, runs.grid.start - start, slots[..., runs.grid.tokens :])


def _plan(
    plan: Plan, call: ClusterCall, lead: Lead, is_shared: bool, keeps_mask: bool, heads: int | None
) -> list[Tensor]:
    """Returns the output, the flat orders if none were given, and the mean query and the mask if asked."""
    made, given = [], lead.given
    flat, result = plan.empty_like(op.empty_call_orders(call)), map_leaves(plan.empty_like, op.empty_attended(call))
    orders = op.orders_of(call, flat)
    with sharing_pass(is_shared):
        eight_bit = op.prepare(plan, call, orders, result)
        if given.query_order is None:
            leading = _leading_call(call, lead.parts)
            made.append(flat if lead.parts == 1 else plan.empty_like(op.empty_call_orders(leading)))
            op.plan_orders(plan, leading, made[0])
            given = _video_orders(leading, made[0])
        if not made or lead.parts > 1:
            _spread_orders(plan, call, given, flat)
        op.attend(plan, call, orders, eight_bit, result, lead if call.max_error is None else Lead(), heads)
    if keeps_mask:
        (rows, columns), keep = call.budget.video, first_part(result.keep, lead.parts)
        bits = plan.empty((*keep.shape[:2], rows, cdiv(columns, 8)), torch.uint8)
        passes_of(plan).pack_mask(plan, keep, columns, bits)
        made += [result.weighting.query.mean, bits]
    return [result.blocks.output.out, *made]


def _place(context: Context | None, variant: Handle, q: Tensor) -> tuple[BranchPlace, int]:
    """Returns a call's place, and a number that the same call has in every forward."""
    # A CUDA graph would replay one choice for ever, and a checkpoint would recompute the call with another.
    if is_capturing(q) or (context is not None and may_be_checkpointed()):
        return BranchPlace(weakref.WeakKeyDictionary()), 0
    if context is None:
        return BranchPlace(weakref.WeakKeyDictionary(), orders=CURRENT.unhosted.orders), 0
    place, number = context.place(), context.calls[variant]
    context.calls[variant] += 1
    if context.samples is None or context.samples == len(q):
        return place if len(q) % place.parts == 0 else place._replace(parts=1), number
    if not context.by_sample:  # Some hook has changed the batch.
        return place._replace(parts=1), number
    size = context.samples // place.parts
    return place._replace(parts=1, is_followed=place.is_followed or number + size < context.samples), number % size


def _run(sharing: SharingCall) -> Tensor:
    call, variant, (q, k, _, _) = sharing.call, handles.find(sharing.variant), sharing.call.inputs
    if may_be_checkpointed():  # Its second pass needs gradients. A graph that was compiled for inference cannot tell.
        call = call.with_eight_bits(False) if call.blocking.auto_precision else call
    elif sharing.is_timed:
        if (answer := timing.fastest(call, sharing.allows_stock)) == "stock":
            return exact_attention(call.inputs, call.blocking.softmax.scale).contiguous()
        call = call.with_eight_bits(answer == "8bit")
    place, number = _place(sharing.numbers.context() or CURRENT.context, variant, q)
    stream = torch.accelerator.current_stream(q.device.index).stream_id if q.is_cuda else 0
    videos = (runs.grid[:3] for runs in call.blocking[:2])
    key = len(q) // place.parts, q.shape[2:], k.shape[2:], *videos, q.device, stream

    by_call = place.choices.setdefault(variant, {})
    shared = by_call.pop((number, key), None)
    older = {} if place.orders is None or sharing.reuse == 1 else place.orders.setdefault(variant, {})
    reused = older.pop(number, None)
    if reused is not None and reused.key != key:
        reused = None
    choices = shared.to(q.device) if shared else (Choices() if reused is None else reused.orders)

    keeps_mask = place.is_followed and shared is None and call.max_error is None
    is_shared = shared is not None or place.parts > 1
    run = functools.partial(run_planned, _plan, call, Lead(choices, place.parts), is_shared, keeps_mask)
    out, *made = memory.within_memory(call.inputs, run)
    if choices.query_order is None and (place.is_followed or sharing.reuse > 1):
        choices = _video_orders(_leading_call(call, place.parts), made[0])
        reused = _Reused(key, choices, sharing.reuse)
    if keeps_mask:
        choices = choices._replace(mean_query=first_part(made[-2], place.parts), keep=made[-1])
    if place.is_followed:
        by_call[number, key] = choices if memory.can_hold_choices(q) else choices.to("cpu")
    if reused is not None and reused.left > 1 and not place.ends_run:
        older[number] = reused._replace(left=reused.left - 1)
    return out


def _empty(sharing: SharingCall) -> Tensor:
    return empty_output(sharing.call.inputs.q, sharing.call.inputs.v).out


sharing_op = stateful_op("cluster_sharing", SharingCall, _empty, _run)
