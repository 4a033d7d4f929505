"""Finds the latents and the timestep among the arguments of a forward. Guidance branches are told by them."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from vidattn.core.latents import Latents
from vidattn.diffusers.models.grids import Inputs
from vidattn.diffusers.models.timesteps import Convention

_LATENTS = "hidden_states", "latents", "vision_tokens"
_TIMESTEPS = "timesteps", "t", "sigma"  # What a registered model may have in place of `timestep`.


def latents_of(inputs: Inputs, convention: Convention, turn: Hashable) -> Latents | None:
    """Returns a forward's latents, or None if it has no such argument.

    Under another name, they are the floating-point tensor with most dimensions, or among sequences the longest.
    """
    named = [inputs[name] for name in _LATENTS if name in inputs]
    candidates = [own for x in named[:1] or inputs.values() if (own := _tensors(x))]
    if not candidates:
        return None
    tensors = max(candidates, key=lambda own: (own[0].ndim, own[0].shape[1] if own[0].ndim == 3 else 0))
    timestep = None
    with contextlib.suppress(KeyError):
        timestep = convention.given(inputs)
    if timestep is None:
        timestep = next((inputs[name] for name in _TIMESTEPS if name in inputs), None)
    return Latents(tensors[0] if len(tensors) == 1 else torch.cat([x.flatten() for x in tensors])[None], timestep, turn)


def _tensors(value: Any) -> list[Tensor]:
    """Returns the floating-point tensors of an argument, which may be a list of videos."""
    items = value if isinstance(value, list | tuple) else [value]
    return [x.detach() for x in items if isinstance(x, Tensor) and x.is_floating_point()]
