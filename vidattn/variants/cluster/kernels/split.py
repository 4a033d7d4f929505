"""The tree: one or two launches for each level above the subtrees, and one for all levels within them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.variants.cluster import tree
from vidattn.variants.cluster.kernels.fit import fit, load_children, rank_by_preference
from vidattn.variants.cluster.kernels.partition import partition
from vidattn.variants.cluster.tree import Trees

_FEATURES, _CENTROIDS, _SUBTREE = map(tl.constexpr, (tree.FEATURES, tree.CENTROIDS, tree.SUBTREE))
_BITS, _JITTER = tl.constexpr(tree.RANK_BITS), tl.constexpr(tree.JITTER)
_TOKENS_TO_NODES = 24  # A level is ranked in a launch of its own if a node's tokens exceed this multiple of the nodes.


class _TreeArguments(NamedTuple):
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


class _ByPosition(NamedTuple):
    is_local: Any
    query_path: Any
    key_path: Any
    group: int  # query heads for each key head


@triton.jit
def _choose_side(
    queries: _TreeArguments, keys: _TreeArguments, query_programs: tl.tensor
) -> tuple[_TreeArguments, tl.tensor]:
    """Returns the program's side, and its number within that side."""
    program = tl.program_id(0)
    if program < query_programs:
        side = queries
    else:
        side, program = keys, program - query_programs
    return side, program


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
def _fit_kernel(queries: _TreeArguments, keys: _TreeArguments, query_programs: tl.tensor, level: tl.tensor) -> None:
    """Fits a node's centroids to a sample of its tokens."""
    side, node = _choose_side(queries, keys, query_programs)
    root, _, first, subtrees = _locate(side.subtrees, node, level, 0)
    if subtrees > 1:
        draws, sample = tl.arange(0, _SUBTREE), side.spare + first * _SUBTREE
        places = first * _SUBTREE + draws * subtrees + draws * _JITTER % 0xFFF1 % subtrees
        tl.store(sample + draws, tl.load(side.members + places))
        centroids, biases = side.centroids + first * _CENTROIDS * _FEATURES, side.biases + first * _CENTROIDS
        features, ranks = side.features + root * _SUBTREE * _FEATURES, side.ranks + first * _SUBTREE
        fit(features, sample, ranks, centroids, biases, refine=False)


@triton.jit
def _children(side: _TreeArguments, fitted: tl.tensor, node: tl.tensor, age: tl.tensor) -> tl.tuple:
    """Loads a node's centroids from those that are stored at the subtree `fitted`."""
    return load_children(side.centroids + fitted * _CENTROIDS * _FEATURES, side.biases + fitted * _CENTROIDS, node, age)


@triton.jit
def _rank_kernel(
    queries: _TreeArguments, keys: _TreeArguments, query_programs: tl.tensor, level: tl.tensor, age: tl.tensor
) -> None:
    """Ranks a subtree's worth of tokens, for a level with too few nodes to fill the GPU."""
    side, subtree = _choose_side(queries, keys, query_programs)
    places = subtree.to(tl.int64) * _SUBTREE + tl.arange(0, _SUBTREE)
    members, node = tl.load(side.members + places), subtree // side.subtrees
    within, subtrees = subtree % side.subtrees, side.subtrees
    for _ in range(level):
        half = (subtrees + 1) // 2
        turn = (within >= half).to(tl.int32)
        node, within, subtrees = 2 * node + turn, within - turn * half, tl.where(turn == 1, subtrees - half, half)
    root, fitted, _, _ = _locate(side.subtrees, node, level, age)
    if subtrees > 1:
        features, children = side.features + root * _SUBTREE * _FEATURES, _children(side, fitted, node, age)
        tl.store(side.ranks + places, rank_by_preference(features, members, children, _BITS))


