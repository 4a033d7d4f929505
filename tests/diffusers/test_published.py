"""`apply(..., weights=...)` and `examples/few_steps.py`, on toy checkpoints with the published names."""

import copy
import json
import warnings
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import vidattn
from tests.diffusers.probes import fingerprint, own_weights, run, trained
from tests.helpers import tiny_models
from tests.helpers.examples import example
from tests.helpers.saved_pipelines import flags_of, saved
from tests.helpers.tiny_pipelines import PIPELINES
from vidattn.diffusers.weights import checkpoints

pytestmark = pytest.mark.usefixtures("hub")  # It also moves to an empty folder.

GATE, PROJECTION = "blocks.{}.to_gate_compress", "blocks.{}.self_attn.attn_op.local_attn.proj_l"
SINGLE = "diffusion_pytorch_model.safetensors"


def extra(name, size, layers=2):
    shapes = {"weight": (size, size), "bias": (size,)}
    return {f"{name.format(n)}.{part}": torch.randn(shape) / 4 for n in range(layers) for part, shape in shapes.items()}


def write_file(tensors, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (torch.save if str(path).endswith(".pth") else save_file)({name: x.cpu() for name, x in tensors.items()}, path)
    return path


def write_shards(model, tensors, folder):
    """The variants' tensors lie in two shards of three."""
    shards = {"stock.safetensors": model.state_dict()}
    shards |= {f"{n}.safetensors": {name: x for name, x in tensors.items() if f".{n}." in name} for n in (0, 1)}
    for file, own in shards.items():
        write_file(own, folder / file)
    index = {"weight_map": {name: file for file, own in shards.items() for name in own}}
    (folder / f"{SINGLE}.index.json").write_text(json.dumps(index))


def assert_loaded(model, tensors):
    found = [x.cpu() for x in own_weights(model).values()]
    torch.testing.assert_close(found, list(tensors.values()), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("file", ["model.safetensors", "model.pth", f"folder/{SINGLE}", f"folder/transformer/{SINGLE}"])
@pytest.mark.parametrize(
    ("preset", "name", "size"),
    [
        ("fastwan", GATE, 64),
        ("fastwan", f"model.diffusion_model.{GATE}", 64),
        ("turbowan", PROJECTION, 32),
        ("turbowan", f"net.{PROJECTION}", 32),
        ("turbowan", PROJECTION.replace("self_attn", "attn1"), 32),
    ],
)
def test_each_layout_is_read(preset, name, size, file, recwarn):
    (model, inputs), tensors = tiny_models.wan(), {key: x.bfloat16() for key, x in extra(name, size).items()}
    write_file(model.state_dict() | tensors, file)
    vidattn.apply(model, preset, weights=file.partition("/")[0])
    assert_loaded(model, tensors)
    assert not [each for each in recwarn if "zero" in str(each.message)] and run(model, inputs).isfinite().all()


@pytest.mark.parametrize("ending", ["weight", "set_weight"], ids=["a checkpoint", "FastH3's adapter"])
def test_minimax_s_gates_have_no_bias(ending):
    model, _ = tiny_models.minimax_h3()
    layers = [block.attn for block in model.transformer_blocks]
    name = "transformer_blocks.{}.attn.to_gate_compress." + ending
    tensors = {name.format(n): torch.randn(layer.to_q.weight.shape) for n, layer in enumerate(layers)}
    file = write_file(tensors, "h3.safetensors")
    gates = {"type": "vsa", "bias": False}
    refusals = [((), '"bias": False, "split_context": True'), (("fastwan",), "set bias: false")]
    for config, message in [*refusals, ((gates,), "Set split_context: true")]:
        with pytest.raises(ValueError, match=message):
            vidattn.apply(model, *config, weights=file)
    for split in (True, False):
        vidattn.apply(model, gates | {"split_context": split}, weights=file)
        assert_loaded(model, tensors)


def test_minimax_s_context_is_split_into_text_keyframes_and_audio(tmp_path):
    (model, inputs), seen, outputs = tiny_models.minimax_h3((3, 4, 5)), [], []
    trained(model, {"type": "vsa", "bias": False})
    vidattn.save(model, tmp_path)
    vidattn.apply(tiny_models.minimax_h3()[0], tmp_path)  # Our own gates need no word on it.
    for split in (None, True):
        vidattn.apply(model, {"type": "vsa", "bias": False, "split_context": split})
        variant = model.transformer_blocks[0].attn.processor.variants.vsa_0
        with variant.register_forward_pre_hook(
            lambda *call: seen.append(call[2].get("context_parts")), with_kwargs=True
        ):
            outputs.append(run(model, inputs))
    assert seen == [None, [tiny_models.TEXT, 2 * 4 * 5, 6]]
    assert not torch.allclose(*outputs, atol=1e-3)
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    torch.testing.assert_close(run(model, inputs), outputs[1])


@pytest.mark.parametrize("config", ["dense", {"preset": "fastwan", "overrides": [{"layers": 0, "attention": "dense"}]}])
def test_weights_that_the_config_does_not_use_are_kept(config):
    (model, inputs), tensors = tiny_models.wan(), extra(GATE, 64)
    vidattn.apply(model, config, weights=write_file(tensors, "gates.safetensors"))
    assert run(model, inputs).isfinite().all()
    Path("gates.safetensors").unlink()
    vidattn.apply(model, "fastwan")
    assert_loaded(model, tensors)


def test_only_the_shards_and_tensors_that_are_needed_are_fetched_and_read(hub, monkeypatch):
    pipe, _ = PIPELINES["wan_22"]()
    tensors, read, read_tensor = (
        {name: extra(GATE, 64) for name in ("transformer", "transformer_2")},
        [],
        checkpoints.read_tensor,
    )
    monkeypatch.setattr(checkpoints, "read_tensor", lambda path, name: read.append(name) or read_tensor(path, name))
    for name, own in tensors.items():
        write_shards(pipe.transformer, own, hub.root / "owner/name" / name)
    vidattn.apply(pipe, "fastwan", weights="owner/name")
    for name, own in tensors.items():
        assert_loaded(getattr(pipe, name), own)
    assert read == [*tensors["transformer"]] * 2 and not any("stock" in file for file in hub.fetched)
    with pytest.raises(ValueError, match="has 2 transformers"):
        vidattn.apply(pipe, "fastwan", weights=write_file(tensors["transformer"], "one.safetensors"))


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


BIAS = "blocks.1.to_gate_compress.bias"


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ("fastwan", {BIAS: None}, f"lacks the tensor {BIAS}$"),
        ("fastwan", {BIAS.replace("1", "2"): torch.ones(64)}, "has the tensor 'blocks.2.to_gate_compress.bias'"),
        ("fastwan", {BIAS: torch.ones(32)}, rf"{BIAS} in the shape \[32\], not \[64\]"),
        ("turbowan", {}, r"lacks the tensor .*blocks\.0\.self_attn\.attn_op\.local_attn\.proj_l\.weight$"),
        ({"type": "vsa", "bias": False}, {}, "has the tensor 'blocks.0.to_gate_compress.bias', which no variant here"),
        ("fastwan", {f"net.{BIAS}": torch.ones(64)}, f"has the tensor 'net.{BIAS}'"),
        ("fastwan", {"code": Payload()}, "model.pth cannot be read"),
    ],
)
def test_a_wrong_checkpoint_is_named_and_leaves_the_model_as_it_was(config, changes, message):
    (model, inputs), tensors = tiny_models.wan(), extra(GATE, 64)
    vidattn.apply(model, "fastwan", weights=write_file(tensors, "good.pth"))
    expected, before = run(model, inputs), fingerprint(model)
    torch.save({name: x for name, x in (extra(GATE, 64) | changes).items() if x is not None}, "model.pth")
    with pytest.raises(ValueError, match=message):
        vidattn.apply(model, config, weights="model.pth")
    assert fingerprint(model) == before and torch.equal(run(model, inputs), expected) and not Path("ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [("a/missing.pth", "no such file"), (".", "holds neither"), ("owner/typo", "could not be fetched")],
)
def test_a_source_that_is_not_there_is_named(source, message):
    with pytest.raises(ValueError, match=message):
        vidattn.apply(tiny_models.wan()[0], "fastwan", weights=source)


