"""A plan: the steps of one call, worked out once for its shapes and then run on the tensors of each such call.

Code that plans sees placeholders: meta tensors with the sizes, strides and alignment of the real ones. It may take
views of them. All other work on tensors is a step: `plan.call`, `plan.compute` or a kernel launch.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from vidattn.backends.readers import Buffers, Reader, address_of, reader
from vidattn.backends.stages import Buffer, PlanStep, Stages
from vidattn.core.records import leaves
from vidattn.core.settings import Settings

Context = TypeVar("Context", bound=contextlib.AbstractContextManager[Any])

ALIGNMENT = 16  # bytes. Kernels are built apart for addresses that are multiples of this.


class Target(NamedTuple):
    """All that a plan depends on, beside its call's arguments."""

    device: torch.device
    stream: int  # The constants are written and read on one stream, so they need no events.
    capturing: bool  # a CUDA graph
    recording: bool
    deterministic: bool
    settings: Settings

    @property
    def backend(self) -> str:
        return self.settings.backend or ("triton" if self.device.type == "cuda" else "eager")


class Plan:
    """Collects steps until `finish`. From then on it never changes, so any number of threads can `run` it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.constant_bytes = 0
        self._placeholders: list[Tensor] = []
        self._numbers: dict[torch.UntypedStorage, int] = {}
        self._inputs = 0
        self._constants: set[int] = set()
        self._steps: list[PlanStep] = []
        self._zeroed: set[int] = set()
        self._once = False
        self._aside: frozenset[int] | None = None
        self._contexts: dict[type, Any] = {}
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        """Ends the planning, before `finish`."""
        self._contexts = {}
        self._exits.__exit__(*error)

    def context(self, kind: type[Context]) -> Context:
        """Returns the plan's one `kind(plan)`, which is entered at its first use, and left when planning ends."""
        if kind not in self._contexts:
            self._contexts[kind] = self._exits.enter_context(kind(self))  # type: ignore[call-arg]
        return self._contexts[kind]

    def input(self, x: Tensor) -> Tensor:
        """Returns a placeholder for the next tensor that `run` takes. Inputs come before all other buffers."""
        assert self._inputs == len(self._placeholders)
        self._inputs += 1
        offset = x.data_ptr() % ALIGNMENT // x.element_size()
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        storage = torch.empty(offset + extent, dtype=x.dtype, device="meta")
        return self._register(storage.as_strided(x.shape, x.stride(), offset))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a contiguous buffer, which each run allocates for its first step and frees after its last."""
        return self._register(torch.empty(shape, dtype=dtype, device="meta"))

    def empty_like(self, x: Tensor) -> Tensor:
        return self.empty(x.shape, x.dtype)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._zeroed.add(self._number(x := self.empty(shape, dtype)))
        return x

    def contiguous(self, x: Tensor) -> Tensor:
        return x if x.is_contiguous() else self.compute(x.shape, x.dtype, Tensor.contiguous, x)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Adds a step that calls `function`, with real tensors for the placeholders among its arguments."""
        read = reader(arguments, self.tensor_reader)
        self.add(lambda buffers: function(*read(buffers)), arguments)

    def compute(
        self, shape: Sequence[int], dtype: torch.dtype, function: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        """Adds a step as `call` does, and returns a buffer for the new tensor that `function` returns."""
        result, read = self.empty(shape, dtype), reader(arguments, self.tensor_reader)
        number, expected = self._number(result), (result.shape, dtype)

        def run(buffers: Buffers) -> None:
            made = buffers[number] = function(*read(buffers)).contiguous()
            assert (made.shape, made.dtype) == expected

        self.add(run, (arguments, result), makes=number)
        return result

    def add(
        self, run: Callable[[Buffers], object], uses: tuple[Any, ...], makes: int | None = None, is_launch: bool = False
    ) -> None:
        """Adds a step that reads or writes the placeholders in the record `uses`, and no others."""
        numbers = sorted({self._number(x) for x in leaves(uses) if isinstance(x, Tensor)})
        assert not self._once or self._constants.issuperset(numbers), "a step within `once` uses a call's own tensor"
        self._steps.append(PlanStep(run, numbers, makes, self._once, is_launch, None if self._once else self._aside))

    @contextlib.contextmanager
    def once(self, *sources: Tensor) -> Iterator[None]:
        """Makes the block's buffers constants, and runs its steps only once, provided that `sources` are constants."""
        outer, self._once = self._once, all(self._number(x) in self._constants for x in sources)
        yield
        self._once = outer

    @contextlib.contextmanager
    def aside(self, *results: Tensor) -> Iterator[None]:
        """Lets the block's kernels run on a second stream, beside the later steps, until one of those uses `results`.

        These must include all that the block writes and later steps read, and all that it reads and they write.
        """
        self._aside = frozenset(map(self._number, results))
        yield
        self._aside = None

    def tensor_reader(self, x: Tensor) -> Reader:
        """Returns a function that gives the real tensor for a placeholder."""
        number, offset = self._locate(x)
        whole, shape, strides = self._placeholders[number], x.shape, x.stride()
        if (offset, shape, strides) == (0, whole.shape, whole.stride()):
            return operator.itemgetter(number)
        return lambda buffers: buffers[number].as_strided(shape, strides, buffers[number].storage_offset() + offset)

    def address_reader(self, x: Tensor) -> str:
        """Returns an expression for a placeholder's real address, which is all that a kernel needs."""
        number, offset = self._locate(x)
        return address_of(number, offset * x.element_size())

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Builds the constants, and works out when each buffer is allocated and freed.

        A CUDA graph outlives any cache, and so builds the constants in its own memory, as part of each replay.
        """
        self._outputs = [self._number(x) for x in outputs]
        assert all(x is self._placeholders[n] for x, n in zip(outputs, self._outputs, strict=True))
        assert self._constants.isdisjoint(self._outputs) and all(n >= self._inputs for n in self._outputs)
        steps = [step for step in self._steps if not step.constant]
        kept = sorted(self._constants.intersection(n for step in steps for n in step.uses))
        size = sum(self._placeholders[n].nbytes for n in kept)
        self._buffers: Buffers = [None] * (len(self._placeholders) + 1)  # and the stream
        constants = [step for step in self._steps if step.constant]
        lasting = None
        if not self.target.capturing and size <= self.target.settings.constant_bytes:
            lasting = _allocate_lasting([self._placeholders[n] for n in kept], self.target.device)
        if lasting is None:
            steps, kept = constants + steps, []
        else:
            built, self.constant_bytes = self._buffers.copy(), size
            self._schedule(constants, [], kept).run(built)
            for number, x in zip(kept, lasting, strict=True):
                self._buffers[number] = x.copy_(built[number])
        self._stages = self._schedule(steps, [*range(self._inputs), *kept], self._outputs)

    def run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        buffers = self._buffers.copy()
        buffers[: self._inputs] = inputs
        self._stages.run(buffers)
        return tuple([buffers[number] for number in self._outputs])

    def _schedule(self, steps: list[PlanStep], given: list[int], wanted: list[int]) -> Stages:
        buffers = [
            Buffer(x, torch.zeros if n in self._zeroed else torch.empty) for n, x in enumerate(self._placeholders)
        ]
        return Stages(steps, buffers, given, wanted, self.target.device)

    def _register(self, x: Tensor) -> Tensor:
        number = self._numbers[x.untyped_storage()] = len(self._placeholders)
        self._placeholders.append(x)
        if self._once:
            self._constants.add(number)
        return x

    def _number(self, x: Tensor) -> int:
        number = self._numbers.get(x.untyped_storage())
        assert number is not None, "a tensor was made outside the plan: use plan.empty or plan.compute"
        return number

    def _locate(self, x: Tensor) -> tuple[int, int]:
        """Returns the buffer that x is a view of, and where in it x starts."""
        number = self._number(x)
        return number, int(x.storage_offset() - self._placeholders[number].storage_offset())


def _allocate_lasting(placeholders: list[Tensor], device: torch.device) -> list[Tensor] | None:
    """Allocates tensors that a cache may keep, or returns None if it cannot.

    Another thread does it. This one may be in inference mode, or in a warm-up of torch.compile's CUDA graphs, which
    takes all of the thread's allocations into a pool that it later hands out again.
    """
    if not placeholders:
        return []
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    result: Future[list[Tensor]] = Future()

    def allocate() -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)  # Not restored, as that would create a CUDA context on the first GPU.
            result.set_result([torch.empty(x.shape, dtype=x.dtype, device=device) for x in placeholders])
        except Exception as error:
            result.set_exception(error)

    try:
        threading.Thread(target=allocate).start()
    except RuntimeError:  # Python 3.12 starts no thread once the main one has ended.
        return None
    return result.result()
