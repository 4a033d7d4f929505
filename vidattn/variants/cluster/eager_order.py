"""The PyTorch twins of the kernels that order tokens by content."""

import math

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.order import cdiv
from vidattn.variants.cluster import locality, tree
from vidattn.variants.cluster.locality import Locality
from vidattn.variants.cluster.tree import Side, Trees


def moments(plan: Plan, queries: Side, keys: Side, covariances: Tensor) -> None:
    plan.call(_moments, queries, covariances[0])
    plan.call(_moments, keys, covariances[1])


def directions(plan: Plan, covariances: Tensor, first: Tensor, maps: Tensor) -> None:
    plan.call(_directions, covariances, first, maps)


def project(plan: Plan, sides: tuple[Side, Side], maps: Tensor, trees: tuple[Trees, Trees]) -> None:
    for number in range(2):
        plan.call(_project, sides[number], maps[number], trees[number].features, trees[number].members)


def split(plan: Plan, queries: Trees, keys: Trees) -> None:
    ages = tree.ages_by_level(max(queries.features.shape[1], keys.features.shape[1]))
    for own in (queries, keys):
        plan.call(_split, own, ages)
        if own.is_local is not None and own.path is not None:
            order, grid = own.order.unflatten(0, (len(own.is_local), -1)), own.runs.grid
            plan.call(_replace_order, order[..., : grid.tokens], own.is_local, own.path[: grid.tokens], grid.start)


def find_local_heads(
    plan: Plan, sides: tuple[Side, Side], maps: Tensor, tables: Locality, scale: float, into: Tensor
) -> None:
    plan.call(Tensor.copy_, into, plan.compute(into.shape, torch.bool, _is_local, *sides, maps, tables, scale))


def _replace_order(order: Tensor, passed: Tensor, path: Tensor, start: int) -> None:
    order.copy_((path + start).where(passed[:, None, None], order))


def _is_local(queries: Side, keys: Side, maps: Tensor, tables: Locality, scale: float) -> Tensor:
    batch, tokens, key_heads, size = keys.x.shape
    group, boxes = queries.x.shape[2] // key_heads, torch.arange(locality.BOXES, device=maps.device)
    heads = torch.arange(key_heads, device=maps.device)[:, None] * group + boxes * group // locality.BOXES
    means = queries.means[:, heads, None]
    q = queries.x[:, tables.boxes, heads[..., None]] - means  # [B, Hk, boxes, box, D]
    k = keys.x[:, tables.keys.flatten(1)].movedim(3, 1) - keys.means[:, :, None, None]
    key_map, partner = maps[1:].view(2, batch, key_heads, 1, size, -1)

    def shares(products: Tensor) -> Tensor:
        logits = (products + means @ k.mT) * scale
        if keys.mask is not None:
            logits = logits.where(keys.mask[:, None, tables.keys.flatten(1), None].mT, -1e30)
        sums = logits.unflatten(4, (-1, locality.BOX)).logsumexp(5)
        return (sums[..., :2] - sums[..., 2:].logsumexp(4, True) - math.log(locality.rest_weight(tokens))).sigmoid()

    true, predicted = shares(q @ k.mT), shares(q @ partner @ (k @ key_map).mT)
    margins = true[..., 0] - true[..., 1] - locality.MIN_RATIO * predicted[..., 0]
    if queries.mask is not None:
        margins = margins.where(queries.mask[:, None, tables.boxes], torch.nan)
    return (margins.nanmean((2, 3)) > locality.MIN_SHARE).flatten()


def _geometric_mean(squares: Tensor, counted: Tensor) -> Tensor:
    return (squares.log().where(counted, 0).sum(2, keepdim=True) / counted.sum(2, keepdim=True).clamp(min=1)).exp()


