"""Dense attention that tries the candidates on the same inputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vidattn.config.build import build
from vidattn.core.position import Position
from vidattn.recording import stopwatch
from vidattn.recording.probes import draw_probes
from vidattn.schedule import position_names
from vidattn.tuning.candidates import Candidate
from vidattn.variants.base import Attention


class Trial(NamedTuple):
    """One call, run by every candidate. The sums of squares are estimates, over the video's queries."""

    squared_errors: Tensor  # [candidates]
    squared_size: Tensor
    times: list[stopwatch.Elapsed]


class Observer(Attention):
    """Runs the candidate numbered `running`. While `trials` is a list, each call runs them all and adds a trial."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        super().__init__()
        self.variants = nn.ModuleList(build(candidate.attention) for candidate in candidates).eval()
        self._takes_position = tuple(position_names(self.variants))
        self.running = 0
        self.trials: list[Trial] | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        position = Position(*[options.pop(name, None) for name in Position._fields])

        def call_of(variant: Any) -> partial[Tensor]:
            return partial(variant, q, k, v, **options, **variant._position_keywords(position))

        if self.trials is None:
            return call_of(self.variants[self.running])()
        self.variants.to(q.device, q.dtype)
        dense, *others = map(call_of, self.variants)
        out, elapsed = stopwatch.timed(q.device, dense)
        # A variant chooses its blocks from all the queries, so it runs whole and only the comparison is sampled.
        probes = draw_probes(out, options["grid"])
        exact = out[:, probes.rows].float()
        errors, times = [exact.new_zeros(())], [elapsed]
        for other in others:
            approximate, elapsed = stopwatch.timed(q.device, other)
            errors.append(probes.squared_norm(approximate[:, probes.rows] - exact))
            times.append(elapsed)
            del approximate
        self.trials.append(Trial(torch.stack(errors), probes.squared_norm(exact), times))
        return out
