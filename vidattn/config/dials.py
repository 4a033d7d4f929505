"""Dials: one number that changes a config, and leaves all else about it as it is."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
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
            rules = _with_late_budget(rules, name, dials[name], place / name, owner)
    if "min_tokens" in dials:
        count, rules = read_count(dials["min_tokens"], "tokens", place / "min_tokens"), _without_short(rules)
        rules = [replace(rule, timing=rule.timing and "precision") for rule in rules]
        if count > 1:
            rules.append(Rule({"type": "dense"}, place / "min_tokens", tokens=Lengths(below=count)))
    return rules


def _with_late_budget(rules: list[Rule], name: str, value: Any, place: Place, owner: str) -> list[Rule]:
    """Sets the budget of each transformer's late steps, and keeps the steps before them from being sparser."""
    by_transformer = {x.transformer: n for n, x in enumerate(rules) if _is_late(x) and _budget(x, name) is not None}
    late = {n: with_budget(rules[n], name, value, place, owner) for n in by_transformer.values() or [0]}
    by_type = {rule.type: rule.attention[name] for rule in late.values()}
    return [late.get(n) or _no_sparser(rule, name, by_type.get(rule.type)) for n, rule in enumerate(rules)]


def warmup_for(default: Rule, old_default: Rule, rules: list[Rule]) -> list[Rule]:
    """Returns a preset's rules, with its warm-up moved to another default, or dropped if that has no such dial."""
    result = []
    for rule in rules:
        if not (rule.steps and rule.steps.are_first and rule.type == old_default.type):
            result.append(rule)
        elif name := next((x for x in BUDGETS if None not in (_budget(rule, x), _budget(default, x))), None):
            budget = min(_budget(rule, name), _budget(default, name))
            result.append(replace(rule, attention={**default.attention, name: budget}))
    return result


def with_budget(rule: Rule, name: str, value: Any, place: Place, owner: str) -> Rule:
    """Returns the rule with another value of the budget `name`, which was written at `place`."""
    if _budget(rule, name) is None:
        others = [other for other in BUDGETS if _budget(rule, other) is not None]
        hint = f"Its dial is {others[0]}" if others else f"It runs {show(rule.type)}"
        raise place.error(
            f"{owner} has no use for {name}. {hint}."
            + (" Try the preset bounded." * (name == "max_error" and rule.type == "cluster"))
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


def _is_late(rule: Rule) -> bool:
    """Tells whether a rule is for all layers and sizes, in all steps or in those from some step on."""
    steps = rule.steps
    to_the_end = steps is None or (not steps.backwards and isinstance(steps.stop, Fraction) and steps.stop == 1)
    return to_the_end and rule.layers is None and rule.size is None


def _no_sparser(rule: Rule, name: str, late: Any) -> Rule:
    """Keeps a rule for earlier steps from keeping fewer keys than the `late` ones do."""
    is_earlier = _is_late(rule) if rule.steps is None else not rule.steps.backwards
    own = _budget(rule, name) if is_earlier and late is not None else None
    return rule if own is None or own <= late else replace(rule, attention={**rule.attention, name: late})


def _without_short(rules: list[Rule]) -> list[Rule]:
    """Leaves out the rules that give short videos the stock attention."""

    def is_for_short(rule: Rule) -> bool:
        is_stock = rule.type == "dense" and getattr(rule.build(), "precision", None) is None
        is_by_size = rule.steps is None and rule.layers is None
        return is_stock and is_by_size and rule.size is not None and not rule.size.as_lengths().above

    return [rule for rule in rules if not is_for_short(rule)]
