"""The JSON schema of a config, for editors. Its keys, types and hints come from the variants' constructors."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from vidattn.config import spellings
from vidattn.config.arguments import defaults, value_schemas
from vidattn.config.build import EXAMPLE_SIZES
from vidattn.config.dials import BUDGETS
from vidattn.config.reader import presets
from vidattn.config.types import TRANSFORMERS
from vidattn.core.selection import UNSET
from vidattn.variants.base import Attention

Schema = dict[str, Any]


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}


def _any_case(words: Iterable[str]) -> Schema:
    """Returns a schema that takes the words in any case, as JSON Schema has no flag for that."""
    spelt = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c.replace(".", r"\.") for c in word) for word in words)
    return _text("|".join(spelt))


def _words(words: list[str]) -> list[Schema]:
    """Returns the schemas for a choice of words: an `enum` that editors complete from, and any other case."""
    return [{"enum": words}, _any_case(words)]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _mapping(properties: Mapping[str, Any], **more: Any) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


# Constructors check ranges in code, so their annotations lack these.
_FRACTION = {"type": "number", "minimum": 0, "maximum": 1}
_UP_TO_100_PERCENT = r"(?=\+?0*(100(\.0*)?|\d{0,2}(\.\d*)?)\s*%)" + spellings.PERCENT
_UP_TO_1 = r"(?=\+?0*(1(\.0*)?|\.\d*)?\s*$)" + spellings.FLOAT
_SHARE = [_FRACTION, _text(f"{_UP_TO_100_PERCENT}|{_UP_TO_1}")]
_COUNT = [{"type": "integer", "minimum": 0}, _text(spellings.INTEGER)]
_STEP_BOUND = [{"type": "integer", "minimum": 0}, _FRACTION, _text(_UP_TO_100_PERCENT)]
_NUMBERS = {"sparsity": _SHARE, "cdf_threshold": _SHARE, "max_error": _SHARE}
_SWITCHES = {
    "fuse_norm_rope": "Run q's and k's norm and RoPE in one kernel, where the model allows it.",
    "never_slower": "On a GPU other than Hopper, time cluster once, and run 16 bits or the stock attention if faster.",
}


def _forms(key: str, value: Schema) -> list[Schema]:
    """Returns the forms in which a config may give what pydantic describes as `value`."""
    match value:
        case {"anyOf": options}:
            return [form for option in options for form in _forms(key, option)]
        case {"const": str(word)}:
            return _words([word])
        case {"enum": words, "type": "string"}:
            return _words(words)
        case {"type": "null"}:
            return [value, _any_case([spellings.NONE])]
        case {"type": "boolean"}:
            return [value, _any_case(spellings.TRUTHS)]
        case {"type": "integer"}:
            return [value, _text(spellings.INTEGER)]
        case {"type": "number"}:
            return _NUMBERS.get(key, [value, _text(f"{spellings.INTEGER}|{spellings.FLOAT}|{spellings.PERCENT}")])
        case {"prefixItems": items} if all(item == {"type": "integer"} for item in items):
            sizes = {"items": {"type": "integer", "minimum": 1}, "minItems": len(items), "maxItems": len(items)}
            return [{"type": "array", **sizes}, _text(spellings.sizes_pattern(len(items)))]
    return [value]


def _variant(cls: type[Attention]) -> Schema:
    about, _, arguments = (inspect.getdoc(cls) or "").partition("\nArgs:")
    hints = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {5,}.*)*)", arguments, re.MULTILINE))
    usual, keys = defaults(cls), {}
    for key, value in value_schemas(cls).items():
        keys[key] = {"description": " ".join(hints.get(key, "").split()), "anyOf": _forms(key, value)}
        if usual.get(key, UNSET) is not UNSET:
            keys[key]["default"] = usual[key]
    required = [key for key in keys if key not in usual and key not in EXAMPLE_SIZES]
    return _mapping({"type": {"description": " ".join(about.split())}, **keys}, required=["type", *required])


def _steps() -> Schema:
    hints = {
        "first": "The first steps",
        "last": "The last steps",
        "from": "From this step on",
        "to": "Up to this step, which is excluded",
    }
    return _mapping(
        {key: {"description": f"{hint}: a count, or a share.", "anyOf": _STEP_BOUND} for key, hint in hints.items()},
        minProperties=1,
        dependencies={key: {"maxProperties": 1} for key in ("first", "last")},
    )


def _override() -> Schema:
    layers = {
        "description": "Counted from 0 in running order. -1 is the last.",
        "type": ["integer", "array"],
        "items": {"type": "integer"},
        "minItems": 1,
    }
    sizes = {
        name: _mapping(
            {
                key: {"description": f"Calls with {word} {unit} than this.", "anyOf": _COUNT}
                for key, word in (("below", "fewer"), ("above", "more"))
            },
            minProperties=1,
        )
        for name, unit in (("tokens", "queries"), ("pairs", "pairs of a query and a key"))
    }
    transformer = {"description": "One of a pipeline's transformers.", "anyOf": _words(list(TRANSFORMERS))}
    selectors = {"steps": _steps(), "layers": layers, **sizes, "transformer": transformer}
    return _mapping(
        {**selectors, "attention": _ref("attention")},
        required=["attention"],
        anyOf=[{"required": [name]} for name in selectors],
    )


def schema_text(variants: Mapping[str, type[Attention]]) -> str:
    """Returns the schema for configs of these variants, in draft 7, which editors support best."""
    names = sorted(variants)
    cases = [
        {"if": {"properties": {"type": _any_case([name])}, "required": ["type"]}, "then": _variant(variants[name])}
        for name in names
    ]
    stage = {"first": {"anyOf": _STEP_BOUND}} | {name: {"anyOf": _SHARE} for name in BUDGETS}
    file = {
        "version": {"enum": [1, "1"]},
        **{
            key: {"description": hint, "anyOf": [{"type": ["boolean", "null"]}, _any_case(spellings.TRUTHS)]}
            for key, hint in _SWITCHES.items()
        },
        "weights_id": {"description": "Pairs a saved config with its weights.", "type": ["string", "null"]},
        "preset": {"description": "The preset that this config differs from.", "anyOf": _words(list(presets()))},
        "attention": _ref("attention"),
        "sparsity": {"description": "The share of keys that the late steps skip.", "anyOf": _SHARE},
        "max_error": {"description": "The bound on each head's error in the late steps.", "anyOf": _SHARE},
        "min_tokens": {"description": "Calls with fewer queries run the stock attention.", "anyOf": _COUNT},
        "warmup": {
            "description": "Budgets for the first steps. The one with most keys wins, and has at least one step.",
            "type": ["array", "null"],
            "items": _mapping(stage, required=["first"], minProperties=2, maxProperties=2),
        },
        "overrides": {
            "description": "The last one that matches a call replaces `attention` whole.",
            "type": ["array", "null"],
            "items": _override(),
        },
    }
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `vidattn schema`.",
        "title": "vidattn config",
        "if": {"required": ["type"]},
        "then": _ref("variant"),
        "else": _mapping(
            file,
            anyOf=[{"required": [name]} for name in ("attention", "preset")],
            dependencies={name: ["preset"] for name in BUDGETS},
        ),
        "definitions": {
            "type": {"anyOf": _words(names)},
            "attention": {"if": {"type": "string"}, "then": _ref("type"), "else": _ref("variant")},
            "variant": {"type": "object", "properties": {"type": _ref("type")}, "required": ["type"], "allOf": cases},
        },
    }
    return json.dumps(schema, indent=2)
