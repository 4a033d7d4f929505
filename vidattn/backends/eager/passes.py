"""Permuting tokens into blocks, and choosing among the blocks."""

import torch
from einops import reduce
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core import settings
from vidattn.core.layouts import Blocks
from vidattn.core.order import SerpentineOrder, cdiv
from vidattn.core.permutation import OUTLIER_RATIO, SAMPLE_ROUNDS, SAMPLE_ROWS, SAMPLE_STEP, Permutation
from vidattn.core.selection import EMPTY_SCORE, SCORE_LIMIT, Quota

_SCORES = 2**23  # of block pairs, at one time


def take(x: Tensor, tokens: Tensor) -> Tensor:
    """Gathers from x [B, H, S, ...] the tokens [B or 1, H or 1, N] of each head. -1 gives the last token."""
    batch, heads = (torch.arange(n, device=x.device) for n in x.shape[:2])
    return x[batch[:, None, None], heads[:, None], tokens]


def put(slots: Tensor, order: Tensor, length: int) -> Tensor:
    """Undoes `take`, for an order that holds each token once."""
    batch, heads = (torch.arange(n, device=slots.device) for n in slots.shape[:2])
    x = slots.new_empty((*slots.shape[:2], length + 1, *slots.shape[3:]))
    x[batch[:, None, None], heads[:, None], order] = slots
    return x[:, :, :length]


def slots_of(order: Tensor, length: int) -> Tensor:
    """Returns each token's slot [B, length] in an order [B, slots], or -1 if it is in none."""
    slots = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return slots.new_full((len(order), length + 1), -1).scatter_(1, order.long() % (length + 1), slots)[:, :length]


def serpentine_tokens(order: SerpentineOrder) -> Tensor:
    """Returns each slot's token, int32 [1, 1, slots], on the CPU."""
    (frames, height, width, start), length, (chunk_frames, chunk_height, _) = order
    tokens = frames * height * width
    place = torch.arange(tokens, device="cpu")
    slab, place = place // (chunk_frames * height * width), place % (chunk_frames * height * width)
    thickness = (frames - slab * chunk_frames).clamp(max=chunk_frames)
    pitch = torch.where(4 * thickness <= chunk_frames, 2 * chunk_height, chunk_height)
    strip, place = place // (thickness * pitch * width), place % (thickness * pitch * width)
    rows = torch.minimum(height - strip * pitch, pitch)
    column, place = place // (thickness * rows), place % (thickness * rows)
    frame, row = slab * chunk_frames + place // rows, strip * pitch + place % rows
    row = torch.where(slab % 2 == 1, height - 1 - row, row)
    column = torch.where((slab * cdiv(height, chunk_height) + strip) % 2 == 1, width - 1 - column, column)
    video = start + (frame * height + row) * width + column
    context = torch.cat([torch.arange(start, device="cpu"), torch.arange(start + tokens, length, device="cpu")])
    parts = [torch.nn.functional.pad(part, (0, -len(part) % order.block), value=-1) for part in (video, context)]
    return torch.cat(parts)[None, None].int()


def serpentine_order(plan: Plan, order: SerpentineOrder) -> Tensor:
    device = plan.target.device
    return plan.compute((1, 1, order.slots), torch.int32, lambda: serpentine_tokens(order).to(device))


def permute_and_pool(plan: Plan, *permutations: Permutation) -> None:
    for permutation in permutations:
        if permutation.by_block:
            plan.call(_permute_and_pool, permutation)
        if permutation.mean is not None:
            plan.call(_statistics, permutation)


def _permute_and_pool(job: Permutation) -> None:
    x, order = job.x.transpose(1, 2), job.order
    valid = (order >= 0 if job.mask is None else (order >= 0) & take(job.mask[:, None], order)).expand(*x.shape[:2], -1)
    rows, sizes = take(x, order).masked_fill_(~valid[..., None], 0), valid.unflatten(2, (-1, job.group)).sum(3)
    means = reduce(rows.float(), "b h (n slots) d -> b h n d", "sum", slots=job.group) / sizes.clamp(min=1)[..., None]
    if job.rows is not None:
        tokens, centroids = job.rows.transpose(1, 2).tensor_split([order.shape[2]], 2)
        tokens.copy_(rows)
        if job.appends_centroids:
            centroids.zero_()[:, :, : means.shape[2]] = means
    if job.means is not None:
        job.means.copy_(means)
    if job.occupancy is not None:
        job.occupancy.valid.copy_(valid)
        job.occupancy.counts.copy_(valid.unflatten(2, (-1, job.block)).sum(3))
        job.occupancy.sizes.copy_(sizes)


