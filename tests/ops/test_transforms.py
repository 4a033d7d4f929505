"""Every entry point gives the right answer or a refusal under each of PyTorch's transforms."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import vidattn
from tests.helpers import oracle
from tests.helpers.any_variant import used_keys
from tests.helpers.oracle import ANYWHERE, inputs
from tests.helpers.transforms import (
    BOUNDS,
    CHUNK,
    CONFIGS,
    FORWARD_MODE,
    GRID,
    LENGTH,
    SECOND_ORDER,
    assert_same,
    dual,
    heads_first,
    loss_of,
)
from vidattn import compat
from vidattn.variants.registry import VARIANTS

pytestmark = pytest.mark.filterwarnings(
    "ignore:softpick", "ignore:There is a performance drop", "ignore:.*torch.jit.script"
)


def variant(config):
    layer = vidattn.build(config)
    return lambda q, k, v: layer(q, k, v, grid=GRID, key_mask=torch.arange(LENGTH, device=q.device)[None] % 7 > 0)


def trained(config):
    layer = vidattn.build(config).to(ANYWHERE).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.fill_(0.01)
    gated = config["type"] == "vsa"
    return lambda q, k, v: layer(q, k, v, grid=GRID, **{"hidden_states": q[:, :, 0]} if gated else {})


def bounds(q):
    return torch.tensor(BOUNDS, device=q.device)


def pattern(q, k, v):
    keep = torch.eye(3, dtype=torch.bool, device=q.device)[None, None]
    return vidattn.attention(q, k, v, pattern=vidattn.BlockPattern.from_mask(keep, 32))


def fsa(q, k, v):
    chosen = q.new_zeros((k.shape[2], LENGTH, 1), dtype=torch.int32)
    return compat.FSA_topk_sparse_attention(q[0], k[0], v[0], chosen, 16, bounds(q))[None]


def varlen(q, k, v):
    return compat.flash_attn_varlen_func(q[0], k[0], v[0], bounds(q), bounds(q), 40, 40)[None]


# One call for each op, and then the other ways to reach them.
OPS = {name: variant(CONFIGS[name]) for name in ("bsa", "cluster", "radial", "tile", "topk")} | {
    "attention": vidattn.attention,
    "pattern": pattern,
    "fsa": fsa,
}
CALLS = OPS | {
    **{name: variant(CONFIGS[name]) for name in ("softpick", "fill", "correction")},
    **{name: trained(CONFIGS[name]) for name in ("nabla", "sla", "vsa")},
    "flash": partial(compat.flash_attn_func, causal=True),
    "kvpacked": lambda q, *kv: compat.flash_attn_kvpacked_func(q, torch.stack(kv, 2)),
    "qkvpacked": lambda *qkv: compat.flash_attn_qkvpacked_func(torch.stack(qkv, 2)),
    "varlen": varlen,
    "varlen kvpacked": lambda q, *kv: compat.flash_attn_varlen_kvpacked_func(
        q[0], torch.stack(kv, 2)[0], bounds(q), bounds(q), 40, 40
    )[None],
    "varlen qkvpacked": lambda *x: compat.flash_attn_varlen_qkvpacked_func(torch.stack(x, 2)[0], bounds(x[0]), 40)[
        None
    ],
    "longcat": heads_first(compat.flash_attn_bsa, 16, 16, 0.5, None, None),
    "longcat 3d": heads_first(compat.flash_attn_bsa_3d, (2, 5, 7), (2, 5, 7), 0.5, None, CHUNK, CHUNK),
    "parallel softpick": compat.parallel_softpick_attn,
}
each_op = pytest.mark.parametrize("call", OPS.values(), ids=OPS)
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
small = partial(inputs, queries=LENGTH, heads=1, size=16, dtype=torch.float32)


def plain_grads(loss, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(loss(*leaves), leaves)


def test_every_variant_has_a_case():
    assert VARIANTS.keys() - {"dense"} <= CALLS.keys()


@each_op
def test_vjp_equals_the_oracle(device, call):
    tensors = small(device)
    reference = partial(oracle.attention, allowed=used_keys(call, *tensors[:2]))
    out, pull_back = func.vjp(call, *tensors)
    exact, exact_pull_back = func.vjp(reference, *(x.double() for x in tensors))
    found, expected = (out, *pull_back(tensors[0])), (exact, *exact_pull_back(tensors[0].double()))
    assert_same((x.double() for x in found), expected)


GRADIENTS = {
    "grad": lambda loss: func.grad(loss, (0, 1, 2)),
    "jacrev": lambda loss: func.jacrev(loss, (0, 1, 2)),
    "grad of functionalize": lambda loss: func.grad(func.functionalize(loss), (0, 1, 2)),
    "functionalize of grad": lambda loss: func.functionalize(func.grad(loss, (0, 1, 2))),
    "vectorized jacobian": lambda loss: lambda *x: functional.jacobian(loss, x, vectorize=True),
}


@pytest.mark.parametrize("call", [*CALLS.values(), variant({"type": "dense"})], ids=[*CALLS, "dense"])
def test_reverse_mode_equals_backward(call):
    tensors, loss = small(ANYWHERE), loss_of(call)
    expected = plain_grads(loss, tensors)
    for transform in GRADIENTS.values():
        assert_same(transform(loss)(*tensors), expected)


def check_vmap(call, device):
    """q is mapped over a middle dimension, v over the first, and k is shared."""
    (q, k, v), loss, dims = small(device), loss_of(call), (2, None, 0)
    slices = [(q, k, v), (q.flip(1), k, 2 * v)]
    stacked = torch.stack([q, q.flip(1)], 2), k, torch.stack([v, 2 * v])
    grads = func.vmap(func.grad(loss, (0, 1, 2)), dims)(*stacked)
    expected = [torch.stack(parts) for parts in zip(*(plain_grads(loss, x) for x in slices), strict=True)]
    assert_same(grads, expected)
    return stacked, dims, slices, expected


@each_call
def test_vmap_equals_a_loop(call):
    stacked, dims, slices, (q_grads, k_grads, v_grads) = check_vmap(call, ANYWHERE)
    mapped = func.vmap(call, dims)
    assert_same(mapped(*stacked), [call(*x) for x in slices])
    expected = q_grads.movedim(0, 2), k_grads.sum(0), v_grads
    assert_same(func.grad(loss_of(mapped), (0, 1, 2))(*stacked), expected)
    assert_same(plain_grads(loss_of(mapped), stacked), expected)


@pytest.mark.parametrize("name", ["bsa", "attention"])
def test_vmap_of_grad_on_the_kernels(kernel_device, name):
    check_vmap(CALLS[name], kernel_device)


def of_one(call, tensors, position):
    return lambda x: call(*tensors[:position], x, *tensors[position + 1 :])


@each_call
def test_forward_mode_is_refused(call):
    tensors = small(ANYWHERE)
    for index, transform in enumerate(FORWARD_MODE.values()):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            transform(of_one(call, tensors, index % 3), tensors[index % 3])


@each_op
@pytest.mark.parametrize("position", range(3))
def test_a_tangent_of_any_input_is_refused(device, call, position):
    tensors = small(device)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        dual(of_one(call, tensors, position), tensors[position])


@each_call
def test_a_second_derivative_is_refused(call):
    tensors = small(ANYWHERE)
    for index, transform in enumerate(SECOND_ORDER.values()):
        with pytest.raises(RuntimeError, match="differentiated only once"):
            transform(of_one(call, tensors, index % 3), tensors[index % 3])


def test_a_tangent_that_passes_attention_by_is_right():
    tensors = small(ANYWHERE)
    gain = tensors[0].new_ones(())
    _, tangent = func.jvp(lambda gain: gain * CALLS["bsa"](*tensors), (gain,), (gain,))
    assert_same([tangent], [CALLS["bsa"](*tensors)])


@pytest.mark.parametrize("transform", (FORWARD_MODE | SECOND_ORDER).values(), ids=FORWARD_MODE | SECOND_ORDER)
def test_dense_has_every_derivative_on_the_math_back_end(transform):
    q, k, v = small(ANYWHERE, queries=9)
    with sdpa_kernel(SDPBackend.MATH):
        found = transform(partial(vidattn.build({"type": "dense"}), k=k, v=v), q)
    expected = transform(partial(oracle.attention, k=k.double(), v=v.double()), q.double())
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5, check_dtype=False)


@pytest.mark.parametrize("setting", [{"precision": "8bit"}, {"reuse": 2}], ids=["8bit", "reuse"])
def test_settings_for_inference_refuse_every_derivative(setting):
    call, tensors = variant({"type": "cluster", **setting}), small("cpu")
    stacked = [x[None] for x in tensors]
    for differentiated, given in ((call, tensors), (func.functionalize(call), tensors), (func.vmap(call), stacked)):
        with pytest.raises(ValueError, match="is for inference"):
            func.grad(loss_of(differentiated))(*given)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        dual(of_one(call, tensors, 0), tensors[0])


def test_reuse_refuses_vmap():
    with pytest.raises(RuntimeError, match="cannot run under vmap"):
        func.vmap(variant({"type": "cluster", "reuse": 2}))(*(x[None] for x in small("cpu")))


def test_dropout_follows_the_randomness_of_vmap():
    twice = [torch.stack([x, x]) for x in small(ANYWHERE)]
    call = partial(compat.flash_attn_func, dropout_p=0.5)
    assert torch.equal(*func.vmap(call, randomness="same")(*twice))
    assert not torch.equal(*func.vmap(call, randomness="different")(*twice))


def test_per_sample_gradients_of_a_layer():
    layer, x = vidattn.SelfAttention(16, 1, CONFIGS["bsa"]).to(ANYWHERE), torch.cat(small(ANYWHERE))[:, None, :, 0]
    weights = dict(layer.named_parameters())

    def loss(weights, x):
        return func.functional_call(layer, weights, (x, GRID)).square().sum()

    found = func.vmap(func.grad(loss), (None, 0))(weights, x)
    for index, sample in enumerate(x):
        assert_same(
            (grad[index] for grad in found.values()), torch.autograd.grad(loss(weights, sample), weights.values())
        )


@pytest.mark.slow
@pytest.mark.parametrize("call", [CALLS["bsa"], variant({"type": "dense"})], ids=["bsa", "dense"])
def test_transforms_compile_whole(call):
    torch.compiler.reset()
    tensors = [x[None] for x in small(ANYWHERE)]
    per_sample = func.vmap(func.grad(loss_of(call), (0, 1, 2)))
    assert_same(torch.compile(per_sample, fullgraph=True, backend="aot_eager")(*tensors), per_sample(*tensors))


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True])
def test_compiling_does_not_hide_a_tangent(inside):
    torch.compiler.reset()
    tensors, compile_ = small(ANYWHERE), partial(torch.compile, backend="aot_eager")
    call = of_one(CALLS["bsa"], tensors, 0)
    for transform in (FORWARD_MODE["jvp"], dual):
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            compile_(transform)(call, tensors[0]) if inside else transform(compile_(call), tensors[0])
