"""The cluster variant, on every back end."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import vidattn
from tests.helpers import cluster_oracle, oracle, passes, tiny_pipelines
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs, results
from vidattn import Grid
from vidattn.core.settings import override
from vidattn.variants.cluster import eager, op
from vidattn.variants.cluster.centroids import SCORE_CHUNK, Centroids
from vidattn.variants.cluster.order import sample
from vidattn.variants.cluster.passes import passes_of
from vidattn.variants.cluster.tree import Leaves


def cluster(**options):
    return vidattn.build({"type": "cluster", "block": 64, **options})


def assert_best_are_kept(scores, keep, count, shared):
    """Among the video's pairs that hold a key. The scores are rounded to 8 bits, and their inputs to 11."""
    assert keep.any(1).all() and not keep[:, scores.sum(0) == 0].any()
    if shared:  # Each row's best is kept whatever it scores.
        assert (scores.where(keep, 0).amax(1) >= 0.98 * scores.amax(1)).all()
        assert keep.sum() == min(count, len(keep) * (scores.sum(0) > 0).sum())
        chosen = scores.where(keep & (scores < 0.98 * scores.amax(1, keepdim=True)), math.inf)
        assert chosen.min() >= 0.98 * scores.where(~keep, 0).max()
    else:
        assert (keep.sum(1) == count).all()
        assert (scores.where(keep, math.inf).amin(1) >= 0.98 * scores.where(~keep, 0).amax(1)).all()


def check(tensors, grid, key_grid=None, key_mask=None, sparsity=0.5, block=64, fill="centroids", budget="head"):
    q, k, _ = tensors
    variant = cluster(sparsity=sparsity, block=block, fill=fill, budget=budget)
    layer = partial(variant, grid=grid, key_grid=key_grid, key_mask=key_mask)
    choice = cluster_oracle.choice_of(layer, tensors, grid)
    valid = k.new_ones(k.shape[:2], dtype=torch.bool) if key_mask is None else key_mask
    options = choice, block, valid, valid if key_grid is None else q.new_ones(q.shape[:2], dtype=torch.bool)

    rows, columns = math.ceil(grid.tokens / block), math.ceil((key_grid or grid).tokens / 64)
    assert choice.keep[:, :, rows:].all() and choice.keep[..., columns:].all()
    count = max(rows, int((1 - sparsity) * rows * columns)) if fill else max(1, int((1 - sparsity) * columns))
    if sparsity and columns > 1:
        scores = cluster_oracle.scores(*tensors, *options, by_risk=bool(fill))
        heads = q.shape[2] if budget == "call" else 1  # that share a budget
        tables = (x[:, :, :rows, :columns].reshape(-1, heads * rows, columns) for x in (scores, choice.keep))
        for contest in zip(*tables, strict=True):
            assert_best_are_kept(*contest, heads * count, shared=bool(fill))

    if fill:
        assert_matches(layer, lambda *x: cluster_oracle.attention(*x, *options), tensors)
    else:
        assert_matches(layer, partial(oracle.attention, allowed=choice.allowed(block) & valid[:, None, None]), tensors)


def test_context_a_mask_and_groups(device):
    key_mask = torch.rand(2, 160, generator=torch.Generator().manual_seed(4)) < 0.8
    check(inputs(device, 160, batch=2, key_heads=1), Grid(3, 7, 7, start=9), key_mask=key_mask.to(device))


def test_the_heads_of_a_sample_share_one_budget(device):
    """The first head of the first sample is sharper than the others, and its values larger."""
    q, k, v = inputs(device, 260, batch=2, size=16, dtype=torch.float32)
    q[0, :, 0], v[0, :, 0] = 3 * q[0, :, 0], 4 * v[0, :, 0]
    check([q, k, v], grid := Grid(4, 8, 8, start=2), budget="call")
    kept = cluster_oracle.choice_of(partial(cluster(sparsity=0.5, budget="call"), grid=grid), [q, k, v], grid).keep
    assert kept[0, :, :4, :4].sum((1, 2)).tolist() == [12, 4] and kept[1, :, :4, :4].sum() == 16


def test_queries_with_a_common_direction(device):
    """The weights within a group are then far from equal, and carry much of the gradient."""
    q, k, v = inputs(device, 330, heads=1, size=16, dtype=torch.float32)
    check([q + 2, k, v], Grid(330, 1, 1), sparsity=0.625)


