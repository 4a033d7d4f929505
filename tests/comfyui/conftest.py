from types import SimpleNamespace

import pytest

import vidattn
from vidattn.core.context import CURRENT
from vidattn.variants.registry import VARIANTS


@pytest.fixture
def calls(monkeypatch):
    """Registers `spy`, which is exact attention that notes its calls."""
    noted = []

    class Spy(vidattn.Attention):
        def __init__(self, tag: int = 0):
            super().__init__()
            self.tag = tag

        def forward(self, q, k, v, *, grid=None, key_grid=None, key_mask=None, scale=None):
            run = CURRENT.context.run
            noted.append(SimpleNamespace(tag=self.tag, grid=grid, key_grid=key_grid, key_mask=key_mask, run=run))
            return vidattn.attention(q, k, v, key_mask=key_mask, scale=scale)

    monkeypatch.setitem(VARIANTS, "spy", Spy)
    return noted
