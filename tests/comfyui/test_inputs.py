"""The node's dials and presets, and saved workflows."""

import json
from pathlib import Path

import pytest
import torch

import vidattn
from tests.comfyui.nodes import Node, config_of, patched, warnings_in
from tests.helpers.comfyui_host import Patcher
from vidattn import ConfigError
from vidattn.config.rules import load
from vidattn.config.writer import config_text

pytestmark = pytest.mark.no_gpu

INPUTS = Node.INPUT_TYPES()["required"] | Node.INPUT_TYPES()["optional"]
WIDGETS = list(INPUTS)[1:]
DEFAULTS = {name: INPUTS[name][1]["default"] for name in WIDGETS}
EXAMPLES = sorted((Path(__file__).parents[2] / "example_workflows").glob("*.json"))


def from_widgets(values):
    """As ComfyUI's page does: it fills the widgets in order, and those beyond the saved ones keep their defaults."""
    return DEFAULTS | dict(zip(WIDGETS, values, strict=False))


def test_the_dials_are_numbers_and_every_input_has_a_tooltip():
    assert [INPUTS[name][0] for name in ("sparsity", "max_error", "min_tokens")] == ["FLOAT", "FLOAT", "INT"]
    assert all(options["tooltip"] for _, options in INPUTS.values())
    assert str(load("auto").rules[0].attention["sparsity"]) in INPUTS["sparsity"][1]["tooltip"]


@pytest.mark.parametrize(
    ("preset", "dials"),
    [
        ("auto", {}),
        ("auto", {"sparsity": 0.8}),
        ("fast", {"sparsity": 0, "min_tokens": 0}),
        ("bounded", {"max_error": 0.03, "min_tokens": 500}),
        ("sla-lora", {"sparsity": 0.9}),
    ],
)
def test_a_dial_does_what_it_does_in_apply(preset, dials):
    expected = config_text(load(preset, **dials))
    assert config_of(patched(Patcher(), **DEFAULTS | dials | {"preset": preset})) == expected
    assert config_of(patched(Patcher(), f"preset: {preset}", **dials)) == expected


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"max_error": 0.03}, "the preset auto has no use for max_error"),
        ({"preset": "dense", "sparsity": 0.5}, "the preset dense has no use for sparsity"),
        ({"sparsity": 80}, "sparsity must be a share"),
        ({"sparsity": float("nan")}, "sparsity"),
        ({"min_tokens": "many"}, "min_tokens"),
    ],
)
def test_a_wrong_dial_is_named(inputs, message):
    model = Patcher()
    with pytest.raises(ConfigError, match=message):
        patched(model, **inputs)
    assert not model.wrappers


SECOND = "{attention: bsa, overrides: [{transformer: transformer_2, attention: tile}]}"


@pytest.mark.parametrize(
    ("saved", "meaning"),
    [
        (["fast", "", "transformer"], "fast"),
        (["auto", "{type: cluster, sparsity: 80%}", "transformer"], {"type": "cluster", "sparsity": "80%"}),
        (
            ["auto", SECOND, "transformer_2"],
            {"attention": "bsa", "overrides": [{"attention": "tile", "transformer": "transformer_2"}]},
        ),
    ],
)
def test_a_workflow_from_before_the_dials_means_the_same(saved, meaning):
    expected = config_text(load(meaning).for_transformer(saved[2]))
    by_name = dict(zip(["preset", "config", "transformer"], saved, strict=True))
    assert list(Node.INPUT_TYPES()["required"]) == ["model", "preset"]
    assert config_of(patched(Patcher(), **from_widgets(saved))) == config_of(patched(Patcher(), **by_name)) == expected


@pytest.mark.parametrize("preset", ["softpick", "longcat"])
@pytest.mark.filterwarnings("ignore:softpick")
def test_a_preset_for_other_weights_is_not_offered_and_runs_from_a_saved_workflow_with_a_warning(caplog, preset):
    assert preset not in INPUTS["preset"][0] and Node.VALIDATE_INPUTS(preset) is True
    with vidattn.record() as recorded:
        patched(Patcher(), preset=preset).sample()
    assert {call.variant for call in recorded} == {load(preset).rules[0].type}
    (warning,) = warnings_in(caplog)
    assert f"{preset} needs its own weights" in warning


def test_an_unknown_preset_is_refused_before_the_workflow_runs():
    assert "unknown preset 'atuo'" in Node.VALIDATE_INPUTS("atuo")
    assert Node.VALIDATE_INPUTS(None) is True


def test_the_preset_for_slas_loras_is_sla_without_weights_from_the_first_step():
    assert "sla-lora" in INPUTS["preset"][0] and "sla-lora needs its own weights" in INPUTS["preset"][1]["tooltip"]
    sla, model = vidattn.build({"type": "sla", "head_dim": 16, "sparsity": 0.85}), Patcher()
    out = patched(model, preset="sla-lora").sample(shape=(1, 4, 8, 16, 32))
    for block in model.model.blocks:
        block.self_attn.attend = lambda *args: sla(*(x.unflatten(2, (2, 16)) for x in args[:3])).flatten(2)
    assert torch.equal(out, model.sample(shape=(1, 4, 8, 16, 32)))


def test_the_examples_have_a_node_before_each_sampler_with_values_that_it_takes():
    assert EXAMPLES
    for workflow in (json.loads(path.read_text(encoding="utf-8")) for path in EXAMPLES):
        nodes = {node["id"]: node for node in workflow["nodes"]}
        sources = {target: nodes[source] for _, source, _, target, _, kind in workflow["links"] if kind == "MODEL"}
        ours = [sources[number] for number, node in nodes.items() if node["type"].startswith("KSampler")]
        assert {node["type"] for node in ours} == {"ApplyVidattn"}
        for values in (node["widgets_values"] for node in ours):
            assert len(values) == len(WIDGETS)
            assert config_of(patched(Patcher(), **from_widgets(values))) == config_text(load("auto"))
