"""Wrappers around the transformer, other code that intercepts SDPA, and the back end that the user chose."""

import copy

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.hooks import HookRegistry
from diffusers.hooks.layer_skip import AttentionProcessorSkipHook
from diffusers.models import attention_dispatch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import vidattn
from tests.diffusers.probes import BY_STEP, GUIDED, SPARSE, as_short_default, fingerprint, marking, recording, run, tags
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.tiny_pipelines import generate
from vidattn.config.rules import load

SDPA = F.scaled_dot_product_attention


def _peft(model):
    with torch.random.fork_rng(devices=[]):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["to_q"]))


class _Proxy:
    """A wrapper that is no module, and passes every attribute on."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __call__(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class _Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.parts = nn.ModuleDict({"inner": inner})

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "parts" else getattr(self.parts["inner"], name)

    def forward(self, *args, **kwargs):
        return self.parts["inner"].forward(*args, **kwargs)


@pytest.mark.parametrize("wrap", [_peft, _Proxy, _Holder, lambda model: _Holder(_peft(model))])
def test_apply_and_remove_reach_through_a_wrapper(wrap):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    stock = generate(pipe, arguments)
    vidattn.apply(pipe, recording("a"))
    vars(pipe)["transformer"] = wrap(pipe.transformer)
    generate(pipe, arguments)
    assert tags() == "a" * 16
    vidattn.remove(pipe)
    assert torch.equal(generate(pipe, arguments), stock)
    assert tags() == ""
    vidattn.apply(pipe, BY_STEP)
    generate(pipe, arguments)
    assert tags() == GUIDED
    vidattn.set_step(pipe.transformer, 5, 8)
    run(pipe.transformer, tiny_models.wan()[1])
    assert tags() == "5"


def test_a_forward_can_be_put_aside_and_bound_again_as_cache_dit_does():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, SPARSE)
    expected, original = run(model, inputs), model.forward
    model.forward = lambda *args, **kwargs: original(*args, **kwargs)
    model.forward = original.__get__(model)
    assert torch.equal(run(model, inputs), expected) and torch.equal(run(model.forward, inputs), expected)
    vidattn.remove(model)
    assert "forward" not in vars(model)


def test_a_module_with_two_transformers_is_refused():
    both = nn.ModuleList([tiny_models.wan()[0], tiny_models.wan()[0]])
    before = fingerprint(both)
    with pytest.raises(ValueError, match="holds 2 transformers"):
        vidattn.apply(both, "dense")
    assert fingerprint(both) == before


@pytest.mark.parametrize("config", ["dense", SPARSE])
@pytest.mark.parametrize("name", ["wan", "cogvideox", "hunyuan_15"])
def test_sdpa_replaced_by_a_pass_through(name, config, monkeypatch):
    (model, inputs), calls = tiny_models.MODELS[name](), []
    vidattn.apply(model, config)
    expected = run(model, inputs)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or SDPA(*a, **k))
    with vidattn.record() as recorded:
        torch.testing.assert_close(run(model, inputs), expected)
    assert len(recorded) >= 2
    seen = len(calls)
    vidattn.remove(model)
    run(model, inputs)
    assert seen == len(calls) - seen


def test_a_replacement_that_never_calls_sdpa_serves_dense_and_is_an_error_for_others(monkeypatch):
    model, inputs = tiny_models.wan()
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, key, value, **_: query)
    stock = run(model, inputs)
    vidattn.apply(model, "dense")
    assert torch.equal(run(model, inputs), stock)
    vidattn.apply(model, SPARSE)
    with pytest.raises(RuntimeError, match="never called scaled_dot_product_attention"):
        run(model, inputs)


class _DoubleValues(TorchFunctionMode):
    """Doubles v in self-attention."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is SDPA and "value" in kwargs and kwargs["key"].shape == kwargs["query"].shape:
            kwargs = kwargs | dict(value=2 * kwargs["value"])
        return torch.unflatten(*args, **kwargs) if func is torch.Tensor.unflatten else func(*args, **kwargs)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_outer_mode_and_the_variant_both_take_effect(compiled):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, marking(1))
    expected = run(model, inputs)
    vidattn.apply(model, marking(0.5))
    assert not torch.allclose(run(model, inputs), expected)
    if compiled:
        torch.compiler.reset()
        model.compile_repeated_blocks(backend="eager")
    with _DoubleValues():
        torch.testing.assert_close(run(model, inputs), expected)


