"""The ComfyUI node, in a stand-in host."""

import gc
import importlib
import inspect
import itertools
import runpy
import sys
import weakref

import pytest
import torch
from torch import nn

import vidattn
from tests.comfyui.nodes import Node, config_of, patched, warnings_in
from tests.helpers.comfyui_host import (
    DIM,
    GRID,
    HEADS,
    LATENT,
    LAYERS,
    OVERRIDE,
    Block,
    HunyuanVideo,
    Patcher,
    Unknown,
    WanModel,
    attention,
    host_attention,
    schedule,
)
from tests.helpers.sharing import watched
from vidattn import ConfigError
from vidattn.cli import commands
from vidattn.config.reader import presets
from vidattn.config.rules import load
from vidattn.config.writer import config_text
from vidattn.variants.registry import VARIANTS

pytestmark = pytest.mark.no_gpu


def tags(calls):
    return [call.tag for call in calls]


def tagged(*selectors):
    """Returns a config in which the nth selector has the tag n + 1."""
    rules = (f"{{{selector}, attention: {{type: spy, tag: {n + 1}}}}}" for n, selector in enumerate(selectors))
    return f"attention: spy\noverrides: [{', '.join(rules)}]"


def with_keywords(model, **keywords):
    for block in model.blocks:
        block.self_attn.keywords = keywords
    return Patcher(model)


def steps_of(calls, sigmas, total, at=None):
    """Returns the step that each forward is given, in a schedule that must have `total` steps."""
    selectors = [f"steps: {{from: {step}, to: {step + 1}}}" for step in range(total - 1)]
    patched(Patcher(), tagged(*selectors, "steps: {last: 1}")).sample(sigmas, at)
    return [tag - 1 for tag in tags(calls)[::LAYERS]]


# The result


@pytest.mark.parametrize("keys", [False, True])
def test_the_result_is_that_of_the_variant_in_self_attention_alone(keys):
    variant = vidattn.build({"type": "bsa", "sparsity": 0.5, "chunk": [1, 4, 4]})
    turns = itertools.cycle([False] + [True, False] * LAYERS)

    def by_hand(func, q, k, v, **kwargs):
        if next(turns):
            return variant(*(x.unflatten(2, (HEADS, -1)) for x in (q, k, v)), grid=GRID).flatten(2)
        return func(q, k, v, **kwargs)

    model = Patcher(WanModel(keys))
    expected = model.clone()
    expected.model_options["transformer_options"][OVERRIDE] = by_hand
    inputs = {"shape": (2, *LATENT[1:]), "text_tokens": GRID.tokens}  # Every call has as many keys as queries.
    out = patched(model, "{type: bsa, sparsity: 50%, chunk: 1x4x4}").sample(**inputs)
    assert torch.equal(out, expected.sample(**inputs))
    assert not torch.allclose(out, model.sample(**inputs), atol=1e-3)


@pytest.mark.parametrize(
    ("heads_in", "heads_out", "kv_heads"), [*itertools.product([False, True], [False, True], [1, 2])]
)
def test_each_layout_with_grouped_heads_and_a_scale(calls, heads_in, heads_out, kv_heads):
    model = with_keywords(WanModel(), skip_reshape=heads_in, skip_output_reshape=heads_out, scale=0.7)
    for block in model.model.blocks:
        block.self_attn.kv_heads = kv_heads
    torch.testing.assert_close(patched(model, "type: spy").sample(), model.sample())
    assert len(calls) == LAYERS


KEEP = torch.arange(GRID.tokens) < torch.tensor([[50], [60]])


def additive(value, keep=KEEP):
    return torch.zeros(keep.shape).masked_fill(~keep, value)


