"""Finds the `Rounding` of 8-bit attention, by attending from each head's mean query.

Programs each take a range of the keys. A range's result is again a row with a logit, so a second launch of the same
kernel joins them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, broadcast_strides, load_rows, rows_of
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core import settings
from vidattn.core.layouts import Blocks
from vidattn.core.order import cdiv
from vidattn.core.precision import EightBit, Moments, Rounding

_RANGE = 1024  # keys for one program
_TILE = 8192  # elements of k or v in one step


class _AttendedRows(NamedTuple):
    """How to read the rows that are attended to. Each tensor may be None."""

    heads: int
    rows: int
    ranges: int  # for each head
    range_size: int
    bias: Any = None  # [B, Hk, rows]
    order: Any = None
    order_batch: int = 0
    order_head: int = 0
    valid: Any = None


class _Partial(NamedTuple):
    """Each range's result, [B, Hk, ranges, ...]."""

    squares: Any  # of the centred keys
    outs: Any
    logits: Any


@triton.jit
def _vector(x: tl.tensor, row: tl.tensor, dims: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(x + row * size + dims, dims < size, other=0.0)


@triton.jit
def _balance(queries: tl.tensor, keys: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Returns the balance, from each channel's RMS in q and deviation in k."""
    sizes = tl.sqrt(keys * queries)
    mean = tl.sum(sizes) / cfg.HEAD_DIM
    usable = (mean > 0.0) & (mean < float("inf"))
    limits = tl.where(usable, tl.maximum(sizes, mean / 2), 1.0)
    neutral = tl.sqrt(tl.sum(keys) / tl.where(usable, tl.sum(queries), 1.0))
    factors = tl.maximum(neutral, keys / limits)
    factors = tl.where(factors * queries > limits, limits / tl.where(queries > 0.0, queries, 1.0), factors)
    return tl.where(usable, factors, 1.0)


@triton.jit
def _rounding_kernel(
    k: Rows,
    v: Rows,
    source: _AttendedRows,
    moments: Moments,
    scale: tl.tensor,
    partial: _Partial,
    rounding: Rounding,
    cfg: tl.constexpr,
) -> None:
    """Fills `partial` or `rounding`. With `cfg.JOINS`, k and v are the squares and the values of a `_Partial`."""
    # Heads run fastest: programs that run together then read neighbouring bytes of the same tokens.
    program, dims, value_dims = tl.program_id(0).to(tl.int64), tl.arange(0, cfg.BLOCK_D), tl.arange(0, cfg.BLOCK_DV)
    batch, head = program // source.heads // source.ranges, program % source.heads
    row, number = batch * source.heads + head, tl.program_id(0) // source.heads % source.ranges
    query = _vector(moments.query_mean, row, dims, cfg.HEAD_DIM) * scale
    key_mean = _vector(moments.key_mean, row, dims, cfg.HEAD_DIM)
    # Each row of the tile keeps a softmax of its own, so that no step sums across rows.
    tops, sums = tl.full([cfg.BLOCK_N], -3e38, tl.float32), tl.zeros([cfg.BLOCK_N], tl.float32)
    squares, values = (
        tl.zeros([cfg.BLOCK_N, cfg.BLOCK_D], tl.float32),
        tl.zeros([cfg.BLOCK_N, cfg.BLOCK_DV], tl.float32),
    )
    end = tl.minimum((number + 1) * source.range_size, source.rows)
    for first in range(number * source.range_size, end, cfg.BLOCK_N):
        slots = first + tl.arange(0, cfg.BLOCK_N)
        tokens, live, logits = slots, slots < end, tl.zeros([cfg.BLOCK_N], tl.float32)
        if source.order is not None:
            tokens = tl.load(source.order + batch * source.order_batch + head * source.order_head + slots, live)
            live = tl.load(source.valid + row * source.rows + slots, live, other=0) != 0
        if source.bias is not None:
            logits = tl.load(source.bias + row * source.rows + slots, live, other=0.0)
        key = load_rows(k, batch, head, tokens, live, dims, cfg.HEAD_DIM).to(tl.float32)
        value = load_rows(v, batch, head, tokens, live, value_dims, cfg.HEAD_DIM_V).to(tl.float32)
        if not cfg.JOINS:
            key -= key_mean[None, :]
            logits += tl.sum(key * query[None, :], 1)
            key *= key
        logits = tl.where(live, logits, float("-inf"))
        new_tops = tl.maximum(tops, logits)
        rescale, weights = tl.exp(tops - new_tops), tl.exp(logits - new_tops)
        squares = squares * rescale[:, None] + weights[:, None] * key
        values = values * rescale[:, None] + weights[:, None] * value
        tops, sums = new_tops, sums * rescale + weights
    shares = tl.exp(tops - tl.max(tops))
    total = tl.maximum(tl.sum(sums * shares), 1.0)
    square, out = tl.sum(squares * shares[:, None], 0) / total, tl.sum(values * shares[:, None], 0) / total
    if rounding is None:
        place = row * source.ranges + number
        tl.store(partial.squares + place * cfg.HEAD_DIM + dims, square, dims < cfg.HEAD_DIM)
        tl.store(partial.outs + place * cfg.HEAD_DIM_V + value_dims, out, value_dims < cfg.HEAD_DIM_V)
        tl.store(partial.logits + place, tl.max(tops) + tl.log(total))
    else:
        mean = _vector(moments.value_mean, row, value_dims, cfg.HEAD_DIM_V)
        bounded = tl.minimum(tl.maximum(out, tl.minimum(mean, 0.0)), tl.maximum(mean, 0.0))
        places = rounding.value_centre + row * cfg.HEAD_DIM_V + value_dims
        tl.store(places, tl.where(out == out, bounded, mean), value_dims < cfg.HEAD_DIM_V)
        variance = _vector(moments.key_variance, row, dims, cfg.HEAD_DIM)
        variance = tl.where((square > variance) & (square < float("inf")), square, variance)
        balance = _balance(tl.sqrt(_vector(moments.query_square, row, dims, cfg.HEAD_DIM)), tl.sqrt(variance), cfg)
        tl.store(rounding.balance + row * cfg.HEAD_DIM + dims, balance, dims < cfg.HEAD_DIM)


def find_rounding(plan: Plan, k: Tensor, v: Tensor, layout: Blocks, eight_bit: EightBit, scale: float) -> Rounding:
    """Weighted centroids stand in for k and v, as they are exact for the mean query. They need only one launch."""
    (batch, _, heads, size), value_size, moments = k.shape, v.shape[3], eight_bit.moments
    widths = {"BLOCK_D": padded_head_dim(size), "BLOCK_DV": padded_head_dim(value_size)}
    sizes = {"HEAD_DIM": size, "HEAD_DIM_V": value_size, "BLOCK_N": _TILE // max(widths.values()), **widths}

    def attend(
        k: Tensor, v: Tensor, source: _AttendedRows, *into: _Partial | Rounding | None, joins: bool = False
    ) -> None:
        arguments = rows_of(k), rows_of(v), source, moments, scale, *into, kernel_config(JOINS=joins, **sizes)
        launch(plan, _rounding_kernel, batch * heads * source.ranges, *arguments, num_warps=8)

    if (bias := layout.centroid_bias) is not None:
        assert eight_bit.key_centroids is not None and eight_bit.value_centroids is not None
        k, v = eight_bit.key_centroids, eight_bit.value_centroids
    else:
        valid, length = layout.occupancy.valid, settings.current().table_size or _RANGE
        ranges, (order_batch, order_head, _) = cdiv(valid.shape[2], length), broadcast_strides(eight_bit.order)
        source = _AttendedRows(
            heads, valid.shape[2], ranges, length, None, eight_bit.order, order_batch, order_head, valid
        )
        shapes = ((batch, heads, ranges, *own) for own in ([size], [value_size], []))
        attend(k, v, source, partial := _Partial(*(plan.empty(shape, torch.float32) for shape in shapes)), None)
        k, v, bias = partial
    rounding = Rounding(plan.empty_like(moments.value_mean), plan.empty_like(moments.key_mean))
    source = _AttendedRows(heads, bias.shape[2], 1, bias.shape[2], bias)
    attend(k.transpose(1, 2), v.transpose(1, 2), source, None, rounding, joins=layout.centroid_bias is None)
    return rounding
