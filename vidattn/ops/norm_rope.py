"""The norm and RoPE of q or k in one kernel, for eager inference. It has no gradient, and no fallback in PyTorch."""

import torch
from torch import Tensor

from vidattn.backends import readiness
from vidattn.core import settings
from vidattn.core.norm_rope import Norm, Rope
from vidattn.ops.cache import run_planned

MAX_WIDTH = 8192  # channels of one norm, which one program holds


def has_kernel(device: torch.device) -> bool:
    backend = settings.current().backend
    return backend == "triton" or (backend is None and device.type == "cuda" and readiness.fault(device) is None)


def norm_rope(x: Tensor, norm: Norm, rope: Rope | None) -> Tensor:
    """Returns q or k `[B, S, H, D]` normalised and then rotated. D is even."""
    from vidattn.backends.triton.passes import norm_rope as kernel

    return run_planned(kernel.norm_rope, x, norm, rope)[0]
