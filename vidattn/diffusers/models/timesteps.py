"""How a model is told its timestep, and where on a schedule that timestep stands."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.diffusers.models.grids import Inputs


def _as_listed(scheduler: Any) -> Iterator[Tensor]:
    yield torch.as_tensor(scheduler.timesteps).cpu()


class Convention(NamedTuple):
    """How the pipelines of a model pass the timestep.

    `given` picks values from the forward's arguments, of which the largest is the video's: conditions have less noise.
    `forms` yields the scheduler's timesteps in each form that a pipeline may pass them in.
    """

    given: Callable[[Inputs], Any] = lambda inputs: inputs.get("timestep")
    forms: Callable[[Any], Iterator[Tensor]] = _as_listed
    known: bool = True  # If not, a value that is on no schedule may be in another form.


def _noise_levels(scheduler: Any) -> Iterator[Tensor]:
    """Yields the forms of Cosmos 1, Anima, Cosmos 2.5 and Cosmos 2."""
    (timesteps,) = _as_listed(scheduler)
    yield timesteps
    yield timesteps / 1000
    yield timesteps.bfloat16() / 1000
    if (sigmas := getattr(scheduler, "sigmas", None)) is not None:
        sigmas = torch.as_tensor(sigmas).cpu()[: len(timesteps)]
        yield sigmas
        yield sigmas / (sigmas + 1)


def _with_waiting_frames(scheduler: Any) -> Iterator[Tensor]:
    """Yields the forms of diffusion forcing, where a frame that has not started is at 999, whatever the schedule."""
    (timesteps,) = _as_listed(scheduler)
    yield timesteps
    yield torch.cat([timesteps.new_full((1,), 999), timesteps[1:]])


def _last_value(inputs: Inputs) -> Tensor:
    return torch.as_tensor(inputs["timestep"]).flatten()[-1]


def _of_last_video_token(inputs: Inputs) -> Tensor:
    return inputs["timestep"][inputs["timestep_indices"][inputs["video_indices"][-1:]]]


USUAL = Convention()
UNKNOWN = Convention(known=False)
COSMOS = Convention(_last_value, _noise_levels)  # Its conditioning frames come first, and may have more noise.
COSMOS_3 = Convention(lambda inputs: inputs.get("vision_timesteps"))
MINIMAX_H3 = Convention(_of_last_video_token)  # It lists the audio's timesteps too, and time runs upward.
SKYREELS = Convention(forms=_with_waiting_frames)


def rounded(timesteps: Tensor) -> Tensor:
    """Returns `[casts, steps]` in float64: the timesteps as they are, and after each cast that a pipeline makes."""
    exact = timesteps.detach().double()
    # No pipeline makes a noise level below 1 whole.
    casts = [exact, *(torch.where(exact >= 1, whole, exact) for whole in (exact.trunc(), exact.round()))]
    casts += [(exact / 1000).to(dtype).double() * 1000 for dtype in (torch.half, torch.bfloat16)]
    return torch.stack([x.to(dtype).double() for x in casts for dtype in (torch.double, torch.half, torch.bfloat16)])


def positions_of(value: float, forms: list[Tensor]) -> list[int]:
    """Returns the positions at which `value` stands in some `rounded` form. Rounding may make several steps alike."""
    matches = [((form - value).abs() <= 1e-5 * abs(value)).any(0) for form in forms]
    return sorted({position for match in matches for position in match.nonzero()[:, 0].tolist()})


def position_viewed(given: Any, timesteps: Any) -> int | None:
    """Returns the position of the one element of `timesteps` that `given` is a view of, if it is. It needs no sync."""
    if not (isinstance(given, Tensor) and isinstance(timesteps, Tensor) and timesteps.stride() == (1,)):
        return None
    repeats = all(size == 1 or stride == 0 for size, stride in zip(given.shape, given.stride(), strict=True))
    if not repeats or (given.dtype, given.device) != (timesteps.dtype, timesteps.device):
        return None
    position = (given.data_ptr() - timesteps.data_ptr()) // timesteps.element_size()
    return position if 0 <= position < len(timesteps) else None
