"""Applying, refusing, copying and saving, and what else users do to a model."""

import copy
import gc
import pickle
import weakref

import diffusers
import pytest
import torch

import vidattn
from tests.diffusers.probes import fingerprint, marking, recording, run, tags
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE
from vidattn import ConfigError


def _image_model():
    return diffusers.DiTTransformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=1)


@pytest.mark.parametrize("build", [_image_model, lambda: torch.nn.Linear(2, 2)])
def test_an_unsupported_model_is_named_and_untouched(build):
    model = build()
    before = fingerprint(model)
    with pytest.raises(ValueError, match=rf"{type(model).__name__} is not supported.*WanTransformer3DModel"):
        vidattn.apply(model, "dense")
    vidattn.remove(model)
    assert fingerprint(model) == before


def test_what_holds_no_transformer_is_refused():
    with pytest.raises(TypeError, match="pipeline or transformer, got str"):
        vidattn.apply("dense", "dense")
    with pytest.raises(ValueError, match="DDPMPipeline is not supported"):
        vidattn.apply(diffusers.DDPMPipeline(None, diffusers.DDPMScheduler()), "dense")


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        "no-such-preset",
        {"type": "dense", "sparsity": 0.5},
        {"attention": {"type": "dense"}, "overrides": [{"layers": [1], "attention": {"type": "dense"}}]},
    ],
)
def test_a_failed_apply_changes_neither_transformer(config, applied):
    pipe, _ = tiny_pipelines.wan_22_pipeline()
    pipe.transformer_2 = tiny_models.wan(num_layers=1)[0]
    if applied:
        vidattn.apply(pipe, recording())
    before = fingerprint(pipe.transformer), fingerprint(pipe.transformer_2)
    with pytest.raises(ConfigError):
        vidattn.apply(pipe, config)
    assert (fingerprint(pipe.transformer), fingerprint(pipe.transformer_2)) == before


def test_a_second_apply_replaces_the_first():
    model, inputs = tiny_models.wan()
    before = fingerprint(model)
    vidattn.apply(model, recording("a"))
    vidattn.apply(model, recording("b"))
    run(model, inputs)
    assert tags() == "bb"
    vidattn.remove(model)
    assert fingerprint(model) == before


def test_another_model_is_unaffected():
    (model, inputs), (other, _) = tiny_models.wan(), tiny_models.wan()
    stock = run(other, inputs)
    vidattn.apply(model, marking(2))
    assert not torch.equal(run(model, inputs), stock)
    assert torch.equal(run(other, inputs), stock)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_config_and_is_independent(clone):
    model, inputs = tiny_models.hunyuan()
    stock = run(model, inputs)
    vidattn.apply(model, marking(2))
    marked, twin = run(model, inputs), clone(model)
    assert torch.equal(run(twin, inputs), marked)
    vidattn.remove(twin)
    assert torch.equal(run(twin, inputs), stock)
    assert torch.equal(run(model, inputs), marked)


def test_saved_files_are_those_of_stock(tmp_path):
    model, _ = tiny_models.wan()
    model.save_pretrained(tmp_path / "stock")
    vidattn.apply(model, "bsa-warmup")
    model.save_pretrained(tmp_path / "applied")
    stock, applied = ({f.name: f.read_bytes() for f in (tmp_path / d).iterdir()} for d in ("stock", "applied"))
    assert len(stock) == 2
    assert applied == stock


def test_deleting_a_pipeline_frees_its_weights_without_the_collector():
    pipe, _ = tiny_pipelines.wan_pipeline()
    vidattn.apply(pipe, "dense")
    weight = weakref.ref(pipe.transformer.blocks[0].attn1.to_q.weight)
    gc.collect()
    gc.disable()
    try:
        del pipe
        assert weight() is None
    finally:
        gc.enable()


def test_each_layer_gets_parameters_of_its_own():
    model, inputs = tiny_models.wan()
    keys = set(model.state_dict())
    vidattn.apply(model, {"type": "gated"})
    model(**inputs)[0].square().sum().backward()
    gates = [parameter for name, parameter in model.named_parameters() if name not in keys]
    assert len(gates) == 2
    assert all(gate.grad.any() for gate in gates)
    vidattn.apply(model.half(), {"type": "gated"})
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    vidattn.remove(model)
    assert set(model.state_dict()) == keys


