"""Only `vidattn/diffusers/internals.py` touches what diffusers keeps private."""

import ast
import re

import pytest

from tests import ROOT

PACKAGE = ROOT / "vidattn"
INTERNALS = PACKAGE / "diffusers/internals.py"
HOSTS = ("diffusers", "tuning", "cli", "pipelines", "comparing")  # The packages that are handed diffusers' objects.
# Ours, torch's and Python's.
NOT_OF_DIFFUSERS = {
    "_vidattn",
    "_vidattn_slots",
    "_vidattn_lineage",
    "_takes_hidden_states",
    "_position_keywords",
    "_modules",
    "_orig_mod",
    "_replace",
    "_asdict",
    "_fields",
}
FILE_KEYS = {"_class_name"}  # of model_index.json, which every published pipeline has


def private_names(source):
    """The private names in strings, in imports, and as attributes of anything but `self`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) | ast.alias(name=name):
                names.update(name.split("."))
            case ast.ImportFrom(module=str(name)):
                names.update(name.split("."))
    return {name for name in names if re.fullmatch(r"_[a-z]\w*", name)}


def others(*folders):
    paths = (path for folder in folders for path in (PACKAGE / folder).rglob("*.py") if path != INTERNALS)
    return {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def test_no_other_file_names_what_internals_touches():
    touched = private_names(INTERNALS.read_text(encoding="utf-8")) | {"original_attn_processors"}
    assert {"_attention_backend", "_cp_plan", "_ring_mesh", "_is_stateful"} <= touched
    found = {file: touched.intersection(re.findall(r"\w+", source)) for file, source in others(".").items()}
    assert found and not {file: names for file, names in found.items() if names}


def test_no_other_host_file_touches_a_private_attribute():
    found = {file: private_names(source) - NOT_OF_DIFFUSERS - FILE_KEYS for file, source in others(*HOSTS).items()}
    assert found and not {file: names for file, names in found.items() if names}


@pytest.mark.parametrize(
    "source",
    [
        "pipe._new",
        "self.pipe._new = 1",
        "getattr(pipe, '_new')",
        "vars(pipe)['_new']",
        "from diffusers.hooks import _new",
        "from diffusers._new import hooks",
    ],
)
def test_each_way_of_touching_one_is_seen(source):
    assert private_names(source) == {"_new"}
