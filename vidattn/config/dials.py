"""Dials: one number that changes a config, and leaves all else about it as it is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vidattn.config.arguments import convert, defaults, keys_of
from vidattn.config.build import build_example, class_of
from vidattn.config.errors import Place, show
from vidattn.config.selectors import read_count
from vidattn.config.types import Lengths, Rule

BUDGETS = "sparsity", "max_error"  # A lower value of either keeps more keys.
DIALS = *BUDGETS, "min_tokens"


def with_dials(rules: list[Rule], dials: Mapping[str, Any], place: Place, owner: str) -> list[Rule]:
    """Returns the rules with those of the `DIALS` turned that `dials` holds. `owner` names the config in errors."""
    for name in BUDGETS:
        if name in dials:
            default = with_budget(rules[0], name, dials[name], place / name, owner)
            rules = [default, *(_no_sparser(rule, default, name) for rule in rules[1:])]
    if "min_tokens" in dials:
        count, rules = read_count(dials["min_tokens"], "tokens", place / "min_tokens"), _without_short(rules)
        if count > 1:
            rules.append(Rule({"type": "dense"}, place / "min_tokens", tokens=Lengths(below=count)))
    return rules


def with_budget(rule: Rule, name: str, value: Any, place: Place, owner: str) -> Rule:
    """Returns the rule with another value of the budget `name`, which was written at `place`."""
    if _budget(rule, name) is None:
        others = [other for other in BUDGETS if _budget(rule, other) is not None]
        hint = f"Its dial is {others[0]}" if others else f"It runs {show(rule.type)}"
        raise place.error(
            f"{owner} has no use for {name}. {hint}." + (" Try the preset bounded." * (name == "max_error"))
        )
    value = convert(class_of(rule.attention, rule.place), name, value, place)
    if value is None:
        raise place.error("expected a share, such as 80%, got nothing")
    build_example(attention := {**rule.attention, name: value}, place.parent)
    return replace(rule, attention=attention)


def _budget(rule: Rule, name: str) -> Any:
    """Returns the value of a budget in a rule, perhaps its variant's default, or None if it does not go by that."""
    cls = class_of(rule.attention, rule.place)
    if name not in keys_of(cls):
        return None
    if name in rule.attention:
        return convert(cls, name, rule.attention[name], rule.place / name)
    built, usual = build_example(rule.attention, rule.place), defaults(cls).get(name)
    return getattr(getattr(built, "selection", None), name, usual)


def _no_sparser(rule: Rule, default: Rule, name: str) -> Rule:
    """Keeps a rule for the first steps from keeping fewer keys than the late steps do."""
    if rule.steps is None or not rule.steps.are_first or rule.type != default.type:
        return rule
    own, late = _budget(rule, name), default.attention[name]
    return rule if own is None or own <= late else replace(rule, attention={**rule.attention, name: late})


def _without_short(rules: list[Rule]) -> list[Rule]:
    """Leaves out the rules that give short videos the stock attention."""

    def is_for_short(rule: Rule) -> bool:
        is_stock = rule.type == "dense" and getattr(rule.build(), "precision", None) is None
        return is_stock and rule.is_for_all_but_size and rule.size is not None and not rule.size.as_lengths().above

    return [rule for rule in rules if not is_for_short(rule)]