@pytest.mark.parametrize("backend_first", [False, True])
def test_another_back_end_does_not_bypass_the_variant(backend_first):
    model, inputs = tiny_models.wan()
    changes = [lambda: model.set_attention_backend("flex"), lambda: vidattn.apply(model, recording("a"))]
    for change in changes if backend_first else changes[::-1]:
        change()
    for block in model.blocks:
        block.attn2.set_attention_backend("native")  # Flex is slow to start, and cross-attention is not at issue.
    run(model, inputs)
    assert tags() == "aa"
    vidattn.remove(model)
    assert model.blocks[0].attn1.processor._attention_backend == "flex"


@pytest.mark.parametrize("unfuse_first", [False, True])
def test_fusing_that_replaces_the_processors_keeps_the_variant(unfuse_first):
    model, inputs = tiny_models.cogvideox()
    stock = run(model, inputs)
    vidattn.apply(model, recording("a"))
    model.fuse_qkv_projections()
    torch.testing.assert_close(run(model, inputs), stock)
    assert tags() == "aa"
    if unfuse_first:
        model.unfuse_qkv_projections()
        assert torch.equal(run(model, inputs), stock)
        assert tags() == "aa"
    vidattn.remove(model)
    if not unfuse_first:
        model.unfuse_qkv_projections()
    assert torch.equal(run(model, inputs), stock)
    assert tags() == ""
    assert not any(isinstance(processor, torch.nn.Module) for processor in model.attn_processors.values())


def _lora(model):
    peft = pytest.importorskip("peft")
    with torch.random.fork_rng(devices=[]):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))


def _fuse(model):
    model.fuse_qkv_projections()


def _group_offload(model):
    model.enable_group_offload(torch.device(ANYWHERE), offload_type="block_level", num_blocks_per_group=1)


def _sequential_offload(model):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device(ANYWHERE))


@pytest.mark.parametrize("change", [_lora, _fuse, _group_offload, _sequential_offload])
def test_a_later_change_to_the_model_keeps_the_variant(change):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, recording("a"))
    change(model)
    out = run(model, inputs)
    vidattn.remove(model)
    assert torch.equal(run(model, inputs), out)
    assert tags() == "aa"


def _no_sdpa(attn, hidden_states, *_):
    return hidden_states


def _sdpa_with(**options):
    def processor(attn, hidden_states, *_):
        x = hidden_states[:, None]
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, **options)[:, 0]

    return processor


@pytest.mark.parametrize(
    ("processor", "error", "message"),
    [
        (_no_sdpa, RuntimeError, "never called scaled_dot_product_attention"),
        (_sdpa_with(is_causal=True), ValueError, "is_causal=True"),
        (_sdpa_with(dropout_p=0.1), ValueError, "dropout_p=0.1"),
        (_sdpa_with(attn_mask=torch.ones(1, 1, 72, 72, dtype=torch.bool)), ValueError, r"bool \[B, 1, 1, S\]"),
        (_sdpa_with(attn_mask=torch.zeros(2, 1, 1, 72)), ValueError, "got torch.float32"),
    ],
)
def test_what_a_variant_cannot_honour_is_an_error(processor, error, message):
    model, inputs = tiny_models.wan()
    model.blocks[0].attn1.set_processor(processor)
    vidattn.apply(model, "dense")
    with pytest.raises(error, match=message):
        run(model, inputs)


def test_a_layer_called_alone_never_uses_a_stale_grid():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, "dense")
    run(model, inputs)
    with pytest.raises(RuntimeError, match="outside a forward of its transformer"):
        model.blocks[0].attn1(torch.zeros(2, 72, 64, device=ANYWHERE))


def test_context_parallelism_without_a_plan_is_refused_in_either_order():
    model, inputs = tiny_models.cogvideox()
    vidattn.apply(model, "dense")
    # What enable_parallelism records, which needs a process group and an accelerator.
    config = diffusers.ContextParallelConfig(ulysses_degree=2)
    model._parallel_config = diffusers.ParallelConfig(context_parallel_config=config)
    with pytest.raises(NotImplementedError, match="context parallelism"):
        run(model, inputs)
    vidattn.remove(model)
    with pytest.raises(NotImplementedError, match="context parallelism"):
        vidattn.apply(model, "dense")


@pytest.mark.gpu
def test_a_forward_adds_no_host_sync():
    model, inputs = tiny_models.wan((4, 8, 16))
    vidattn.apply(model, "bsa-warmup")
    vidattn.set_step(model, 3, 4)
    first = run(model, inputs)
    with no_host_sync():
        second = run(model, inputs)
    assert torch.equal(first, second)
