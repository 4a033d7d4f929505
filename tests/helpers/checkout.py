"""A plug-in that keeps pytest from taking the checkout for a package, as its `__init__.py` is only for ComfyUI.

Otherwise the tests' modules would be named after the checkout's folder, and imported a second time by their own names.
pytest has no setting for that.
"""

import pytest
from _pytest import pathlib

from tests import ROOT

_outermost_package = pathlib.resolve_package_path


def _package_within_checkout(path):
    return ROOT / "tests" if path.is_relative_to(ROOT / "tests") else _outermost_package(path)


pathlib.resolve_package_path = _package_within_checkout


def pytest_collect_directory(path, parent):
    return pytest.Dir.from_parent(parent, path=path) if path == ROOT else None
