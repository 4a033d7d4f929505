"""q's and k's norm and RoPE in one kernel: against fp64, against the installed processors, and where it stays off."""

import contextlib
import pkgutil
from dataclasses import dataclass
from functools import partial, wraps

import accelerate
import peft
import pytest
import torch
from diffusers.models.transformers import transformer_wan
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.diffusers.probes import SPARSE, run, video
from tests.helpers import tiny_models
from tests.helpers.tiny_pipelines import PIPELINES, generate
from vidattn.config.rules import load
from vidattn.core.norm_rope import Norm, Rope
from vidattn.core.records import map_leaves
from vidattn.diffusers.forward import fused
from vidattn.diffusers.models.families import attention_layers
from vidattn.diffusers.models.ropes import PROCESSORS
from vidattn.ops.norm_rope import norm_rope


@pytest.fixture
def calls(kernel_device, monkeypatch):
    """Counts the kernel's calls."""
    seen = []
    monkeypatch.setattr(fused, "norm_rope", lambda *arguments: seen.append(1) or norm_rope(*arguments))
    return seen


def expected(x, norm, rope):
    rows = x.flatten(2) if len(norm.weight) > x.shape[3] else x
    weight = norm.weight.to(x.dtype)
    if norm.bias is None:
        out = F.rms_norm(rows, weight.shape, weight, norm.eps).view(x.shape)
    else:
        out = F.layer_norm(rows, weight.shape, weight, norm.bias.to(x.dtype), norm.eps).view(x.shape)
    if rope is None:
        return out
    wide, (tokens, _, pairs) = torch.promote_types(x.dtype, torch.float32), rope.cos.shape[-3:]
    video = out[:, -tokens:] if rope.at_end else out[:, :tokens]
    first, second = video[..., : 2 * pairs].chunk(2, 3) if rope.split else (video[..., ::2], video[..., 1::2])
    points, angles = torch.complex(first.to(wide), second.to(wide)), (rope[:2], rope.second or rope[:2])
    turned = [points * torch.complex(cos.to(wide), sin.to(wide)) for cos, sin in angles]
    first[:], second[:] = turned[0].real, turned[1].imag
    return out


@st.composite
def kernel_calls(draw):
    """Returns what makes x, a norm and angles, on a device and in a dtype."""
    heads, size = draw(st.sampled_from([(1, 2), (3, 24), (12, 128), (40, 128), (30, 64)]))
    batch, tokens, text = draw(st.integers(1, 2)), draw(st.integers(1, 4)), draw(st.integers(0, 2))
    is_packed, across_heads, has_bias, by_head, by_sample, at_end, by_channel = (draw(st.booleans()) for _ in range(7))
    pairing = draw(st.sampled_from(["neighbours", "halves", "halves of a part", None]))
    pairs = max(1, 3 * size // 8) if pairing == "halves of a part" else size // 2

    def make(device, dtype):
        random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        x = (30 * random(batch, tokens + text, 3, heads, size) + 5).to(device, dtype)[:, :, 1]
        weight, bias = random(2, size * (heads if across_heads else 1)).to(x)
        angles = 9 * random(*[batch] * by_sample, tokens, heads if by_head else 1, pairs).to(device, torch.float64)
        second = ((angles + 1).cos(), (angles + 1).sin()) if by_channel else None
        rope = pairing and Rope(angles.cos(), angles.sin(), pairing != "neighbours", at_end, second)
        return x if is_packed else x.contiguous(), Norm(weight, bias if has_bias else None, 1e-6), rope

    return make


@settings(max_examples=30)
@given(kernel_calls())
@pytest.mark.parametrize("dtype", [torch.float32, torch.half, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_the_kernel_errs_no_more_than_pytorch(kernel_device, poison, dtype, make):
    x, norm, rope = make(kernel_device, dtype)
    exact = expected(x.double(), norm, rope)
    assert (norm_rope(x, norm, rope) - exact).abs().max() <= 2 * (expected(x, norm, rope) - exact).abs().max() + 1e-6


def with_own_angles(model):
    """Adds noise to every input of each layer, so that a pair's two channels no longer share an angle."""

    def noisy(x):
        if not isinstance(x, torch.Tensor) or not x.is_floating_point():
            return x
        return x + torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x) / 3

    def hook(layer, args, kwargs):
        return map_leaves(noisy, args), {name: map_leaves(noisy, x) for name, x in kwargs.items()}

    for _, layer in attention_layers(model):
        layer.register_forward_pre_hook(hook, with_kwargs=True)


CHANGES = {
    "own angles": with_own_angles,
    "plain": lambda model: None,
    "fused projections": lambda model: model.fuse_qkv_projections(),
    "lora": lambda model: model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)),
}
LTX_23 = dict(rope_type="split", gated_attn=True, perturbed_attn=True)
MODELS = tiny_models.MODELS | {"ltx_23": partial(tiny_models.ltx_2, **LTX_23)}


