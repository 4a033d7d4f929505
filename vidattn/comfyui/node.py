"""The node: its inputs, and the config that they give."""

import functools
import logging
from typing import Any

from vidattn.comfyui.patch import Patch
from vidattn.config.build import build_example
from vidattn.config.errors import error_at, show, suggest
from vidattn.config.parser import parse
from vidattn.config.reader import MAX_BYTES, presets
from vidattn.config.rules import as_config, load
from vidattn.config.types import TRANSFORMERS, Config, Rule

DEFAULT_PRESET = "auto"
OWN = -1  # A number input cannot be empty, so this value of a dial keeps the preset's own.

# These ruin a video on stock weights, so the list leaves them out. Saved workflows may still name them.
_FOR_OWN_WEIGHTS = "longcat", "softpick"

_TOOLTIPS = {
    "model": "A video model. The order of this node among LoRAs and attention nodes does not matter.",
    "preset": "auto suits any model, and fast skips more. sla-lora needs its own weights: a LoRA distilled with SLA.",
    "config": "Optional. YAML text, such as {preset: auto, sparsity: 80%}. It replaces the preset above.",
    "transformer": "Only for a config whose rules name a transformer. Wan 2.2's low-noise expert is transformer_2.",
    "sparsity": "The share of keys that the late steps skip, from 0 to 1. Higher is faster, and lower is closer to "
    "dense attention. -1 keeps the preset's own, which is 0.86 in auto.",
    "max_error": "For the preset bounded: the relative error that each head may have, such as 0.03. Higher is faster. "
    "-1 keeps the preset's own.",
    "min_tokens": "Videos with fewer tokens keep ComfyUI's attention. With 0, none does. -1 keeps the preset's rule, "
    "by which auto starts at 10,000.",
}


class ApplyVidattn:
    """Takes a model, a preset or YAML text, and dials, and returns a patched copy of the model."""

    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs a video model's self-attention with vidattn. After a run, the console says what was skipped."
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        """Describes the inputs to ComfyUI. Saved workflows hold values by position, so new inputs go last."""
        share = {"default": OWN, "min": OWN, "max": 1, "step": 0.01, "round": 0.0001}
        required = {"model": ("MODEL", {}), "preset": (list(_offered_presets()), {"default": DEFAULT_PRESET})}
        optional = {
            # With dynamic prompts, the browser would take the braces of YAML for a choice of words.
            "config": ("STRING", {"default": "", "multiline": True, "dynamicPrompts": False}),
            "transformer": (list(TRANSFORMERS), {"default": TRANSFORMERS[0]}),
            "sparsity": ("FLOAT", share),
            "max_error": ("FLOAT", share | {"step": 0.001}),
            "min_tokens": ("INT", {"default": OWN, "min": OWN, "max": 2**31 - 1}),
        }
        return {"required": _with_tooltips(required), "optional": _with_tooltips(optional)}

    @classmethod
    def VALIDATE_INPUTS(cls, preset: str | None) -> bool | str:
        """Checks the preset in ComfyUI's place, which would refuse one that the list leaves out. A link is None."""
        return True if preset is None else _fault_of_preset(preset) or True

    def apply(
        self,
        model: Any,
        preset: str = DEFAULT_PRESET,
        config: str = "",
        transformer: str = TRANSFORMERS[0],
        sparsity: float = OWN,
        max_error: float = OWN,
        min_tokens: int = OWN,
    ) -> tuple[Any]:
        """Returns a clone of the model with the config in it. A wrong config raises before anything is cloned."""
        if not isinstance(config, str):
            raise TypeError(f"config must be YAML text, got {show(config)}")
        if transformer not in TRANSFORMERS:
            raise ValueError(f"transformer must be one of {', '.join(TRANSFORMERS)}, got {show(transformer)}")
        dials = {"sparsity": sparsity, "max_error": max_error, "min_tokens": min_tokens}
        turned = {name: value for name, value in dials.items() if not (isinstance(value, int | float) and value < 0)}
        source = _from_text(config) if config.strip() else _from_preset(preset)
        rules = load(source, **turned).for_transformer(transformer)
        for rule in rules.rules:
            if _needs_the_layer(rule):
                cause = f"{rule.type} cannot run in ComfyUI: it needs weights of its own or its layer's input."
                remedy = " For a LoRA distilled with SLA, choose the preset sla-lora." * (rule.type == "sla")
                raise (rule.place / "type").error(f"{cause} Use it through diffusers.{remedy}")
        return (Patch(model, rules).applied_to(model.clone()),)


def _with_tooltips(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: (kind, options | {"tooltip": _TOOLTIPS[name]}) for name, (kind, options) in inputs.items()}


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
    if (fault := _fault_of_preset(name)) is not None:
        raise error_at("preset", None, fault)
    if name in _FOR_OWN_WEIGHTS:
        logging.getLogger("vidattn").warning(f"vidattn's preset {name} needs its own weights, and ruins other models.")
    return load(presets()[name])


def _fault_of_preset(name: object) -> str | None:
    if isinstance(name, str) and name in presets():
        return None
    return f"unknown preset {show(name)}. {suggest(name, _offered_presets(), 'presets')}"


@functools.cache
def _offered_presets() -> tuple[str, ...]:
    """Lists the presets that can run in ComfyUI, on the weights that it loads."""
    names = (name for name in presets() if name not in _FOR_OWN_WEIGHTS)
    return tuple(name for name in names if not any(map(_needs_the_layer, load(name).rules)))


def _needs_the_layer(rule: Rule) -> bool:
    """Tells whether a rule's variant needs more than q, k and v: weights, the layer's sizes, or its input."""
    variant = build_example(rule.attention, rule.place)
    return variant is None or variant._needs_hidden_states or next(variant.parameters(), None) is not None
