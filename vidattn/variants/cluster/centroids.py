"""The records of `cluster`'s centroids, which both back ends fill. docs/cluster.md gives the formulas.

Weighting a group's keys by the head's mean query follows Spark-Attn (2026), and choosing blocks by the error that a
centroid would make follows SVG-EAR (2026).
"""

from typing import NamedTuple

from torch import Tensor

from vidattn.core.permutation import Occupancy

KEY_BLOCK = 64  # Keys are kept or skipped in runs of so many: two groups.
QUERY_SAMPLE = 128  # of each head, for the mean query
OUTLIER_RATIO = 8.0  # A drawn query is dropped if its norm is over so many times the geometric mean.
VARIANCE_FLOOR = 1e-12  # Where the sample shows no spread at all, a group's risk goes by that of its keys.
VALUE_FLOOR = 1 / 64  # of |v|^2: a group whose values are all alike still gets a wrong share of the softmax.

# A score is the upper half of a positive float's bits. These three mark the pairs that are never, last and always kept.
NEVER, LAST, ALWAYS = 0, 1, 2**15 - 1
SCORE_CHUNK = 8192  # Each head's scores are padded to a multiple of this.


class MeanQuery(NamedTuple):
    """The query heads that share a key head share one. All fields are fp32."""

    mean: Tensor  # [B, Hk, D]
    variance: Tensor  # [B, Hk, D]
    shares: Tensor  # [B, H, draws]: what each drawn query weighs in the mean


class Centroids(NamedTuple):
    """Each group of keys as one key, one value and a bias on its logit."""

    k: Tensor  # [B, Hk, groups or more, D]. Rows past the groups get zeros
    v: Tensor
    bias: Tensor  # fp32 [B, Hk, groups]: the entropy of the group's weights, or -inf if it is empty
    risk: Tensor  # fp32 [B, Hk, groups]: the error to expect of the centroid, for each unit of attention that it gets


class Keys(NamedTuple):
    """Keys and values, in the tokens' order and in blocks."""

    k: Tensor  # [B, S, Hk, D]
    v: Tensor
    order: Tensor  # int32 [B, Hk, slots]
    occupancy: Occupancy
    k_rows: Tensor | None  # [B, Hk, slots or more, D], with zeros in invalid slots
    v_rows: Tensor | None
