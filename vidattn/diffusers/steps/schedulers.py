"""Finds the schedulers that may be driving a transformer: those of its pipelines, and all their copies.

A scheduler is hooked by giving that one object a subclass, which any copy or pickle of it keeps. The subclass notes
which thread last set or stepped it.
"""

import functools
import inspect
import itertools
import threading
import traceback
import weakref
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vidattn.core.runs import Run

_KEYS = "_vidattn"  # The attribute that holds the keys of the transformers that follow a scheduler.
_LOCK = threading.RLock()
_CLOCK = itertools.count(1)


@dataclass(eq=False)
class Schedule:
    """What is known of a scheduler since its timesteps were last set."""

    timesteps: Any = None
    thread: int | None = None  # The last one that set or stepped it,
    time: int = 0  # and when.
    position: int | None = None  # Of the last forward that it drove.
    given: float | None = None  # That forward's timestep, if it was not on the schedule.
    in_order: bool = False  # It has stepped, or a forward under it has failed: the next one cannot skip a step.
    stepped: bool = False  # It has stepped since that forward.
    steps: int = 0  # How often it has stepped.
    run: Run = field(default_factory=Run)
    forms: dict[Any, list[Tensor]] = field(default_factory=dict)  # Its timesteps on the host, for each convention.


class Follower(Protocol):
    """Hears when a scheduler that is hooked for its key has its timesteps set, on the thread that sets them."""

    key: str

    def on_new_schedule(self) -> None: ...


_SCHEDULES = WeakIdKeyDictionary()
_FOLLOWERS: "weakref.WeakSet[Follower]" = weakref.WeakSet()


def add_follower(follower: Follower) -> None:
    with _LOCK:
        _FOLLOWERS.add(follower)


def schedule_of(scheduler: Any) -> Schedule:
    """Returns the scheduler's current schedule. A new one begins whenever its timesteps are replaced."""
    timesteps = getattr(scheduler, "timesteps", None)
    with _LOCK:
        schedule = _SCHEDULES.setdefault(scheduler, Schedule(timesteps))
        if schedule.timesteps is not timesteps:
            schedule = _SCHEDULES[scheduler] = Schedule(timesteps, schedule.thread, schedule.time)
    return schedule


def followed_by(key: str) -> list[Any]:
    """Returns the schedulers that are hooked for `key`: this thread's first, and among those the last used."""
    thread = threading.get_ident()
    with _LOCK:
        found = [pair for pair in _SCHEDULES.items() if key in vars(pair[0]).get(_KEYS, ())]
    found.sort(key=lambda pair: (pair[1].thread == thread, pair[1].time), reverse=True)
    return [scheduler for scheduler, _ in found]


def hook(scheduler: Any, key: str) -> bool:
    """Makes `followed_by(key)` find the scheduler and its later copies. Returns False if it already did."""
    scheduler = _owner(scheduler)
    with _LOCK:
        if key in (keys := vars(scheduler).get(_KEYS, frozenset())):
            return False
        if not isinstance(scheduler, _Hooked):
            stock: type = type(scheduler)
            object.__setattr__(scheduler, "__class__", _hooked_class(stock))
        vars(scheduler)[_KEYS] = keys | {key}
        _touch(schedule_of(scheduler))
    return True


def unhook(scheduler: Any, key: str) -> None:
    """Undoes `hook`. The scheduler is as it was once no transformer follows it."""
    scheduler = _owner(scheduler)
    with _LOCK:
        if keys := vars(scheduler).pop(_KEYS, frozenset()) - {key}:
            vars(scheduler)[_KEYS] = keys
        elif isinstance(scheduler, _Hooked):
            object.__setattr__(scheduler, "__class__", _stock_class(scheduler))


def of_calling_pipeline() -> Any:
    """Returns the scheduler of the innermost diffusers pipeline whose call this thread is in, or None."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (frame for frame in frames if frame.f_code.co_qualname.endswith("Pipeline.__call__"))
    found = (getattr(frame.f_locals.get("self"), "scheduler", None) for frame in calls)
    return next((scheduler for scheduler in found if hasattr(scheduler, "set_timesteps")), None)


def _owner(scheduler: Any) -> Any:
    """Returns the scheduler inside a proxy that passes attributes on, as diffusers' server example has."""
    return getattr(getattr(scheduler, "set_timesteps", None), "__self__", scheduler)


def _touch(schedule: Schedule) -> None:
    schedule.thread, schedule.time = threading.get_ident(), next(_CLOCK)


def _after_set_timesteps(scheduler: Any) -> None:
    with _LOCK:
        _touch(schedule := Schedule(getattr(scheduler, "timesteps", None)))
        _SCHEDULES[scheduler] = schedule
        keys = vars(scheduler).get(_KEYS, ())
        followers = [follower for follower in _FOLLOWERS if follower.key in keys]
    for follower in followers:
        follower.on_new_schedule()


def _after_step(scheduler: Any) -> None:
    _touch(schedule := schedule_of(scheduler))
    schedule.in_order = schedule.stepped = True
    schedule.steps += 1
    schedule.run.end_step()


class _Hooked:
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty, (_stock_class(self),), self.__getstate__()


class _FromConfig:
    """Makes `scheduler.from_config(...)` give a hooked scheduler, as that is another way to copy one."""

    def __get__(self, scheduler: Any, hooked: type) -> Any:
        stock: Any = hooked.__bases__[0]

        @functools.wraps(stock.from_config)
        def from_config(*args: Any, **kwargs: Any) -> Any:
            made = stock.from_config(*args, **kwargs)
            for key in getattr(scheduler, _KEYS, ()):
                hook(made[0] if isinstance(made, tuple) else made, key)
            return made

        return from_config


def _stock_class(scheduler: _Hooked) -> type:
    return type(scheduler).__bases__[0]


def _empty(stock: type) -> Any:
    """Makes a hooked scheduler for `copy` or `pickle` to fill."""
    scheduler: Any = object.__new__(_hooked_class(stock))
    with _LOCK:
        _SCHEDULES[scheduler] = Schedule()
    return scheduler


@functools.cache
def _hooked_class(stock: type) -> type:
    """Makes a subclass with the name, module and signatures of `stock`, all of which diffusers reads."""

    def noting(name: str, note: Any) -> Any:
        @functools.wraps(getattr(stock, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = getattr(stock, name)(self, *args, **kwargs)
            if not torch.compiler.is_compiling():
                note(self)
            return result

        return method

    notes = {"set_timesteps": _after_set_timesteps, "step": _after_step}
    methods = {name: noting(name, note) for name, note in notes.items() if hasattr(stock, name)}
    methods |= {"from_config": _FromConfig()} if hasattr(stock, "from_config") else {}
    return type(stock.__name__, (stock, _Hooked), methods | {"__module__": stock.__module__})
