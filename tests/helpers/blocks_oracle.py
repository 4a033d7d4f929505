"""Blocks, their means and masks of keys, written apart from the package."""

import itertools
import math

import torch

from tests.helpers import oracle


def block_labels(grid, chunk, length, tiled):
    """Each token's block, with runs of the context after the video's blocks. Also the number of the latter."""
    labels = oracle.chunk_labels(grid, chunk, length)
    if tiled and grid is not None:
        frames, height, width, start = (*grid, 0)[:4]
        boxes = labels[start : start + frames * height * width].view(frames, height, width)
        corners = itertools.product(*(range(0, size, step) for size, step in zip(grid[:3], chunk, strict=True)))
        for number, (t, h, w) in enumerate(corners):
            boxes[t : t + chunk[0], h : h + chunk[1], w : w + chunk[2]] = number
    video, context = int(labels.max()) + 1, labels < 0
    labels[context] = video + torch.arange(int(context.sum())) // math.prod(chunk)
    return labels, video


def label_means(x, labels, mask=None):
    """[B, H, blocks, D], and which blocks have a token: [B, blocks]."""
    members = (labels == torch.arange(int(labels.max()) + 1)[:, None]).to(x.device).expand(len(x), -1, -1)
    members = members if mask is None else members & mask[:, None]
    weights = members / members.sum(2, keepdim=True).clamp(min=1).double()
    return torch.einsum("bns,bshd->bhnd", weights.to(x.dtype), x), members.any(2)


def some_keys(batch, keys, device):
    """Scattered holes. The first half of the last sample is all holes, which empties whole blocks."""
    mask = torch.rand(batch, keys, generator=torch.Generator().manual_seed(4)) < 0.8
    mask[-1, : keys // 2] = False
    return mask.to(device)


def with_nan(function, mask):
    """Calls the function with NaN in the masked keys and values."""
    return lambda q, k, v, *more: function(
        q, *(x.masked_fill(~mask[:, :, None, None], math.nan) for x in (k, v)), *more
    )
