"""Which blocks the untrained variants keep under a negative scale. `test_trained.py` has the others."""

import pytest
import torch

import vidattn
from tests.helpers.oracle import ANYWHERE, inputs


def run(config, q, k, v, scale):
    return vidattn.build(config)(q, k, v, grid=(4, 8, 8), scale=scale)


@pytest.mark.parametrize(
    "config",
    [{"type": "topk", "top_k": 2, "chunk": (1, 4, 4)}, {"type": "cluster", "sparsity": 0.5, "block": 64}],
    ids=lambda config: config["type"],
)
def test_the_ranking_follows_the_sign(config):
    q, k, v = inputs(ANYWHERE, 256, heads=1, size=16)
    assert torch.equal(run(config, q, k, v, -0.3), run(config, -q, k, v, 0.3))


def test_bsa_ranks_by_unscaled_scores_as_released():
    q, k, _ = inputs(ANYWHERE, 256, heads=1, size=16, dtype=torch.float32)
    config, v = {"type": "bsa", "sparsity": 0.5, "chunk": (1, 4, 4)}, torch.eye(256).to(q)[None, :, None]
    assert torch.equal(run(config, q, k, v, -0.3) != 0, run(config, q, k, v, 0.3) != 0)
