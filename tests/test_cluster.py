"""The cluster variant, on every back end."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests import oracle, passes, tiny_pipelines
from tests.oracle import ANYWHERE, assert_matches, inputs, results
from vidattn import Grid
from vidattn.core.settings import override
from vidattn.variants.cluster import eager, op
from vidattn.variants.cluster.order import passes_of, sample
from vidattn.variants.cluster.tree import Leaves


def cluster(**options):
    return vidattn.build({"type": "cluster", "block": 64, **options})


def slots_of_video(order, grid, length):
    """Each token's slot [B, H, S], or -1 for context. The video must fill the first slots, each token once."""
    video = order[:, :, : grid.tokens].long().cpu()
    assert (video.sort().values == grid.start + torch.arange(grid.tokens)).all()
    return torch.full((*video.shape[:2], length), -1).scatter(2, video, torch.arange(grid.tokens).expand_as(video))


def heaviest_blocks(q, k, query_slots, key_slots, block, count, key_mask, query_mask):
    """[B, H, Sq, Sk]: every token is replaced by its group's mean, and dense attention is summed over block pairs."""

    def group_means(x, slots, valid):
        # Context tokens form groups in their own order.
        labels = torch.where(slots < 0, -1 - ((slots < 0).cumsum(2) - 1) // 32, slots // 32)
        together = ((labels[..., None] == labels[..., None, :]) & valid[:, None, None]).double()
        return torch.einsum("bhij,bjhd->bihd", together / together.sum(3, keepdim=True).clamp(min=1), x.cpu().double())

    queries = group_means(q, query_slots, query_mask)
    weights = oracle.weights(queries, group_means(k, key_slots, key_mask), key_mask[:, None, None])[0]
    weights = weights * query_mask[:, None, :, None]
    key_slots = key_slots.repeat_interleave(q.shape[2] // k.shape[2], 1)
    rows, columns = (
        (x[..., None] // block == torch.arange(x.max() // block + 1)).double() for x in (query_slots, key_slots)
    )
    kept = (rows.mT @ weights @ columns).argsort(descending=True, stable=True).argsort() < count
    allowed = (rows @ kept.double() @ columns.mT > 0) | (query_slots < 0)[..., None] | (key_slots < 0)[:, :, None]
    return (allowed & key_mask[:, None, None]).to(q.device)


def check(tensors, grid, key_grid=None, key_mask=None, sparsity=0.5, block=64, fill="centroids"):
    q, k, _ = tensors
    grids = grid, key_grid or grid
    orders = passes.content_orders(q, k, key_mask, grids, block)
    slots = [slots_of_video(*arguments) for arguments in zip(orders, grids, (q.shape[1], k.shape[1]), strict=True)]
    count = max(1, math.floor((1 - sparsity) * math.ceil(grids[1].tokens / block)))
    valid = torch.ones(k.shape[:2], dtype=torch.bool) if key_mask is None else key_mask.cpu()
    asking = valid if key_grid is None else torch.ones(q.shape[:2], dtype=torch.bool)
    reference = partial(oracle.attention, allowed=heaviest_blocks(q, k, *slots, block, count, valid, asking))
    if fill:
        reference = partial(oracle.filled_attention, **reference.keywords, groups=slots[1] // 32, key_mask=key_mask)
    layer = cluster(sparsity=sparsity, block=block, fill=fill)
    assert_matches(partial(layer, grid=grid, key_grid=key_grid, key_mask=key_mask), reference, tensors)


def test_context_a_mask_and_groups(device):
    key_mask = torch.rand(2, 160, generator=torch.Generator().manual_seed(4)) < 0.8
    check(inputs(device, 160, batch=2, key_heads=1), Grid(3, 7, 7, start=9), key_mask=key_mask.to(device))


@pytest.mark.parametrize("fill", ["centroids", None])
def test_keys_with_a_grid_of_their_own(device, fill):
    tensors = inputs(device, 70, 270, heads=1, size=24, value_size=16, dtype=torch.float32)
    check(tensors, Grid(1, 7, 10), Grid(4, 7, 9, start=5), block=128, fill=fill)


@settings(max_examples=4)
@given(st.integers(1, 200), st.sampled_from([0.0, 0.5, 0.875]), st.sampled_from([8, 64]))
def test_any_length(device, length, sparsity, size):
    check(inputs(device, length, heads=1, size=size), Grid(length, 1, 1), sparsity=sparsity)


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "size", "dtype"), [(128, 128, torch.half), (256, 64, torch.half)])
def test_long_lists(device, block, size, dtype):
    q, k, v = inputs(device, 4500, heads=1, size=size, dtype=dtype)
    check([2 * q, 2 * k, v], Grid(11, 20, 20, start=30), block=block, sparsity=0.75)


@pytest.mark.parametrize("correction", [False, True])
def test_equal_logits_give_the_mean_value(device, correction):
    q, k, v = inputs(device, 150, heads=1)
    out, *grads = results(cluster(correction=correction), [q * 0, k, torch.ones_like(v)])
    assert (out - 1).abs().max() < 2e-3 and all(grad.isfinite().all() for grad in grads)


def test_masked_nan_changes_nothing(device):
    q, k, v = inputs(device, 150, heads=1)
    key_mask = torch.arange(150, device=device)[None] % 3 > 0
    layer = partial(cluster(), key_mask=key_mask)
    spoilt = [x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v)]
    assert all(map(torch.equal, results(layer, [q, *spoilt]), results(layer, [q, k, v])))


@pytest.mark.parametrize("correction", [False, True])
def test_padded_queries_do_not_spoil_the_others(correction):
    q, k, v = inputs(ANYWHERE, 300, heads=1)
    key_mask = torch.arange(300, device=ANYWHERE)[None] < 290
    layer = partial(cluster(sparsity=0.5, correction=correction), key_mask=key_mask)
    for padding in (1e4, torch.nan):
        padded = q.masked_fill(~key_mask[..., None, None], padding)
        assert torch.equal(layer(padded, k, v)[:, :290], layer(q, k, v)[:, :290])
        orders = (passes.content_orders(x, k, key_mask, (Grid(300, 1, 1),) * 2, 64) for x in (q, padded))
        assert all(map(torch.equal, *orders))


def test_the_correction_s_gradients_fit_fp16():
    leaves = [x.requires_grad_() for x in inputs(ANYWHERE, 2048, heads=1, size=16)]
    out = cluster(correction=True)(*leaves)
    assert out.is_contiguous()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out, leaves, torch.full_like(out, 40)))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"reuse": 3}, {"correction": True}], ids=str)
