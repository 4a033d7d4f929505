"""Finds the pairs of blocks that each head needs to meet `max_error`, by trying a few budgets on probe queries.

1. A sample of a head's scores gives the limits that keep seven shares of its pairs, from 1/64 to 7/8.
2. Probe queries are drawn. Half of the chances are even. The others go to queries far from the mean of their group,
   which is all that the scores know of them, and weights undo that bias.
3. One pass over the keys and their centroids gives each probe's dense output, and its sparse output at every level.
4. The budget is interpolated between the last level above the bound and the next.
"""

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.ops.blocks import Blocking
from vidattn.variants.cluster.order import sample
from vidattn.variants.cluster.passes import passes_of
from vidattn.variants.cluster.probes import (
    LADDER,
    SCORE_SAMPLE,
    BudgetTrial,
    ErrorTarget,
    Levels,
    ProbeQueries,
    probe_shape,
)
from vidattn.variants.cluster.tree import Leaves


def needed_pairs(
    plan: Plan, trial: BudgetTrial, query_mask: Tensor | None, leaves: Leaves, blocking: Blocking, target: ErrorTarget
) -> Tensor:
    """Returns each head's count, int64 [B, H]."""
    passes, queries, (batch, heads, rows, columns) = passes_of(plan), blocking.queries, trial.scores.shape
    shape = batch, heads, *probe_shape(queries.grid.tokens, trial.v.shape[3])
    probes = ProbeQueries(plan.empty(shape, torch.int32), plan.empty(shape, torch.float32))
    video = trial.layout.query_order[:, :, : queries.video_blocks * queries.block]
    passes.draw_probes(plan, trial.q, query_mask, video, leaves, probes)

    levels = Levels(*(plan.empty((batch, heads, len(LADDER)), dtype) for dtype in (torch.int32, torch.int64)))
    passes.make_levels(plan, trial.scores, sample(plan, SCORE_SAMPLE, rows * columns), target.context, levels)
    squares, counts = plan.empty((*shape, len(LADDER)), torch.float32), plan.empty((batch, heads), torch.int64)
    passes.measure_errors(plan, trial, probes, levels.limits, blocking.softmax.scale, squares)
    passes.interpolate_counts(plan, squares, levels.counts, target, counts)
    return counts
