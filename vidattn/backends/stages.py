"""Runs a plan's steps: when each buffer is allocated and freed, and which steps go to a second stream."""

import bisect
import functools
import itertools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.backends.readers import Address, Buffers

STREAM = -1  # This last entry of a run's buffers is the handle of the stream on which kernels are launched.

# Allocating takes the host as long as a launch. So buffers up to this size that only kernels use share one allocation,
# unless a memory checker needs each to have its own bounds.
_ARENA_BYTES = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 2**22
_ARENA_TOTAL = 2**26  # They live for the whole run, where the others take turns.
_ARENA_ALIGNMENT = 512


class PlanStep(NamedTuple):
    run: Callable[[Buffers], object]
    uses: Collection[int]
    makes: int | None = None  # a buffer that the step allocates itself
    constant: bool = False
    is_launch: bool = False  # of a compiled kernel, which needs only its buffers' addresses, and takes any stream
    aside: frozenset[int] | None = None  # the results of the `Plan.aside` that it is in


class Buffer(NamedTuple):
    placeholder: Tensor
    allocate: Callable[..., Tensor]  # `torch.empty` or `torch.zeros`


class _Stage(NamedTuple):
    """A step, with the buffers to allocate before it and those to free after it."""

    allocations: list[tuple[int, Callable[[], Tensor]]]
    run: Callable[[Buffers], object]
    frees: list[int]


@functools.cache
def _second_stream(first: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(first.device)


class _Aside:
    """Launches on the second stream. Their memory belongs to the first, which waits for them before it frees any."""

    def __init__(self, launches: list[PlanStep], results: frozenset[int], stream: torch.cuda.Stream) -> None:
        self.results, self._first, self._second = results, stream, _second_stream(stream)
        self._ready, self._done = torch.cuda.Event(), torch.cuda.Event()
        uses = {number for step in launches for number in step.uses}
        self.start, self.wait = (
            [_marker(self._fork, uses), *launches, _marker(self._leave, ())],
            _marker(self._join, uses),
        )

    def _fork(self, buffers: Buffers) -> None:
        self._ready.record(self._first)
        self._ready.wait(self._second)
        buffers[STREAM] = self._second.cuda_stream

    def _leave(self, buffers: Buffers) -> None:
        self._done.record(self._second)
        buffers[STREAM] = self._first.cuda_stream

    def _join(self, buffers: Buffers) -> None:
        self._done.wait(self._first)


def _overlapped(steps: Sequence[PlanStep], stream: torch.cuda.Stream) -> list[PlanStep]:
    """Moves to the second stream each aside that has only launches, unless the very next step would wait for it."""
    result: list[PlanStep] = []
    running: list[_Aside] = []
    groups = [(results, list(own)) for results, own in itertools.groupby(steps, lambda step: step.aside)]
    for (results, own), (_, following) in itertools.pairwise([*groups, (None, [])]):
        if results and following and results.isdisjoint(following[0].uses) and all(step.is_launch for step in own):
            running.append(_Aside(own, results, stream))
            result += running[-1].start
            continue
        for step in own:
            result += [*(aside.wait for aside in running if not aside.results.isdisjoint(step.uses)), step]
            running = [aside for aside in running if aside.results.isdisjoint(step.uses)]
    return result + [aside.wait for aside in running]


def _marker(run: Callable[[Buffers], object], holds: Collection[int]) -> PlanStep:
    return PlanStep(run, holds, is_launch=True)


class Stages:
    """Steps that are ready to run. The `given` buffers exist before them, and the `wanted` ones are left after."""

    def __init__(
        self,
        steps: Sequence[PlanStep],
        buffers: Sequence[Buffer],
        given: Collection[int],
        wanted: Collection[int],
        device: torch.device,
    ) -> None:
        self._stream = stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._handle, self._forks = None if stream is None else stream.cuda_stream, any(step.aside for step in steps)
        if stream is not None:
            steps = _overlapped(steps, stream)
        # A last step that does nothing allocates the outputs that no other step uses, such as empty ones.
        steps = [*steps, PlanStep(lambda buffers: None, wanted)]
        last_use = {number: position for position, step in enumerate(steps) for number in step.uses}
        as_tensors = {*given, *(number for step in steps if not step.is_launch for number in step.uses)}
        sizes = {n: buffers[n].placeholder.nbytes for n in last_use if n not in as_tensors}
        small = sorted((n for n, size in sizes.items() if 0 < size <= _ARENA_BYTES), key=sizes.__getitem__)
        small = small[: bisect.bisect(list(itertools.accumulate(map(sizes.__getitem__, small))), _ARENA_TOTAL)]
        self._arenas = [
            _arena({n: sizes[n] for n in small if buffers[n].allocate is allocate}, allocate, device)
            for allocate in dict.fromkeys(buffers[n].allocate for n in small)
        ]
        alive, self._stages = {*given, *small}, []
        for position, step in enumerate(steps):
            new = [(n, _allocator(buffers[n], device)) for n in step.uses if n not in alive and n != step.makes]
            frees = [n for n in step.uses if last_use[n] == position and n not in wanted and n not in small]
            self._stages.append(_Stage(new, step.run, frees))
            alive.update(step.uses)

    def run(self, buffers: Buffers) -> None:
        buffers[STREAM], arenas = self._handle, []
        for allocate, offsets in self._arenas:
            arenas.append(allocate())
            start = arenas[-1].data_ptr()
            for number, offset in offsets:
                buffers[number] = Address(start + offset)
        try:
            for allocations, run, frees in self._stages:
                for number, allocate in allocations:
                    buffers[number] = allocate()
                run(buffers)
                for number in frees:
                    buffers[number] = None
        except BaseException:
            if self._stream is not None and self._forks:  # The second stream may be using memory that is to be freed.
                self._stream.wait_stream(_second_stream(self._stream))
            raise


def _allocator(buffer: Buffer, device: torch.device) -> Callable[[], Tensor]:
    x = buffer.placeholder
    return functools.partial(buffer.allocate, tuple(x.shape), dtype=x.dtype, device=device)


def _arena(
    sizes: dict[int, int], allocate: Any, device: torch.device
) -> tuple[Callable[[], Tensor], list[tuple[int, int]]]:
    """Returns a function that allocates room for buffers of so many bytes, and where each starts in it."""
    *offsets, total = itertools.accumulate((size + -size % _ARENA_ALIGNMENT for size in sizes.values()), initial=0)
    return functools.partial(allocate, total, dtype=torch.uint8, device=device), list(zip(sizes, offsets, strict=True))
