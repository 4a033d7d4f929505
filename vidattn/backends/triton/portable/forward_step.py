"""The inner loop of the portable forward kernel.

`mode` holds its own switches: CONTIGUOUS rows of k and v, a FIXED_MAX in the unmasked steps, values in FP8, and the
number of PARTS in which the output's columns are held.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vidattn.backends.triton.eight_bit import Scales, interleave, load_scales, load_values
from vidattn.backends.triton.memory import Rows, load_tile
from vidattn.backends.triton.softmax import SoftmaxParams, dropout_keeps, online_softmax_step, raised_floor, soft_cap
from vidattn.backends.triton.traversal import (
    InnerLoop,
    Sizes,
    Tables,
    WorkTile,
    fill_bias,
    mask_partial_tile,
    step_start,
    valid_keys,
)

# These bits plus an integer below 2^22 in size are, as a float, `_ZERO` plus that integer.
_ZERO_BITS, _ZERO = tl.constexpr(0x4B400000), tl.constexpr(1.5 * 2**23)


class Queries(NamedTuple):
    """A program's tile of queries, and what belongs to each of its rows."""

    tile: Any
    rows: Any
    scales: Any  # in 8 bits
    seeds: Any  # for dropout


class Running(NamedTuple):
    """The output and the softmax's statistics so far."""

    accs: Any  # the output's columns, in one or more parts
    row_max: Any
    row_sum: Any
    v_scale: Any  # With values in fp8, `accs` count in the latest ones' scale,
    floor: Any  # and `row_max` is an `fp8_reference` with this floor.


@triton.jit
def _eight_bit_weights(
    query: tl.tensor, key: tl.tensor, row_scales: tl.tensor, row_max: tl.tensor, softmax: SoftmaxParams
) -> tl.tensor:
    """Returns 2^(logit - row_max) with no cast from int32, which on sm80 is as slow as the exponential."""
    zeros = tl.full([query.shape[0], key.shape[0]], _ZERO_BITS, tl.int32)
    scores = tl.dot(query, key.T, zeros, out_dtype=tl.int32).to(tl.float32, bitcast=True)
    scale_log2 = row_scales * softmax.scale_log2
    return tl.exp2(scores * scale_log2[:, None] - (scale_log2 * _ZERO + row_max)[:, None])


