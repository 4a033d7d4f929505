"""Finds the forward that checkpointing is running again, whichever wrapper or function does the checkpointing.

A part of the model is recomputed inside an autograd node of the forward that it repeats. So the forward's state travels
with its nodes: it lives as long as they do, and is in force while one of them runs. Where the whole model is
recomputed, the state travels with the checkpoint.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vidattn.core.torch_internals import (
    checkpoint_regions,
    in_backward,
    may_recompute,
    next_node_number,
    node_number,
    running_node_number,
    saved_tensor_hooks,
)
from vidattn.diffusers.forward.state import Forward
from vidattn.diffusers.installation import Installation
from vidattn.diffusers.steps.tracker import Progress

_LOCK = threading.Lock()
_NODES: "weakref.WeakKeyDictionary[Forward, range]" = weakref.WeakKeyDictionary()


def hook_nodes(
    forward: Forward, nodes: range, output: Any, before: Callable[..., None], after: Callable[..., None]
) -> bool:
    """Calls `before` and `after` around each of the forward's nodes that `output` depends on, if it may recompute.

    `nodes` holds the sequence numbers of all the nodes that the forward made. Returns whether that is settled:
    False if it made nodes, but `output` leads to none of them.
    """
    with _LOCK:
        _NODES[forward] = nodes
    waiting, seen = [x.grad_fn for x in _tensors(output)], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node_number(node) in nodes:
            seen.add(node)
            if may_recompute(node):
                node.register_prehook(before)
                node.register_hook(after)
            waiting += (source for source, _ in node.next_functions)
    return bool(seen) or not nodes


def has_nodes(layer: nn.Module) -> bool:
    """Tells whether the autograd nodes of some forward through a layer are alive."""
    with _LOCK:
        return any(layer in forward.layers for forward in _NODES)


def forward_of_running_node(matches: Callable[[Forward], bool]) -> Forward | None:
    """Finds the forward that made the running node, where `hook_nodes` missed it, as it does one of a side loss.

    Returns None if no forward that `matches` made it.
    """
    number = running_node_number()
    with _LOCK:
        found = [forward for forward, nodes in _NODES.items() if number in nodes and matches(forward)]
    if len(found) > 1:  # Each thread numbers its nodes from 0.
        raise RuntimeError(
            "checkpointing is recomputing a layer for a loss that does not come from the transformer's output, and "
            "forwards of several threads are waiting for their backward pass, so vidattn cannot tell whose it is."
        )
    return found[0] if found else None


class FirstPass(NamedTuple):
    installation: Installation | None
    progress: Progress | None

    def choices(self) -> object:
        return self.installation and self.installation.decision(self.progress)


STOCK = FirstPass(None, None)


class Regions:
    """The forwards that ran whole inside non-reentrant checkpoints, in each one's order.

    A checkpoint that `checkpoint_regions` does not recognise is seen only by its hooks on saved tensors. So the
    forwards under any such hooks are also noted, for as long as their nodes live.
    """

    def __init__(self) -> None:
        self.passes: weakref.WeakKeyDictionary[Any, list[FirstPass]] = weakref.WeakKeyDictionary()
        self.replays: weakref.WeakKeyDictionary[Any, Iterator[FirstPass]] = weakref.WeakKeyDictionary()
        self.hooked: weakref.WeakKeyDictionary[Forward, tuple[FirstPass, bool]] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        known = (each != STOCK for passes in list(self.passes.values()) for each in passes)
        return any(known) or self._has_unrecognised()

    def _has_unrecognised(self) -> bool:
        return not all(is_recognised for _, is_recognised in list(self.hooked.values()))

    def add(self, first_pass: FirstPass, forward: Forward | None) -> None:
        """Notes a forward in each checkpoint whose first pass it is part of."""
        if forward is not None and not in_backward() and saved_tensor_hooks() is not None:
            self.hooked[forward] = first_pass, any(True for _ in checkpoint_regions())
        for region, _ in itertools.takewhile(lambda pair: pair[1] is None, checkpoint_regions()):
            self.passes.setdefault(region, []).append(first_pass)

    def repeated(self) -> FirstPass | None:
        """Returns what the next forward of the running recomputation ran under, or None if none is running."""
        for region, recomputation in checkpoint_regions():
            if recomputation is not None and (region in self.passes or not self._has_unrecognised()):
                return next(self.replays.setdefault(recomputation, iter(self.passes.get(region, ()))), STOCK)
        return None

    def repeated_unrecognised(self, model: str) -> FirstPass | None:
        """Returns what a recomputation ran under whose checkpoint is not recognised, if all candidates agree."""
        by_choice = {each.choices(): each for each, _ in list(self.hooked.values())}
        if len(by_choice) > 1:
            raise RuntimeError(
                f"a checkpoint that vidattn does not recognise in PyTorch {torch.__version__} holds the whole {model}, "
                "whose forwards ran with different variants. Checkpoint its blocks, or upgrade vidattn."
            )
        return next(iter(by_choice.values()), None)


class FirstPasses:
    """The forwards that ran whole inside a reentrant checkpoint. They make no nodes, so nothing tells them apart."""

    def __init__(self) -> None:
        self.by_choice: dict[object, FirstPass] = {}
        self.repeated_yet = False
        self.thread, self.first_node = threading.get_ident(), next_node_number()

    def add(self, first_pass: FirstPass) -> None:
        self.forget_repeated()
        if threading.get_ident() != self.thread:  # Its nodes' numbers cannot be compared with ours.
            self.first_node = 0
        if len(self.by_choice) < 2:
            self.by_choice[first_pass.choices()] = first_pass

    def forget_repeated(self) -> None:
        """Forgets the first passes, if their backward pass has run."""
        if self.repeated_yet:
            self.by_choice, self.repeated_yet = {}, False

    def repeated(self, model: str) -> FirstPass | None:
        """Returns what the forward ran under that the running node repeats, or None if it seems to repeat none."""
        if (number := running_node_number()) is not None and number < self.first_node:
            return STOCK  # It ran before `apply`.
        self.repeated_yet = True
        if len(self.by_choice) > 1:
            raise RuntimeError(
                f"a reentrant checkpoint holds the whole {model}, whose forwards ran with different variants, so "
                "vidattn cannot tell which one is being recomputed. Pass use_reentrant=False, or checkpoint its blocks."
            )
        return next(iter(self.by_choice.values()), None)


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(part)
    elif hasattr(output, "__dataclass_fields__"):
        yield from _tensors(vars(output))