def with_unlike_norms(name):
    """A new norm's weights are all 1, which would hide a mix-up of channels, or of q and k."""
    model, inputs = MODELS[name]()
    generator = torch.Generator().manual_seed(0)
    for _, layer in attention_layers(model):
        for key, parameter in layer.named_parameters():
            if "norm" in key:
                parameter.data += torch.randn(parameter.shape, generator=generator).to(parameter) / 3
    return model, inputs


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((name, "plain") for name in MODELS if name != "allegro"),  # It has no norms.
        *((name, "fused projections") for name in ("wan", "cogvideox", "minimax_h3")),
        *((name, "own angles") for name in ("wan", "helios", "cogvideox", "ltx", "minimax_h3", "kandinsky_s2v")),
        ("wan", "lora"),
    ],
)
def test_it_gives_what_the_installed_processor_does(calls, name, change):
    model, inputs = with_unlike_norms(name)
    CHANGES[change](model)
    stock = run(model, inputs)
    vidattn.apply(model, {"attention": "dense", "fuse_norm_rope": True})
    # Kandinsky 5's own RoPE rounds to bf16 in any dtype.
    torch.testing.assert_close(run(model, inputs), stock, atol=2e-3 if name == "kandinsky_5" else 2e-5, rtol=0)
    assert len(calls) == 2 * len(attention_layers(model))


