"""Shapes that reach each build of the GPU's own kernels, at ragged lengths. compute-sanitizer runs these as well."""

from functools import partial

import pytest
import torch

import vidattn
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches, inputs, results
from vidattn.compat import flash_attn_func, flash_attn_varlen_func, parallel_softpick_attn

pytestmark = pytest.mark.gpu


def random_pattern(batch, heads, queries, keys, blocks):
    shape = batch, heads, -(-queries // blocks[0]), -(-keys // blocks[1])
    keep = torch.rand(shape, generator=torch.Generator().manual_seed(2)).cuda() < 0.6
    allowed = keep.repeat_interleave(blocks[0], 2).repeat_interleave(blocks[1], 3)[:, :, :queries, :keys]
    return vidattn.BlockPattern.from_mask(keep, blocks), allowed


@pytest.mark.parametrize("size", [48, 64, 128, 200])
@pytest.mark.parametrize("blocks", [(128, 128), (64, 256), (128, 64)], ids=str)
def test_blocks(poison, segments, size, blocks):
    pattern, allowed = random_pattern(2, 4, 1500, 1333, blocks)
    key_mask = torch.arange(1333, device="cuda") < torch.tensor([[1333], [700]], device="cuda")
    tensors = inputs("cuda", 1500, 1333, batch=2, heads=4, key_heads=2, size=size, dtype=torch.bfloat16)
    ours = partial(vidattn.attention, pattern=pattern, key_mask=key_mask)
    assert_matches(ours, partial(oracle.attention, allowed=allowed & key_mask[:, None, None]), tensors)


@pytest.mark.parametrize("size", [48, 128])
@pytest.mark.parametrize("offset", [0, 1], ids=["read in place", "copied"])
def test_queries_that_end_early_in_a_block(poison, size, offset):
    """Whole steps lie past the last query, where memory holds NaN. TMA refuses an odd address."""
    pattern, allowed = random_pattern(2, 2, 260, 400, (256, 128))

    def ours(q, k, v):
        padded = torch.nn.functional.pad(q, (offset, 8 - offset, 0, 0, 0, 300), value=torch.nan)
        return vidattn.attention(padded[:, :260, :, offset : offset + size], k, v, pattern=pattern)

    assert_matches(ours, partial(oracle.attention, allowed=allowed), inputs("cuda", 260, 400, batch=2, size=size))


@pytest.mark.parametrize("size", [48, 128, 256])
def test_windows(poison, size):
    ours = partial(flash_attn_func, window_size=(500, 70))
    reference = partial(oracle.attention, allowed=oracle.window(777, 1201, 500, 70).cuda())
    assert_matches(ours, reference, inputs("cuda", 777, 1201, size=size))


@pytest.mark.parametrize(("size", "window"), [(64, (-1, 0)), (96, (-1, -1)), (128, (300, 50)), (256, (-1, 0))], ids=str)
def test_packed_sequences_beside_nan(poison, size, window):
    """A tile reaches past its sequence's end, into the next one or into rows of none. Some sequences are empty."""
    queries, keys = [131, 400, 400, 401, 913, 1170, 1300], [5, 5, 300, 777, 905, 1500, 1630]
    tensors = inputs("cuda", 1400, 1700, heads=4, key_heads=2, size=size, dtype=torch.bfloat16)
    bounds = [torch.tensor(ends, device="cuda") for ends in (queries, keys)]

    def ours(q, k, v):
        return flash_attn_varlen_func(q[0], k[0], v[0], *bounds, 600, 600, window_size=window)[None]

    spoilt = [x.clone() for x in tensors]
    for x, ends in zip(spoilt, (queries, keys, keys), strict=True):
        x[:, : ends[0]] = x[:, ends[-1] :] = torch.nan
    allowed = oracle.packed_window(1400, 1700, queries, keys, *window).cuda()
    assert_matches(ours, partial(oracle.attention, allowed=allowed), spoilt, tensors)


def test_packed_softpick(poison):
    ends = [0, 333, 999]
    reference = partial(
        oracle.attention, allowed=oracle.packed_window(999, 999, ends, ends, right=0).cuda(), softpick=1e-6
    )
    ours = partial(parallel_softpick_attn, cu_seqlens=torch.tensor(ends, device="cuda"))
    assert_matches(ours, reference, inputs("cuda", 999, size=128, dtype=torch.bfloat16))


def test_softpick(poison):
    reference = partial(oracle.attention, allowed=oracle.window(999, 999, right=0).cuda(), softpick=1e-6)
    assert_matches(parallel_softpick_attn, reference, inputs("cuda", 999, size=128, dtype=torch.bfloat16))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("block", [None, 64, 128])
def test_very_negative_logits_beside_holes(poison, block, size):
    q, k, v = inputs("cuda", 130, size=size)
    pattern = block and vidattn.BlockPattern.from_mask(q.new_ones(1, 1, *[-(-130 // block)] * 2).bool(), block)
    assert_matches(partial(vidattn.attention, pattern=pattern), oracle.attention, [torch.full_like(q, 4), k / 8 - 4, v])


def test_deterministic_flag():
    tensors, attend = inputs("cuda", 5000, size=128), partial(flash_attn_func, deterministic=True)
    assert all(map(torch.equal, results(attend, tensors), results(attend, tensors)))


@pytest.mark.parametrize("dtype", [torch.half, torch.float32], ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (24, 16), (16, 64), (32, 128), (256, 16), (200, 256)])
def test_unequal_head_sizes(poison, dtype, size, value_size):
    pattern, allowed = random_pattern(1, 2, 300, 333, (128, 128))
    tensors = inputs("cuda", 300, 333, size=size, value_size=value_size, dtype=dtype)
    assert_matches(partial(vidattn.attention, pattern=pattern), partial(oracle.attention, allowed=allowed), tensors)


@pytest.mark.parametrize(("size", "value_size"), [(256, 256), (136, 250), (256, 128), (16, 256)])
def test_wide_heads_in_a_fixed_order(poison, deterministic, size, value_size):
    key_mask = torch.arange(333, device="cuda")[None] < 290
    tensors = inputs("cuda", 300, 333, size=size, value_size=value_size)
    assert_matches(partial(vidattn.attention, key_mask=key_mask), partial(oracle.attention, allowed=key_mask), tensors)


@pytest.mark.parametrize("ends", [[0, 333, 999], list(range(0, 1000, 37))], ids=["long", "short"])
def test_wide_packed_softpick_in_a_fixed_order(poison, deterministic, ends):
    allowed = oracle.packed_window(999, 999, ends, ends, right=0).cuda()
    ours = partial(parallel_softpick_attn, cu_seqlens=torch.tensor(ends, device="cuda"))
    assert_matches(ours, partial(oracle.attention, allowed=allowed, softpick=1e-6), inputs("cuda", 999, size=256))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("block", "key_heads"), [(128, 200), (128, 100), (64, 200)])
def test_more_tiles_than_sms(poison, segments, size, block, key_heads):
    """Persistent programs then take several, of any length, none included."""
    pattern, allowed = random_pattern(1, 200, 390, 260, (block, block))
    tensors = inputs("cuda", 390, 260, heads=200, key_heads=key_heads, size=size, dtype=torch.bfloat16)
    assert_matches(partial(vidattn.attention, pattern=pattern), partial(oracle.attention, allowed=allowed), tensors)


def rising_logits(top, size, dtype=torch.half):
    """Every second query's logits climb to about `top` along the keys, and so outgrow the maximum kept for them."""
    q, k, v = inputs("cuda", 200, 1100, size=size, dtype=dtype)
    q[..., 0] = 0
    q[:, ::2, :, 0] = size**0.5
    k[..., 0] = torch.linspace(0, top, 1100, device="cuda")[:, None]
    return [q, k, v]


@pytest.mark.parametrize("top", [5, 12, 27, 60, 2000])
@pytest.mark.parametrize(("size", "dtype"), [(64, torch.half), (128, torch.bfloat16)], ids=str)
def test_rising_logits(poison, top, size, dtype):
    assert_matches(vidattn.attention, oracle.attention, rising_logits(top, size, dtype))


@pytest.mark.filterwarnings("ignore:softpick")
@pytest.mark.parametrize("eps", [1e-6, 20.0])
def test_softpick_on_rising_logits(poison, eps):
    tensors = rising_logits(12, 64)
    out = vidattn.build({"type": "softpick", "eps": eps})(*tensors)
    exact = oracle.attention(*(x.double() for x in tensors), softpick=eps)
    assert (out - exact).abs().max() <= oracle.FLOOR[torch.half]


def test_a_row_does_not_depend_on_its_neighbours():
    q, k, v = rising_logits(60, 64)
    calm = q.clone()
    calm[..., 0] = 0
    assert torch.equal(vidattn.attention(q, k, v)[:, 1::2], vidattn.attention(calm, k, v)[:, 1::2])


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("blocks", [(128, 128), (64, 128), (64, 64)], ids=str)
def test_no_run_drops_a_tile(segments, size, blocks):
    """Which program takes which tile depends on timing. Only dq may show that, and only in its rounding."""
    pattern, _ = random_pattern(1, 24, 1024, 4096, blocks)
    pattern.keep[..., 5] = False
    attend, tensors = partial(vidattn.attention, pattern=pattern), inputs("cuda", 1024, 4096, heads=24, size=size)
    first = results(attend, tensors)
    for _ in range(10):
        out, q_grad, k_grad, v_grad = results(attend, tensors)
        assert torch.equal(out, first[0]) and torch.equal(k_grad, first[2]) and torch.equal(v_grad, first[3])
        torch.testing.assert_close(q_grad, first[1], rtol=1e-3, atol=1e-5)
