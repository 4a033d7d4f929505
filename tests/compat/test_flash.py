"""The flash_attn_* functions, on every back end."""

import inspect
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.helpers import oracle
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs, results
from vidattn import compat
from vidattn.compat import flash_attn_func, flash_attn_varlen_func, probabilities

# One setting of heads for most tests: each other one is compiled anew on a GPU.
grouped = partial(inputs, heads=2, key_heads=1)


def limits(causal=False, window_size=(-1, -1), **_):
    return window_size[0], 0 if causal else window_size[1]


def reference(allowed, device, options, dropout=None):
    scale, softcap = options.get("softmax_scale"), options.get("softcap", 0.0)
    return partial(oracle.attention, allowed=allowed.to(device), dropout=dropout, scale=scale, softcap=softcap)


def check(tensors, **options):
    q, k, _ = tensors
    allowed = oracle.window(q.shape[1], k.shape[1], *limits(**options))
    return assert_matches(partial(flash_attn_func, **options), reference(allowed, q.device, options), tensors)


def varlen(cu_q, cu_k, device, dtype=torch.int32, **options):
    """`flash_attn_varlen_func` on the oracle's [1, total, H, D]."""
    longest = [max(0, *(end - start for start, end in pairwise(cu))) for cu in (cu_q, cu_k)]
    bounds = [torch.tensor(cu, dtype=dtype, device=device) for cu in (cu_q, cu_k)]

    def call(q, k, v):
        result = flash_attn_varlen_func(q[0], k[0], v[0], *bounds, *longest, **options)
        return result if isinstance(result, tuple) else result[None]

    return call


def check_packed(tensors, cu_q, cu_k, **options):
    q, k, _ = tensors
    allowed = oracle.packed_window(q.shape[1], k.shape[1], cu_q, cu_k, *limits(**options))
    return assert_matches(varlen(cu_q, cu_k, q.device, **options), reference(allowed, q.device, options), tensors)


def assert_same(found, expected):
    for got, want in zip(found, expected, strict=True):
        torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("queries", "keys"), [(260, 260), (70, 200), (200, 70)])
def test_causal_aligns_to_the_bottom_right(device, queries, keys):
    check(grouped(device, queries, keys), causal=True)


@pytest.mark.parametrize(
    ("window_size", "causal"), [((0, 0), False), ((40, -1), False), ((130, 135), False), ((20, 9), True)]
)
def test_windows(device, window_size, causal):
    check(inputs(device, 270, 330, heads=1), window_size=window_size, causal=causal)


def test_window_wider_than_32_bits(device):
    check(grouped(device, 20, 30), window_size=(2**40, 2**31 - 1))


@pytest.mark.parametrize("size", [1, 40, 256])
def test_head_sizes(device, size):
    check(inputs(device, 70, heads=1, size=size), causal=True)


@pytest.mark.parametrize("softmax_scale", [0.3, 0, -0.2])
def test_scale(device, softmax_scale):
    check(grouped(device, 30, batch=2), causal=True, softmax_scale=softmax_scale)


def test_a_single_key(device):
    tensors = grouped(device, 3, 1)
    out, *_ = check(tensors, causal=True)
    assert not out[0, :2].any() and torch.equal(out[0, 2], tensors[2][0, 0].expand(2, -1))


@pytest.mark.parametrize("softcap", [0.7, 50])
def test_softcap(device, softcap):
    check(grouped(device, 70, 140), softcap=softcap, causal=True)


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_softcap_survives_huge_logits(device):
    q, k, v = grouped(device, 5, 9)
    check([torch.full_like(q, 25), 50 * k[..., :1].sign().expand_as(k).contiguous(), v], softcap=50.0, causal=True)


@settings(max_examples=12)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(-1, 150), st.integers(0, 150))
def test_any_lengths_and_windows(device, queries, keys, left, right):
    check(inputs(device, queries, keys, heads=1), window_size=(left, right))


@pytest.mark.parametrize("causal", [False, True])
def test_packed(device, causal):
    check_packed(grouped(device, 330, 300), [0, 3, 131, 330], [0, 70, 100, 300], causal=causal)


