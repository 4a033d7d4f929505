"""The bound on 8-bit attention's error, and an input that strains it."""

import math

import torch

from tests.helpers.oracle import inputs

# fp8 keeps 3 bits after the point, so a weight and a value are each off by 2.7% on average, and int8 logits by 1%.
# On random values these errors do not cancel: they add up to 4%.
BOUND = 0.05


def error(found, wanted):
    return float((found.double() - wanted).norm() / wanted.double().norm())


def with_sink(device, keys, queries=128, share=0.95, place=77):
    """One key has `share` of every query's attention and a value near 0. The other values share a mean of size 1."""
    q, k, v = inputs(device, queries, keys, heads=1, size=128, dtype=torch.float32)
    q, v = 0.5 * q, v + torch.arange(128, device=device) % 2 * 2 - 1
    q[..., 0], k[..., 0], k[:, place], v[:, place] = 8, 0, 0, 0.01 * v[:, place]
    k[:, place, :, 0] = (math.log(keys * share / (1 - share)) + 0.125) * 128**0.5 / 8
    return [x.bfloat16() for x in (q, k, v)]
