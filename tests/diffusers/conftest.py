import pytest

from tests.diffusers import probes
from vidattn.registry import VARIANTS


@pytest.fixture(autouse=True)
def _probes(monkeypatch):
    """Registered for one test at a time, so that tests over the whole registry never meet them."""
    for variant in (probes.Recording, probes.Marking, probes.Gated):
        monkeypatch.setitem(VARIANTS, variant.__name__.lower(), variant)
    probes.SEEN.clear()
