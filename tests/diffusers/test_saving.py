"""`vidattn.save`, and `apply` of the folder that it writes."""

import copy
import os
from pathlib import Path

import peft
import pytest
import torch
from diffusers.training_utils import EMAModel
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import vidattn
from tests.diffusers.probes import LEARNED, fingerprint, run, trained, video
from tests.helpers import tiny_models
from tests.helpers.tiny_pipelines import PIPELINES, generate
from vidattn.config.reader import presets
from vidattn.config.rules import load
from vidattn.config.writer import config_text
from vidattn.diffusers.weights import saving

FILES = ["vidattn.safetensors", "vidattn.yaml"]
pytestmark = pytest.mark.usefixtures("hub")  # It also moves to an empty folder.


def pair():
    model, inputs = tiny_models.wan()
    return model, copy.deepcopy(model), inputs


def test_both_transformers_round_trip_with_their_rules():
    pipe, arguments = PIPELINES["wan_22"]()
    fresh = copy.deepcopy(pipe)
    overrides = [
        {"steps": {"first": "20%"}, "attention": "dense"},
        {"transformer": "transformer_2", "layers": [0], "attention": LEARNED | {"gain": 2}},
    ]
    vidattn.save(trained(pipe, {"attention": LEARNED, "overrides": overrides}), "out/run 1")
    assert sorted(os.listdir("out/run 1")) == FILES
    vidattn.apply(fresh, "out/run 1")
    assert torch.equal(generate(fresh, arguments), generate(pipe, arguments))


@pytest.mark.parametrize("configured", ["transformer", "transformer_2"])
def test_a_transformer_with_no_config_stays_stock(configured):
    pipe, arguments = PIPELINES["wan_22"]()
    fresh = copy.deepcopy(pipe)
    trained(getattr(pipe, configured))
    vidattn.save(pipe, "out")
    vidattn.apply(fresh, Path("out"))
    assert torch.equal(generate(fresh, arguments), generate(pipe, arguments))


@pytest.mark.filterwarnings("ignore:softpick gives")
@pytest.mark.parametrize(
    "config",
    [
        *presets(),
        *(
            {"attention": "bsa", "overrides": [{"steps": steps, "layers": (0, -1), "attention": "dense"}]}
            for steps in ({"last": 0.125}, {"from": "33.33%"}, {"from": 1.0}, {"from": 2, "to": "50%"}, {"to": 0})
        ),
    ],
    ids=str,
)
def test_a_written_config_has_the_same_rules(config):
    def rules(source):
        return [(r.attention, r.steps, r.layers, r.tokens, r.transformer) for r in load(source).rules]

    Path("config.yaml").write_text(config_text(load(config)))
    assert rules("config.yaml") == rules(config)


def test_wrappers_and_later_changes_to_the_mapping_leave_no_trace():
    (model, fresh, inputs), config = pair(), LEARNED | {"gain": 2}
    expected = run(trained(model, config), inputs)
    config["type"] = "bsa"
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    vidattn.save(torch.compile(model), "out")
    vidattn.apply(fresh, "out")
    assert torch.equal(run(fresh, inputs), expected)


def test_saved_weights_serve_another_config_and_so_do_a_model_s_own_files():
    model, fresh, inputs = pair()
    vidattn.save(trained(model), "out")
    model.save_pretrained("whole", max_shard_size="20KB")
    for source in ("out", "out/vidattn.safetensors", "whole"):
        vidattn.apply(fresh, LEARNED | {"sparsity": 0.9}, weights=source)
        assert torch.equal(run(fresh, inputs), run(model, inputs))


