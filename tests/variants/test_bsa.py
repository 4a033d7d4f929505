"""The bsa variant and LongCat's functions, on every back end."""

import math
from functools import partial

import pytest
import torch
from einops import rearrange
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests.helpers import oracle, passes
from tests.helpers.oracle import assert_matches, bsa_allowed, chunk_labels, inputs
from vidattn import Grid, compat
from vidattn.backends import backend_of
from vidattn.core.layouts import Blocks
from vidattn.core.order import SerpentineOrder
from vidattn.core.permutation import Occupancy
from vidattn.core.selection import Quota
from vidattn.core.settings import override


def bsa(**options):
    return vidattn.build({"type": "bsa", **options})


def check(tensors, grid, key_grid=None, key_mask=None, chunk=(4, 4, 4), key_chunk=None, **selection):
    q, k, _ = tensors
    labels = chunk_labels(grid, chunk, q.shape[1]), chunk_labels(key_grid or grid, key_chunk or chunk, k.shape[1])
    allowed = bsa_allowed(q, k, *labels, key_mask=key_mask, **selection)
    layer = partial(bsa(chunk=chunk, key_chunk=key_chunk, **selection), grid=grid, key_grid=key_grid, key_mask=key_mask)
    assert_matches(layer, partial(oracle.attention, allowed=allowed), tensors)
    return allowed


def kept_blocks(device, blocks, q_value=None, **selection):
    """bool [blocks]: what one query block keeps, read from values that name their block."""
    q, k, _ = inputs(device, 16, 16 * blocks, heads=1)
    v = torch.eye(blocks, 64).repeat_interleave(16, 0)[None, :, None].to(q)
    q = q if q_value is None else torch.full_like(q, q_value)
    return bsa(chunk=(1, 1, 16), **selection)(q, k, v)[0, 0, 0, :blocks] != 0


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 5, 7), (5, 6, 7)])
def test_no_sparsity_is_dense(device, grid):
    assert_matches(partial(bsa(sparsity=0), grid=grid), oracle.attention, inputs(device, math.prod(grid)))


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 5, 7), (5, 6, 7), (9, 6, 7)])
def test_holes_take_no_weight(device, grid):
    q, k, v = inputs(device, math.prod(grid))
    out = bsa()(q * 0, k, torch.ones_like(v), grid=grid)
    assert (out == 1).all()


def test_short_blocks_with_very_negative_scores(device):
    q, k, v = inputs(device, 125, dtype=torch.float32, size=32)
    tensors = [torch.full_like(q, 4), torch.full_like(k, -4), v]
    assert_matches(partial(bsa(), grid=(5, 5, 5)), oracle.attention, tensors)


@pytest.mark.parametrize("chunk", [(4, 4, 4), (4, 4, 8), (4, 8, 8)])
@pytest.mark.parametrize("grid", [(8, 8, 8), (5, 9, 13)])
def test_sparsity(device, grid, chunk):
    assert not check(inputs(device, math.prod(grid)), grid, chunk=chunk, sparsity=0.6).all()


@pytest.mark.parametrize("selection", [{"cdf_threshold": 0.5}, {"cdf_threshold": 0.5, "sparsity": 0.7}])
def test_cumulative_mass(device, selection):
    q, k, v = inputs(device, 512)
    shifts = torch.randn(2, 1, 8, 2, 64, generator=torch.Generator().manual_seed(3)).repeat_interleave(64, 2).to(q)
    allowed = check([q + shifts[0], k + shifts[1] / 2, v], None, **selection)
    assert allowed.sum(3).unique().numel() > 1


def test_keys_with_their_own_grid_and_chunk(device):
    tensors = inputs(device, 3 * 8 * 9, 7 * 8 * 9, heads=4, key_heads=2)
    check(tensors, (3, 8, 9), (7, 8, 9), chunk=(4, 4, 8), key_chunk=(2, 4, 8), sparsity=0.5)


def test_context_and_a_mask(device):
    key_mask = torch.rand(2, 400, generator=torch.Generator().manual_seed(4)) < 0.8
    key_mask[1, 70:250] = False
    allowed = check(inputs(device, 400, batch=2), Grid(5, 7, 9, start=70), key_mask=key_mask.to(device), sparsity=0.6)
    assert (allowed[:, 0, 0].cpu() == key_mask).all()


