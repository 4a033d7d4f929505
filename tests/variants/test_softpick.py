"""The softpick variant and parallel_softpick_attn, on every back end."""

import math
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests.helpers import oracle
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs, results
from vidattn.compat import parallel_softpick_attn
from vidattn.core import softmax as normalizers

pytestmark = pytest.mark.filterwarnings("ignore:softpick gives other results")

grouped = partial(inputs, heads=2, key_heads=1)


def softpick(**keys):
    return vidattn.build({"type": "softpick", **keys})


def reference(allowed, device, eps=1e-6, scale=None):
    return partial(oracle.attention, allowed=allowed.to(device), softpick=eps, scale=scale)


def check(tensors, causal=False, eps=1e-6, key_mask=None, scale=None):
    q, k, _ = tensors
    allowed = oracle.window(q.shape[1], k.shape[1], right=0 if causal else -1).to(q.device)
    if key_mask is not None:
        allowed = allowed & key_mask[:, None, None]
    ours = partial(softpick(eps=eps, causal=causal), key_mask=key_mask, scale=scale)
    return assert_matches(ours, reference(allowed, q.device, eps, scale), tensors)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (140, 200), (150, 70)])
def test_against_the_oracle(device, queries, keys, causal):
    check(grouped(device, queries, keys), causal)


def test_own_head_size_for_v(device):
    check(grouped(device, 70, size=40, value_size=128))


def test_fp32(device):
    check(grouped(device, 70, size=32, dtype=torch.float32), causal=True)


@pytest.mark.parametrize(("eps", "scale"), [(2.0, None), (1e-6, 1.0), (1e-6, -0.2), (1e-6, 0)])
def test_eps_and_scale(device, eps, scale):
    check(grouped(device, 30, 90), eps=eps, scale=scale)


@pytest.mark.parametrize("causal", [False, True])
def test_key_mask(device, causal):
    key_mask = (torch.rand(3, 140, generator=torch.Generator().manual_seed(2)) < 0.5).to(device)
    key_mask[1, :128], key_mask[2] = False, False
    found = check(grouped(device, 50, 140, batch=3), causal, key_mask=key_mask)
    assert not any(x[2].any() for x in found)


def test_a_masked_key_is_left_out_of_the_sum(device):
    q = torch.eye(64, dtype=torch.half, device=device)[None, :1, None]
    v = torch.eye(64, dtype=torch.half, device=device)[None, :3, None]
    k = q * torch.tensor([math.log(3), math.log(0.5), math.nan]).to(q)[:, None, None]
    out = softpick()(q, k, v, key_mask=torch.tensor([[True, True, False]], device=device), scale=1.0)
    torch.testing.assert_close(out[0, 0, 0, :3], torch.tensor([0.8, 0, 0]).to(q))


def test_very_negative_logits_give_zeros(device):
    q, k, v = grouped(device, 70)
    assert not any(x.any() for x in check([torch.full_like(q, 4), torch.full_like(k, -4), v]))


def test_very_large_logits(device):
    q, k, v = grouped(device, 70)
    check([q * 8, k * 8, v])


@settings(max_examples=8)
@given(st.integers(1, 200), st.integers(1, 200), st.booleans())
def test_any_lengths(device, queries, keys, causal):
    check(grouped(device, queries, keys), causal)


@pytest.mark.parametrize("head_first", [False, True])
def test_drop_in_is_causal(device, head_first):
    def swap(x):
        return x.transpose(1, 2).contiguous() if head_first else x

    def call(*tensors):
        return swap(parallel_softpick_attn(*map(swap, tensors), 0.2, None, head_first))

    want = reference(oracle.window(50, 50, right=0), device, scale=0.2)
    assert_matches(call, want, grouped(device, 50, batch=2))


@pytest.mark.parametrize(("given", "meant"), [([0, 0, 7, 140], [0, 7, 140]), ([-3, 60, 20, 999], [0, 60, 150])])
def test_drop_in_with_packed_sequences(device, given, meant):
    call = partial(parallel_softpick_attn, cu_seqlens=torch.tensor(given, device=device))
    want = reference(oracle.packed_window(150, 150, meant, meant, right=0), device)
    found = assert_matches(call, want, grouped(device, 150))
    assert not any(x[0, meant[-1] :].any() for x in found)


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_fullgraph_and_autocast(deterministic, packed):
    torch.compiler.reset()
    cu_seqlens = torch.tensor([0, 9, 40], device=ANYWHERE)
    call = partial(parallel_softpick_attn, cu_seqlens=cu_seqlens) if packed else softpick()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for length in (40, 57):
        q, k, v = tensors = grouped(ANYWHERE, length)
        assert all(map(torch.equal, results(compiled, tensors), results(call, tensors)))
    with torch.autocast(ANYWHERE, torch.half):
        out = call(q.float(), k.float(), v)
    assert torch.equal(out, call(q, k, v))


def test_warns_once_that_weights_need_fine_tuning():
    normalizers.warn_of_softpick.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        softpick()
        softpick(causal=True)
    assert ["need fine-tuning" in str(warning.message) for warning in caught] == [True]


CU = torch.tensor([0, 4, 10])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda *x: softpick(eps=0), vidattn.ConfigError, "eps must be above 0"),
        (lambda *x: softpick(fill="centroids"), vidattn.ConfigError, "fill"),
        (lambda *x: softpick()(*x, grid=(2, 3, 4)), ValueError, "needs 24 tokens"),
        (lambda *x: parallel_softpick_attn(*x, cu_seqlens=CU), ValueError, "batch size of 1 with cu_seqlens, got 2"),
        (lambda q, k, v: parallel_softpick_attn(q[:1, :5], k[:1], v[:1], None, CU), ValueError, "q's 5 tokens"),
        (lambda q, k, v: parallel_softpick_attn(q[0], k, v, head_first=True), ValueError, r"\[B, H, S, D\]"),
        (lambda *x: parallel_softpick_attn(*x, scale="1"), TypeError, "scale must be a number"),
    ],
)
def test_wrong_input(call, error, message):
    with pytest.raises(error, match=message):
        call(*inputs("cpu", 10, batch=2))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_bf16_over_long_walks(kernel_device, size, causal):
    check(inputs(kernel_device, 1500, 1700, batch=2, heads=4, key_heads=2, size=size, dtype=torch.bfloat16), causal)
