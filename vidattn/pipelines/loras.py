"""Finds LoRAs before a model is loaded, and then loads them into its transformers."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from diffusers.utils import is_peft_available

from vidattn.config import spellings
from vidattn.config.tensor_files import read_file
from vidattn.diffusers.weights.checkpoints import folder_with, is_hub_name


class Lora(NamedTuple):
    file: Path
    strength: float
    transformer: str


def find_loras(pipeline: type, first: Sequence[str], second: Sequence[str], has_second: bool) -> list[Lora]:
    """Fetches and checks the LoRAs for a pipeline's first and second transformer."""
    if not first and not second:
        return []
    if not hasattr(pipeline, "load_lora_weights"):
        raise ValueError(f"diffusers cannot load a LoRA into {pipeline.__name__}")
    if not is_peft_available():
        raise ImportError("a LoRA needs peft: pip install peft")
    if second and not has_second:
        raise ValueError("--lora-2 is for a second transformer, as in Wan 2.2, and this model has none. Use --lora")
    if has_second and not second:
        logging.getLogger("vidattn").warning("This model's second transformer gets no LoRA. --lora-2 gives it one.")
    return [_find(text, "transformer") for text in first] + [_find(text, "transformer_2") for text in second]


def _find(text: str, transformer: str) -> Lora:
    source, _, end = text.rpartition(":")
    if not source or (strength := spellings.number(end)) is None:  # The colon may be that of a drive.
        source, strength = text, 1.0
    if not math.isfinite(strength):
        raise ValueError(f"the strength of the LoRA {source} must be finite, not {end}")
    file = _file(source)
    if not any("lora" in name.lower() for name in read_file(file)):
        raise ValueError(f"{source} holds no LoRA")
    return Lora(file, float(strength), transformer)


def _file(source: str) -> Path:
    """Returns the one file that a path or a hub name stands for."""
    path, pattern = Path(source).expanduser(), "*.safetensors"
    on_hub = re.fullmatch(r"(([^/]+)/[^/]+)(?:/(.+))?", source)
    if not path.exists() and on_hub and is_hub_name(on_hub[1]) and not Path(on_hub[2]).exists():
        if on_hub[3] is None:  # A repository may hold hundreds of gigabytes of them.
            raise ValueError(f"name the LoRA's file on the hub, as in {source}/pytorch_lora_weights.safetensors")
        path = folder_with(on_hub[1], on_hub[3]) / on_hub[3]
    files = sorted(path.glob(pattern)) if path.is_dir() else [path]
    if len(files) != 1:
        raise ValueError(f"the folder {source} holds {len(files)} {pattern} files: name the LoRA's own")
    return files[0]


def load_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    """Loads the LoRAs and turns them all on. Diffusers would only warn of one that fits no layer."""
    names = [f"lora_{number}" for number in range(len(loras))]
    for name, (file, _, transformer) in zip(names, loras, strict=True):
        options = {"load_into_transformer_2": True} if transformer == "transformer_2" else {}
        refusal = f"the LoRA {file} does not fit the {transformer} of {type(pipe).__name__}"
        try:
            pipe.load_lora_weights(str(file.parent), weight_name=file.name, adapter_name=name, **options)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise ValueError(f"{refusal}: {str(error)[:300]}") from error
        if name not in pipe.get_list_adapters().get(transformer, ()):
            raise ValueError(f"{refusal}: diffusers knows none of its keys")
    if loras:
        pipe.set_adapters(names, [lora.strength for lora in loras])
