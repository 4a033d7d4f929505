"""Puts a forward's state in force on the thread that runs it, or that runs one of its autograd nodes."""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from vidattn.core.context import Context, make_current
from vidattn.diffusers.forward import graphs
from vidattn.diffusers.forward.state import Forward
from vidattn.diffusers.installation import Installation
from vidattn.diffusers.steps.tracker import Progress


class ForwardInputs(NamedTuple):
    """What a forward is decided from."""

    installation: Installation
    progress: Progress | None
    inputs: dict[str, Any]
    recomputed: bool  # by a non-reentrant checkpoint, which drops the nodes that it makes


@dataclass
class Binding:
    """A forward's state, in force on one thread."""

    forward: Forward
    slots: list[dict[str, Any]]  # This thread's, one for each layer.
    owner: int  # The thread that began the forward. Autograd may run its nodes on another.
    call: ForwardInputs | None  # None if an autograd node made it.
    first_node: int | None = None  # Set if the forward's nodes are to be hooked.
    outer_context: Context | None = None
    outer_limit: int | None = None

    def fill_slots(self) -> None:
        for slot, state in zip(self.slots, self.forward.layers.values(), strict=True):
            slot["state"], slot["forward"] = state, self.forward


class Bindings:
    """The bindings of one model. They nest, as a recomputation runs inside a node. The caller holds a lock."""

    def __init__(self) -> None:
        self.by_thread: dict[int, list[Binding]] = {}  # Innermost last.

    def __bool__(self) -> bool:
        return bool(self.by_thread)

    def innermost(self) -> Binding | None:
        """Returns the binding that is in force on this thread."""
        stack = self.by_thread.get(threading.get_ident())
        return stack[-1] if stack else None

    def push(self, binding: Binding) -> None:
        """Puts a binding in force on this thread."""
        binding.outer_limit = graphs.raise_limit(binding.forward.settings)
        self.by_thread.setdefault(threading.get_ident(), []).append(binding)
        binding.fill_slots()
        binding.outer_context = make_current(binding.forward.context)

    def pop(self, thread: int) -> Binding:
        """Undoes a thread's last `push`."""
        binding = (stack := self.by_thread[thread]).pop()
        for slot in binding.slots:
            slot["state"] = slot["forward"] = None
        if stack:
            stack[-1].fill_slots()
        else:
            del self.by_thread[thread]
        graphs.restore_limit(binding.outer_limit)
        if thread == threading.get_ident():
            make_current(binding.outer_context)
        return binding

    def drop_failed_backward(self) -> None:
        """Undoes what this thread's last backward pass left bound, if a node raised."""
        for thread, stack in list(self.by_thread.items()):
            while stack and stack[0].owner == threading.get_ident() and not stack[0].call:
                self.pop(thread)

    def drop_interrupted(self) -> None:
        """Undoes all that this thread left bound. PyTorch runs no hook after a KeyboardInterrupt."""
        self.drop_failed_backward()
        while self.innermost() is not None:
            self.pop(threading.get_ident()).forward.context.close(failed=True)
