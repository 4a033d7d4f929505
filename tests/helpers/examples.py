"""The scripts in examples/, each loaded from its own file."""

import functools
import importlib.util

from tests import ROOT


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(f"examples.{name}", ROOT / "examples" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