def test_equal_queries_lose_nothing_to_the_centroids(device):
    q, k, v = inputs(device, 400, heads=1, size=16, dtype=torch.float32)
    q = 2 * q[:, :1].expand_as(q)
    torch.testing.assert_close(cluster()(q, k, v), oracle.attention(q, k, v), atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_sink_does_not_hide_in_its_centroid():
    def error(q, k, v):
        dense = oracle.attention(q, k, v)
        return (vidattn.build({"type": "cluster", "sparsity": 0.8})(q, k, v) - dense).norm() / dense.norm()

    q, k, v = cluster_oracle.scene(ANYWHERE)
    q[..., 0], k[..., 0] = 10, 0
    plain = error(q, k, v)
    k[0, 77], k[0, 77, :, 0] = 0, 128**0.5
    assert error(q, k, v) < max(plain, 0.05)


@pytest.mark.parametrize("fill", ["centroids", None])
def test_keys_with_a_grid_of_their_own(device, fill):
    tensors = inputs(device, 70, 270, heads=1, size=24, value_size=16, dtype=torch.float32)
    check(tensors, Grid(1, 7, 10), Grid(4, 7, 9, start=5), block=128, fill=fill)


@settings(max_examples=4)
@given(st.integers(1, 200), st.sampled_from([0.0, 0.5, 0.875]), st.sampled_from([8, 64]))
def test_any_length(device, length, sparsity, size):
    check(inputs(device, length, heads=1, size=size), Grid(length, 1, 1), sparsity=sparsity)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "size", "dtype"), [(128, 128, torch.half), (256, 64, torch.half), (64, 128, torch.half)]
)
def test_long_lists(device, segments, block, size, dtype):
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


def leaves_and_centroids(device):
    generator = torch.Generator().manual_seed(8)
    means, keys = (torch.randn(1, heads, n, 32, generator=generator).half() for heads, n in ((2, 160), (1, 148)))
    bias, risk = torch.rand(2, 1, 1, 148, generator=generator)
    bias[..., 20:23], means[0, 1, 9, 3] = -math.inf, math.nan
    queries = Leaves(means, torch.randint(33, (1, 2, 160), generator=generator).int())
    return Leaves(*(x.to(device) for x in queries)), Centroids(*(x.to(device) for x in (keys, keys, bias, risk)))


def test_masses_in_slabs(kernel_device, poison):
    arguments = 4, slice(1, 39), 70, 0.3
    found = passes.run(
        lambda plan, *x: passes_of(plan).masses(plan, *x, *arguments), *leaves_and_centroids(kernel_device)
    )
    torch.testing.assert_close(found.cpu(), eager._masses(*leaves_and_centroids("cpu"), *arguments), atol=1e-3, rtol=0)


def test_scores_equal_their_twin(kernel_device, poison):
    found, expected = (torch.empty(1, 2, 40, 74, dtype=torch.int16, device=own) for own in (kernel_device, "cpu"))
    arguments = *leaves_and_centroids(kernel_device), (38, 71), 0.3, found
    passes.run(lambda plan, *x: passes_of(plan).scores(plan, *x), *arguments)
    eager._scores(*leaves_and_centroids("cpu"), (38, 71), 0.3, expected)
    assert (found.cpu() - expected).abs().max() <= 1 and not found[:, :, :38, 10].any()


