"""The order by content, the centroids and the shared budgets of `vidattn.blocks`, and the variant in their docs."""

import math
import re
import subprocess
import sys
from functools import partial

import pytest
import torch

import vidattn
from tests.helpers import cluster_oracle, oracle
from tests.helpers.blocks_oracle import block_labels, some_keys, with_nan
from tests.helpers.documented import documented_variant
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs, results
from vidattn import Grid, blocks
from vidattn.demo import DEFAULT_PROMPT, DemoPipeline
from vidattn.variants.dense import Dense
from vidattn.variants.registry import VARIANTS

GRID, LENGTH = Grid(3, 7, 7, start=9), 160


@pytest.fixture
def risky(monkeypatch):
    return documented_variant(monkeypatch)


def masked_case(device, batch=1, **options):
    """Tensors with text and grouped heads, and a mask."""
    mask = torch.rand(batch, LENGTH, generator=torch.Generator().manual_seed(4)) < 0.8
    return inputs(device, LENGTH, batch=batch, key_heads=1, **options), mask.to(device)


def random_keep(*shape, device):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(2)) < 0.4).to(device)


def test_the_steps_are_those_of_cluster(device):
    """With `cluster`'s mask they give its output, and with any other they follow the oracle."""
    (q, k, v), mask = tensors, _ = masked_case(device)
    cluster = partial(vidattn.build({"type": "cluster", "block": 64, "sparsity": 0.5}), grid=GRID, key_mask=mask)
    choice = cluster_oracle.choice_of(cluster, tensors, GRID)
    both = blocks.content_orders(q, k, grid=GRID, key_mask=mask, block=64)
    attend = partial(blocks.attention, query_order=both[0], key_order=both[1], fill="centroids")
    assert torch.equal(attend(q, k, v, choice.keep), cluster(q, k, v))

    choice = choice._replace(keep=random_keep(*choice.keep.shape, device=device))
    reference = partial(cluster_oracle.attention, choice=choice, block=64, key_mask=mask, query_mask=mask)
    assert_matches(with_nan(partial(attend, keep=choice.keep), mask), reference, tensors)

    found, exact = blocks.centroids(q, k, v, *both), [x.double() for x in tensors]
    members = cluster_oracle.members(choice.query_slots, 32, mask).double()
    means = members @ exact[0].transpose(1, 2) / members.sum(3, keepdim=True).clamp(min=1)
    for got, want in zip(
        found, (means, members.sum(3), *cluster_oracle.centroids(*exact, choice, mask, mask)), strict=True
    ):
        got = got[:, :, : want.shape[2]]  # The oracle leaves out a last group with no token.
        torch.testing.assert_close(got.double(), want.expand_as(got), rtol=1e-3, atol=1e-3)

    inside = cluster_oracle.members(choice.key_slots, 64, mask)
    weights = inside / inside.sum(3, keepdim=True).clamp(min=1).double()
    for x in (q, k):  # with more heads than the order, and with as many
        assert_matches(
            lambda x: blocks.means(x, both[1]).to(x.dtype),
            lambda x: (weights.to(x.dtype) @ x.transpose(1, 2)).expand(-1, 2, -1, -1),
            [x],
        )


@pytest.mark.parametrize(
    "options",
    [
        dict(fill=None),
        dict(fill="centroids", correction=True),
        dict(fill="centroids", correction=True, precision="8bit"),
    ],
    ids=["no fill", "correction", "8 bits"],
)
def test_the_other_options_are_those_of_cluster(options, poison, deterministic):
    (q, k, v), mask = tensors, _ = masked_case(ANYWHERE, batch=2)
    config = {"type": "cluster", "block": 64, "sparsity": 0.5, **options}
    cluster = partial(vidattn.build(config), grid=GRID, key_mask=mask, scale=-0.2)
    keep = cluster_oracle.choice_of(cluster, tensors, GRID).keep
    queries, keys = blocks.content_orders(q, k, grid=GRID, key_mask=mask, block=64, scale=-0.2)
    attend = partial(blocks.attention, keep=keep, query_order=queries, key_order=keys, scale=-0.2, **options)
    assert torch.equal(attend(q, k, v), cluster(q, k, v))
    if "precision" not in options:
        torch.testing.assert_close(results(attend, tensors), results(cluster, tensors))


