"""Reads one override of a config: its selectors, and its variant."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Integral
from typing import Any

from vidattn.config.errors import Place, check_keys, show, suggest
from vidattn.config.spellings import number, percent
from vidattn.config.types import SELECTORS, TRANSFORMERS, Bound, Lengths, Rule, Steps

_MAX_COUNT = 2**63 - 1
_EXAMPLES = {"tokens": 12000, "pairs": 100000000}


def is_list(data: Any) -> bool:
    return isinstance(data, Sequence) and not isinstance(data, str | bytes)


def read_attention(data: Mapping[str, Any], place: Place) -> Any:
    if "attention" not in data:
        raise place.error("the key 'attention' is missing, as in `attention: {type: bsa}`")
    if isinstance(attention := data["attention"], str):
        return {"type": attention}
    return dict(attention) if isinstance(attention, Mapping) else attention  # Its owner may change it later.


def read_override(data: Any, place: Place) -> Rule:
    check_keys(data, [*SELECTORS, "attention"], place)
    if data.keys().isdisjoint(SELECTORS):
        raise place.error("an override needs 'steps', 'layers', 'tokens', 'pairs' or 'transformer'")
    return Rule(
        read_attention(data, place),
        place / "attention",
        _steps(data["steps"], place / "steps") if "steps" in data else None,
        _layers(data["layers"], place / "layers") if "layers" in data else None,
        _lengths(data, "tokens", place) if "tokens" in data else None,
        _transformer(data["transformer"], place / "transformer") if "transformer" in data else None,
        _lengths(data, "pairs", place) if "pairs" in data else None,
    )


def _lengths(rule: Mapping[str, Any], unit: str, place: Place) -> Lengths:
    data, place = rule[unit], place / unit
    check_keys(data, ["below", "above"], place)
    if not data:
        raise place.error(f"expected 'below', 'above' or both, as in {{below: {_EXAMPLES[unit]}}}")
    lengths = Lengths(**{key: read_count(value, unit, place / key) for key, value in data.items()})
    if lengths.below is not None and lengths.below <= (lengths.above or 0) + 1:
        raise place.error(f"no call has that many {unit}, as both ends are excluded, got {show(data)}")
    return lengths


def read_count(value: Any, unit: str, place: Place) -> int:
    """Returns a count of `tokens` or of `pairs`."""
    count = number(value.strip()) if isinstance(value, str) else value
    # A float is refused even if it is whole: 12.000 is how some write twelve thousand.
    if isinstance(count, bool) or not isinstance(count, Integral) or not 0 <= int(count) <= _MAX_COUNT:
        raise place.error(f"expected a count of {unit} in plain digits, such as {_EXAMPLES[unit]}, got {show(value)}")
    return int(count)


def _transformer(data: Any, place: Place) -> str:
    name = data.strip().lower() if isinstance(data, str) else None
    if name not in TRANSFORMERS:
        raise place.error(f"unknown transformer {show(data)}. {suggest(data, TRANSFORMERS, 'transformers')}")
    return name


def _layers(data: Any, place: Place) -> tuple[int, ...]:
    layers = tuple(data) if is_list(data) else (data,)
    if not layers:
        raise place.error("expected at least one layer")
    for position, layer in enumerate(layers):
        if isinstance(layer, bool) or not isinstance(layer, int):
            raise (place / position).error(f"expected layer numbers, as in [0, 1, -1], got {show(layer)}")
    return layers


def _steps(data: Any, place: Place) -> Steps:
    check_keys(data, ["first", "last", "from", "to"], place)
    bounds = {key: read_bound(value, place / key) for key, value in data.items()}
    if not bounds or (len(bounds) > 1 and bounds.keys() != {"from", "to"}):
        raise place.error(f"expected either 'first', or 'last', or 'from' and 'to', got {show(data)}")
    if "first" in bounds:
        return Steps(0, bounds["first"])
    if "last" in bounds:
        return Steps(0, bounds["last"], backwards=True)
    start, stop = bounds.get("from", 0), bounds.get("to", Fraction(1))
    if len(bounds) == 2 and type(start) is type(stop) and start >= stop:
        raise place.error(f"'from' must be below 'to', which is excluded, got {show(data)}")
    return Steps(start, stop)


def read_bound(value: Any, place: Place) -> Bound:
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    share = percent(value) if isinstance(value, str) else None
    if isinstance(value, float) and math.isfinite(value):
        share = Fraction(str(value))  # The decimal as typed, so that a half step rounds as it looks.
    if share is None or not 0 <= share <= 1:
        raise place.error(f"expected a count of steps such as 10, or a share from 0% to 100%, got {show(value)}")
    return share