@pytest.mark.parametrize("dtype", [torch.half, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kept_in_fp32", [False, True])
def test_the_norm_of_kandinsky_gets_the_eps_and_dtype_of_pytorch(kernel_device, dtype, kept_in_fp32):
    module = torch.nn.RMSNorm(32).to(kernel_device, torch.float32 if kept_in_fp32 else dtype)
    x = torch.full((1, 1, 1, 32), 1e-3).to(kernel_device, dtype)
    torch.testing.assert_close(norm_rope(x, fused._stock_norm(module, x), None), module(x))


def test_every_listed_processor_is_run():
    models = [build()[0] for build in MODELS.values()]
    found = {type(layer.processor).__name__ for model in models for _, layer in attention_layers(model)}
    assert PROCESSORS.keys() - found == {"FusedCogVideoXAttnProcessor2_0"}  # Fusing the projections brings that one.


def test_a_variant_gets_the_same_q_and_k(calls):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, SPARSE)
    apart = run(model, inputs)
    vidattn.apply(model, {"attention": SPARSE, "fuse_norm_rope": "yes"})
    torch.testing.assert_close(run(model, inputs), apart, atol=2e-5, rtol=0)
    assert len(calls) == 4


def test_the_default_fuses_in_a_short_video_and_dense_stays_stock(calls):
    pipe, arguments = PIPELINES["wan"]()
    stock = generate(pipe, arguments)
    for config in ("dense", {"preset": "auto", "fuse_norm_rope": False}):
        vidattn.apply(pipe, config)
        assert torch.equal(generate(pipe, arguments), stock) and not calls
    vidattn.apply(pipe)
    torch.testing.assert_close(generate(pipe, arguments), stock, atol=1e-3, rtol=0)
    assert len(calls) == 32 and all(load(name).fuse_norm_rope for name in ("fast", "bounded", "wan"))


class Doubled(transformer_wan.WanAttnProcessor):
    def __call__(self, *arguments):
        return 2 * super().__call__(*arguments)


class OtherNorm(torch.nn.RMSNorm):
    pass


def in_each_layer(change):
    return lambda model: [change(block.attn1) for block in model.blocks] and None


OFF = {
    "a hook on a norm": in_each_layer(lambda attn: attn.norm_k.register_forward_hook(lambda *given: 2 * given[2])),
    "a pre-hook": in_each_layer(lambda attn: attn.norm_q.register_forward_pre_hook(lambda _, given: -given[0])),
    "a global hook": lambda model: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    "another norm": in_each_layer(lambda attn: setattr(attn.norm_q, "__class__", OtherNorm)),
    "another processor": in_each_layer(lambda attn: attn.set_processor(Doubled())),
    "offload": lambda model: accelerate.cpu_offload(model, model.device) and None,
    "autocast": lambda model: torch.autocast(model.device.type, torch.bfloat16),
}


@pytest.mark.parametrize("reason", OFF)
def test_the_stock_code_runs_where_the_kernel_would_bypass_something(calls, reason):
    model, inputs = tiny_models.wan()
    with OFF[reason](model) or contextlib.nullcontext():
        stock = run(model, inputs)
        vidattn.apply(model, {"attention": "dense", "fuse_norm_rope": True})
        assert torch.equal(run(model, inputs), stock) and not calls


@dataclass
class Twice:
    """It has no source code and no hash."""

    original: object

    def __call__(self, *args, **kwargs):
        return 2 * self.original(*args, **kwargs)


def wrapped_twice(original):
    return wraps(original)(lambda *args, **kwargs: 2 * original(*args, **kwargs))


@pytest.mark.parametrize(
    ("name", "path", "patch"),
    [
        ("hunyuan_15", "diffusers.models.embeddings.apply_rotary_emb", wrapped_twice),
        ("hunyuan_15", "diffusers.models.embeddings.apply_rotary_emb", Twice),
        ("hunyuan_15", "diffusers.models.normalization.RMSNorm.forward", wrapped_twice),
        ("ltx", "diffusers.models.transformers.transformer_ltx.apply_rotary_emb", wrapped_twice),
        ("ltx_23", "diffusers.models.transformers.transformer_ltx2.apply_split_rotary_emb", wrapped_twice),
        ("wan", "torch.nn.functional.rms_norm", wrapped_twice),
        ("cogvideox", "torch.nn.functional.layer_norm", Twice),
    ],
)
def test_a_patched_function_still_runs(calls, monkeypatch, name, path, patch):
    monkeypatch.setattr(path, patch(pkgutil.resolve_name(path)))
    model, inputs = MODELS[name]()
    vidattn.apply(model, "dense")
    patched = run(model, inputs)
    vidattn.apply(model, {"attention": "dense", "fuse_norm_rope": True})
    assert torch.equal(run(model, inputs), patched) and not calls


@torch.no_grad()
def test_a_tangent_of_a_weight_reaches_the_result(calls):
    (model, inputs), key = tiny_models.wan(), "blocks.0.attn1.to_q.weight"

    def tangent():
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            dual = forward_ad.make_dual(weight := model.get_parameter(key).detach(), weight.flip(0))
            return forward_ad.unpack_dual(torch.func.functional_call(model, {key: dual}, (), inputs)[0]).tangent

    stock = tangent()
    vidattn.apply(model, {"attention": "dense", "fuse_norm_rope": True})
    torch.testing.assert_close(tangent(), stock)
    assert stock.any() and not calls


def test_training_checkpoints_and_compiled_code_run_the_stock_code(calls):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, {"attention": "dense", "fuse_norm_rope": True})
    video(model, inputs).sum().backward()
    latents = inputs["hidden_states"].requires_grad_()
    checkpoint(lambda x: video(model, inputs | {"hidden_states": x}), latents, use_reentrant=True).sum().backward()
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert run(model, inputs).isfinite().all() and not calls


def test_a_wrong_value_of_the_key_is_named():
    with pytest.raises(vidattn.ConfigError, match="fuse_norm_rope: expected true or false, got 2"):
        load({"attention": "dense", "fuse_norm_rope": 2})