@pytest.mark.parametrize(
    "mask", [KEEP[:, None, None], KEEP[:1], additive(-torch.inf)[:, None], additive(torch.finfo().min)[:1, None]]
)
def test_a_mask_of_keys_is_honoured(calls, mask):
    model, shape = with_keywords(WanModel(), mask=mask), (2, *LATENT[1:])
    torch.testing.assert_close(patched(model, "type: spy").sample(shape=shape), model.sample(shape=shape))
    assert len(calls) == LAYERS
    assert all(torch.equal(call.key_mask, KEEP[: len(mask)].expand(2, -1)) for call in calls)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"mask": additive(-2.0)[:1, None]}, "additive mask that weighs keys"),
        ({"mask": KEEP[:1, None].float()}, "additive mask that weighs keys"),
        ({"mask": torch.ones(GRID.tokens, GRID.tokens).tril().bool()}, "a row for each query or head"),
        ({"mask": KEEP[None, :, None]}, "a row for each query or head"),
        ({"mask": torch.full((1, 1, GRID.tokens), torch.finfo().min)}, "hides every key"),
        ({"is_causal": True}, "the argument is_causal"),
    ],
)
def test_a_call_that_cannot_be_honoured_is_left_to_the_host(calls, caplog, keywords, cause):
    model = with_keywords(WanModel(), **keywords)
    assert torch.equal(patched(model, "type: spy").sample(schedule(2)), model.sample(schedule(2)))
    (warning,) = warnings_in(caplog)
    assert cause in warning
    assert not calls


def test_a_forward_that_trains_is_left_to_the_host(calls, caplog):
    model = patched(Patcher(), "type: spy")
    assert model.forward(1.0, model.model_options["transformer_options"]).requires_grad
    assert not calls
    assert "need a gradient" in warnings_in(caplog)[0]


# Steps


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        (lambda s: s[:4], [0, 1, 2, 3]),
        (lambda s: [s[0], s[1], s[1], s[2], s[2], s[3], s[3]], [0, 1, 1, 2, 2, 3, 3]),
        (lambda s: [s[0], (s[0] + s[1]) / 2, s[1], (s[1] + s[2]) / 2, s[3] / 2], [0, 0, 1, 1, 3]),
        (lambda s: [s[0] - 1e-4, s[1] + 1e-5, s[2] - 1e-5, s[3] + 1e-5], [0, 1, 2, 3]),
        (lambda s: [1.1, 0.0], [0, 3]),
    ],
    ids=["euler", "heun", "midpoints", "rounded", "outside"],
)
def test_the_step_follows_the_sigma(calls, at, expected):
    assert steps_of(calls, schedule(4), 4, at(schedule(4).tolist())) == expected


UNEVEN = [1.0, 0.999, 0.998, 0.997, 0.8, 0.4, 0.0]  # The noise level says little of the step.


@pytest.mark.parametrize(
    ("sigmas", "expected"),
    [
        (torch.tensor(UNEVEN)[:3], [0, 1]),
        (torch.tensor(UNEVEN)[2:], [2, 3, 4, 5]),
        (torch.tensor(UNEVEN)[2:5], [2, 3]),
        (torch.tensor([*UNEVEN[:2], 0.0, *UNEVEN[3:]])[:3], [0, 1]),
        (schedule(6)[3:].clone(), [3, 4, 5]),
        (schedule(6)[:4].clone(), [0, 1, 2]),
        (schedule(7)[1:].clone(), [0, 1, 2, 3, 4, 5]),
        (torch.stack([schedule(6), schedule(6)])[1], [0, 1, 2, 3, 4, 5]),
        (schedule(6).flip(0), [5, 5, 4, 3, 2, 1]),
    ],
    ids=["high", "low", "middle", "ends early", "typed low", "typed high", "starts low", "a row", "rising"],
)
def test_a_part_of_a_schedule_keeps_its_steps(calls, sigmas, expected):
    assert steps_of(calls, sigmas, 6) == expected


def test_rules_with_steps_are_left_out_without_a_sampler(calls, caplog):
    model = patched(Patcher(), tagged("steps: {first: 1}", "layers: [1]"))
    with torch.no_grad():
        model.forward(1.0, model.model_options["transformer_options"])
    assert tags(calls) == [0, 2, 0]
    assert "leaves out the rules with `steps`" in warnings_in(caplog)[0]


# Layers and grids


@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize("name", ["self_attn", "joint"])
def test_layers_are_numbered_through_both_lists_and_past_a_skipped_block(calls, keys, name):
    model = Patcher(HunyuanVideo(keys, ("double_blocks", "single_blocks"), name))
    patched(model, tagged("layers: [2]", "layers: [3]", "layers: [-1]")).sample(skip=1, text_tokens=GRID.tokens)
    assert tags(calls) == [0, 1, 2, 3]


