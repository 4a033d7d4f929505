"""The package as pip installs it and as ComfyUI loads it, from outside the checkout. Nothing here needs a network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import ROOT
from vidattn.config.reader import presets

pytestmark = [pytest.mark.slow, pytest.mark.no_gpu]

SOURCES = ["__init__.py", "pyproject.toml", "README.md", "LICENSE", ".gitignore", "configs", "vidattn"]
SOURCES += ["examples/demo_model"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]

GENERATE = """
import contextlib, sys, torch, vidattn
from tests.helpers import tiny_pipelines
from vidattn.cli import main
from vidattn.config.reader import presets

with contextlib.redirect_stdout(sys.stderr):
    main("compare auto --model=demo --frames=2 --height=32 --width=64 --steps=1".split())

pipe, arguments = tiny_pipelines.wan_pipeline()
arguments |= dict(height=128, width=192, num_inference_steps=1, guidance_scale=1.0)
vidattn.apply(pipe, {"attention": "dense", "fuse_norm_rope": True})
stock = tiny_pipelines.generate(pipe, arguments)
vidattn.apply(pipe)
assert torch.equal(tiny_pipelines.generate(pipe, arguments), stock)  # So short a video stays dense.
vidattn.apply(pipe, "bsa")
sparse = tiny_pipelines.generate(pipe, arguments)
assert sparse.isfinite().all() and not torch.allclose(sparse, stock, atol=1e-4, rtol=0)
print(vidattn.__file__, *presets().values(), sep="\\n")
"""

WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(diffusers=None, huggingface_hub=None, transformers=None, accelerate=None, peft=None)
import pytest, torch
"""

OWN_MODEL = """
from vidattn import *
from vidattn.cli import main

class Layer(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2)

class Model(torch.nn.Sequential):
    pass

register_model(Model, layers=list, grid=lambda model, inputs: (4, 16, 16))
model, x = Model(Layer()), torch.randn(1, 1024, 2, 16)
stock, sparse = model(x), AttentionSchedule("bsa", layers=1)(x, x, x, layer=0, grid=(4, 16, 16))
apply(model)
set_step(model, 0, 2)
assert torch.equal(model(x), stock)
apply(model, "bsa")
save(model, "saved")
remove(model)
assert torch.equal(model(x), stock)
apply(model, "saved")
assert torch.equal(model(x), sparse) and not torch.allclose(sparse, stock)

with pytest.raises(ImportError, match=r"on the hub: this needs huggingface_hub .*\\[diffusers\\]"):
    apply(model, "owner/name")
with pytest.raises(SystemExit, match=r"error: this needs diffusers .*\\[diffusers\\]"):
    main(["tune", "--model", "none", "--prompt", "none"])
for command in ("list", "check auto", "schema", "bench bsa --grid 2x8x8 --heads 1 --head-size 16"):
    main(command.split())
"""

# ComfyUI runs a folder's __init__.py under the folder's path as its name, and goes on if that raises.
NODE = """
import importlib.util, pathlib

def load(folder):
    spec = importlib.util.spec_from_file_location(folder.replace(".", "_x_"), f"{folder}/__init__.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

folder, other = sys.argv[1:]
path, version = sys.path.copy(), torch.__version__
torch.__version__ = "2.10.0+cu128"
with pytest.raises(ImportError, match=r"needs PyTorch 2.11 or later, and this is 2.10.0\\+cu128.* Upgrade PyTorch"):
    load(folder)
assert "vidattn" not in sys.modules and not hasattr(torch.ops.vidattn, "bsa")

torch.__version__ = version
node = load(folder).NODE_CLASS_MAPPINGS["ApplyVidattn"]
assert "auto" in node.INPUT_TYPES()["required"]["preset"][0] and sys.path == path
assert sys.modules["vidattn"].__file__ == f"{folder}/vidattn/__init__.py"

import logging
logging.basicConfig(stream=sys.stdout)
assert load(other).NODE_CLASS_MAPPINGS["ApplyVidattn"] is node
"""


def run(*command, cwd, site=None):
    """`site` comes first on the import path. The dependencies are those of this environment."""
    inherited = [Path(path).resolve() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = [path for path in (site, *inherited) if path not in (None, ROOT)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--no-compile", "--target", "site", requirement, cwd=folder)
    return folder / "site"


def contents(site):
    files = (path for folder in ("vidattn", "bin") for path in (site / folder).rglob("*") if path.is_file())
    return {path.relative_to(site).as_posix(): path.read_bytes() for path in files if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=source)
    return install(next(folder.glob("*.whl")), folder)


def test_a_wheel_runs_a_preset_in_a_pipeline_and_compares_the_demo_model(site, tmp_path):
    shutil.copytree(ROOT / "tests/helpers", tmp_path / "tests/helpers")
    (tmp_path / "tests/__init__.py").touch()
    package, *files = map(Path, run(sys.executable, "-c", GENERATE, cwd=tmp_path, site=site).splitlines())
    assert package == site / "vidattn/__init__.py"
    assert files == [site / "vidattn/presets" / f"{name}.yaml" for name in presets()]
    assert (site / "vidattn/py.typed").is_file()
    assert " dB | " in (tmp_path / "outputs/compare-1/report.md").read_text(encoding="utf-8")


def test_the_wheel_holds_the_package_alone(site):
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "vidattn"}


def test_a_model_of_your_own_and_the_commands_run_without_the_extra(site, tmp_path):
    printed = run(sys.executable, "-c", WITHOUT_THE_EXTRA + OWN_MODEL, cwd=tmp_path, site=site)
    assert "WanTransformer3DModel" in printed and "{type: bsa" in printed


def test_the_folder_is_a_node_that_needs_no_extra_and_refuses_an_old_pytorch(source, tmp_path):
    printed = run(sys.executable, "-c", WITHOUT_THE_EXTRA + NODE, source.resolve(), ROOT, cwd=tmp_path)
    assert f"runs the vidattn in {source.resolve() / 'vidattn'}, which was imported first" in printed


def test_beside_a_checkout_named_vidattn_the_import_gives_the_library(source, tmp_path):
    (tmp_path / "vidattn").symlink_to(source)
    printed = run(sys.executable, "-c", "import vidattn.compat; print(vidattn.compat.__file__)", cwd=tmp_path)
    assert Path(printed.strip()) == source.resolve() / "vidattn/compat/__init__.py"


def test_the_script_prints_the_published_schema(site, tmp_path):
    printed = run(site / "bin/vidattn", "schema", cwd=tmp_path, site=site)
    assert printed == (ROOT / "configs/schema.json").read_text(encoding="utf-8")


def test_a_git_url_installs_the_same_files_as_the_wheel(source, site, tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Release"]):
        run(*git, *command, cwd=source)
    assert contents(install(f"git+{source.as_uri()}", tmp_path)) == contents(site)
