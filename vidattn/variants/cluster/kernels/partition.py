"""Moves the tokens of low rank to the front of their node, with no sort. Both parts keep their order.

Tokens move through global memory, with a barrier between a store and the next load.
"""

import triton
import triton.language as tl

from vidattn.variants.cluster import tree

_SUBTREE, _BITS, _SUBTREE_BITS = map(tl.constexpr, (tree.SUBTREE, tree.RANK_BITS, tree.SUBTREE_RANK_BITS))
_RANKS, _SUBTREE_RANKS = tl.constexpr(1 << tree.RANK_BITS), tl.constexpr(1 << tree.SUBTREE_RANK_BITS)
_LEVELS, _SCORE_SCALE = tl.constexpr(tree.SUBTREE_LEVELS), tl.constexpr(tree.SCORE_SCALE)


@triton.jit
def ranks_of(scores: tl.tensor, valid: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Returns integers in the order of the scores. The last rank is for invalid tokens."""
    pattern = (scores * _SCORE_SCALE).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    ordered = tl.where(valid, tl.where(pattern < 0, -1 - pattern, pattern + 0x8000), 0xFFFF)
    return (ordered >> (16 - bits)).to(tl.int16)


@triton.jit
def _destinations(
    ranks: tl.tensor, places: tl.tensor, limit: tl.tensor, room: tl.tensor, left: tl.tensor, earlier: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Returns where tokens [nodes, N] go, and marks that count those below the limit and, from bit 16, those at it.

    The former go left, and so do the first `room` of the latter. `earlier` counts both in the tiles before this one.
    """
    marks = (ranks < limit).to(tl.int32) + ((ranks == limit).to(tl.int32) << 16)
    sums = tl.cumsum(marks, 1)
    tied = earlier[1] + (sums >> 16)
    gone_left = earlier[0] + (sums & 0xFFFF) + tl.minimum(tied, room)
    goes_left = (ranks < limit) | ((ranks == limit) & (tied <= room))
    return tl.where(goes_left, gone_left - 1, left + places - gone_left), marks


@triton.jit
def _halve(members: tl.tensor, ranks: tl.tensor, nodes: tl.constexpr) -> None:
    size: tl.constexpr = _SUBTREE // nodes
    firsts, places = tl.arange(0, nodes)[:, None] * size, tl.arange(0, size)[None, :]
    tl.debug_barrier()
    rank, tokens = tl.load(ranks + firsts + places).to(tl.int32), tl.load(members + firsts + places)
    # The highest limit with no more than half the ranks below it. Ties at the limit fill the room that remains.
    limit, room = tl.zeros([nodes, 1], tl.int32), tl.full([nodes, 1], size // 2, tl.int32)
    for bit in range(_SUBTREE_BITS):
        trial = limit + (_SUBTREE_RANKS >> (bit + 1))
        free = size // 2 - tl.sum((rank < trial).to(tl.int32), 1)[:, None]
        limit, room = tl.where(free >= 0, trial, limit), tl.where(free >= 0, free, room)
    destinations, _ = _destinations(rank, places, limit, room, size // 2, (0, 0))
    tl.debug_barrier()
    tl.store(members + firsts + destinations, tokens)
    tl.debug_barrier()


@triton.jit
def halve(members: tl.tensor, ranks: tl.tensor, level: tl.tensor) -> None:
    """Moves the lower half by rank of each node at this level of a subtree to the node's front."""
    for own in tl.static_range(_LEVELS):
        if level == own:
            _halve(members, ranks, 1 << own)


@triton.jit
def partition(
    source: tl.tensor, target: tl.tensor, ranks: tl.tensor, count: tl.tensor, left: tl.tensor, block: tl.constexpr
) -> None:
    """Copies a node of any size to `target`, with its `left` tokens of the lowest ranks first."""
    limit, room, step = count * 0, left, count * 0 + _RANKS
    for _ in range(_BITS):
        step //= 2
        trial, below = limit + step, tl.zeros([block], tl.int32)
        for start in range(0, count, block):
            run = start + tl.arange(0, block)
            below += (tl.load(ranks + run, run < count, other=_RANKS) < trial).to(tl.int32)
        free = left - tl.sum(below)
        limit, room = tl.where(free >= 0, trial, limit), tl.where(free >= 0, free, room)

    lower, ties = count * 0, count * 0
    for start in range(0, count, block):
        places = start + tl.arange(0, block)[None, :]
        rank = tl.load(ranks + places, places < count, other=_RANKS)
        tokens = tl.load(source + places, places < count)
        destinations, marks = _destinations(rank, places, limit, room, left, (lower, ties))
        tl.store(target + destinations, tokens, places < count)
        total = tl.sum(marks)
        lower, ties = lower + (total & 0xFFFF), ties + (total >> 16)
