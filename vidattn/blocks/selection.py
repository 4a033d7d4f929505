"""Keeps the best key blocks of each query block."""

from typing import Literal, cast

import torch
from torch import Tensor

from vidattn.blocks.order import Order, check_order_device, check_orders, check_pairs
from vidattn.core.checks import check_tensor
from vidattn.core.scalars import plain_number
from vidattn.core.selection import Selection
from vidattn.ops.top_blocks import TopCall, top_blocks


def top_k(
    scores: Tensor,
    query_order: Order,
    key_order: Order,
    *,
    count: int | None = None,
    sparsity: float | None = None,
    cdf_threshold: float | None = None,
    budget: Literal["block", "head", "call"] = "block",
) -> Tensor:
    """Returns which pairs of blocks to keep, as bool [B, H or 1, query blocks, key blocks].

    Each of the video's query blocks keeps its best blocks of the keys' video: as many as the most generous of the given
    rules allows, and at least one. Ties go to the earlier block, and NaN ranks last. A block whose keys are all masked
    takes no other's place. Every pair with a block of context is kept.

    Args:
        scores: [B or 1, H or 1, query blocks, key blocks]. They are compared in fp32, and get no gradient.
        count: the number of blocks to keep.
        sparsity: the share of blocks to skip. The number kept is rounded down.
        cdf_threshold: keep the best blocks while their share of the softmax over the video's scores stays within this.
        budget: with `head`, a head keeps its best pairs, whichever query blocks they belong to, so `count` and
            `sparsity` hold on average. With `call`, a sample's heads compete too. Each block still keeps its best.
    """
    check_tensor("scores", scores, "[B or 1, H or 1, query blocks, key blocks]")
    if not scores.is_floating_point():
        raise TypeError(f"scores must be floating point, got {scores.dtype}")
    check_orders(query_order, key_order)
    check_pairs("scores", scores, query_order, key_order)
    check_order_device("key_order", key_order, scores)
    if budget not in ("block", "head", "call"):
        raise ValueError(f"budget must be 'block', 'head' or 'call', got {budget!r}")
    if budget != "block" and cdf_threshold is not None:
        raise ValueError(f"cdf_threshold gives each query block a budget of its own, so budget cannot be {budget!r}")
    if count is None and sparsity is None and cdf_threshold is None:
        raise ValueError("top_k needs count, sparsity or cdf_threshold")
    selection, count = Selection.of(1.0 if sparsity is None else sparsity, cdf_threshold), _as_count(count)
    heads = -1 if key_order._by_content is None else key_order._heads
    scores = scores.detach().float().expand(key_order._batch, heads, -1, -1)
    if scores.numel() == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    orders = key_order._mask, key_order._by_content, query_order._tokens, key_order._tokens
    return top_blocks(TopCall(scores, *orders, selection, count, budget != "block", budget == "call"))


def _as_count(value: int | None) -> int:
    count = 1 if value is None else plain_number("count", value)
    if isinstance(count, bool) or not isinstance(count, int | torch.SymInt):
        raise TypeError(f"count must be an integer, got {value!r}")
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    return cast(int, count)
