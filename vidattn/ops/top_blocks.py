"""The op that keeps the best pairs of blocks, by scores that the caller gives."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.selection import EMPTY_SCORE, SCORE_LIMIT, Quota, Selection
from vidattn.ops.library import gradient_free_op
from vidattn.ops.orders import TokenOrder, block_sizes, slot_tokens


class TopCall(NamedTuple):
    scores: Tensor  # fp32 [B, H or 1, query blocks, key blocks]
    key_mask: Tensor | None
    key_tokens: Tensor | None  # int32 [B, Hk, slots], in place of the order's own
    queries: TokenOrder
    keys: TokenOrder
    selection: Selection
    at_least: int  # key blocks
    across_rows: bool  # A head's query blocks share one budget,
    across_heads: bool  # and so do a sample's heads.

    @property
    def quota(self) -> Quota:
        quota = self.selection.quota(self.queries.video_blocks, self.keys.video_blocks)
        top = max(quota.top, self.at_least)
        return quota._replace(rows=quota.rows if top < quota.columns else 0, top=top)


def _empty(call: TopCall) -> tuple[Tensor, Tensor]:
    """Allocates the result, and an empty tensor, as the dispatcher takes no tuple of one."""
    return call.scores.new_empty(call.scores.shape, dtype=torch.bool), call.scores.new_empty(0, dtype=torch.bool)


def _plan(plan: Plan, call: TopCall) -> tuple[Tensor, Tensor]:
    (keep, nothing), quota = map(plan.empty_like, _empty(call)), call.quota
    if quota.rows == 0:
        plan.call(Tensor.fill_, keep, True)
        return keep, nothing
    scores = call.scores[:, :, : quota.rows, : quota.columns]
    sizes = block_sizes(plan, call.keys, slot_tokens(plan, call.keys, call.key_tokens), call.key_mask, len(keep))
    if call.across_rows:
        pairs = max(quota.rows * call.at_least, call.selection.quota(1, quota.rows * quota.columns).top)
        heads = keep.shape[1] if call.across_heads else 1
        plan.call(_keep_best_pairs, scores, sizes, heads, pairs, keep)
    else:
        backend_of(plan).select_by_scores(plan, plan.contiguous(scores), quota, sizes, keep)
    return keep, nothing


def _keep_best_pairs(scores: Tensor, sizes: Tensor, heads: int, pairs: int, keep: Tensor) -> None:
    """Lets so many `heads` share their `pairs`. `cluster`'s kernel for this takes only positive scores of 15 bits."""
    rows, columns = scores.shape[2:]
    filled = (sizes[:, :, None, :columns] > 0).repeat_interleave(scores.shape[1] // sizes.shape[1], 1)
    scores = scores.nan_to_num(-SCORE_LIMIT).clamp_(-SCORE_LIMIT, SCORE_LIMIT).masked_fill_(~filled, EMPTY_SCORE)
    contests = scores.scatter_(3, scores.argmax(3, keepdim=True), math.inf).reshape(-1, heads * rows * columns)
    best = contests.argsort(descending=True, stable=True)[:, : heads * pairs]
    chosen = torch.zeros_like(contests, dtype=torch.bool).scatter_(1, best, True)
    keep.fill_(True)[:, :, :rows, :columns] = chosen.reshape(scores.shape) & filled


_op = gradient_free_op("top_blocks", TopCall, 2, _empty, _plan)


def top_blocks(call: TopCall) -> Tensor:
    """Returns the mask of the pairs to keep, for checked scores that are not empty."""
    return _op(call)[0]
