"""Draws each head's probe queries: one launch measures the queries, and one draws them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.variants.cluster import probes, tree
from vidattn.variants.cluster.probes import ProbeQueries
from vidattn.variants.cluster.tree import Leaves

_LEAF, _JITTER, _UNIT = map(tl.constexpr, (tree.LEAF, tree.JITTER, probes.UNIT))
_ROWS, _CHUNK, _DRAWS = map(tl.constexpr, (64, 4096, probes.PROBES))


class _QuerySlots(NamedTuple):
    order: Any
    order_head: int
    slots: int  # of the video
    heads: int
    mask: Any
    mask_batch: int
    mask_token: int


@triton.jit
def _distances_kernel(q: Rows, means: Rows, queries: _QuerySlots, squares: tl.tensor, cfg: tl.constexpr) -> None:
    """Stores each query's squared distance from its leaf's mean: 0 if that is not finite, and -1 if it is not valid."""
    program, tiles, dims = tl.program_id(0).to(tl.int64), queries.slots // _ROWS, tl.arange(0, cfg.BLOCK_D)
    row, slots = program // tiles, program % tiles * _ROWS + tl.arange(0, _ROWS)
    batch, head = row // queries.heads, row % queries.heads
    tokens = tl.load(queries.order + row * queries.order_head + slots)
    live = tokens >= 0
    if queries.mask is not None:
        places = queries.mask + batch * queries.mask_batch + tokens.to(tl.int64) * queries.mask_token
        live = tl.load(places, live, other=0) != 0
    offsets = load_rows(q, batch, head, tokens, live, dims, cfg.HEAD_DIM).to(tl.float32)
    offsets -= load_rows(means, batch, head, slots // _LEAF, live, dims, cfg.HEAD_DIM).to(tl.float32)
    square = tl.sum(offsets * offsets, 1)
    tl.store(squares + row * queries.slots + slots, tl.where(live, tl.where(square < float("inf"), square, 0.0), -1.0))


@triton.jit
def _load_squares(squares: tl.tensor, slots: tl.tensor, first: tl.tensor) -> tl.tensor:
    places = first + tl.arange(0, _CHUNK)
    return tl.load(squares + places, places < slots, other=-1.0)


@triton.jit
def _powers(squares: tl.tensor, top: tl.tensor) -> tl.tensor:
    shares = tl.maximum(squares, 0.0) / top
    return shares * shares


@triton.jit
def _draw_kernel(squares: tl.tensor, ends: tl.tensor, slots: tl.tensor, into: ProbeQueries, count: tl.tensor) -> None:
    """Draws one head's probes. It stores the running sum of the chances in `ends`, and bisects it for each draw."""
    row = tl.program_id(0).to(tl.int64)
    squares, ends = squares + row * slots, ends + row * slots
    tops, valid, sums = (
        tl.full([_CHUNK], 1e-30, tl.float32),
        tl.zeros([_CHUNK], tl.int32),
        tl.zeros([_CHUNK], tl.float32),
    )
    for first in range(0, slots, _CHUNK):
        chunk = _load_squares(squares, slots, first)
        tops, valid = tl.maximum(tops, chunk), valid + (chunk >= 0.0).to(tl.int32)
    top = tl.max(tops)
    for first in range(0, slots, _CHUNK):
        sums += _powers(_load_squares(squares, slots, first), top)
    mean, total = tl.maximum(tl.sum(sums), 1.0) / tl.maximum(tl.sum(valid), 1), row * 0
    for first in range(0, slots, _CHUNK):
        chunk, places = _load_squares(squares, slots, first), first + tl.arange(0, _CHUNK)
        chances = tl.where(chunk >= 0.0, _UNIT * (1.0 + _powers(chunk, top) / mean), 0.0).to(tl.int64)
        tl.store(ends + places, total + tl.cumsum(chances), places < slots)
        total += tl.sum(chances)
    tl.debug_barrier()

    for first in range(0, count, _DRAWS):
        draws = first + tl.arange(0, _DRAWS).to(tl.int64)
        points = (draws * _UNIT + draws * draws * _JITTER // _UNIT % _UNIT) * total // (count * _UNIT)
        found, span = tl.zeros([_DRAWS], tl.int32), slots
        while span > 1:
            half = span // 2
            found += tl.where(tl.load(ends + found + half - 1) <= points, half, 0)
            span -= half
        chance = (tl.load(ends + found) - tl.load(ends + found - 1, found > 0, other=0)).to(tl.float32)
        weights = tl.where(chance > 0.0, _UNIT / tl.maximum(chance, 1.0), 0.0)
        tl.store(into.slots + row * count + draws, found, draws < count)
        tl.store(into.weights + row * count + draws, weights, draws < count)


def draw_probes(plan: Plan, q: Tensor, mask: Tensor | None, order: Tensor, leaves: Leaves, into: ProbeQueries) -> None:
    (batch, heads, slots), size = order.shape, q.shape[3]
    squares, ends = plan.empty(order.shape, torch.float32), plan.empty(order.shape, torch.int64)
    mask_batch, mask_token = (0, 0) if mask is None else mask.stride()
    queries = _QuerySlots(order, order.stride(1), slots, heads, mask, mask_batch, mask_token)
    rows = rows_of(q), rows_of(leaves.means.transpose(1, 2))
    cfg = kernel_config(HEAD_DIM=size, BLOCK_D=padded_head_dim(size))
    launch(plan, _distances_kernel, batch * heads * slots // _ROWS.value, *rows, queries, squares, cfg)
    launch(plan, _draw_kernel, batch * heads, squares, ends, slots, into, into.slots[0, 0].numel(), num_warps=16)
