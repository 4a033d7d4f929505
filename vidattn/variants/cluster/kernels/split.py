"""The tree, with no sort: one launch for each level above the subtrees, and one for all levels within them.

Each program has one node. It moves tokens through global memory, with a barrier between a store and the next load.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import KernelConfig, kernel_config, launch
from vidattn.variants.cluster import tree
from vidattn.variants.cluster.tree import Trees

_FEATURES, _CENTROIDS, _SUBTREE = map(tl.constexpr, (tree.FEATURES, tree.CENTROIDS, tree.SUBTREE))
_LEVELS, _TURNS, _JITTER = map(tl.constexpr, (tree.SUBTREE_LEVELS, tree.NODE_TURNS, tree.JITTER))
_BITS, _SUBTREE_BITS = map(tl.constexpr, (tree.RANK_BITS, tree.SUBTREE_RANK_BITS))
_RANKS, _SUBTREE_RANKS = tl.constexpr(1 << tree.RANK_BITS), tl.constexpr(1 << tree.SUBTREE_RANK_BITS)
_OVERSHOOT, _SCORE_SCALE = map(tl.constexpr, (tree.OVERSHOOT, tree.SCORE_SCALE))


class _Side(NamedTuple):
    features: Any
    members: Any  # as the last level left them
    spare: Any  # for the next level's members
    ranks: Any  # int16, one for each member
    centroids: Any  # fp16 [rows, subtrees, centroids, features]: a node's are those of its first subtree
    biases: Any  # fp32, one for each centroid
    order: Any
    subtrees: int  # of each row
    start: int
    tokens: int
    length: int
    video_slots: int
    slots: int


@triton.jit
def _choose_side(queries: _Side, keys: _Side, query_programs: tl.tensor) -> tuple[_Side, tl.tensor]:
    """Returns the program's side, and its number within that side."""
    program = tl.program_id(0)
    if program < query_programs:
        side = queries
    else:
        side, program = keys, program - query_programs
    return side, program


@triton.jit
def _gather(features: tl.tensor, members: tl.tensor) -> tl.tensor:
    """Loads the features of these members, with 0 for an invalid one."""
    addresses = features + members.to(tl.int64)[:, None] * _FEATURES + tl.arange(0, _FEATURES)[None, :]
    return tl.load(addresses, (members >= 0)[:, None], other=0.0)