@torch.no_grad()
def test_reduce_overhead(options):
    torch.compiler.reset()
    layer, tensors = cluster(sparsity=0, **options), inputs("cuda", 300)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        tensors = [x.roll(7, 1) for x in tensors]
        torch.testing.assert_close(compiled(*tensors), vidattn.attention(*tensors), atol=5e-3, rtol=0)


def test_masses_in_slabs(kernel_device, poison):
    generator = torch.Generator().manual_seed(8)
    queries, keys = (
        Leaves(
            torch.randn(1, heads, n, 32, generator=generator).half(),
            torch.randint(33, (1, heads, n), generator=generator).int(),
        )
        for heads, n in ((2, 160), (1, 148))
    )
    arguments = 4, slice(3, 39), 35, 0.3
    on_device = (Leaves(*(x.to(kernel_device) for x in groups)) for groups in (queries, keys))
    found = passes.run(lambda plan, *leaves: passes_of(plan).masses(plan, *leaves, *arguments), *on_device)
    torch.testing.assert_close(found.cpu(), eager._masses(queries, keys, *arguments), atol=1e-3, rtol=0)


def test_selection_in_slabs(device):
    layer, tensors = partial(cluster(cdf_threshold=0.5), grid=(3, 8, 8)), inputs(device, 200, heads=1, size=16)
    expected = layer(*tensors)
    with override(table_size=1):
        torch.testing.assert_close(layer(*tensors), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_an_order_serves_so_many_calls(monkeypatch, compiled):
    device, calls, compute = ANYWHERE, [], op.content_orders
    monkeypatch.setattr(op, "content_orders", lambda plan, *rest: (plan.call(calls.append, None), compute(plan, *rest)))
    tensors, layer = inputs(device, 300), cluster(reuse=3)
    twin = copy.deepcopy(layer)
    torch.compiler.reset()
    attend = torch.compile(lambda layer, *x: layer(*x), fullgraph=True, backend="aot_eager", disable=not compiled)
    first = attend(layer, *tensors)
    with torch.compiler.set_stance("fail_on_recompile"):
        for each, count in [(layer, 1), (twin, 2), (layer, 2), (layer, 3)]:
            assert torch.equal(attend(each, *tensors), first) and len(calls) == count
    layer(*inputs(device, 200))
    assert len(calls) == 4
    with pytest.raises(ValueError, match="reuse is for inference"):
        results(layer, tensors)


def test_a_pipeline_reuses_no_order_from_its_last_video():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    arguments |= dict(height=128, width=192)
    vidattn.apply(pipe, {"type": "cluster", "block": 64, "reuse": 5})
    first = tiny_pipelines.generate(pipe, arguments)
    assert torch.equal(tiny_pipelines.generate(pipe, arguments), first)
    vidattn.apply(pipe, {"type": "cluster", "block": 64})
    assert not torch.equal(tiny_pipelines.generate(pipe, arguments), first)


def fitted(q, k, v, sparse, rows, video):
    return ridge_fit(sparse(q, k, v), oracle.attention(q, k, v), rows, video)


def ridge_fit(out, dense, rows, video):
    """Ridge regression on standardised outputs, head by head."""
    x, error = (
        t[:, rows].transpose(1, 2).to(torch.promote_types(out.dtype, torch.float32)) for t in (out, dense - out)
    )
    mean = x.mean(2, keepdim=True)
    deviation = (x.var(2, correction=0, keepdim=True) + 2e-3 * x.square().mean((2, 3), keepdim=True)).sqrt()
    z, ridge = (x - mean) / deviation, 0.05 * len(rows) * torch.eye(x.shape[3], device=x.device)
    fit = (out.transpose(1, 2) - mean) / deviation @ torch.linalg.solve(z.mT @ z + ridge, z.mT @ error)
    return out + ((fit + error.mean(2, keepdim=True)).transpose(1, 2) * video[:, None, None]).to(out.dtype)


def test_correction_is_the_ridge_fit(device):
    q, k, _ = tensors = inputs(device, 150, heads=1, size=16, dtype=torch.float32)
    grid = Grid(140, 1, 1, start=4)
    slots = [slots_of_video(order, grid, 150) for order in passes.content_orders(q, k, None, (grid, grid), 64)]
    allowed = heaviest_blocks(q, k, *slots, 64, 1, *torch.ones(2, 1, 150, dtype=torch.bool))
    sparse = partial(oracle.filled_attention, allowed=allowed, groups=slots[1] // 32)
    rows = passes.run(lambda plan, _: sample(plan, 384, 140), q)
    reference = partial(fitted, sparse=sparse, rows=4 + rows, video=slots[0][0, 0].to(device) >= 0)
    trained = assert_matches(partial(cluster(correction=True), grid=grid), reference, tensors)[0]
    # In inference, the op fits it itself.
    torch.testing.assert_close(cluster(correction=True)(*tensors, grid=grid), trained, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("size", "dtype"), [(24, torch.float32), (128, torch.half)], ids=str)
def test_the_fused_correction_is_the_ridge_fit_of_the_usable_rows(device, size, dtype):
    """Masked rows and those that are not finite are left out of the fit."""
    out, noise, _ = inputs(device, 400, batch=2, heads=1, size=size, dtype=dtype)
    dense = out + 0.3 * out.roll(1, 3) + 0.1 * noise + 0.2
    rows, mask = torch.arange(5, 389, device=device), torch.arange(800, device=device).view(2, 400) % 9 > 0
    exact, video = (
        dense[:, rows].where(mask[:, rows, None, None], 50),
        (torch.arange(400, device=device) - 3) % 400 < 390,
    )
    exact[0, 2, 0, -1] = torch.nan
    found = out.clone()
    passes.run(lambda plan, *rest: passes_of(plan).correct(plan, *rest), found, exact, rows, Grid(390, 1, 1, 3), mask)
    for number in range(2):
        usable = rows[mask[number, rows] & exact[number].isfinite().all(2)[:, 0]]
        expected = ridge_fit(*(x[number, None].double() for x in (out, dense)), usable, video)
        assert (found[number] - expected).abs().max() <= oracle.FLOOR[dtype] * expected.abs().max()
    assert torch.equal(found[:, ~video], out[:, ~video])


@pytest.mark.parametrize(
    ("options", "message"), [({"block": 32}, "block must be 64"), ({"normalizer": "softpick"}, "unknown key")]
)
def test_refusals(options, message):
    with pytest.raises(vidattn.ConfigError, match=message):
        cluster(**options)
