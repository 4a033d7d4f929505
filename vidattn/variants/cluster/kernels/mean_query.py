"""The mean and the variance of a sample of the queries that share a key head."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.variants.cluster import centroids
from vidattn.variants.cluster.centroids import MeanQuery

_DRAWS, _MARGIN = tl.constexpr(centroids.QUERY_SAMPLE), tl.constexpr(2 * math.log(centroids.OUTLIER_RATIO))


class _Sample(NamedTuple):
    mask: Any
    mask_batch: int
    mask_token: int
    drawn: Any
    size: int  # of `drawn`
    heads: int
    group: int


@triton.jit
def _used_rows(q: Rows, sample: _Sample, row: tl.tensor, cfg: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Loads one head's draws in fp32, with zeros for those that are dropped. Also returns which are used."""
    batch, draws = row // sample.heads, tl.arange(0, _DRAWS)
    used = draws < sample.size
    tokens = tl.load(sample.drawn + draws, used, other=0)
    if sample.mask is not None:
        used = tl.load(sample.mask + batch * sample.mask_batch + tokens * sample.mask_token, used, other=0) != 0
    x = load_rows(q, batch, row % sample.heads, tokens, used, tl.arange(0, cfg.BLOCK_D), cfg.HEAD_DIM).to(tl.float32)
    squares = tl.sum(x * x, 1)
    used &= squares < float("inf")
    sized = used & (squares > 0.0)
    logs = tl.log(tl.where(sized, squares, 1.0))
    used &= ~sized | (logs <= tl.sum(logs) / tl.maximum(tl.sum(sized.to(tl.float32)), 1.0) + _MARGIN)
    return tl.where(used[:, None], x, 0.0), used.to(tl.float32)


@triton.jit
def _mean_query_kernel(q: Rows, sample: _Sample, into: MeanQuery, cfg: tl.constexpr) -> None:
    batch_head, dims, draws = tl.program_id(0).to(tl.int64), tl.arange(0, cfg.BLOCK_D), tl.arange(0, _DRAWS)
    sums, count = tl.zeros([cfg.BLOCK_D], tl.float32), 0.0
    for member in range(sample.group):
        x, used = _used_rows(q, sample, batch_head * sample.group + member, cfg)
        sums, count = sums + tl.sum(x, 0), count + tl.sum(used)
    share = 1.0 / tl.maximum(count, 1.0)
    mean, squares = sums * share, tl.zeros([cfg.BLOCK_D], tl.float32)
    for member in range(sample.group):
        row = batch_head * sample.group + member
        x, used = _used_rows(q, sample, row, cfg)
        x = (x - mean[None, :]) * used[:, None]
        squares += tl.sum(x * x, 0)
        tl.store(into.shares + row * sample.size + draws, used * share, draws < sample.size)
    tl.store(into.mean + batch_head * cfg.HEAD_DIM + dims, mean, dims < cfg.HEAD_DIM)
    tl.store(into.variance + batch_head * cfg.HEAD_DIM + dims, squares * share, dims < cfg.HEAD_DIM)


def average_queries(plan: Plan, q: Tensor, mask: Tensor | None, drawn: Tensor, into: MeanQuery) -> None:
    (batch, key_heads, size), heads = into.mean.shape, q.shape[2]
    mask_batch, mask_token = (0, 0) if mask is None else mask.stride()
    sample = _Sample(mask, mask_batch, mask_token, drawn, len(drawn), heads, heads // key_heads)
    cfg = kernel_config(HEAD_DIM=size, BLOCK_D=padded_head_dim(size))
    launch(plan, _mean_query_kernel, batch * key_heads, rows_of(q), sample, into, cfg, num_warps=8, num_stages=1)