def _moments(side: Side, covariances: Tensor) -> None:
    rows = side.x.transpose(1, 2)[:, :, side.drawn].float()
    if side.mask is not None:
        rows = rows.where(side.mask[:, None, side.drawn, None], torch.nan)
    few = rows[:, :, :: len(side.drawn) // tree.MEAN_SAMPLE]
    squares = few.square().sum(3, keepdim=True)
    valid = squares.isfinite()
    weights = (4 * _geometric_mean(squares, valid & (squares > 0)) / squares).clamp(max=1).where(valid, 0)
    means = (weights * few.where(valid, 0)).sum(2, keepdim=True) / weights.sum(2, keepdim=True).clamp(min=1e-30)
    squares = (rows - means).square().sum(3, keepdim=True)
    valid = squares.isfinite() & (squares > 1e-30)
    side.means.copy_(means[:, :, 0])
    side.spreads.copy_(_geometric_mean(squares, valid)[:, :, 0, 0])
    rows = ((rows - means) * squares.rsqrt()).where(valid, 0).reshape(len(covariances), -1, rows.shape[3])
    counts = valid.reshape(len(covariances), -1, 1).sum(1, keepdim=True)
    covariances.copy_(rows.mT @ rows / counts.clamp(min=1))


def _whitening(gram: Tensor) -> Tensor:
    """Returns the inverse of the upper Cholesky factor, with zeros for the columns that depend on earlier ones."""
    floors = tree.MIN_PIVOT * gram.diagonal(0, 1, 2) + 1e-30
    columns = torch.arange(tree.FEATURES, device=gram.device)
    result = (columns[:, None] == columns).to(gram.dtype).expand_as(gram)
    for column in range(tree.FEATURES):
        pivot = gram[:, column, column, None, None]
        factor = pivot.rsqrt().where(pivot > floors[:, column, None, None], 0)
        shares = (gram[:, column, None] * factor * factor).where(columns > column, 0)
        result = (result * factor).where(columns == column, result - result[:, :, column, None] * shares)
        gram = gram - gram[:, :, column, None] * shares
    return result


def _directions(covariances: Tensor, first: Tensor, maps: Tensor) -> None:
    basis = first
    for turn in range(tree.MAP_TURNS + 1):
        side = 1 - turn % 2
        image = covariances[side] @ basis
        gram = basis.mT @ image
        factor, whitening = (gram.diagonal(0, 1, 2).sum(1) + 1e-8).rsqrt()[:, None, None], _whitening(gram)
        maps[side] = basis * factor
        maps[2] = maps[2] / factor if turn == tree.MAP_TURNS else basis @ whitening
        basis = image @ whitening


def _project(side: Side, maps: Tensor, features: Tensor, members: Tensor) -> None:
    batch, tokens, heads, size = side.x.shape
    centred = (side.x.transpose(1, 2) - side.means[:, :, None]).reshape(len(maps), -1, size)
    mapped = (centred @ maps).view(batch, heads, tokens, -1)
    squares = mapped.square().sum(3, keepdim=True) + tree.SQUEEZE * side.spreads[..., None, None]
    valid = squares.isfinite() if side.mask is None else squares.isfinite() & side.mask[:, None, :, None]
    features[:, :tokens], features[:, tokens:] = (mapped * squares.rsqrt()).where(valid, 0).flatten(0, 1), 0
    numbers = torch.arange(members.shape[1], device=members.device)
    members[:, :tokens], members[:, tokens:] = (
        numbers[:tokens].where(valid.view(-1, tokens), ~numbers[:tokens]),
        ~numbers[tokens:],
    )


def _ranks(scores: Tensor, bits: int) -> Tensor:
    """Returns integers in the order of the scores. The last rank is for NaN."""
    pattern = scores.half().view(torch.int16).int()
    return torch.where(pattern < 0, ~pattern, pattern + 0x8000).where(~scores.isnan(), 0xFFFF) >> 16 - bits


def _parted(members: Tensor, ranks: Tensor, left: Tensor | int) -> Tensor:
    """Moves each node's `left` members of the lowest ranks to its front. Both parts keep their order."""
    places = torch.arange(ranks.shape[-1], device=ranks.device)
    goes_right = torch.empty_like(ranks, dtype=torch.bool)
    goes_right.scatter_(-1, ranks.argsort(stable=True), (places >= left).expand_as(ranks))
    return members.gather(-1, goes_right.byte().argsort(stable=True))


def _gather(features: Tensor, members: Tensor) -> Tensor:
    """Returns the features of `members` [rows, ...] in fp32, with NaN for an invalid one."""
    rows = torch.arange(len(features), device=features.device).view(-1, *[1] * (members.ndim - 1))
    return features[rows, members.clamp(min=0)].float().masked_fill_(members[..., None] < 0, torch.nan)


def _main_direction(covariance: Tensor) -> Tensor:
    """Returns the longest row of a high power of each covariance, scaled so that its largest entry is 1."""
    power = covariance / covariance.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30)
    for _ in range(tree.SQUARINGS):
        power = power.half().float() @ power.half().float()
    largest, row = power.diagonal(0, -2, -1)[..., None].max(-2, keepdim=True)
    return power.take_along_dim(row, -2) / largest.clamp(min=1e-30)