def _sample_moments(x: Tensor, mask: Tensor | None, heads: int) -> tuple[Tensor, Tensor]:
    """Returns the mean and the mean square [B, heads, D] of a sample of x, whose own heads may come in groups."""
    group = x.shape[2] // heads
    draws = torch.arange(max(SAMPLE_ROUNDS, group) * SAMPLE_ROWS, device=x.device).view(-1, SAMPLE_ROWS)
    tokens = draws * SAMPLE_STEP % 2**32 * x.shape[1] >> 32
    own_heads = torch.arange(heads, device=x.device)[:, None, None] * group + draws // SAMPLE_ROWS % group
    rows = x[:, tokens, own_heads].float()
    norms = rows.abs().sum(4)
    live = norms.isfinite() if mask is None else norms.isfinite() & mask[:, None, tokens]
    sized = live & (norms > 0)
    typical = (norms.where(sized, 1).log2().sum(3, keepdim=True) / sized.sum(3, keepdim=True).clamp(min=1)).exp2()
    live &= norms <= OUTLIER_RATIO * typical
    rows, count = rows.where(live[..., None], 0), live.sum((2, 3)).clamp(min=1)[..., None]
    return rows.sum((2, 3)) / count, rows.square().sum((2, 3)) / count


def _statistics(job: Permutation) -> None:
    assert job.mean is not None
    mean, square = _sample_moments(job.x, job.mask, job.x.shape[2])
    job.mean.copy_(mean)
    if job.variance is not None and (queries := job.queries) is not None:
        job.variance.copy_((square - mean.square()).clamp(min=0))
        for into, moment in zip(queries[2:], _sample_moments(queries.q, queries.mask, job.x.shape[2]), strict=True):
            into.copy_(moment)


def unpermute(plan: Plan, permutation: Permutation) -> None:
    plan.call(_unpermute, permutation)


def _unpermute(job: Permutation) -> None:
    assert job.rows is not None and job.occupancy is not None
    valid, _, sizes = job.occupancy
    rows, centroids = job.rows.transpose(1, 2).tensor_split([job.order.shape[2]], 2)
    if job.appends_centroids:
        shares = centroids[:, :, : sizes.shape[2]].float() / sizes[..., None]
        rows = rows + shares.repeat_interleave(job.group, 2)
    job.x.copy_(put(rows.masked_fill(~valid[..., None], 0), job.order, job.x.shape[1]).transpose(1, 2))


def select_by_means(
    plan: Plan, query_means: Tensor, key_means: Tensor, quota: Quota, layout: Blocks, token_bytes: int
) -> Blocks:
    plan.call(_select_by_means, query_means, key_means, quota, layout.occupancy.counts, layout.keep)
    return layout


def _select_by_means(query_means: Tensor, key_means: Tensor, quota: Quota, key_counts: Tensor, keep: Tensor) -> None:
    batch, heads, _, size = query_means.shape
    keys = key_means[:, :, : quota.columns].flatten(0, 1).mT
    keep.fill_(True)
    for rows in settings.slabs(quota.rows, batch * heads * quota.columns, _SCORES):
        scores = torch.bmm(query_means[:, :, rows].reshape(len(keys), -1, size), keys)
        _select(scores.view(batch, heads, -1, quota.columns), quota, size**-0.5, key_counts, keep[:, :, rows])


def select_by_scores(plan: Plan, scores: Tensor, quota: Quota, key_counts: Tensor, keep: Tensor) -> None:
    plan.call(_select, scores, quota, 1.0, key_counts, keep)


def _select(scores: Tensor, quota: Quota, sharpness: float, key_counts: Tensor, keep: Tensor) -> None:
    """Marks in `keep` the best of each row of `scores`, and all pairs that have no score."""
    _, heads, rows, columns = scores.shape
    filled = (key_counts[:, :, None, :columns] > 0).repeat_interleave(heads // key_counts.shape[1], 1)
    scores = scores.nan_to_num(-SCORE_LIMIT).clamp(-SCORE_LIMIT, SCORE_LIMIT).masked_fill(~filled, EMPTY_SCORE)
    ranked, blocks = scores.sort(descending=True, stable=True)
    chosen = (torch.arange(columns, device=scores.device) < quota.top).expand_as(scores)
    if quota.share is not None:
        mass = ((ranked - ranked[..., :1]) * sharpness).exp().cumsum(3)
        chosen = chosen | (mass <= quota.share * mass[..., -1:])
    keep.fill_(True)[:, :, :rows, :columns] = torch.zeros_like(chosen).scatter_(3, blocks, chosen) & filled
