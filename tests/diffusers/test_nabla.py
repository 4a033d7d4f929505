"""Kandinsky 5 with its own sparse attention on."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from diffusers import Kandinsky5T2VPipeline
from diffusers.models.transformers import transformer_kandinsky
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.diffusers.probes import run, video
from tests.helpers import tiny_models
from tests.pipelines import CASES

NABLA = dict(attention_type="nabla", attention_P=0.3, attention_wT=3, attention_wH=1, attention_wW=3)


@pytest.fixture(autouse=True)
def _stock_skips_blocks(monkeypatch):
    """FlexAttention ignores the block lists unless it is compiled, so SDPA gets the model's lists as a mask."""
    stock = transformer_kandinsky.nablaT_v2

    def as_mask(*args, **kwargs):
        lists = stock(*args, **kwargs)
        listed = torch.arange(lists.full_kv_indices.shape[3], device=args[0].device)
        listed = listed < lists.full_kv_num_blocks[..., None]
        blocks = torch.zeros_like(listed).scatter(3, lists.full_kv_indices.long(), listed)
        return blocks.repeat_interleave(64, 2).repeat_interleave(64, 3)

    monkeypatch.setattr(transformer_kandinsky, "nablaT_v2", as_mask)


def sparse_model(**changes):
    model, inputs = tiny_models.kandinsky_5((4, 16, 24), **NABLA | changes)
    pipe = SimpleNamespace(transformer=model, fast_sta_nabla=Kandinsky5T2VPipeline.fast_sta_nabla)
    latents = inputs["hidden_states"]
    return model, inputs | {"sparse_params": Kandinsky5T2VPipeline.get_sparse_params(pipe, latents, latents.device)}


def assert_same(ours, stock):
    # The model rounds q and k to bf16, so a last bit in one layer can be a whole step of bf16 in the next.
    assert (ours - stock).norm() < 1e-4 * stock.norm()


@pytest.mark.parametrize("config", [{"type": "nabla"}, "dense"])
def test_it_matches_stock_in_output_and_gradients(config):
    model, inputs = sparse_model()
    weight = model.visual_transformer_blocks[0].self_attention.to_value.weight
    stock, dense = video(model, inputs), run(model, inputs | {"sparse_params": None})
    assert (stock - dense).norm() > 1e-3 * dense.norm()
    vidattn.apply(model, config)
    with vidattn.record() as calls:
        ours = video(model, inputs)
    assert len(calls) == 2 and all(call.kept < 0.6 for call in calls)
    assert_same(ours, stock)
    assert_same(*(torch.autograd.grad(out.square().sum(), weight)[0] for out in (ours, stock)))


def test_the_pipeline_gives_the_stock_video_with_the_default_preset():
    case = CASES["kandinsky_5"]()
    case.pipe.transformer.register_to_config(**NABLA | dict(attention_wT=1, attention_wW=1))
    size = dict(height=128, width=256)
    stock = case.generate(**size)
    vidattn.apply(case.pipe)
    with vidattn.record() as calls:
        assert_same(case.generate(**size), stock)
    assert calls and all(call.kept < 0.6 for call in calls)


def test_with_no_config_a_long_video_runs_the_model_s_own_attention():
    model, inputs = sparse_model()
    stock = run(model, inputs)
    vidattn.apply(model, min_tokens=0)
    with vidattn.record() as calls, warnings.catch_warnings(action="error"):
        assert_same(run(model, inputs), stock)
    assert {call.variant for call in calls} == {"nabla"}


def test_keys_of_the_config_come_before_the_models():
    other, inputs = sparse_model(attention_P=0.7)
    stock = run(other, inputs)
    model, inputs = sparse_model()
    vidattn.apply(model, {"type": "nabla", "cdf_threshold": 0.7})
    assert_same(run(model, inputs), stock)


def test_every_way_to_call_the_model_gives_one_result():
    model, inputs = sparse_model()
    vidattn.apply(model, {"type": "nabla"})
    names = "hidden_states encoder_hidden_states timestep pooled_projections visual_rope_pos text_rope_pos"
    by_place = [*(inputs[name] for name in names.split()), (1.0, 1.0, 1.0), inputs["sparse_params"]]
    outs = [model(**inputs)[0], model.forward(**inputs)[0], checkpoint(model, *by_place, use_reentrant=False)[0]]
    weight = model.visual_embeddings.in_layer.weight
    gradients = [torch.autograd.grad(out.square().sum(), weight)[0] for out in outs]
    for out, gradient in zip(outs, gradients, strict=True):
        torch.testing.assert_close((out, gradient), (outs[0], gradients[0]))


@pytest.mark.slow
def test_compiled_blocks_give_the_same():
    model, inputs = sparse_model()
    vidattn.apply(model, {"type": "nabla"})
    eager = run(model, inputs)
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_same(run(model, inputs), eager)


def test_another_variant_runs_with_a_warning():
    model, inputs = sparse_model()
    vidattn.apply(model, "bsa")
    with pytest.warns(UserWarning, match="trained with NABLA, and bsa runs in its place"):
        assert torch.equal(run(model, inputs), run(model, inputs | {"sparse_params": None}))


@pytest.mark.parametrize(
    ("change", "message"),
    [(dict(P=None), "lacks P"), (dict(to_fractal=False), "needs to_fractal"), (dict(wT=5), "must be the window")],
)
def test_params_that_nabla_cannot_follow_are_refused(change, message):
    model, inputs = sparse_model()
    vidattn.apply(model, "dense")
    with pytest.raises(ValueError, match=message):
        run(model, inputs | {"sparse_params": inputs["sparse_params"] | change})
