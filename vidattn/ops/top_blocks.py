"""The op that keeps each query block's best key blocks, by scores that the caller gives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.selection import Quota, Selection
from vidattn.ops.cache import run_planned
from vidattn.ops.dispatch import define_op
from vidattn.ops.orders import TokenOrder, block_sizes
from vidattn.ops.schema import Schema


class TopCall(NamedTuple):
    scores: Tensor  # fp32 [B, H or 1, query blocks, key blocks], with no gradient
    key_mask: Tensor | None
    queries: TokenOrder
    keys: TokenOrder
    selection: Selection
    at_least: int  # key blocks

    @property
    def quota(self) -> Quota:
        quota = self.selection.quota(self.queries.video_blocks, self.keys.video_blocks)
        top = max(quota.top, self.at_least)
        return quota._replace(rows=quota.rows if top < quota.columns else 0, top=top)


_SCHEMA = Schema(TopCall)


def _empty(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocates the result, and an empty tensor, as the dispatcher takes no tuple of one."""
    return scores.new_empty(scores.shape, dtype=torch.bool), scores.new_empty(0, dtype=torch.bool)


def _plan(plan: Plan, *flat: Any) -> tuple[Tensor, Tensor]:
    call = _SCHEMA.unflatten(flat)
    (keep, nothing), quota = map(plan.empty_like, _empty(*flat)), call.quota
    if quota.rows == 0:
        plan.call(Tensor.fill_, keep, True)
    else:
        scores = plan.contiguous(call.scores[:, :, : quota.rows, : quota.columns])
        sizes = block_sizes(plan, call.keys, call.key_mask, len(keep))
        backend_of(plan).select_by_scores(plan, scores, quota, sizes, keep)
    return keep, nothing


_op = define_op(
    "top_blocks",
    _SCHEMA.arguments,
    results=2,
    run=lambda *flat: run_planned(_plan, *flat),
    fake=_empty,
    gradients=lambda *_: (None,) * len(_SCHEMA.arguments),
)


def top_blocks(call: TopCall) -> Tensor:
    """Returns the mask of the pairs to keep, for checked scores that are not empty."""
    return _op(*_SCHEMA.flatten(call))[0]
