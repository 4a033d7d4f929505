"""The op of `topk`: the video's queries attend to their own blocks, and the context's to all keys."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.grid import Grid
from vidattn.core.layouts import Tokens
from vidattn.core.order import SerpentineOrder
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads
from vidattn.core.permutation import Permutation
from vidattn.core.softmax import Softmax
from vidattn.ops import band
from vidattn.ops.attention import Inputs, attend, empty_output, side_pass
from vidattn.ops.blocks import empty_means
from vidattn.ops.library import attention_op
from vidattn.variants.topk.candidates import candidates_of
from vidattn.variants.topk.passes import passes_of


class TopKCall(NamedTuple):
    inputs: Inputs
    queries: Grid
    key_grid: Grid  # for the key at a query's place. It differs from that of `keys` where no grid was given
    keys: SerpentineOrder
    softmax: Softmax
    top: int  # at most the video's blocks
    causal: bool


class _TopKResult(NamedTuple):
    output: Output
    chosen: Tensor  # int32 [B, Hk, Sq, top + context blocks]: a video query's best blocks, then those of the context
    lse_before: Tensor  # of the context queries before the video
    lse_after: Tensor


def _empty(call: TopKCall) -> _TopKResult:
    (q, k, v, _), grid = call.inputs, call.queries
    slots = call.top + call.keys.blocks - call.keys.video_blocks
    chosen = q.new_empty((q.shape[0], k.shape[2], q.shape[1], slots), dtype=torch.int32)
    before, after = (
        q.new_empty((q.shape[0], q.shape[2], rows), dtype=torch.float32)
        for rows in (grid.start, q.shape[1] - grid.start - grid.tokens)
    )
    return _TopKResult(empty_output(q, v), chosen, before, after)


def _key_orders(plan: Plan, call: TopKCall) -> tuple[Tensor, Tensor]:
    """Returns the keys' order, and that of each sample with holes for its masked keys: [B, slots]."""
    key_mask, shape = call.inputs.key_mask, (len(call.inputs.q), call.keys.slots)
    with plan.once():
        order = backend_of(plan).serpentine_order(plan, call.keys)
        if key_mask is None:
            return order, plan.contiguous(order[0].expand(shape))
    return order, plan.compute(shape, torch.int32, _without_masked, order[0].expand(shape), key_mask)


def _without_masked(order: Tensor, key_mask: Tensor) -> Tensor:
    return order.where(key_mask.gather(1, order.clamp(min=0).long()), -1)


def _params(call: TopKCall, chosen: Tensor, key_order: Tensor) -> AttentionParams:
    return AttentionParams(Tokens(chosen, key_order, call.keys.block, call.causal, distinct=True), call.softmax)


def _context(call: TopKCall, result: _TopKResult) -> Iterator[tuple[slice, band.BandCall, Output]]:
    """Yields the rows, the call and the output of each run of context queries that sees any key."""
    (q, k, v, key_mask), start = call.inputs, call.queries.start
    runs = slice(0, start), slice(start + call.queries.tokens, q.shape[1])
    for rows, lse in zip(runs, (result.lse_before, result.lse_after), strict=True):
        keys = rows.stop + k.shape[1] - q.shape[1] if call.causal else k.shape[1]
        if rows.start < rows.stop and keys > 0:
            inputs = Inputs(q[:, rows], k[:, :keys], v[:, :keys], None if key_mask is None else key_mask[:, :keys])
            own = band.BandCall(inputs, call.softmax, right=0 if call.causal else -1)
            yield rows, own, Output(result.output.out[:, rows], lse)


def _list_context(plan: Plan, call: TopKCall, chosen: Tensor, video: slice) -> None:
    """Gives the video's queries every context block, and the context's queries no block."""
    first, end, device = call.keys.video_blocks, call.keys.blocks, plan.target.device
    if first < end:
        with plan.once():
            numbers = plan.compute(
                (end - first,), torch.int32, lambda: torch.arange(first, end, dtype=torch.int32, device=device)
            )
        plan.call(Tensor.copy_, chosen[:, :, video, call.top :], numbers)
    for rows in (chosen[:, :, : video.start], chosen[:, :, video.stop :]):
        if rows.numel():
            plan.call(Tensor.fill_, rows, -1)


def _forward(plan: Plan, call: TopKCall, into: _TopKResult) -> None:
    (q, k, v, key_mask), block = call.inputs, call.keys.block
    (order, key_order), means = _key_orders(plan, call), empty_means(plan, k, call.keys.blocks)
    backend_of(plan).permute_and_pool(plan, Permutation(k, order, key_mask, block, block, means=means))
    candidates = candidates_of(plan, means, key_order, call.queries, call.key_grid, q.shape[1], call.keys, call.causal)
    video = slice(call.queries.start, call.queries.start + call.queries.tokens)
    _list_context(plan, call, into.chosen, video)
    best = into.chosen[:, :, video, : call.top]
    passes_of(plan).best_blocks(plan, q[:, video], candidates, best, call.softmax.scale, call.causal)
    attend(plan, q, k, v, _params(call, into.chosen, key_order), into.output)
    with side_pass("context"):
        for _, own, output in _context(call, into):
            band.forward(plan, own, output)


def _backward(plan: Plan, call: TopKCall, result: _TopKResult, grads: tuple[Tensor, ...], into: InputGrads) -> None:
    params = _params(call, result.chosen, _key_orders(plan, call)[1])
    backend_of(plan).backward(plan, *call.inputs[:3], params, result.output, OutputGrads(*grads), into)
    for rows, own, output in _context(call, result):
        keys = own.inputs.k.shape[1]
        targets = InputGrads(into.q[:, rows], into.k[:, :keys], into.v[:, :keys])
        band.add_backward(plan, own, output, grads[0][:, rows], targets)


topk_op = attention_op("topk", TopKCall, _TopKResult, _empty, _forward, _backward, ["output_out"])
