"""Presets as a base, their dials, the warm-up, and the selector by pairs."""

import pytest
import torch
import yaml

import vidattn
from tests.helpers import tiny_models
from tests.helpers.schema import VALIDATOR
from tests.helpers.tiny_pipelines import PIPELINES
from vidattn import AttentionSchedule, ConfigError
from vidattn.config.reader import presets
from vidattn.config.rules import load
from vidattn.config.writer import config_text
from vidattn.core.runs import Step
from vidattn.diffusers.forward.hooks import installation_of
from vidattn.variants import Dense

LONG = 32_760


def variant(config, step=19, steps=20, queries=LONG, keys=None, layer=0):
    return AttentionSchedule(config, layers=2)[layer].choose(Step(step, steps)).variant(queries, keys or queries)


def budgets(config, steps=20):
    variants = [variant(config, step, steps) for step in range(steps)]
    return [x.max_error or x.selection.sparsity for x in variants]


def applied(*config, **dials):
    vidattn.apply(model := tiny_models.wan()[0], *config, **dials)
    return installation_of(model).config


@pytest.mark.parametrize("steps", [1, 2, 4, 10, 20, 50])
def test_auto_keeps_half_of_the_keys_in_the_first_tenth_and_never_more_later(steps):
    found = budgets("auto", steps)
    assert found == sorted(found) and max(found[: max(1, steps // 10)]) <= 0.5


@pytest.mark.parametrize(
    ("preset", "dial", "value"),
    [*(("auto", "sparsity", x) for x in (0.8, 0.95, 0.6, 0.3, 0)), ("fast", "sparsity", 0.7), ("ltx", "sparsity", 0.9)]
    + [("bounded", "max_error", x) for x in (0.1, 0.01)],
)
def test_a_dial_sets_the_late_steps_and_no_earlier_one_keeps_fewer_keys(preset, dial, value):
    config, before = applied(preset, **{dial: value}), budgets(preset)
    assert budgets(config) == [value if x == before[-1] else min(x, value) for x in before]
    for new, old in zip(config.rules, load(preset).rules, strict=True):
        assert {**new.attention, dial: 0} == {**old.attention, dial: 0} and (new.steps, new.size) == (
            old.steps,
            old.size,
        )
    assert config_text(load({"preset": preset, dial: f"{100 * value:g}%"})) == config_text(config)


def test_dials_alone_turn_the_default_that_has_them():
    assert config_text(applied(sparsity="80%")) == config_text(applied("auto", sparsity=0.8))
    assert config_text(applied(max_error=0.1)) == config_text(applied("bounded", max_error=0.1))


def test_a_dial_turns_a_variant_s_default_and_leaves_a_dense_warm_up():
    assert variant(applied({"type": "bsa"}, sparsity=0.5)).selection.sparsity == 0.5
    config = applied("bsa-warmup", sparsity=0.5)
    assert isinstance(variant(config, step=0, layer=1), Dense) and variant(config, layer=1).selection.sparsity == 0.5


@pytest.mark.parametrize("preset", ["auto", "fast", "bounded", "bsa"])
@pytest.mark.parametrize("count", [0, 500, 40_000])
def test_min_tokens_replaces_the_rule_for_short_videos(preset, count):
    config = applied(preset, min_tokens=count)
    for queries, keys in [(1, 1), (499, 10**6), (500, 500), (12_000, 12_000), (39_999, 39_999), (40_000, 64)]:
        assert isinstance(variant(config, queries=queries, keys=keys), Dense) == (queries < count)


@pytest.mark.parametrize(
    ("queries", "keys", "is_stock"),
    [(9999, 9999, True), (10_000, 10_000, False), (4680, 4680, True), (4680, 32_760, False), (64, 10**7, True)],
)
def test_auto_weighs_the_work_of_a_call(queries, keys, is_stock):
    assert isinstance(variant("auto", queries=queries, keys=keys), Dense) == is_stock


def test_a_call_s_own_keys_select_its_rule():
    rule = {"pairs": {"above": 20, "below": 40}, "attention": {"type": "bsa"}}
    schedule, q = AttentionSchedule({"attention": "dense", "overrides": [rule]}, layers=1), torch.zeros(1, 4, 1, 8)
    with vidattn.record() as calls:
        for keys in (5, 6, 9, 10):
            schedule(q, *[torch.zeros(1, keys, 1, 8)] * 2)
    assert [call.variant for call in calls] == ["dense", "bsa", "bsa", "dense"]


def test_a_file_s_overrides_come_after_its_preset_s_and_its_dials():
    rule = {"layers": [1], "steps": {"first": 1}, "attention": {"type": "cluster", "sparsity": 0.9}}
    VALIDATOR.validate(data := {"preset": "Fast", "sparsity": "80%", "min_tokens": 100, "overrides": [rule]})
    assert variant(data, step=0, layer=1, queries=5).selection.sparsity == 0.9
    assert isinstance(variant(data, queries=5), Dense) and budgets(data)[-1] == 0.8


def test_a_warm_up_of_one_s_own():
    stages = [{"first": 3, "sparsity": "70%"}, {"first": "1%", "sparsity": 0.2}]
    VALIDATOR.validate(data := {"attention": {"type": "cluster", "sparsity": 0.9}, "warmup": stages})
    assert budgets(data, 4) == [0.2, 0.7, 0.7, 0.9]
    assert budgets(data | {"warmup": stages[::-1]}, 4) == [0.2, 0.7, 0.7, 0.9]
    assert budgets({"preset": "auto", "warmup": []}, 2) == [0.86] * 2
    assert budgets({"preset": "auto", "warmup": [{"first": 0, "sparsity": 0}]}, 2) == [0.86] * 2
    assert budgets({"preset": "auto", "warmup": None}) == budgets("auto")


def test_a_preset_s_warm_up_follows_another_attention():
    data = {"preset": "auto", "attention": {"type": "bsa", "sparsity": 0.6}}
    assert budgets_of(data) == [("bsa", 0.49), ("bsa", 0.6), ("bsa", 0.6)]
    assert budgets_of(data | {"attention": "dense"}) == [("dense", None)] * 3
    assert budgets_of(data | {"preset": "bsa-warmup"}) == [("dense", None), ("bsa", 0.6), ("bsa", 0.6)]


def budgets_of(config, transformer=None):
    layer = AttentionSchedule(config, layers=3)[1]
    variants = [layer.choose(Step(n, 10), transformer).variant(LONG, LONG) for n in (0, 2, 9)]
    return [(x._type_name(), getattr(getattr(x, "selection", None), "sparsity", None)) for x in variants]


def test_a_dial_finds_the_late_steps_in_an_override():
    late = {"steps": {"from": "50%"}, "attention": {"type": "cluster", "sparsity": 0.9}}
    data = {"attention": {"type": "cluster", "sparsity": 0.5}, "overrides": [late]}
    assert [budgets(load(data, sparsity=x), 2) for x in (0.7, 0.3)] == [[0.5, 0.7], [0.3, 0.3]]


def test_dials_turn_each_transformer_of_a_saved_folder(tmp_path):
    pipe = PIPELINES["wan_22"]()[0]
    vidattn.apply(pipe.transformer, "auto"), vidattn.apply(pipe.transformer_2, "fast")
    vidattn.save(pipe, tmp_path)
    vidattn.apply(pipe, tmp_path, sparsity=0.7, min_tokens=0)
    for model, first in ((pipe.transformer, 0.49), (pipe.transformer_2, 0.65)):
        assert budgets(config := installation_of(model).config, 4) == [first, 0.7, 0.7, 0.7]
        assert not isinstance(variant(config, queries=5), Dense)


@pytest.mark.parametrize("preset", ["fast", "bounded", "wan", "hunyuan", "cogvideox", "ltx"])
def test_a_preset_is_saved_as_its_resolved_rules(preset, tmp_path):
    assert yaml.safe_load(presets()[preset].read_text(encoding="utf-8"))["preset"] == "auto"
    vidattn.apply(model := tiny_models.wan()[0], preset)
    vidattn.save(model, tmp_path)
    assert yaml.safe_load((tmp_path / "vidattn.yaml").read_text()).keys() == {
        "version",
        "fuse_norm_rope",
        "attention",
        "overrides",
    }
    assert config_text(applied(tmp_path)) == config_text(load(preset)) and budgets(applied(tmp_path)) == budgets(preset)


@pytest.mark.parametrize(
    ("config", "dials", "message"),
    [
        ("dense", {"sparsity": 0.8}, "the preset dense has no use for sparsity"),
        ("topk", {"sparsity": 0.8}, "no use for sparsity. It runs 'topk'"),
        ("bounded", {"sparsity": 0.8}, "no use for sparsity. Its dial is max_error"),
        ("auto", {"max_error": 0.1}, "no use for max_error. Its dial is sparsity. Try the preset bounded"),
        ({"type": "bsa", "cdf_threshold": 0.5}, {"sparsity": 0.8}, "this config has no use for sparsity"),
        ("auto", {"sparsity": 80}, "sparsity must be a share from 0 to 1"),
        ("auto", {"sparsity": True}, "sparsity: expected a number"),
        ("auto", {"sparsity": "0,8"}, "write the decimal point"),
        ("auto", {"min_tokens": -1}, "min_tokens: expected a count"),
        ("auto", {"min_tokens": 1e4}, "min_tokens: expected a count"),
        ({"preset": "atuo"}, {}, "unknown preset 'atuo'. Did you mean 'auto'"),
        ({"preset": str(presets()["auto"])}, {}, "unknown preset"),
        ({"preset": None}, {}, "unknown preset nothing"),
        ({"preset": "auto", "sparsity": None}, {}, "sparsity: expected a share"),
        ({"preset": "auto", "type": "bsa"}, {}, "unknown key 'type'"),
        ({"sparsity": 0.8}, {}, "sparsity turns a preset"),
        ({"preset": "auto", "warmup": [{"first": 1}]}, {}, r"warmup\[0\]: expected 'first' and one dial"),
        ({"preset": "auto", "warmup": [{"first": 1, "max_error": 0.1}]}, {}, "no use for max_error"),
        ({"preset": "auto", "warmup": [{"first": 1, "sparsity": 5}]}, {}, r"warmup\[0\].sparsity: sparsity must be"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_model_as_it_was(config, dials, message):
    vidattn.apply(model := tiny_models.wan()[0], "bsa")
    before = installation_of(model)
    with pytest.raises(ConfigError, match=message):
        vidattn.apply(model, config, **dials)
    assert installation_of(model) is before
