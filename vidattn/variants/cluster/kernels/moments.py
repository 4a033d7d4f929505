"""The mean, the spread and the covariance of a sample of the queries and of the keys, in one launch."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.variants.cluster import tree
from vidattn.variants.cluster.tree import Side

_MEAN_SAMPLE = tl.constexpr(tree.MEAN_SAMPLE)


class SideArguments(NamedTuple):
    """A `Side` without its x, as kernels take it."""

    mask: Any
    mask_batch: int
    mask_token: int
    drawn: Any
    draws: int
    tokens: int
    group: int  # the heads that share a covariance
    means: Any
    spreads: Any

    @classmethod
    def of(cls, side: Side, key_heads: int) -> "SideArguments":
        _, tokens, heads, _ = side.x.shape
        mask_batch, mask_token = (0, 0) if side.mask is None else side.mask.stride()
        sizes = len(side.drawn), tokens, heads // key_heads
        return cls(side.mask, mask_batch, mask_token, side.drawn, *sizes, side.means, side.spreads)


@triton.jit
def unmasked(side: SideArguments, batch: tl.tensor, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Returns which of the live tokens the mask leaves."""
    if side.mask is not None:
        live = tl.load(side.mask + batch * side.mask_batch + tokens * side.mask_token, live, other=0) != 0
    return live


@triton.jit
def _draw(side: SideArguments, batch: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tokens at these places of the sample, and which of them count."""
    live = places < side.draws
    tokens = tl.load(side.drawn + places, live, other=0)
    return tokens, unmasked(side, batch, tokens, live)


@triton.jit
def _geometric_mean(logs: tl.tensor, counts: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.sum(logs) / tl.maximum(tl.sum(counts), 1.0))


@triton.jit
def _robust_mean(x: Rows, side: SideArguments, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    tokens, live = _draw(side, batch, tl.arange(0, _MEAN_SAMPLE) * (side.draws // _MEAN_SAMPLE))
    rows = load_rows(x, batch, head, tokens, live, tl.arange(0, cfg.BLOCK_D), cfg.HEAD_DIM).to(tl.float32)
    squares = tl.sum(rows * rows, 1)
    valid = live & (squares < float("inf"))
    counted = valid & (squares > 0.0)
    limit = 4 * _geometric_mean(tl.log2(tl.where(counted, squares, 1.0)), counted.to(tl.float32))
    weights = tl.where(valid, limit / tl.maximum(squares, limit), 0.0)
    return tl.sum(tl.where(valid[:, None], rows * weights[:, None], 0.0), 0) / tl.maximum(tl.sum(weights), 1e-30)


@triton.jit
def _scaled(rows: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Returns the scaled rows in fp16, with 0 for NaN. A mask by row here would fail to compile for AMD."""
    scaled = rows * scales[:, None]
    return tl.where(scaled == scaled, scaled, 0.0).to(tl.float16)


@triton.jit
def _moments(
    x: Rows, side: SideArguments, batch_head: tl.tensor, key_heads: tl.tensor, columns: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Stores the means and spreads of a key head's group, and returns these columns of its covariance."""
    batch, dims = batch_head // key_heads, tl.arange(0, cfg.BLOCK_D)
    products, total = tl.zeros([cfg.BLOCK_D, cfg.BLOCK_N], tl.float32), 0.0
    for member in range(side.group):
        head, row = batch_head % key_heads * side.group + member, batch_head * side.group + member
        mean = _robust_mean(x, side, batch, head, cfg)
        if cfg.BLOCK_N < cfg.BLOCK_D:
            own_mean = tl.sum(tl.where(dims[:, None] == columns[None, :], mean[:, None], 0.0), 0)
        else:
            own_mean = mean
        tl.store(side.means + row * cfg.HEAD_DIM + columns, own_mean, columns < cfg.HEAD_DIM)
        logs, counts = tl.zeros([cfg.BLOCK_M], tl.float32), tl.zeros([cfg.BLOCK_M], tl.float32)
        for first in range(0, side.draws, cfg.BLOCK_M):
            tokens, live = _draw(side, batch, first + tl.arange(0, cfg.BLOCK_M))
            centred = load_rows(x, batch, head, tokens, live, dims, cfg.HEAD_DIM) - mean[None, :]
            squares = tl.sum(centred * centred, 1)
            valid = live & (squares < float("inf")) & (squares > 1e-30)
            squares = tl.where(valid, squares, 1.0)
            logs, counts = logs + tl.log2(squares), counts + valid.to(tl.float32)
            scales = tl.where(valid, tl.rsqrt(squares), 0.0)
            left = _scaled(centred, scales)
            if cfg.BLOCK_N < cfg.BLOCK_D:
                part = load_rows(x, batch, head, tokens, live, columns, cfg.HEAD_DIM) - own_mean[None, :]
                right = _scaled(part, scales)
            else:
                right = left
            products = tl.dot(left.T, right, products)
        tl.store(side.spreads + row, _geometric_mean(logs, counts), tl.min(columns) == 0)
        total += tl.sum(counts)
    return products / tl.maximum(total, 1.0)


@triton.jit
def _moments_kernel(
    q: Rows,
    queries: SideArguments,
    k: Rows,
    keys: SideArguments,
    covariances: tl.tensor,
    batch_heads: tl.tensor,
    key_heads: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    parts: tl.constexpr = cfg.BLOCK_D // cfg.BLOCK_N
    matrix = (tl.program_id(0) // parts).to(tl.int64)
    dims, columns = tl.arange(0, cfg.BLOCK_D), tl.program_id(0) % parts * cfg.BLOCK_N + tl.arange(0, cfg.BLOCK_N)
    if matrix < batch_heads:
        tile = _moments(q, queries, matrix, key_heads, columns, cfg)
    else:
        tile = _moments(k, keys, matrix - batch_heads, key_heads, columns, cfg)
    places = covariances + (matrix * cfg.HEAD_DIM + dims)[:, None] * cfg.HEAD_DIM + columns[None, :]
    tl.store(places, tile, (dims < cfg.HEAD_DIM)[:, None] & (columns < cfg.HEAD_DIM)[None, :])


def moments(plan: Plan, queries: Side, keys: Side, covariances: Tensor) -> None:
    batch, _, key_heads, size = keys.x.shape
    width = padded_head_dim(size)
    columns = width if width <= 128 else 64
    wide = keys.x.element_size() == 2 and width <= 128 and gpu.architecture().measured
    rows, warps = min(256, (16384 if wide else 4096) // width), 16 if wide and width == 128 else 8
    cfg = kernel_config(HEAD_DIM=size, BLOCK_D=width, BLOCK_M=rows, BLOCK_N=columns)
    sides = [x for side in (queries, keys) for x in (rows_of(side.x), SideArguments.of(side, key_heads))]
    programs, arguments = 2 * batch * key_heads * width // columns, (covariances, batch * key_heads, key_heads, cfg)
    launch(plan, _moments_kernel, programs, *sides, *arguments, num_warps=warps, num_stages=gpu.stages(3))
