"""Q.K in int8 and P.V in fp8, as in SageAttention2 (Zhang et al., 2024). On a GPU without fp8, P.V is in bf16.

Keys and values are centred, which softmax allows, and scaled for each block of slots. Each query has its own scale.
Each channel is first balanced between q and k, so that a few large ones do not set the scales.

The factors come from 256 tokens of each head, so a row's rounding depends on other queries. A sample would miss a sink,
so they and the values' centre also follow the mean query's attention. Each tile's weights are scaled by their own
maximum, so that those beside the sink do not round to 0.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, broadcast_strides, load_rows, rows_of
from vidattn.backends.triton.passes.rounding import find_rounding
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.backends.triton.traversal import WorkTile
from vidattn.core import precision
from vidattn.core.layouts import Blocks
from vidattn.core.params import AttentionParams

_INT8, _FP8, _FLOOR = map(tl.constexpr, (precision.INT8_MAX, precision.FP8_MAX, precision.SCALE_FLOOR))


class Scales(NamedTuple):
    blocks: Any  # fp32 [B, Hk, blocks, 2]: for keys and for values
    value_centres: Any  # fp32 [B, Hk, Dv], or None if the values are not centred
    balance: Any  # fp32 [B, Hk, D]


@triton.jit
def interleave(x: tl.tensor) -> tl.tensor:
    """Reorders each 16 columns so that the scores which a thread holds are the fp8 operands which it needs."""
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


@triton.jit
def _to_int8(x: tl.tensor) -> tl.tensor:
    return (x + tl.where(x < 0.0, -0.5, 0.5)).to(tl.int8)


@triton.jit
def quantize_queries(
    query: tl.tensor, scales: Scales, work: WorkTile, dims: tl.tensor, cfg: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Balances a tile of queries whose columns are `dims`. Returns it in int8, and each row's scale."""
    balance = tl.load(scales.balance + work.key_row * cfg.HEAD_DIM + dims, dims < cfg.HEAD_DIM, other=1.0)
    query = query.to(tl.float32) * balance[None, :]
    scale = tl.maximum(tl.max(tl.abs(query), 1) / _INT8, _FLOOR)
    return _to_int8(query * (1.0 / scale)[:, None]), scale


