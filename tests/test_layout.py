"""The package's frame: few loose modules, imports that run down only, and no cycle within a layer."""

import ast
import graphlib
import re
import sys
from importlib.util import resolve_name

import pytest

from tests import ROOT

# A name covers the modules within it, unless they are listed themselves.
LAYERS = [
    ["core"],
    ["backends.plan", "backends.protocol", "backends.readers", "backends.stages", "recording"],
    ["backends.eager"],
    ["backends.triton"],
    ["backends"],
    ["ops"],
    ["blocks", "functional", "variants"],
    ["compat", "config", "parallel"],
    ["schedule"],
    ["comfyui", "diffusers", "layers", "serving"],
    ["demo", "tuning"],
    ["pipelines"],
    ["comparing", "training"],
    ["__init__"],
    ["cli"],
    ["__main__", "scripting"],
]
LEVELS = {f"vidattn.{name}": level for level, names in enumerate(LAYERS) for name in names}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def level(module):
    """A name that the package itself exports, such as `vidattn.build`, comes from its `__init__`."""
    parts = module.split(".")
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 1, -1))
    return next((LEVELS[prefix] for prefix in prefixes if prefix in LEVELS), LEVELS["vidattn.__init__"])


def imports(module, source):
    """Those inside functions, those for type checkers and `import_module` of a literal count too."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=base, names=names, level=dots):
                base = resolve_name("." * dots + (base or ""), module.rpartition(".")[0])
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield name


def upward(module, source):
    ours = (name for name in imports(module, source) if name.partition(".")[0] == "vidattn")
    return [f"{module} imports {name}" for name in ours if level(name) > level(module)]


FILES = sorted((ROOT / "vidattn").rglob("*.py"))


def test_every_file_has_a_layer():
    assert FILES
    missing = {".".join(module_of(path).split(".")[:2]) for path in FILES} - LEVELS.keys()
    assert not missing, f"add {sorted(missing)} to LAYERS"


def test_no_import_goes_up():
    faults = [fault for path in FILES for fault in upward(module_of(path), path.read_text(encoding="utf-8"))]
    assert not faults, "\n".join(faults)


def test_no_modules_import_each_other():
    modules = {module_of(path).removesuffix(".__init__"): path for path in FILES}

    def used(path):
        names = imports(module_of(path), path.read_text(encoding="utf-8"))
        return {name if name in modules else name.rpartition(".")[0] for name in names} & modules.keys()

    graph = {module: used(path) - {module} for module, path in modules.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_at_most_six_modules_are_loose():
    assert len(list((ROOT / "vidattn").glob("*.py"))) <= 6


def test_few_files_are_loose_in_the_diffusers_host_and_the_tests():
    assert len(list((ROOT / "vidattn/diffusers").glob("*.py"))) <= 12
    assert len(list((ROOT / "tests").glob("*.py"))) <= 15


def test_the_tests_are_not_imported_as_part_of_the_node():
    assert __name__ == "tests.test_layout"
    assert str(ROOT / "__init__.py") not in [
        vars(module).get("__file__") for module in [*sys.modules.values()] if module
    ]


def test_no_test_module_imports_another():
    found = {
        path: imports(module_of(path), path.read_text(encoding="utf-8")) for path in (ROOT / "tests").rglob("*.py")
    }
    assert not [(path, name) for path, names in found.items() for name in names if re.match(r"tests\b.*\.test_", name)]


@pytest.mark.parametrize(
    "source",
    [
        "import vidattn",
        "import vidattn.ops",
        "from vidattn import build",
        "from vidattn import ops",
        "from ..ops import attend",
        "def late():\n    from vidattn.variants.bsa import BlockSparse",
        "importlib.import_module('vidattn.ops')",
    ],
)
def test_each_spelling_of_an_import_is_seen(source):
    assert upward("vidattn.backends.plan", source)
