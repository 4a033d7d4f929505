"""Packed sequences."""

import torch
from torch import Tensor

from vidattn.checks import check_device, check_tensor


def sequence_bounds(name: str, cu_seqlens: Tensor, x: Tensor) -> Tensor:
    """Bounds that are safe for the tokens of x, [1, total, H, D], whatever `cu_seqlens` holds.

    Refusing bad values would need a host sync. They are clamped into range instead, and made never to fall.
    """
    check_tensor(name, cu_seqlens, "[sequences + 1]")
    check_device(name, cu_seqlens, x)
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {cu_seqlens.dtype}")
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"{name} must hold at least 2 bounds, got {cu_seqlens.shape[0]}")
    return cu_seqlens.clamp(0, x.shape[1]).cummax(0).values.int()
