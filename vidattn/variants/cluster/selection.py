"""Chooses the pairs of blocks that a `cluster` call computes exactly."""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core import settings
from vidattn.core.layouts import Blocks
from vidattn.core.order import cdiv
from vidattn.core.selection import Quota, Selection
from vidattn.ops.blocks import Blocking
from vidattn.variants.cluster.centroids import SCORE_CHUNK, Centroids
from vidattn.variants.cluster.order import passes_of
from vidattn.variants.cluster.tree import Leaves

_MASSES = 2**23  # of block pairs, at one time


class Budget(NamedTuple):
    """A selection for one size of call."""

    selection: Selection
    blocking: Blocking

    @property
    def video(self) -> tuple[int, int]:
        """Returns the video's query blocks and key blocks."""
        return self.blocking.queries.video_blocks, self.blocking.keys.video_blocks

    @property
    def quota(self) -> Quota:
        return self.selection.quota(*self.video)

    @property
    def is_shared(self) -> bool:
        """Tells whether a head's query blocks share one budget. Otherwise each has its own, and goes by mass."""
        return self.blocking.fill and self.selection.cdf_threshold is None

    @property
    def max_pairs(self) -> int:
        """Returns a bound on the pairs that a head keeps, with those of the context."""
        (rows, columns), blocks = self.video, (self.blocking.queries.blocks, self.blocking.keys.blocks)
        if not self.is_shared:
            return self.quota.max_pairs(*blocks)
        return blocks[0] * blocks[1] - rows * columns + max(rows, self.selection.quota(1, rows * columns).top)


def select(plan: Plan, budget: Budget, queries: Leaves, keys: Centroids, layout: Blocks) -> None:
    """Fills `layout.keep`."""
    passes, quota, keep, scale = passes_of(plan), budget.quota, layout.keep, budget.blocking.softmax.scale
    batch, heads, query_blocks, key_blocks = keep.shape
    if not quota.rows:
        plan.call(Tensor.fill_, keep, True)
    elif budget.is_shared:
        pairs = query_blocks * key_blocks
        scores = plan.empty((batch, heads, cdiv(pairs, SCORE_CHUNK) * SCORE_CHUNK), torch.int16)
        scores = scores[:, :, :pairs].unflatten(2, keep.shape[2:])
        passes.scores(plan, queries, keys, budget.video, scale, scores)
        passes.keep_best(plan, scores, budget.max_pairs, keep)
    else:
        parts = queries.sizes.shape[2] // query_blocks
        for rows in settings.slabs(quota.rows, batch * heads * quota.columns, _MASSES):
            masses = passes.masses(plan, queries, keys, parts, rows, quota.columns, scale)
            with_context = slice(rows.start, None) if rows.stop == quota.rows else rows
            backend_of(plan).select_by_scores(plan, masses, quota, layout.occupancy.counts, keep[:, :, with_context])