@pytest.mark.parametrize("keys", [False, True])
def test_a_control_block_has_the_number_of_the_layer_that_it_feeds(calls, keys):
    model = WanModel(keys)
    model.vace_blocks, model.vace_layers_mapping = nn.ModuleList([Block(), Block()]), {0: 0, 2: 1}
    patched(Patcher(model), tagged("layers: [2]")).sample()
    assert tags(calls) == [0, 0, 0, 1, 1]


def test_tokens_and_transformer_select(calls):
    config = tagged("transformer: transformer_2", "tokens: {below: 50}")
    patched(Patcher(), config).sample()
    second = patched(Patcher(), config, transformer="transformer_2")
    second.sample(), second.sample(shape=(1, 4, 1, 8, 16))
    assert tags(calls)[::LAYERS] == [0, 1, 2]


@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize(
    ("cls", "inputs", "start"),
    [
        (WanModel, {"shape": (1, 4, 2, 7, 15)}, 0),
        (WanModel, {"after": 32}, 0),
        (WanModel, {"time_dim_concat": torch.ones(1, 4, 1, 8, 16)}, 0),
        (WanModel, {"before": 32, "reference_latent": torch.ones(1)}, 32),
        (HunyuanVideo, {"before": 5}, 5),
    ],
)
def test_references_and_text_are_context(calls, keys, cls, inputs, start):
    model = cls(keys, ("double_blocks",))
    model.ref_conv = object()
    patched(Patcher(model), "type: spy").sample(**inputs)
    assert [call.grid for call in calls] == [GRID._replace(start=start)] * LAYERS


def test_the_text_of_an_older_hunyuan_comes_last(calls):
    model = HunyuanVideo(lists=("double_blocks",))
    model.double_blocks[0].flipped_img_txt = True
    patched(Patcher(model), "type: spy").sample(before=32, after=5, ref_latent=torch.ones(1, 4, 1, 8, 16))
    assert calls[0].grid == GRID._replace(start=32)


def test_an_unknown_model_runs_on_what_the_host_passes(calls):
    model = Patcher(Unknown(keys=True, lists=("stages",)))
    patched(model, tagged("layers: [-1]")).sample(text_tokens=GRID.tokens)
    assert [(call.tag, call.grid) for call in calls] == [(0, GRID), (0, GRID), (1, GRID)]


def test_rules_with_layers_are_left_out_if_blocks_have_no_number(caplog):
    model = patched(
        Patcher(Unknown(lists=("stages",))), "attention: cluster\noverrides: [{layers: 0, attention: dense}]"
    )
    with vidattn.record() as recorded:
        model.sample(passes=[{"grid_sizes": GRID[:3]}])
    assert [(call.kernel, call.queries) for call in recorded] == [("pytorch", GRID.tokens)] * LAYERS
    (warning,) = warnings_in(caplog)
    assert "leaves out the rules with `layers`" in warning


def test_an_unknown_model_is_left_alone_if_its_text_is_as_long_as_its_video(caplog):
    with vidattn.record() as recorded:
        patched(Patcher(Unknown(lists=("stages",))), "type: cluster").sample(text_tokens=GRID.tokens)
    assert not recorded
    assert "has no effect" in warnings_in(caplog)[0]


@pytest.mark.parametrize(("keys", "inputs"), [(False, {}), (True, {"before": 3})])
@pytest.mark.parametrize("config", ["{type: tile, window: 1x1x1, chunk: 1x4x4}", "{preset: auto, min_tokens: 0}"])
def test_nothing_is_skipped_where_the_video_is_unknown(caplog, keys, inputs, config):
    model = Patcher(Unknown(keys))
    assert torch.equal(patched(model, config).sample(**inputs), model.sample(**inputs))
    (warning,) = warnings_in(caplog)
    assert "calls of Unknown, as it cannot tell their video" in warning


# State


def test_a_run_is_one_call_of_the_sampler_and_dies_with_it(calls):
    model = patched(Patcher(), "type: spy")
    for _ in range(2):
        model.sample(schedule(2), passes=[{"uuids": ["cond"]}, {"uuids": ["uncond"]}])
    model.sample(schedule(2), passes=[{"context_window": object()}])
    runs = [call.run for call in calls[::LAYERS]]
    assert [runs.index(run) for run in runs] == [0, 0, 0, 0, 4, 4, 4, 4, 8, 8]
    assert [run.orders is None for run in runs[::4]] == [False, False, True]
    alive = [weakref.ref(run) for run in runs]
    del runs, calls[:]
    gc.collect()
    assert not any(run() for run in alive)


