"""Where in a model and in its denoising a call lies, for the variants that ask."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.core.checks import as_integer
from vidattn.core.shapes import as_shape, from_shape


class Position(NamedTuple):
    """A variant's `forward` gets the fields that it names. What is unknown is None."""

    layer: int | None = None
    step: int | None = None
    steps: int | None = None

    def as_shape(self, names: Collection[str], device: torch.device | str) -> Tensor:
        """Encodes the fields of these names for compiled code: None as 0, and a number as the next one."""
        known = (value if name in names else None for name, value in zip(self._fields, self, strict=True))
        return as_shape([0 if value is None else value + 1 for value in known], device)


def as_position(layer: object, step: object, steps: object) -> Position:
    """Returns a caller's numbers as integers, or refuses them."""
    given = zip(Position._fields, (layer, step, steps), strict=True)
    return Position(*[None if value is None else as_integer(name, value) for name, value in given])


def position_from_shape(encoded: Tensor | None) -> Position:
    """Decodes what `as_shape` made."""
    if encoded is None:
        return Position()
    return Position(*[None if number < 1 else number - 1 for number in from_shape(encoded)])
