"""Spends a head's budget on its best pairs of blocks, whichever query blocks they belong to.

It is a radix select on a score's two digits, its exponent and its mantissa. A head is cut into parts, one for each
program. Two launches count the digits, and a third marks the pairs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import Stride, launch
from vidattn.core import settings
from vidattn.core.order import cdiv
from vidattn.variants.cluster.centroids import NEVER, SCORE_CHUNK

_NEVER, _CHUNK = map(tl.constexpr, (NEVER, SCORE_CHUNK))
_EXPONENTS, _MANTISSAS = tl.constexpr(256), tl.constexpr(128)
_PROGRAMS = 512  # about as many as a large GPU runs at one time
_MAX_PARTS = tl.constexpr(_PROGRAMS)


class _BudgetArguments(NamedTuple):
    scores: Any
    stride: int  # of a head
    size: int
    parts: int
    part_chunks: int
    pairs: int  # to keep
    head_pairs: Any  # one for each head, in place of `pairs`, or None
    totals: Any  # int64, zeroed: each head's counts of exponents, then of mantissas within the lowest one to keep
    mantissas: Any  # each part's own histogram of those


class _ScorePart(NamedTuple):
    head: Any
    number: Any
    first: Any  # within the head
    size: Any
    scores: Any


@triton.jit
def load_chunk(scores: tl.tensor, size: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Loads whole vectors, which may reach into the padding after a head's scores."""
    places = first + tl.arange(0, _CHUNK)
    return tl.where(places < size, tl.load(scores + places), _NEVER).to(tl.int32)


@triton.jit
def _own_part(budget: _BudgetArguments) -> _ScorePart:
    head, number = (tl.program_id(0) // budget.parts).to(tl.int64), tl.program_id(0) % budget.parts
    first = (number * budget.part_chunks).to(tl.int64) * _CHUNK
    size = tl.minimum(budget.size - first, budget.part_chunks * _CHUNK).to(tl.int32)
    return _ScorePart(head, number, first, size, budget.scores + head * budget.stride + first)


@triton.jit
def _totals(budget: _BudgetArguments, part: _ScorePart, first: tl.constexpr, bins: tl.constexpr) -> tl.tensor:
    return budget.totals + part.head * (_EXPONENTS + _MANTISSAS) + first + tl.arange(0, bins)


@triton.jit
def _choose_digit(histogram: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the digit of the score of rank `wanted`, and its rank within that digit."""
    digits, above = tl.arange(0, histogram.shape[0]), tl.sum(histogram) - tl.cumsum(histogram)
    digit = tl.min(tl.where(above < wanted, digits, tl.max(digits)))
    return digit, wanted - tl.sum(tl.where(digits > digit, histogram, 0))


@triton.jit
def _choose_exponent(budget: _BudgetArguments, part: _ScorePart) -> tuple[tl.tensor, tl.tensor]:
    wanted = budget.pairs if budget.head_pairs is None else tl.load(budget.head_pairs + part.head)
    return _choose_digit(tl.load(_totals(budget, part, 0, _EXPONENTS)), wanted)


@triton.jit
def _count_exponents_kernel(budget: _BudgetArguments) -> None:
    part, counts = _own_part(budget), tl.zeros([_EXPONENTS], tl.int32)
    for first in range(0, part.size, _CHUNK):
        counts += tl.histogram(load_chunk(part.scores, part.size, first) >> 7, _EXPONENTS)
    tl.atomic_add(_totals(budget, part, 0, _EXPONENTS), counts.to(tl.int64), counts > 0, sem="relaxed")


@triton.jit
def _count_mantissas_kernel(budget: _BudgetArguments) -> None:
    part, counts = _own_part(budget), tl.zeros([_MANTISSAS], tl.int32)
    exponent = _choose_exponent(budget, part)[0]
    for first in range(0, part.size, _CHUNK):
        chunk = load_chunk(part.scores, part.size, first)
        counts += tl.histogram(chunk & (_MANTISSAS - 1), _MANTISSAS, chunk >> 7 == exponent)
    tl.store(budget.mantissas + tl.program_id(0) * _MANTISSAS + tl.arange(0, _MANTISSAS), counts)
    tl.atomic_add(_totals(budget, part, _EXPONENTS, _MANTISSAS), counts.to(tl.int64), counts > 0, sem="relaxed")


@triton.jit
def _keep_best_kernel(budget: _BudgetArguments, keep: tl.tensor) -> None:
    part = _own_part(budget)
    exponent, wanted = _choose_exponent(budget, part)
    mantissa, wanted = _choose_digit(tl.load(_totals(budget, part, _EXPONENTS, _MANTISSAS)), wanted)
    parts = tl.arange(0, _MAX_PARTS)
    ties_by_part = budget.mantissas + (part.head * budget.parts + parts) * _MANTISSAS + mantissa
    earlier = tl.sum(tl.load(ties_by_part, parts < part.number, other=0).to(tl.int64))
    limit = exponent * _MANTISSAS + mantissa
    room = tl.where(limit == _NEVER, 0, wanted - earlier)  # for scores that equal the limit
    for first in range(0, part.size, _CHUNK):
        chunk = load_chunk(part.scores, part.size, first)
        tied, places = (chunk == limit).to(tl.int32), first + tl.arange(0, _CHUNK)
        ties = tl.sum(tied)
        kept = chunk > tl.where(ties <= room, limit - 1, limit)
        if (room > 0) & (room < ties):
            kept |= (tied > 0) & (tl.cumsum(tied) <= room)
        tl.store(keep + part.head * budget.size + part.first + places, kept, places < part.size)
        room -= ties


def head_stride(scores: Tensor) -> Stride:
    """Returns the distance from one head's scores to the next one's, which with one head is the next sample's."""
    return Stride(scores.stride(1 if scores.shape[1] > 1 else 0))


def keep_best(plan: Plan, scores: Tensor, count: int | Tensor, keep: Tensor) -> None:
    heads, size = keep.shape[:2].numel(), keep.shape[2:].numel()
    chunks = cdiv(size, SCORE_CHUNK)
    part_chunks = cdiv(chunks, max(1, min(settings.current().table_size or _PROGRAMS, _PROGRAMS) // heads))
    parts = cdiv(chunks, part_chunks)
    totals = plan.zeros((heads, _EXPONENTS.value + _MANTISSAS.value), torch.int64)
    mantissas = plan.empty((heads, parts, _MANTISSAS.value), torch.int32)
    pairs, head_pairs = (0, count) if isinstance(count, Tensor) else (count, None)
    budget = _BudgetArguments(
        scores, head_stride(scores), size, parts, part_chunks, pairs, head_pairs, totals, mantissas
    )
    launch(plan, _count_exponents_kernel, heads * parts, budget, num_warps=8)
    launch(plan, _count_mantissas_kernel, heads * parts, budget, num_warps=8)
    launch(plan, _keep_best_kernel, heads * parts, budget, keep, num_warps=8)
