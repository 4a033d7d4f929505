"""A Triton that cannot compile is found before a run, with its remedy."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
from unittest import mock

import pytest
import torch

from tests import ROOT
from vidattn.backends import readiness
from vidattn.core.settings import override

CUDA = torch.device("cuda", 0)

# Triton itself, with its own way of finding and running the C compiler. Only the GPU is not real.
REAL_TRITON = """
import contextlib, json, os, sys, sysconfig, torch, triton
from unittest import mock
from triton.backends.nvidia.driver import CudaDriver
from tests.cross_compile import AbsentGPU
from vidattn.backends import readiness

torch.cuda.get_device_capability, torch.cuda.device = lambda device: (8, 6), contextlib.nullcontext
CudaDriver.is_active = lambda: True
faults, paths = [], sysconfig.get_paths() | {"include": sys.argv[1]}
for fault in mock.patch.dict(os.environ, PATH=""), mock.patch.object(sysconfig, "get_paths", lambda *a, **k: paths):
    with fault:
        faults.append(readiness.fault(torch.device("cuda", len(faults))))
triton.runtime.driver.set_active(AbsentGPU("sm_86"))
with mock.patch.object(triton.compiler.CompiledKernel, "_init_handles", autospec=True) as load:
    faults.append(readiness.fault(torch.device("cuda", 2)))
print(json.dumps([*faults, [len(call.args[0].asm["cubin"]) for call in load.call_args_list]]))
"""


@pytest.fixture(autouse=True)
def _nothing_remembered():
    readiness._cause.cache_clear()
    yield
    readiness._cause.cache_clear()


@pytest.fixture
def build(monkeypatch):
    """Stands for the build of the tiny kernel, on an RTX 30."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr("vidattn.backends.triton.probe.build", build := mock.Mock())
    monkeypatch.delenv("CC", raising=False)
    return build


@pytest.mark.slow
@pytest.mark.no_gpu
def test_triton_s_own_failures_get_their_remedies(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CC")}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_LIBCUDA_PATH": str(tmp_path)}
    command = sys.executable, "-c", REAL_TRITON, tmp_path
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    no_compiler, no_headers, ready, loaded = json.loads(done.stdout)
    assert "install gcc" in no_compiler and "Failed to find C compiler" in no_compiler and "headers" not in no_compiler
    assert f"python{sysconfig.get_python_version()}-dev" in no_headers and "install gcc" not in no_headers
    assert "Python.h" in done.stderr
    assert ready is None and len(loaded) == 1 and loaded[0] > 0


@pytest.mark.gpu
def test_this_gpu_is_ready_and_no_memory_is_taken():
    torch.cuda.init()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert readiness.fault(CUDA) is None
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_only_a_gpu_that_would_run_the_kernels_is_tried_and_only_once(build):
    for device in ("cpu", "meta", "mps"):
        readiness.check(torch.device(device))
    with override(backend="eager"):
        readiness.check(CUDA)
    assert build.call_count == 0
    for _ in range(2):
        readiness.check(CUDA)
    assert build.call_count == 1


def test_a_turing_card_is_refused_without_a_build(build, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(readiness.KernelsUnavailable, match=r"cuda:0: .* 8\.0 or more.* use the stock attention"):
        readiness.check(CUDA)
    assert build.call_count == 0


@pytest.mark.parametrize(("platform", "remedy"), [("win32", "triton-windows"), ("linux", "CUDA or ROCm wheel")])
@pytest.mark.parametrize(
    ("triton", "cause"), [(None, "cannot be imported"), (mock.Mock(__version__="3.2.0"), "Triton 3.6 or later")]
)
def test_a_missing_or_old_triton_names_the_one_to_install(build, platform, remedy, triton, cause):
    with mock.patch.dict(sys.modules, triton=triton), mock.patch.object(sys, "platform", platform):
        fault = readiness.fault(CUDA)
    assert cause in fault and remedy in fault


@pytest.mark.parametrize("present", [(), ("include",), ("libs",), ("include", "libs")])
def test_a_portable_python_is_told_its_two_folders(build, tmp_path, present):
    build.side_effect = subprocess.CalledProcessError(1, "tcc.exe")
    for name in present:
        (tmp_path / name).mkdir()
        (tmp_path / name / "Python.h").touch()
    with (
        mock.patch.object(sysconfig, "get_path", lambda name: tmp_path / name),
        mock.patch.object(sys, "platform", "win32"),
    ):
        fault = readiness.fault(CUDA)
    folders = f"include and libs of a full Python {sysconfig.get_python_version()}, in {tmp_path}"
    assert (folders in fault) == (len(present) < 2) and "gcc" not in fault and "tcc.exe" in fault


def test_a_wrong_cc_is_named(build, monkeypatch):
    build.side_effect = FileNotFoundError("cl.exe;")
    monkeypatch.setenv("CC", "cl.exe;")
    assert "CC is 'cl.exe;', which is no program" in readiness.fault(CUDA)


def test_a_full_gpu_is_tried_again(build):
    build.side_effect = [RuntimeError("Triton Error [CUDA]: out of memory"), None]
    with pytest.raises(RuntimeError, match=r"^Triton Error"):
        readiness.check(CUDA)
    assert readiness.fault(CUDA) is None
