"""The attention variants, by name: the built-in ones, those that are registered, and those of installed packages."""

import re
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

from vidattn.variants.base import Attention

_Variant = TypeVar("_Variant", bound=type[Attention])

ENTRY_POINTS = "vidattn.variants"


class _Variants(dict[str, type[Attention]]):
    """The variants known so far. `get` looks for any other among the entry points."""

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            entries = _entry_points()
            if name in entries:
                _load(name, entries[name])
            else:
                load_entry_points()  # The caller's error then lists their names too.
        return super().get(name, default)


VARIANTS: dict[str, type[Attention]] = _Variants()


def register(name: str) -> Callable[[_Variant], _Variant]:
    """Returns a class decorator that makes a subclass of `Attention` the `type: name` of configs. Case is ignored."""
    if not isinstance(name, str):
        raise TypeError(f'register takes the name of the variant, as in @register("mine"), got {name!r}')
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"name must consist of letters, digits, '_', '-' and '.', got {name!r}")

    def add(cls: _Variant) -> _Variant:
        if not (isinstance(cls, type) and issubclass(cls, Attention)):
            raise TypeError(f"the variant {name!r} must be a subclass of vidattn.Attention, got {cls!r}")
        owner = VARIANTS[name.lower()] if name.lower() in VARIANTS else cls  # noqa: SIM401 (`get` loads packages)
        # A notebook cell or a reloaded module defines the same class again.
        if (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"the name {name!r} is taken by {owner.__module__}.{owner.__qualname__}")
        VARIANTS[name.lower()] = cls
        return cls

    return add


def name_of(variant: object) -> str:
    """Returns the `type` that configs give a variant, or its class's name if it has none."""
    return next((name for name, cls in VARIANTS.items() if cls is type(variant)), type(variant).__name__)


Attention._type_name = name_of  # type: ignore[method-assign, assignment]


def load_entry_points() -> list[ImportError]:
    """Registers the variants of all installed packages, and returns an error for each that cannot be."""
    errors = []
    for name, entries in _entry_points().items():
        try:
            _load(name, entries)
        except ImportError as error:
            errors.append(error)
    return errors


def _entry_points() -> dict[str, list[metadata.EntryPoint]]:
    entries: dict[str, list[metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        entries.setdefault(entry.name.lower(), []).append(entry)
    return entries


def _load(name: str, entries: list[metadata.EntryPoint]) -> None:
    """Registers the class that the entry points of one name give, or raises an ImportError that names their package."""
    packages = " and ".join(sorted(getattr(entry.dist, "name", entry.module) for entry in entries))
    if len({entry.value for entry in entries}) > 1:
        raise ImportError(f"the packages {packages} each add a variant {name!r}. Uninstall all but one of them.")
    try:
        register(name)(entries[0].load())
    except Exception as error:
        raise ImportError(
            f"the variant {name!r} of the package {packages} cannot be loaded from {entries[0].value}: "
            f"{type(error).__name__}: {error}"
        ) from error