@pytest.mark.parametrize("tiled", [False, True])
def test_centroids_fill_blocks_by_position(tiled, poison):
    """All queries are alike, for which the centroids are exact. With other queries, the kept pairs still are."""
    (q, k, v), mask = masked_case(ANYWHERE, batch=2, dtype=torch.float32)
    queries, keys = blocks.orders(q, k, grid=GRID, key_mask=mask, tiled=tiled)
    keep = random_keep(1, 1, queries.blocks, keys.blocks, device=ANYWHERE)
    attend = partial(blocks.attention, query_order=queries, key_order=keys, fill="centroids")
    dense = partial(oracle.attention, allowed=mask[:, None, None])
    alike = q[:, :1, :1].expand_as(q).contiguous()
    assert not keep.all()
    assert_matches(lambda k, v: attend(alike, k, v, keep), lambda k, v: dense(alike.to(k.dtype), k, v), [k, v])

    keep[:, :, 1] = True
    own = (block_labels(GRID, (4, 4, 8), LENGTH, tiled)[0] == 1).to(ANYWHERE)
    assert_matches(lambda *x: attend(*x, keep)[:, own], lambda *x: dense(*x)[:, own], [q, k, v])


@pytest.mark.parametrize("budget", ["block", "head", "call"])
@pytest.mark.parametrize("rule", [dict(count=2), dict(sparsity=0.6)], ids=str)
def test_budgets(budget, rule, poison):
    grid, length = Grid(5, 8, 8, start=3), 330
    q, k, _ = inputs(ANYWHERE, length, batch=2, heads=4, key_heads=2)
    mask = some_keys(2, length, ANYWHERE)
    queries, keys = blocks.content_orders(q, k, grid=grid, key_mask=mask, block=64)
    filled = (blocks.means(torch.ones_like(k), keys)[..., :5, 0] > 0).cpu()
    assert not filled.all()
    scores = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(3))
    scores[0, 0, 0] -= 100
    scores[0, 0, 1, 1] = math.nan

    contests = {}
    for b, h, row, column in torch.nonzero(filled[:, :, None].expand(-1, -1, 5, -1)).tolist():
        own = scores[b, h, row, :5].nan_to_num(-1e9).masked_fill(~filled[b, h], -math.inf)
        key = (b, h, row)[: {"call": 1, "head": 2, "block": 3}[budget]]
        contests.setdefault(key, []).append((column == own.argmax().item(), own[column].item(), b, h, row, column))
    expected = torch.ones(2, 4, 6, 6, dtype=torch.bool)
    expected[:, :, :5, :5] = False
    for pairs in contests.values():
        for best in sorted(pairs, reverse=True)[: {"call": 40, "head": 10, "block": 2}[budget]]:
            expected[best[2:]] = True
    assert torch.equal(blocks.top_k(scores.to(ANYWHERE), queries, keys, budget=budget, **rule).cpu(), expected)


@pytest.mark.no_gpu
def test_the_documented_variant_chooses_as_cluster_does(risky):
    """`cluster` rounds its scores to 8 bits, which changes no choice here."""
    tensors, mask = masked_case("cpu")
    call = dict(grid=GRID, key_mask=mask)
    cluster = vidattn.build({"type": "cluster", "sparsity": 0.5})
    assert torch.equal(risky(sparsity=0.5)(*tensors, **call), cluster(*tensors, **call))