@pytest.mark.parametrize("replaced", [None, 0, 1], ids=["while writing", "before the first file", "between the two"])
def test_an_interrupted_save_leaves_the_old_files(replaced, monkeypatch):
    model, _ = tiny_models.wan()
    vidattn.save(trained(model), "out")
    before, calls, replace = {name: Path("out", name).read_bytes() for name in FILES}, [], os.replace

    def write_half(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    def replace_some(source, target):
        calls.append(target)
        if len(calls) > replaced:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(*((saving, "save_file", write_half) if replaced is None else (os, "replace", replace_some)))
    with pytest.raises(KeyboardInterrupt):
        vidattn.save(trained(model, LEARNED | {"gain": 2}), "out")
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == before


GAIN = "transformer.layers.1.learned_0.gain"


@pytest.mark.parametrize(
    ("changes", "version", "message"),
    [
        ({GAIN: None}, "1", f"lacks the tensor {GAIN}$"),
        ({"transformer_2.x": torch.ones(1)}, "1", "has the tensor 'transformer_2.x', which no variant"),
        ({GAIN: torch.ones(2)}, "1", rf"{GAIN} in the shape \[2\], not \[\]"),
        ({GAIN: torch.tensor(1, dtype=torch.int8)}, "1", f"{GAIN} in torch.int8"),
        ({}, "2", "reads version 1, got '2'"),
        (b"version https://git-lfs", None, "vidattn.safetensors cannot be read"),
        (None, None, "vidattn.safetensors: no such file"),
    ],
)
def test_a_wrong_file_is_named_and_leaves_the_model_as_it_was(changes, version, message):
    (model, other, inputs), path = pair(), Path("out/vidattn.safetensors")
    vidattn.save(trained(other), "out")
    if isinstance(changes, dict):
        tensors = {name: x.clone() for name, x in (load_file(path) | changes).items() if x is not None}
        save_file(tensors, path, {"vidattn_version": version})
    else:
        path.write_bytes(changes) if changes else path.unlink()
    expected, before = run(trained(model), inputs), fingerprint(model)
    with pytest.raises(ValueError, match=message):
        vidattn.apply(model, "out")
    assert fingerprint(model) == before and torch.equal(run(model, inputs), expected)


def test_what_cannot_be_saved_is_refused_before_any_file_is_written():
    model, _ = tiny_models.wan()
    with pytest.raises(ValueError, match="has no config applied"):
        vidattn.save(model, "out")
    Path("file").touch()
    with pytest.raises(ValueError, match="file is a file, not a folder"):
        vidattn.save(trained(model), "file")
    model.add_adapter(peft.LoraConfig(target_modules=["gate"]))
    with pytest.raises(ValueError, match=r"renamed or sharded the variants' learned_0\.gate"):
        vidattn.save(model, "out")
    assert os.listdir() == ["file"]


def test_a_hub_name_is_fetched(hub):
    model, fresh, inputs = pair()
    vidattn.save(trained(model), hub.root / "owner/name")
    model.save_pretrained(hub.root / "owner/name")
    vidattn.apply(fresh, "owner/name")
    assert torch.equal(run(fresh, inputs), run(model, inputs)) and sorted(hub.fetched) == FILES
    model.save_pretrained(hub.root / "owner/stock")
    for name, message in (("owner/stock", "has no vidattn.yaml"), ("owner/typo", "no local path.*404")):
        with pytest.raises(vidattn.ConfigError, match=message):
            vidattn.apply(fresh, name)


@pytest.mark.parametrize("name", ["a/b.yaml", "a/b.YML", "a/b/c", "./a", "a", "~/a", Path("a/b"), "here/empty", "a/ b"])
def test_nothing_else_goes_to_the_hub(name, hub):
    os.makedirs("here/empty")
    with pytest.raises(vidattn.ConfigError, match=r"no such file or preset|a folder, not a file"):
        vidattn.apply(tiny_models.wan()[0], name)
    assert not hub.asked


def test_a_saved_folder_with_a_preset_s_name_is_not_passed_over():
    model, _ = tiny_models.wan()
    vidattn.save(trained(model), "fast")
    with pytest.raises(vidattn.ConfigError, match=r"write \./fast"):
        vidattn.apply(model, "fast")


def test_an_adapter_and_the_variants_train_and_are_saved_together():
    model, fresh, inputs = pair()
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"]))
    vidattn.apply(model, LEARNED)
    trainable = {name: x for name, x in model.named_parameters() if x.requires_grad}
    assert {"lora" in name for name in trainable} == {True, False}
    ema, start = EMAModel(trainable.values(), decay=0.5), run(model, inputs)
    for _ in range(3):
        video(model, inputs).square().mean().backward()
        torch.optim.SGD(trainable.values(), 0.1).step()
        ema.step(trainable.values())
    ema.copy_to(trainable.values())
    model.save_lora_adapter("out")
    vidattn.save(model, "out")
    fresh.load_lora_adapter("out", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    vidattn.apply(fresh, "out")
    assert torch.equal(run(fresh, inputs), run(model, inputs)) and not torch.equal(run(model, inputs), start)
