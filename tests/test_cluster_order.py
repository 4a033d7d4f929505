"""The order that the cluster variant gives its tokens, on every back end."""

import pytest
import torch

from tests import passes
from tests.oracle import inputs
from vidattn import Grid
from vidattn.variants.cluster import eager_order, tree
from vidattn.variants.cluster.order import ordering_passes
from vidattn.variants.cluster.tree import Side


def slots_of_video(order, grid, length):
    """Each token's slot [B, H, S], or -1 for context. The video must fill the first slots, each token once."""
    video = order[:, :, : grid.tokens].long().cpu()
    assert (video.sort().values == grid.start + torch.arange(grid.tokens)).all()
    return torch.full((*video.shape[:2], length), -1).scatter(2, video, torch.arange(grid.tokens).expand_as(video))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 6e4])
def test_wild_values_still_give_an_order(device, value):
    q, k, _ = inputs(device, 150, heads=1)
    q[:, 7], k[:, 9] = value, value
    grid = Grid(150, 1, 1)
    for order in passes.content_orders(q, k, None, (grid, grid), 64):
        assert slots_of_video(order, grid, 150).min() == 0


def test_kinds_of_keys_part_by_their_logits_not_their_distance(device):
    q, k, _ = inputs(device, 256, heads=1)
    kinds = torch.randperm(256, generator=torch.Generator().manual_seed(3)).to(device) % 4
    # Queries ignore the last dimensions, where the keys vary most.
    q[..., 32:], k[..., 32:] = 0, 50 * k[..., 32:]
    k[0, :, 0, 0] = 20 * kinds
    grid = Grid(256, 1, 1)
    found = kinds[passes.content_orders(q, k, None, (grid, grid), 64)[1][0, 0]].view(4, 64)
    assert (found == found[:, :1]).all()


def test_a_large_node_splits_at_the_median(device, monkeypatch):
    monkeypatch.setattr(tree, "samples_by_level", lambda *_: [tree.LARGE_SAMPLE])
    values = torch.randint(0, 9, (9000,), generator=torch.Generator().manual_seed(5))
    features = torch.nn.functional.pad(values[None, :, None].half(), (3, 12)).to(device)
    order = torch.arange(9000, device=device)[None].int()
    passes.run(lambda plan, *rest: ordering_passes(plan).split(plan, *rest), features, order, 0, 128)
    order = order[0].cpu()
    wanted = [(sign * values).argsort(stable=True)[: 36 * 128].sort().values for sign in (1, -1)]
    assert any(torch.equal(order[: 36 * 128].long(), left) for left in wanted)
    assert torch.equal(order.sort().values, torch.arange(9000).int())


@pytest.mark.parametrize(("size", "dtype"), [(24, torch.float32), (128, torch.half)], ids=str)
def test_moments_are_those_of_the_valid_drawn_tokens(device, size, dtype):
    q, k, _ = (x + 3 for x in inputs(device, 170, 150, batch=2, heads=2, key_heads=1, size=size, dtype=dtype))
    mask = torch.arange(300, device=device).view(2, 150) % 7 > 0
    k[~mask] = torch.nan
    sides = [
        Side(
            x,
            own,
            torch.arange(0, x.shape[1], 2, device=device),
            x.new_empty((2, x.shape[2], size), dtype=torch.float32),
        )
        for x, own in ((q, None), (k, mask))
    ]
    covariances = torch.empty(2, 2, size, size, device=device)
    passes.run(lambda plan, *rest: ordering_passes(plan).moments(plan, *rest), *sides, covariances)
    for side, found in zip(sides, covariances, strict=True):
        for sample_number in range(2):
            rows = side.x[sample_number, ::2].double()
            rows = rows if side.mask is None else rows[side.mask[sample_number, ::2]]
            torch.testing.assert_close(side.means[sample_number], rows.mean(0).float())
            expected = sum(rows[:, head].T.cov() for head in range(rows.shape[1]))
            got, want = (x / x.diagonal().mean() for x in (found[sample_number].double(), expected))
            torch.testing.assert_close(got, want, atol=2e-3, rtol=0)


def test_directions_equal_their_twin(kernel_device, poison):
    generator = torch.Generator().manual_seed(6)
    roots = torch.randn(2, 3, 40, 40, generator=generator) * torch.tensor([30.0, 0.1])[:, None, None, None]
    covariances, first = roots @ roots.mT, torch.randn(40, tree.FEATURES, generator=generator)
    found, expected = (torch.empty(2, 3, 40, tree.FEATURES, device=own) for own in (kernel_device, "cpu"))
    on_device = covariances.to(kernel_device), first.to(kernel_device), found
    passes.run(lambda plan, *rest: ordering_passes(plan).directions(plan, *rest), *on_device)
    eager_order._directions(covariances, first, expected)
    for got, want in zip(found.cpu(), expected, strict=True):
        torch.testing.assert_close(got, want, atol=1e-3 * float(want.abs().max()), rtol=0)
