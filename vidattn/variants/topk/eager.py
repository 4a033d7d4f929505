"""The selection of `topk` in PyTorch, a slab of tokens at a time."""

import math

import torch
from einops import einsum, rearrange
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core import settings
from vidattn.core.selection import SCORE_LIMIT
from vidattn.variants.topk.candidates import Candidates

_SCORES = 2**21  # at one time


def best_blocks(plan: Plan, q: Tensor, candidates: Candidates, chosen: Tensor, scale: float, causal: bool) -> None:
    plan.call(_best_blocks, q, candidates, chosen, scale, causal)


def _best_blocks(q: Tensor, candidates: Candidates, chosen: Tensor, scale: float, causal: bool) -> None:
    batch, length, heads, _ = q.shape
    _, key_heads, blocks, _ = candidates.means.shape
    for rows in settings.slabs(length, batch * heads * blocks, _SCORES):
        queries = rearrange(q[:, rows].float(), "b s (h g) d -> b h g s d", h=key_heads)
        logits = einsum(queries, candidates.means, "b h g s d, b h n d -> b h g s n") * scale
        is_open = (candidates.firsts[:, None] <= candidates.lasts[rows, None])[:, None]
        is_own = (torch.arange(blocks, device=q.device) == candidates.own[:, rows, None])[:, None]
        if heads > key_heads:
            # A causal query's own block holds later keys, which must not sway the sum.
            rivals = is_open & ~is_own if causal else is_open
            logits = logits.masked_fill(~rivals[:, :, None], -math.inf).softmax(4)
        scores = logits.sum(2).nan_to_num(-SCORE_LIMIT).clamp(-SCORE_LIMIT, SCORE_LIMIT)
        scores = scores.masked_fill(is_own, math.inf).masked_fill(~is_open, -math.inf)
        ranked, numbers = (x[..., : chosen.shape[3]] for x in scores.sort(descending=True, stable=True))
        chosen[:, :, rows] = numbers.masked_fill(ranked == -math.inf, -1)
