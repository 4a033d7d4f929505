"""pyproject.toml declares what the code imports."""

import ast
import importlib.metadata
import re
import sys
import tomllib

import pytest

from tests import ROOT
from vidattn.core.versions import LOWEST

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
DISTRIBUTIONS = {"PIL": "pillow", "yaml": "pyyaml", "_pytest": "pytest"}
OURS = {"vidattn", "benchmarks", "tests"}
WITH_TORCH = {"triton"}
PEERS = {"comfy-kitchen", "flash-attn", "fastvideo-kernel"}  # Installed by hand, to be timed against.


def imported(folder):
    """The distributions that the folder imports, inside functions too."""
    modules = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    names = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - OURS
    return {DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in names}


def declared(extra=None):
    """The distributions that pip is asked for, with or without an extra."""
    names = set() if extra is None else declared()
    for requirement in PROJECT["dependencies"] if extra is None else PROJECT["optional-dependencies"][extra]:
        name, other_extra = re.match(r"([\w-]+)(?:\[(\w+)\])?", requirement).groups()
        names |= declared(other_extra) if name == "vidattn" else {name.lower()}
    return names


def test_the_package_declares_exactly_what_it_imports_but_for_triton():
    of_examples = {"accelerate", "imageio", "peft"}  # for `vidattn.training`, and to write an mp4
    assert of_examples <= declared("examples")
    lazy = {"huggingface-hub"}
    assert declared("diffusers") | of_examples == (imported("vidattn") | lazy) - WITH_TORCH


def test_diffusers_and_the_hub_are_an_extra_that_the_examples_include():
    assert declared("diffusers") - declared() == {"diffusers", "huggingface-hub"} <= declared("examples")


def test_the_extra_asks_for_the_versions_that_the_code_checks():
    checked = {f"{name.replace('_', '-')}>={LOWEST[name]}" for name in ("diffusers", "huggingface_hub")}
    assert checked <= set(PROJECT["optional-dependencies"]["diffusers"])
    assert PROJECT["requires-python"] == f">={LOWEST['python']}"


def test_comfyui_has_every_dependency_so_its_managers_are_asked_for_none():
    with_torch = {"filelock"}
    assert declared() - with_torch <= {
        "einops",
        "numpy",
        "pillow",
        "pydantic",
        "pyyaml",
        "safetensors",
        "torch",
        "tqdm",
    }
    assert with_torch <= set(importlib.metadata.requires("torch"))
    lines = (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    assert all(line.startswith("#") for line in lines) and not (ROOT / "install.py").exists()


@pytest.mark.parametrize(
    ("folder", "extra", "undeclared"),
    [("examples", "examples", set()), ("benchmarks", "benchmarks", WITH_TORCH | PEERS), ("tests", "test", WITH_TORCH)],
)
def test_an_extra_declares_what_its_folder_imports(folder, extra, undeclared):
    assert imported(folder) - declared(extra) <= undeclared


def test_no_extra_asks_for_triton():
    assert [extra for extra in PROJECT["optional-dependencies"] if "triton" in declared(extra)] == []


def test_each_dependency_has_a_lower_bound_that_make_can_pin_but_pip_never_replaces_torch():
    assert [each for each in PROJECT["dependencies"] if not re.fullmatch(r"[\w-]+>=[\d.]+", each)] == ["torch"]


def test_the_examples_extra_has_what_released_pipelines_import_once_they_run():
    assert {"av", "beautifulsoup4", "ftfy", "protobuf", "sentencepiece", "torchvision"} <= declared("examples")