def test_diffusers_layer_skip_takes_effect_in_its_layer_alone():
    model, inputs = tiny_models.wan()
    skip = AttentionProcessorSkipHook(None, skip_attention_scores=True)
    HookRegistry.check_if_exists_or_initialize(model.blocks[0].attn1).register_hook(skip, "skip")
    stock = run(model, inputs)
    vidattn.apply(model, recording("a"))
    assert torch.equal(run(model, inputs), stock)
    assert tags() == "a"


@pytest.fixture
def math_calls(monkeypatch):
    """Lists the self-attention calls that reach diffusers' back end `_native_math`."""
    registry, name = attention_dispatch._AttentionBackendRegistry, diffusers.AttentionBackendName._NATIVE_MATH
    backend, calls = registry._backends[name], []

    def counting(query, key, **options):
        calls.extend([1] * (query.shape == key.shape))
        return backend(query=query, key=key, **options)

    monkeypatch.setitem(registry._backends, name, counting)
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)  # Choosing one for a model sets this.
    return calls


@pytest.mark.parametrize("how", ["before", "after", "context"])
def test_dense_steps_run_on_the_chosen_back_end(how, math_calls):
    model, inputs = tiny_models.wan()
    if how == "before":
        model.set_attention_backend("_native_math")
    vidattn.apply(model, load("wan").without("tokens"))
    if how == "after":
        model.set_attention_backend("_native_math")
    with diffusers.attention_backend("_native_math" if how == "context" else "native"):
        vidattn.set_step(model, 0, 50)
        dense = run(model, inputs)
        assert len(math_calls) == 2
        vidattn.apply(model, SPARSE)
        run(model, inputs)
        assert len(math_calls) == 2
        assert torch.equal(run(as_short_default(model), inputs), dense)


def test_a_replacement_gets_hunyuan_15s_mask_under_the_default_preset(monkeypatch):
    def own(query, key, value, attn_mask=None, **_):
        scores = query @ key.mT / query.shape[3] ** 0.5
        return (scores if attn_mask is None else scores.masked_fill(~attn_mask, -1e9)).softmax(3) @ value

    model, inputs = tiny_models.hunyuan_15()
    monkeypatch.setattr(F, "scaled_dot_product_attention", own)
    stock = run(as_short_default(model), inputs)
    vidattn.apply(model)
    vidattn.set_step(model, 5, 10)
    assert torch.equal(run(model, inputs), stock)


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.no_gpu
@pytest.mark.parametrize("unwrapped", [False, True])
@pytest.mark.parametrize("apply_first", [False, True])
def test_a_copy_of_a_model_that_accelerate_prepared_runs_its_own_weights(accelerator, apply_first, unwrapped):
    model, inputs = tiny_models.wan()
    if apply_first:
        vidattn.apply(model, SPARSE)
    model = accelerator.prepare(model)
    vidattn.apply(model, SPARSE)
    teacher = copy.deepcopy(accelerator.unwrap_model(model, keep_fp32_wrapper=not unwrapped))
    expected = run(model, inputs)
    torch.nn.init.zeros_(model.proj_out.weight)
    assert torch.equal(run(teacher, inputs), expected) and torch.equal(run(teacher.forward, inputs), expected)


def test_a_shallow_copy_runs_its_own_modules():
    """As a replica of `nn.DataParallel` does."""
    model, inputs = tiny_models.wan()
    vidattn.apply(model, SPARSE)
    expected, replica = run(model, inputs), copy.copy(model)
    replica._modules = model._modules | {"proj_out": copy.deepcopy(model.proj_out)}
    torch.nn.init.zeros_(model.proj_out.weight)
    assert torch.equal(run(replica, inputs), expected)


@pytest.mark.slow
def test_the_model_exports():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, SPARSE)
    assert model.forward.__self__ is model and model.forward.__name__ == "forward"
    with torch.no_grad():
        exported = torch.export.export(model, (), inputs).module()
    torch.testing.assert_close(run(exported, inputs), run(model, inputs))


class _Scaled(WanAttnProcessor):
    gain, calls = 1.0, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.gain * super().__call__(*args, **kwargs)


@pytest.mark.parametrize("copied", [False, True])
def test_a_users_processor_keeps_its_attributes(copied):
    outputs = []
    for applied in (False, True):
        model, inputs = tiny_models.wan()
        model.blocks[1].attn1.set_processor(_Scaled())
        if applied:
            vidattn.apply(model, "dense")
        model = copy.deepcopy(model) if copied else model
        model.blocks[1].attn1.processor.gain = 5.0
        outputs.append(run(model, inputs))
        assert model.blocks[1].attn1.processor.calls == 1
        vidattn.remove(model)
        assert vars(model.blocks[1].attn1.processor) == {"gain": 5.0, "calls": 1}
    assert torch.equal(*outputs)
