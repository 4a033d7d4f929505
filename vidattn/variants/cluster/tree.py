"""The shape of the tree that orders tokens by content, which both back ends follow.

Tokens are halved again and again, into subtrees of 512 and then groups of 32, so one tree serves every block size. A
node fits 16 centroids to a sample of its tokens, by halving the sample along its main directions. Its left child takes
the tokens that most prefer a left centroid to a right one. The same centroids serve up to three levels, each subtree
fits its own, and nothing is sorted. Masked keys go last, in self-attention with their queries, and so do tokens that
are not finite.
"""

from typing import NamedTuple

from torch import Tensor

from vidattn.core.order import SerpentineOrder, cdiv

COVARIANCE_SAMPLE = 1024  # tokens, shared out among the heads that share a covariance
MEAN_SAMPLE = 64  # of those, for a head's mean
FEATURES = 16  # directions in which tokens are compared
MAP_TURNS = 4  # of the subspace iteration that finds those directions
MIN_PIVOT = 1e-5  # A direction is dropped if the earlier ones leave less than this share of its variance.
SQUEEZE = 4.0  # Features grow linearly up to about this multiple of the typical squared length, and then level off.

# The tokens are padded to whole subtrees. Every block size divides a subtree, so one tree serves them all.
LEAF, SUBTREE_LEVELS = 32, 4
CENTROIDS = 1 << SUBTREE_LEVELS
SUBTREE = LEAF * CENTROIDS
SQUARINGS = 3  # of a node's covariance, to find its main direction. More would overflow fp16.
LEVELS_PER_FIT = 3  # Above the subtrees, so many levels split by the same centroids.
JITTER = 40503  # A sample takes one token from each of its equal ranges, placed by a hash with this factor.

# A token's rank is the leading bits of its score in fp16, which are finest near 0, where the median is expected.
RANK_BITS, SUBTREE_RANK_BITS = 10, 8
SCORE_SCALE = 256.0  # keeps small differences of squared distances within fp16's range


class Leaves(NamedTuple):
    """The tree's leaves, each a group of tokens."""

    means: Tensor  # [B, H, leaves, D], in the tokens' dtype
    sizes: Tensor  # int32 [B, H, leaves]: the valid tokens of each


class Side(NamedTuple):
    """The video's queries, or its keys."""

    x: Tensor  # [B, tokens, H, D]
    mask: Tensor | None  # bool [B, tokens]
    drawn: Tensor  # int64, a multiple of MEAN_SAMPLE: the tokens that the moments are taken from
    means: Tensor  # fp32 [B, H, D]
    spreads: Tensor  # fp32 [B, H]: the geometric mean of the tokens' squared distances from their mean


class Trees(NamedTuple):
    """The trees of one side, one for each sample and head.

    Their tokens are padded to whole subtrees. Padding is invalid, and so is a token that is masked or not finite.
    """

    features: Tensor  # fp16 [B * H, padded tokens, FEATURES]: 0 for an invalid token
    members: Tensor  # int32 [B * H, padded tokens]: each token's number n, or ~n if it is invalid
    order: Tensor  # int32 [B * H, slots]
    runs: SerpentineOrder
    is_local: Tensor | None = None  # bool [B * Hk]: the key heads whose trees are passed over for
    path: Tensor | None = None  # this order, int32 [video tokens or more], which counts from the video's start


def ages_by_level(tokens: int) -> list[int]:
    """Returns, for each level above the subtrees, how many levels earlier its centroids were fitted."""
    levels = (cdiv(tokens, SUBTREE) - 1).bit_length()
    return [min(level, (level - levels) % LEVELS_PER_FIT) for level in range(levels)]
