"""Finds the denoising step from a forward's sigma.

Counting forwards cannot: a sampler may call the model several times in a step, and may run only a part of a schedule.
"""

import bisect
import itertools
from collections.abc import Callable

from torch import Tensor

from vidattn.core.runs import Step

_SLACK = 0.05  # A sigma this share of a step above the next step's counts as that: samplers round it on the way.
_POINTS = 10_000  # The noise levels among which a sigma is looked up.


class Sigmas:
    """The whole schedule that a sampler's sigmas belong to, from the most noise to the least."""

    def __init__(self, sigmas: Tensor, percent_to_sigma: Callable[[float], float]) -> None:
        """Places `sigmas` in their schedule. `percent_to_sigma` maps 0 to the model's most noise, and 1 to none."""
        self.levels = sorted(_unsliced(sigmas), reverse=True)
        # A list typed by hand may still be a part. Steps of the same mean length then fill the rest.
        count = len(self.levels) - 1
        start, end = (_progress(sigma, percent_to_sigma) for sigma in (self.levels[0], self.levels[-1]))
        density = count / (end - start) if end > start else 0
        missing = round(start * density)
        self.before = missing if missing > 1 else 0  # Some whole schedules start a step below the most noise.
        self.total = self.before + max(count, 1) + round((1 - end) * density)

    def step(self, sigma: float) -> Step:
        """Returns the step that starts at `sigma`, or that passes it."""
        passed = sum(sigma <= low + _SLACK * (high - low) for high, low in itertools.pairwise(self.levels))
        return Step(min(self.before + passed, self.total - 1), self.total)


def _unsliced(sigmas: Tensor) -> list[float]:
    """Returns the schedule of which `sigmas` is a slice, or else `sigmas`.

    ComfyUI tells a sampler nothing of the steps that `denoise`, `start_at_step` or SplitSigmas cut off. But each of
    them cuts by slicing, so the whole schedule is still in the tensor's storage.
    """
    stored = sigmas.as_strided((sigmas.untyped_storage().nbytes() // sigmas.element_size(),), (1,), 0).tolist()
    noisy = [sigma for sigma in stored if sigma]  # A sampler that is told to finish early writes a 0 at that step.
    return stored if sigmas.is_contiguous() and noisy == sorted(noisy, reverse=True) else sigmas.tolist()


def _progress(sigma: float, percent_to_sigma: Callable[[float], float]) -> float:
    """Returns the share of the model's noise levels that lie above `sigma`."""
    return bisect.bisect_left(range(_POINTS), True, key=lambda n: percent_to_sigma(n / _POINTS) <= sigma) / _POINTS
