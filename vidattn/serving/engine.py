"""Looks up an engine's functions, and refuses a version in which they are not as the host knows them."""

import inspect
import pkgutil
from collections.abc import Iterable
from typing import Any, NamedTuple


class UnknownEngine(RuntimeError):
    """The engine lacks something that its host needs."""


class Engine(NamedTuple):
    name: str
    release: str  # that the host was written for
    package: str

    def find(self, path: str, parameters: Iterable[str] = ()) -> Any:
        """Returns what a dotted path within the package names. It must take these parameters."""
        path = f"{self.package}.{path}"
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise self.unknown(f"{path} cannot be loaded ({error})") from error
        if missing := [name for name in parameters if name not in inspect.signature(found).parameters]:
            raise self.unknown(f"{path} takes no {' or '.join(missing)}")
        return found

    def unknown(self, cause: str) -> UnknownEngine:
        return UnknownEngine(
            f"vidattn does not recognise this version of {self.name}, as {cause}. It was written for {self.release}."
        )
