"""Made-up q, k and v with the structure of a video. On random ones, every sparse variant would only show noise.

Regions of a few kinds drift through the video, with texture and noise on top. A token attends to those that look like
it and to those near it, and each head weighs the two differently.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn.core.grid import Grid
from vidattn.recording.samples import Sample

KINDS, FEATURES = 16, 32
LATE_STEP, STEPS = 40, 50


def scene(grid: Grid, batch: int, heads: int, size: int, dtype: torch.dtype, device: torch.device) -> Sample:
    """Returns the same sample for the same arguments, as a call of the first layer at a late step."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    axes = [torch.linspace(0, 1, length, device=device) for length in grid[:3]]
    places = torch.stack(torch.meshgrid(*axes, indexing="ij"), 3).flatten(0, 2)

    def waves(count: int, frequency: float) -> Tensor:
        """Returns [B, tokens, count] of variance 1, which change more slowly in time than in space."""
        directions = frequency * normal(batch, 3, count)
        directions[:, 0] /= 3
        return math.sqrt(2) * (places @ directions + 100 * normal(batch, 1, count)).cos()

    kinds = normal(KINDS, FEATURES)[waves(KINDS, 5).argmax(2)]
    looks = F.normalize(kinds + 0.7 * waves(FEATURES, 15) + 0.5 * normal(batch, grid.tokens, FEATURES), dim=2)
    q, k, v = (torch.empty(batch, grid.tokens, heads, size, dtype=dtype, device=device) for _ in range(3))
    for head in range(heads):
        # Irrational steps spread any number of heads evenly.
        by_place, sharpness = (0.3 + 0.618 * head) % 1, 6 + 6 * ((0.5 + 0.414 * head) % 1)
        shared = math.sqrt(1 - by_place) * looks @ normal(FEATURES, size) + math.sqrt(by_place) * waves(size, 6)
        for x in (q, k):  # A token's logit for itself is about `sharpness`.
            x[:, :, head] = math.sqrt(sharpness) * size**-0.25 * (shared + 0.5 * normal(batch, grid.tokens, size))
        v[:, :, head] = looks @ normal(FEATURES, size) + 0.5 * normal(batch, grid.tokens, size)
    return Sample(q, k, v, grid, 0, LATE_STEP, STEPS)
