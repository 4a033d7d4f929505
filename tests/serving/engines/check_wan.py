"""Runs a tiny Wan in each engine's real code, and compares it with the same weights in diffusers.

`make test-serving` runs this. ENGINE_PYTHON names a Python that has the engines, and vidattn with its entry points.
"""

import os

import pytest
import torch
import yaml

import vidattn
from tests.serving.engines import models
from tests.serving.engines.launch import error, launch

# The first has 495 tokens, which two ranks must pad. The last request repeats it.
REQUESTS = [((16, 5, 18, 22), 3), ((16, 4, 16, 16), 4), ((16, 5, 18, 22), 3)]
ROUNDING = 1e-4

BSA = {"type": "bsa", "sparsity": 0.75, "chunk": [2, 4, 4]}
# Each fact that the host fills in changes the result: the grid, the layer and the step.
RULES = {
    "attention": BSA,
    "overrides": [
        {"layers": [1], "attention": BSA | {"sparsity": 0.5}},
        {"steps": {"last": "25%"}, "attention": BSA | {"sparsity": 0.9}},
    ],
}
WITH_DENSE = RULES | {"overrides": [*RULES["overrides"], {"steps": {"first": 1}, "attention": {"type": "dense"}}]}
AUTO = {"preset": "auto", "min_tokens": 0, "sparsity": 0.6}


def sglang(pipe, folder, config, **server):
    name = "Wan2.1-T2V-1.3B-Diffusers" if pipe.transformer_2 is None else "Wan2.2-T2V-A14B-Diffusers"
    pipe.save_pretrained(folder / name)
    common = dict(prompt=models.PROMPT, negative_prompt=models.NEGATIVE, num_inference_steps=models.STEPS)
    common |= dict(guidance_scale=models.GUIDANCE, guidance_scale_2=models.GUIDANCE)
    requests = [
        common | dict(num_frames=4 * t - 3, height=8 * h, width=8 * w, seed=seed) for (_, t, h, w), seed in REQUESTS
    ]
    server |= dict(model_path=str(folder / name), flow_shift=pipe.scheduler.config.flow_shift)
    return launch("run_sglang", folder, config, server=server, requests=requests)


def lightx2v(pipe, folder, config, **parallel):
    if not os.environ.get("LIGHTX2V"):
        pytest.skip("LightX2V is not on PyPI: set LIGHTX2V to a checkout of it")
    models.save_in_wans_format(pipe.transformer, folder / "model")
    torch.save(dict(zip(["context", "context_null"], models.embeddings(pipe), strict=True)), folder / "text.pt")
    settings = dict(model_cls="wan2.1", task="t2v", model_path=str(folder / "model"), parallel=parallel or False)
    settings |= dict(dim=128, num_heads=4, num_layers=3, ffn_dim=128, freq_dim=32, in_dim=16, out_dim=16, text_len=512)
    settings |= dict(infer_steps=models.STEPS, sample_guide_scale=models.GUIDANCE, enable_cfg=True, sample_shift=3.0)
    settings |= dict(self_attn_1_type="torch_sdpa", cross_attn_1_type="torch_sdpa", target_video_length=17)
    settings |= dict(rope_type="torch_complex_rope", rms_norm_type="torch", modulate_type="torch")
    requests = [dict(shape=shape, seed=seed, embeddings=str(folder / "text.pt")) for shape, seed in REQUESTS]
    return launch("run_lightx2v", folder, config, ranks=2 if parallel else 1, settings=settings, requests=requests)


def like(engine, pipe):
    """SGLang shifts its highest noise level twice."""
    most_noise = 3 * 0.999 / (1 + 2 * 0.999) if engine is sglang else 0.999
    return [models.denoised(pipe, *request, most_noise) for request in REQUESTS]


def in_diffusers(engine, config, experts=1):
    vidattn.apply(pipe := models.wan_pipeline(experts), config)
    return like(engine, pipe)


def written(config, folder):
    (path := folder / "config.yaml").write_text(yaml.safe_dump(config))
    return path


def worst(results, expected):
    return max(map(error, results, expected))


@pytest.fixture
def dense(engine):
    return in_diffusers(engine, "dense")


@pytest.mark.parametrize("engine", [sglang, lightx2v])
def test_unset_the_engine_runs_as_stock(engine, dense, tmp_path):
    results, log = engine(models.wan_pipeline(), tmp_path, None)
    print(f"from diffusers: {worst(results, dense):.1e}")
    assert worst(results, dense) < ROUNDING and "vidattn runs" not in log


