"""The PyTorch twins of `cluster`'s kernels. Those of the ordering and of the bound have files of their own."""

import math

import torch
from einops import einsum, reduce
from torch import Tensor
from torch.nn import functional as F

from vidattn.backends.eager.passes import put, take
from vidattn.backends.plan import Plan
from vidattn.core import settings
from vidattn.core.grid import Grid
from vidattn.variants.cluster import centroids as constants
from vidattn.variants.cluster import correction
from vidattn.variants.cluster.centroids import ALWAYS, KEY_BLOCK, LAST, NEVER, Centroids, Keys, MeanQuery
from vidattn.variants.cluster.eager_bound import draw_probes as draw_probes
from vidattn.variants.cluster.eager_bound import interpolate_counts as interpolate_counts
from vidattn.variants.cluster.eager_bound import make_levels as make_levels
from vidattn.variants.cluster.eager_bound import measure_errors as measure_errors
from vidattn.variants.cluster.eager_order import directions as directions
from vidattn.variants.cluster.eager_order import find_local_heads as find_local_heads
from vidattn.variants.cluster.eager_order import moments as moments
from vidattn.variants.cluster.eager_order import project as project
from vidattn.variants.cluster.eager_order import split as split
from vidattn.variants.cluster.tree import LEAF, Leaves

_SCORES = 2**23  # of leaves and groups, at one time


def average_queries(plan: Plan, q: Tensor, mask: Tensor | None, drawn: Tensor, into: MeanQuery) -> None:
    plan.call(_mean_query, q, mask, drawn, into)


def make_centroids(
    plan: Plan, keys: Keys, mask: Tensor | None, query: MeanQuery, scale: float, into: Centroids
) -> None:
    plan.call(_centroids, keys, mask, query, scale, into)


def key_grads(
    plan: Plan, grads: Keys, rows: tuple[Tensor, Tensor], bias_grad: Tensor, mean: Tensor, scale: float
) -> Tensor:
    return plan.compute(mean.shape, torch.float32, _key_grads, grads, rows, bias_grad, mean, scale)


def masses(plan: Plan, queries: Leaves, keys: Centroids, parts: int, rows: slice, columns: int, scale: float) -> Tensor:
    shape = *queries.sizes.shape[:2], rows.stop - rows.start, columns
    return plan.compute(shape, torch.float32, _masses, queries, keys, parts, rows, columns, scale)


def scores(plan: Plan, queries: Leaves, keys: Centroids, video: tuple[int, int], scale: float, into: Tensor) -> None:
    plan.call(_scores, queries, keys, video, scale, into)


def keep_best(plan: Plan, scores: Tensor, count: int | Tensor, keep: Tensor) -> None:
    plan.call(_keep_best, scores, count, keep)


def pack_mask(plan: Plan, keep: Tensor, columns: int, bits: Tensor) -> None:
    plan.call(_pack_mask, keep[:, :, : bits.shape[2], :columns], bits)


def unpack_mask(plan: Plan, keep: Tensor, columns: int, bits: Tensor) -> None:
    plan.call(Tensor.fill_, keep, True)
    plan.call(_unpack_mask, keep.unflatten(0, (-1, len(bits)))[..., : bits.shape[2], :columns], bits)


def correct(plan: Plan, out: Tensor, exact: Tensor, rows: Tensor, grid: Grid, query_mask: Tensor | None) -> None:
    plan.call(lambda out, *rest: out.copy_(correction.corrected(out, *rest)), out, exact, rows, grid, query_mask)


def _pack_mask(video: Tensor, bits: Tensor) -> None:
    flags = F.pad(video, (0, -video.shape[3] % 8)).unflatten(3, (-1, 8)).byte()
    torch.sum(flags << torch.arange(8, dtype=torch.uint8, device=bits.device), 4, dtype=torch.uint8, out=bits)


