"""The state of one generation: what its guidance branches share, and the orders that `reuse` keeps."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from vidattn.core.handles import Handle
from vidattn.core.latents import Latents, equal_parts, fingerprints

Kept = weakref.WeakKeyDictionary[Handle, dict[Hashable, Any]]  # by variant

_USUAL_BRANCHES = 2  # Assumed in a run of one step, which has no later step to free its state.
_MAX_KEYED_RUNS = 8  # A cancelled run never ends, so the runs that were used longest ago are dropped.


class Step(NamedTuple):
    """Step `number`, counted from 0, of a schedule of `total`."""

    number: int
    total: int


class BranchPlace(NamedTuple):
    """Where a call stands among the guidance branches of its step."""

    choices: Kept  # that earlier branches made
    parts: int = 1  # The batch is so many branches, in equal parts.
    is_followed: bool = False  # A later branch is expected.
    orders: Kept | None = None  # for `reuse`, or None if this call must order afresh
    ends_run: bool = False


@dataclass
class _Branches:
    """The guidance branches of one evaluation of the model. A step may have several, as for the windows of a video."""

    choices: Kept = field(default_factory=weakref.WeakKeyDictionary)
    numbers: list[int] = field(default_factory=list)  # in the order of their first calls
    called: set[tuple[int, int | None]] = field(default_factory=set)  # Each layer and branch, if the host numbers them.
    may_share: bool = True  # False if one branch ran twice in a row: the next may belong to either of its windows.
    key: Hashable = None  # If it does not, forwards must agree on this and on `fingerprints`.
    fingerprints: Tensor | None = None


class Run:
    """One generation. Whatever is kept between its calls is kept here, and is freed with it."""

    def __init__(self) -> None:
        self.step: Step | None = None
        self.orders: Kept | None = weakref.WeakKeyDictionary()
        self.is_used = False  # by a variant that keeps state
        self._branches = _Branches()
        self._last_numbers: Sequence[int] = ()
        self._count = 0  # The most branches that this step has had,
        self._expected: int | None = None  # and that the step before had.

    def forget_branches(self) -> None:
        """Frees what the branches so far have chosen, so that no later call shares it."""
        self._branches.choices.clear()
        self._branches = _Branches()

    def end_step(self) -> None:
        self._expected, self._count = self._count or self._expected, 0
        self.forget_branches()

    def numbered(self, step: Step | None, layer: int, numbers: Sequence[int]) -> BranchPlace:
        """Places a call whose host numbers the branches. With no numbers, it shares nothing."""
        repeated = step == self.step and not self._branches.called.isdisjoint(_calls(layer, numbers))
        if repeated and step is not None and step.number == 0:  # This may be the next video.
            self.orders, self._count = weakref.WeakKeyDictionary(), 0
        if step != self.step or (repeated and step is None):
            self.end_step()
        elif repeated:
            self.forget_branches()
        self.step, branches = step, self._branches
        if repeated and list(numbers) == self._last_numbers:
            branches.may_share = False
        self._last_numbers = list(numbers)
        branches.called.update(_calls(layer, numbers))
        if not numbers:
            return BranchPlace(weakref.WeakKeyDictionary(), orders=self.orders)
        branches.numbers += [number for number in numbers if number not in branches.numbers]
        place = self._place(branches, len(numbers), 1 + max(map(branches.numbers.index, numbers)))
        return place if branches.may_share else place._replace(choices=weakref.WeakKeyDictionary(), is_followed=False)

    def compared(self, step: Step | None, latents: Latents) -> BranchPlace:
        """Places a forward by its latents. It waits for the device only if there is something to compare."""
        if step != self.step:
            self.end_step()
        self.step, branches, own = step, self._branches, fingerprints(latents)
        key = threading.get_ident(), latents.turn, latents.x.shape[1:], latents.x.dtype, latents.x.device
        earlier = branches.fingerprints if branches.key == key else None
        parts, same_latents, same_timesteps = equal_parts(own, earlier)
        if not (same_latents and same_timesteps):
            if same_timesteps:  # These are windows of a long video, and one's order would not fit the next.
                self.orders = None
            self.forget_branches()
            branches = self._branches
            branches.key, branches.fingerprints = key, own[: len(own) // parts]
        branches.numbers += range(len(branches.numbers), len(branches.numbers) + parts)
        return self._place(branches, parts, len(branches.numbers))

    def _place(self, branches: _Branches, parts: int, count: int) -> BranchPlace:
        """Returns the place of a call with which the step has had `count` branches."""
        self._count = max(self._count, count)
        is_last = self.step is not None and self.step.number == self.step.total - 1
        expected = self._expected or (_USUAL_BRANCHES if is_last else None)
        is_followed = expected is None or count < expected
        return BranchPlace(branches.choices, parts, is_followed, self.orders, is_last and not is_followed)


def _calls(layer: int, numbers: Sequence[int]) -> list[tuple[int, int | None]]:
    return [(layer, number) for number in numbers] or [(layer, None)]


class _ThreadRuns(threading.local):
    def __init__(self) -> None:
        self.runs: dict[Hashable, Run] = {}


class Runs:
    """The runs of a host that names them by a key. With no key, each thread has one at a time."""

    def __init__(self) -> None:
        self._keyed: dict[Hashable, Run] = {}  # The one used last comes last.
        self._threads, self._lock = _ThreadRuns(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, ()

    def place(self, key: Hashable, step: Step | None, layer: int, numbers: Sequence[int]) -> BranchPlace:
        """Places a call in the run of `key`. A new one begins when the step goes back."""
        runs, key = self._threads.runs if key is None else self._keyed, self._weakly(key)
        with self._lock:
            run = runs.pop(key, None)
            if run is None or _begins_anew(run, step):
                run = Run()
            runs[key] = run
            for old in list(runs)[:-_MAX_KEYED_RUNS]:
                runs.pop(old, None)
            return run.numbered(step, layer, numbers)

    def _weakly(self, key: Hashable) -> Any:
        """Refers weakly to a key that equals only itself, such as a request, so that its run dies with it."""
        if type(key).__hash__ is not object.__hash__ or not type(key).__weakrefoffset__:
            return key
        runs = weakref.ref(self)
        return weakref.ref(key, lambda dead: (own := runs()) and own._keyed.pop(dead, None))


def _begins_anew(run: Run, step: Step | None) -> bool:
    if step is None or run.step is None:
        return step != run.step
    return step.total != run.step.total or step.number < run.step.number