@triton.jit
def _load(
    x: Rows,
    work: WorkTile,
    first: tl.tensor,
    size: tl.constexpr,
    padded: tl.constexpr,
    part: tl.constexpr,
    width: tl.constexpr,
    masked: tl.constexpr,
    mode: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Loads a step's keys or values. Only where they are `mode.CONTIGUOUS` can it load a part of their columns."""
    if mode.CONTIGUOUS:  # With a stride that is known, the rows' addresses take no registers.
        stride: tl.constexpr = padded if cfg.QUANT_BLOCK else size
        dims = tl.arange(part * width, (part + 1) * width)
        head = x.data + work.batch.to(tl.int64) * x.batch + work.key_head.to(tl.int64) * x.head
        addresses = head + first.to(tl.int64) * stride + (tl.arange(0, cfg.BLOCK_N)[:, None] * stride + dims)
        tile = tl.load(addresses) if stride == padded else tl.load(addresses, (dims < size)[None, :], other=0.0)
    else:
        start, end = work.key_start + first, work.key_start + work.keys
        tile = load_tile(x, work.batch, work.key_head, start, end, size, width, masked, cfg)
    return tile


@triton.jit
def _mask(
    scores: tl.tensor,
    work: WorkTile,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    mode: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Masks a partial tile, and adds the bias of any centroids."""
    if mode.CONTIGUOUS and not cfg.SOFTPICK:
        if cfg.FILL_GROUP:
            bias = fill_bias(work, work.head, work.first, columns, sizes, tables, softmax.scale, cfg)
        else:
            bias = tl.where(valid_keys(work, columns, sizes, tables, cfg), 0.0, float("-inf"))
        # The gather moves nothing. It makes the threads share the columns' work, which each would otherwise repeat.
        scores += tl.gather(bias, tl.arange(0, cfg.BLOCK_N), 0)[None, :]
    else:
        scores = mask_partial_tile(scores, work, rows, columns, sizes, tables, softmax, cfg)
    return scores


@triton.jit
def run_steps(
    running: Running,
    queries: Queries,
    k: Rows,
    v: Rows,
    scales: Scales,
    work: WorkTile,
    loop: InnerLoop,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    masked: tl.constexpr,
    mode: tl.constexpr,
    cfg: tl.constexpr,
) -> Running:
    """Runs the loop's masked steps, or else its others."""
    accs, row_max, row_sum, v_scale, floor = running
    fixed_max: tl.constexpr = mode.FIXED_MAX and not masked
    width: tl.constexpr = cfg.BLOCK_DV // mode.PARTS
    begin, end = 0 if masked else loop.masked_steps, loop.masked_steps if masked else loop.steps
    upcoming, key_scale = 0, 1.0
    if cfg.SPARSE:  # noqa: SIM102  It is known at compile time.
        if begin < end:
            upcoming = step_start(loop, begin, cfg)
            if cfg.QUANT_BLOCK:
                key_scale = load_scales(scales, work, upcoming, cfg)[0]
    for step in range(begin, end):
        if cfg.SPARSE:  # The list and the scales are read a step ahead, or they would pass through shared memory.
            first = tl.multiple_of(upcoming, cfg.BLOCK_N)
            upcoming = step_start(loop, tl.minimum(step + 1, end - 1), cfg)
        else:
            first = step_start(loop, step, cfg)
        columns, row_scales = first + tl.arange(0, cfg.BLOCK_N), None
        key = _load(k, work, first, cfg.HEAD_DIM, cfg.BLOCK_D, 0, cfg.BLOCK_D, masked, mode, cfg)
        if cfg.QUANT_BLOCK:
            # The zeros give the scales the scores' layout, to which the compiler would convert them in every step.
            row_scales = (queries.scales + 0.0 * row_max) * key_scale
            key_scale = load_scales(scales, work, upcoming, cfg)[0]

        if fixed_max:
            if cfg.QUANT_BLOCK:
                weights = _eight_bit_weights(queries.tile, key, row_scales, row_max, softmax)
            else:
                scores = tl.dot(queries.tile, key.T, input_precision=cfg.INPUT_PRECISION)
                weights = tl.exp2(soft_cap(scores, softmax, cfg) * softmax.scale_log2 - row_max[:, None])
            row_sum += tl.sum(weights, 1)
        else:
            if cfg.QUANT_BLOCK:
                scores = tl.dot(queries.tile, key.T, out_dtype=tl.int32).to(tl.float32)
            else:
                scores = soft_cap(tl.dot(queries.tile, key.T, input_precision=cfg.INPUT_PRECISION), softmax, cfg)
            if masked:
                if cfg.QUANT_BLOCK:
                    scores *= row_scales[:, None]  # type: ignore[index]
                scores = _mask(scores, work, queries.rows, columns, sizes, tables, softmax, mode, cfg)
            weights, rescale, row_max, row_sum = online_softmax_step(
                scores, row_max, row_sum, softmax, cfg, None if masked else row_scales, floor if mode.FP8 else None
            )
            if mode.FP8:
                own_scale = load_scales(scales, work, first, cfg)[1]
                rescale, v_scale, floor = rescale * (v_scale / own_scale), own_scale, raised_floor(floor, row_max)
        if cfg.DROPOUT:
            weights = tl.where(dropout_keeps(queries.seeds[:, None], columns[None, :], softmax), weights, 0.0)

        updated = ()
        for part in tl.static_range(mode.PARTS):
            acc = accs[part] if fixed_max else accs[part] * rescale[:, None]
            if mode.FP8:  # The tensor cores keep few bits of a sum of fp8 products, so each step's stays apart.
                value = load_values(v, work, first, tl.arange(part * width, (part + 1) * width), cfg)
                acc = tl.fma(tl.dot(interleave(weights).to(value.dtype), value), 1.0, acc)
            else:
                value = _load(v, work, first, cfg.HEAD_DIM_V, cfg.BLOCK_DV, part, width, masked, mode, cfg)
                acc = tl.dot(weights.to(value.dtype), value, acc, input_precision=cfg.INPUT_PRECISION)
            updated += (acc,)  # type: ignore[assignment]
        accs = updated
    return Running(accs, row_max, row_sum, v_scale, floor)
