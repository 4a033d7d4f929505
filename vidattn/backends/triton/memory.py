"""How kernels address tensors: 64-bit offsets with any strides, or TMA descriptors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vidattn.backends.triton.launch import Descriptor, Stride
from vidattn.backends.triton.tiles import padded_head_dim


class Rows(NamedTuple):
    """A tensor [B, S, H, D] and its strides."""

    data: Any
    batch: int
    token: int
    head: int
    dim: int


def rows_of(x: Tensor) -> Rows:
    return Rows(x, *map(Stride, x.stride()))


def broadcast_strides(x: Tensor) -> list[Stride]:
    return [Stride(0 if size == 1 else stride) for size, stride in zip(x.shape, x.stride(), strict=True)]


def fits_tma(x: Tensor) -> bool:
    strides = [stride * x.element_size() for stride in x.stride()[:3]]
    return x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(0 < n < 2**34 and n % 16 == 0 for n in strides)


def streamed(x: Tensor, rows: int, use_tma: bool) -> Rows | Descriptor:
    """Returns the argument through which `load_tile` reads tiles of x with so many rows."""
    if use_tma:
        return Descriptor(TensorDescriptor.from_tensor(x.transpose(1, 2), [1, 1, rows, padded_head_dim(x.shape[3])]))
    return rows_of(x)


@triton.jit
def _addresses(x: Rows, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, dims: tl.tensor) -> tl.tensor:
    base = x.data + batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head
    return base + tokens.to(tl.int64)[:, None] * x.token + dims.to(tl.int64)[None, :] * x.dim


@triton.jit
def load_rows(
    x: Rows, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, live: tl.tensor, dims: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    """Loads a tile. Rows that are not live, and dimensions from `size` on, are zero."""
    return tl.load(_addresses(x, batch, head, tokens, dims), live[:, None] & (dims < size)[None, :], other=0.0)


@triton.jit
def store_rows(
    x: Rows,
    batch: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    dims: tl.tensor,
    size: tl.constexpr,
    tile: tl.tensor,
) -> None:
    mask = live[:, None] & (dims < size)[None, :]
    tl.store(_addresses(x, batch, head, tokens, dims), tile.to(x.data.dtype.element_ty), mask)


@triton.jit
def add_rows(
    x: Rows,
    batch: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    dims: tl.tensor,
    size: tl.constexpr,
    tile: tl.tensor,
    padded: tl.constexpr,
) -> None:
    mask = (dims < size)[None, :] if padded else None
    tl.atomic_add(_addresses(x, batch, head, tokens, dims), tile, mask, sem="relaxed")


@triton.jit
def load_tile(
    x: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    masked: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Loads the inner loop's tile of a `streamed` tensor, from row `first` on. Only a `masked` one may pass `end`."""
    if cfg.USE_TMA:
        tile = x.load([batch, head, first, 0]).reshape(cfg.BLOCK_INNER, width)
    else:
        steps, dims = tl.arange(0, cfg.BLOCK_INNER), tl.arange(0, width)
        addresses = _addresses(x, batch, head, steps, dims) + first.to(tl.int64) * x.token
        mask = (dims < size)[None, :]
        if masked:
            mask &= (steps < end - first)[:, None]
        tile = tl.load(addresses, mask, other=0.0)
    return tile
