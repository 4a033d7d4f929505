"""The tools for a variant's author that order the tokens by position."""

import itertools
import math
import re
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests.helpers import oracle
from tests.helpers.blocks_oracle import block_labels, label_means, some_keys, with_nan
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs, results
from vidattn import Grid, blocks
from vidattn.variants import registry

GRID, LENGTH, CHUNK = Grid(3, 5, 6, start=4), 101, (2, 2, 4)


class Optimistic(vidattn.Attention):
    """`bsa`, with a bonus for key blocks whose keys differ much."""

    def __init__(self, sparsity=0.875, chunk=(4, 4, 8), bonus=1.0):
        super().__init__()
        self.sparsity, self.chunk, self.bonus = sparsity, chunk, bonus

    def forward(self, q, k, v, *, grid=None, key_grid=None, key_mask=None, scale=None):
        queries, keys = blocks.orders(q, k, grid=grid, key_grid=key_grid, key_mask=key_mask, chunk=self.chunk)
        q_mean, k_mean = blocks.means(q, queries), blocks.means(k, keys)
        k_variance = (blocks.means(k * k, keys) - k_mean**2).clamp(min=0)
        scores = q_mean @ k_mean.mT + self.bonus * (q_mean**2 @ k_variance.mT).sqrt()
        keep = blocks.top_k(scores, queries, keys, sparsity=self.sparsity)
        return blocks.attention(q, k, v, keep, queries, keys, scale=scale)


@pytest.fixture
def optimistic(monkeypatch):
    monkeypatch.setitem(registry.VARIANTS, "optimistic", Optimistic)


def test_a_variant_reproduces_bsa(optimistic, device, deterministic):
    tensors = inputs(device, 120, 140, heads=2, key_heads=1, size=16)
    call = dict(grid=GRID, key_grid=Grid(4, 5, 6, start=9), key_mask=some_keys(1, 140, device), scale=0.3)
    own, bsa = (
        results(partial(vidattn.build({**config, "sparsity": 0.5, "chunk": (2, 4, 4)}), **call), tensors)
        for config in ({"type": "optimistic", "bonus": 0}, {"type": "bsa"})
    )
    assert all(map(torch.equal, own, bsa))


def test_a_bonus_finds_a_block_that_its_mean_hides(optimistic):
    q, k, v = inputs(ANYWHERE, 64, heads=1, size=16, dtype=torch.float32)
    q, k = q.abs(), k / 100
    k[:, :16] += 0.1
    k[:, 32], k[:, 33] = 20, -20
    own, bsa = (vidattn.build({"type": name, "sparsity": 0.75, "chunk": CHUNK}) for name in ("optimistic", "bsa"))
    dense = oracle.attention(q, k, v)
    torch.testing.assert_close(own(q, k, v), dense)
    assert (bsa(q, k, v) - dense).abs().max() > 1


def check_tools(device, grid, length, chunk, tiled, masked, batch=2):
    """Means and attention under a random mask, with their gradients."""
    tensors = inputs(device, length, batch=batch, heads=2, key_heads=1, size=16)
    mask = some_keys(batch, length, device) if masked else None
    queries, keys = blocks.orders(*tensors[:2], grid=grid, key_mask=mask, chunk=chunk, tiled=tiled)
    labels, video = block_labels(grid, chunk, length, tiled)
    assert (keys.video_blocks, keys.blocks) == (video, labels.max() + 1)

    def means(k):
        return blocks.means(k.masked_fill(~mask[:, :, None, None], math.nan) if masked else k, keys).to(k.dtype)

    assert_matches(means, lambda k: label_means(k, labels, mask)[0].repeat(1, 2, 1, 1), tensors[1:2])
    keep = (torch.rand(1, 2, keys.blocks, keys.blocks, generator=torch.Generator().manual_seed(2)) < 0.4).to(device)
    allowed = keep[:, :, labels][..., labels]
    attend = partial(blocks.attention, keep=keep, query_order=queries, key_order=keys)
    if masked:
        attend, allowed = with_nan(attend, mask), allowed & mask[:, None, None]
    assert_matches(attend, partial(oracle.attention, allowed=allowed), tensors)


def test_short_tiles(device):
    check_tools(device, Grid(5, 5, 3, start=4), 84, (4, 4, 4), tiled=True, masked=True, batch=1)


@settings(max_examples=40)
@given(
    sizes=st.tuples(*[st.integers(1, 7)] * 3),
    context=st.tuples(*[st.sampled_from([0, 3, 21])] * 2),
    chunk=st.sampled_from([(2, 2, 4), (1, 4, 4), (4, 4, 4), (8, 2, 2), (1, 1, 16)]),
    kind=st.sampled_from(["tiled", "tiled", "winding", "no grid"]),
    masked=st.booleans(),
)
def test_any_grid(sizes, context, chunk, kind, masked):
    grid = None if kind == "no grid" else Grid(*sizes, context[0])
    check_tools(ANYWHERE, grid, math.prod(sizes) + sum(context), chunk, kind != "winding", masked)


