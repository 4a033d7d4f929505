"""What else people do to a pipeline. Each test also shows that the sparse kernel ran."""

import accelerate
import diffusers
import peft
import pytest
import torch

import vidattn
from tests.diffusers.probes import SPARSE, fingerprint, run
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.oracle import ANYWHERE
from tests.helpers.tiny_models import MODELS
from tests.helpers.tiny_pipelines import PIPELINES, generate

# Wan's four guided steps call its two layers 16 times, and the first step is dense.
WARMUP = {"attention": SPARSE, "overrides": [{"steps": {"first": 1}, "attention": "dense"}]}
GENERATION = {"forward": 12}

# The GPU's fp32 kernels multiply in tf32.
CLOSE = dict(atol=2e-3 if ANYWHERE == "cuda" else 2e-5, rtol=0)

either_order = pytest.mark.parametrize("order", ["before", "after"])


def _apply_and(change, order, model, config):
    if order == "before":
        change(model)
    vidattn.apply(model, config)
    if order == "after":
        change(model)


@pytest.fixture(scope="module")
def sparse_latents():
    """Of the Wan pipeline under WARMUP and nothing else."""
    pipe, arguments = tiny_pipelines.wan_pipeline()
    stock = generate(pipe, arguments)
    vidattn.apply(pipe, WARMUP)
    sparse = generate(pipe, arguments)
    assert (sparse - stock).abs().max() > 1e-2
    return sparse


def _model_offload(pipe):
    pipe.enable_model_cpu_offload(device=ANYWHERE)


def _sequential_offload(pipe):
    """What `enable_sequential_cpu_offload` does. That asks for the device cpu:0 without a GPU, which fails."""
    for model in (pipe.vae, pipe.transformer):
        accelerate.cpu_offload(model, torch.device(ANYWHERE), offload_buffers=True)


def _block_offload(pipe):
    pipe.transformer.enable_group_offload(torch.device(ANYWHERE), offload_type="block_level", num_blocks_per_group=1)


def _leaf_offload(pipe):
    pipe.transformer.enable_group_offload(torch.device(ANYWHERE), offload_type="leaf_level")


@either_order
@pytest.mark.parametrize("offload", [_model_offload, _sequential_offload, _block_offload, _leaf_offload])
def test_offloading(offload, order, sparse_latents, launches):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    _apply_and(offload, order, pipe, WARMUP)
    for _ in range(2):  # Model offload installs its hooks anew after each generation.
        assert torch.equal(generate(pipe, arguments), sparse_latents)
        assert launches.take() == GENERATION


@either_order
def test_lora_equals_its_weights_merged_by_hand(order, sparse_latents, launches):
    (pipe, arguments), (merged, inputs) = tiny_pipelines.wan_pipeline(), tiny_models.wan()
    generator, weights = torch.Generator().manual_seed(0), {}
    for name in (f"blocks.{number}.attn1.to_{part}" for number in (0, 1) for part in "qv"):
        down, up = (0.2 * torch.randn(shape, generator=generator) for shape in [(2, 64), (64, 2)])
        weights |= {f"transformer.{name}.lora_A.weight": down, f"transformer.{name}.lora_B.weight": up}
        merged.get_submodule(name).weight.data += (up @ down).to(ANYWHERE)
    _apply_and(lambda pipe: pipe.load_lora_weights(weights), order, pipe, WARMUP)
    assert (generate(pipe, arguments) - sparse_latents).abs().max() > 1e-2
    assert launches.take() == GENERATION
    vidattn.apply(merged, SPARSE)
    vidattn.set_step(pipe, 1, 4)
    torch.testing.assert_close(run(pipe.transformer, inputs), run(merged, inputs), **CLOSE)
    vidattn.set_step(pipe, None)
    pipe.unload_lora_weights()
    assert torch.equal(generate(pipe, arguments), sparse_latents)


def test_a_new_lora_trains_through_the_kernel(launches):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, SPARSE)
    with torch.random.fork_rng(devices=[]):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["attn1.to_q", "attn1.to_k"], init_lora_weights=False))
    model.enable_gradient_checkpointing()
    model(**inputs)[0].square().mean().backward()
    assert launches.take() == {"forward": 4, "backward": 2}
    assert [bool(parameter.grad.any()) for parameter in model.parameters() if parameter.requires_grad] == [True] * 8


