"""The examples are few and short, and use only what is public."""

import ast
import importlib
import re

import pytest

from tests import ROOT
from tests.helpers.examples import example
from vidattn.demo import DemoPipeline

pytestmark = pytest.mark.no_gpu

SCRIPTS = sorted((ROOT / "examples").glob("*.py"))
PUBLIC = {"vidattn", "vidattn.cli", "vidattn.demo", "vidattn.scripting", "vidattn.training"}


def test_at_most_eight_files_are_loose():
    assert 0 < sum(path.is_file() for path in (ROOT / "examples").iterdir()) <= 8


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_a_script_is_short_and_uses_public_names(path):
    source = path.read_text(encoding="utf-8")
    assert len(source.splitlines()) <= 110 and not re.search(r"\bmock\b|setattr", source)
    used = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                used |= {alias.name for alias in names}
            case ast.ImportFrom(module=module, names=names):
                used |= {f"{module}.{alias.name}" for alias in names}
            case ast.Attribute(value=ast.Name(id="vidattn" | "scripting" | "training" as owner), attr=name):
                used.add(f"vidattn.{name}" if owner == "vidattn" else f"vidattn.{owner}.{name}")
    assert not {name.partition(".")[0] for name in used} & {script.stem for script in SCRIPTS}
    for name in {name for name in used if name.startswith("vidattn")} - PUBLIC:
        module, _, member = name.rpartition(".")
        assert module in PUBLIC and member in getattr(importlib.import_module(module), "__all__", ["main"]), name


def test_nothing_puts_the_examples_on_the_import_path():
    files = [path for folder in ("benchmarks", "examples", "tests") for path in (ROOT / folder).rglob("*.py")]
    pattern = r"(sys\.path\.\w+|syspath_prepend)\(.*examples"
    assert files and not [path for path in files if re.search(pattern, path.read_text(encoding="utf-8"))]


def test_the_demo_pipeline_keeps_its_place_among_the_examples():
    assert example("demo_pipeline").DemoPipeline is DemoPipeline
