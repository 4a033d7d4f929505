"""How a call's record crosses PyTorch's dispatcher, which takes only flat arguments."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from vidattn.core.records import find_record, from_leaves, leaf_types, leaves

RecordT = TypeVar("RecordT", bound=tuple[Any, ...])

_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", float | None: "float?", bool: "bool"}


class Schema:
    """An op takes the record's leaves in order, but all its integers in one list at the end.

    Autograd's wrapper takes time quadratic in the number of an op's arguments.
    """

    def __init__(self, record_type: type) -> None:
        kinds = leaf_types(record_type)
        self.record_type = record_type
        self.arguments = {name: _TYPES[kind] for name, kind in kinds.items() if kind is not int} | {"sizes": "SymInt[]"}
        self._sizes = [position for position, kind in enumerate(kinds.values()) if kind is int]
        self._others = [position for position, kind in enumerate(kinds.values()) if kind is not int]

    def flatten(self, record: tuple[Any, ...]) -> list[Any]:
        flat = leaves(record)
        return [*[flat[position] for position in self._others], [flat[position] for position in self._sizes]]

    def unflatten(self, arguments: Sequence[Any]) -> Any:
        """Rebuilds the record from the first of an op's arguments."""
        *others, sizes = arguments[: len(self.arguments)]
        flat = dict(zip(self._others + self._sizes, [*others, *sizes], strict=True))
        return from_leaves(self.record_type, (flat[position] for position in range(len(flat))))

    def positions_of(self, kind: type[RecordT]) -> RecordT | None:
        """Returns the call's record of this type, if it has one, with each leaf's position among the op's arguments.

        An integer has no position of its own, and gets None.
        """
        return find_record(kind, self.unflatten([*range(len(self._others)), [None] * len(self._sizes)]))
