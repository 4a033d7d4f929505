"""Finds the denoising step and the run that a forward belongs to.

Counting forwards cannot: guidance takes one or two. Nor can one scheduler's index: another may be driving. The step is
that of a scheduler which agrees with the timestep that the model was given.
"""

import contextlib
import functools
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vidattn.core.runs import Run, Step
from vidattn.diffusers.models import timesteps
from vidattn.diffusers.models.timesteps import Convention
from vidattn.diffusers.steps import schedulers
from vidattn.diffusers.steps.schedulers import Schedule, schedule_of

# A transformer keeps its key through `remove`, so that the copies of its scheduler serve it after the next `apply`.
_KEYS: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()


class UnknownStep(Exception):
    """The step of a forward cannot be found. The message says why."""

    def __init__(self, why: str, remedy: str = "pass the pipeline that you run to vidattn.apply") -> None:
        super().__init__(why)
        self.remedy = f"Call vidattn.set_step(model, step, total) first, or {remedy}."


class NoScheduler(UnknownStep):
    """The pipeline has a loop of its own, with no scheduler."""


class Progress(NamedTuple):
    """Where a forward stands. `schedule` is None if the step was set by hand."""

    step: Step
    run: Run | None  # None if the step is only assumed.
    schedule: Schedule | None = None
    turn: object = None  # Only forwards that have the same one can be guidance branches of each other.


@dataclass(eq=False)
class _SetStep:
    """One call of `set_step`."""

    step: Step
    video: object  # The same until a video begins at step 0, or the step goes back.


class AmbiguousSchedulerMatch(NamedTuple):
    """Schedules that all fitted one forward, with their counts of steps. The first was taken to be driving.

    The others may be those of cancelled runs, so only what happens next can tell.
    """

    schedules: list[tuple[Schedule, int]]

    def was_wrong(self) -> bool:
        """Tells whether another of them has stepped since, and the first has not."""
        taken, *others = (schedule.steps > steps for schedule, steps in self.schedules)
        return any(others) and not taken