@triton.jit
def _split_kernel(
    queries: _TreeArguments,
    keys: _TreeArguments,
    query_programs: tl.tensor,
    level: tl.tensor,
    age: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Moves a node's tokens to its children, in `spare`. It ranks them first, unless that is done."""
    side, node = _choose_side(queries, keys, query_programs)
    root, fitted, first, subtrees = _locate(side.subtrees, node, level, age)
    features, ranks = side.features + root * _SUBTREE * _FEATURES, side.ranks + first * _SUBTREE
    source, target = side.members + first * _SUBTREE, side.spare + first * _SUBTREE
    count, left = subtrees * _SUBTREE, (subtrees + 1) // 2 * _SUBTREE
    if subtrees == 1:
        tl.store(target + tl.arange(0, _SUBTREE), tl.load(source + tl.arange(0, _SUBTREE)))
    elif subtrees > 1:
        if not cfg.RANKED:
            children = _children(side, fitted, node, age)
            for start in tl.range(0, count, cfg.BLOCK_M, num_stages=cfg.STAGES):
                tile = start + tl.arange(0, cfg.BLOCK_M)
                tl.store(ranks + tile, rank_by_preference(features, tl.load(source + tile), children, _BITS))
            tl.debug_barrier()
        partition(source, target, ranks, count, left, cfg.BLOCK_N)


@triton.jit
def _subtree_kernel(
    queries: _TreeArguments, keys: _TreeArguments, query_programs: tl.tensor, by_position: _ByPosition
) -> None:
    """Splits a subtree down to its leaves, by centroids fitted to all its tokens, and stores its part of the order."""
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

    fit(features, members, ranks, centroids, biases, refine=True)
    own = tl.load(members + places)
    own, inside = tl.maximum(own, -1 - own), first + places < side.tokens
    if by_position is not None:
        is_query = tl.program_id(0) < query_programs
        if tl.load(by_position.is_local + row // tl.where(is_query, by_position.group, 1)):
            path = tl.where(is_query, by_position.query_path, by_position.key_path)
            own = tl.load(path + first + places, inside)
    tl.store(order + first + places, side.start + own, inside)

    # A row's programs share out the slots after the video's tokens: holes, the context, and holes again.
    for start in range(side.tokens + first, side.slots, side.subtrees * _SUBTREE):
        context = start + places - side.video_slots
        rest = tl.where(context < side.start, context, context + side.tokens)
        rest = tl.where((context >= 0) & (rest < side.length), rest, -1)
        tl.store(order + start + places, rest, start + places < side.slots)


def _side(plan: Plan, trees: Trees) -> _TreeArguments:
    features, members, order, runs = trees[:4]
    subtrees, video_slots = members.shape[1] // tree.SUBTREE, runs.video_blocks * runs.block
    spare, ranks = plan.empty_like(members), plan.empty(members.shape, torch.int16)
    centroids = plan.empty((len(members), subtrees, tree.CENTROIDS, tree.FEATURES), torch.float16)
    biases = plan.empty(centroids.shape[:3], torch.float32)
    sizes = subtrees, runs.grid.start, runs.grid.tokens, runs.length, video_slots, runs.slots
    return _TreeArguments(features, members, spare, ranks, centroids, biases, order, *sizes)


def _subtrees(sides: list[_TreeArguments]) -> tuple[int, int]:
    """Returns the subtrees of all rows of both sides, and those of the queries alone."""
    queries, keys = (len(side.members) * side.subtrees for side in sides)
    return queries + keys, queries


def _split_level(plan: Plan, sides: list[_TreeArguments], level: int, age: int) -> None:
    query_nodes, key_nodes = (len(side.members) << level for side in sides)
    nodes, tokens = query_nodes + key_nodes, max(side.subtrees for side in sides) * tree.SUBTREE >> level
    if age == 0:
        launch(plan, _fit_kernel, nodes, *sides, query_nodes, level, num_warps=2, num_stages=1)
    if tokens > _TOKENS_TO_NODES * nodes:
        subtrees, query_subtrees = _subtrees(sides)
        launch(plan, _rank_kernel, subtrees, *sides, query_subtrees, level, age)
        cfg, warps = kernel_config(RANKED=True, BLOCK_N=4096), 16
    else:
        cfg, warps = kernel_config(RANKED=False, BLOCK_M=256, BLOCK_N=1024, STAGES=gpu.stages(5)), 4
    launch(plan, _split_kernel, nodes, *sides, query_nodes, level, age, cfg, num_warps=warps)


def split(plan: Plan, queries: Trees, keys: Trees) -> None:
    sides = [_side(plan, queries), _side(plan, keys)]
    for level, age in enumerate(tree.ages_by_level(max(side.subtrees for side in sides) * tree.SUBTREE)):
        _split_level(plan, sides, level, age)
        sides = [side._replace(members=side.spare, spare=side.members) for side in sides]
    subtrees, query_subtrees = _subtrees(sides)
    # One warp needs no reductions across warps, and with 168 registers an SM holds 12 subtrees.
    registers, by_position = gpu.register_limit(168 if gpu.architecture().measured else 255), None
    if keys.is_local is not None:
        by_position = _ByPosition(keys.is_local, queries.path, keys.path, len(queries.order) // len(keys.order))
    arguments = *sides, query_subtrees, by_position
    launch(plan, _subtree_kernel, subtrees, *arguments, num_warps=1, num_stages=1, **registers)