def _unpack_mask(video: Tensor, bits: Tensor) -> None:
    flags = bits[..., None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1
    video.copy_(flags.flatten(3)[..., : video.shape[4]])


def _mean_query(q: Tensor, mask: Tensor | None, drawn: Tensor, into: MeanQuery) -> None:
    rows = q[:, drawn].transpose(1, 2).float()
    squares = rows.square().sum(3)
    used = squares.isfinite() if mask is None else squares.isfinite() & mask[:, None, drawn]
    sized = used & (squares > 0)
    typical = squares.log().where(sized, 0).sum(2, keepdim=True) / sized.sum(2, keepdim=True).clamp(min=1)
    used &= squares.log() <= typical + 2 * math.log(constants.OUTLIER_RATIO)
    rows = rows.where(used[..., None], 0).reshape(*into.mean.shape[:2], -1, q.shape[3])
    shares = used.reshape(rows.shape[:3]).float()
    shares /= shares.sum(2, keepdim=True).clamp(min=1)
    into.shares.copy_(shares.view_as(into.shares))
    into.mean.copy_((shares[..., None] * rows).sum(2))
    into.variance.copy_((shares[..., None] * (rows - into.mean[:, :, None]).square()).sum(2))


def _groups(rows: Tensor, slots: int) -> Tensor:
    return rows[:, :, :slots].float().unflatten(2, (-1, LEAF))


def _weights(k: Tensor, valid: Tensor, mean: Tensor, scale: float) -> Tensor:
    """Returns each key's weight in its group, [B, Hk, groups, LEAF, 1]."""
    logits, valid = k @ mean[:, :, None, :, None] * scale, valid.unflatten(2, (-1, LEAF, 1))
    return logits.masked_fill(~valid, -math.inf).softmax(3).where(valid, 0)


def _centroids(keys: Keys, mask: Tensor | None, query: MeanQuery, scale: float, into: Centroids) -> None:
    order, (valid, counts, sizes) = keys.order, keys.occupancy
    valid.copy_(order >= 0 if mask is None else (order >= 0) & take(mask[:, None], order))
    counts.copy_(valid.unflatten(2, (-1, KEY_BLOCK)).sum(3))
    sizes.copy_(valid.unflatten(2, (-1, LEAF)).sum(3))
    k, v = (take(x.transpose(1, 2), order).masked_fill_(~valid[..., None], 0) for x in (keys.k, keys.v))
    for rows, x in ((keys.k_rows, k), (keys.v_rows, v)):
        if rows is not None:
            rows[:, :, : order.shape[2]] = x
    k, v = (_groups(x, order.shape[2]) for x in (k, v))
    weights = _weights(k, valid, query.mean, scale)
    key, value = ((weights * x).sum(3, keepdim=True) for x in (k, v))
    for rows, x in ((into.k, key), (into.v, value)):
        rows.zero_()[:, :, : sizes.shape[2]] = x[:, :, :, 0]
    into.bias.copy_(torch.special.entr(weights).sum((3, 4)).where(sizes > 0, -math.inf))
    variance = (query.variance + constants.VARIANCE_FLOOR)[:, :, None, None] * scale**2
    logit_variance = (weights * (k - key).square() * variance).sum((3, 4))
    value_variance = (weights * ((v - value).square() + constants.VALUE_FLOOR * value.square())).sum((3, 4))
    into.risk.copy_(logit_variance * value_variance.sqrt())


def _key_grads(grads: Keys, rows: tuple[Tensor, Tensor], bias_grad: Tensor, mean: Tensor, scale: float) -> Tensor:
    assert grads.k_rows is not None and grads.v_rows is not None
    valid, slots = grads.occupancy.valid, grads.order.shape[2]
    k, v, k_grad, v_grad = (_groups(x, slots) for x in (*rows, grads.k_rows, grads.v_rows))
    key_grad, value_grad = (x.narrow(2, slots, k.shape[2]).float()[:, :, :, None] for x in grads[4:] if x is not None)
    weights = _weights(k, valid, mean, scale)
    weight_grads = k @ key_grad.mT + v @ value_grad.mT - bias_grad[..., None, None] * weights.clamp(min=1e-37).log()
    logit_grads = scale * weights * (weight_grads - (weights * weight_grads).sum(3, keepdim=True))
    k_grad = k_grad + weights * key_grad + logit_grads * mean[:, :, None, None]
    for x, grad in ((grads.k, k_grad), (grads.v, v_grad + weights * value_grad)):
        x.copy_(put(grad.flatten(2, 3).masked_fill_(~valid[..., None], 0), grads.order, x.shape[1]).transpose(1, 2))
    return (logit_grads * k).sum((2, 3))


def _shares(queries: Leaves, keys: Centroids, parts: int, rows: slice, scale: float, by_risk: bool) -> Tensor:
    """Sums the attention of leaves to groups over pairs of blocks. A leaf that is not finite has no say."""
    own, (_, key_heads, groups) = slice(rows.start * parts, rows.stop * parts), keys.bias.shape
    means = queries.means[:, :, own].float().unflatten(1, (key_heads, -1))
    logits = einsum(means, keys.k[:, :, :groups].float(), "b h g m d, b h n d -> b h g m n") * scale
    shares = (logits + keys.bias[:, :, None, None]).softmax(4).nan_to_num_(0)
    shares = (shares * keys.risk[:, :, None, None] if by_risk else shares).flatten(1, 2)
    shares *= queries.sizes[:, :, own, None]
    return reduce(shares, "b h (m i) (n j) -> b h m n", "sum", i=parts, j=KEY_BLOCK // LEAF)


def _masses(queries: Leaves, keys: Centroids, parts: int, rows: slice, columns: int, scale: float) -> Tensor:
    return _shares(queries, keys, parts, rows, scale, False)[..., :columns].clamp(min=1e-37).log()


def _scores(queries: Leaves, keys: Centroids, video: tuple[int, int], scale: float, into: Tensor) -> None:
    (batch, heads, blocks, _), columns = into.shape, video[1]
    parts = queries.sizes.shape[2] // blocks
    filled = keys.bias.unflatten(2, (into.shape[3], -1)).ne(-math.inf).any(3)
    filled = filled.repeat_interleave(heads // filled.shape[1], 1)[:, :, None, :columns]
    into.fill_(ALWAYS)
    for rows in settings.slabs(video[0], batch * heads * parts * keys.bias.shape[2], _SCORES):
        errors = _shares(queries, keys, parts, rows, scale, True)[..., :columns].nan_to_num(0)
        bits = (errors.view(torch.int32) >> 16).clamp(min=LAST).where(filled, NEVER)
        best = F.one_hot(bits.argmax(3), columns).bool() & filled
        into[:, :, rows, :columns] = bits.masked_fill(best, ALWAYS)


def _keep_best(scores: Tensor, count: int | Tensor, keep: Tensor) -> None:
    counts = torch.as_tensor(count, device=scores.device).expand(scores.shape[:2]).flatten()
    for head, own, kept in zip(scores.flatten(2).flatten(0, 1), counts, keep.flatten(2).flatten(0, 1), strict=True):
        limit = head.sort(descending=True).values.take_along_dim(own[None] - 1, 0).clamp(min=LAST)
        above, tied = head > limit, head == limit
        kept.copy_(above | (tied & (tied.cumsum(0) <= own - above.sum())))
