"""The table of what each GPU can do, and that no other module holds such facts."""

import ast
import re

import pytest
import torch

from tests import ROOT
from vidattn.core import capabilities
from vidattn.core.capabilities import ARCHITECTURES, architecture_named, architecture_of, architecture_of_target

# A GPU's name or its prefix, or a compute capability in a message. "sm90.forward" names a module.
NAME = re.compile(r"^(sm_?|gfx|hip|mps)$|\b(sm_?\d+[a-z]?|gfx\d\w*)\b(?![./]\w)|compute capability")
QUERIES = {"get_device_capability", "get_arch_list", "gcnArchName", "major", "minor", "hip", "arch"}


def leaks(source):
    """Lists the names of GPUs in code, and the ways of asking for one. Comments and docstrings may name GPUs."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        match node:
            case ast.Constant(value=str(text)) if node not in docstrings and NAME.search(text):
                yield text
            case ast.Attribute(attr=name) | ast.alias(name=name) if name in QUERIES:
                yield name
            case ast.Attribute(attr="name" | "also") if "architecture" in ast.unparse(node.value):
                yield ast.unparse(node)


def test_only_the_table_names_gpus():
    package = ROOT / "vidattn"
    found = {
        path.relative_to(package).as_posix(): names
        for path in package.rglob("*.py")
        if (names := list(leaks(path.read_text(encoding="utf-8"))))
    }
    assert found.pop("core/capabilities.py")
    # gpu.py passes Triton's target to the table.
    assert found == {"backends/triton/gpu.py": ["arch"]}, "read a field of core.capabilities.Architecture instead"


@pytest.mark.parametrize(
    "source",
    [
        "fast = name == 'sm90'",
        "fast = name in ('sm_100a', other)",
        "amd = name.startswith('gfx')",
        "name = f'sm{number}'",
        "old = torch.cuda.get_device_capability(device) < (8, 0)",
        "from torch.cuda import get_device_capability",
        "old = torch.cuda.get_device_properties(0).major < 8",
        "amd = torch.version.hip",
        "fp8 = target.arch >= 89",
        "fp8 = int(gpu.architecture().name[2:]) >= 89",
        "raise ValueError('needs compute capability 9.0')",
    ],
)
def test_each_spelling_of_a_leak_is_seen(source):
    assert list(leaks(source))


def test_no_gpu_has_two_rows():
    assert len(capabilities._BY_CAPABILITY) == sum(1 + len(row.also) for row in ARCHITECTURES) - 1  # AMD has none.


@pytest.mark.parametrize(
    ("capability", "tiles", "fp8", "mma_sync"),
    [
        (80, "163KB", False, True),
        (86, "99KB", False, True),
        (87, "99KB", False, True),
        (89, "99KB", True, True),
        (90, "hopper", True, False),
        (100, "blackwell", True, False),
        (103, "blackwell", True, False),
        (110, "99KB", True, False),  # It has no row.
        (120, "99KB", True, True),
        (121, "99KB", True, True),
    ],
)
def test_pytorch_and_triton_find_the_same_row(capability, tiles, fp8, mma_sync, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
    monkeypatch.setattr(torch.version, "hip", None)
    row = architecture_of_target("cuda", capability)
    assert row == architecture_of(torch.device("cuda"))._replace(name=f"sm{capability}")
    assert (row.tiles, row.fp8, row.mma_sync) == (tiles, fp8, mma_sync)
    assert row.wgmma == row.tma == row.measured == (capability == 90)
    assert row.auto_eight_bits(128, 128) == (capability not in (100, 103, 110))


def test_every_amd_gpu_takes_one_row(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    row = architecture_of_target("hip", "gfx1100")
    assert row == architecture_of(torch.device("cuda"))._replace(name="gfx1100")
    assert not row.auto_eight_bits(128, 128)
    with pytest.raises(ValueError, match="precision 8bit needs an NVIDIA GPU, got gfx1100"):
        row.check_eight_bits()


def test_a_gpu_before_ampere_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.version, "hip", None)
    assert architecture_of(torch.device("cuda")) is None
    with pytest.raises(ValueError, match=r"the kernels need a GPU of compute capability 8\.0 or more, got 7\.5"):
        architecture_named("sm75")