@settings(max_examples=7)
@given(st.lists(st.tuples(st.integers(0, 140), st.integers(0, 140)), min_size=1, max_size=3), st.integers(-1, 80))
def test_any_packed_lengths(device, lengths, left):
    cu_q, cu_k = ([0, *accumulate(side)] for side in zip(*lengths, strict=True))
    check_packed(inputs(device, cu_q[-1] + 1, cu_k[-1] + 1, heads=1), cu_q, cu_k, window_size=(left, 5))


def test_empty_packed_sequences(device):
    out, _, k_grad, _ = check_packed(inputs(device, 2, 8, heads=9, key_heads=3), [0, 0, 1, 2], [0, 3, 3, 8])
    assert not out[0, 0].any() and not k_grad[0, :3].any()


def test_no_tokens_at_all():
    out, lse, probs = varlen([0, 0], [0, 0], "cpu", dropout_p=0.5, return_attn_probs=True)(*grouped("cpu", 0))
    assert (out.shape, lse.shape, probs.shape) == ((0, 2, 64), (2, 0), (1, 2, 0, 0))


def test_rows_outside_every_sequence(device):
    tensors = grouped(device, 200)
    outside = ((torch.arange(200) < 130) | (torch.arange(200) >= 170)).to(device)
    spoilt = [x.masked_fill(outside[:, None, None], torch.nan) for x in tensors]
    cu = [130, 150, 170]
    want = reference(oracle.packed_window(200, 200, cu, cu), device, {})
    found = assert_matches(varlen(cu, cu, device), want, spoilt, tensors)
    assert not any(x[0, outside].any() for x in found)


@pytest.mark.parametrize(
    ("given", "meant"), [([-5, 20, 2**40], [0, 20, 50]), ([0, 30, 10, 45], [0, 30, 30, 45]), ([90, 0], [50, 50])]
)
def test_wrong_bounds_are_clamped(device, given, meant):
    want = reference(oracle.packed_window(50, 50, meant, meant), device, {})
    assert_matches(varlen(given, given, device, torch.int64), want, grouped(device, 50))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("causal", [False, True])
def test_nan_stays_in_its_sequence(device, causal):
    tensors, cu = grouped(device, 90), [0, 20, 50, 90]
    middle = ((torch.arange(90) >= 20) & (torch.arange(90) < 50)).to(device)
    call = varlen(cu, cu, device, causal=causal)
    spoilt = results(call, [x.masked_fill(middle[:, None, None], torch.nan) for x in tensors])
    for got, want in zip(spoilt, results(call, tensors), strict=True):
        assert torch.equal(got[0, ~middle], want[0, ~middle])


@pytest.mark.parametrize("packed", [False, True])
def test_strides(device, packed):
    call = varlen([0, 9, 40], [0, 9, 40], device, causal=True) if packed else partial(flash_attn_func, causal=True)
    tensors = grouped(device, 40)
    expected = results(call, tensors)
    assert_same(results(lambda *x: call(*(t.repeat_interleave(2, 3)[..., ::2] for t in x)), tensors), expected)
    shifted = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape).requires_grad_() for x in tensors]
    leaves = [x.requires_grad_() for x in tensors]
    out = call(*leaves)
    expected = torch.autograd.grad(out, leaves, torch.ones_like(out))
    assert_same(torch.autograd.grad(call(*shifted).sum(), shifted), expected)


def test_stacked_forms(device):
    tensors, cu = inputs(device, 40), torch.tensor([0, 9, 40], device=device)

    def stack(*x):
        return torch.stack(x, -3)

    options = {"causal": True, "softmax_scale": 0.2}
    whole = reference(oracle.window(40, 40, right=0), device, options)
    assert_matches(lambda *x: compat.flash_attn_qkvpacked_func(stack(*x), **options), whole, tensors)
    assert_matches(lambda q, *x: compat.flash_attn_kvpacked_func(q, stack(*x), **options), whole, tensors)
    parts = reference(oracle.packed_window(40, 40, cu, cu, right=0), device, options)
    qkv, kv = compat.flash_attn_varlen_qkvpacked_func, compat.flash_attn_varlen_kvpacked_func
    assert_matches(lambda *x: qkv(stack(*x)[0], cu, 31, **options)[None], parts, tensors)
    assert_matches(lambda q, *x: kv(q[0], stack(*x)[0], cu, cu, 31, 31, **options)[None], parts, tensors)


def seeded(function):
    def call(*tensors):
        torch.manual_seed(3)
        return function(*tensors)

    return call


DROPOUT = {"dropout_p": 0.3, "window_size": (100, 5), "softcap": 4.0}