@pytest.mark.parametrize("padding", [1e4, torch.nan])
def test_each_sample_has_its_own_mask(device, padding):
    q, k, v = inputs(device, 200 + 8, batch=2)
    key_mask = torch.arange(208, device=device) < torch.tensor([[202], [207]], device=device)
    key_mask[:, 50:60] = False
    layer = partial(bsa(chunk=(4, 4, 4), sparsity=0.5), grid=(4, 5, 10))
    out = layer(q, *(x.masked_fill(~key_mask[..., None, None], padding) for x in (k, v)), key_mask=key_mask)
    for b, length in enumerate((202, 207)):
        alone = layer(*(x[b : b + 1, :length] for x in (q, k, v)), key_mask=key_mask[b : b + 1, :length])
        torch.testing.assert_close(out[b : b + 1, :length], alone)


@pytest.mark.parametrize(
    ("blocks", "sparsity", "count"),
    [(10, 0.7, 3), (10, 0.8, 2), (10, 0.9, 1), (10, 0.99, 1), (20, 0.9, 2), (9, 2 / 3, 3), (10, 1, 1)],
)
def test_counts_are_free_of_float_error(device, blocks, sparsity, count):
    assert kept_blocks(device, blocks, sparsity=sparsity).sum() == count


def test_ties_go_to_the_first_blocks(device):
    assert kept_blocks(device, 41, 0, sparsity=0.92).nonzero().flatten().tolist() == [0, 1, 2]
    assert kept_blocks(device, 41, 0, cdf_threshold=1.0).all()
    assert kept_blocks(device, 10, 0, cdf_threshold=0.7).sum() == 7
    assert kept_blocks(device, 10, 0, cdf_threshold=0.0).sum() == 1


@pytest.mark.parametrize("share", [None, 0.3])
def test_selection_of_long_rows_in_slabs_with_nan(device, share):
    keys = torch.randn(1, 1, 602, 1, generator=torch.Generator().manual_seed(5))
    keys[0, 0, :7, 0] = torch.tensor([torch.nan] * 6 + [-torch.inf])
    queries = torch.tensor([1.0, torch.nan, 2.0, 1.0]).view(1, 1, 4, 1)
    counts, keep = torch.ones(1, 1, 602, dtype=torch.int32, device=device), torch.empty(1, 1, 4, 602, device=device) > 0
    layout, quota = Blocks(keep, None, Occupancy(None, counts, None), 16, 16, 4 * 602), Quota(3, 600, 5, share)
    with override(table_size=2 * 600):
        arguments = queries.to(device), keys.to(device), quota, layout, 1
        passes.run(lambda plan, *rest: backend_of(plan).select_by_means(plan, *rest), *arguments)
    keep = keep[0, 0].cpu()
    assert keep[3].all() and keep[:, 600:].all() and keep[1, :5].all()
    for row in (0, 2):
        ranked, blocks = (keys[0, 0, 7:600, 0].double() * queries[0, 0, row]).sort(descending=True)
        count = max(5, int((ranked.softmax(0).cumsum(0) <= (share or 0)).sum()))
        assert keep[row, :600].nonzero().flatten().tolist() == sorted((blocks[:count] + 7).tolist())


@pytest.mark.parametrize("options", [{"sparsity": 0.7, "fill": "centroids"}, {"cdf_threshold": 0.3}], ids=str)
def test_a_program_selects_for_several_tiles_of_rows(kernel_device, poison, options):
    """18 query blocks are two tiles for each head, the second with the context. The lists are rotated as well."""
    layer = partial(bsa(chunk=(1, 4, 4), key_chunk=(2, 4, 8), **options), grid=Grid(3, 9, 10, start=6))
    tensors = inputs(kernel_device, 280, heads=2, key_heads=1, size=16, dtype=torch.float32)
    with override(table_size=1, wave=5):
        found = layer(*tensors)
    with override(backend="eager"):
        torch.testing.assert_close(found.cpu(), layer(*(x.cpu() for x in tensors)), atol=2e-5, rtol=0)


def test_defaults():
    tensors = inputs("cpu", 2048, heads=1, size=16)
    assert torch.equal(bsa()(*tensors), bsa(sparsity=0.875, chunk=(4, 4, 8))(*tensors))
    assert torch.equal(bsa(cdf_threshold=0.01)(*tensors), bsa(sparsity=1)(*tensors))


def test_blocks_are_the_chunks_on_a_grid_that_divides():
    order = passes.serpentine(SerpentineOrder(Grid(8, 12, 16), 8 * 12 * 16, (4, 4, 8)), "cpu")
    chunks = rearrange(torch.arange(8 * 12 * 16), "(T t H h W w) -> (T H W) (t h w)", t=4, H=3, h=4, W=2, w=8)
    assert set(map(frozenset, order.view(-1, 128).tolist())) == set(map(frozenset, chunks.tolist()))


