"""The topk variant and Flash Sparse Attention's function, on every back end."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests.helpers import oracle, passes
from tests.helpers.oracle import assert_matches, chunk_labels, inputs, results, topk_allowed
from vidattn import Grid
from vidattn.compat import FSA_topk_sparse_attention
from vidattn.core.settings import override
from vidattn.variants.topk.candidates import Candidates
from vidattn.variants.topk.passes import passes_of


def random_blocks(key_heads, total, top, low=-1, high=4):
    """With repeats, future blocks and, at times, no block 0."""
    return torch.randint(low, high, (key_heads, total, top), generator=torch.Generator().manual_seed(6)).int()


def fsa(blocks, block_size, bounds):
    return lambda q, k, v: FSA_topk_sparse_attention(
        q[0], k[0], v[0], blocks.to(q.device), block_size, torch.tensor(bounds, device=q.device)
    )[None]


def fsa_reference(blocks, block_size, bounds):
    key_heads, total, _ = blocks.shape
    allowed = torch.zeros(key_heads, total, total, dtype=torch.bool)
    for start, end in pairwise(bounds):
        listed = (blocks[:, start:end, :, None] == torch.arange(end - start) // block_size).any(2)
        allowed[:, start:end, start:end] = listed.tril()
    return lambda q, k, v: oracle.attention(q, k, v, allowed.repeat_interleave(q.shape[2] // key_heads, 0).to(q.device))


def check_fsa(tensors, *arguments):
    return assert_matches(fsa(*arguments), fsa_reference(*arguments), tensors)


@pytest.mark.parametrize("block_size", [32, 64, 128, 256])
def test_block_sizes(device, block_size):
    check_fsa(inputs(device, 330, heads=1), random_blocks(1, 330, 2, high=3), block_size, [0, 290, 330])


@pytest.mark.parametrize("group", [1, 3, 16])
@pytest.mark.parametrize("total", [1, 40])
def test_groups(device, group, total):
    check_fsa(inputs(device, total, heads=group, key_heads=1), random_blocks(1, total, 2, 0, 2), 32, [0, total])


def test_no_blocks_at_all(device):
    found = check_fsa(inputs(device, 50), torch.full((2, 50, 3), -1), 32, [0, 50])
    assert not any(x.any() for x in found)


def test_stray_numbers_empty_sequences_and_rows_outside(device):
    blocks = random_blocks(2, 120, 4, -3, 3).long()
    blocks[:, ::3, 0], blocks[:, 1::3, 1] = 2**31 - 1, 2**32
    check_fsa(inputs(device, 120), blocks, 32, [5, 5, 70, 71, 71, 110])


def test_bounds_out_of_range(device):
    blocks, tensors = random_blocks(2, 80, 2), inputs(device, 80)
    assert_matches(fsa(blocks, 32, [-9, 50, 20, 2**40]), fsa_reference(blocks, 32, [0, 50, 50, 80]), tensors)


def test_nan_stays_in_its_sequence(device):
    q, k, v = inputs(device, 80)
    attend = fsa(random_blocks(2, 80, 2, 0, 2), 32, [0, 50, 80])
    spoilt = [x.index_fill(1, torch.arange(50, 80, device=device), torch.nan) for x in (q, k, v)]
    for got, want in zip(results(attend, spoilt), results(attend, [q, k, v]), strict=True):
        assert torch.equal(got[:, :50], want[:, :50])


@pytest.mark.parametrize("scratch", [25_000, 100_000])
def test_parts_and_pieces(kernel_device, poison, scratch):
    with override(token_scratch_bytes=scratch, token_split_rows=64):
        check_fsa(inputs(kernel_device, 70, heads=6, key_heads=3), random_blocks(3, 70, 2, 0, 3), 32, [0, 70])


@settings(max_examples=8)
@given(st.lists(st.integers(0, 130), min_size=2, max_size=5).map(sorted), st.integers(1, 4))
def test_any_packing(device, bounds, top):
    check_fsa(inputs(device, 130, heads=1), random_blocks(1, 130, top), 32, bounds)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.half, torch.float32], ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (24, 16), (16, 64), (64, 128), (256, 256)])
def test_head_sizes(kernel_device, poison, dtype, size, value_size):
    tensors = inputs(kernel_device, 330, size=size, value_size=value_size, dtype=dtype)
    check_fsa(tensors, random_blocks(2, 330, 2, high=3), 128, [0, 330])


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "value_size", "key_heads"), [(256, 256, 1), (136, 250, 4)])
@pytest.mark.parametrize("block_size", [32, 64, 256])
def test_wide_heads(kernel_device, poison, block_size, size, value_size, key_heads):
    sizes = dict(heads=4, key_heads=key_heads, size=size, value_size=value_size)
    tensors = inputs(kernel_device, 900, **sizes, dtype=torch.bfloat16)
    check_fsa(tensors, random_blocks(key_heads, 900, 3), block_size, [0, 700, 900])


@pytest.mark.gpu
@pytest.mark.parametrize(("block_size", "key_heads"), [(64, 4), (128, 1)])
def test_bf16_with_long_lists(device, block_size, key_heads):
    tensors = inputs(device, 3000, heads=4, key_heads=key_heads, size=128, dtype=torch.bfloat16)
    blocks = random_blocks(key_heads, 3000, 8, high=20)
    first = check_fsa(tensors, blocks, block_size, [0, 2500, 3000])
    assert all(map(torch.equal, first, results(fsa(blocks, block_size, [0, 2500, 3000]), tensors)))


@pytest.mark.gpu
def test_more_sequences_than_a_launch_grid_is_high():
    q, k, v = inputs("cuda", 65_536, heads=1)
    out, q_grad, _, v_grad = results(fsa(torch.zeros(1, 65_536, 1).int(), 32, list(range(65_537))), [q, k, v])
    assert torch.equal(out, v) and q_grad.abs().max() < 1e-3 and v_grad.abs().sum(3).min() > 0


def topk(**options):
    return vidattn.build({"type": "topk", **options})


def check(tensors, grid, top_k, key_grid=None, own=None, key_mask=None, causal=False, softpick=None):
    q, k, _ = tensors
    chunk = (2, 4, 4)
    if own is None:
        own = torch.arange(q.shape[1]).masked_fill(chunk_labels(grid, chunk, q.shape[1]) < 0, -1)
    allowed = topk_allowed(q, k, chunk_labels(key_grid or grid, chunk, k.shape[1]), own, top_k, causal, key_mask)
    layer = topk(top_k=top_k, chunk=chunk, causal=causal, normalizer="softpick" if softpick else "softmax")
    ours = partial(layer, grid=grid, key_grid=key_grid, key_mask=key_mask)
    assert_matches(ours, partial(oracle.attention, allowed=allowed, softpick=softpick), tensors)
    return allowed


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 5, 7), (5, 6, 7)])
def test_keeping_every_block_is_dense(device, grid):
    assert check(inputs(device, Grid(*grid).tokens, heads=1), grid, 32).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("key_heads", [1, 2])
def test_context_a_mask_and_groups(device, causal, key_heads):
    key_mask = torch.rand(2, 130, generator=torch.Generator().manual_seed(4)) < 0.8
    tensors = inputs(device, 130, batch=2, key_heads=key_heads)
    check(tensors, Grid(3, 5, 7, start=9), 2, key_mask=key_mask.to(device), causal=causal)


def test_masked_nan_does_not_leak(device):
    q, k, v = inputs(device, 100)
    key_mask = torch.arange(100, device=device)[None] % 3 > 0
    layer = partial(topk(top_k=2, chunk=(2, 4, 4)), grid=(2, 6, 7), key_mask=key_mask)
    spoilt = [x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v)]
    assert all(map(torch.equal, results(layer, [q, *spoilt]), results(layer, [q, k, v])))


def test_keys_with_more_frames(device):
    check(inputs(device, 2 * 30, 5 * 30), (2, 5, 6), 2, key_grid=(5, 5, 6), own=torch.arange(60) + 90)


@pytest.mark.filterwarnings("ignore:softpick")
def test_softpick_adds_eps_once(device):
    q, k, v = inputs(device, 100, heads=1, dtype=torch.float32, size=32)
    check([q, k, v], (2, 6, 7), 2, softpick=1e-6)
    layer = topk(top_k=4, chunk=(2, 4, 4), normalizer="softpick")
    layer.softpick_eps = 3.0
    assert_matches(layer, partial(oracle.attention, softpick=3.0), [q, k, v])


def test_causal_runs_know_nothing_of_later_tokens(device):
    tensors = inputs(device, 200, key_heads=1)
    changed = [torch.cat([x[:, :150], 5 * x[:, 150:].flip(1)], 1) for x in tensors]
    layer = topk(top_k=2, chunk=(2, 4, 4), causal=True)
    assert torch.equal(layer(*tensors)[:, :150], layer(*changed)[:, :150])


@pytest.mark.parametrize("top", [1, 32, 70])
def test_selector_over_many_blocks_with_ties_and_nan(device, top):
    generator = torch.Generator().manual_seed(7)
    q = torch.randint(-3, 4, (1, 20, 1, 64), generator=generator).half()
    means = torch.randint(-3, 4, (1, 1, 300, 64), generator=generator).float()
    q[:, 0], q[:, 1] = 0, torch.nan
    lasts, own = torch.arange(20).flip(0).int() * 16, torch.arange(20)[None].flip(1).int() * 3
    candidates = Candidates(*(x.to(device) for x in (means, torch.arange(300)[None].int(), lasts, own)))
    chosen = torch.zeros(1, 1, 20, top, dtype=torch.int32, device=device)
    passes.run(
        lambda plan, *rest: passes_of(plan).best_blocks(plan, *rest), q.to(device), candidates, chosen, 1.0, False
    )
    scores = (q[0, :, 0].float() @ means[0, 0].T).nan_to_num(0).scatter(1, own.T.long(), torch.inf).tolist()
    for row, last, found in zip(scores, lasts.tolist(), chosen[0, 0].tolist(), strict=True):
        assert found == (sorted(range(min(last + 1, 300)), key=lambda n: -row[n]) + [-1] * top)[:top]


def call_fsa(q, k, v, blocks=None, block_size=32, bounds=None):
    blocks = torch.zeros(2, 40, 1).int() if blocks is None else blocks
    bounds = torch.tensor([0, 40]) if bounds is None else bounds
    return FSA_topk_sparse_attention(q[0], k[0], v[0], blocks, block_size, bounds)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda *x: topk(top_k=0), vidattn.ConfigError, "top_k must be at least 1"),
        (lambda *x: topk(normalizer="softmin"), vidattn.ConfigError, "normalizer"),
        (lambda q, k, v: call_fsa(q[None], k, v), ValueError, r"q must have the shape \[total, H, D\]"),
        (lambda q, k, v: call_fsa(q[:, :9], k, v), ValueError, "as many tokens as q"),
        (partial(call_fsa, blocks=torch.zeros(1, 40, 1).int()), ValueError, r"topk_idx must have the shape \[2, 40"),
        (partial(call_fsa, blocks=torch.zeros(2, 40, 1)), TypeError, "topk_idx must be int32"),
        (partial(call_fsa, blocks=torch.zeros(2, 40, 1, device="meta").int()), ValueError, "topk_idx must be on"),
        (partial(call_fsa, block_size=48), ValueError, "block_size must be"),
        (partial(call_fsa, bounds=[0, 40]), TypeError, "cu_seqlens must be a tensor"),
    ],
)
def test_wrong_input(call, error, message):
    with pytest.raises(error, match=message):
        call(*inputs("cpu", 40))
