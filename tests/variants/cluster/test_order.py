"""The order that the cluster variant gives its tokens, on every back end."""

import importlib

import pytest
import torch

import vidattn
from tests.helpers import oracle, passes
from tests.helpers.oracle import inputs
from vidattn import Grid
from vidattn.core.order import SerpentineOrder
from vidattn.ops.attention import Inputs
from vidattn.variants.cluster import eager_order, tree
from vidattn.variants.cluster.order import content_orders, empty_orders, split_orders
from vidattn.variants.cluster.passes import passes_of
from vidattn.variants.cluster.tree import Side, Trees


def run(name, *arguments):
    passes.run(lambda plan, *rest: getattr(passes_of(plan), name)(plan, *rest), *arguments)


def runs(tokens, block=64, start=0, length=None):
    return SerpentineOrder(Grid(1, 1, tokens, start), length or tokens, (1, 1, block))


def orders_of(q, k, queries=None, keys=None, key_mask=None):
    both = queries or runs(q.shape[1]), keys or runs(k.shape[1])
    flat = empty_orders(q, k, *both)
    passes.run(content_orders, Inputs(q, k, None, key_mask), *both, flat)
    return [order.cpu().long() for order in split_orders(flat, q, *both)[:2]]


def scene(tokens, kinds, heads=1, size=128):
    """q, k and v whose tokens lie around the centres of a few kinds."""
    generator = torch.Generator().manual_seed(7)
    kind = torch.randint(kinds, (tokens,), generator=generator)
    shared, own = torch.randn(2, kinds, heads, size, generator=generator)[:, kind]
    return [(x + 0.5 * torch.randn(x.shape, generator=generator))[None] for x in (0.6 * shared, 0.6 * shared, own)]


