"""Turns the keys of a config into the arguments of a constructor, guided by its annotations."""

import inspect
import re
import typing
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from torch import nn

from vidattn.config import spellings
from vidattn.config.errors import Place, check_keys, excerpt, show


class Argument(NamedTuple):
    """One argument of a constructor. `adapter` is None where it has no usable annotation."""

    adapter: TypeAdapter[Any] | None
    default: Any


def arguments(cls: type, given: Mapping[Any, Any], place: Place) -> dict[str, Any]:
    """Converts the keys in `given` for `cls`. Omitted keys stay omitted, since None may mean something else."""
    keys, takes_others = _keys(cls)
    if not takes_others:
        check_keys(given, ["type", *keys], place)
    for name, key in keys.items():
        if key.default is inspect.Parameter.empty and name not in given and not takes_others:
            raise place.error(f"the key {name!r} is missing")
    return {name: _convert(value, keys[name], place / name) if name in keys else value for name, value in given.items()}


def convert(cls: type, name: str, value: Any, place: Place) -> Any:
    """Converts the value of one of the `keys_of` a class."""
    return _convert(value, _keys(cls)[0][name], place)


def keys_of(cls: type) -> list[str]:
    """Returns the keys that `cls` names."""
    return list(_keys(cls)[0])


def defaults(cls: type) -> dict[str, Any]:
    """Returns the keys of `cls` that may be omitted, with the values that they then have."""
    return {name: key.default for name, key in _keys(cls)[0].items() if key.default is not inspect.Parameter.empty}


def value_schemas(cls: type) -> dict[str, dict[str, Any]]:
    """Returns the JSON schema of each key of `cls`, as annotated."""
    return {name: {} if key.adapter is None else key.adapter.json_schema() for name, key in _keys(cls)[0].items()}


@cache
def _keys(cls: type) -> tuple[dict[str, Argument], bool]:
    """Finds the named arguments of `cls`, and whether it takes others. `**kwargs` is followed into the base classes."""
    keys: dict[str, Argument] = {}
    takes_others = False
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        if (constructor := vars(base).get("__init__")) is None:
            continue
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                keys.setdefault(parameter.name, Argument(_adapter(constructor, parameter), parameter.default))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
        takes_others = True
    return keys, takes_others


def _adapter(constructor: Any, parameter: inspect.Parameter) -> TypeAdapter[Any] | None:
    """Returns pydantic's validator for one parameter, or None if it has no usable annotation."""
    if parameter.annotation is parameter.empty:
        return None
    # One at a time, so that a name imported only for type checkers does not cost the other keys their checks.
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, inspect.unwrap(constructor).__globals__, include_extras=True)["value"]
    except NameError:
        return None
    if parameter.default is None:
        hint = typing.Optional[hint]  # noqa: UP045 (not every annotation supports `|`)
    try:
        return TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # Dataclasses and models bring their own config.
        return TypeAdapter(hint)


def _convert(value: Any, key: Argument, place: Place) -> Any:
    """Returns the first reading of `value` that fits the key's annotation."""
    if key.adapter is None:
        return _like_default(value, key.default)
    failures = []
    for reading in spellings.readings(value):
        try:
            result = key.adapter.validate_python(reading)
        except ValidationError as error:
            failures.append((reading, error.errors(include_url=False)[0]))
            continue
        # Pydantic reads false as 0, and `sparsity: no` must not pass for a number.
        if _has_bool(reading) and not _has_bool(result):
            raise place.error(f"expected a number, not true or false, got {show(value)}")
        # It also reads 1.0 as 1 or as true, so `top_k: 100%` would keep one block, not all.
        if isinstance(result, int) and isinstance(value, str) and spellings.percent(value) is not None:
            raise place.error(_not_a_share(value, "true or false" if isinstance(result, bool) else "a count"))
        return result
    failure = next((failure for reading, failure in failures if isinstance(reading, tuple)), failures[0][1])
    if isinstance(value, str) and re.fullmatch(r"\d+,\d+\s*%?", value) and failure["type"].startswith("float"):
        raise place.error(f"got {show(value)}: write the decimal point as in {excerpt(value.replace(',', '.'))}")
    if isinstance(value, str) and spellings.percent(value) is not None and failure["type"].startswith("int"):
        raise place.error(_not_a_share(value, "a count"))
    cause = "too few items" if failure["type"] == "missing" and isinstance(failure["loc"][-1], int) else failure["msg"]
    raise place.error(f"{excerpt(cause[:1].lower() + cause[1:])}, got {show(value)}")


def _not_a_share(value: str, wanted: str) -> str:
    return f"expected {wanted}, not a percentage, got {show(value)}"


def _like_default(value: Any, default: Any) -> Any:
    """Converts the value of a key with no annotation: sizes if its default is a tuple, a percentage if a float."""
    if isinstance(value, str) and isinstance(default, tuple | list):
        return spellings.sizes(value) or value
    if isinstance(value, str) and isinstance(default, float) and (share := spellings.percent(value)) is not None:
        return float(share)
    return value


def _has_bool(value: Any) -> bool:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return any(isinstance(item, bool) for item in items)
