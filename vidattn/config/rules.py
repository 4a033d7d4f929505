"""Turns the data of a config into its rules: a preset's first, then its dials, then its own overrides."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vidattn.config.build import build_example, class_of
from vidattn.config.dials import BUDGETS, DIALS, warmup_for, with_budget, with_dials
from vidattn.config.errors import Place, check_keys, show, suggest
from vidattn.config.reader import Source, file_of, presets, read
from vidattn.config.selectors import is_list, read_attention, read_bound, read_override
from vidattn.config.spellings import unquoted
from vidattn.config.types import Config, Rule, Steps

KEYS = "version", "preset", "attention", *DIALS, "warmup", "overrides", "fuse_norm_rope", "never_slower", "weights_id"


def load(source: Source | Config, **dials: Any) -> Config:
    """Reads a config, turns any `dials`, and checks all that can be checked without a model."""
    dials = {name: value for name, value in dials.items() if value is not None}
    config = source if isinstance(source, Config) else replace(as_config(*read(source)), file=file_of(source))
    if not dials:
        return config
    owner = next((f"the preset {name}" for name, file in presets().items() if file == config.file), "this config")
    return replace(config, rules=tuple(with_dials(list(config.rules), dials, Place("apply"), owner)))


def as_config(data: Any, place: Place) -> Config:
    """Checks the data of a config, whose root is at `place`, and returns its rules."""
    if (
        isinstance(data, Mapping)
        and "type" in data
        and not {"attention", "overrides", "version", "preset"} & data.keys()
    ):
        return Config(tuple(_checked([Rule(dict(data), place)])))
    if isinstance(data, Mapping) and data.get("version", 1) not in (1, "1"):
        raise (place / "version").error(f"this release reads version 1, got {show(data['version'])}")
    check_keys(data, KEYS, place)
    own = [read_override(item, place / "overrides" / n) for n, item in enumerate(_items(data, "overrides", place))]
    preset = _preset(data["preset"], place / "preset") if "preset" in data else None
    rules = _rules(data, place, preset, own)
    if not isinstance(weights_id := data.get("weights_id"), str | None):
        raise (place / "weights_id").error(f"expected the id that save wrote, got {show(weights_id)}")
    timing = None if preset is None else preset.rules[0].timing
    if not _switch(data, "never_slower", place, timing is not None):
        timing = None
    else:
        timing = "precision" if "min_tokens" in data else timing or "all"
    fuses = _switch(data, "fuse_norm_rope", place, preset is not None and preset.fuse_norm_rope)
    return Config(tuple(replace(rule, timing=timing) for rule in rules), weights_id=weights_id, fuse_norm_rope=fuses)


def _switch(data: Mapping[str, Any], key: str, place: Place, inherited: bool) -> bool:
    value = unquoted(given) if isinstance(given := data.get(key), str) else given
    if not isinstance(value, bool | None):
        raise (place / key).error(f"expected true or false, got {show(value)}")
    return inherited if value is None else value


def _checked(rules: list[Rule]) -> list[Rule]:
    seen = set()
    for rule in rules:
        class_of(rule.attention, rule.place)
        if (identity := rule.identity()) not in seen:
            build_example(rule.attention, rule.place)  # A rule that no layer ends up using must still be right.
            seen.add(identity)
    return rules


def _is_preset(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower() in presets()


def _rules(data: Mapping[str, Any], place: Place, preset: Config | None, own: list[Rule]) -> list[Rule]:
    """Returns the rules of a file, given its preset and its `own` overrides."""
    if preset is not None:
        default, *others = preset.rules
        owner = f"the preset {data['preset'].strip().lower()}"
    elif dial := next((name for name in BUDGETS if name in data), None):
        example = f"`{{preset: {'auto, sparsity: 80%' if dial == 'sparsity' else 'bounded, max_error: 0.03'}}}`"
        raise (place / dial).error(f"here, {dial} turns a preset, as in {example}. A variant's goes inside attention.")
    else:
        others = []
    if "attention" in data or "preset" not in data:
        (given,), owner = _checked([Rule(read_attention(data, place), place / "attention")]), "this attention"
        default, others = given, warmup_for(given, default, others) if others else []
    if data.get("warmup") is not None:
        others = [*_warmup(default, data, place, owner), *(x for x in others if not (x.steps and x.steps.are_first))]
    if "preset" in data:  # The dials are the preset's, and the file's own overrides have the last word.
        return [*with_dials([default, *others], data, place, owner), *_checked(own)]
    return with_dials([default, *others, *_checked(own)], data, place, owner)


def _items(data: Mapping[str, Any], key: str, place: Place) -> Any:
    items = [] if data.get(key) is None else data[key]
    if not is_list(items):
        raise (place / key).error(f"expected a list, each item starting with '- ', got {show(items)}")
    return items


def _preset(name: Any, place: Place) -> Config:
    """Reads a preset, and never a file: configs are shared, and must not read what their sender names."""
    if not _is_preset(name):
        raise place.error(f"unknown preset {show(name)}. {suggest(name, presets(), 'presets')}")
    return load(name)


def _warmup(default: Rule, data: Mapping[str, Any], place: Place, owner: str) -> list[Rule]:
    """Returns a rule for each stage of a warm-up. The one with most keys comes last, and has at least one step."""
    stages = []
    for position, stage in enumerate(_items(data, "warmup", place)):
        here = place / "warmup" / position
        check_keys(stage, ["first", *BUDGETS], here)
        if "first" not in stage or len(stage) != 2:
            raise here.error(f"expected 'first' and one dial, as in {{first: 10%, sparsity: 50%}}, got {show(stage)}")
        (name,) = stage.keys() - {"first"}
        rule = with_budget(default, name, stage[name], here / name, owner)
        if first := read_bound(stage["first"], here / "first"):
            stages.append((rule.attention[name], replace(rule, place=here / "first", steps=Steps(0, first))))
    rules = [rule for _, rule in sorted(stages, key=lambda stage: -stage[0])]
    return [*rules, replace(rules[-1], steps=Steps(0, 1))] if rules else []
