"""The op for blocks that are chosen by where they lie, whatever they hold. A variant gives it a rule."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.eager.passes import serpentine_tokens
from vidattn.backends.plan import Plan
from vidattn.core import settings
from vidattn.core.grid import Grid, Grids
from vidattn.core.layouts import Blocks
from vidattn.core.order import Chunk, SerpentineOrder
from vidattn.core.params import InputGrads, OutputGrads
from vidattn.core.softmax import Softmax, with_positive_scale
from vidattn.ops import blocks
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Blocking, BlockResult, Orders
from vidattn.ops.library import attention_op

_PAIRS = 2**20  # the block pairs that a rule sees at one time


class Boxes(NamedTuple):
    """The boxes around the video's blocks, in tokens of the keys' grid, where token i spans i to i + 1.

    Each tensor holds frames, rows and columns in its first dimension.
    """

    queries: Tensor  # [3, query blocks, 1]: the centres
    keys: Tensor  # [3, 1, key blocks]: the centres
    radii: Tensor  # [3, 1, key blocks]: from a key block's centre to its faces
    sizes: tuple[int, ...]  # of the keys' grid
    chunk: Chunk


Rule = Callable[[Boxes, Any], Tensor]  # Takes the variant's setting too, and returns which pairs to keep.
PatternAttention = Callable[[Inputs, Grids, Chunk, float | None, Any], Tensor]


class _Pattern(NamedTuple):
    """A rule on two videos without their context."""

    rule: Rule
    setting: Any
    queries: SerpentineOrder
    keys: SerpentineOrder


def _centres_and_radii(order: SerpentineOrder, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both for each block of an order, as [3, blocks]."""
    grid, tokens = order.grid, tokens.flatten()
    tokens = tokens.where(tokens >= 0, tokens[grid.tokens - 1 : grid.tokens])  # A repeat leaves the last box as it is.
    steps = torch.arange(0.5, max(grid), dtype=torch.float32, device=tokens.device)
    places = torch.stack(torch.meshgrid([steps[:size] for size in grid[:3]], indexing="ij")).flatten(1)
    low, high = places.index_select(1, tokens).view(3, -1, order.block).aminmax(dim=2)
    centres = low.lerp(high, 0.5)
    return centres, (high - centres).add_(0.5)