@either_order
@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_fused_projections(name, order, launches):
    (model, inputs), (unfused, _) = MODELS[name](), MODELS[name]()
    _apply_and(lambda model: model.fuse_qkv_projections(), order, model, SPARSE)
    fused_calls = []
    for module in model.modules():
        if hasattr(module, "to_qkv"):
            module.to_qkv.register_forward_hook(lambda *_: fused_calls.append(1))
    out = run(model, inputs)
    assert (launches.take(), len(fused_calls)) == ({"forward": 2}, 2)
    vidattn.apply(unfused, SPARSE)
    torch.testing.assert_close(out, run(unfused, inputs), **CLOSE)


def _timestep_callback(pipe):
    """From diffusers 0.44 on, the pipeline tells the cache its timestep."""
    return dict(current_timestep_callback=lambda: pipe.current_timestep) if tiny_models.OLDEST_DIFFUSERS else {}


def _broadcast(pipe):
    return diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(0, 1000),
        **_timestep_callback(pipe),
    )


def _faster(pipe):
    return diffusers.FasterCacheConfig(
        spatial_attention_timestep_skip_range=(-1, 1000),
        unconditional_batch_skip_range=2,
        attention_weight_callback=lambda _: 0.5,
        tensor_format="BFCHW",
        **_timestep_callback(pipe),
    )


def _first_block(pipe):
    return diffusers.FirstBlockCacheConfig(threshold=10)


def _magnitude(pipe):
    return diffusers.MagCacheConfig(num_inference_steps=4, mag_ratios=[1.0] * 4)


def _taylor(pipe):
    return diffusers.TaylorSeerCacheConfig(
        cache_interval=3, disable_cache_before_step=1, cache_identifiers=[r"blocks\.\d+\.attn1"]
    )


def _sea(pipe):
    return diffusers.SeaCacheConfig(threshold=100)


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("cogvideox", _broadcast),
        ("cogvideox", _faster),
        ("wan", _first_block),
        ("wan", _magnitude),
        ("wan", _taylor),
        ("wan", _sea),
    ],
)
@either_order
def test_the_kernel_runs_just_where_a_cache_lets_stock_attention_run(name, cache, order, launches):
    def enable(pipe):
        pipe.transformer.enable_cache(cache(pipe))

    (pipe, arguments), (stock, _), calls = PIPELINES[name](), PIPELINES[name](), []
    enable(stock)
    for path, module in stock.transformer.named_modules():
        if path.endswith("attn1.to_q"):
            module.register_forward_hook(lambda *_: calls.append(1))
    cached = generate(stock, arguments)
    assert 0 < len(calls) < (16 if name == "wan" else 8)
    _apply_and(enable, order, pipe, SPARSE)
    assert (generate(pipe, arguments) - cached).abs().max() > 1e-3
    assert launches.take() == {"forward": len(calls)}
    vidattn.apply(pipe, "dense")
    assert torch.equal(generate(pipe, arguments), cached)


def test_stock_diffusers_loads_a_saved_pipeline(tmp_path, sparse_latents, launches):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    stock = generate(pipe, arguments)
    vidattn.apply(pipe, WARMUP)
    pipe.save_pretrained(tmp_path)
    assert torch.equal(generate(pipe, arguments), sparse_latents)
    assert launches.take() == GENERATION
    assert not any(b"vidattn" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    loaded = diffusers.WanPipeline.from_pretrained(tmp_path, tokenizer=None, text_encoder=None).to(ANYWHERE)
    torch.testing.assert_close(generate(loaded, arguments), stock)
    assert launches.take() == {}


@pytest.mark.parametrize("first", [WARMUP, SPARSE | {"sparsity": 0.75}])
def test_applying_twice_equals_applying_the_second_config_once(first, sparse_latents, launches):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    stock, before = generate(pipe, arguments), fingerprint(pipe.transformer)
    vidattn.apply(pipe, first)
    vidattn.apply(pipe, WARMUP)
    assert torch.equal(generate(pipe, arguments), sparse_latents)
    assert launches.take() == GENERATION
    vidattn.remove(pipe)
    assert fingerprint(pipe.transformer) == before
    assert torch.equal(generate(pipe, arguments), stock)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_clean_run_follows_an_exception_inside_a_layer(error, sparse_latents, launches):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    vidattn.apply(pipe, WARMUP)

    def fail(*_):
        if len(launches.kinds) >= 5:
            raise error

    with pipe.transformer.blocks[1].attn1.to_q.register_forward_hook(fail), pytest.raises(error):
        generate(pipe, arguments)
    assert launches.take() == {"forward": 5}
    assert torch.equal(generate(pipe, arguments), sparse_latents)
    assert launches.take() == GENERATION
