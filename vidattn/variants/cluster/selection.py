"""Chooses the pairs of blocks that a `cluster` call computes exactly.

A pair's score is the error to expect of skipping it: the attention that the block's mean queries give to the run's
centroids, times the variance of the logits within each group, times the spread of its values.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core import settings
from vidattn.core.layouts import Blocks
from vidattn.core.order import cdiv
from vidattn.core.records import map_leaves
from vidattn.core.selection import Quota, Selection
from vidattn.ops.blocks import Blocking
from vidattn.variants.cluster.bound import needed_pairs
from vidattn.variants.cluster.centroids import SCORE_CHUNK
from vidattn.variants.cluster.choices import Lead, first_part, repeat_first_part
from vidattn.variants.cluster.passes import passes_of
from vidattn.variants.cluster.pooling import Pooled
from vidattn.variants.cluster.probes import BudgetTrial, ErrorTarget

_MASSES = 2**23  # of block pairs, at one time


class Budget(NamedTuple):
    """A selection for one size of call."""

    selection: Selection
    blocking: Blocking
    max_error: float | None
    across_heads: bool = False  # A sample's heads share one budget.

    @property
    def video(self) -> tuple[int, int]:
        """Returns the video's query blocks and key blocks."""
        return self.blocking.queries.video_blocks, self.blocking.keys.video_blocks

    @property
    def quota(self) -> Quota:
        return self.selection.quota(*self.video)

    @property
    def is_by_error(self) -> bool:
        """Tells whether a head's query blocks share one budget. Otherwise each has its own, and goes by mass."""
        return self.max_error is not None or (self.blocking.fill and self.selection.cdf_threshold is None)

    @property
    def context_pairs(self) -> int:
        """Returns the pairs that are always kept, as one of their blocks lies outside the video."""
        return self.blocking.queries.blocks * self.blocking.keys.blocks - math.prod(self.video)

    @property
    def shared_pairs(self) -> int:
        """Returns the pairs that `sparsity` gives a head, with those of the context."""
        return self.context_pairs + max(self.video[0], self.selection.quota(1, math.prod(self.video)).top)

    @property
    def max_pairs(self) -> int:
        """Returns a bound on the mean of the pairs that a head keeps, with those of the context."""
        blocks = self.blocking.queries.blocks, self.blocking.keys.blocks
        if self.max_error is not None:
            return math.prod(blocks)
        return self.shared_pairs if self.is_by_error else self.quota.max_pairs(*blocks)


def select(
    plan: Plan, budget: Budget, q: Tensor, query_mask: Tensor | None, pooled: Pooled, layout: Blocks, lead: Lead
) -> None:
    """Fills `layout.keep`, with the mask that is given or else with that of the batch's first part."""
    if lead.mask is not None:
        plan.call(Tensor.copy_, layout.keep, lead.mask)
        return
    if lead.given.keep is not None:
        with plan.aside(layout.keep):
            passes_of(plan).unpack_mask(plan, layout.keep, budget.video[1], lead.given.keep)
        return

    def leading(record: Any) -> Any:
        return map_leaves(lambda x: first_part(x, lead.parts), record)

    own = layout._replace(keep=leading(layout.keep), occupancy=leading(layout.occupancy))
    with plan.aside(layout.keep):  # In 8 bits, k and v are rounded meanwhile.
        _choose(plan, budget, q, query_mask, pooled._replace(centroids=leading(pooled.centroids)), own)
    repeat_first_part(plan, layout.keep, lead.parts)


def _choose(plan: Plan, budget: Budget, q: Tensor, query_mask: Tensor | None, pooled: Pooled, layout: Blocks) -> None:
    queries, keys = pooled.queries, pooled.centroids
    assert queries is not None
    passes, quota, keep, scale = passes_of(plan), budget.quota, layout.keep, budget.blocking.softmax.scale
    batch, heads, query_blocks, key_blocks = keep.shape
    if not quota.rows:
        plan.call(Tensor.fill_, keep, True)
    elif budget.is_by_error:
        contests = 1 if budget.across_heads else heads
        pairs = heads // contests * query_blocks * key_blocks
        padded = plan.empty((batch, contests, cdiv(pairs, SCORE_CHUNK) * SCORE_CHUNK), torch.int16)
        scores = padded[:, :, :pairs].view(keep.shape)
        if not budget.blocking.fill:  # Dropping a block errs by its mass alone.
            plan.call(Tensor.fill_, keys.risk, 1)
        passes.scores(plan, queries, keys, budget.video, scale, scores)
        count: int | Tensor = heads // contests * budget.shared_pairs
        if budget.max_error is not None:
            assert pooled.keys.k_rows is not None and pooled.keys.v_rows is not None
            trial = BudgetTrial(q, pooled.keys.k_rows, pooled.keys.v_rows, keys, scores, layout)
            target = ErrorTarget(budget.max_error, budget.shared_pairs, budget.context_pairs)
            count = needed_pairs(plan, trial, query_mask, queries, budget.blocking, target)
        passes.keep_best(plan, padded[:, :, None, :pairs], count, keep.view(batch, contests, 1, pairs))
    else:
        parts = queries.sizes.shape[2] // query_blocks
        for rows in settings.slabs(quota.rows, batch * heads * quota.columns, _MASSES):
            masses = passes.masses(plan, queries, keys, parts, rows, quota.columns, scale)
            with_context = slice(rows.start, None) if rows.stop == quota.rows else rows
            backend_of(plan).select_by_scores(plan, masses, quota, layout.occupancy.counts, keep[:, :, with_context])
