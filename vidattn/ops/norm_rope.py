"""q's and k's RMSNorm and RoPE in one kernel, for eager inference. It has no gradient, and no twin in PyTorch."""

import torch
from torch import Tensor

from vidattn.backends import readiness
from vidattn.core import settings
from vidattn.ops.cache import run_planned

MAX_WIDTH = 8192  # channels of all heads, which one program holds


def has_kernel(device: torch.device) -> bool:
    backend = settings.current().backend
    return backend == "triton" or (backend is None and device.type == "cuda" and readiness.fault(device) is None)


def norm_rope(
    inputs: tuple[Tensor, Tensor], weights: tuple[Tensor, Tensor], cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, ...]:
    """Returns q and k `[B, S, H, D]` normalised across all their heads, and then turned in pairs of channels."""
    from vidattn.backends.triton.passes import norm_rope as kernel

    return run_planned(kernel.norm_rope, inputs, weights, cos, sin, eps)