def test_dropout_and_its_probabilities(device):
    q, k, v = tensors = grouped(device, 140, 150, batch=2)
    _, lse, probs = seeded(partial(flash_attn_func, **DROPOUT, return_attn_probs=True))(*tensors)
    allowed = oracle.window(140, 150, 100, 5).to(device)
    weights, log_sums = oracle.weights(q.double(), k.double(), allowed, softcap=4.0)
    torch.testing.assert_close(probs.abs(), weights.to(v.dtype))
    torch.testing.assert_close(lse, log_sums.float())
    assert abs(probs.signbit().sum() / (4 * allowed.sum()) - 0.3) < 0.01
    want = reference(allowed, device, DROPOUT, ~probs.signbit() / 0.7)
    assert_matches(seeded(partial(flash_attn_func, **DROPOUT)), want, tensors)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dtype"), [(130, torch.half), (200, torch.half), (256, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("options", [{"dropout_p": 0.3}, DROPOUT], ids=["alone", "with a window and a cap"])
def test_dropout_with_wide_heads(kernel_device, poison, options, size, dtype):
    tensors = oracle.inputs("cuda", 333, 450, heads=4, key_heads=2, size=size, dtype=dtype)
    probs = seeded(partial(flash_attn_func, **options, return_attn_probs=True))(*tensors)[2]
    allowed = oracle.window(333, 450, *options.get("window_size", ()))
    want = reference(allowed, "cuda", options, ~probs.signbit() / 0.7)
    assert_matches(seeded(partial(flash_attn_func, **options)), want, tensors)


def test_packed_dropout_and_its_probabilities(device):
    q, k, v = tensors = grouped(device, 170, 160)
    cu_q, cu_k = [0, 30, 30, 165], [0, 10, 17, 160]
    _, lse, probs = seeded(varlen(cu_q, cu_k, device, **DROPOUT, return_attn_probs=True))(*tensors)
    assert probs.shape == (3, 2, 135, 143)
    whole = probs.new_zeros(1, 2, 170, 160)
    for sequence, (rows, columns) in enumerate(zip(pairwise(cu_q), pairwise(cu_k), strict=True)):
        part = whole[0, :, slice(*rows), slice(*columns)]
        part.copy_(probs[sequence, :, : part.shape[1], : part.shape[2]])
    assert whole.count_nonzero() == probs.count_nonzero()
    allowed = oracle.packed_window(170, 160, cu_q, cu_k, 100, 5).to(device)
    weights, log_sums = oracle.weights(q.double(), k.double(), allowed, softcap=4.0)
    torch.testing.assert_close(whole.abs(), weights.to(v.dtype))
    torch.testing.assert_close(lse, log_sums[0].float())
    want = reference(allowed, device, DROPOUT, ~whole.signbit() / 0.7)
    assert_matches(seeded(varlen(cu_q, cu_k, device, **DROPOUT)), want, tensors)