def _fit(features: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Halves `members` [rows, nodes, SUBTREE] down to leaves. Returns them in that order, and the leaves' means."""
    for level in range(tree.SUBTREE_LEVELS):
        members = members.unflatten(2, (1 << level, -1))
        x = _gather(features, members)
        x -= x.nanmean(3, keepdim=True)
        zeroed = x.nan_to_num()
        scores = (_main_direction(zeroed.mT @ zeroed) @ x.mT)[..., 0, :] * tree.SCORE_SCALE
        ranks = _ranks(scores, tree.SUBTREE_RANK_BITS)
        members = _parted(members, ranks, members.shape[3] // 2).flatten(2)
    return members, _gather(features, members.unflatten(2, (-1, tree.LEAF))).nanmean(3).half()


def _preferences(x: Tensor, centroids: Tensor) -> Tensor:
    """Returns how much nearer each token is to the second half of the centroids than to the first."""
    centroids = centroids.float()
    biases = (-0.5 * centroids.square().sum(-1, keepdim=True)).nan_to_num(-4)  # An empty leaf is the farthest.
    first, second = (centroids.nan_to_num() @ x.mT + biases).unflatten(-2, (2, -1)).amax(-2).unbind(-2)
    return (second - first) * tree.SCORE_SCALE


def _split_nodes(features: Tensor, order: Tensor, ages: list[int]) -> None:
    """Splits `order` [rows, padded tokens] down to its subtrees."""
    draws = torch.arange(tree.SUBTREE, device=order.device)
    sizes = [order.shape[1] // tree.SUBTREE]  # of the nodes, in subtrees
    for age in ages[: (sizes[0] - 1).bit_length()]:
        subtrees = torch.tensor(sizes, device=order.device)[:, None]
        firsts = (subtrees.cumsum(0) - subtrees) * tree.SUBTREE
        if age == 0:
            drawn = firsts + draws * subtrees + draws * tree.JITTER % 0xFFF1 % subtrees
            centroids = _fit(features, order[:, drawn])[1]
        places = torch.arange(max(sizes) * tree.SUBTREE, device=order.device)
        inside = places < subtrees * tree.SUBTREE
        members = order[:, (firsts + places).where(inside, 0)]
        scores = _preferences(_gather(features, members), centroids).where(inside, torch.nan)
        members = _parted(members, _ranks(scores, tree.RANK_BITS), (subtrees + 1) // 2 * tree.SUBTREE)
        order.copy_(members[:, inside])
        sizes = [part for size in sizes for part in (cdiv(size, 2), size // 2)]
        centroids = centroids.unflatten(2, (2, -1)).flatten(1, 2)


def _split(trees: Trees, ages: list[int]) -> None:
    features, members, order, runs = trees[:4]
    rows = len(features)
    _split_nodes(features, members, ages)
    members, centroids = _fit(features, members.view(rows, -1, tree.SUBTREE))
    for _ in range(tree.SUBTREE_LEVELS):
        ranks = _ranks(_preferences(_gather(features, members), centroids), tree.SUBTREE_RANK_BITS)
        members = _parted(members, ranks, members.shape[2] // 2).view(rows, 2 * members.shape[1], -1)
        centroids = centroids.unflatten(2, (2, -1)).flatten(1, 2)
    start, tokens = runs.grid.start, runs.grid.tokens
    context = torch.arange(runs.length - tokens, device=order.device)
    order[:, :tokens], order[:, tokens:] = start + members.maximum(~members).view(rows, -1)[:, :tokens], -1
    order.narrow(1, runs.video_blocks * runs.block, len(context)).copy_(context + tokens * (context >= start))