@pytest.mark.slow
def test_the_documented_variant_has_clusters_error_on_a_trained_model(risky, monkeypatch):
    calls = []

    class Keeping(Dense):
        def forward(self, q, k, v, *, layer, step, grid, **options):
            if step == 1 and layer % 2 == 0:
                calls.append(([x.half() if x.is_cuda else x for x in (q, k, v)], grid))
            return super().forward(q, k, v, grid=grid, **options)

    monkeypatch.setitem(VARIANTS, "keeping", Keeping)
    pipe = DemoPipeline.load().to(ANYWHERE)
    vidattn.apply(pipe, {"type": "keeping"})
    pipe(DEFAULT_PROMPT, num_inference_steps=2, generator=torch.Generator().manual_seed(0))
    assert len(calls) == 3
    for (q, k, v), grid in calls:
        exact = oracle.attention(q[:, ::13].double(), k.double(), v.double())
        own, cluster, bsa = (
            (vidattn.build({"type": name})(q, k, v, grid=grid)[:, ::13] - exact).norm().item()
            for name in ("risky", "cluster", "bsa")
        )
        assert own == pytest.approx(cluster, rel=0.1)
        assert own < bsa / 1.1


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_nothing_to_attend(risky, batch, queries, keys):
    found = results(risky(), inputs(ANYWHERE, queries, keys, batch=batch, size=16))
    assert found[0].shape == (batch, queries, 2, 16) and not any(x.any() for x in found)


@pytest.mark.slow
def test_the_documented_variant_compiles_and_trains_at_any_size(risky):
    torch.compiler.reset()
    layer = risky(sparsity=0.5)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for frames in (6, 9):
        tensors = inputs(ANYWHERE, 49 * frames + 13, key_heads=1, dtype=torch.float32)
        call = dict(grid=GRID._replace(frames=frames), key_mask=some_keys(1, 49 * frames + 13, ANYWHERE))
        torch.testing.assert_close(
            results(partial(compiled, **call), tensors), results(partial(layer, **call), tensors)
        )


@pytest.mark.gpu
def test_no_host_sync(risky):
    tensors, mask = [x.requires_grad_() for x in inputs("cuda", 1100)], some_keys(1, 1100, "cuda")
    with no_host_sync():
        grads = torch.autograd.grad(risky()(*tensors, grid=(5, 13, 16), key_mask=mask).sum(), tensors)
    assert all(x.isfinite().all() for x in grads)


@pytest.mark.slow
@pytest.mark.no_gpu
def test_the_tools_can_be_imported_before_the_variants():
    command = [sys.executable, "-c", "import vidattn.blocks as blocks; print(blocks.centroids.__name__)"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "centroids\n"


def test_wrong_input_is_named():
    q, k, v = inputs(ANYWHERE, LENGTH, heads=4, key_heads=2)
    both = queries, keys = blocks.content_orders(q, k, grid=GRID, block=64)
    small = blocks.orders(q, k, chunk=(2, 4, 4))
    scores, keep = q.new_zeros(1, 1, 4, 4), q.new_ones(1, 1, 5, 5, dtype=torch.bool)
    wrong = {
        "block must be 64, 128 or 256": lambda: blocks.content_orders(q, k, block=32),
        "needs 343 tokens": lambda: blocks.content_orders(q, k, grid=(7, 7, 7)),
        "scale must be finite": lambda: blocks.centroids(q, k, v, *both, scale=math.inf),
        "the first and the second": lambda: blocks.centroids(q, k, v, keys, queries),
        "key_order was made for 2 heads": lambda: blocks.centroids(q, q, q, *both),
        "need blocks of at least 64 tokens, got 32": lambda: blocks.centroids(q, k, v, *small),
        "need blocks of at least 64": lambda: blocks.attention(q, k, v, keep, *small, fill="centroids"),
        "fill must be": lambda: blocks.attention(q, k, v, keep, *small, fill=True),
        "correction must be True or False": lambda: blocks.attention(q, k, v, keep, *small, correction="no"),
        "budget must be": lambda: blocks.top_k(scores, *both, count=1, budget="row"),
        "so budget cannot be 'head'": lambda: blocks.top_k(scores, *both, cdf_threshold=0.5, budget="head"),
        "key_order was made on": lambda: blocks.top_k(scores.to("meta"), *both, count=1),
    }
    for message, call in wrong.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            call()
