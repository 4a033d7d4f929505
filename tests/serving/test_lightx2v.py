"""The host in LightX2V, against a stand-in. `make test-serving` runs it in the real engine."""

import importlib
import sys
import weakref
from pathlib import Path

import pytest
import torch

from tests.serving.cases import AUTO, BSA, LAYERS, RULES, STEPS, expected, noise
from vidattn.serving import plugins

pytestmark = pytest.mark.no_gpu

WAN = "lightx2v/models/networks/wan/model.py"
SOURCE = Path(__file__).with_name("lightx2v_stand_in.py").read_text(encoding="utf-8")


@pytest.fixture
def start(configure, monkeypatch, tmp_path):
    """Calls the plug-in before the engine's Wan is imported, as the engine does, and gives that module."""
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])

    def started(config, source=SOURCE, path=WAN):
        for name, text in {path: source, "lightx2v_platform/base/global_var.py": "AI_DEVICE = 'cpu'"}.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        configure(config)
        plugins.lightx2v()
        return importlib.import_module(WAN.removesuffix(".py").replace("/", "."))

    yield started
    for name in [name for name in sys.modules if name.startswith("lightx2v")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["WanModel", "WanDistillModel"])
@pytest.mark.parametrize(("config", "seq_parallel"), [(RULES, False), (RULES, True), (AUTO, False)])
def test_a_call_gets_its_layer_step_grid_and_branch(name, config, seq_parallel, start, said):
    model = getattr(start(config), name)(seq_parallel=seq_parallel)
    torch.testing.assert_close(model.generate(noise(), {}), expected(config, noise()))
    assert model.own_calls == 0 and f"2 video self-attention layers of {name}" in said()[-1]


def test_rules_select_by_expert(start):
    module = start({"attention": "dense", "overrides": [{"transformer": "transformer_2", "attention": BSA}]})
    results = [module.WanModel(f"wan2.2_moe_{level}_noise").generate(noise(), {}) for level in ("high", "low")]
    torch.testing.assert_close(results, [expected(config, noise()) for config in ("dense", BSA)])


@pytest.mark.parametrize(
    ("config", "name", "settings", "why"),
    [
        ("auto", "WanModel", {}, "the config makes them dense"),
        (RULES, "WanAudioModel", {}, "does not know that model"),
        (RULES, "WanModel", {"self_attn_1_type": "spas_sage_attn2"}, "spas_sage_attn2, and not a dense back end"),
        (RULES, "WanModel", {"feature_caching": "Ada"}, "feature_caching is Ada"),
        (RULES, "WanModel", {"seq_parallel": True, "parallel": {"seq_p_attn_type": "ring"}}, "seq_p_attn_type is ring"),
    ],
)
def test_what_is_not_served_is_left_to_the_engine_by_name(config, name, settings, why, start, said):
    model = getattr(start(config), name)(**settings)
    model.generate(noise(), {})
    assert model.own_calls >= LAYERS * STEPS * 2 and sum(why in message for message in said()) == 1


def test_state_dies_with_a_cancelled_requests_inputs_and_does_not_reach_one_that_reuses_them(start):
    model, inputs = start(config := {"type": "cluster", "reuse": 2}).WanModel(), {}
    model.generate(noise(seed=1), inputs, steps=1)
    torch.testing.assert_close(model.generate(noise(), inputs), expected(config, noise()))
    model.generate(noise(seed=1), inputs, steps=1)
    (run,) = map(weakref.ref, inputs.values())
    del inputs
    assert run() is None


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ("atuo", {}, "no such file or preset"),
        ("auto", {"path": WAN.replace("model.py", "wan.py")}, "not recognise this version of LightX2V.* no module"),
        ("auto", {"source": SOURCE.replace("grid_sizes", "grid")}, "infer_self_attn takes no grid_sizes"),
    ],
)
def test_a_wrong_config_or_engine_stops_the_start(config, changes, message, start):
    with pytest.raises(SystemExit, match=message):
        start(config, **changes)