@pytest.mark.parametrize(
    "rules", [dict(count=3), dict(sparsity=0.7), dict(cdf_threshold=0.6), dict(count=4, cdf_threshold=0.5)], ids=str
)
def test_top_k(device, rules):
    q, k, _ = inputs(device, LENGTH, batch=2, heads=1, size=16)
    mask = some_keys(2, LENGTH, device)
    queries, keys = blocks.orders(q, k, grid=GRID, key_mask=mask, chunk=CHUNK, tiled=True)
    labels, video = block_labels(GRID, CHUNK, LENGTH, tiled=True)
    filled = label_means(k, labels, mask)[1].cpu()
    assert not filled[:, :video].all()
    scores = torch.randn(2, 1, video + 1, video + 1, generator=torch.Generator().manual_seed(3))
    expected = torch.ones_like(scores, dtype=torch.bool)
    for b, row in itertools.product(range(2), range(video)):
        ranked = sorted((j for j in range(video) if filled[b, j]), key=lambda j: -scores[b, 0, row, j])
        within = int((scores[b, 0, row, ranked].double().softmax(0).cumsum(0) <= rules.get("cdf_threshold", 0)).sum())
        count = max(rules.get("count", 1), int((1 - rules.get("sparsity", 1)) * video), within)
        expected[b, 0, row, :video] = torch.isin(torch.arange(video), torch.tensor(ranked[:count]))
    assert torch.equal(blocks.top_k(scores.to(device), queries, keys, **rules).cpu(), expected)
    assert blocks.top_k(scores.to(device), queries, keys, count=video + 5).all()


def test_a_mask_may_be_refilled_before_the_backward_pass():
    q, k, _ = inputs(ANYWHERE, LENGTH, size=16)
    mask = some_keys(1, LENGTH, ANYWHERE)
    total, before = blocks.means(k.requires_grad_(), blocks.orders(q, k, key_mask=mask)[1]).sum(), mask.clone()
    mask.fill_(True)
    assert torch.equal(torch.autograd.grad(total, k)[0].any(3).any(2), before)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_nothing_to_attend(optimistic, batch, queries, keys):
    found = results(vidattn.build({"type": "optimistic"}), inputs(ANYWHERE, queries, keys, batch=batch, size=16))
    assert found[0].shape == (batch, queries, 2, 16) and not any(x.any() for x in found)


@pytest.mark.slow
def test_a_variant_compiles(optimistic):
    torch.compiler.reset()
    layer = vidattn.build({"type": "optimistic", "sparsity": 0.5, "chunk": CHUNK})
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    tensors = inputs(ANYWHERE, LENGTH, heads=4, key_heads=2, size=16, dtype=torch.float32)
    call = dict(grid=GRID, key_mask=some_keys(1, LENGTH, ANYWHERE))
    torch.testing.assert_close(results(partial(compiled, **call), tensors), results(partial(layer, **call), tensors))


@pytest.mark.gpu
def test_no_host_sync(optimistic):
    tensors, mask = [x.requires_grad_() for x in inputs("cuda", 1100)], some_keys(1, 1100, "cuda")
    layer = vidattn.build({"type": "optimistic"})
    with no_host_sync():
        grads = torch.autograd.grad(layer(*tensors, grid=(5, 13, 16), key_mask=mask).sum(), tensors)
    assert all(x.isfinite().all() for x in grads)


def test_wrong_input_is_named():
    q, k, v = inputs(ANYWHERE, LENGTH, heads=4, key_heads=2, size=16)
    both = queries, keys = blocks.orders(q, k, grid=GRID, chunk=CHUNK)
    scores = q.new_zeros(1, 4, 7, 7)
    keep = scores == 0
    wrong = {
        "chunk must hold": lambda: blocks.orders(q, k, chunk=(3, 3, 3)),
        "needs 125 tokens": lambda: blocks.orders(q, k, grid=(5, 5, 5)),
        "key_mask must have the shape": lambda: blocks.orders(q, k, key_mask=keep[0, 0]),
        "tiled must be True or False": lambda: blocks.orders(q, k, tiled="no"),
        "order must be an Order": lambda: blocks.means(q, both),
        "order was made for a batch of 1 with 101 tokens": lambda: blocks.means(q[:, 1:], queries),
        "x must be float16": lambda: blocks.means(q.double(), queries),
        "x must have a number of heads that divides": lambda: blocks.means(q[:, :, :3], queries),
        "x must have a head size": lambda: blocks.means(q.repeat(1, 1, 1, 17), queries),
        "needs count, sparsity or cdf_threshold": lambda: blocks.top_k(scores, *both),
        "count must be an integer": lambda: blocks.top_k(scores, *both, count=0.5),
        "count must be at least 1": lambda: blocks.top_k(scores, *both, count=0),
        "sparsity must be a share": lambda: blocks.top_k(scores, *both, sparsity=80),
        "scores must be floating": lambda: blocks.top_k(keep, *both, count=1),
        "scores must have the shape [1 or 1, 4 or 1, 7, 7]": lambda: blocks.top_k(scores[:, :2], *both, count=1),
        "keep must be bool": lambda: blocks.attention(q, k, v, scores, *both),
        "keep must have the shape": lambda: blocks.attention(q, k, v, keep[..., :6], *both),
        "the first and the second": lambda: blocks.attention(q, k, v, keep, queries, queries),
        "query_order was made for 4 heads": lambda: blocks.attention(k, k, v, keep, *both),
        "key_order was made for": lambda: blocks.attention(q, k[:, 1:], v[:, 1:], keep, queries, keys),
        "at least 64 tokens": lambda: blocks.attention(q, k, v, keep, *both, precision="8bit"),
    }
    for message, call in wrong.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            call()
