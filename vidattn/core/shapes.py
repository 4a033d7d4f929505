"""Passes integers to compiled code as the shape of a tensor with no elements.

torch.compile lets a shape vary, but takes an integer that it reaches through a module for a constant: it would compile
again for each size of video, or each step. It would also do so for a size of 0 or 1, hence the offset.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_OFFSET = 2


def as_shape(numbers: Sequence[int], device: torch.device | str) -> Tensor:
    """Encodes numbers from 0 up, such as a grid's sizes."""
    return torch.empty(0, *(number + _OFFSET for number in numbers), device=device)


def from_shape(encoded: Tensor) -> list[int]:
    """Decodes what `as_shape` made."""
    return [size - _OFFSET for size in encoded.shape[1:]]
