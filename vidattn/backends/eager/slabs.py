"""Cuts a call into slabs of queries, each with the keys that it may see, so that memory stays linear."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn.backends.eager.passes import slots_of, take
from vidattn.core import settings
from vidattn.core.layouts import Band, Blocks, Layout, Tokens
from vidattn.core.softmax import DROPOUT_BITS, DROPOUT_FACTORS

_SCORES = 2**21  # in one slab, unless a single row or block needs more


class Slab(NamedTuple):
    """Queries `rows`, as R equal runs. Each run has W keys: one range for all, or its own slots [B, H, R, W]."""

    rows: slice
    keys: slice | Tensor
    seen: Tensor | None  # bool, broadcasts to [B, H, R, run, W]; None if all are seen
    key_start: int = 0  # of the sequence
    bias: Tensor | None = None  # added to the logits, and shaped as `seen`


def _scores() -> int:
    return settings.current().table_size or _SCORES


def dropout_keeps(seeds: Tensor, keys: Tensor, dropout_p: float) -> Tensor:
    """Returns which weights dropout keeps, bit for bit as in the kernels."""
    spread, mix_a, mix_b = DROPOUT_FACTORS
    word = 0xFFFFFFFF
    bits = (seeds.long() ^ (keys.long() * spread)) & word
    bits = ((bits ^ (bits >> 16)) * mix_a) & word
    bits = ((bits ^ (bits >> 15)) * mix_b) & word
    return bits >> (32 - DROPOUT_BITS) >= round(dropout_p * 2**DROPOUT_BITS)


def in_window(diagonal: Tensor, keys: Tensor, layout: Band) -> Tensor:
    """Returns which keys each query sees. `diagonal` is the key that it is aligned with."""
    distance = keys - diagonal
    return ((distance >= -layout.left) | (layout.left < 0)) & ((distance <= layout.right) | (layout.right < 0))


def _bands(q: Tensor, k: Tensor, layout: Band) -> Iterator[Slab]:
    batch, length, heads, _ = q.shape
    query_bounds = [0, length] if layout.query_bounds is None else layout.query_bounds.tolist()
    key_bounds = [0, k.shape[1]] if layout.key_bounds is None else layout.key_bounds.tolist()
    valid = None if layout.key_valid is None else layout.key_valid.repeat_interleave(heads // k.shape[2], 1)
    for (start, end), (key_start, key_end) in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        height, shift = max(16, _scores() // (batch * heads * max(1, key_end - key_start))), key_end - end
        for first in range(start, end, height):
            last = min(first + height, end)
            low = key_start if layout.left < 0 else max(key_start, first + shift - layout.left)
            high = key_end if layout.right < 0 else min(key_end, last + shift + layout.right)
            if low >= high:
                continue
            seen = None if valid is None else valid[:, :, None, None, low:high]
            if layout.left >= 0 or layout.right >= 0:
                diagonal = torch.arange(first + shift, last + shift, device=q.device)[:, None]
                window = in_window(diagonal, torch.arange(low, high, device=q.device), layout)
                seen = window if seen is None else seen & window
            yield Slab(slice(first, last), slice(low, high), seen, key_start)


def keys_per_slot(layout: Blocks) -> Tensor:
    """Returns how many keys each row of the permuted k stands for: [B, Hk, rows]."""
    if not layout.fill_group:
        return layout.occupancy.valid
    counts = torch.cat([layout.occupancy.valid, layout.occupancy.sizes], 2)
    return F.pad(counts, (0, layout.key_length - counts.shape[2]))


def _blocks(q: Tensor, k: Tensor, layout: Blocks) -> Iterator[Slab]:
    batch, _, heads, _ = q.shape
    keep, size = (
        F.pad(layout.keep, (0, layout.centroid_blocks), value=True).expand(batch, heads, -1, -1),
        layout.query_block,
    )
    weights = keys_per_slot(layout).repeat_interleave(heads // k.shape[2], 1)
    biases = weights.clamp(min=1).float().log()
    if layout.centroid_bias is not None:
        own = layout.centroid_bias.repeat_interleave(heads // k.shape[2], 1)
        biases.narrow(2, layout.occupancy.valid.shape[2], own.shape[2]).copy_(own)
    widths = [max(1, int(n)) for n in torch.stack([row.sum(2).max() for row in keep.unbind(2)]).tolist()]
    max_pairs = _scores() // (batch * heads * size * layout.key_block)
    first = 0
    while first < len(widths):
        last, width = first + 1, widths[first]
        while last < len(widths) and (last + 1 - first) * max(width, widths[last]) <= max_pairs:
            last, width = last + 1, max(width, widths[last])
        kept, blocks = (x[..., :width] for x in keep[:, :, first:last].byte().sort(descending=True, stable=True))
        slots = (blocks[..., None] * layout.key_block + torch.arange(layout.key_block, device=q.device)).flatten(3)
        sizes = take(weights, slots.flatten(2)).view_as(slots)
        seen = (sizes > 0) & kept.bool().repeat_interleave(layout.key_block, 3)
        bias = None
        if layout.fill_group:
            centroids = slots - layout.occupancy.valid.shape[2]
            sources = centroids.clamp(min=0) // (layout.key_block // layout.fill_group)
            seen &= (centroids < 0) | ~keep[:, :, first:last].gather(3, sources.clamp_(max=keep.shape[3] - 1))
            bias = take(biases, slots.flatten(2)).view_as(slots)[:, :, :, None]
        yield Slab(slice(first * size, last * size), slots, seen[:, :, :, None], bias=bias)
        first = last


def _tokens(q: Tensor, k: Tensor, layout: Tokens) -> Iterator[Slab]:
    """Yields dense slabs under a mask. On a CPU, that is faster than gathering each token's own keys."""
    count, slots = layout.key_order.shape[1] // layout.key_block, slots_of(layout.key_order, k.shape[1])
    blocks = torch.where(slots < 0, count, slots // layout.key_block)
    band = Band(right=0 if layout.causal else -1, query_bounds=layout.bounds, key_bounds=layout.bounds)
    for slab in _bands(q, k, band):
        chosen = layout.chosen[:, :, slab.rows].long()
        chosen = chosen.masked_fill((chosen < 0) | (chosen >= count), count + 1)
        kept = chosen.new_zeros((*chosen.shape[:3], count + 2), dtype=torch.bool).scatter_(3, chosen, True)
        seen = kept.gather(3, blocks[:, None, None, slab.keys].expand(*chosen.shape[:3], -1))
        seen = seen.repeat_interleave(q.shape[2] // k.shape[2], 1)[:, :, None]
        yield slab._replace(seen=seen if slab.seen is None else seen & slab.seen)


def slabs(q: Tensor, k: Tensor, layout: Layout) -> Iterator[Slab]:
    if isinstance(layout, Tokens):
        return _tokens(q, k, layout)
    return _bands(q, k, layout) if isinstance(layout, Band) else _blocks(q, k, layout)
