"""Attention over chosen pairs of blocks."""

import torch
from torch import Tensor

from vidattn.blocks.content import cluster_call
from vidattn.blocks.order import Order, check_orders, check_pairs
from vidattn.core.checks import as_scale, check_device, check_tensor, checked_inputs
from vidattn.core.precision import Precision, as_precision, check_precision
from vidattn.core.selection import Fill, has_fill
from vidattn.core.softmax import Softmax, with_positive_scale
from vidattn.ops.attention import Inputs, nothing_to_attend
from vidattn.ops.pattern import ordered_attention
from vidattn.variants.cluster.parts import attend_by_mask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: Tensor,
    query_order: Order,
    key_order: Order,
    *,
    scale: float | None = None,
    precision: Precision = None,
    fill: Fill = None,
    correction: bool = False,
) -> Tensor:
    """Computes exact attention over the kept pairs of blocks, and returns [B, Sq, H, Dv]. A query with no key gives 0.

    Args:
        q: [B, Sq, H, D]. Tokens come and go in their original order.
        k: [B, Sk, Hk, D], where Hk divides H.
        v: [B, Sk, Hk, Dv].
        keep: bool [B or 1, H or 1, query blocks, key blocks], as `top_k` gives.
        scale: multiplies the scores; 1 / sqrt(D) by default.
        precision: as for `bsa`.
        fill: `centroids` lets each 32 skipped keys join the softmax as one key, as in `cluster`.
        correction: fit the remaining error on a few exact rows, and subtract the fit from all, as `cluster` does.
    """
    q, k, v = checked_inputs(q, k, v)
    check_orders(query_order, key_order, q, k)
    check_tensor("keep", keep, "[B or 1, H or 1, query blocks, key blocks]")
    if keep.dtype != torch.bool:
        raise TypeError(f"keep must be bool, got {keep.dtype}")
    check_device("keep", keep, q)
    check_pairs("keep", keep, query_order, key_order)
    if not isinstance(correction, bool):
        raise TypeError(f"correction must be True or False, got {correction!r}")
    fills = has_fill(fill)
    queries, keys = query_order._tokens, key_order._tokens
    precision = as_precision(precision, queries.block, keys.block)
    check_precision(precision, q, k, v)
    q, scale = with_positive_scale(q, as_scale("scale", scale))
    inputs = Inputs(q, k, v, key_order._mask)
    if inputs.is_empty:
        return nothing_to_attend(inputs).out
    if not (fills or correction) and query_order._by_content is None and key_order._by_content is None:
        return ordered_attention(inputs, keep, queries, keys, Softmax(scale), precision).out
    return attend_by_mask(cluster_call(inputs, query_order, key_order, scale, fills, precision, correction), keep)
