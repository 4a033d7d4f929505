"""Walks records: tuples, named or not, that may hold further ones."""

import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any


def leaves(record: tuple[Any, ...]) -> list[Any]:
    """Returns the items that are not tuples, depth first."""
    found = []
    for item in record:
        if isinstance(item, tuple):
            found += leaves(item)
        else:
            found.append(item)
    return found


def map_leaves(function: Callable[[Any], Any], record: Any) -> Any:
    """Returns a record of the same types, with `function` applied to each leaf."""
    if not isinstance(record, tuple):
        return function(record)
    return getattr(record, "_make", tuple)([map_leaves(function, item) for item in record])


def find_record(kind: type, record: Any) -> Any:
    """Returns the first record of this type, depth first, or None."""
    if isinstance(record, kind):
        return record
    found = (find_record(kind, item) for item in record if isinstance(item, tuple))
    return next((item for item in found if item is not None), None)


@functools.cache
def _fields(kind: Any) -> dict[Any, Any]:
    if typing.get_origin(kind) is tuple:
        return dict(enumerate(typing.get_args(kind)))
    return kind.__annotations__ if hasattr(kind, "_fields") else {}


def leaf_types(kind: Any, path: str = "") -> dict[str, Any]:
    """Returns the annotation of each leaf of a record type, by the names that lead to it, joined with `_`."""
    if not (fields := _fields(kind)):
        return {path.removeprefix("_"): kind}
    return {name: leaf for field, own in fields.items() for name, leaf in leaf_types(own, f"{path}_{field}").items()}


def from_leaves(kind: Any, items: Iterator[Any]) -> Any:
    """Builds a record of this type from the next of `items`. It undoes `leaves`."""
    if not (fields := _fields(kind)):
        return next(items)
    return getattr(kind, "_make", tuple)([from_leaves(own, items) for own in fields.values()])
