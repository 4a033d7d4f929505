"""What one generation showed, and the error and time that follow from it for any choice of candidates."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vidattn.tuning.candidates import Candidate
from vidattn.tuning.knapsack import cheapest

# Where a range of steps may end, as shares of the schedule: closer together where the steps' weights change fast.
_EDGES = (0.1, 0.2, 0.4, 0.6, 0.8, 0.9)


@dataclass(frozen=True, eq=False)
class Profile:
    """Candidate 0 is dense attention. A choice is the candidate's number for each step and layer, `[steps, layers]`."""

    candidates: tuple[Candidate, ...]
    costs: np.ndarray  # [candidates]: the time of a call, over dense attention's
    errors: np.ndarray  # [steps, layers, candidates]: the relative error of the attention's output
    gains: np.ndarray  # [steps, layers]: the relative error of the transformer's output, over that
    turns: tuple[range, ...]  # The steps that each transformer ran. At any other, errors and gains are NaN.

    @property
    def steps(self) -> list[int]:
        return [step for turn in self.turns for step in turn]

    def ranges(self) -> list[range]:
        """The runs of steps that share one choice. None spans two transformers."""
        edges = [round(share * len(self.errors)) for share in _EDGES]
        cuts = (sorted({turn.start, turn.stop, *(edge for edge in edges if edge in turn)}) for turn in self.turns)
        return [range(*ends) for turn_cuts in cuts for ends in pairwise(turn_cuts)]

    def output_errors(self) -> np.ndarray:
        """`[steps, layers, candidates]`: the error of the transformer's output if only that layer were sparse."""
        with np.errstate(invalid="ignore"):
            effects = np.nan_to_num(self.errors * self.gains[..., None], nan=np.inf, posinf=np.inf)
        effects[..., 0] = 0
        return effects

    def _squares(self) -> np.ndarray:
        """Each entry's part in the squared error. The layers' errors are taken as independent."""
        weights = step_weights(len(self.errors))
        return self.output_errors() ** 2 * (weights / weights[self.steps].sum())[:, None, None]

    def error(self, choice: np.ndarray) -> float:
        return float(np.take_along_axis(self._squares(), choice[..., None], 2).sum() ** 0.5)

    def cost(self, choice: np.ndarray) -> float:
        return float(self.costs[choice[self.steps]].mean())

    def fastest(self, budget: float) -> np.ndarray:
        ranges, squares = self.ranges(), self._squares()
        layers = squares.shape[1]
        picks = cheapest(
            np.repeat([len(steps) * self.costs for steps in ranges], layers, axis=0),
            np.concatenate([squares[steps].sum(0) for steps in ranges]),
            budget**2,
        )
        choice = np.zeros(squares.shape[:2], int)
        for steps, row in zip(ranges, picks.reshape(-1, layers), strict=True):
            choice[steps] = row
        return choice


def step_weights(total: int) -> np.ndarray:
    """The share of the signal that each step adds: 1 - SNR before / SNR after, with SNR = (1 - sigma) / sigma.

    This is its value for evenly spaced flow-matching steps under any shift: 1 at both ends, about 4 / total midway.
    """
    steps = np.arange(total)
    return total / ((steps + 1) * (total - steps))


def interpolate(measured: Mapping[int, np.ndarray], steps: range) -> np.ndarray:
    """Values at `steps`: on a line between the two nearest measurements, and level beyond the outermost."""
    known = sorted(measured)
    values = np.stack([measured[step] for step in known])
    return np.apply_along_axis(lambda column: np.interp(steps, known, column), 0, values)
