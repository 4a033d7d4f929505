"""Calibrates on a generation, and decides which of its forwards to measure in the time allowed."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vidattn.config.rules import load
from vidattn.core.runs import Step
from vidattn.diffusers.api import transformers_of
from vidattn.diffusers.forward.hooks import installation_of, temporarily_installed
from vidattn.diffusers.installation import Installation
from vidattn.diffusers.internals import has_cache
from vidattn.diffusers.steps.tracker import UnknownStep
from vidattn.schedule import position_names
from vidattn.tuning.candidates import DENSE, Candidate
from vidattn.tuning.observer import Observer
from vidattn.tuning.profile import Profile, interpolate
from vidattn.tuning.sensitivity import apportion, shrink_to_mean

# Together these keep tuning within three times the generation.
TRIAL_ALLOWANCE = 0.8  # Time for the candidates, over that of the generation's dense attention.
RERUN_ALLOWANCE = 0.85  # Repeated forwards for each step, in the rounds. With the first step's, still below 1.

MAX_TRIAL_STEPS = 10
MAX_RERUN_STEPS = 4
HOPELESS_COST = 2.0  # Over dense attention's time, with a margin for a cost that depends on the step.


@dataclass
class _Measurements:
    """What is known of one transformer. Errors and sensitivities are keyed by the step of their measurement."""

    installation: Installation
    observers: list[Observer]
    steps: set[int] = field(default_factory=set)
    reruns: dict[int, list[np.ndarray]] = field(default_factory=dict)  # The groups of layers to rerun at a step.
    errors: dict[int, np.ndarray] = field(default_factory=dict)  # [layers, candidates]
    sensitivities: dict[int, np.ndarray] = field(default_factory=dict)  # [layers]

    def finite_errors(self, step: int) -> np.ndarray:
        """Returns the errors `[layers, candidates]` at a step, with 0 for a candidate that failed."""
        return np.nan_to_num(self.errors[step], posinf=0)

    def layer_sensitivities(self) -> dict[int, np.ndarray]:
        """Returns the sensitivities. Those of a first rerun of all layers at once are apportioned by the next round."""
        first, *later = self.sensitivities
        if not later or len(self.reruns[first]) > 1:
            return self.sensitivities
        joint, like = self.sensitivities[first], self.sensitivities[later[0]]
        return self.sensitivities | {first: apportion(joint, self.finite_errors(first).max(1), like)}


class Calibrator:
    """Measures two things, in the first forward of some of the steps.

    A trial runs every candidate beside dense attention, for its error and its time. A rerun repeats the forward with
    one group of layers sparse, for their sensitivity: how much of their error reaches the transformer's output.
    """

    def __init__(self, pipe: Any, transformers: Sequence[nn.Module], candidates: Sequence[Candidate]) -> None:
        self.pipe, self.candidates = pipe, tuple(candidates)
        self.measurements = {model: self._prepare(model) for model in transformers}
        if len(counts := {len(measured.observers) for measured in self.measurements.values()}) > 1:
            raise ValueError(f"the two transformers must have as many layers as each other, got {sorted(counts)}")
        self.step = Step(0, 0)
        self.forwards = self.trials = 0
        self.rerunning = False
        self.time_ratios: list[list[float]] = []

    def _prepare(self, model: nn.Module) -> _Measurements:
        installation = Installation(model, load(DENSE.attention), self.pipe, installation_of(model))
        if has_cache(model):
            raise ValueError(
                f"{type(model).__name__} has a cache enabled, which skips the layers that tuning measures. "
                "Call disable_cache() on it, and enable the cache again after tuning."
            )
        observers = [Observer(self.candidates) for _ in range(installation.numbered)]
        for variants, observer in zip(installation.variants, observers, strict=False):
            variants.dense_0 = observer
        installation.reuses = True  # A candidate may.
        installation.position_names = position_names(observers)
        return _Measurements(installation, observers)

    @contextlib.contextmanager
    def attached(self, bar: Any) -> Iterator[None]:
        """Attaches the observers and hooks for a `with` block. `bar` is the tqdm that shows the progress."""
        self.bar = bar
        with contextlib.ExitStack() as stack:
            for model, measured in self.measurements.items():
                stack.enter_context(temporarily_installed(model, measured.installation))
                stack.enter_context(model.register_forward_pre_hook(self._before, with_kwargs=True))
                stack.enter_context(model.register_forward_hook(self._after, with_kwargs=True))
            yield

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.rerunning:
            return
        measured = self.measurements[model]
        try:
            self.step = measured.installation.read_progress(measured.installation.inputs(args, kwargs)).step
        except UnknownStep as why:
            raise ValueError(f"{type(self.pipe).__name__} cannot be tuned: the step is unknown, as {why}") from None
        self.bar.total = self.step.total
        self.bar.update(self.step.number - self.bar.n)
        due = self.step.number not in measured.steps and self._trial_is_due(measured)
        for observer in measured.observers:
            observer.trials = [] if due else None
        measured.steps.add(self.step.number)
        self.forwards += 1

    def _plan_reruns(self, model: nn.Module, measured: _Measurements) -> None:
        """Chooses the reruns: of each layer alone if there is time, and at several steps if there is more."""
        steps = max(1, _end_of_span(self.pipe, model, self.step.total) - self.step.number)
        allowed, layers = max(1, int(RERUN_ALLOWANCE * steps)), len(measured.observers)
        rounds = min(max(1, allowed // layers), self._affordable_rounds(steps))
        groups = np.array_split(np.arange(layers), min(layers, allowed))
        measured.reruns = {self.step.number + (2 * n + 1) * steps // (2 * rounds): groups for n in range(rounds)}
        # The first step weighs most, and its sensitivities can be a third of those that follow.
        if not rounds or rounds * len(groups) + 1 < steps:
            measured.reruns.setdefault(self.step.number, [np.arange(layers)])

    def _affordable_rounds(self, steps: int) -> int:
        """Counts the rounds of reruns that there is time for, each with its trial. 0 if dense attention wins by far."""
        costs = self._costs()[1:]
        if len(self.time_ratios) > 1 and costs.min() > HOPELESS_COST:  # A single call may have been compiling.
            return 0
        return int(np.clip(TRIAL_ALLOWANCE * steps / max(costs.sum(), 1e-9) - 1, 1, MAX_RERUN_STEPS))

    def _trial_is_due(self, measured: _Measurements) -> bool:
        if not measured.errors or self.step.number in measured.reruns:
            return True
        if self.step.number - max(measured.errors) < self.step.total / MAX_TRIAL_STEPS:
            return False
        return bool(self.trials * self._costs()[1:].sum() <= TRIAL_ALLOWANCE * self.forwards)

    def _after(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        measured, number = self.measurements[model], self.step.number
        if measured.observers[0].trials is None:
            return
        exact = _prediction(output)
        if not exact.isfinite().all():
            raise ValueError(f"with dense attention, {type(model).__name__} gave NaN or infinity at step {number}")
        measured.errors[number] = np.stack([self._collect(observer) for observer in measured.observers])
        self.trials += 1
        if len(measured.errors) == 1:
            self._plan_reruns(model, measured)
        if number in measured.reruns:
            measured.sensitivities[number] = self._sensitivities(
                measured, lambda: _prediction(model(*args, **kwargs)), exact
            )

    def _collect(self, observer: Observer) -> np.ndarray:
        """Returns each candidate's relative error over a layer's calls: some models make one for each sample."""
        trials, observer.trials = observer.trials, None
        if not trials:
            raise ValueError(f"{type(self.pipe).__name__} cannot be tuned: it skipped an attention layer")
        for trial in trials:
            seconds = [read() for read in trial.times]
            self.time_ratios.append([own / seconds[0] for own in seconds])
        errors = torch.stack([trial.squared_errors for trial in trials]).sum(0)
        size = torch.stack([trial.squared_size for trial in trials]).sum()
        return (errors / size.clamp(min=1e-30)).sqrt().nan_to_num(torch.inf, torch.inf).cpu().double().numpy()

    def _sensitivities(self, measured: _Measurements, rerun: Callable[[], Tensor], exact: Tensor) -> np.ndarray:
        """Reruns the forward with each group of layers sparse, and returns the sensitivities `[layers]`."""
        groups, errors = measured.reruns[self.step.number], measured.finite_errors(self.step.number)
        exact = exact.float()
        sensitivities = np.zeros(len(measured.observers))
        self.rerunning = True
        for count, group in enumerate(groups, 1):
            self.bar.set_postfix_str(f"rerun {count}/{len(groups)}")
            # The candidate with most error stands out best from the rounding of the later layers.
            for layer, worst in zip(group, errors[group].argmax(1).tolist(), strict=True):
                measured.observers[layer].running = worst
            if (size := np.linalg.norm(errors[group].max(1))) > 0:
                sensitivities[group] = float((rerun() - exact).norm() / exact.norm().clamp(min=1e-30)) / size
            for layer in group:
                measured.observers[layer].running = 0
        self.rerunning = False
        self.bar.set_postfix_str("")
        return shrink_to_mean(sensitivities, errors.max(1))

    def _costs(self) -> np.ndarray:
        """Returns each candidate's time over dense attention's, as a median, which drops compilation and noise."""
        return np.array([statistics.median_low(ratios) for ratios in zip(*self.time_ratios, strict=True)])

    def profile(self) -> Profile:
        """Returns the measurements, interpolated to every step that ran."""
        models = [measured for measured in self.measurements.values() if measured.sensitivities]
        if not models:
            raise ValueError(f"{type(self.pipe).__name__} ended before its transformer could be measured")
        spans = [range(min(measured.steps), max(measured.steps) + 1) for measured in models]
        errors = np.full((self.step.total, len(models[0].observers), len(self.candidates)), np.nan)
        sensitivities = np.full(errors.shape[:2], np.nan)
        for measured, span in zip(models, spans, strict=True):
            errors[span] = interpolate(measured.errors, span)
            sensitivities[span] = interpolate(measured.layer_sensitivities(), span)
        spans.sort(key=lambda span: span.start)
        return Profile(self.candidates, self._costs(), errors, sensitivities, tuple(spans))


def _prediction(output: Any) -> Tensor:
    """Returns a transformer's first result as one tensor. That of Cosmos 3 is a list, with one for each video."""
    first = output[0]
    return first if isinstance(first, Tensor) else torch.cat([video.flatten() for video in first])


def _end_of_span(pipe: Any, model: nn.Module, total: int) -> int:
    """Finds the step at which `model` stops running. Wan 2.2 changes transformers below a level of noise."""
    boundary = getattr(pipe, "config", {}).get("boundary_ratio")
    if boundary is None or pipe.transformer is None or model not in transformers_of(pipe.transformer):
        return total
    scheduler = pipe.scheduler
    noisier = int((scheduler.timesteps >= boundary * scheduler.config.num_train_timesteps).sum())
    return -(-noisier // getattr(scheduler, "order", 1))
