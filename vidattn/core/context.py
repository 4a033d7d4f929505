"""The context of an attention call: its run, its step and its guidance branches. Every host fills one in.

A host makes it current on its thread. Ops read it when they run, so compiled code holds none of it.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.core import handles
from vidattn.core.handles import Handle
from vidattn.core.latents import Latents, can_compare
from vidattn.core.runs import BranchPlace, Run, Step


class Context:
    """What a host knows of one forward of its model, or of one call.

    Args:
        run: None if the host cannot tell one video from the next. Only the parts of a batch can then be branches.
        latents: by which the branches are found. Without them, and without a `place`, nothing is shared.
        place: that of a call whose branches the host has numbered.
        by_sample: each sample of the batch has a call of its own.
    """

    def __init__(
        self,
        run: Run | None = None,
        step: Step | None = None,
        latents: Latents | None = None,
        place: BranchPlace | None = None,
        by_sample: bool = False,
    ) -> None:
        self.run, self.step, self.by_sample, self._place = run, step, by_sample, place
        self._latents = latents if latents is not None and can_compare(latents.x) else None
        self.samples = None if self._latents is None else len(self._latents.x)
        self.has_branches = latents is not None or place is not None
        self.calls: collections.Counter[Handle] = collections.Counter()  # of each variant so far

    def place(self) -> BranchPlace:
        """Returns the place among the branches. It is found at the first call that asks, as that may cost a sync."""
        if self._place is None:
            self._place = self._find_place()
        return self._place

    def _find_place(self) -> BranchPlace:
        if self._latents is None:
            return BranchPlace(weakref.WeakKeyDictionary(), orders=None if self.run is None else self.run.orders)
        if self.run is None:
            return BranchPlace(weakref.WeakKeyDictionary(), Run().compared(None, self._latents).parts)
        self.run.is_used = True
        return self.run.compared(self.step, self._latents)

    def close(self, failed: bool = False) -> None:
        """Ends a forward, and frees what no later branch will read."""
        run, latents = self.run, self._latents
        if run is not None and failed:
            run.forget_branches()
        elif run is not None and latents is not None and run.is_used and _is_inference(latents.x):
            self.place()  # A forward that a cache has answered is a branch too.
        if self._place is not None and not self._place.is_followed:
            self._place.choices.clear()
        self.leave()

    def leave(self) -> None:
        """Lets go of the latents and the run, which autograd's nodes must not keep alive."""
        self._latents = self._place = self.run = None


def is_capturing(x: Tensor) -> bool:
    """Tells whether work on `x` would go into a CUDA graph."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _is_inference(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and not is_capturing(x)


class Numbers(NamedTuple):
    """A context as an op's arguments, for a host that is itself compiled and so can make none current."""

    layer: Tensor | None = None  # a handle, whose target is the host's `Runs` and the layer's number
    has_run: bool = False
    run: int = 0
    step: int = 0
    steps: int = 0  # 0 if the step is unknown
    branches: int = 0  # a bit for each

    def context(self) -> Context | None:
        if self.layer is None or (target := handles.find(self.layer).target) is None:
            return None
        (runs, layer), step = target, Step(self.step, self.steps) if self.steps else None
        numbers = [number for number in range(self.branches.bit_length()) if self.branches >> number & 1]
        return Context(place=runs.place(self.run if self.has_run else None, step, layer, numbers))


class _Current(threading.local):
    def __init__(self) -> None:
        self.context: Context | None = None
        self.unhosted = Run()  # With no context, all of a thread's calls count as one video.
        # Compiled code reads only these two.
        self.has_branches = False
        self.numbers: Numbers | None = None


CURRENT = _Current()


def make_current(context: Context | None) -> Context | None:
    """Makes this thread's calls belong to `context`. Returns the one that it replaces."""
    outer, CURRENT.context = CURRENT.context, context
    CURRENT.has_branches = context is not None and context.has_branches
    return outer


@contextlib.contextmanager
def in_context(context: Context) -> Iterator[None]:
    """Makes this thread's calls within the block belong to `context`."""
    outer = make_current(context)
    try:
        yield
    finally:
        make_current(outer)