def leaf_variance(x, order):
    """The variance within the leaves of x [tokens, D], as a share of all."""
    return float(x[order[: len(x) // 32 * 32]].float().unflatten(0, (-1, 32)).var(1).mean() / x.float().var(0).mean())


def side_of(x, mask=None, drawn=None):
    batch, _, heads, size = x.shape
    means, spreads = (torch.empty(shape, device=x.device) for shape in ((batch, heads, size), (batch, heads)))
    return Side(x, mask, torch.arange(128, device=x.device) if drawn is None else drawn, means, spreads)


def trees_of(features, valid, device):
    rows, tokens, _ = features.shape
    numbers, padding = torch.arange(tokens + -tokens % tree.SUBTREE).int(), -tokens % tree.SUBTREE
    members = numbers.where(torch.nn.functional.pad(valid, (0, padding)), ~numbers)
    features = torch.nn.functional.pad(features * valid[..., None], (0, 0, 0, padding)).half()
    order = torch.empty(rows, runs(tokens).slots, dtype=torch.int32, device=device)
    return Trees(features.to(device), members.to(device), order, runs(tokens))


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
    for order in orders_of(q, k):
        assert slots_of_video(order, grid, 150).min() == 0


def test_kinds_of_keys_part_by_their_logits_not_their_distance(device):
    q, k, _ = inputs(device, 256, heads=1)
    kinds = torch.randperm(256, generator=torch.Generator().manual_seed(3)).to(device) % 4
    # Queries ignore the last dimensions, where the keys vary most.
    q[..., 32:], k[..., 32:] = 0, 50 * k[..., 32:]
    k[0, :, 0, 0] = 20 * kinds
    found = kinds[orders_of(q, k)[1][0, 0]].view(4, 64)
    assert (found == found[:, :1]).all()


@pytest.mark.parametrize("lengths", [(700, 700), (70, 1100), (1600, 600)], ids=str)
def test_each_side_has_its_own_blocks_holes_and_context(device, lengths):
    q, k, _ = inputs(device, *lengths, heads=2, key_heads=1, size=16)
    both = runs(lengths[0] - 60, 256, 9, lengths[0]), runs(lengths[1] - 560, 64, 550, lengths[1])
    for order, own in zip(orders_of(q, k, *both), both, strict=True):
        tokens, unsorted = own.grid.tokens, passes.serpentine(own, device).cpu()
        assert (order[..., :tokens].sort().values == unsorted[..., :tokens]).all()
        assert (order[..., tokens:] == unsorted[..., tokens:]).all()


def test_padding_goes_last_and_sways_no_other_token(device):
    q, k, _ = inputs(device, 700, batch=2, heads=1, size=16)
    mask = torch.stack([torch.arange(700) % 5 > 0, torch.arange(700) >= 697]).to(device)
    both = runs(690, 128, 10, 700), runs(690, 64, 10, 700)
    expected = orders_of(q, k, *both, mask)
    for order in expected:
        for own, valid in zip(order[:, 0], mask.cpu(), strict=True):
            sizes = (valid[own] & (own >= 10)).view(-1, 32).sum(1)
            assert torch.equal(sizes, (valid[10:].sum() - 32 * torch.arange(len(sizes))).clamp(0, 32))
    padding = torch.tensor([1e4, torch.nan], device=device).repeat(350)[:, None, None]
    padded = (x.where(mask[..., None, None], padding.to(x.dtype)) for x in (q, k))
    assert all(map(torch.equal, orders_of(*padded, *both, mask), expected))


@pytest.mark.parametrize(("spoilt", "factor"), [("q", 1e3), ("k", 1e30), ("q", torch.nan)])
def test_one_token_does_not_spoil_the_order(device, spoilt, factor):
    """The first token is in every sample."""
    q, k, _ = scene(1024, 8, size=32)
    wild = {"q": q.clone(), "k": k.clone()}
    wild[spoilt][:, 0] *= factor
    clean, found = (orders_of(*(x.to(device) for x in pair)) for pair in ((q, k), wild.values()))
    for x, good, own in zip((q, k), clean, found, strict=True):
        assert leaf_variance(x[0, :, 0], own[0, 0]) < 1.05 * leaf_variance(x[0, :, 0], good[0, 0]) < 0.75


@pytest.mark.slow
def test_one_huge_query_does_not_spoil_the_other_rows():
    q, k, v = scene(4096, 24, heads=2)
    huge, dense = q.clone(), oracle.attention(q, k, v)[:, 1:]
    huge[:, 0] *= 1000
    for block in (64, 128, 256):
        layer = vidattn.build({"type": "cluster", "block": block})
        clean, found = ((layer(x, k, v)[:, 1:] - dense).norm() for x in (q, huge))
        assert found < 1.5 * clean


@pytest.mark.parametrize("block", [64, 128, 256])
def test_nan_in_masked_queries_changes_no_other_row(block):
    q, k, v = scene(1300, 8, size=32)
    mask, layer = (torch.arange(1300) % 5 > 0)[None], vidattn.build({"type": "cluster", "block": block})
    clean, found = (layer(x, k, v, key_mask=mask) for x in (q, q.masked_fill(~mask[..., None, None], torch.nan)))
    assert torch.equal(found[mask], clean[mask])


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_the_scale_of_the_tokens_does_not_matter(device, factor):
    q, k, _ = scene(512, 4, size=32)
    for x, order in zip((q, k), orders_of((q * factor).to(device), (k / factor).to(device)), strict=True):
        assert leaf_variance(x[0, :, 0], order[0, 0]) < 0.75


def test_the_tree_is_as_good_as_its_twin_s(kernel_device, poison):
    """Rounding may send a token at a median either way, and all later splits with it, so orders may differ."""
    features = 0.2 * scene(4600, 40, size=tree.FEATURES)[0][:, :, 0]
    sides = features[:, :500], features
    found, expected = (
        [trees_of(x, torch.ones(x.shape[:2], dtype=torch.bool), own) for x in sides] for own in (kernel_device, "cpu")
    )
    run("split", *found)
    for x, got, want in zip(sides, found, expected, strict=True):
        eager_order._split(want, tree.ages_by_level(4600))
        order = got.order[0, : x.shape[1]].cpu().long()
        assert torch.equal(order.sort().values, torch.arange(x.shape[1]))
        assert leaf_variance(x[0], order) == pytest.approx(leaf_variance(x[0], want.order[0].long()), rel=0.02)


def test_a_level_splits_alike_with_and_without_a_launch_for_its_ranks(kernel_device, poison, monkeypatch):
    split = importlib.import_module("vidattn.variants.cluster.kernels.split")

    def levels(plan, *trees):
        sides = [split._side(plan, own) for own in trees]
        for level in range(3):
            split._split_level(plan, sides, level, level)
            sides = [side._replace(members=side.spare, spare=side.members) for side in sides]
        return sides[1].members

    def members(ratio):
        monkeypatch.setattr(split, "_TOKENS_TO_NODES", ratio)
        sides = features[:, :1], features
        return passes.run(levels, *(trees_of(x, x[..., 0] < 0.2, kernel_device) for x in sides))

    features = 0.2 * scene(3500, 20, size=tree.FEATURES)[0][:, :, 0]
    assert torch.equal(members(0), members(10_000))


def test_a_large_node_splits_at_the_median_and_ties_keep_their_order(device):
    values = torch.randint(0, 9, (4608,), generator=torch.Generator().manual_seed(5))
    features, valid = torch.nn.functional.pad(values[None, :, None] / 16, (3, 12)), (values >= 0)[None]
    queries, keys = trees_of(features[:, :1], valid[:, :1], device), trees_of(features, valid, device)
    run("split", queries, keys)
    left = keys.order[0, :2560].cpu().long().sort().values
    assert any(torch.equal(left, (sign * values).argsort(stable=True)[:2560].sort().values) for sign in (1, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_long_video_gets_the_same_order_each_time(dtype):
    q, k, _ = (x.to("cuda", dtype) for x in scene(40_000, 300, heads=4))
    first, twin = orders_of(q, k), orders_of(q.cpu(), k.cpu())
    assert all(all(map(torch.equal, first, orders_of(q, k))) for _ in range(5))
    for x, order, expected in zip((q, k), first, twin, strict=True):
        assert (order[..., :40_000].sort().values == torch.arange(40_000)).all()
        got, want = (sum(leaf_variance(x[0, :, h].cpu(), own[0, h]) for h in range(4)) for own in (order, expected))
        assert got == pytest.approx(want, rel=0.02)


@pytest.mark.parametrize(("size", "dtype"), [(24, torch.float32), (128, torch.half), (160, torch.half)], ids=str)
def test_moments_are_those_of_the_valid_drawn_tokens(device, size, dtype):
    q, k, _ = (x + 3 for x in inputs(device, 270, 256, batch=2, heads=2, key_heads=1, size=size, dtype=dtype))
    mask, drawn = torch.arange(512, device=device).view(2, 256) % 7 > 0, torch.arange(0, 256, 2, device=device)
    k[~mask] = torch.nan
    sides, covariances = (
        (side_of(q, None, drawn), side_of(k, mask, drawn)),
        torch.empty(2, 2, size, size, device=device),
    )
    run("moments", *sides, covariances)
    for side, found in zip(sides, covariances, strict=True):
        for number in range(2):
            rows, few = (side.x[number, :256:step].double() for step in (2, 4))
            rows, few = (x[x.isfinite().all(2)[:, 0]] for x in (rows, few))
            torch.testing.assert_close(side.means[number], few.mean(0).float())
            squares = (rows - few.mean(0)).square().sum(2, keepdim=True)
            torch.testing.assert_close(side.spreads[number], squares.log().mean((0, 2)).exp().float())
            units = ((rows - few.mean(0)) * squares.rsqrt()).flatten(0, 1)
            torch.testing.assert_close(
                found[number].double() * size, units.T @ units * size / len(units), atol=2e-3, rtol=0
            )


@pytest.mark.parametrize(("size", "dtype"), [(24, torch.float32), (128, torch.half)], ids=str)
def test_features_equal_their_twin(kernel_device, poison, size, dtype):
    def arguments(device):
        q, k, _ = inputs(device, 600, 150, batch=2, heads=2, key_heads=1, size=size, dtype=dtype)
        q[1, 5, 1, 3] = torch.inf
        sides = side_of(q), side_of(k, torch.arange(300, device=device).view(2, 150) % 7 > 0)
        for side in sides:
            side.means.copy_(side.x[:, 0])
            side.spreads.copy_(1 + side.x[:, 1, :, 0].abs())
        maps = torch.randn(2, 2, size, tree.FEATURES, generator=torch.Generator().manual_seed(2)) / size
        shapes = (4, 600, tree.FEATURES), (2, 150, tree.FEATURES)
        trees = tuple(trees_of(torch.ones(shape), torch.ones(shape[:2], dtype=torch.bool), device) for shape in shapes)
        for own in trees:
            own.features.fill_(torch.nan)
            own.members.zero_()
        return sides, maps.to(device), trees

    found, expected = arguments(kernel_device), arguments("cpu")
    run("project", *found)
    for got, side, maps, want in zip(found[2], *expected, strict=True):
        eager_order._project(side, maps, want.features, want.members)
        torch.testing.assert_close(got.features.cpu(), want.features, atol=1e-3, rtol=0)
        assert torch.equal(got.members.cpu(), want.members)


def test_directions_equal_their_twin(kernel_device, poison):
    generator = torch.Generator().manual_seed(6)
    roots = torch.randn(2, 3, 40, 40, generator=generator) * torch.tensor([30.0, 0.1])[:, None, None, None]
    covariances, first = roots @ roots.mT, torch.randn(40, tree.FEATURES, generator=generator)
    found, expected = (torch.empty(3, 3, 40, tree.FEATURES, device=own) for own in (kernel_device, "cpu"))
    on_device = covariances.to(kernel_device), first.to(kernel_device), found
    run("directions", *on_device)
    eager_order._directions(covariances, first, expected)
    for got, want in zip(found.cpu(), expected, strict=True):
        torch.testing.assert_close(got, want, atol=1e-3 * float(want.abs().max()), rtol=0)