@pytest.mark.parametrize(
    ("engine", "config", "ranks"),
    [
        pytest.param(sglang, WITH_DENSE, {}, id="sglang"),
        pytest.param(sglang, WITH_DENSE, dict(num_gpus=2), id="sglang-guidance"),
        pytest.param(sglang, RULES, dict(num_gpus=2, ulysses_degree=2), id="sglang-ulysses"),
        pytest.param(sglang, RULES, dict(num_gpus=2, sp_degree=2), id="sglang-kv-gather"),
        pytest.param(sglang, WITH_DENSE, dict(num_gpus=2, tp_size=2), id="sglang-tensor"),
        pytest.param(lightx2v, WITH_DENSE, {}, id="lightx2v"),
        pytest.param(lightx2v, RULES, dict(seq_p_size=2), id="lightx2v-ulysses"),
        pytest.param(lightx2v, RULES, dict(seq_p_size=2, seq_p_head_parallel=True), id="lightx2v-head-by-head"),
        pytest.param(lightx2v, WITH_DENSE, dict(tensor_p_size=2, tp_load_mode="local"), id="lightx2v-tensor"),
    ],
)
def test_rules_give_what_they_give_in_diffusers(engine, config, ranks, dense, tmp_path):
    results, log = engine(models.wan_pipeline(), tmp_path, written(config, tmp_path), **ranks)
    expected = in_diffusers(engine, config)
    print(f"from diffusers: {worst(results, expected):.1e}, from dense: {worst(results, dense):.1e}")
    assert worst(results, expected) < ROUNDING < worst(results, dense) / 100
    assert torch.equal(results[0], results[2]) and "vidattn runs bsa" in log


@pytest.mark.parametrize("engine", [sglang, lightx2v])
def test_auto_errs_as_in_diffusers(engine, dense, tmp_path):
    """The order is chaotic, so the results can agree only in how far they are from the dense one."""
    results, log = engine(models.wan_pipeline(), tmp_path, written(AUTO, tmp_path))
    errors = [worst(x, dense) for x in (results, in_diffusers(engine, AUTO))]
    print("from dense: {:.4f}, in diffusers: {:.4f}".format(*errors))
    assert errors[0] == pytest.approx(errors[1], rel=0.1)
    assert torch.equal(results[0], results[2]) and "cannot share" not in log


@pytest.mark.parametrize(
    ("engine", "ranks"), [(sglang, dict(num_gpus=2)), (lightx2v, dict(cfg_p_size=2))], ids=["sglang", "lightx2v"]
)
def test_branches_on_different_ranks_err_more_and_warn(engine, ranks, dense, tmp_path):
    results, log = engine(models.wan_pipeline(), tmp_path, written(AUTO, tmp_path), **ranks)
    errors = [worst(x, dense) for x in (results, in_diffusers(engine, AUTO))]
    print("from dense: {:.4f}, in diffusers: {:.4f}".format(*errors))
    assert errors[0] > 1.1 * errors[1] and "cannot share" in log


@pytest.mark.parametrize(("engine", "experts"), [(sglang, 2), (lightx2v, 1)])
def test_a_saved_folder_brings_each_experts_weights(engine, experts, tmp_path):
    vidattn.apply(trained := models.wan_pipeline(experts), {"type": "vsa", "sparsity": 0.5})
    for model in filter(None, [trained.transformer, trained.transformer_2]):
        for name, parameter in model.named_parameters():
            if "to_gate_compress" in name:
                parameter.data.normal_(std=0.1)
    vidattn.save(trained, tmp_path / "saved")
    results, _ = engine(models.wan_pipeline(experts), tmp_path, tmp_path / "saved")
    expected = like(engine, trained)
    untrained = in_diffusers(engine, {"type": "vsa", "sparsity": 0.5}, experts)
    print(f"from diffusers: {worst(results, expected):.1e}, from untrained: {worst(results, untrained):.1e}")
    assert worst(results, expected) < ROUNDING < worst(results, untrained) / 100


@pytest.mark.parametrize("engine", [sglang, lightx2v])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"preset": "atuo"}, "vidattn cannot start: .*unknown preset 'atuo'"),
        ({"preset": "auto", "overrides": [{"layers": [3], "attention": BSA}]}, "has no layer 3"),
    ],
    ids=["preset", "layer"],
)
def test_a_wrong_config_stops_the_start(engine, config, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        engine(models.wan_pipeline(), tmp_path, written(config, tmp_path))
