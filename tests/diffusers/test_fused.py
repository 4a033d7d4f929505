"""q's and k's norm and RoPE in one kernel: against fp64, against the installed processors, and where it stays off."""

import contextlib

import accelerate
import peft
import pytest
import torch
from diffusers.models.transformers import transformer_wan
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.diffusers.probes import SPARSE, run, video
from tests.helpers import tiny_models
from tests.helpers.tiny_pipelines import PIPELINES, generate
from vidattn.config.rules import load
from vidattn.diffusers.forward import fused
from vidattn.ops.norm_rope import norm_rope


@pytest.fixture
def calls(kernel_device, monkeypatch):
    """Counts the kernel's calls."""
    seen = []
    monkeypatch.setattr(fused, "norm_rope", lambda *arguments: seen.append(1) or norm_rope(*arguments))
    return seen


def expected(x, weight, angles):
    normed = torch.nn.functional.rms_norm(x.flatten(2), weight.shape, weight, 1e-6).view(*x.shape[:3], -1, 2)
    wide = torch.promote_types(x.dtype, torch.float32)
    turned = torch.view_as_complex(normed.to(wide)) * torch.polar(torch.ones_like(angles), angles).to(wide.to_complex())
    return torch.view_as_real(turned).flatten(3).to(x.dtype)


@settings(max_examples=8)
@given(st.integers(1, 2), st.integers(1, 9), st.sampled_from([(1, 2), (3, 24), (12, 128), (40, 128)]), st.booleans())
@pytest.mark.parametrize("dtype", [torch.float32, torch.half, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_the_kernel_errs_no_more_than_pytorch(kernel_device, poison, dtype, batch, tokens, heads, is_packed):
    generator = torch.Generator().manual_seed(0)
    packed = (30 * torch.randn(batch, tokens, 3, *heads, generator=generator)).to(kernel_device, dtype)
    inputs = tuple(x if is_packed else x.contiguous() for x in packed.unbind(2)[:2])
    weights = tuple(torch.randn(2, heads[0] * heads[1], generator=generator).to(packed))
    angles = 9 * torch.randn(1, tokens, 1, heads[1] // 2, generator=generator).to(kernel_device, torch.float64)
    cos, sin = (x.repeat_interleave(2, 3) for x in (angles.cos(), angles.sin()))
    for found, x, weight in zip(norm_rope(inputs, weights, cos, sin, 1e-6), inputs, weights, strict=True):
        exact = expected(x.double(), weight.double(), angles)
        assert (found - exact).abs().max() <= 2 * (expected(x, weight, angles) - exact).abs().max() + 1e-6


CHANGES = {
    "plain": lambda model: None,
    "fused projections": lambda model: model.fuse_qkv_projections(),
    "lora": lambda model: model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)),
}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((name, "plain") for name in ("wan_vace", "wan_animate", "chronoedit", "skyreels")),
        *(("wan", x) for x in CHANGES),
    ],
)
def test_it_gives_what_the_installed_processor_does(calls, name, change):
    model, inputs = tiny_models.MODELS[name]()
    CHANGES[change](model)
    stock = run(model, inputs)
    vidattn.apply(model, {"attention": "dense", "fuse_norm_rope": True})
    torch.testing.assert_close(run(model, inputs), stock, atol=2e-5, rtol=0)
    assert len(calls) >= 2


def test_a_variant_gets_the_same_q_and_k(calls):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, SPARSE)
    apart = run(model, inputs)
    vidattn.apply(model, {"attention": SPARSE, "fuse_norm_rope": "yes"})
    torch.testing.assert_close(run(model, inputs), apart, atol=2e-5, rtol=0)
    assert len(calls) == 2


def test_the_default_fuses_in_a_short_video_and_dense_stays_stock(calls):
    pipe, arguments = PIPELINES["wan"]()
    stock = generate(pipe, arguments)
    for config in ("dense", {"preset": "auto", "fuse_norm_rope": False}):
        vidattn.apply(pipe, config)
        assert torch.equal(generate(pipe, arguments), stock) and not calls
    vidattn.apply(pipe)
    torch.testing.assert_close(generate(pipe, arguments), stock, atol=1e-3, rtol=0)
    assert len(calls) == 16 and all(load(name).fuse_norm_rope for name in ("fast", "bounded", "wan"))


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
