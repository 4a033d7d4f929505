import importlib
import shutil
from types import SimpleNamespace

import pytest

from tests.diffusers import probes
from tests.helpers import passes
from tests.helpers.oracle import ANYWHERE
from vidattn.variants.registry import VARIANTS


@pytest.fixture(autouse=True)
def _probes(monkeypatch):
    """Registered for one test at a time, so that tests over the whole registry never meet them."""
    for variant in (probes.Recording, probes.Marking, probes.Gated, probes.Learned):
        monkeypatch.setitem(VARIANTS, variant.__name__.lower(), variant)
    probes.SEEN.clear()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub whose repositories are the folders in `hub.root`. `hub.fetched` holds the files that were downloaded."""
    hub = SimpleNamespace(root=tmp_path / "hub", fetched=set(), asked=[])

    def snapshot_download(name, *, allow_patterns):
        hub.asked.append(name)
        if not (hub.root / name).is_dir():
            raise OSError("404: no such repository")
        for file in allow_patterns:
            if (hub.root / name / file).is_file():
                (target := tmp_path / "cache" / name / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(hub.root / name / file, target)
                hub.fetched.add(file)
        return str(tmp_path / "cache" / name)

    monkeypatch.setattr("vidattn.diffusers.weights.checkpoints.snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return hub


@pytest.fixture
def launches():
    watcher = probes.Launches()
    backend = importlib.import_module(f"vidattn.backends.{'triton' if ANYWHERE == 'cuda' else 'eager'}")
    with passes.watching(backend, watcher.see):
        yield watcher
