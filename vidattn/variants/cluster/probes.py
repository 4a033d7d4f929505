"""The records with which `max_error` is measured, which both back ends fill. `bound.py` gives the method."""

from typing import NamedTuple

from torch import Tensor

from vidattn.core.layouts import Blocks
from vidattn.core.order import cdiv
from vidattn.variants.cluster.centroids import Centroids

PROBES = 1024  # for each head
PROBE_TILE = 128  # The probes of each part of the channels are a multiple of this.
CHANNELS = 32  # of the output, that one probe measures. So few leave room in registers for a sum at each level.
UNIT = 256  # Chances are integers, whose running sum is the same in every run.

# The share of the video's pairs that each level keeps, in parts of the last, which is dense attention.
LADDER = (4, 11, 26, 52, 96, 160, 224, 256)
SCORE_SAMPLE = 4096  # of a head's scores, from which the levels' limits are taken


class ProbeQueries(NamedTuple):
    """A weighted sample of each head's queries. Each field is [B, H, draws, parts], by the channels measured."""

    slots: Tensor  # int32, in the order of the queries
    weights: Tensor  # fp32: in proportion to the rows that each stands for, and 0 if the head has no valid query


class Levels(NamedTuple):
    """Each head's trial budgets. Each field is [B, H, levels]."""

    limits: Tensor  # int32: the lowest score that is kept
    counts: Tensor  # int64: the pairs that reach it


class BudgetTrial(NamedTuple):
    """A call whose budget is still open."""

    q: Tensor
    k: Tensor  # [B, Hk, slots or more, D], with zeros in invalid slots
    v: Tensor
    centroids: Centroids
    scores: Tensor  # int16 [B, H, query blocks, key blocks]
    layout: Blocks  # Its `keep` is not yet filled.


class ErrorTarget(NamedTuple):
    """What a head's count of pairs must meet."""

    max_error: float
    least: int  # pairs, with those of the context
    context: int  # pairs


def probe_shape(tokens: int, value_size: int) -> tuple[int, int]:
    """Returns the draws for each part of the channels, and the parts. A short video needs fewer draws."""
    parts = cdiv(value_size, CHANNELS)
    return cdiv(min(tokens, PROBES // parts), PROBE_TILE) * PROBE_TILE, parts
