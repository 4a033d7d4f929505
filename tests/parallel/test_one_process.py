"""What parallel attention relies on, and what it refuses, with no process group."""

import inspect
import math

import pytest
import torch

import vidattn
from tests.helpers import oracle
from vidattn.core.layouts import Band
from vidattn.core.params import AttentionParams
from vidattn.core.softmax import Softmax
from vidattn.parallel import passes
from vidattn.parallel.ulysses import key_copies
from vidattn.variants.registry import VARIANTS


def test_softpick_with_an_eps_of_zero_is_softpick_without_eps(device):
    q, k, v = oracle.inputs(device, 20, 24, heads=1, size=16, dtype=torch.float32)
    q[:, 0] = 0  # This row's sum is 0.
    out, lse = passes.forward(q, k, v, AttentionParams(Band(), Softmax(0.25, 0.0)))
    weights, expected_lse = oracle.weights(q.double(), k.double(), softpick=0.0)
    assert lse[0, 0, 0] == -math.inf and not out[0, 0].any()
    torch.testing.assert_close(lse, expected_lse.float())
    torch.testing.assert_close(out, torch.einsum("bhqk,bkhd->bqhd", weights, v.double()).float())


def test_the_ring_knows_every_option_of_its_variants():
    """The ring does not call `forward`. Serve or refuse a new option in ring_variants.py, then list it here."""
    known = {
        "bsa": {"sparsity", "cdf_threshold", "chunk", "key_chunk", "normalizer", "fill", "precision"},
        "dense": {"precision"},
        "softpick": {"eps", "causal"},
    }
    for name, options in known.items():
        assert set(inspect.signature(VARIANTS[name]).parameters) - {"args", "kwargs"} == options


@pytest.mark.parametrize(
    ("name", "heads", "key_heads", "ranks", "copies"),
    [("bsa", 40, 40, 8, 1), ("bsa", 32, 8, 8, 1), ("bsa", 32, 2, 8, 4), ("dense", 6, 2, 3, 3), ("topk", 32, 2, 8, 1)],
)
def test_key_heads_are_copied_only_to_spread_the_work(name, heads, key_heads, ranks, copies):
    assert key_copies(vidattn.build({"type": name}), heads, key_heads, ranks) == copies


def test_a_group_is_required():
    call = vidattn.build({"type": "dense"}), *oracle.inputs("cpu", 4)
    with pytest.raises(ValueError, match="ulysses or ring must be a process group"):
        vidattn.parallel_attention(*call)
    with pytest.raises(TypeError, match=r"ring must be a process group .* got 2"):
        vidattn.parallel_attention(*call, ring=2)
