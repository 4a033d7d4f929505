"""One pass that puts tokens in block order, drops the masked ones and averages each block; and its inverse."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.kernels.memory import Rows, broadcast_strides, load_rows, opaque, reveal, rows_of, store_rows
from vidattn.kernels.settings import Switches, padded, switches
from vidattn.patterns import Arranged


class _Order(NamedTuple):
    data: Any
    batch: int
    head: int
    heads: int  # opaque
    blocks: int  # opaque


@triton.jit
def _locate(order: _Order) -> tuple[tl.tensor, ...]:
    # Heads run fastest: programs that run together then read neighbouring bytes of the same tokens.
    program, heads, blocks = tl.program_id(0).to(tl.int64), reveal(order.heads), reveal(order.blocks)
    head, block, batch = program % heads, program // heads % blocks, program // heads // blocks
    tokens = order.data + batch * order.batch + head * order.head
    return batch, head, block, tokens, (batch * heads + head) * blocks + block


@triton.jit(do_not_specialize=["mask_batch", "mask_token"], do_not_specialize_on_alignment=["mask"])
def _arrange_kernel(
    x: Rows,
    order: _Order,
    mask: tl.tensor,
    mask_batch: tl.tensor,
    mask_token: tl.tensor,
    copy: Rows,
    means: tl.tensor,
    valid: tl.tensor,
    counts: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    batch, head, block, order_row, index = _locate(order)
    dims = tl.arange(0, cfg.width)
    sums, count = tl.zeros([cfg.span, cfg.width], tl.float32), tl.zeros([cfg.span], tl.int32)
    for first in tl.static_range(0, cfg.block, cfg.span):
        within = first + tl.arange(0, cfg.span)
        slots = block * cfg.block + within
        tokens = tl.load(order_row + slots)
        live = tokens >= 0
        if mask is not None:
            live = tl.load(mask + batch * mask_batch + tokens.to(tl.int64) * mask_token, live, other=0) != 0
        tile = load_rows(x, batch, head, tokens, live, dims, cfg.size)
        sums += tile.to(tl.float32)
        count += live.to(tl.int32)
        tl.store(valid + index * cfg.block + within, live)
        if cfg.copy:
            store_rows(copy, batch, head, slots, within < cfg.block, dims, cfg.size, tile)
    number = tl.sum(count)
    tl.store(counts + index, number)
    tl.store(means + index * cfg.size + dims, tl.sum(sums, 0) / tl.maximum(number, 1), dims < cfg.size)


@triton.jit
def _restore_kernel(arranged: Rows, order: _Order, valid: tl.tensor, x: Rows, cfg: tl.constexpr) -> None:
    batch, head, block, order_row, index = _locate(order)
    dims = tl.arange(0, cfg.width)
    for first in tl.static_range(0, cfg.block, cfg.span):
        within = first + tl.arange(0, cfg.span)
        slots = block * cfg.block + within
        tokens = tl.load(order_row + slots)
        tile = load_rows(arranged, batch, head, slots, tl.load(valid + index * cfg.block + within), dims, cfg.size)
        store_rows(x, batch, head, tokens, tokens >= 0, dims, cfg.size, tile)


def _prepare(x: Tensor, order: Tensor, block: int, copy: bool) -> tuple[tuple[int], _Order, Switches]:
    batch, _, heads, size = x.shape
    blocks, strides = order.shape[2] // block, broadcast_strides(order)
    cfg = switches(block=block, span=min(block, 4096 // padded(size)), size=size, width=padded(size), copy=copy)
    return (batch * heads * blocks,), _Order(order, strides[0], strides[1], opaque(heads), opaque(blocks)), cfg


def arrange(x: Tensor, order: Tensor, mask: Tensor | None, block: int, copy: bool) -> Arranged:
    result = Arranged.empty(x, order, block, copy)
    grid, table, cfg = _prepare(x, order, block, copy)
    strides = (0, 0) if mask is None else mask.stride()
    _arrange_kernel[grid](rows_of(x), table, mask, *strides, rows_of(result.rows if copy else x), *result[1:], cfg)
    return result


def restore(arranged: Tensor, order: Tensor, valid: Tensor, block: int, length: int) -> Tensor:
    batch, _, heads, size = arranged.shape
    x = torch.empty((batch, length, heads, size), dtype=arranged.dtype, device=arranged.device)
    grid, table, cfg = _prepare(x, order, block, copy=True)
    _restore_kernel[grid](rows_of(arranged), table, valid, rows_of(x), cfg)
    return x