def test_dropout_differs_by_call_head_sample_and_row(device):
    q, k, _ = grouped(device, 64, batch=2)
    v = torch.eye(64).to(q)[None, :, None].repeat(2, 1, 1, 1)

    def twice():
        return torch.stack([flash_attn_func(q * 0, k, v, 0.5) for _ in range(2)])

    outs = seeded(twice)()
    assert outs.unique().tolist() == [0, 1 / 32]
    assert len(outs.view(-1, 64).unique(dim=0)) == 2 * 2 * 64 * 2
    assert torch.equal(seeded(twice)(), outs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(device, reentrant):
    def grads(call):
        leaves = [x.requires_grad_() for x in grouped(device, 40)]
        seeded(call)(*leaves).square().sum().backward()
        return [x.grad for x in leaves]

    call = partial(flash_attn_func, dropout_p=0.5)
    assert all(map(torch.equal, grads(partial(checkpoint, call, use_reentrant=reentrant)), grads(call)))


def test_no_dropout_leaves_the_generator_alone():
    state = torch.get_rng_state()
    flash_attn_func(*grouped("cpu", 9))
    assert torch.equal(torch.get_rng_state(), state)


def test_log_sums_come_without_a_large_matrix(monkeypatch):
    q, k, v = grouped("cpu", 30, dtype=torch.float32)
    _, lse, probs = flash_attn_func(q, k, v, return_attn_probs=True)
    torch.testing.assert_close((probs, lse), oracle.weights(q, k))
    monkeypatch.setattr(probabilities, "MOST_WITHOUT_DROPOUT", probs.numel() - 1)
    _, same, nothing = flash_attn_func(q, k, v, return_attn_probs=True)
    assert torch.equal(same, lse) and nothing.numel() == 0
    assert flash_attn_func(q, k, v, 0.1, return_attn_probs=True)[2].shape == probs.shape


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("", "q k v"),
        ("kvpacked_", "q kv"),
        ("qkvpacked_", "qkv"),
        ("varlen_", "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"),
        ("varlen_kvpacked_", "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"),
        ("varlen_qkvpacked_", "qkv cu_seqlens max_seqlen"),
    ],
)
def test_both_orders_of_arguments(name, first):
    function = getattr(compat, f"flash_attn_{name}func")
    rest = "dropout_p softmax_scale causal return_attn_probs window_size softcap deterministic alibi_slopes"
    rest += " block_table" if name == "varlen_" else ""
    assert list(inspect.signature(function).parameters) == f"{first} {rest}".split()
    qkv = torch.stack(inputs("cpu", 12), 2)
    qkv = qkv[0] if "varlen" in name else qkv
    tensors = {"qkv": qkv, "kv": qkv[..., 1:, :, :], **dict(zip("qkv", qkv.unbind(-3), strict=True))}
    args = [tensors.get(key, torch.tensor([0, 5, 12]) if "cu_" in key else 7) for key in first.split()]
    options = {"softmax_scale": 0.2, "window_size": (2, 1), "softcap": 3.0, "return_attn_probs": True}
    expected = function(*args, **options)
    assert_same(function(*args, 0.0, 0.2, False, True, window_size=(2, 1), softcap=3.0), expected)
    assert_same(function(*args, 0.0, 0.2, False, (2, 1), 3.0, None, True, True), expected)
    assert_same(function(*args, 0.0, 0.2, False, [2, 1], softcap=3.0, return_attn_probs=True), expected)
    assert not torch.equal(function(*args, 0.0, 0.2, False, (2, 1)), expected[0])


@pytest.mark.parametrize("packed", [False, True])
def test_autocast(packed):
    call = varlen([0, 9, 40], [0, 9, 40], ANYWHERE) if packed else flash_attn_func
    q, k, v = grouped(ANYWHERE, 40)
    with torch.autocast(ANYWHERE, torch.half):
        out = call(q.float(), k.float(), v)
    assert torch.equal(out, call(q, k, v))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_fullgraph_at_several_lengths(dynamic):
    def model(q, k, v, cu, longest):
        out, lse, probs = flash_attn_varlen_func(q[0], k[0], v[0], cu, cu, longest, longest, 0.3, None, True, True)
        return flash_attn_func(q, k, v, 0.0, None, False, (7, 2)) + out + lse.T[..., None].half() + probs.mean()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for index, cu in enumerate([[0, 9, 40], [0, 5, 20, 57], [0, 30, 31, 32, 70]]):
        tensors = grouped(ANYWHERE, cu[-1])
        packing = {"cu": torch.tensor(cu, device=ANYWHERE), "longest": cu[-1] - cu[-2]}
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_same(*(results(seeded(partial(call, **packing)), tensors) for call in (compiled, model)))


@pytest.mark.slow
def test_inductor_replays_dropout_in_the_backward_pass():
    torch.compiler.reset()
    q, k, _ = inputs(ANYWHERE, 64, heads=1)
    v = torch.eye(64).to(q)[None, :, None].requires_grad_()
    compiled = torch.compile(flash_attn_func, fullgraph=True)
    out = compiled(q * 0, k, v, 0.5)
    assert not torch.equal(compiled(q * 0, k, v, 0.5), out)
    assert torch.equal(torch.autograd.grad(out, v, v.detach())[0], out.transpose(1, 3))


CU = torch.tensor([0, 4, 10])


