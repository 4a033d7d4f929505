"""The variants that the tuner chooses among, and its defaults."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vidattn.config.build import build_at
from vidattn.config.errors import Place, show
from vidattn.config.rules import load
from vidattn.config.writer import plain_variant
from vidattn.core.selection import Selection

DEFAULT_BUDGET = 0.01
# Error falls faster than the kept share grows, so with coarser steps a mix loses to the uniform config between them.
DEFAULTS: tuple[Mapping[str, Any], ...] = tuple(
    {**load("auto").rules[0].attention, "sparsity": 1 - kept / 32} for kept in (16, 12, 8, 6, 4, 3, 2)
)


class Candidate(NamedTuple):
    """`kept` is the share of blocks that `sparsity` asks for, and NaN for a variant that sets it otherwise."""

    attention: Mapping[str, Any]
    kept: float


DENSE = Candidate({"type": "dense"}, 1.0)


def as_candidates(given: Sequence[Mapping[str, Any]] | None) -> tuple[Candidate, ...]:
    """Checks the candidates, and returns dense attention and then the others, each once."""
    given = DEFAULTS if given is None else given
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise TypeError(f"candidates must be a list of mappings such as {{'type': 'bsa'}}, got {show(given)}")
    candidates = [DENSE]
    for position, attention in enumerate(given):
        candidate = _candidate(attention, Place("candidates") / position)
        if all(candidate.attention != other.attention for other in candidates):
            candidates.append(candidate)
    if len(candidates) == 1:
        raise ValueError(f"candidates must hold a variant other than dense, got {show(given)}")
    return tuple(candidates)


def _candidate(attention: Any, place: Place) -> Candidate:
    variant, plain = build_at(attention, place), plain_variant(attention, place)
    selection = getattr(variant, "selection", None) if getattr(variant, "max_error", None) is None else None
    if isinstance(selection, Selection) and selection.sparsity is not None and selection.cdf_threshold is None:
        return Candidate(plain, 1 - selection.sparsity)
    return Candidate(plain, math.nan)