def test_a_second_video_reuses_no_order_of_the_first():
    config, inputs = "{type: cluster, block: 64, sparsity: 50%, reuse: 9}", {"shape": (1, 4, 4, 16, 16), "seed": 1}
    model, low = patched(Patcher(), config), schedule(4)[2:]
    model.sample(schedule(4)[:3], shape=inputs["shape"])
    second = model.sample(low, **inputs)
    assert torch.equal(second, patched(Patcher(), config).sample(low, **inputs))
    assert not torch.equal(second, patched(Patcher(), config.replace("9", "1")).sample(low, **inputs))


def test_the_original_stays_unpatched_even_after_an_error(calls):
    model = Patcher()
    before, result = model.sample(), patched(model, "type: spy")
    result.sample()
    with pytest.raises(RuntimeError):
        result.sample(shape=(1, 5, 2, 8, 16))
    assert torch.equal(model.sample(), before)
    assert len(calls) == LAYERS
    assert (model.model_options, model.wrappers) == ({"transformer_options": {}}, {})
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.model.modules())


def test_the_later_of_two_nodes_wins_and_survives_a_clone(calls):
    first = patched(Patcher(), "{type: spy, tag: 1}")
    patched(first, "attention: {type: spy, tag: 2}\noverrides: [{layers: 0, attention: dense}]").clone().sample()
    first.sample()
    assert tags(calls) == [2, 2, 1, 1, 1]


def test_a_call_outside_the_models_forward_is_left_to_the_host(calls):
    options, x = patched(Patcher(), "type: spy").model_options["transformer_options"], torch.randn(1, 64, DIM)
    assert torch.equal(attention(x, x, x, HEADS, transformer_options=options), host_attention(x, x, x, HEADS))
    assert not calls


# The node's inputs


def test_the_inputs_are_those_of_the_function():
    inputs = Node.INPUT_TYPES()
    inputs = inputs["required"] | inputs["optional"]
    parameters = inspect.signature(getattr(Node(), Node.FUNCTION)).parameters
    assert list(inputs) == list(parameters)
    assert all(inputs[name][1]["default"] == parameters[name].default for name in list(inputs)[1:])
    assert inputs["preset"][1]["default"] == "auto"
    assert {"auto", "fast"} <= set(inputs["preset"][0])
    assert inputs["config"][1]["dynamicPrompts"] is False


@pytest.mark.parametrize("preset", Node.INPUT_TYPES()["required"]["preset"][0])
def test_each_preset_on_offer_runs(caplog, preset):
    with vidattn.record() as recorded:
        assert patched(Patcher(), " \n", preset=preset).sample().isfinite().all()
    assert len(recorded) >= LAYERS
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"config": "attention:\n  type: bsa\n  sparsty: 0.5"}, "config:3: attention.sparsty: .* 'sparsity'"),
        ({"config": "attention: bsa\noverrides: [{layers: 3, attention: dense}]"}, "config:2: .* no layer 3"),
        ({"config": "{type: bsa"}, "not valid YAML"),
        ({"config": "type: !!python/name:os.getcwd"}, "plain values only"),
        ({"config": "#" * 1_000_001}, "larger than 1 MB"),
        ({"config": "wan"}, "choose it in the list"),
        ({"config": "someone/repository"}, "Paste a file's text"),
        ({"config": str(presets()["wan"])}, "Paste a file's text"),
        ({"preset": str(presets()["wan"])}, "unknown preset"),
    ],
)
def test_a_wrong_config_is_refused_in_the_node(inputs, message):
    with pytest.raises(ConfigError, match=message):
        patched(Patcher(), **inputs)


class Weighted(vidattn.Attention):
    def __init__(self, heads: int):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(heads))


class Gated(vidattn.Attention):
    def forward(self, q, k, v, *, hidden_states, **options):
        return v * hidden_states.mean()


@pytest.mark.parametrize("cls", [Weighted, Gated])
def test_a_variant_that_needs_more_than_q_k_and_v_is_refused_by_name(monkeypatch, cls):
    monkeypatch.setitem(VARIANTS, "mine", cls)
    with pytest.raises(ConfigError, match=r"config:2: .* mine cannot run in ComfyUI"):
        patched(Patcher(), "attention: dense\noverrides: [{steps: {last: 1}, attention: mine}]")


