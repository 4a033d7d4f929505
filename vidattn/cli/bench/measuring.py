"""Times one variant and measures its error. A failure becomes part of the result."""

import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.cli.bench.entrants import Entrant, describe_error
from vidattn.config.build import class_of
from vidattn.core.grid import Grid, or_whole
from vidattn.core.position import Position
from vidattn.recording import stopwatch
from vidattn.recording.probes import estimate_error
from vidattn.recording.samples import Sample
from vidattn.schedule import attend

SECONDS = 0.4  # For each figure, unless the fewest calls take longer.
MIN_CALLS, MAX_CALLS = 3, 100


class Result(NamedTuple):
    """Means over the samples. What failed, or was not asked for, is None."""

    seconds: tuple[float | None, float | None]  # forward and backward
    error: float | None
    fault: str | None = None


def measure(entrant: Entrant, samples: Sequence[Sample], device: torch.device, backward: bool) -> Result:
    result, seconds = Result((None, None), None), SECONDS / len(samples)
    try:
        times, errors = zip(*(_forward(entrant, sample, device, seconds) for sample in samples), strict=True)
        result = Result((statistics.fmean(times), None), statistics.fmean(errors))
        if backward:
            back = statistics.fmean(_backward(entrant, sample, device, seconds) for sample in samples)
            result = result._replace(seconds=(result.seconds[0], back))
    except Exception as error:
        module = sys.modules.get(class_of(entrant.rule.attention, entrant.rule.place).__module__)
        return result._replace(fault=describe_error(error, getattr(module, "__file__", None)))
    return result


def _prepared(entrant: Entrant, sample: Sample, device: torch.device) -> tuple[Callable[[], Tensor], list[Tensor]]:
    """Returns the call, and its q, k and v. They are copies, as a user's variant may change them."""
    q, k, v = (x.to(device, copy=True) for x in sample[:3])
    heads, size = sample.q.shape[2:]
    variant = entrant.rule.build({"dim": heads * size, "heads": heads, "head_dim": size})
    variant.to(device, sample.q.dtype).eval()
    # q stands in for the layer's input.
    others = q.flatten(2).clone(), Position(sample.layer, sample.step, sample.steps)
    return partial(attend, variant, q, k, v, *others, grid=sample.grid, key_mask=None, scale=sample.scale), [q, k, v]


@torch.no_grad()
def _forward(entrant: Entrant, sample: Sample, device: torch.device, seconds: float) -> tuple[float, float]:
    """Returns the time and the error."""
    call, _ = _prepared(entrant, sample, device)
    out, shape = call(), (*sample.q.shape[:3], sample.v.shape[3])
    if not isinstance(out, Tensor) or out.shape != shape:
        got = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise ValueError(f"forward must return a tensor of the shape {list(shape)}, got {got}")
    q, k, v = (x.to(device) for x in sample[:3])
    grid = or_whole(None if sample.grid is None else Grid(*sample.grid), q.shape[1])
    error = float(estimate_error(out, q, k, v, grid, None, sample.scale))
    del out, q, k, v
    return _median(device, call, seconds), error


def _backward(entrant: Entrant, sample: Sample, device: torch.device, seconds: float) -> float:
    call, inputs = _prepared(entrant, sample, device)
    leaves = [x.requires_grad_() for x in inputs]
    out = call()
    gradients = partial(torch.autograd.grad, out, leaves, out.detach(), retain_graph=True, allow_unused=True)
    gradients()
    return _median(device, gradients, seconds)


def _median(device: torch.device, call: Callable[[], object], seconds: float) -> float:
    """Returns the median time of `call`, which has run before and so has compiled, over about so many seconds."""
    estimate = stopwatch.timed(device, call)[1]()
    count = min(MAX_CALLS, max(MIN_CALLS, round(seconds / max(estimate, 1e-6))))
    times = [stopwatch.timed(device, call)[1] for _ in range(count)]
    return statistics.median(read() for read in times)
