"""The open recordings, which all threads share, and the call that each thread is in."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Hashable, Iterator

import torch

from vidattn.core.torch_internals import in_backward
from vidattn.recording.entries import Entry, Label, Site
from vidattn.recording.stopwatch import Elapsed


class Log:
    """Receives the entries of one recording."""

    def __init__(self, measuring: bool) -> None:
        self.measuring = measuring
        self.entries: list[Entry] = []


class _Thread(threading.local):
    def __init__(self) -> None:
        self.site: Site | None = None
        self.entry: Entry | None = None


THREAD = _Thread()
# By the shapes of a call, for as long as any recording measures.
CALLS: collections.Counter[Hashable] = collections.Counter()
DENSE_TIMES: dict[Hashable, list[Elapsed]] = {}

_LOCK = threading.Lock()
_open: tuple[Log, ...] = ()
_measuring = contextlib.ExitStack()  # Threads may close their recordings in any order, so they share one stance.


def is_open() -> bool:
    return bool(_open)


def is_measuring() -> bool:
    return bool(_open) and any(log.measuring for log in _open)


@contextlib.contextmanager
def opened(log: Log) -> Iterator[None]:
    """Gives a log the entries of all threads within the block. While any log measures, compiled code runs eagerly."""
    global _open
    with _LOCK:
        if log.measuring and not is_measuring():
            _measuring.enter_context(torch.compiler.set_stance("force_eager"))
            _measuring.callback(CALLS.clear)
            _measuring.callback(DENSE_TIMES.clear)
        _open = (*_open, log)
    try:
        yield
    finally:
        with _LOCK:
            _open = tuple(other for other in _open if other is not log)
            if not is_measuring():
                _measuring.close()


@contextlib.contextmanager
def at_site(site: Site) -> Iterator[None]:
    """Makes this thread's calls within the block belong to a site, unless they already belong to one."""
    outer = THREAD.site
    THREAD.site = outer or site
    try:
        yield
    finally:
        THREAD.site = outer


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps this thread's passes within the block out of every log. The call around it counts as a first one."""
    outer, THREAD.entry = THREAD.entry, new_entry(Label())
    try:
        yield
    finally:
        THREAD.entry = outer
        if outer is not None:
            outer.planned = True


def new_entry(label: Label) -> Entry:
    """Returns an empty entry at this thread's site."""
    layer, step = (None, None) if THREAD.site is None else THREAD.site[:2]
    return Entry(label, layer, step, in_backward())


def add(entry: Entry) -> None:
    """Adds a finished entry to every open log. One that does not measure gets only what it would have got alone."""
    for log in _open:
        if log.measuring:
            log.entries.append(entry)
        else:
            passes = [each for each in entry.passes if each.kernel != "unknown"]
            log.entries.append(dataclasses.replace(entry, passes=passes, measured_error=None))
