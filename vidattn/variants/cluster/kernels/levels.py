"""Sets each head's trial budgets, and interpolates between them once their errors are known."""

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import launch
from vidattn.variants.cluster.centroids import LAST, SCORE_CHUNK
from vidattn.variants.cluster.kernels.budget import head_stride, load_chunk
from vidattn.variants.cluster.probes import LADDER, PROBE_TILE, SCORE_SAMPLE, ErrorTarget, Levels

_LADDER, _LEVELS, _WHOLE = tl.constexpr(LADDER), tl.constexpr(len(LADDER)), tl.constexpr(LADDER[-1])
_LAST, _CHUNK, _SAMPLE, _TILE = map(tl.constexpr, (LAST, SCORE_CHUNK, SCORE_SAMPLE, PROBE_TILE))


@triton.jit
def _count_from(scores: tl.tensor, size: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Counts a head's scores that reach `limit`."""
    counts = tl.zeros([_CHUNK], tl.int32)
    for first in tl.range(0, size, _CHUNK, num_stages=3):
        counts += (load_chunk(scores, size, first) >= limit).to(tl.int32)
    return tl.sum(counts.to(size.dtype))


@triton.jit
def _nth_best(sample: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Returns the highest limit that `rank` of the sample's scores reach."""
    limit = 0
    for bit in range(15):
        trial = limit + (1 << (14 - bit))
        limit = tl.where(tl.sum((sample >= trial).to(tl.int32)) >= rank, trial, limit)
    return limit


@triton.jit
def _levels_kernel(
    scores: tl.tensor, stride: tl.tensor, size: tl.tensor, drawn: tl.tensor, fixed: tl.tensor, into: Levels
) -> None:
    """Sets one level of one head. `fixed` is the context's part of the sample."""
    program, share = tl.program_id(0), 0
    scores += (program // _LEVELS).to(tl.int64) * stride
    for level in tl.static_range(_LEVELS):
        share = tl.where(program % _LEVELS == level, _LADDER[level], share)
    sample = tl.load(scores + tl.load(drawn + tl.arange(0, _SAMPLE)))
    free = tl.maximum(tl.sum((sample >= _LAST).to(tl.int32)) - fixed, 0)
    limit = _nth_best(sample, tl.maximum(fixed + free * share // _WHOLE, 1))
    limit = tl.where(share == _WHOLE, _LAST, tl.maximum(limit, _LAST))
    tl.store(into.limits + program, limit)
    tl.store(into.counts + program, _count_from(scores, size, limit))


@triton.jit
def _at(x: tl.tensor, level: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, _LEVELS) == level, x, 0))


@triton.jit
def _interpolate_kernel(
    squares: tl.tensor, probes: tl.tensor, counts: tl.tensor, target: ErrorTarget, into: tl.tensor
) -> None:
    row, levels = tl.program_id(0).to(tl.int64), tl.arange(0, _LEVELS)
    sums = tl.zeros([_TILE, _LEVELS], tl.float32)
    for first in range(0, probes, _TILE):
        sums += tl.load(squares + (row * probes + first + tl.arange(0, _TILE))[:, None] * _LEVELS + levels[None, :])
    norms, pairs = tl.sqrt(tl.sum(sums, 0)), tl.load(counts + row * _LEVELS + levels)
    errors, bound = tl.where(levels < _LEVELS - 1, norms, 0.0), target.max_error * _at(norms, _LEVELS - 1)
    met = tl.max(tl.where(errors > bound, levels + 1, 0))
    count = _at(pairs, met)
    if met > 0:
        above, below = _at(errors, met - 1), _at(errors, met)
        low = tl.maximum(_at(pairs, met - 1) - target.context, 1).to(tl.float32)
        high = tl.maximum(count - target.context, 1).to(tl.float32)
        saved = high - high * tl.exp2(tl.log2(low / high) * (bound - below) / (above - below))
        saved = tl.where(count < tl.max(pairs), saved, (high - low) * (bound / above) * (bound / above))
        count -= tl.where(saved > 0.0, saved, 0.0).to(tl.int64)
    tl.store(into + row, tl.maximum(count, target.least))


def make_levels(plan: Plan, scores: Tensor, drawn: Tensor, context: int, into: Levels) -> None:
    size = scores[0, 0].numel()
    arguments = scores, head_stride(scores), size, drawn, context * len(drawn) // size, into
    launch(plan, _levels_kernel, into.limits.numel(), *arguments, num_warps=16)


def interpolate_counts(plan: Plan, squares: Tensor, counts: Tensor, target: ErrorTarget, into: Tensor) -> None:
    launch(plan, _interpolate_kernel, into.numel(), squares, squares.shape[2] * squares.shape[3], counts, target, into)
