"""What every registered variant owes: the oracle's result over the keys that it uses."""

from functools import partial

import pytest
import torch

from tests.helpers import oracle
from tests.helpers.any_variant import build_any, used_keys
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs
from vidattn import Grid
from vidattn.variants.registry import VARIANTS

GRID, LENGTH = Grid(7, 5, 6, start=5), 220
CHUNK = (2, 4, 8)
ALL_KEYS = {"dense": {}, "softpick": {}}
SOME_KEYS = {
    "bsa": {"sparsity": 0.5, "chunk": CHUNK},
    "cluster": {"sparsity": 0.5, "block": 64, "fill": None},
    "nabla": {"cdf_threshold": 0.3, "window": (1, 1, 1), "chunk": CHUNK},
    "radial": {"band": 0.5, "chunk": CHUNK},
    "sla": {"sparsity": 0.5, "block": 64},
    "tile": {"window": (1, 2, 1), "chunk": CHUNK},
    "topk": {"top_k": 2, "chunk": CHUNK},
    "vsa": {"sparsity": 0.5, "chunk": CHUNK},
}


@pytest.mark.filterwarnings("ignore:softpick")
@pytest.mark.parametrize("name", sorted(VARIANTS))
def test_equals_the_oracle(poison, name):
    """On this machine's own back end: each variant's own tests also run it through Triton's slow interpreter."""
    cases = ALL_KEYS | SOME_KEYS
    assert name in cases, f"the variant {name} needs a case here"
    q, k, v = inputs(ANYWHERE, LENGTH, heads=4, key_heads=2, size=16)
    q = q / 2  # No weight rounds to 0.
    key_mask = (torch.rand(1, LENGTH, generator=torch.Generator().manual_seed(4)) < 0.8).to(ANYWHERE)
    layer = partial(build_any({"type": name, **cases[name]}), grid=GRID, key_mask=key_mask)
    allowed = valid = key_mask[:, None, None].expand(1, 4, LENGTH, LENGTH)
    if name in SOME_KEYS:
        allowed = used_keys(layer, q, k)
        video = torch.zeros(LENGTH, dtype=torch.bool, device=ANYWHERE)
        video[GRID.start : GRID.start + GRID.tokens] = True
        sparse = video[:, None] & video
        assert torch.equal(allowed & ~sparse, valid & ~sparse), "context is always kept"
        assert not (allowed & ~valid).any(), "a masked key is never used"
        assert (allowed & sparse).any(3)[..., video].all(), "every query sees some of the video"
        assert (allowed & sparse).sum() < 0.8 * (valid & sparse).sum(), "the case is sparse"
    reference = partial(oracle.attention, allowed=allowed, softpick=1e-6 if name == "softpick" else None)
    assert_matches(layer, reference, [q, k, v])
