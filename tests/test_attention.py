"""vidattn.attention: given patterns, on every back end."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches, inputs
from vidattn.core.settings import override


def random_mask(*shape, share=0.5):
    return torch.rand(shape, generator=torch.Generator().manual_seed(2)) < share


def check(tensors, keep=None, blocks=(64, 64), key_mask=None, scale=None):
    q, k, _ = tensors
    allowed, pattern = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device), None
    if keep is not None:
        keep = keep.to(q.device)
        pattern = vidattn.BlockPattern.from_mask(keep, blocks)
        allowed = keep.repeat_interleave(blocks[0], 2).repeat_interleave(blocks[1], 3)[:, :, : q.shape[1], : k.shape[1]]
    if key_mask is not None:
        key_mask = key_mask.to(q.device)
        allowed = allowed & key_mask[:, None, None]
    ours = partial(vidattn.attention, pattern=pattern, key_mask=key_mask, scale=scale)
    return assert_matches(ours, partial(oracle.attention, allowed=allowed, scale=scale), tensors)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (130, 300), (256, 128)])
def test_dense(device, queries, keys):
    check(inputs(device, queries, keys, batch=2))


@pytest.mark.parametrize("blocks", [(16, 32), (64, 64), (128, 128), (256, 256), (64, 128), (128, 64)])
def test_block_sizes(device, blocks):
    check(inputs(device, 300, 530), random_mask(1, 2, -(-300 // blocks[0]), -(-530 // blocks[1])), blocks)


@pytest.mark.parametrize(("size", "value_size"), [(1, 3), (20, 20), (96, 96), (128, 128), (64, 128), (256, 256)])
def test_head_sizes(device, size, value_size):
    check(inputs(device, 140, 200, heads=1, size=size, value_size=value_size), random_mask(1, 1, 2, 2), (128, 128))


@pytest.mark.parametrize(
    "size", [32, pytest.param(128, marks=pytest.mark.gpu), pytest.param(256, marks=pytest.mark.gpu)]
)
def test_fp32(device, size):
    check(inputs(device, 100, 150, heads=1, size=size, dtype=torch.float32), random_mask(1, 1, 2, 3))


def test_bf16_on_the_cpu():
    check(inputs("cpu", 200, 300, dtype=torch.bfloat16), random_mask(1, 2, 4, 5))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("block", [64, 128, None])
def test_bf16_over_long_walks(device, size, block):
    keep = block and random_mask(2, 4, -(-1500 // block), -(-2100 // block))
    tensors = inputs(device, 1500, 2100, batch=2, heads=4, key_heads=2, size=size, dtype=torch.bfloat16)
    check(tensors, keep, (block, block))


def test_rows_keep_their_own_counts(device):
    keep = torch.arange(4) < torch.tensor([1, 4, 0, 2])[:, None]
    out, q_grad, *_ = check(inputs(device, 256), keep[None, None])
    assert not out[:, 128:192].any() and not q_grad[:, 128:192].any()


@pytest.mark.parametrize("sparse", [False, True])
def test_key_mask_of_any_pattern_with_grouped_heads(device, sparse):
    key_mask = random_mask(3, 280)
    key_mask[0, 128:256], key_mask[1, :128], key_mask[2] = False, True, False
    keep = random_mask(1, 4, 1, 3, share=0.7) if sparse else None
    found = check(inputs(device, 70, 280, batch=3, heads=4, key_heads=2), keep, (128, 128), key_mask)
    assert not any(x[2].any() for x in found)


def test_key_mask_leaves_queries_alone(device):
    q, k, v = inputs(device, 65, 8)
    out = vidattn.attention(q, k, torch.ones_like(v), key_mask=torch.arange(8, device=device)[None] < 3)
    torch.testing.assert_close(out, torch.ones_like(out))


def test_masked_nan_does_not_leak(device):
    q, k, v = inputs(device, 40, 100)
    key_mask = random_mask(1, 100).to(device)
    spoilt = [x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v)]
    reference = partial(oracle.attention, allowed=key_mask[:, None, None])
    assert_matches(partial(vidattn.attention, key_mask=key_mask), reference, [q, *spoilt], [q, k, v])


@pytest.mark.parametrize("scale", [0.3, 0, -0.2])
def test_scale(device, scale):
    check(inputs(device, 70), scale=scale)


@pytest.mark.parametrize("sparse", [False, True])
def test_halves_merge_by_their_log_sums(device, sparse):
    pattern = vidattn.BlockPattern.from_mask(torch.ones(1, 1, 2, 2, dtype=torch.bool, device=device), 64)
    part = partial(vidattn.attention, pattern=pattern if sparse else None, return_lse=True)

    def merged(q, k, v):
        outs, sums = zip(part(q, k[:, :100], v[:, :100]), part(q, k[:, 100:], v[:, 100:]), strict=True)
        return (torch.stack(outs) * torch.stack(sums).softmax(0).mT[..., None]).sum(0).to(q.dtype)

    q, k, v = inputs(device, 70, 200)
    assert_matches(merged, oracle.attention, [q, k, v])
    _, lse = vidattn.attention(q, k, v, return_lse=True)
    torch.testing.assert_close(lse, oracle.weights(q.double(), k.double())[1].float())


def test_log_sum_of_an_empty_row(device):
    key_mask = torch.zeros(1, 5, dtype=torch.bool, device=device)
    assert (vidattn.attention(*inputs(device, 5), key_mask=key_mask, return_lse=True)[1] == -torch.inf).all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_empty_tensors(batch, queries, keys):
    for attend in (vidattn.attention, vidattn.build({"type": "bsa"})):
        found = oracle.results(attend, inputs("cpu", queries, keys, batch=batch))
        assert found[0].shape == (batch, queries, 2, 64) and not any(x.any() for x in found)


@settings(max_examples=15)
@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([None, 32, 64]), st.integers(1, 2), st.booleans())
def test_any_lengths(device, queries, keys, block, key_heads, masked):
    keep = block and random_mask(1, 2, -(-queries // block), -(-keys // block), share=0.6)
    key_mask = random_mask(1, keys, share=0.8) if masked else None
    check(inputs(device, queries, keys, key_heads=key_heads), keep, (block, block), key_mask)


def pattern_of(*shape, dtype=torch.bool, block_size=64):
    return vidattn.BlockPattern.from_mask(torch.ones(shape, dtype=dtype), block_size)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q, k, v: vidattn.attention(q[0], k, v), ValueError, r"q must have the shape \[B, S, H, D\]"),
        (lambda q, k, v: vidattn.attention(q, None, v), TypeError, "k must be a tensor"),
        (lambda q, k, v: vidattn.attention(q.double(), k, v), TypeError, "q must be float16.*float64"),
        (lambda q, k, v: vidattn.attention(q, k, v.float()), TypeError, "v must have q's dtype"),
        (lambda q, k, v: vidattn.attention(q, k.to("meta"), v), ValueError, "k must be on q's device"),
        (lambda q, k, v: vidattn.attention(q, k[..., :8], v), ValueError, "k must have the batch size and head size"),
        (lambda q, k, v: vidattn.attention(q, k, v[:, :9]), ValueError, "v must have the batch size, length"),
        (lambda q, k, v: vidattn.attention(q[:, :, :1], k, v), ValueError, "divides q's 1, got 2"),
        (lambda q, k, v: vidattn.attention(q, k, v.repeat(1, 1, 1, 5)), ValueError, "from 1 to 256, got 320"),
        (lambda *x: vidattn.attention(*x, key_mask=torch.ones(1, 100)), TypeError, "key_mask must be bool"),
        (lambda *x: vidattn.attention(*x, key_mask=torch.ones(1, 9).bool()), ValueError, r"\[1, 100\], got \[1, 9\]"),
        (lambda *x: vidattn.attention(*x, scale=torch.nan), ValueError, "scale must be finite"),
        (lambda *x: vidattn.attention(*x, pattern=torch.ones(2, 2)), TypeError, "must be a BlockPattern"),
        (lambda *x: vidattn.attention(*x, pattern=pattern_of(1, 1, 2, 3)), ValueError, r"2, 2\] for 100 queries"),
        (lambda *x: pattern_of(2, 2), ValueError, "keep must have the shape"),
        (lambda *x: pattern_of(1, 1, 2, 2, dtype=torch.int), TypeError, "keep must be bool"),
        (lambda *x: pattern_of(1, 1, 2, 2, block_size=100), ValueError, "block_size must be 16, .* got 100"),
    ],
)
def test_wrong_input(call, error, message):
    with pytest.raises(error, match=message):
        call(*inputs("cpu", 100))


def test_rotated_lists_give_the_same_result(kernel_device, poison):
    keep = torch.rand(1, 2, 5, 5, generator=torch.Generator().manual_seed(9)).to(kernel_device) < 0.8
    key_mask = (torch.arange(300, device=kernel_device) % 100 > 0)[None]
    allowed = keep.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., :300, :300] & key_mask
    ours = partial(vidattn.attention, pattern=vidattn.BlockPattern.from_mask(keep, 64), key_mask=key_mask)
    with override(wave=3):
        assert_matches(ours, partial(oracle.attention, allowed=allowed), inputs(kernel_device, 300, key_heads=1))
