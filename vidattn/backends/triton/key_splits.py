"""Attention of few queries to many keys, which would leave most SMs idle, as in Flash-Decoding (Dao et al., 2023).

The queries are repeated, each copy attends to its own share of the keys, and a second kernel joins the results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core import settings
from vidattn.core.layouts import Band
from vidattn.core.order import cdiv
from vidattn.core.params import Output

_TILE = 128  # queries, which every kernel's tile divides
_ROWS = tl.constexpr(32)  # for one program of the join
_MAX_SPLITS, _MIN_KEYS = 8, 2048
_SPLIT_COST = 0.02  # of the time that one SM takes for a tile of queries and all keys


def count_splits(plan: Plan, q: Tensor, k: Tensor, band: Band) -> int:
    """Returns the number of shares that fills the GPU best, or 1."""
    if not band.may_split or q.shape[1] % _TILE:
        return 1
    if (count := settings.current().key_splits) is not None or plan.target.device.type != "cuda":
        return count or 1
    tiles, resident = q.shape[:3].numel() // _TILE, gpu.resident_tiles(_TILE)
    counts = range(1, max(1, min(_MAX_SPLITS, k.shape[1] // _MIN_KEYS)) + 1)
    return min(counts, key=lambda count: cdiv(tiles * count, resident) / count + _SPLIT_COST * count)


def repeated(plan: Plan, q: Tensor, into: Output, count: int) -> tuple[Tensor, Output]:
    """Returns the queries so many times over, and room for their results."""
    batch, length, heads, size = q.shape
    queries = plan.compute((batch, count * length, heads, size), q.dtype, Tensor.repeat, q, (1, count, 1, 1))
    out = plan.empty((*queries.shape[:3], into.out.shape[3]), q.dtype)
    return queries, Output(out, plan.empty((batch, heads, count * length), torch.float32))


@triton.jit
def _join_kernel(
    parts: Rows, part_lses: tl.tensor, out: Rows, lse: tl.tensor, sizes: tl.tuple, cfg: tl.constexpr
) -> None:
    heads, length, count = sizes
    row, dims = (tl.program_id(0) // (length // _ROWS)).to(tl.int64), tl.arange(0, cfg.BLOCK_D)
    tokens = tl.program_id(0) % (length // _ROWS) * _ROWS + tl.arange(0, _ROWS)
    top, total = tl.full([_ROWS], -3e38, tl.float32), tl.zeros([_ROWS], tl.float32)
    acc = tl.zeros([_ROWS, cfg.BLOCK_D], tl.float32)
    for part in range(count):
        own = tl.load(part_lses + (row * count + part) * length + tokens)
        rows = load_rows(parts, row // heads, row % heads, part * length + tokens, tokens >= 0, dims, cfg.HEAD_DIM)
        new_top = tl.maximum(top, own)
        rescale, weight = tl.exp(top - new_top), tl.exp(own - new_top)
        top, total, acc = new_top, total * rescale + weight, acc * rescale[:, None] + weight[:, None] * rows
    result = acc / tl.maximum(total, 1.0)[:, None]
    store_rows(out, row // heads, row % heads, tokens, tokens >= 0, dims, cfg.HEAD_DIM, result)
    tl.store(lse + row * length + tokens, tl.where(total == 0.0, float("-inf"), top + tl.log(tl.maximum(total, 1.0))))


def join(plan: Plan, parts: Output, into: Output) -> None:
    batch, length, heads, size = into.out.shape
    tensors, sizes = (
        (rows_of(parts.out), parts.lse, rows_of(into.out), into.lse),
        (heads, length, parts.out.shape[1] // length),
    )
    cfg = kernel_config(HEAD_DIM=size, BLOCK_D=padded_head_dim(size))
    launch(plan, _join_kernel, batch * heads * length // _ROWS.value, *tensors, sizes, cfg)