class StepTracker:
    """Tracks the denoising step: the one that the caller set, or else that of the scheduler which is driving."""

    def __init__(self, model: nn.Module, pipeline: object | None, previous: "StepTracker | None") -> None:
        self.key: str = _KEYS.setdefault(model, previous.key if previous else uuid.uuid4().hex)
        # Weak, so that `del pipe` frees the weights at once.
        self.pipelines: list[weakref.ref[Any]] = [] if pipeline is None else [weakref.ref(pipeline)]
        self.pipelines += [each for each in previous.pipelines if each() not in (None, pipeline)] if previous else []
        self.hooked: list[weakref.ref[Any]] = list(previous.hooked) if previous else []
        self.last_set: _SetStep | None = None  # by any thread
        self.local = threading.local()
        schedulers.add_follower(self)

    def follow(self, scheduler: Any = None) -> None:
        """Hooks a scheduler, by default those that the pipelines have now: users swap schedulers."""
        for each in [scheduler] if scheduler else [getattr(pipe(), "scheduler", None) for pipe in self.pipelines[::-1]]:
            if each is not None:
                if schedulers.hook(each, self.key) and _has_started(each):
                    self.on_new_schedule()  # It was swapped in and started unseen.
                if not any(known() is each for known in self.hooked):
                    self.hooked = [*(known for known in self.hooked if known() is not None), weakref.ref(each)]

    def _follow_caller(self) -> None:
        """Follows the calling pipeline too, so that one which was never passed to `apply` runs at no older set step."""
        if (scheduler := schedulers.of_calling_pipeline()) is not None:
            self.follow(scheduler)

    def unfollow(self) -> None:
        """Unhooks the schedulers that `follow` hooked."""
        for known in self.hooked:
            if (scheduler := known()) is not None:
                schedulers.unhook(scheduler, self.key)

    def set(self, step: Step | None) -> None:
        """Sets the step for this thread, and for every thread that has set none. None undoes that."""
        own = getattr(self.local, "set", None)
        if step is not None:
            self.follow()
            self._follow_caller()
            earlier = self._set_step()
            goes_on = earlier is not None and step.number > 0 and step.number >= earlier.step.number
            self.local.set = self.last_set = _SetStep(step, earlier.video if earlier and goes_on else object())
        elif own is None:
            self.last_set, self.local = None, threading.local()
        else:
            self.last_set = None if self.last_set is own else self.last_set
            vars(self.local).clear()

    def on_new_schedule(self) -> None:
        """Makes this thread follow the scheduler again, whichever thread set a step before."""
        if getattr(self.local, "set", None) is not None:
            self.set(None)
        self.local.outdated = self.last_set

    def _set_step(self) -> _SetStep | None:
        """Returns the step that this thread has set, or else the last that another set since its scheduler started."""
        others = None if self.last_set is getattr(self.local, "outdated", None) else self.last_set
        return getattr(self.local, "set", None) or others

    def read(self, convention: Convention, inputs: dict[str, Any], outcome: Callable[[Progress], object]) -> Progress:
        """Returns the progress of a forward with these arguments, or raises `UnknownStep`.

        `outcome` returns all that depends on the progress.
        """
        self.follow()
        if self._set_step() is not None:
            self._follow_caller()
        candidates = schedulers.followed_by(self.key)
        if (fixed := self._set_step()) is not None:
            return Progress(fixed.step, self._run_at_set_step(fixed.video, candidates), turn=fixed)
        if not candidates and any(each() is not None for each in self.pipelines):
            raise NoScheduler("its pipeline has no scheduler", "use a config with no steps rule, such as cluster")
        if not candidates:
            raise UnknownStep("this transformer follows no pipeline")
        ambiguous_match = vars(self.local).pop("ambiguous_match", None)
        if ambiguous_match is not None and ambiguous_match.was_wrong():
            why = "two runs take turns on this thread, and the last forward's timestep fitted both"
            raise UnknownStep(why, "give each run a thread of its own")
        given = convention.given(inputs)
        given = torch.func.debug_unwrap(given) if isinstance(given, Tensor) else given
        for scheduler in candidates:
            if (position := timesteps.position_viewed(given, getattr(scheduler, "timesteps", None))) is not None:
                return _advance(scheduler, position)
        value, causes = functools.cache(lambda: _largest(given)), []
        for number, scheduler in enumerate(candidates):
            try:
                progress = _advance(scheduler, _position(scheduler, convention, value))
            except UnknownStep as cause:
                causes.append(str(cause))
                continue
            fitting = list(_fitting(candidates[number + 1 :], convention, value)) if convention.known else []
            if rivals := [each.schedule for each in fitting if outcome(each) != outcome(progress)]:
                self.local.ambiguous_match = AmbiguousSchedulerMatch(
                    [(each, each.steps) for each in (progress.schedule, *rivals) if each]
                )
            starting = [each.schedule for each in (progress, *fitting) if each.schedule and not each.schedule.in_order]
            is_ambiguous = len(starting) > 1 and starting[0] is progress.schedule
            return progress._replace(turn=_memory_of(given)) if is_ambiguous else progress
        raise UnknownStep(causes[0])

    def _run_at_set_step(self, video: object, candidates: list[Any]) -> Run:
        """Returns a run that is this thread's own."""
        if getattr(self.local, "video", None) is not video:
            self.local.video, self.local.run = video, Run()
        if candidates and (schedule := schedule_of(candidates[0])).thread == threading.get_ident():
            schedule.run = self.local.run  # Its steps then free what the branches have shared.
        return self.local.run

    def __getstate__(self) -> dict[str, Any]:
        return {"key": self.key, "last_set": self._set_step()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, pipelines=[], hooked=[], local=threading.local())
        schedulers.add_follower(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StepTracker":
        """Copies the tracker, to follow the copy of its pipeline if there is one."""
        tracker = object.__new__(StepTracker)
        tracker.__setstate__(self.__getstate__())
        tracker.pipelines = [weakref.ref(memo[id(each())]) for each in self.pipelines if each() and id(each()) in memo]
        return tracker


def _memory_of(timestep: Any) -> object:
    """Returns the turn of a forward that fits the first step of several schedulers: the memory of its timestep.

    They may be one run's, as LTX-2 has one for the audio, and then its branches pass one tensor. Or they are those of
    requests that take turns, which start alike if they have one seed, but each with a tensor of its own. After
    the first step, their latents tell them apart.
    """
    return weakref.ref(timestep.untyped_storage()) if type(timestep) is Tensor else object()


def _largest(given: Any) -> float | None:
    """Reads the largest of the given timesteps. That is the one host sync, which a CUDA graph's capture forbids."""
    if given is None or not (given := torch.as_tensor(given)).numel():
        return None
    return None if given.is_cuda and torch.cuda.is_current_stream_capturing() else float(given.detach().max())


def _advance(scheduler: Any, position: int) -> Progress:
    """Notes a forward at `position` of the scheduler's timesteps, and returns its progress."""
    schedule = schedule_of(scheduler)
    if schedule.position is not None and position < schedule.position:
        schedule.run = Run()
    schedule.position, schedule.stepped = position, False
    return _progress(scheduler, position)


def _fitting(candidates: list[Any], convention: Convention, value: Callable[[], float | None]) -> Iterator[Progress]:
    """Yields the progress under each of this thread's schedulers that agrees with the timestep."""
    for scheduler in candidates:
        if schedule_of(scheduler).thread == threading.get_ident() and value() is not None:
            with contextlib.suppress(UnknownStep):
                yield _progress(scheduler, _position(scheduler, convention, value))


def _progress(scheduler: Any, position: int) -> Progress:
    schedule, count = schedule_of(scheduler), len(scheduler.timesteps)
    sigmas = getattr(scheduler, "sigmas", None)
    if isinstance(sigmas, Tensor) and len(sigmas) == count and position < count - 1 and sigmas[-1] == 0:
        count -= 1  # It lists the end of its last step as a timestep too.
    order = getattr(scheduler, "order", 1)  # Heun calls the model twice in every step but the last.
    return Progress(Step(position // order, -(-count // order)), schedule.run, schedule)


def _position(scheduler: Any, convention: Convention, read_value: Callable[[], float | None]) -> int:
    """Finds the forward's index into `scheduler.timesteps`, or raises if that scheduler is not driving it."""
    if not _has_started(scheduler):
        raise UnknownStep("the pipeline's scheduler has not started, so one that vidattn has not seen may be driving")
    schedule, index = schedule_of(scheduler), getattr(scheduler, "step_index", None)
    if index is not None and index >= len(scheduler.timesteps):
        raise UnknownStep("the pipeline's scheduler has finished")
    positions, value = [], read_value()
    if value is not None:
        if convention.forms not in schedule.forms:
            schedule.forms[convention.forms] = [timesteps.rounded(form) for form in convention.forms(scheduler)]
        positions = timesteps.positions_of(value, schedule.forms[convention.forms])
    if value is None or not (positions or convention.known):
        return _index_from_scheduler(scheduler, schedule, value)
    for position in _expected(scheduler, schedule, positions):
        if position in positions:
            return position
    raise UnknownStep(f"the transformer was given the timestep {value:g}, which its pipeline's scheduler is not at")


def _has_started(scheduler: Any) -> bool:
    """Tells whether the scheduler's timesteps were set. Until then, it holds none or those of training."""
    listed = getattr(scheduler, "timesteps", None)
    if listed is None or not len(listed):
        return False
    in_training = getattr(scheduler, "config", {}).get("num_train_timesteps")
    return getattr(scheduler, "num_inference_steps", None) is not None or len(listed) != in_training


def _expected(scheduler: Any, schedule: Schedule, positions: list[int]) -> list[int]:
    """Lists the positions that the scheduler's next forward may have, likeliest first."""
    if (index := getattr(scheduler, "step_index", None)) is not None:
        return [int(index)]
    expected = [] if (begin := getattr(scheduler, "begin_index", None)) is None else [int(begin)]
    if (last := schedule.position) is not None:
        expected = [last + 1, last, *expected] if schedule.stepped else [last, last + 1, *expected]
        if schedule.in_order:
            return [*expected, *range(last)]  # A loop may start anew, or step back as RePaint does.
    # A second-order schedule lists each timestep twice, and a step starts at the second.
    order = getattr(scheduler, "order", 1)
    return [*expected, *sorted(positions, key=lambda position: position % order)]


def _index_from_scheduler(scheduler: Any, schedule: Schedule, value: float | None) -> int:
    """Takes the scheduler's own index, where the timestep is on no schedule. Raises if only the timestep changes."""
    if not hasattr(scheduler, "step_index"):
        raise UnknownStep(
            "the pipeline's scheduler keeps no index, and the transformer was given none of its timesteps"
        )
    position = int(scheduler.step_index or getattr(scheduler, "begin_index", None) or 0)
    if position == schedule.position and value != schedule.given:
        raise UnknownStep("the transformer's timestep changed while its pipeline's scheduler stood still")
    schedule.given = value
    return position
