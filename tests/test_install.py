"""The package as pip installs it, used from outside the checkout. Nothing here needs a network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import ROOT
from vidattn.config.reader import presets

pytestmark = [pytest.mark.slow, pytest.mark.no_gpu]

SOURCES = ["pyproject.toml", "README.md", "LICENSE", ".gitignore", "configs", "vidattn"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]

GENERATE = """
import torch, vidattn
from tests.helpers import tiny_pipelines
from vidattn.config.reader import presets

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


def test_a_wheel_runs_a_preset_in_a_pipeline(site, tmp_path):
    shutil.copytree(ROOT / "tests/helpers", tmp_path / "tests/helpers")
    (tmp_path / "tests/__init__.py").touch()
    package, *files = map(Path, run(sys.executable, "-c", GENERATE, cwd=tmp_path, site=site).splitlines())
    assert package == site / "vidattn/__init__.py"
    assert files == [site / "vidattn/presets" / f"{name}.yaml" for name in presets()]
    assert (site / "vidattn/py.typed").is_file()


def test_the_script_prints_the_published_schema(site, tmp_path):
    printed = run(site / "bin/vidattn", "schema", cwd=tmp_path, site=site)
    assert printed == (ROOT / "configs/schema.json").read_text(encoding="utf-8")


def test_a_git_url_installs_the_same_files_as_the_wheel(source, site, tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Release"]):
        run(*git, *command, cwd=source)
    assert contents(install(f"git+{source.as_uri()}", tmp_path)) == contents(site)