def check_budget(device, pairs, levels, count):
    length = -(-pairs // SCORE_CHUNK) * SCORE_CHUNK
    padded = torch.randint(levels, (1, 2, length), generator=torch.Generator().manual_seed(9)).short()
    scores = padded.to(device)[:, :, None, :pairs]
    keep = torch.empty(scores.shape, dtype=torch.bool, device=device)
    passes.run(lambda plan, *x: passes_of(plan).keep_best(plan, *x), scores, count, keep)
    ranks = scores.argsort(descending=True, stable=True).argsort()
    assert torch.equal(keep, (ranks < torch.as_tensor(count, device=device).view(1, -1, 1, 1)) & (scores > 0))


@settings(max_examples=8)
@given(st.integers(1, 20_000), st.sampled_from([2, 5, 300, 2**15]), st.floats(0, 1))
def test_a_budget_is_spent_on_the_best_pairs(device, pairs, levels, share):
    check_budget(device, pairs, levels, max(1, int(share * pairs)))


@pytest.mark.parametrize("programs", [2, 6, 80])
@pytest.mark.parametrize("levels", [3, 2**15])
def test_a_budget_among_the_parts_of_a_long_head(device, levels, programs):
    """With three levels, the ties run out in a late part for one head, and in an early one for the other."""
    with override(table_size=programs):
        check_budget(device, 35 * SCORE_CHUNK - 5, levels, torch.tensor([[188_000, 20_000]], device=device))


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
    """Ridge regression on standardised outputs, head by head, scaled by how well it does on rows that it leaves out."""
    x, error = (
        t[:, rows].transpose(1, 2).to(torch.promote_types(out.dtype, torch.float32)) for t in (out, dense - out)
    )
    mean = x.mean(2, keepdim=True)
    deviation = (x.var(2, correction=0, keepdim=True) + 2e-3 * x.square().mean((2, 3), keepdim=True)).sqrt()
    z, everywhere = (F.pad((t - mean) / deviation, (1, 0), value=1) for t in (x, out.transpose(1, 2)))
    gram = z.mT @ z + 0.05 * len(rows) * (torch.arange(z.shape[3], device=x.device) > 0).diag_embed()
    others = torch.linalg.solve(gram[:, :, None] - z[..., None] * z[..., None, :], z[..., None])[..., 0]
    unseen = others @ z.mT @ error - (others * z).sum(3, keepdim=True) * error
    trust = ((unseen * error).sum((2, 3), keepdim=True) / unseen.square().sum((2, 3), keepdim=True)).clamp(0, 1)
    fit = trust * everywhere @ torch.linalg.solve(gram, z.mT @ error)
    return out + (fit.transpose(1, 2) * video[:, None, None]).to(out.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("equal", [0.0, 0.5, 0.9, 0.97])
@pytest.mark.parametrize("content", ["scene", "noise"])
def test_the_correction_does_not_overfit(content, equal):
    """Where most tokens are nearly equal, few exact rows are left for the others. A sample cannot promise exactly."""
    scene = cluster_oracle.scene(ANYWHERE)
    tensors = scene if content == "scene" else inputs(ANYWHERE, 4096, size=128, dtype=torch.float32)
    same = torch.randperm(4096, generator=torch.Generator().manual_seed(1)).to(ANYWHERE) < equal * 4096
    tensors = [x.where(~same[:, None, None], x[:, :1] + 0.01 * x) for x in tensors]
    dense = vidattn.build({"type": "dense"})(*tensors)
    without, corrected = (
        (cluster(sparsity=0.95, block=128, correction=on)(*tensors) - dense)[:, ~same].norm() for on in (False, True)
    )
    assert corrected <= 1.01 * without


def test_correction_is_the_ridge_fit(device):
    q, _, _ = tensors = inputs(device, 150, heads=1, size=16, dtype=torch.float32)
    grid = Grid(140, 1, 1, start=4)
    choice, valid = cluster_oracle.choice_of(partial(cluster(), grid=grid), tensors, grid), q[:, :, 0, 0].isfinite()
    sparse = partial(cluster_oracle.attention, choice=choice, block=64, key_mask=valid, query_mask=valid)
    rows = passes.run(lambda plan, _: sample(plan, 384, 140), q)
    reference = partial(fitted, sparse=sparse, rows=4 + rows, video=choice.query_slots[0, 0] < 140)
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
    ("options", "message"),
    [
        ({"block": 32}, "block must be 64"),
        ({"normalizer": "softpick"}, "unknown key"),
        ({"budget": "layer"}, "budget: input should be 'head' or 'call'"),
        *(({"budget": "call", key: x}, "shares out a sparsity") for key, x in [("fill", None), ("max_error", 0.1)]),
    ],
)
def test_refusals(options, message):
    with pytest.raises(vidattn.ConfigError, match=message):
        cluster(**options)


def test_a_block_that_is_no_integer_is_refused_before_a_call():
    with pytest.raises(ValueError, match=r"block must be 64, 128 or 256 tokens, got 128\.0"):
        vidattn.variants.Cluster(block=128.0)
