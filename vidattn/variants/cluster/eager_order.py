"""The PyTorch twins of the kernels that order tokens by content."""

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.order import cdiv
from vidattn.variants.cluster import tree
from vidattn.variants.cluster.tree import Side


def moments(plan: Plan, queries: Side, keys: Side, covariances: Tensor) -> None:
    """Fills both sides' means, and `covariances` [2, B * Hk, D, D], up to a factor. A group of query heads has one."""
    plan.call(_moments, queries, covariances[0])
    plan.call(_moments, keys, covariances[1])


def directions(plan: Plan, covariances: Tensor, first: Tensor, maps: Tensor) -> None:
    """Fills `maps` [2, B * Hk, D, features] by subspace iteration, and scales them so that features fit fp16.

    It starts from `first` as the keys' map. Each turn makes one side's map orthonormal in that side's covariance, and
    takes its image as the other's. Distance between mapped keys is then the spread of their logits over the queries.
    """
    plan.call(_directions, covariances, first, maps)


def project(plan: Plan, side: Side, maps: Tensor, features: Tensor) -> None:
    """Fills `features` [B * H, tokens, features]. Those of a masked token are NaN."""
    plan.call(_project, side.x, side.mask, side.means, maps, features)


def split(plan: Plan, features: Tensor, order: Tensor, start: int, block: int) -> None:
    """Sorts the video's tokens, the first of `order` [rows, slots], into a tree."""
    plan.call(_split, features, order, start, block)


def _moments(side: Side, covariances: Tensor) -> None:
    rows = side.x.transpose(1, 2)[:, :, side.drawn].float()
    if side.mask is None:
        means = rows.mean(2, keepdim=True)
        rows = rows - means
    else:
        valid = side.mask[:, None, side.drawn, None]
        means = rows.where(valid, 0).sum(2, keepdim=True) / valid.sum(2, keepdim=True).clamp(min=1)
        rows = (rows - means).where(valid, 0)
    side.means.copy_(means[:, :, 0])
    rows = rows.reshape(len(covariances), -1, rows.shape[3])
    covariances.copy_(rows.mT @ rows / rows.shape[1])


def _directions(covariances: Tensor, first: Tensor, maps: Tensor) -> None:
    traces = covariances.diagonal(0, 2, 3).sum(2)[..., None, None]
    covariances, maps[1] = covariances / traces, first
    for turn in range(2 * tree.SWEEPS):
        side = turn % 2
        basis = maps[1 - side].clone()
        image = covariances[1 - side] @ basis
        floor = 1e-6 * (basis * image).sum(1, keepdim=True) + 1e-30
        for column in range(tree.FEATURES):
            here, later = slice(column, column + 1), slice(column + 1, None)
            products = image[..., here].mT @ basis
            factor = products[..., here].rsqrt().where(products[..., here] > floor[..., here], 0)
            for x in (basis, image):
                x[..., here] *= factor
                x[..., later] -= x[..., here] * (products[..., later] * factor)
        maps[side] = image
    maps *= traces.rsqrt()


def _project(x: Tensor, mask: Tensor | None, means: Tensor, maps: Tensor, features: Tensor) -> None:
    centred = (x.transpose(1, 2) - means[:, :, None]).reshape(len(maps), -1, x.shape[3])
    features.copy_((centred @ maps).view_as(features))
    if mask is not None:
        features.unflatten(0, means.shape[:2]).masked_fill_(~mask[:, None, :, None], torch.nan)


def _ranks(x: Tensor, counts: Tensor, sample: int) -> Tensor:
    """Returns where each token of the nodes x [rows, nodes, width, features] lies along its node's main direction."""
    draws, counts = torch.arange(min(sample, x.shape[2]), device=x.device), counts[:, None]
    places = torch.where(counts > sample, (draws * counts + draws * tree.JITTER % counts) // sample, draws)
    drawn = x.take_along_dim(places[None, :, :, None], 2)
    valid = drawn.isfinite().all(3, keepdim=True)
    number = valid.sum(2, keepdim=True).clamp(min=1)
    mean = drawn.where(valid, 0).sum(2, keepdim=True) / number
    drawn = (drawn - mean).where(valid, 0)
    direction = drawn.take_along_dim(drawn.square().sum(3, keepdim=True).argmax(2, keepdim=True), 2)
    for _ in range(tree.TURNS):
        direction = (direction @ drawn.mT > 0).float() @ drawn
    variance = (direction @ drawn.mT).square().sum(3, keepdim=True) / number
    along = (direction * (tree.RANKS_PER_DEVIATION * (variance + 1e-30).rsqrt())) @ (x - mean).mT
    invalid = 2**tree.RANK_BITS - 1
    return (along + (invalid + 1) // 2).clamp(0, invalid - 1).where(along.isfinite(), invalid)[:, :, 0].int()


def _split(features: Tensor, order: Tensor, start: int, block: int) -> None:
    rows, tokens, _ = features.shape
    every_row = torch.arange(rows, device=order.device)[:, None, None]
    counts = torch.tensor([tokens], device=order.device)
    for sample in tree.samples_by_level(tokens, block):
        unit = torch.where(counts > block, block, tree.LEAF)
        lefts = torch.minimum(cdiv(counts, 2 * unit) * unit, counts)  # type: ignore[arg-type]
        places = torch.arange(int(counts.max()), device=order.device)
        inside = places < counts[:, None]
        members = order[:, ((counts.cumsum(0) - counts)[:, None] + places).clamp(max=tokens - 1)]
        x = features[every_row, members - start].float().masked_fill_(~inside[..., None], torch.nan)
        goes_right = _ranks(x, counts, sample).argsort(stable=True).argsort() >= lefts[:, None]
        order[:, :tokens] = members.gather(2, goes_right.byte().argsort(stable=True))[:, inside]
        counts = torch.stack([lefts, counts - lefts], 1).flatten()
        counts = counts[counts > 0]
