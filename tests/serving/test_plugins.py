"""The entry points, as an engine finds them."""

import subprocess
import sys
import tomllib

import pytest

from tests import ROOT
from tests.helpers.processes import cpu_environment

pytestmark = [pytest.mark.no_gpu, pytest.mark.slow]

GROUPS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["entry-points"]
CALL = """
import pkgutil, sys
before = set(sys.modules), list(sys.meta_path)
pkgutil.resolve_name(sys.argv[1])()
assert sys.meta_path == before[1]
print(*sorted(name for name in sys.modules.keys() - before[0] if name.split(".")[0] not in sys.stdlib_module_names))
"""


@pytest.mark.parametrize("group", ["sglang.multimodal_gen.plugins", "lightx2v.platform_plugins"])
@pytest.mark.parametrize("variables", [{}, {"VIDATTN_CONFIG": ""}])
def test_unset_a_plug_in_imports_nothing(group, variables):
    environment = {name: value for name, value in cpu_environment().items() if name != "VIDATTN_CONFIG"} | variables
    command = [sys.executable, "-c", CALL, GROUPS[group]["vidattn"]]
    printed = subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True, text=True).stdout
    assert printed.split() == ["vidattn", "vidattn.serving", "vidattn.serving.plugins"]
