"""How a call's record crosses PyTorch's dispatcher, which takes only flat arguments."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from vidattn.backends.readers import reader
from vidattn.core.records import find_record, from_leaves, leaf_types, leaves

RecordT = TypeVar("RecordT", bound=tuple[Any, ...])

_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", float | None: "float?", bool: "bool"}


class Schema:
    """An op takes the record's leaves in order, but all its integers in one list at the end.

    Autograd's wrapper takes time quadratic in the number of an op's arguments.
    """

    def __init__(self, record_type: type) -> None:
        kinds = leaf_types(record_type)
        self.arguments = {name: _TYPES[kind] for name, kind in kinds.items() if kind is not int} | {"sizes": "SymInt[]"}
        self._sizes = [position for position, kind in enumerate(kinds.values()) if kind is int]
        self._others = [position for position, kind in enumerate(kinds.values()) if kind is not int]
        places = {position: f"buffers[{n}]" for n, position in enumerate(self._others)}
        places |= {position: f"buffers[{len(self._others)}][{n}]" for n, position in enumerate(self._sizes)}
        self._read = reader(from_leaves(record_type, (places[n] for n in range(len(kinds)))), str, (str,))

    def flatten(self, record: tuple[Any, ...]) -> list[Any]:
        flat = leaves(record)
        return [*[flat[position] for position in self._others], [flat[position] for position in self._sizes]]

    def unflatten(self, arguments: Sequence[Any]) -> Any:
        """Rebuilds the record from the first of an op's arguments."""
        return self._read(arguments)

    def positions_of(self, kind: type[RecordT]) -> RecordT | None:
        """Returns the call's record of this type, if it has one, with each leaf's position among the op's arguments.

        An integer has no position of its own, and gets None.
        """
        return find_record(kind, self.unflatten([*range(len(self._others)), [None] * len(self._sizes)]))
