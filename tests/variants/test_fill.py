"""bsa with centroids in place of the skipped blocks, on every back end."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches, bsa_allowed, chunk_labels, inputs, results
from vidattn import Grid
from vidattn.core.layouts import Blocks
from vidattn.core.permutation import Occupancy
from vidattn.ops import cache


def filled(**options):
    return vidattn.build({"type": "bsa", "fill": "centroids", **options})


def check(tensors, grid, chunk, key_chunk=None, key_mask=None, scale=None, **selection):
    q, k, _ = tensors
    labels = chunk_labels(grid, chunk, q.shape[1]), chunk_labels(grid, key_chunk or chunk, k.shape[1])
    allowed = bsa_allowed(q, k, *labels, key_mask=key_mask, **selection)
    layer = partial(filled(chunk=chunk, key_chunk=key_chunk, **selection), grid=grid, key_mask=key_mask, scale=scale)
    reference = partial(oracle.filled_attention, allowed=allowed, groups=labels[1], key_mask=key_mask, scale=scale)
    assert_matches(layer, reference, tensors)


def test_context_a_mask_and_groups(device):
    key_mask = torch.rand(2, 190, generator=torch.Generator().manual_seed(4)) < 0.8
    key_mask[1, :100] = False
    tensors = inputs(device, 190, batch=2, key_heads=1, value_size=48)
    check(tensors, Grid(4, 6, 7, start=9), (4, 4, 4), key_mask=key_mask.to(device), sparsity=0.6)


def test_more_centroids_than_a_block_holds(device):
    tensors = inputs(device, 270, heads=1, size=16, dtype=torch.float32)
    check(tensors, (5, 6, 9), (4, 4, 8), key_chunk=(1, 4, 4), scale=1.5, cdf_threshold=0.2)


@settings(max_examples=3)
@given(st.tuples(st.integers(1, 6), st.integers(1, 7), st.integers(1, 7)), st.sampled_from([0.0, 0.5, 0.875]))
def test_any_grid(device, grid, sparsity):
    check(inputs(device, Grid(*grid).tokens, heads=1), grid, (4, 4, 4), sparsity=sparsity)


def test_equal_keys_in_each_block_make_it_exact(device):
    q, k, v = inputs(device, 200, heads=1)
    k = k[:, torch.arange(200) // 64]
    torch.testing.assert_close(filled(chunk=(1, 1, 64))(q, k, v), oracle.attention(q, k, v), atol=2e-3, rtol=0)


def test_masked_nan_does_not_leak(device):
    q, k, v = inputs(device, 130, heads=1)
    key_mask = torch.arange(130, device=device)[None] % 3 > 0
    layer = partial(filled(chunk=(1, 1, 64)), key_mask=key_mask)
    spoilt = [x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v)]
    assert all(map(torch.equal, results(layer, [q, *spoilt]), results(layer, [q, k, v])))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["portable", "native"], indirect=True)
@pytest.mark.parametrize(("chunk", "size"), [((4, 4, 8), 128), ((4, 4, 4), 64)])
def test_bf16_with_long_lists(device, chunk, size):
    tensors = inputs(device, 8400, heads=1, size=size, dtype=torch.bfloat16)
    check(tensors, Grid(13, 20, 32, start=50), chunk, sparsity=0.875)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["native"], indirect=True)
@pytest.mark.parametrize(("chunk", "size"), [((4, 4, 4), 128), ((4, 4, 8), 128), ((4, 4, 8), 64)], ids=str)
@pytest.mark.parametrize("start", [0, 9], ids=["7 key blocks", "8 key blocks"])
def test_key_blocks_in_pairs(device, segments, chunk, size, start):
    """Hopper's backward takes two at a time, of which one may be skipped, empty or centroids. Tiles outnumber SMs."""
    grid = Grid(7, 8, 8, start=start)
    key_mask = torch.arange(448 + start, device=device) < torch.tensor([[500], [150]], device=device)
    tensors = inputs(device, 448 + start, batch=2, heads=48, key_heads=24, size=size, dtype=torch.bfloat16)
    check(tensors, grid, chunk, key_chunk=(1, 8, 8), key_mask=key_mask, sparsity=0.6)


@pytest.mark.parametrize("key_blocks", [6, 7])
@pytest.mark.parametrize("wave", [1, 3])
def test_the_lists_of_pairs_of_key_blocks(kernel_device, key_blocks, wave):
    """Block 1 is empty. The centroids follow the last block. They count as kept and partial, like any padding."""
    from vidattn.backends.triton.passes.lists import block_lists

    keep = (torch.rand(1, 2, 140, key_blocks, generator=torch.Generator().manual_seed(0)) < 0.4).to(kernel_device)
    counts = torch.full((1, 2, key_blocks), 64, dtype=torch.int32, device=kernel_device)
    counts[..., 1] = 0
    layout = Blocks(keep, None, Occupancy(None, counts, counts), 64, 64, keep[0, 0].numel(), fill_group=64)

    def build(plan, layout):
        lists = block_lists(plan, layout, 1, 2, True, wave, pairs=True)
        return [plan.compute(x.shape, x.dtype, torch.clone, x) for x in lists]

    headers, entries = cache.run_planned(build, layout)
    kept = torch.nn.functional.pad(keep & (counts[:, :, None] > 0), (0, 8 - key_blocks), value=True)[0].int()
    assert headers.shape == (1, 2, 4, 3)
    for head, pair in itertools.product(range(2), range(4)):
        offset, partials, length = headers[0, head, pair].tolist()
        halves = (kept[head, :, 2 * pair] + 2 * kept[head, :, 2 * pair + 1]).tolist()
        assert sorted(entries[offset : offset + length].tolist()) == [4 * i + x for i, x in enumerate(halves) if x]
        assert partials == (140 if pair == 3 else 0)


@pytest.mark.parametrize(
    ("options", "message"), [({"normalizer": "softpick"}, "fill does not apply"), ({"fill": "means"}, "centroids")]
)
def test_refusals(options, message):
    with pytest.raises(vidattn.ConfigError, match=message):
        filled(**options)