def _slabs(pattern: _Pattern, query_tokens: Tensor, key_tokens: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields some rows of video blocks at a time, with the key blocks that the rule keeps for them."""
    grid, key_grid = pattern.queries.grid, pattern.keys.grid
    keys, radii = _centres_and_radii(pattern.keys, key_tokens)
    queries = keys
    if grid != key_grid:
        # Frames line up at their ends, as conditioning frames come first. Pictures stretch.
        queries, _ = _centres_and_radii(pattern.queries, query_tokens)
        queries[0].add_(key_grid.frames - grid.frames).clamp_(min=0.5)
        queries[1].mul_(key_grid.height / grid.height)
        queries[2].mul_(key_grid.width / grid.width)
    for rows in settings.slabs(queries.shape[1], keys.shape[1], _PAIRS):
        boxes = Boxes(queries[:, rows, None], keys[:, None], radii[:, None], key_grid[:3], pattern.keys.chunk)
        yield rows, pattern.rule(boxes, pattern.setting)


def _mask(pattern: _Pattern, shape: tuple[int, ...], query_tokens: Tensor, key_tokens: Tensor) -> Tensor:
    keep = torch.ones(shape, dtype=torch.bool, device=key_tokens.device)
    for rows, kept in _slabs(pattern, query_tokens, key_tokens):
        keep[0, 0, rows, : kept.shape[1]] = kept
    return keep


@functools.lru_cache(maxsize=256)
def _skipped_pairs(pattern: _Pattern) -> int:
    """Counts on the CPU, so that the lists have just the room that they need, and the host never waits for the GPU."""
    slabs = _slabs(pattern, serpentine_tokens(pattern.queries), serpentine_tokens(pattern.keys))
    return sum(kept.numel() - int(kept.count_nonzero()) for _, kept in slabs)


def _valid_counts(order: Tensor, shape: tuple[int, ...]) -> Tensor:
    return (order >= 0).view(shape[2], -1).sum(1, dtype=torch.int32).expand(shape)


def _layout(plan: Plan, rule: Rule, call: Any, orders: Orders, result: BlockResult) -> Blocks:
    """Returns the layout, whose mask is a constant. Without a key mask, so are the lists that come from it."""
    blocking, occupancy = call.blocking, result.occupancy
    queries, keys = (_video_of(order, call.has_grids) for order in (blocking.queries, blocking.keys))
    pattern, shape = _Pattern(rule, call.setting, queries, keys), (1, 1, blocking.queries.blocks, blocking.keys.blocks)
    with plan.once():
        tokens = {order: backend_of(plan).serpentine_order(plan, order) for order in dict.fromkeys((queries, keys))}
        keep = plan.compute(shape, torch.bool, _mask, pattern, shape, tokens[queries], tokens[keys])
        if not call.masked:
            sizes = tuple(occupancy.counts.shape)
            occupancy = occupancy._replace(counts=plan.compute(sizes, torch.int32, _valid_counts, orders.keys, sizes))
    skipped = _skipped_pairs(pattern) if plan.target.backend == "triton" else 0  # The other back end has no lists.
    return blocks.layout_of(blocking, orders, occupancy, keep, keep.numel() - skipped)


def _video_of(order: SerpentineOrder, has_grids: bool) -> SerpentineOrder:
    """Returns the order of the video alone. With no grids, each block stands for a frame of one row."""
    grid = Grid(*order.grid[:3]) if has_grids else Grid(order.video_blocks, 1, order.block)
    return SerpentineOrder(grid, grid.tokens, order.chunk if has_grids else (1, 1, order.block))


def define_pattern(name: str, rule: Rule, setting_type: Any) -> PatternAttention:
    """Defines the op for `rule`. Returns a function of the inputs, grids, chunk, scale and setting that calls it."""

    class FixedPatternCall(NamedTuple):
        inputs: Inputs
        blocking: Blocking
        has_grids: bool
        masked: bool
        setting: setting_type

    def empty(call: FixedPatternCall) -> BlockResult:
        return blocks.empty_result(call.inputs, call.blocking)

    def forward(plan: Plan, call: FixedPatternCall, into: BlockResult) -> None:
        orders = blocks.serpentine_orders(plan, call.blocking)
        permuted = blocks.permute(plan, call.inputs, call.blocking, orders, into)
        blocks.forward(plan, call.inputs.q, permuted, call.blocking, _layout(plan, rule, call, orders, into), into)

    def backward(
        plan: Plan, call: FixedPatternCall, result: BlockResult, grads: tuple[Tensor, ...], into: InputGrads
    ) -> None:
        orders = blocks.serpentine_orders(plan, call.blocking)
        layout = _layout(plan, rule, call, orders, result)
        blocks.backward(plan, call.inputs.q, call.blocking, orders.keys, layout, result, OutputGrads(*grads), into)

    op = attention_op(name, FixedPatternCall, BlockResult, empty, forward, backward, ["output_out"], lambda call: False)

    def attend(inputs: Inputs, grids: Grids, chunk: Chunk, scale: float | None, setting: Any) -> Tensor:
        q, scale = with_positive_scale(inputs.q, scale)
        queries, keys = (
            SerpentineOrder.of(grids[0], q.shape[1], chunk),
            SerpentineOrder.of(grids[1], inputs.k.shape[1], chunk),
        )
        blocking, has_grids = Blocking(queries, keys, Softmax(scale), keys.block), grids[0] is not None
        return op(FixedPatternCall(Inputs(q, *inputs[1:]), blocking, has_grids, inputs.key_mask is not None, setting))[
            0
        ]

    return attend
