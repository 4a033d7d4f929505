"""Runs a call from its plan, which is built at the first call of its kind and then kept in a bounded cache.

A finished plan never changes and each run has its own buffers, so threads may share it. Each stream has its own plans,
so a constant is written, read and freed in stream order.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from vidattn import recording
from vidattn.backends.plan import ALIGNMENT, Plan, Target
from vidattn.core import settings
from vidattn.core.records import map_leaves

MAX_PLANS = 256
MAX_CONSTANT_BYTES = 2**28  # of all plans together
_SCALARS = frozenset({int, float, bool, type(None)})

Builder = Callable[..., Sequence[Tensor]]  # Takes a plan and a call's arguments, adds steps, and returns the outputs.

_plans: OrderedDict[Hashable, Plan] = OrderedDict()  # the least recently used first
_plans_lock = threading.Lock()
_building = threading.Lock()  # Building compiles kernels, which must not hold up other threads' cached calls.


def run_planned(build: Builder, *arguments: Any) -> tuple[Tensor, ...]:
    """Runs the plan that `build` makes for these arguments, on the device of the first tensor among them.

    Arguments are tensors, hashable values, lists of those values, and records of all these. Autograd sees nothing.
    """
    tensors: list[Tensor] = []
    signature = _signature(arguments, tensors)
    device = tensors[0].device
    if torch.is_autocast_enabled(device.type):  # It would reach the fp32 products within.
        with torch.autocast(device.type, enabled=False):
            return run_planned(build, *arguments)
    if device.type != "cuda":
        return _plan(build, arguments, signature, _target(device, 0, False)).run(tensors)
    with torch.cuda.device(device.index):  # Triton launches on the current device.
        stream = torch.accelerator.current_stream(device.index).stream_id
        target = _target(device, stream, torch.cuda.is_current_stream_capturing())
        return _plan(build, arguments, signature, target).run(tensors)


def clear() -> None:
    with _plans_lock:
        _plans.clear()


def _signature(record: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Returns the record with each tensor's layout in its place, and appends the tensors to `tensors`."""
    items = list(record)
    for position, item in enumerate(record):
        if type(item) in _SCALARS:  # Most are, and this test is the quickest.
            continue
        if isinstance(item, tuple):
            items[position] = _signature(item, tensors)
        elif isinstance(item, Tensor):
            tensors.append(item)
            items[position] = item.shape, item.stride(), item.dtype, item.data_ptr() % ALIGNMENT
        elif isinstance(item, list):
            items[position] = tuple(item)
    return tuple(items)


def _target(device: torch.device, stream: int, capturing: bool) -> Target:
    # Nothing runs while a graph is captured, so nothing is recorded.
    noting, deterministic = recording.is_open() and not capturing, torch.are_deterministic_algorithms_enabled()
    return Target(device, stream, capturing, noting, deterministic, settings.current())


def _build(build: Builder, arguments: tuple[Any, ...], target: Target) -> Plan:
    with Plan(target) as plan:
        outputs = build(plan, *map_leaves(lambda x: plan.input(x) if isinstance(x, Tensor) else x, arguments))
    plan.finish(outputs)
    return plan


def _plan(build: Builder, arguments: tuple[Any, ...], signature: Hashable, target: Target) -> Plan:
    key = build, signature, target
    with _plans_lock:
        if (plan := _plans.get(key)) is not None:
            _plans.move_to_end(key)
            return plan
    with _building:
        new = _build(build, arguments, target)
    with _plans_lock:
        _plans[key] = new
        size = sum(plan.constant_bytes for plan in _plans.values())
        while len(_plans) > MAX_PLANS or size > MAX_CONSTANT_BYTES:
            size -= _plans.popitem(last=False)[1].constant_bytes
    return new
