"""Writes configs and plain data as YAML that `parser.parse` reads back."""

import json
import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import yaml

from vidattn.config.errors import Place, show
from vidattn.config.parser import parse
from vidattn.config.spellings import unquoted
from vidattn.config.types import Bound, Config, Rule, Steps


class _Dumper(yaml.SafeDumper):
    """PyYAML's dumper, which by itself quotes only the text that YAML 1.1 would misread."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes text that we would read as another type, or that would not stay on one line."""
        plain = isinstance(unquoted(text), str) and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')

    def ignore_aliases(self, data: Any) -> bool:
        """Writes a repeated value out each time, so that each rule can be edited alone."""
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(data: Any, *, one_line: bool = False) -> str:
    """Returns a mapping as the text of a file, or as one line with no line break."""
    if one_line:
        return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=True, width=sys.maxsize).strip()
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)


def plain_variant(attention: Mapping[str, Any], place: Place) -> dict[str, Any]:
    """Returns a variant's mapping as plain data, or refuses one that would not read back."""
    try:
        plain = json.loads(json.dumps(dict(attention)))
        if dump(parse(dump(plain), place.source)[0]) == dump(plain):  # As text, since NaN equals nothing.
            return plain
    except (TypeError, ValueError):
        pass
    raise place.error(f"to be written down, a variant must hold only values that YAML can, got {show(attention)}")


def config_text(config: Config) -> str:
    """Returns the text of a file with the same rules."""
    default, *overrides = map(_rule, config.rules)
    head: dict[str, Any] = {"version": 1} | ({} if config.weights_id is None else {"weights_id": config.weights_id})
    head |= {"fuse_norm_rope": True} if config.fuse_norm_rope else {}
    return dump(head | default | ({"overrides": overrides} if overrides else {}))


def _rule(rule: Rule) -> dict[str, Any]:
    selectors = {
        "steps": rule.steps and _steps(rule.steps),
        "layers": rule.layers and list(rule.layers),
        "tokens": rule.tokens and rule.tokens.limits(),
        "pairs": rule.pairs and rule.pairs.limits(),
        "transformer": rule.transformer,
    }
    given = {name: value for name, value in selectors.items() if value is not None}
    return given | {"attention": plain_variant(rule.attention, rule.place)}


def _steps(steps: Steps) -> dict[str, int | str]:
    if steps.start == 0:
        return {"last" if steps.backwards else "first": _bound(steps.stop)}
    return {"from": _bound(steps.start)} | ({} if _bound(steps.stop) == "100%" else {"to": _bound(steps.stop)})


def _bound(bound: Bound) -> int | str:
    return bound if isinstance(bound, int) else f"{Decimal(100 * bound.numerator) / bound.denominator:f}%"