@settings(max_examples=100)
@given(
    st.builds(Grid, st.integers(1, 11), st.integers(1, 19), st.integers(1, 19), st.integers(0, 150)),
    st.sampled_from([(4, 4, 8), (4, 4, 4), (1, 8, 8), (8, 8, 4), (2, 1, 16)]),
    st.integers(0, 150),
)
def test_order_is_the_documented_one_without_padding(device, grid, chunk, after):
    length, size = grid.start + grid.tokens + after, math.prod(chunk)
    order = passes.serpentine(SerpentineOrder(grid, length, chunk), device).flatten().cpu()
    assert len(order) == (math.ceil(grid.tokens / size) + math.ceil((length - grid.tokens) / size)) * size
    assert order[order >= 0].sort().values.tolist() == list(range(length))
    assert torch.equal(chunk_labels(grid, chunk, length)[order[: grid.tokens]], torch.arange(grid.tokens) // size)


@settings(max_examples=10)
@given(
    st.builds(Grid, st.integers(1, 6), st.integers(1, 8), st.integers(1, 8), st.integers(0, 9)),
    st.integers(0, 9),
    st.sampled_from([0.25, 0.5, 0.9]),
)
def test_any_grid(device, grid, after, sparsity):
    check(inputs(device, grid.start + grid.tokens + after, heads=1), grid, sparsity=sparsity)


def heads_first(function, *arguments):
    return lambda *tensors: function(*(x.transpose(1, 2) for x in tensors), *arguments).transpose(1, 2)


def test_flash_attn_bsa_3d(device):
    q, k, v = inputs(device, 4 * 8 * 8, 7 * 8 * 8)
    labels = chunk_labels((4, 8, 8), (4, 4, 8), 256), chunk_labels((7, 8, 8), (4, 4, 4), 448)
    ours = heads_first(compat.flash_attn_bsa_3d, (4, 8, 8), [7, 8, 8], 0.8, 0.5, [4, 4, 8], [4, 4, 4])
    assert_matches(ours, partial(oracle.attention, allowed=bsa_allowed(q, k, *labels, 0.8, 0.5)), [q, k, v])


def test_flash_attn_bsa(device):
    q, k, v = inputs(device, 300)
    allowed = bsa_allowed(q, k, torch.arange(300) // 128, torch.arange(300) // 64, 0.5)
    ours = heads_first(compat.flash_attn_bsa, 128, 64, 0.5, None, 0.2)
    assert_matches(ours, partial(oracle.attention, allowed=allowed, scale=0.2), [q, k, v])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda *x: bsa(sparsity=75), vidattn.ConfigError, "sparsity must be a share from 0 to 1"),
        (lambda *x: bsa(cdf_threshold=-0.1), vidattn.ConfigError, "cdf_threshold must be a share"),
        (lambda *x: bsa(sparsity=None), vidattn.ConfigError, "cannot both be None"),
        (lambda *x: bsa(chunk=(3, 3, 3)), vidattn.ConfigError, "chunk must hold 16, 32"),
        (lambda *x: bsa(chunk=(-4, -4, 8)), vidattn.ConfigError, "chunk must hold 16, 32"),
        (lambda *x: bsa()(*x, grid=(5, 5, 5)), ValueError, "needs 125 tokens, but the sequence has 100"),
        (lambda *x: bsa()(*x, grid=(10, 10)), TypeError, "grid must be a Grid or three integers"),
        (lambda *x: bsa()(*x, grid=(0, 10, 10)), ValueError, "sizes of at least 1"),
        (lambda q, k, v: bsa()(q, k[:, :9], v[:, :9], grid=(1, 10, 10)), ValueError, "key_grid"),
        (heads_first(compat.flash_attn_bsa_3d, (1, 9, 9), (1, 10, 10)), ValueError, "latent_shape_q must cover all"),
        (heads_first(compat.flash_attn_bsa, 64, 48, 0.5, None, 1.0), ValueError, "chunk_size_k must be"),
    ],
)
def test_wrong_input(call, error, message):
    with pytest.raises(error, match=message):
        call(*inputs("cpu", 100))


@pytest.mark.filterwarnings("ignore:softpick")
def test_softpick_over_the_same_blocks(device):
    grid, tensors = Grid(5, 6, 7, start=3), inputs(device, 220)
    labels = chunk_labels(grid, (4, 4, 4), 220)
    allowed = bsa_allowed(*tensors[:2], labels, labels, sparsity=0.5)
    layer = partial(bsa(sparsity=0.5, chunk=(4, 4, 4), normalizer="softpick"), grid=grid)
    assert_matches(layer, partial(oracle.attention, allowed=allowed, softpick=1e-6), tensors)