def test_without_weights_new_parameters_start_at_zero_with_one_warning():
    model, _ = tiny_models.wan()
    with pytest.warns(UserWarning, match="parameters of sla start at zero.*weights="):
        vidattn.apply(model, "turbowan")
    assert own_weights(model) and not any(x.any() for x in own_weights(model).values())
    with warnings.catch_warnings(action="error"):
        vidattn.apply(model, {"type": "sla", "sparsity": 0.95})


def original_names(model):
    """The stock weights as TurboDiffusion names and shapes them."""
    renamed = {
        "condition_embedder.time_embedder.linear_1": "time_embedding.0",
        "condition_embedder.time_embedder.linear_2": "time_embedding.2",
        "condition_embedder.text_embedder.linear_1": "text_embedding.0",
        "condition_embedder.text_embedder.linear_2": "text_embedding.2",
        "condition_embedder.time_proj": "time_projection.1",
        ".scale_shift_table": ".modulation",
        "scale_shift_table": "head.modulation",
        "proj_out": "head.head",
    } | {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", ".to_": ".", "norm2": "norm3"}
    tensors = model.state_dict() | {"patch_embedding.weight": model.patch_embedding.weight.detach().flatten(1)}
    for ours, theirs in (renamed | {"ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2"}).items():
        tensors = {name.replace(ours, theirs): x for name, x in tensors.items()}
    return tensors


@pytest.mark.parametrize(
    ("kind", "sigmas"), [("fastwan", [1, 28 / 37, 12 / 23]), ("turbowan", [0.98765, 0.93378, 0.85290, 0.60898])]
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_the_example_runs_each_checkpoint_s_own_sampler(kind, sigmas, where, tmp_path, monkeypatch):
    few_steps = example("few_steps")
    for module in ("vidattn.scripting", "vidattn.pipelines.loading"):
        monkeypatch.setattr(f"{module}.default_device", lambda: where)
    (pipe, arguments), seen = PIPELINES["wan"](), []
    arguments = {name: x for name, x in arguments.items() if name not in ("num_inference_steps", "guidance_scale")}
    tuned, flags = copy.deepcopy(pipe.transformer), ["--model=model", *flags_of(arguments, tmp_path)]
    tuned.proj_out.weight.mul_(2)

    def see(self, latents, **_):
        seen.append(latents)
        return (torch.zeros(1, 3, 2, 16, 16),)

    monkeypatch.setattr(diffusers.AutoencoderKLWan, "decode", see)
    with saved(pipe, Path("model")):
        if kind == "fastwan":
            file = write_file(tuned.state_dict() | extra(GATE, 64), f"model/transformer/{SINGLE}")
        else:
            flags.append(f"--weights={(file := write_file(original_names(tuned) | extra(PROJECTION, 32), 'a.pth'))}")
        few_steps.main([kind, *flags])
        few_steps.main([kind, *flags, "--config=dense"])
    assert Path("outputs/video.mp4").exists() and not torch.equal(*seen)

    vidattn.apply(tuned, kind, weights=file)

    def sample(dtype):
        torch.manual_seed(0)
        model, clean = copy.deepcopy(tuned).to(where, dtype), torch.zeros_like(seen[0])
        for sigma in sigmas:
            x = clean.lerp(torch.randn_like(clean), sigma).to(dtype)
            timestep, text = clean.new_full((1,), 1000 * sigma), arguments["prompt_embeds"].to(x)
            clean = (x - sigma * model(x, timestep, text)[0]).float()
        return clean

    # On a GPU the example runs in bf16, and may then err twice as much as this loop does in that dtype.
    exact = sample(torch.float32)
    rounding = (sample(torch.bfloat16) - exact).abs().max().item() if exact.is_cuda else 0
    torch.testing.assert_close(seen[0], exact, rtol=0, atol=5e-3 + 2 * rounding)


def test_a_bare_transformer_takes_neither_of_a_folders_two():
    model, second = tiny_models.wan()[0], extra(GATE, 64)
    write_file(extra(GATE, 64), f"folder/transformer/{SINGLE}")
    write_file(second, f"folder/transformer_2/{SINGLE}")
    with pytest.raises(ValueError, match="several transformers"):
        vidattn.apply(model, "fastwan", weights="folder")
    vidattn.apply(model, "fastwan", weights="folder/transformer_2")
    assert_loaded(model, second)