@pytest.mark.parametrize("name", ["vsa", "sla"])
def test_the_variants_with_published_weights_are_refused(name):
    with pytest.raises(ConfigError, match=f"{name} cannot run in ComfyUI") as refusal:
        patched(Patcher(), f"type: {name}")
    assert ("sla-lora" in str(refusal.value)) == (name == "sla")


# Installing


def test_the_command_writes_a_file_that_gives_the_node(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    for _ in range(2):
        commands.main(["comfyui", str(tmp_path)])
    (path,) = (tmp_path / "custom_nodes").iterdir()
    names = runpy.run_path(str(path))
    assert names["NODE_CLASS_MAPPINGS"] == {"ApplyVidattn": Node}
    assert names["NODE_DISPLAY_NAME_MAPPINGS"] == {"ApplyVidattn": "Apply vidattn"}
    path.write_text("# mine")
    with pytest.raises(SystemExit, match="holds something else"):
        commands.main(["comfyui", str(tmp_path)])
    assert path.read_text() == "# mine"


def test_the_command_refuses_another_folder(tmp_path):
    with pytest.raises(SystemExit, match="is not ComfyUI's folder"):
        commands.main(["comfyui", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_the_node_loads_and_runs_without_diffusers(calls, monkeypatch):
    """tests/variants/test_registry.py holds the same for `import vidattn`, in a process of its own."""
    monkeypatch.delattr(vidattn, "comfyui")
    for name in {*sys.modules, "diffusers", "vidattn.diffusers"}:
        if name.startswith("vidattn.comfyui"):
            monkeypatch.delitem(sys.modules, name)
        elif name.removeprefix("vidattn.").partition(".")[0] == "diffusers":
            monkeypatch.setitem(sys.modules, name, None)  # Importing it now fails.
    fresh = importlib.import_module("vidattn.comfyui").NODE_CLASS_MAPPINGS["ApplyVidattn"]
    assert fresh is not Node
    assert fresh.INPUT_TYPES() == Node.INPUT_TYPES()
    fresh().apply(Patcher(), config="type: spy")[0].sample()
    assert len(calls) == LAYERS


def test_a_recording_has_each_calls_layer_and_step():
    model = patched(Patcher(), "{attention: bsa, overrides: [{steps: {first: 1}, attention: dense}]}")
    with vidattn.record(error=True) as recorded:
        model.sample(schedule(2))
    assert {(call.variant, call.step) for call in recorded} == {("dense", 0), ("bsa", 1)}
    assert {0, 1} <= {call.layer for call in recorded}


# Guidance


def test_two_forwards_with_the_same_latents_share_and_leave_nothing():
    model, shape = patched(Patcher(), "{preset: auto, min_tokens: 0}"), (1, 4, 4, 16, 16)
    passes = [{"text_tokens": 5}, {"text_tokens": 9}, {"text_tokens": 9, "seed": 1}]
    forward = model.forward
    model.forward = lambda sigma, options, **inputs: forward(sigma, options, **inputs, **options.get("own", {}))
    with watched(LAYERS) as seen:
        model.sample(schedule(3), passes=[{"own": own} for own in passes], shape=shape)
        assert not seen.bytes()
    assert seen.pattern() == "-s-" * 3


@pytest.mark.parametrize("sampler", [True, False])
def test_equal_halves_of_a_batch_share(sampler, monkeypatch, caplog):
    model, randn = patched(Patcher(), "{preset: auto, min_tokens: 0}"), torch.randn
    monkeypatch.setattr(torch, "randn", lambda size, **options: randn(size, **options)[[0, 0 if len(size) > 3 else 1]])
    with watched(LAYERS) as seen, torch.no_grad():
        if sampler:
            model.sample(shape=(2, 4, 4, 16, 16))
        else:
            model.forward(0.5, model.model_options["transformer_options"], shape=(2, 4, 4, 16, 16))
    assert seen.pattern() == "s"
    assert ["runs every step as the first" in warning for warning in warnings_in(caplog)] == [True] * (not sampler)


def test_the_tooltip_s_example_keeps_all_else_about_auto():
    example = Node.INPUT_TYPES()["optional"]["config"][1]["tooltip"].partition("such as ")[2].partition(". ")[0]
    assert config_of(patched(Patcher(), example)) == config_text(load("auto", sparsity=0.8))
