"""The packages of the extra `diffusers`, imported at their first use. A model of your own runs without them."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from vidattn.core.versions import LOWEST, is_too_old

_REMEDY = 'Install the extra `diffusers`: in a checkout of vidattn, run pip install ".[diffusers]"'


@functools.cache
def require(name: str) -> ModuleType:
    """Imports a package of the extra or a module in one, or says how to install it."""
    package = name.partition(".")[0]
    needed = f"this needs {package} {LOWEST[package]} or later"
    try:
        version = importlib.import_module(package).__version__
    except ImportError as error:
        raise ImportError(f"{needed}, which cannot be imported ({error}). {_REMEDY}") from error
    if is_too_old(package, version):
        raise ImportError(f"{needed}, but {version} is installed. {_REMEDY}")
    return importlib.import_module(name)


class LazyModule:
    """Stands for a module, and requires it when one of its names is read."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        return getattr(require(self.__name__), name)


def is_a(value: object, path: str) -> bool:
    """`isinstance` for a class given as `module.Name`. It imports no module: until then, the class has no objects."""
    module, _, name = path.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
