"""Fits centroids to a subtree's worth of tokens, and scores tokens against them."""

import triton
import triton.language as tl

from vidattn.variants.cluster import tree
from vidattn.variants.cluster.kernels.partition import halve, ranks_of

_FEATURES, _CENTROIDS, _SUBTREE, _LEAF = map(tl.constexpr, (tree.FEATURES, tree.CENTROIDS, tree.SUBTREE, tree.LEAF))
_LEVELS, _SQUARINGS, _SUBTREE_BITS = map(tl.constexpr, (tree.SUBTREE_LEVELS, tree.SQUARINGS, tree.SUBTREE_RANK_BITS))
_BLOCK_M = tl.constexpr(128)


@triton.jit
def _gather(features: tl.tensor, members: tl.tensor) -> tl.tensor:
    """Loads the features of these members, with 0 for an invalid one."""
    addresses = features + members.to(tl.int64)[:, None] * _FEATURES + tl.arange(0, _FEATURES)[None, :]
    return tl.load(addresses, (members >= 0)[:, None], other=0.0)


@triton.jit
def _main_direction(covariance: tl.tensor) -> tl.tensor:
    """Returns the longest row of a high power of the covariance, scaled so that its largest entry is 1."""
    rows, columns = tl.arange(0, _FEATURES)[:, None], tl.arange(0, _FEATURES)[None, :]
    power = covariance * (1.0 / tl.maximum(tl.max(tl.max(tl.abs(covariance), 1)), 1e-30))
    for _ in tl.static_range(_SQUARINGS):
        power = tl.dot(power.to(tl.float16), power.to(tl.float16))
    largest, row = tl.max(tl.sum(tl.where(rows == columns, power, 0.0), 1), 0, return_indices=True)
    return tl.sum(tl.where(columns == row, power, 0.0), 1) * (1.0 / tl.maximum(largest, 1e-30))


@triton.jit
def _rank_along_main_direction(features: tl.tensor, members: tl.tensor, ranks: tl.tensor, size: tl.tensor) -> None:
    """Stores the ranks of a node's tokens. All sums over tokens run on tensor cores, which spares the shuffles."""
    places, ones = tl.arange(0, _BLOCK_M), tl.full([_BLOCK_M, _FEATURES], 1.0, tl.float16)
    gram = tl.zeros([_FEATURES, _FEATURES], tl.float32)
    by_row, by_column, counts = gram, gram, tl.zeros([_BLOCK_M], tl.int32)
    for first in range(0, size, _BLOCK_M):
        tokens = tl.load(members + first + places, places < size, other=-1)
        x = _gather(features, tokens)
        gram, by_row, by_column = tl.dot(x.T, x, gram), tl.dot(x.T, ones, by_row), tl.dot(ones.T, x, by_column)
        counts += (tokens >= 0).to(tl.int32)
    means = by_row * (1.0 / tl.maximum(tl.sum(counts), 1))
    direction = _main_direction(gram - means * by_column)
    centre = tl.sum(tl.max(means, 1) * direction)
    for first in range(0, size, _BLOCK_M):
        tokens = tl.load(members + first + places, places < size, other=-1)
        scores = tl.sum(_gather(features, tokens) * direction[None, :], 1) - centre
        tl.store(ranks + first + places, ranks_of(scores, tokens >= 0, _SUBTREE_BITS), places < size)


@triton.jit
def _store_means(features: tl.tensor, members: tl.tensor, centroids: tl.tensor, biases: tl.tensor) -> None:
    """Stores the leaves' means and biases. With the bias added, a token's product is highest for the nearest mean."""
    leaves = tl.arange(0, _CENTROIDS)
    sums, counts = tl.zeros([_CENTROIDS, _FEATURES], tl.float32), tl.zeros([_CENTROIDS], tl.float32)
    # The leaves are innermost, so that a thread holds the tokens of one leaf and sums them alone.
    places = tl.arange(0, 8 * _CENTROIDS) % _CENTROIDS * _LEAF + tl.arange(0, 8 * _CENTROIDS) // _CENTROIDS
    for first in range(0, _LEAF, 8):
        tokens = tl.load(members + first + places)
        sums += tl.sum(_gather(features, tokens).to(tl.float32).reshape(8, _CENTROIDS, _FEATURES), 0)
        counts += tl.sum((tokens >= 0).to(tl.float32).reshape(8, _CENTROIDS), 0)
    means = (sums * (1.0 / tl.maximum(counts, 1.0))[:, None]).to(tl.float16)
    squares = tl.sum(means.to(tl.float32) * means.to(tl.float32), 1)
    tl.store(centroids + leaves[:, None] * _FEATURES + tl.arange(0, _FEATURES)[None, :], means)
    tl.store(biases + leaves, tl.where(counts > 0.0, -0.5 * squares, -4.0))  # An empty leaf is the farthest.


@triton.jit
def load_children(centroids: tl.tensor, biases: tl.tensor, node: tl.tensor, age: tl.tensor) -> tl.tuple:
    """Loads a node's centroids as columns, and their biases. They were fitted `age` levels above it.

    The children take turns of four columns, which puts each child's products in as few threads as can be.
    """
    columns, each = tl.arange(0, _CENTROIDS)[None, :], (_CENTROIDS // 2) >> age
    child, within = 2 * (node & ((1 << age) - 1)) + columns // 4 % 2, columns // 8 * 4 + columns % 4
    leaves = child * each + (within & (each - 1))
    return tl.load(centroids + leaves * _FEATURES + tl.arange(0, _FEATURES)[:, None]), tl.load(biases + leaves)


@triton.jit
def rank_by_preference(features: tl.tensor, members: tl.tensor, children: tl.tuple, bits: tl.constexpr) -> tl.tensor:
    """Ranks the members by how much nearer they are to a centroid of the right child than to one of the left."""
    products = tl.dot(_gather(features, members), children[0]) + children[1]
    best = tl.max(tl.max(products.reshape(members.shape[0], 2, 2, 4), 1), 2)
    return ranks_of(tl.sum(tl.where(tl.arange(0, 2)[None, :] == 0, -best, best), 1), members >= 0, bits)


@triton.jit
def fit(
    features: tl.tensor,
    members: tl.tensor,
    ranks: tl.tensor,
    centroids: tl.tensor,
    biases: tl.tensor,
    refine: tl.constexpr,
) -> None:
    """Halves a subtree's worth of `members` down to leaves, in place, and stores their centroids and biases.

    With `refine`, it then halves them again, by those centroids. One loop does both, to fit the instruction cache.
    """
    tl.debug_barrier()
    for step in range(2 * _LEVELS if refine else _LEVELS):
        level = tl.cast(step, tl.int32) % _LEVELS
        size, tile = tl.cast(_SUBTREE, tl.int32) >> level, tl.arange(0, _BLOCK_M)
        if refine and step >= _LEVELS:
            for first in range(0, _SUBTREE, tl.minimum(size, _BLOCK_M)):
                tokens = tl.load(members + first + tile, tile < size, other=-1)
                children = load_children(centroids, biases, first // size, level)
                own = rank_by_preference(features, tokens, children, _SUBTREE_BITS)
                tl.store(ranks + first + tile, own, tile < size)
        else:
            for first in range(0, _SUBTREE, size):
                _rank_along_main_direction(features, members + first, ranks + first, size)
        halve(members, ranks, level)
        if step == _LEVELS - 1:
            _store_means(features, members, centroids, biases)
            tl.debug_barrier()
