"""Packs the video's part of a mask into bits, so that it can be kept for every layer; and unpacks it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import launch
from vidattn.core.order import cdiv

_ROWS, _BYTES = tl.constexpr(16), tl.constexpr(32)  # in one step


class _MaskSizes(NamedTuple):
    heads: int  # of all samples of the bits
    rows: int  # of the mask
    columns: int
    video_rows: int
    video_columns: int


@triton.jit
def _bits_kernel(keep: tl.tensor, bits: tl.tensor, sizes: _MaskSizes, packs: tl.constexpr) -> None:
    tiles, width = tl.cdiv(sizes.rows, _ROWS), tl.cdiv(sizes.video_columns, 8)
    head, rows = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * _ROWS + tl.arange(0, _ROWS)
    keep += ((head * sizes.rows + rows) * sizes.columns)[:, None]
    bits += ((head % sizes.heads * sizes.video_rows + rows) * width)[:, None]
    in_video = (rows < sizes.video_rows)[:, None]
    for first in range(0, sizes.columns, 8 * _BYTES):
        columns = first + tl.arange(0, 8 * _BYTES)[None, :]
        inside = in_video & (columns < sizes.video_columns)
        if packs:
            flags = (tl.load(keep + columns, inside, other=0) != 0).to(tl.int32) << (columns & 7)
            places = first // 8 + tl.arange(0, _BYTES)[None, :]
            tl.store(bits + places, tl.sum(flags.reshape(_ROWS, _BYTES, 8), 2), in_video & (places < width))
        else:
            flags = tl.load(bits + (columns >> 3), inside, other=255).to(tl.int32) >> (columns & 7)
            tl.store(keep + columns, (flags & 1) != 0, (rows < sizes.rows)[:, None] & (columns < sizes.columns))


def _launch(plan: Plan, keep: Tensor, columns: int, bits: Tensor, packs: bool) -> None:
    sizes = _MaskSizes(bits.shape[:2].numel(), keep.shape[2], keep.shape[3], bits.shape[2], columns)
    launch(plan, _bits_kernel, keep.shape[:2].numel() * cdiv(sizes.rows, _ROWS.value), keep, bits, sizes, packs)


def pack_mask(plan: Plan, keep: Tensor, columns: int, bits: Tensor) -> None:
    _launch(plan, keep, columns, bits, True)


def unpack_mask(plan: Plan, keep: Tensor, columns: int, bits: Tensor) -> None:
    _launch(plan, keep, columns, bits, False)