@triton.jit
def load_scales(scales: Scales, work: WorkTile, first: tl.tensor, cfg: tl.constexpr) -> tuple[Any, Any]:
    """Loads the K and V scales of the tile that starts at row `first`."""
    pair = scales.blocks + 2 * (work.key_row * (work.keys // cfg.QUANT_BLOCK) + first // cfg.QUANT_BLOCK)
    return tl.load(pair), tl.load(pair + 1)


@triton.jit
def load_values(v: Rows, work: WorkTile, first: tl.tensor, dims: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Loads these columns of the fp8 values of the tile that starts at row `first`."""
    head = v.data + work.batch.to(tl.int64) * v.batch + work.key_head.to(tl.int64) * v.head
    block = head + (first // cfg.QUANT_BLOCK).to(tl.int64) * (cfg.BLOCK_DV * cfg.QUANT_BLOCK)
    tile = block + first % cfg.QUANT_BLOCK // cfg.BLOCK_N * cfg.BLOCK_N
    return tl.load(tile + (dims * cfg.QUANT_BLOCK + tl.arange(0, cfg.BLOCK_N)[:, None]))


@triton.jit
def value_centre(scales: Scales, work: WorkTile, dims: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.load(scales.value_centres + work.key_row * cfg.HEAD_DIM_V + dims, dims < cfg.HEAD_DIM_V, other=0.0)


class _Centring(NamedTuple):
    """How the keys, or the values, are centred and scaled. Each field may be None."""

    centres: Any
    centroids: Any
    balance: Any


class _KeySlots(NamedTuple):
    """The tables and sizes of the keys' layout."""

    order: Any
    valid: Any
    group_sizes: Any
    order_batch: int
    order_head: int
    heads: int
    blocks: int
    slots: int
    groups: int


@triton.jit
def _centred(
    x: Rows,
    side: _Centring,
    layout: _KeySlots,
    slots: tl.tuple,
    size: tl.constexpr,
    width: tl.constexpr,
    limit: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    row, tokens, groups, live = slots
    heads, dims = layout.heads, tl.arange(0, width)
    tile = load_rows(x, row // heads, row % heads, tokens, live & (groups < 0), dims, size).to(tl.float32)
    if side.centroids is not None:  # noqa: SIM102  The first is known at compile time.
        if tl.max(groups) >= 0:
            places = side.centroids + (row * layout.groups + groups)[:, None] * size + dims
            tile = tl.load(places, live[:, None] & (dims < size), other=0.0).to(tl.float32)
    if side.centres is not None:
        tile = tl.where(live[:, None], tile - tl.load(side.centres + row * size + dims, dims < size, other=0.0), 0.0)
    if side.balance is not None:
        tile *= 1.0 / tl.load(side.balance + row * size + dims, dims < size, other=1.0)
    scale = tl.maximum(tl.max(tl.abs(tile)) / limit, _FLOOR)
    return tile * (1.0 / scale), scale


@triton.jit
def _quantize_kernel(
    k: Rows,
    key_side: _Centring,
    v: Rows,
    value_side: _Centring,
    layout: _KeySlots,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    # Heads run fastest: programs that run together then read neighbouring bytes of the same tokens.
    program, heads, blocks = tl.program_id(0).to(tl.int64), layout.heads, layout.blocks
    batch, block, head = program // heads // blocks, program // heads % blocks, program % heads
    row, within = batch * heads + head, tl.arange(0, cfg.QUANT_BLOCK)
    slots = block * cfg.QUANT_BLOCK + within
    groups = slots - layout.slots
    order = layout.order + batch * layout.order_batch + head * layout.order_head
    tokens = tl.load(order + slots, groups < 0, other=0)
    live = tl.load(layout.valid + row * layout.slots + slots, groups < 0, other=0) != 0
    if layout.group_sizes is not None:
        inside = (groups >= 0) & (groups < layout.groups)
        live |= tl.load(layout.group_sizes + row * layout.groups + groups, inside, other=0) > 0
    where, index = (row, tokens, groups, live), row * blocks + block
    key, key_scale = _centred(k, key_side, layout, where, cfg.HEAD_DIM, cfg.BLOCK_D, _INT8)
    tl.store(
        keys + (index * cfg.QUANT_BLOCK + within)[:, None] * cfg.BLOCK_D + tl.arange(0, cfg.BLOCK_D), _to_int8(key)
    )
    value, value_scale = _centred(v, value_side, layout, where, cfg.HEAD_DIM_V, cfg.BLOCK_DV, _FP8)
    dims = tl.arange(0, cfg.BLOCK_DV)
    if values.dtype.element_ty == tl.bfloat16:
        places = values + (index * cfg.QUANT_BLOCK + within)[:, None] * cfg.BLOCK_DV + dims
        tl.store(places, (value * value_scale).to(tl.bfloat16))
    else:
        places = values + (index * cfg.BLOCK_DV + dims)[:, None] * cfg.QUANT_BLOCK + within
        tl.store(places, interleave(value.T).to(tl.float8e4nv))
    tl.store(scales + 2 * index, key_scale)
    tl.store(scales + 2 * index + 1, value_scale)


def quantize(plan: Plan, k: Tensor, v: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor, Scales]:
    """Returns k as int8 [B, rows, Hk, BLOCK_D], v as fp8 [B, blocks * BLOCK_DV, Hk, block], and their scales.

    Each block of v is transposed and interleaved. On a GPU without fp8, v is bf16 [B, rows, Hk, BLOCK_DV], not scaled.
    """
    layout, eight_bit = params.layout, params.eight_bit
    assert isinstance(layout, Blocks) and eight_bit is not None
    (batch, _, heads, head_size), (valid, _, sizes) = k.shape, layout.occupancy
    block = min(layout.key_block, precision.MAX_QUANT_BLOCK)
    blocks, width, value_width = (
        layout.key_length // block,
        max(32, padded_head_dim(head_size)),
        padded_head_dim(v.shape[3]),
    )
    keys = plan.empty((batch, heads, layout.key_length, width), torch.int8)
    if gpu.architecture().fp8:
        values = plan.empty((batch, heads, blocks * value_width, block), torch.float8_e4m3fn)
    else:
        values = plan.empty((batch, heads, layout.key_length, value_width), torch.bfloat16)
    rounding = find_rounding(plan, k, v, layout, eight_bit, params.softmax.scale)
    # Less a centre, values in bf16 would round again, and all with the same error.
    centre = None if values.dtype == v.dtype else rounding.value_centre
    scales = Scales(plan.empty((batch, heads, blocks, 2), torch.float32), centre, rounding.balance)
    order_batch, order_head, _ = broadcast_strides(eight_bit.order)
    tables = eight_bit.order, valid, sizes if layout.fill_group else None
    launch(
        plan,
        _quantize_kernel,
        batch * heads * blocks,
        rows_of(k),
        _Centring(eight_bit.moments.key_mean, eight_bit.key_centroids, rounding.balance),
        rows_of(v),
        _Centring(centre, eight_bit.value_centroids, None),
        _KeySlots(*tables, order_batch, order_head, heads, blocks, valid.shape[2], sizes.shape[2]),
        keys,
        values,
        scales.blocks,
        kernel_config(
            QUANT_BLOCK=block, HEAD_DIM=head_size, BLOCK_D=width, HEAD_DIM_V=v.shape[3], BLOCK_DV=value_width
        ),
        num_warps=8,
    )
    return keys.transpose(1, 2), values.transpose(1, 2), scales
