"""Spends a head's budget on its best pairs of blocks, whichever query blocks they belong to.

One program takes a head, and finds the lowest score to keep by bisection. A sample tells it where to look first.
"""

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import Stride, launch
from vidattn.variants.cluster import centroids, tree

_LAST, _ALWAYS, _JITTER = map(tl.constexpr, (centroids.LAST, centroids.ALWAYS, tree.JITTER))
_CHUNK, _SAMPLE = tl.constexpr(centroids.SCORE_CHUNK), tl.constexpr(4096)


@triton.jit
def _load_chunk(scores: tl.tensor, size: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Loads whole vectors, which may reach into the padding after a head's scores."""
    places = first + tl.arange(0, _CHUNK)
    return tl.where(places < size, tl.load(scores + places), 0)


@triton.jit
def count_from(scores: tl.tensor, size: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Counts a head's scores that reach `limit`."""
    counts = tl.zeros([_CHUNK], tl.int32)
    for first in tl.range(0, size, _CHUNK, num_stages=3):
        counts += (_load_chunk(scores, size, first) >= limit).to(tl.int32)
    return tl.sum(counts.to(size.dtype))


@triton.jit
def nth_best(sample: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Returns the highest limit that `rank` of the sample's scores reach."""
    limit = 0
    for bit in range(15):
        trial = limit + (1 << (14 - bit))
        limit = tl.where(tl.sum((sample >= trial).to(tl.int32)) >= rank, trial, limit)
    return limit


@triton.jit
def _guess_limit(scores: tl.tensor, size: tl.tensor, count: tl.tensor) -> tl.tensor:
    draws = tl.arange(0, _SAMPLE).to(tl.int64)
    drawn = tl.load(scores + (draws * size + draws * draws * _JITTER % size) // _SAMPLE)
    return nth_best(drawn, (tl.cast(count, tl.int64) * _SAMPLE // size).to(tl.int32))


@triton.jit
def _keep_best_kernel(
    scores: tl.tensor, stride: tl.tensor, keep: tl.tensor, size: tl.tensor, count: tl.tensor, by_head: tl.constexpr
) -> None:
    head = tl.program_id(0).to(tl.int64)
    if by_head:
        count = tl.load(count + head).to(size.dtype)
    scores, keep = scores + head * stride, keep + head * size
    # The limit is `low` or more, and under `high`, from which on there are `above` scores.
    trial, above = _guess_limit(scores, size, count), size * 0
    reach, low, high = 8, trial * 0 + _LAST, trial * 0 + _ALWAYS + 1
    while high - low > 1:
        trial = tl.where((low < trial) & (trial < high), trial, (low + high) // 2)
        found = count_from(scores, size, trial)
        enough = found >= count
        low, high, above = tl.where(enough, trial, low), tl.where(enough, high, trial), tl.where(enough, above, found)
        trial, reach = trial + tl.where(enough, reach, -reach), 2 * reach
    room = count - above
    for first in tl.range(0, size, _CHUNK, num_stages=3):
        chunk, places = _load_chunk(scores, size, first), first + tl.arange(0, _CHUNK)
        tied = (chunk == low).to(tl.int32)
        ties = tl.sum(tied)
        kept = chunk > tl.where(ties <= room, low - 1, low)
        if (room > 0) & (room < ties):
            kept |= (tied > 0) & (tl.cumsum(tied) <= room)
        tl.store(keep + places, kept, places < size)
        room -= ties


def keep_best(plan: Plan, scores: Tensor, count: int | Tensor, keep: Tensor) -> None:
    batch, heads, rows, columns = keep.shape
    launch(
        plan,
        _keep_best_kernel,
        batch * heads,
        scores,
        Stride(scores.stride(1)),
        keep,
        rows * columns,
        count,
        isinstance(count, Tensor),
        num_warps=16,
    )
