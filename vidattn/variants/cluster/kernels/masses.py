"""The attention that each pair of blocks is expected to carry, and the error of skipping it."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.gpu import dot_precision
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of
from vidattn.backends.triton.softmax import LOG2_E
from vidattn.backends.triton.tiles import padded_head_dim, tiles_for
from vidattn.core.order import cdiv
from vidattn.variants.cluster.centroids import ALWAYS, KEY_BLOCK, LAST, NEVER, Centroids
from vidattn.variants.cluster.tree import LEAF, Leaves

_NEVER, _LAST, _ALWAYS = map(tl.constexpr, (NEVER, LAST, ALWAYS))
_KEY_PARTS = tl.constexpr(KEY_BLOCK // LEAF)


class _Groups(NamedTuple):
    bias: Any
    risk: Any  # None asks for masses


class _ScoreSizes(NamedTuple):
    heads: int
    group: int
    query_groups: int
    key_groups: int
    first_row: int
    rows: int  # of the table
    columns: int
    table_batch: int  # its strides
    table_head: int
    video_rows: int
    video_columns: int


@triton.jit
def _logits(
    query: tl.tensor,
    centroids: Rows,
    keys: _Groups,
    sizes: _ScoreSizes,
    row: tl.tensor,
    groups: tl.tensor,
    scale: tl.tensor,
    cfg: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logits in base 2 of the leaves for these groups, and the groups' biases."""
    batch, head, inside = row // sizes.heads, row % sizes.heads // sizes.group, groups < sizes.key_groups
    key = load_rows(centroids, batch, head, groups, inside, tl.arange(0, cfg.BLOCK_D), cfg.HEAD_DIM)
    bias = tl.load(keys.bias + row // sizes.group * sizes.key_groups + groups, inside, other=float("-inf"))
    return tl.dot(query, key.T, input_precision=cfg.INPUT_PRECISION) * scale + (bias * LOG2_E)[None, :], bias


@triton.jit
def _masses_kernel(
    queries: Rows,
    query_sizes: tl.tensor,
    centroids: Rows,
    keys: _Groups,
    table: tl.tensor,
    sizes: _ScoreSizes,
    scale: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Fills some rows of one head's table: with the logs of the masses, or given the groups' risks with scores."""
    height: tl.constexpr = cfg.BLOCK_M // cfg.PARTS
    width: tl.constexpr = cfg.BLOCK_N // _KEY_PARTS
    tiles = tl.cdiv(sizes.rows, height)
    row, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    own = sizes.first_row * cfg.PARTS + tile * cfg.BLOCK_M + tl.arange(0, cfg.BLOCK_M)
    inside, dims = own < sizes.query_groups, tl.arange(0, cfg.BLOCK_D)
    query = load_rows(queries, row // sizes.heads, row % sizes.heads, own, inside, dims, cfg.HEAD_DIM)
    row_max, row_sum = tl.full([cfg.BLOCK_M], -3e38, tl.float32), tl.zeros([cfg.BLOCK_M], tl.float32)
    for first in range(0, sizes.key_groups, cfg.BLOCK_N):
        logits = _logits(query, centroids, keys, sizes, row, first + tl.arange(0, cfg.BLOCK_N), scale, cfg)[0]
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        row_max = new_max

    weight = tl.load(query_sizes + row * sizes.query_groups + own, inside, other=0) / tl.maximum(row_sum, 1.0)
    usable = (row_sum > 0.0)[:, None]  # A leaf that is not finite has no say.
    rows = tile * height + tl.arange(0, height)
    table += row // sizes.heads * sizes.table_batch + row % sizes.heads * sizes.table_head
    table += rows.to(tl.int64) * sizes.columns
    best, best_column = tl.zeros([height, width], tl.int32), tl.zeros([height, width], tl.int32)
    for first in range(0, sizes.columns, width):
        groups, columns = tl.arange(0, cfg.BLOCK_N) + first * _KEY_PARTS, first + tl.arange(0, width)[None, :]
        logits, bias = _logits(query, centroids, keys, sizes, row, groups, scale, cfg)
        shares = tl.where(usable, tl.exp2(logits - row_max[:, None]) * weight[:, None], 0.0)
        if keys.risk is not None:
            places = keys.risk + row // sizes.group * sizes.key_groups + groups
            shares *= tl.load(places, groups < sizes.key_groups, other=0.0)[None, :]
        shares = tl.sum(tl.sum(shares.reshape(height, cfg.PARTS, width, _KEY_PARTS), 3), 1)
        if keys.risk is None:
            result = tl.log(tl.maximum(shares, 1e-37))
        else:
            filled = tl.max((bias != float("-inf")).to(tl.int32).reshape(width, _KEY_PARTS), 1)[None, :] > 0
            bits = tl.where(shares > 0.0, tl.minimum(shares, 3e38), 0.0).to(tl.int32, bitcast=True) >> 16
            bits = tl.where(filled & (columns < sizes.video_columns), tl.maximum(bits, _LAST), _NEVER)
            best, best_column = tl.maximum(best, bits), tl.where(bits > best, columns, best_column)
            result = tl.where((rows[:, None] < sizes.video_rows) & (columns < sizes.video_columns), bits, _ALWAYS)
        tl.store(table[:, None] + columns, result, (rows < sizes.rows)[:, None] & (columns < sizes.columns))
    if keys.risk is not None:
        top = tl.max(best, 1)
        column = tl.min(tl.where(best == top[:, None], best_column, sizes.columns), 1)
        tl.debug_barrier()
        tl.store(table + column, _ALWAYS, (rows < sizes.rows) & (top > _NEVER))


def _launch(
    plan: Plan,
    queries: Leaves,
    keys: Centroids,
    parts: int,
    first_row: int,
    video: tuple[int, int],
    scale: float,
    table: Tensor,
) -> None:
    (batch, heads, query_groups, size), (_, key_heads, key_groups) = queries.means.shape, keys.bias.shape
    item_size = queries.means.element_size()
    tiles = tiles_for("forward", size, item_size)
    height = min(tiles.block_m, 64)  # A short video has few leaves, and they should still fill the GPU.
    cfg = kernel_config(
        BLOCK_M=height,
        BLOCK_N=tiles.block_n,
        PARTS=parts,
        HEAD_DIM=size,
        BLOCK_D=padded_head_dim(size),
        INPUT_PRECISION=dot_precision(item_size),
    )
    risk = None if table.is_floating_point() else keys.risk
    own = rows_of(keys.k.transpose(1, 2)), _Groups(keys.bias, risk)
    rows, columns = table.shape[2:]
    shape = rows, columns, table.stride(0), table.stride(1)
    sizes = _ScoreSizes(heads, heads // key_heads, query_groups, key_groups, first_row, *shape, *video)
    arguments = (
        rows_of(queries.means.transpose(1, 2)),
        queries.sizes,
        *own,
        table,
        sizes,
        scale * math.log2(math.e),
        cfg,
    )
    launch(plan, _masses_kernel, batch * heads * cdiv(rows * parts, height), *arguments, num_stages=tiles.num_stages)


def masses(plan: Plan, queries: Leaves, keys: Centroids, parts: int, rows: slice, columns: int, scale: float) -> Tensor:
    table = plan.empty((*queries.sizes.shape[:2], rows.stop - rows.start, columns), torch.float32)
    _launch(plan, queries, keys, parts, rows.start, (0, 0), scale, table)
    return table


def scores(plan: Plan, queries: Leaves, keys: Centroids, video: tuple[int, int], scale: float, into: Tensor) -> None:
    _launch(plan, queries, keys, queries.sizes.shape[2] // into.shape[2], 0, video, scale, into)
