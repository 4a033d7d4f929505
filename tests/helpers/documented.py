"""The variant of docs/variants.md, as the page prints it."""

import re
import sys
from types import ModuleType

from tests import ROOT
from vidattn.variants.registry import VARIANTS


def documented_source():
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/variants.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(source.splitlines()) <= 25
    return source


def documented_variant(monkeypatch):
    """Returns the class, which is registered until the test ends."""
    monkeypatch.setitem(sys.modules, "documented", module := ModuleType("documented"))  # torch 2.11 imports it.
    exec(documented_source(), vars(module))
    monkeypatch.setitem(VARIANTS, "risky", VARIANTS.pop("risky"))
    return module.Risky