@triton.jit
def _ranks(scores: tl.tensor, valid: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Returns integers in the order of the scores. The last rank is for invalid tokens."""
    pattern = scores.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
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
    """Moves the lower half by rank of each node of a subtree to the node's front."""
    size: tl.constexpr = _SUBTREE // nodes
    firsts, places = tl.arange(0, nodes)[:, None] * size, tl.arange(0, size)[None, :]
    tl.debug_barrier()
    rank, tokens = tl.load(ranks + firsts + places).to(tl.int32), tl.load(members + firsts + places)
    # The highest limit with no more than half the ranks below it. Ties at the limit fill the room that remains.
    limit, room = tl.zeros([nodes, 1], tl.int32), tl.full([nodes, 1], size // 2, tl.int32)
    for bit in tl.static_range(_SUBTREE_BITS):
        trial = limit + (_SUBTREE_RANKS >> (bit + 1))
        free = size // 2 - tl.sum((rank < trial).to(tl.int32), 1)[:, None]
        limit, room = tl.where(free >= 0, trial, limit), tl.where(free >= 0, free, room)
    destinations, _ = _destinations(rank, places, limit, room, size // 2, (0, 0))
    tl.debug_barrier()
    tl.store(members + firsts + destinations, tokens)
    tl.debug_barrier()


@triton.jit
def _interleaved(nodes: tl.constexpr) -> tl.tensor:
    """Returns a subtree's places with the nodes innermost, so that a thread holds the tokens of one node."""
    return tl.arange(0, _SUBTREE) % nodes * (_SUBTREE // nodes) + tl.arange(0, _SUBTREE) // nodes


@triton.jit
def _load_nodes(features: tl.tensor, members: tl.tensor, nodes: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a subtree's features as [tokens of a node, nodes, features], 1 for each valid token, and their counts."""
    tokens = tl.load(members + _interleaved(nodes))
    x = _gather(features, tokens).to(tl.float32).reshape(_SUBTREE // nodes, nodes, _FEATURES)
    valid = (tokens >= 0).to(tl.float32).reshape(_SUBTREE // nodes, nodes)
    return x, valid, tl.sum(valid, 0)[:, None]


@triton.jit
def _rank_along_main_directions(features: tl.tensor, members: tl.tensor, ranks: tl.tensor, nodes: tl.constexpr) -> None:
    """Stores each token's rank along its node's main direction, which is sought from the node's farthest token."""
    x, valid, counts = _load_nodes(features, members, nodes)
    x -= valid[:, :, None] * (tl.sum(x, 0) * (1.0 / tl.maximum(counts, 1.0)))[None, :, :]
    along = (tl.arange(0, _SUBTREE // nodes)[:, None] == tl.argmax(tl.sum(x * x, 2), 0)[None, :]).to(tl.float32)
    last = tl.zeros([nodes, _FEATURES], tl.float32)
    for _ in range(_TURNS + 1):
        sums = tl.sum(x * (along > 0.0).to(tl.float32)[:, :, None], 0)
        along, last = tl.sum(x * (sums - last * _OVERSHOOT)[None, :, :], 2), sums
    tl.store(ranks + _interleaved(nodes), _ranks(along, valid > 0.0, _SUBTREE_BITS).reshape(_SUBTREE))


@triton.jit
def _fit(features: tl.tensor, members: tl.tensor, ranks: tl.tensor, centroids: tl.tensor, biases: tl.tensor) -> None:
    """Halves a subtree's worth of `members` down to leaves, in place, and stores the leaves' means.

    With its bias added, a token's product with a centroid is highest for the nearest. An empty leaf's is the lowest.
    """
    tl.debug_barrier()
    for level in tl.static_range(_LEVELS):
        _rank_along_main_directions(features, members, ranks, 1 << level)
        _halve(members, ranks, 1 << level)
    x, _, counts = _load_nodes(features, members, _CENTROIDS)
    leaves, means = tl.arange(0, _CENTROIDS)[:, None], (tl.sum(x, 0) * (1.0 / tl.maximum(counts, 1.0))).to(tl.float16)
    squares = tl.sum(means.to(tl.float32) * means.to(tl.float32), 1)[:, None]
    tl.store(centroids + leaves * _FEATURES + tl.arange(0, _FEATURES)[None, :], means)
    tl.store(biases + leaves, tl.where(counts > 0.0, -0.5 * squares, -4.0))
    tl.debug_barrier()


@triton.jit
def _load_fit(centroids: tl.tensor, biases: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads the centroids and their biases, with one column for each."""
    leaves = tl.arange(0, _CENTROIDS)[None, :]
    return tl.load(centroids + leaves * _FEATURES + tl.arange(0, _FEATURES)[:, None]), tl.load(biases + leaves)


@triton.jit
def _preferences(x: tl.tensor, fit: tl.tuple, node: tl.tensor, age: tl.tensor) -> tl.tensor:
    """Returns how much nearer each token is to the centroids of its node's right child than to those of the left.

    The centroids were fitted `age` levels above, and `node` counts from there.
    """
    children = (tl.arange(0, _CENTROIDS) << (age + 1) >> _LEVELS)[None, :]
    products, biases = tl.dot(x, fit[0]), fit[1]
    left = tl.max(products + tl.where(children == 2 * node, biases, -float("inf")), 1)
    right = tl.max(products + tl.where(children == 2 * node + 1, biases, -float("inf")), 1)
    return (right - left) * _SCORE_SCALE


@triton.jit
def _locate(
    subtrees: tl.tensor, node: tl.tensor, level: tl.tensor, age: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the first subtrees of a node's row, of its ancestor `age` levels up and of itself, and its subtrees."""
    root = (node >> level).to(tl.int64) * subtrees
    ancestor, first = root, root
    for depth in range(level):
        half, turn = (subtrees + 1) // 2, (node >> (level - 1 - depth)) & 1
        first, subtrees = first + turn * half, tl.where(turn == 1, subtrees - half, half)
        ancestor = tl.where(depth < level - age, first, ancestor)
    return root, ancestor, first, subtrees


@triton.jit
def _fit_kernel(queries: _Side, keys: _Side, query_programs: tl.tensor, level: tl.tensor) -> None:
    """Fits a node's centroids to a sample of its tokens."""
    side, node = _choose_side(queries, keys, query_programs)
    root, _, first, subtrees = _locate(side.subtrees, node, level, 0)
    if subtrees > 1:
        draws, sample = tl.arange(0, _SUBTREE), side.spare + first * _SUBTREE
        places = first * _SUBTREE + draws * subtrees + draws * _JITTER % 0xFFF1 % subtrees
        tl.store(sample + draws, tl.load(side.members + places))
        centroids, biases = side.centroids + first * _CENTROIDS * _FEATURES, side.biases + first * _CENTROIDS
        _fit(side.features + root * _SUBTREE * _FEATURES, sample, side.ranks + first * _SUBTREE, centroids, biases)


@triton.jit
def _split_kernel(
    queries: _Side, keys: _Side, query_programs: tl.tensor, level: tl.tensor, age: tl.tensor, cfg: tl.constexpr
) -> None:
    """Ranks a node's tokens, finds the rank at which its children part, and moves the tokens to `spare`."""
    side, node = _choose_side(queries, keys, query_programs)
    root, fitted, first, subtrees = _locate(side.subtrees, node, level, age)
    features, ranks = side.features + root * _SUBTREE * _FEATURES, side.ranks + first * _SUBTREE
    source, target = side.members + first * _SUBTREE, side.spare + first * _SUBTREE
    count, left = subtrees * _SUBTREE, (subtrees + 1) // 2 * _SUBTREE
    if subtrees == 1:
        tl.store(target + tl.arange(0, _SUBTREE), tl.load(source + tl.arange(0, _SUBTREE)))
    elif subtrees > 1:
        fit = _load_fit(side.centroids + fitted * _CENTROIDS * _FEATURES, side.biases + fitted * _CENTROIDS)
        for start in tl.range(0, count, cfg.BLOCK_M, num_stages=cfg.STAGES):
            tile = start + tl.arange(0, cfg.BLOCK_M)
            members = tl.load(source + tile, tile < count, other=0)
            scores = _preferences(_gather(features, members), fit, node & ((1 << age) - 1), age)
            tl.store(ranks + tile, _ranks(scores, members >= 0, _BITS), tile < count)
        tl.debug_barrier()

        limit, room, step = count * 0, left, count * 0 + _RANKS
        for _ in range(_BITS):
            step //= 2
            trial, below = limit + step, tl.zeros([cfg.BLOCK_N], tl.int32)
            for start in range(0, count, cfg.BLOCK_N):
                run = start + tl.arange(0, cfg.BLOCK_N)
                below += (tl.load(ranks + run, run < count, other=_RANKS) < trial).to(tl.int32)
            free = left - tl.sum(below)
            limit, room = tl.where(free >= 0, trial, limit), tl.where(free >= 0, free, room)

        lower, ties = count * 0, count * 0
        for start in range(0, count, cfg.BLOCK_N):
            places = start + tl.arange(0, cfg.BLOCK_N)[None, :]
            rank = tl.load(ranks + places, places < count, other=_RANKS)
            tokens = tl.load(source + places, places < count)
            destinations, marks = _destinations(rank, places, limit, room, left, (lower, ties))
            tl.store(target + destinations, tokens, places < count)
            total = tl.sum(marks)
            lower, ties = lower + (total & 0xFFFF), ties + (total >> 16)


@triton.jit
def _subtree_kernel(queries: _Side, keys: _Side, query_programs: tl.tensor) -> None:
    side, program = _choose_side(queries, keys, query_programs)
    subtree, row, first = (
        program.to(tl.int64),
        (program // side.subtrees).to(tl.int64),
        program % side.subtrees * _SUBTREE,
    )
    features, order = side.features + row * side.subtrees * _SUBTREE * _FEATURES, side.order + row * side.slots
    members, ranks = side.members + subtree * _SUBTREE, side.ranks + subtree * _SUBTREE
    centroids, biases = side.centroids + subtree * _CENTROIDS * _FEATURES, side.biases + subtree * _CENTROIDS
    places = tl.arange(0, _SUBTREE)

    _fit(features, members, ranks, centroids, biases)
    fit = _load_fit(centroids, biases)
    for level in tl.static_range(_LEVELS):
        own, nodes = tl.load(members + places), places[:, None] // (_SUBTREE >> level)
        scores = _preferences(_gather(features, own), fit, nodes, level)
        tl.store(ranks + places, _ranks(scores, own >= 0, _SUBTREE_BITS))
        _halve(members, ranks, 1 << level)
    own = tl.load(members + places)
    tl.store(order + first + places, side.start + tl.maximum(own, -1 - own), first + places < side.tokens)

    # A row's programs share out the slots after the video's tokens: holes, the context, and holes again.
    for start in range(side.tokens + first, side.slots, side.subtrees * _SUBTREE):
        context = start + places - side.video_slots
        tokens = tl.where(context < side.start, context, context + side.tokens)
        tokens = tl.where((context >= 0) & (tokens < side.length), tokens, -1)
        tl.store(order + start + places, tokens, start + places < side.slots)


def _side(plan: Plan, trees: Trees) -> _Side:
    features, members, order, runs = trees
    subtrees, video_slots = members.shape[1] // tree.SUBTREE, runs.video_blocks * runs.block
    spare, ranks = plan.empty_like(members), plan.empty(members.shape, torch.int16)
    centroids = plan.empty((len(members), subtrees, tree.CENTROIDS, tree.FEATURES), torch.float16)
    biases = plan.empty(centroids.shape[:3], torch.float32)
    sizes = subtrees, runs.grid.start, runs.grid.tokens, runs.length, video_slots, runs.slots
    return _Side(features, members, spare, ranks, centroids, biases, order, *sizes)


def _split_settings(tokens: int, nodes: int) -> tuple[KernelConfig, int]:
    """Returns the config and the warps for a level: wide programs for a few large nodes, and narrow ones for many."""
    architecture = gpu.architecture()
    if gpu.is_amd(architecture):
        return kernel_config(BLOCK_M=256, BLOCK_N=1024, STAGES=1), 4
    if tokens > 24 * nodes:
        return kernel_config(BLOCK_M=1024, BLOCK_N=4096, STAGES=5 if architecture == "sm90" else 3), 16
    return kernel_config(BLOCK_M=256, BLOCK_N=1024, STAGES=2), 4


def split(plan: Plan, queries: Trees, keys: Trees) -> None:
    sides, rows = [_side(plan, queries), _side(plan, keys)], (len(queries.order), len(keys.order))
    tokens = max(side.subtrees for side in sides) * tree.SUBTREE
    for level, age in enumerate(tree.ages_by_level(tokens)):
        nodes, query_nodes = sum(rows) << level, rows[0] << level
        if age == 0:
            launch(plan, _fit_kernel, nodes, *sides, query_nodes, level)
        cfg, warps = _split_settings(tokens >> level, nodes)
        launch(plan, _split_kernel, nodes, *sides, query_nodes, level, age, cfg, num_warps=warps)
        sides = [side._replace(members=side.spare, spare=side.members) for side in sides]
    programs = [count * side.subtrees for count, side in zip(rows, sides, strict=True)]
    registers = {} if gpu.is_amd(gpu.architecture()) else {"maxnreg": 128}
    launch(plan, _subtree_kernel, sum(programs), *sides, programs[0], **registers)
