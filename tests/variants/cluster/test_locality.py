"""Heads whose queries match a few near keys by content of full rank are ordered by position, and no others are."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import vidattn
from tests.helpers import cluster_oracle, oracle, passes
from vidattn import Grid
from vidattn.core.order import SerpentineOrder
from vidattn.layers import _angles, _rotate
from vidattn.ops.attention import Inputs
from vidattn.variants.cluster import order as cluster_order

GRID = Grid(13, 26, 32)


def unit(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


def head(kind, grid=GRID, size=128):
    """q, k and v of one head with RoPE, in which a token matches itself, or also its like in the other frames."""
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x, texture = randn(*grid[:3], size), randn(*grid[1:3], size)
    if kind != "itself":
        x = 0.3 * x + torch.stack([texture.roll(frame * (kind == "moving"), 1) for frame in range(grid.frames)])
    angles = _angles(grid._replace(start=0), grid.tokens, size, 10_000, "cpu")
    x = _rotate((1 if kind == "itself" else 1.1) * unit(x).view(1, -1, 1, size), angles.cos(), angles.sin())
    smooth = F.interpolate(randn(1, size, 3, 5, 6), size=grid[:3], mode="trilinear").flatten(2).mT[:, :, None]
    q, k = x, x
    if kind == "skewed":  # The same logits, from queries and keys that look nothing alike.
        skew = torch.eye(size) + randn(size, size) / (2 * math.sqrt(size))
        q, k = x @ skew, x @ skew.inverse().T
    return q, k, unit(smooth) + randn(smooth.shape)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["itself", "static", "moving", "skewed"])
def test_auto_is_about_as_exact_as_bsa(kind):
    tensors = [x.to(oracle.ANYWHERE, torch.bfloat16 if torch.cuda.is_available() else None) for x in head(kind)]
    dense = vidattn.build({"type": "dense"})(*tensors).float()
    auto = vidattn.AttentionSchedule("auto", layers=1)(*tensors, step=40, steps=50, grid=GRID)
    bsa = vidattn.build({"type": "bsa", "sparsity": 0.86})(*tensors, grid=GRID)
    assert (auto - dense).norm() < 1.5 * (bsa - dense).norm()


def by_position(q, k, grid, key_grid=None, key_mask=None):
    """Tells for each head of q and of k whether its video is in `bsa`'s order."""
    grids = grid, key_grid or grid
    runs = [SerpentineOrder(own, x.shape[1], (1, 1, 64)) for x, own in zip((q, k), grids, strict=True)]
    flat = cluster_order.empty_orders(q, k, *runs)
    passes.run(cluster_order.content_orders, Inputs(q, k, None, key_mask), *runs, flat, q.shape[3] ** -0.5)
    found = []
    for order, own, x in zip(cluster_order.split_orders(flat, q, *runs), grids, (q, k), strict=False):
        assert order.sort().values[..., -x.shape[1] :].eq(torch.arange(x.shape[1], device=x.device)).all()
        path = passes.serpentine(SerpentineOrder(own, x.shape[1], (4, 4, 4)), q.device)
        found.append((order == path).all(2).tolist())
    return found


def test_only_the_local_heads_are_ordered_by_position(device):
    """The second head is as sharp, but its matches lie anywhere. A masked token holds NaN."""
    grid = Grid(4, 16, 16, start=3)
    local = F.pad(head("static", grid, 96)[0], (0, 0, 0, 0, 3, 0))
    scattered = local[:, torch.randperm(1027, generator=torch.Generator().manual_seed(0))]
    q, k = torch.cat([local, local, scattered, scattered], 2), torch.cat([local, local], 2)
    key_mask = torch.arange(1027)[None] % 9 > 0
    q, k = (x.where(key_mask[..., None, None], torch.nan).half().to(device) for x in (q, k))
    assert by_position(q, k, grid, key_mask=key_mask.to(device)) == [[[True, True, False, False]], [[True, False]]]


def test_new_frames_find_their_own_keys_at_the_end_of_a_cache():
    k = head("itself", keys := Grid(8, 16, 16))[0].to(oracle.ANYWHERE)
    assert by_position(k[:, -512:], k, Grid(2, 16, 16), keys) == [[[True]], [[True]]]
    assert by_position(k[:, :512], k, Grid(2, 16, 16), keys) == [[[False]], [[False]]]


def test_locality_that_the_features_explain_keeps_the_order_by_content():
    grid, (q, k, _) = Grid(16, 16, 16), cluster_oracle.scene(oracle.ANYWHERE)
    assert by_position(q, k, grid) == [[[False, False]]] * 2
    phases = torch.cartesian_prod(*[torch.arange(16.0)] * 3).to(q) * math.pi / 16
    x = F.pad(20 * torch.cat([phases.cos(), phases.sin()], 1), (0, 122))[None, :, None] + 0.1 * q[:, :, :1]
    assert by_position(x, x, grid) == [[[False]]] * 2


@pytest.mark.gpu
def test_a_local_head_s_output_and_gradients(device):
    grid = Grid(4, 16, 16)
    tensors = [x.half().to(device) for x in head("static", grid)]
    layer = partial(vidattn.build({"type": "cluster", "block": 64, "sparsity": 0.75}), grid=grid)
    choice, valid = cluster_oracle.choice_of(layer, tensors, grid), tensors[0][:, :, 0, 0].isfinite()
    assert torch.equal(choice.query_slots, choice.key_slots)
    oracle.assert_matches(layer, lambda *x: cluster_oracle.attention(*x, choice, 64, valid, valid), tensors)
