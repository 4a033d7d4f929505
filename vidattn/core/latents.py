"""Tells guidance branches by their latents and timesteps, which are equal in all branches of a step.

A branch's name would not do: the same names also come with other windows of a video, and with other conditions.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPREAD, _MIX_A, _MIX_B = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB  # SplitMix64's, less their signs


class Latents(NamedTuple):
    """What a forward denoises."""

    x: Tensor  # [B, ...]
    timestep: Any = None  # a number, or a tensor that may have a row for each sample
    turn: Hashable = None  # Forwards that differ in this are never branches of each other.


def can_compare(x: Any) -> bool:
    """Tells whether `x` is a plain tensor with values, and not one that is being traced, transformed or sharded."""
    is_plain = type(x) is Tensor and not x.is_meta and torch.func.debug_unwrap(x) is x and not torch.jit.is_tracing()
    return is_plain and x.ndim > 0 and x.numel() > 0


def _hashes(x: Tensor, rows: int) -> Tensor:
    """Returns a 64-bit hash of the bits in each of so many rows."""
    bits = x.detach().reshape(rows, -1).view(_INTEGERS[x.element_size()])
    mixed = torch.arange(bits.shape[1], device=x.device).mul_(_SPREAD).add(bits).mul_(_MIX_A)
    mixed.bitwise_xor_(mixed >> 31).mul_(_MIX_B)
    return mixed.bitwise_xor_(mixed >> 29).sum(1)


def fingerprints(latents: Latents) -> Tensor:
    """Returns int64 [B, 2]: the hashes of each sample's latents and timestep. They stay on the device."""
    x, timestep, samples = latents.x, latents.timestep, len(latents.x)
    result = x.new_zeros((samples, 2), dtype=torch.int64)
    result[:, 0] = _hashes(x, samples)
    if isinstance(timestep, int | float):
        result[:, 1] = hash(timestep)
    elif isinstance(timestep, Tensor) and can_compare(timestep := timestep.reshape(timestep.shape or (1,))):
        rows = samples if len(timestep) == samples else 1
        result[:, 1] = _hashes(timestep, rows).to(x.device, non_blocking=x.is_cuda)
    return result


def equal_parts(own: Tensor, earlier: Tensor | None) -> tuple[int, bool, bool]:
    """Compares fingerprints, with at most one wait for the device.

    Returns the number of equal parts in a batch, and whether a part has the latents, and the timesteps, of `earlier`.
    """
    if earlier is None and len(own) == 1:
        return 1, False, False
    rows = (own if earlier is None else torch.cat([own, earlier])).tolist()
    batch, before = rows[: len(own)], rows[len(own) :]
    size = next(size for size in range(1, len(batch) + 1) if batch == batch[:size] * (len(batch) // size))
    same_latents, same_timesteps = ([row[n] for row in batch[:size]] == [row[n] for row in before] for n in range(2))
    return len(batch) // size, same_latents, same_timesteps
