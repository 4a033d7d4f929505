"""Lets an op find a Python object. To torch.compile a handle is just a tensor, so layers share their graphs."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_NUMBERS = itertools.count()
_HANDLES: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()


class Handle:
    """An op takes `tensor`, and passes it to `find`. A copy is a new handle."""

    def __init__(self, target: Any = None) -> None:
        number = next(_NUMBERS)
        _HANDLES[number] = self
        self.target, self.tensor = target, torch.tensor([number], device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.target,)


def find(tensor: Tensor) -> Handle:
    """Returns a tensor's handle, or a new one if that is gone, as for an exported program."""
    return _HANDLES.get(int(tensor)) or Handle()
