"""The PyTorch twins of the kernels that measure `max_error`."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn.backends.eager.passes import take
from vidattn.backends.plan import Plan
from vidattn.core import settings
from vidattn.variants.cluster.centroids import LAST
from vidattn.variants.cluster.probes import CHANNELS, LADDER, UNIT, BudgetTrial, ErrorTarget, Levels, ProbeQueries
from vidattn.variants.cluster.tree import JITTER, LEAF, Leaves

_LOGITS = 2**23  # of probes and keys, at one time


def draw_probes(plan: Plan, q: Tensor, mask: Tensor | None, order: Tensor, leaves: Leaves, into: ProbeQueries) -> None:
    plan.call(_draw_probes, q, mask, order, leaves, into)


def make_levels(plan: Plan, scores: Tensor, drawn: Tensor, context: int, into: Levels) -> None:
    plan.call(_make_levels, scores, drawn, context, into)


def measure_errors(
    plan: Plan, trial: BudgetTrial, probes: ProbeQueries, limits: Tensor, scale: float, into: Tensor
) -> None:
    plan.call(_measure_errors, trial, probes, limits, scale, into)


def interpolate_counts(plan: Plan, squares: Tensor, counts: Tensor, target: ErrorTarget, into: Tensor) -> None:
    plan.call(_interpolate_counts, squares, counts, target, into)


def _draw_probes(q: Tensor, mask: Tensor | None, order: Tensor, leaves: Leaves, into: ProbeQueries) -> None:
    valid = order >= 0 if mask is None else (order >= 0) & take(mask[:, None], order)
    rows = take(q.transpose(1, 2), order).float().unflatten(2, (-1, LEAF))
    squares = (rows - leaves.means[:, :, : rows.shape[2], None]).square().sum(4).flatten(2)
    squares = squares.where(valid & squares.isfinite(), 0)
    powers = (squares / squares.amax(2, keepdim=True).clamp(min=1e-30)).square()
    mean = powers.sum(2, keepdim=True).clamp(min=1) / valid.sum(2, keepdim=True).clamp(min=1)
    chances = (UNIT * (1 + powers / mean)).long() * valid
    ends, draws = chances.cumsum(2), torch.arange(math.prod(into.slots.shape[2:]), device=q.device)
    points = (draws * UNIT + draws * draws * JITTER // UNIT % UNIT) * ends[..., -1:] // (len(draws) * UNIT)
    slots = torch.searchsorted(ends, points, right=True).clamp(max=order.shape[2] - 1)
    own = chances.gather(2, slots)
    into.slots.copy_(slots.view_as(into.slots))
    into.weights.copy_((UNIT / own).where(own > 0, 0).view_as(into.weights))


def _make_levels(scores: Tensor, drawn: Tensor, context: int, into: Levels) -> None:
    scores = scores.flatten(2)
    ranked = scores[:, :, drawn].sort(descending=True).values
    live, fixed = (ranked >= LAST).sum(2, keepdim=True), context * len(drawn) // scores.shape[2]
    for level, share in enumerate(LADDER):
        wanted = (fixed + (live - fixed).clamp(min=0) * share // LADDER[-1]).clamp(min=1)
        limit = ranked.gather(2, wanted - 1).clamp(LAST, LAST if share == LADDER[-1] else None)
        into.limits[:, :, level], into.counts[:, :, level] = limit[..., 0], (scores >= limit).sum(2)


def _block_sums(weights: Tensor, values: Tensor, blocks: int) -> Tensor:
    """Returns [probes, blocks, channels + 1]: each block's weighted sum of `values`, and then of the weights alone."""
    values = F.pad(values, (0, 1), value=1).unflatten(0, (blocks, -1))
    return (weights.unflatten(0, (blocks, -1)).mT @ values).transpose(0, 1)


def _measure_errors(trial: BudgetTrial, probes: ProbeQueries, limits: Tensor, scale: float, into: Tensor) -> None:
    layout, (batch, heads, draws, parts), blocks = trial.layout, probes.slots.shape, trial.scores.shape[3]
    for sample, head in itertools.product(range(batch), range(heads)):
        own = sample, head * trial.k.shape[1] // heads
        valid, bias = layout.occupancy.valid[own][:, None], trial.centroids.bias[own][:, None]
        k, v = (x[own][: len(valid)].float() for x in (trial.k, trial.v))
        key_means, value_means = (x[own][: len(bias)].float() for x in trial.centroids[:2])
        for part, rows in itertools.product(range(parts), settings.slabs(draws, len(k), _LOGITS)):
            slots, channels = probes.slots[sample, head, rows, part], slice(part * CHANNELS, (part + 1) * CHANNELS)
            q = trial.q[sample, :, head][layout.query_order[sample, head][slots]].float().mT * scale
            logits = (k @ q).masked_fill_(~valid, -math.inf)
            top = logits.amax(0).clamp(min=-3e38)
            kept = (
                trial.scores[sample, head][slots // layout.query_block, None] >= limits[sample, head, :, None]
            ).float()
            sums = kept @ _block_sums(logits.sub_(top).exp_(), v[:, channels], blocks)
            if layout.fill_group:
                weights = (key_means @ q + bias - top).exp()
                sums += (1 - kept) @ _block_sums(weights, value_means[:, channels], blocks)
            outs = sums[..., :-1] / sums[..., -1:].clamp(min=1e-30)
            outs[:, :-1] -= outs[:, -1:]
            squares = outs.square().sum(2) * probes.weights[sample, head, rows, part, None]
            into[sample, head, rows, part] = squares.where(squares.sum(1, keepdim=True).isfinite(), 0)


def _interpolate_counts(squares: Tensor, counts: Tensor, target: ErrorTarget, into: Tensor) -> None:
    sums, levels = squares.sum((2, 3)), torch.arange(len(LADDER), device=squares.device)
    errors, bound = F.pad(sums[..., :-1], (0, 1)).sqrt(), target.max_error * sums[..., -1:].sqrt()
    met = (levels + 1).where(errors > bound, 0).amax(2, keepdim=True)
    above, below = (errors.gather(2, level) for level in ((met - 1).clamp(min=0), met))
    few, many = (counts.gather(2, level) for level in ((met - 1).clamp(min=0), met))
    low, high = ((count - target.context).clamp(min=1).float() for count in (few, many))
    saved = high - high * (low / high) ** ((bound - below) / (above - below))
    saved = saved.where(many < counts[..., -1:], (high - low) * (bound / above).square())
    into.copy_((many - saved.nan_to_num(0).where(met > 0, 0).long()).clamp(min=target.least)[..., 0])
