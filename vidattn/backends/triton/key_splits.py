"""Attention of few queries to many keys, which would leave most SMs idle, as in Flash-Decoding (Dao et al., 2023).

Each program takes a share of the keys and leaves a result in fp32, and a second kernel joins those.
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
from vidattn.core.params import AttentionParams, Output

_TILE = 128  # queries
_ROWS = tl.constexpr(16)  # for one program of the join
_MAX_SPLITS, _MIN_KEYS = 64, 1024
# Times, counted in the keys that one SM gets through for a tile of queries: to start and end a tile, to launch the
# join, and to write and read one row of a share's result.
_TILE_COST, _JOIN_COST, _ROW_COST = 400, 1000, 0.06


def count_splits(plan: Plan, q: Tensor, k: Tensor, params: AttentionParams) -> int:
    """Returns the number of shares that fills the GPU best, or 1. Softpick's `eps` would count once for each."""
    band = params.layout
    if not isinstance(band, Band) or band.query_bounds is not None or params.softmax.softpick_eps is not None:
        return 1
    if (count := settings.current().key_splits) is not None or plan.target.device.type != "cuda":
        return count or 1
    (batch, queries, heads, _), resident = q.shape, gpu.resident_tiles(_TILE)
    tiles, keys = batch * heads * cdiv(queries, _TILE), k.shape[1]
    if band.left >= 0:
        keys = min(keys, band.left + _TILE + (queries if band.right < 0 else band.right))

    def time(count: int) -> float:
        join = 0 if count == 1 else _JOIN_COST + _ROW_COST * count * batch * heads * queries
        return cdiv(tiles * count, resident) * (keys / count + _TILE_COST) + join

    return 1 if tiles > 2 * resident else min(range(1, max(1, min(_MAX_SPLITS, keys // _MIN_KEYS)) + 1), key=time)


def empty_parts(plan: Plan, into: Output, count: int) -> Output:
    batch, length, heads, size = into.out.shape
    shapes = (batch, count * length, heads, size), (batch, heads, count * length)
    return Output(*(plan.empty(shape, torch.float32) for shape in shapes))


@triton.jit
def _join_kernel(
    parts: Rows, part_lses: tl.tensor, out: Rows, lse: tl.tensor, sizes: tl.tuple, cfg: tl.constexpr
) -> None:
    heads, length, count = sizes
    row, dims = (tl.program_id(0) // tl.cdiv(length, _ROWS)).to(tl.int64), tl.arange(0, cfg.BLOCK_D)
    tokens = tl.program_id(0) % tl.cdiv(length, _ROWS) * _ROWS + tl.arange(0, _ROWS)
    top, total, live = tl.full([_ROWS], -3e38, tl.float32), tl.zeros([_ROWS], tl.float32), tokens < length
    acc = tl.zeros([_ROWS, cfg.BLOCK_D], tl.float32)
    for part in tl.range(count, loop_unroll_factor=4):
        own = tl.load(part_lses + (row * count + part) * length + tokens, live, other=0.0)
        rows = load_rows(parts, row // heads, row % heads, part * length + tokens, live, dims, cfg.HEAD_DIM)
        new_top = tl.maximum(top, own)
        rescale, weight = tl.exp(top - new_top), tl.exp(own - new_top)
        top, total, acc = new_top, total * rescale + weight, acc * rescale[:, None] + weight[:, None] * rows
    result = acc / tl.maximum(total, 1.0)[:, None]
    store_rows(out, row // heads, row % heads, tokens, live, dims, cfg.HEAD_DIM, result)
    row_lse = tl.where(total == 0.0, float("-inf"), top + tl.log(tl.maximum(total, 1.0)))
    tl.store(lse + row * length + tokens, row_lse, live)


def join(plan: Plan, parts: Output, into: Output) -> None:
    batch, length, heads, size = into.out.shape
    tensors = rows_of(parts.out), parts.lse, rows_of(into.out), into.lse
    sizes, cfg = (
        (heads, length, parts.out.shape[1] // length),
        kernel_config(HEAD_DIM=size, BLOCK_D=padded_head_dim(size)),
    )
    launch(plan, _join_kernel, batch * heads * cdiv(length, _ROWS.value), *tensors, sizes, cfg)
