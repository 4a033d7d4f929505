"""The node: its inputs, and the config that they give."""

import functools
import warnings
from typing import Any

from vidattn.comfyui.patch import Patch
from vidattn.config.build import build_example
from vidattn.config.errors import error_at, show, suggest
from vidattn.config.parser import parse
from vidattn.config.reader import MAX_BYTES, presets
from vidattn.config.rules import as_config, load
from vidattn.config.types import TRANSFORMERS, Config, Rule

DEFAULT_PRESET = "auto"


class ApplyVidattn:
    """Takes a model and a preset or YAML text, and returns a patched copy of the model."""

    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs the model's self-attention with vidattn. The console says what runs, and what does not."
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        """Describes the inputs to ComfyUI."""
        preset = {"default": DEFAULT_PRESET, "tooltip": "Used if config is empty."}
        config = {
            "default": "",
            "multiline": True,
            "dynamicPrompts": False,  # Or the browser would take the braces of YAML for a choice of words.
            "tooltip": "A config as YAML text, such as {preset: auto, sparsity: 80%}. It replaces the preset above.",
        }
        transformer = {
            "default": TRANSFORMERS[0],
            "tooltip": "Only for rules that name a transformer. Wan 2.2's low-noise expert is transformer_2.",
        }
        return {
            "required": {"model": ("MODEL",), "preset": (list(_usable_presets()), preset)},
            "optional": {"config": ("STRING", config), "transformer": (list(TRANSFORMERS), transformer)},
        }

    def apply(
        self, model: Any, preset: str = DEFAULT_PRESET, config: str = "", transformer: str = TRANSFORMERS[0]
    ) -> tuple[Any]:
        """Returns a clone of the model with the config in it. A wrong config raises before anything is cloned."""
        if not isinstance(config, str):
            raise TypeError(f"config must be YAML text, got {show(config)}")
        if transformer not in TRANSFORMERS:
            raise ValueError(f"transformer must be one of {', '.join(TRANSFORMERS)}, got {show(transformer)}")
        rules = (_from_text(config) if config.strip() else _from_preset(preset)).for_transformer(transformer)
        for rule in rules.rules:
            if _needs_the_layer(rule):
                cause = f"{rule.type} cannot run in ComfyUI: it needs weights of its own or its layer's input."
                raise (rule.place / "type").error(f"{cause} Use it through diffusers.")
        return (Patch(model, rules).applied_to(model.clone()),)


def _from_text(text: str) -> Config:
    """Reads YAML text. Workflows are shared, so the text is never taken as the name of a file or a repository."""
    if len(text) > MAX_BYTES:
        raise error_at("config", None, "larger than 1 MB, which is too large for a config")
    data, place = parse(text.replace("\N{NO-BREAK SPACE}", " "), "config")
    if isinstance(data, str):
        raise place.error(
            f"expected YAML such as {{preset: auto, sparsity: 80%}}, got {show(data)}. "
            "Paste a file's text, not its name. To use a preset, choose it in the list and leave this empty."
        )
    return as_config(data, place)


def _from_preset(name: str) -> Config:
    """Reads a preset, and nothing else that has that name."""
    if name not in presets():
        raise error_at("preset", None, f"unknown preset {show(name)}. {suggest(name, _usable_presets(), 'presets')}")
    return load(presets()[name])


@functools.cache
def _usable_presets() -> tuple[str, ...]:
    """Lists the presets that can run in ComfyUI."""
    with warnings.catch_warnings(action="ignore"):  # A preset's warnings are for those who choose it.
        return tuple(name for name, path in presets().items() if not any(map(_needs_the_layer, load(path).rules)))


def _needs_the_layer(rule: Rule) -> bool:
    """Tells whether a rule's variant needs more than q, k and v: weights, the layer's sizes, or its input."""
    variant = build_example(rule.attention, rule.place)
    return variant is None or variant._needs_hidden_states or next(variant.parameters(), None) is not None