def with_bounds(*packing):
    return lambda q, k, v: flash_attn_varlen_func(q[0], k[0], v[0], *packing)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(flash_attn_func, alibi_slopes=torch.ones(2)), ValueError, "alibi_slopes must be None"),
        (partial(flash_attn_func, dropout_p=1), ValueError, "dropout_p must be at least 0 and below 1, got 1"),
        (partial(flash_attn_func, dropout_p=None), TypeError, "dropout_p must be a number"),
        (partial(flash_attn_func, softmax_scale=torch.inf), ValueError, "softmax_scale must be finite"),
        (partial(flash_attn_func, softcap=torch.nan), ValueError, "softcap must be finite"),
        (partial(flash_attn_func, window_size=5), TypeError, "window_size must be two integers"),
        (partial(flash_attn_func, window_size=(1.5, 2)), TypeError, "window_size must be two integers"),
        (partial(flash_attn_func, causal="no"), TypeError, "causal must be True or False"),
        (lambda *x: flash_attn_func(*x, 0.0, None, True, 5), TypeError, "return_attn_probs must be True or False"),
        (lambda *x: flash_attn_func(*x, 0.0, None, True, (1, 1), window_size=(1, 1)), TypeError, "window_size is"),
        (lambda *x: flash_attn_func(*x, 0.0, None, True, (1, 1), *[None] * 5), TypeError, "may follow causal, got 6"),
        (lambda q, k, v: flash_attn_func(q, k, v.float()), TypeError, "v must have q's dtype"),
        (lambda q, k, v: compat.flash_attn_qkvpacked_func(q), ValueError, r"qkv must .* \[B, S, 3, H, D\]"),
        (lambda *x: compat.flash_attn_kvpacked_func(x[0], torch.stack(x, 2)), ValueError, r"kv must .* \[B, S, 2,"),
        (lambda *x: flash_attn_varlen_func(*x, CU, CU, 6, 6), ValueError, r"q must have the shape \[total, H, D\]"),
        (with_bounds(CU, CU[:2], 6, 6), ValueError, "cu_seqlens_k must hold as many bounds as cu_seqlens_q, 3, got 2"),
        (with_bounds(CU.float(), CU, 6, 6), TypeError, "cu_seqlens_q must be int32 or int64"),
        (with_bounds(CU, [0, 4, 10], 6, 6), TypeError, "cu_seqlens_k must be a tensor"),
        (with_bounds(CU, CU.to("meta"), 6, 6), ValueError, "cu_seqlens_k must be on q's device"),
        (with_bounds(CU, CU, 6, 0.1), TypeError, "max_seqlen_k must be an integer"),
        (with_bounds(CU, CU, -1, 6), ValueError, "max_seqlen_q must be at least 0"),
    ],
)
def test_wrong_input(call, error, message):
    with pytest.raises(error, match=message):
        call(*inputs("cpu", 10))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    ("keys", "options"),
    [(1500, {"causal": True}), (1100, {"causal": True}), (1700, {"window_size": (500, 300)}), (1700, {"softcap": 3.0})],
    ids=["causal", "causal-few-keys", "window", "softcap"],
)
def test_bf16_over_long_walks(kernel_device, size, keys, options):
    check(inputs(kernel_device, 1500, keys, batch=2, heads=4, key_heads=2, size=size, dtype=torch.bfloat16), **options)


@pytest.mark.gpu
def test_bf16_over_long_packed_walks(kernel_device):
    tensors = grouped(kernel_device, 1500, 1700, size=128, dtype=torch.bfloat16)
    check_packed(tensors, [0, 701, 702, 1500], [0, 555, 700, 1700], causal=True)


@pytest.mark.gpu
def test_more_sequences_than_a_launch_grid_is_high():
    cu = torch.arange(0, 2 * 65_536 + 1, 2, device="cuda")

    def packed(q, k, v):
        return flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), cu, cu, 2, 2).view(q.shape)

    assert_matches(packed, oracle.attention, grouped("cuda", 2, batch=65_536))


@pytest.mark.gpu
def test_no_host_sync():
    q, k, v = (x[0].requires_grad_() for x in grouped("cuda", 200))
    cu = torch.tensor([0, 30, 200], device="cuda")
    with no_host_sync():
        flash_attn_varlen_func(q, k, v, cu, cu, cu.diff().max(), 170, **DROPOUT).sum().backward()
        flash_attn_varlen_func(q, k, v, cu, cu, 170, 170, **DROPOUT, return_attn_probs=True)
    assert q.grad.isfinite().all()


@pytest.mark.gpu
def test_graph_replay_draws_new_dropout():
    tensors = grouped("cuda", 64)
    flash_attn_func(*tensors, 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn_func(*tensors, 0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all() and not torch.equal(out, first)
