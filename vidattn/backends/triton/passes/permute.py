"""One launch that permutes q, k and v into blocks, drops their masked tokens and pools each block; and its inverse."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import KernelConfig, kernel_config, launch
from vidattn.backends.triton.memory import Rows, broadcast_strides, load_rows, rows_of, store_rows
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core.permutation import OUTLIER_RATIO, SAMPLE_ROUNDS, SAMPLE_ROWS, SAMPLE_STEP, Permutation

_ROUNDS, _ROWS, _STEP, _OUTLIER_RATIO = map(tl.constexpr, (SAMPLE_ROUNDS, SAMPLE_ROWS, SAMPLE_STEP, OUTLIER_RATIO))


class _Sampling(NamedTuple):
    """How to sample a tensor. `mask` may be None."""

    mask: Any
    mask_batch: int
    mask_token: int
    tokens: int
    group: int  # its heads for each of the job's


class _Job(NamedTuple):
    """A Permutation, as the kernels take it."""

    x: Rows
    q: Rows | None  # of the QuerySample
    order: Any
    order_batch: int
    order_head: int
    source: _Sampling
    query_source: _Sampling | None
    rows: Any
    means: Any
    occupancy: Any
    mean: Any
    variance: Any
    query_mean: Any
    query_square: Any
    slots: int
    heads: int
    blocks: int  # the programs for each head
    programs: int


@triton.jit
def _locate(job: _Job, program: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a program's sample, head and block, its head's order, and its block's place in a table [B, H, blocks]."""
    # Heads run fastest: programs that run together then read neighbouring bytes of the same tokens.
    head, block = (program % job.heads).to(tl.int64), (program // job.heads % job.blocks).to(tl.int64)
    batch = (program // job.heads // job.blocks).to(tl.int64)
    order = job.order + batch * job.order_batch + head * job.order_head
    return batch, head, block, order, (batch * job.heads + head) * job.blocks + block


@triton.jit
def _gather(
    x: Rows, source: _Sampling, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, cfg: tl.constexpr
) -> tuple[Any, Any]:
    """Loads these tokens, with zeros for holes and masked ones. Also returns which are valid."""
    live = tokens >= 0
    if source.mask is not None:
        places = source.mask + batch * source.mask_batch + tokens.to(tl.int64) * source.mask_token
        live = tl.load(places, live, other=0) != 0
    return load_rows(x, batch, head, tokens, live, tl.arange(0, cfg.BLOCK_D), cfg.HEAD_DIM), live


@triton.jit
def _permute_block(job: _Job, program: tl.tensor, cfg: tl.constexpr) -> None:
    batch, head, block, order, index = _locate(job, program)
    dims, groups = tl.arange(0, cfg.BLOCK_D), cfg.BLOCK // cfg.GROUP
    count = 0
    for group in tl.static_range(cfg.BLOCK // cfg.GROUP):
        sums, valid = tl.zeros([cfg.TILE, cfg.BLOCK_D], tl.float32), tl.zeros([cfg.TILE], tl.int32)
        for first in tl.static_range(0, cfg.GROUP, cfg.TILE):
            within = group * cfg.GROUP + first + tl.arange(0, cfg.TILE)
            slots = block * cfg.BLOCK + within
            tile, live = _gather(job.x, job.source, batch, head, tl.load(order + slots), cfg)
            sums += tile.to(tl.float32)
            valid += live.to(tl.int32)
            if job.occupancy is not None:
                tl.store(job.occupancy.valid + index * cfg.BLOCK + within, live)
            if job.rows is not None:
                store_rows(job.rows, batch, head, slots, within < cfg.BLOCK, dims, cfg.HEAD_DIM, tile)
        size = tl.sum(valid)
        count += size
        mean = tl.sum(sums, 0) / tl.maximum(size, 1)
        if job.occupancy is not None:
            tl.store(job.occupancy.sizes + index * groups + group, size)
        if job.means is not None:
            tl.store(job.means + (index * groups + group) * cfg.HEAD_DIM + dims, mean, dims < cfg.HEAD_DIM)
        if cfg.CENTROIDS:
            slot = job.slots + block * groups + group + tl.arange(0, 1)
            store_rows(job.rows, batch, head, slot, slot >= 0, dims, cfg.HEAD_DIM, mean[None, :])
    if job.occupancy is not None:
        tl.store(job.occupancy.counts + index, count)
    if cfg.CENTROIDS:
        # The first program of a head zeroes the holes in the last block of centroids.
        used = job.blocks * groups
        end = tl.where(block == 0, tl.cdiv(used, cfg.BLOCK) * cfg.BLOCK, 0)
        for start in range(used, end, cfg.TILE):
            holes, zeros = start + tl.arange(0, cfg.TILE), tl.zeros([cfg.TILE, cfg.BLOCK_D], tl.float32)
            store_rows(job.rows, batch, head, job.slots + holes, holes < end, dims, cfg.HEAD_DIM, zeros)


@triton.jit
def _sample_moments(
    x: Rows, source: _Sampling, batch: tl.tensor, head: tl.tensor, cfg: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each channel's mean and mean square in a sample of x."""
    sums, squares, count = tl.zeros([cfg.BLOCK_D], tl.float32), tl.zeros([cfg.BLOCK_D], tl.float32), 0
    for turn in range(tl.maximum(source.group, _ROUNDS)):
        draws = (tl.arange(0, _ROWS) + turn * _ROWS).to(tl.int64)
        tokens = (draws * _STEP & 0xFFFFFFFF) * source.tokens >> 32
        tile, live = _gather(x, source, batch, head * source.group + turn % source.group, tokens, cfg)
        rows = tile.to(tl.float32)
        norms = tl.sum(tl.abs(rows), 1)
        sized = (norms > 0.0) & (norms < float("inf"))
        typical = tl.exp2(tl.sum(tl.log2(tl.where(sized, norms, 1.0))) / tl.maximum(tl.sum(sized.to(tl.int32)), 1))
        live &= norms <= typical * _OUTLIER_RATIO
        rows = tl.where(live[:, None], rows, 0.0)
        sums += tl.sum(rows, 0)
        squares += tl.sum(rows * rows, 0)
        count += tl.sum(live.to(tl.int32))
    return sums / tl.maximum(count, 1), squares / tl.maximum(count, 1)


@triton.jit
def _statistics(job: _Job, program: tl.tensor, cfg: tl.constexpr) -> None:
    """Stores a head's moments, in the program of its first block."""
    batch, head, block, _, _ = _locate(job, program)
    if block == 0:
        dims = tl.arange(0, cfg.BLOCK_D)
        places = (batch * job.heads + head) * cfg.HEAD_DIM + dims
        mean, square = _sample_moments(job.x, job.source, batch, head, cfg)
        tl.store(job.mean + places, mean, dims < cfg.HEAD_DIM)
        if job.variance is not None:
            tl.store(job.variance + places, tl.maximum(square - mean * mean, 0.0), dims < cfg.HEAD_DIM)
            query_mean, query_square = _sample_moments(job.q, job.query_source, batch, head, cfg)
            tl.store(job.query_mean + places, query_mean, dims < cfg.HEAD_DIM)
            tl.store(job.query_square + places, query_square, dims < cfg.HEAD_DIM)


@triton.jit
def _run(job: _Job, program: tl.tensor, cfg: tl.constexpr) -> None:
    if (program >= 0) & (program < job.programs):
        if cfg.BY_BLOCK:
            _permute_block(job, program, cfg)
        if job.mean is not None:
            _statistics(job, program, cfg)


@triton.jit
def _permute_kernel(a: _Job, a_cfg: tl.constexpr, b: _Job, b_cfg: tl.constexpr, c: _Job, c_cfg: tl.constexpr) -> None:
    """Runs up to three jobs, each on its own range of programs."""
    _run(a, tl.program_id(0), a_cfg)
    if b_cfg is not None:
        _run(b, tl.program_id(0) - a.programs, b_cfg)
    if c_cfg is not None:
        _run(c, tl.program_id(0) - a.programs - b.programs, c_cfg)


@triton.jit
def _unpermute_kernel(job: _Job, cfg: tl.constexpr) -> None:
    batch, head, block, order, index = _locate(job, tl.program_id(0))
    dims, groups = tl.arange(0, cfg.BLOCK_D), cfg.BLOCK // cfg.GROUP
    for first in tl.static_range(0, cfg.BLOCK, cfg.TILE):
        within = first + tl.arange(0, cfg.TILE)
        slots = block * cfg.BLOCK + within
        tokens, live = tl.load(order + slots), tl.load(job.occupancy.valid + index * cfg.BLOCK + within)
        tile = load_rows(job.rows, batch, head, slots, live, dims, cfg.HEAD_DIM)
        if cfg.CENTROIDS:
            centroids = load_rows(job.rows, batch, head, job.slots + slots // cfg.GROUP, live, dims, cfg.HEAD_DIM)
            size = tl.maximum(tl.load(job.occupancy.sizes + index * groups + first // cfg.GROUP), 1)
            tile = tile.to(tl.float32) + centroids / size.to(tl.float32)
        store_rows(job.x, batch, head, tokens, tokens >= 0, dims, cfg.HEAD_DIM, tile)


def _source(x: Tensor, mask: Tensor | None, heads: int) -> _Sampling:
    mask_batch, mask_token = (0, 0) if mask is None else mask.stride()
    return _Sampling(mask, mask_batch, mask_token, x.shape[1], x.shape[2] // heads)


def _arguments(job: Permutation) -> tuple[_Job, KernelConfig]:
    (batch, _, heads, size), slots = job.x.shape, job.order.shape[2]
    blocks, width = slots // job.block if job.by_block else 1, padded_head_dim(size)
    order_batch, order_head, _ = broadcast_strides(job.order)
    cfg = kernel_config(
        BLOCK=job.block,
        GROUP=job.group,
        TILE=min(job.group, 4096 // width),
        HEAD_DIM=size,
        BLOCK_D=width,
        BY_BLOCK=job.by_block,
        CENTROIDS=job.appends_centroids,
    )
    q = query_source = query_mean = query_square = None
    if job.queries is not None:
        queries, mask, query_mean, query_square = job.queries
        q, query_source = rows_of(queries), _source(queries, mask, heads)
    sources = rows_of(job.x), q, job.order, order_batch, order_head, _source(job.x, job.mask, heads), query_source
    results = None if job.rows is None else rows_of(job.rows), job.means, job.occupancy, job.mean, job.variance
    return _Job(*sources, *results, query_mean, query_square, slots, heads, blocks, batch * heads * blocks), cfg


def permute_and_pool(plan: Plan, *permutations: Permutation) -> None:
    jobs = [_arguments(permutation) for permutation in permutations]
    absent = [None, None] * (3 - len(jobs))
    launch(plan, _permute_kernel, sum(job.programs for job, _ in jobs), *(x for job in jobs for x in job), *absent)


def unpermute(plan: Plan, permutation: Permutation) -> None:
    job, cfg = _arguments(permutation)
    launch(plan, _unpermute_kernel, job.programs, job, cfg)
