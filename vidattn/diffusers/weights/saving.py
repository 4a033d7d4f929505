"""The folder that `save` writes and `apply` reads: a config, and the weights of its variants."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from vidattn.config.errors import ConfigError, error_at, excerpt
from vidattn.config.reader import Source, presets
from vidattn.config.rules import load
from vidattn.config.types import Config, Rule
from vidattn.config.writer import config_text
from vidattn.diffusers.weights.checkpoints import Location, folder_with, is_hub_name
from vidattn.diffusers.weights.loading import FORMAT, WEIGHTS, Part, own_weights

CONFIG = "vidattn.yaml"


def saved_folder(source: Source) -> Path | None:
    """Returns the folder that `source` names, on disk or from the hub, or None if it is another kind of config."""
    if not isinstance(source, str | os.PathLike):
        return None
    try:
        folder = folder_with(source, CONFIG, WEIGHTS)
    except ValueError as error:
        raise ConfigError(str(error)) from error
    is_preset = isinstance(source, str) and source.strip().lower() in presets()
    if os.path.isfile(folder / CONFIG) and source != "":
        if is_preset:
            raise error_at(str(source), None, f"both a preset and a saved folder. For the folder, write ./{source}")
        return folder
    if is_hub_name(source):
        raise error_at(str(source), None, f"this repository of the hub has no {CONFIG}")
    return None


def write(parts: list[Part], stock: list[str], folder: Location) -> None:
    """Writes both files aside, and then puts them in place. `stock` names the transformers that have no config."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, got {type(folder).__name__}")
    folder, text = Path(os.path.expanduser(folder)), _text(parts, stock)
    tensors = {name: _whole(name, x) for part in parts for name, x in _checked_weights(part).items()}
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{excerpt(str(folder))} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".vidattn-", dir=folder) as aside:
        new, old = Path(aside), Path(aside, "old.yaml")
        (new / CONFIG).write_text(text, encoding="utf-8")
        save_file(tensors, new / WEIGHTS, FORMAT)
        for name in (CONFIG, WEIGHTS):
            (new / name).chmod((new / CONFIG).stat().st_mode)
            with open(new / name, "rb+") as file:
                os.fsync(file.fileno())
        if (folder / CONFIG).exists():
            old.write_bytes((folder / CONFIG).read_bytes())
        try:
            os.replace(new / CONFIG, folder / CONFIG)
            os.replace(new / WEIGHTS, folder / WEIGHTS)
        finally:
            if (new / WEIGHTS).exists() and not (new / CONFIG).exists():  # Interrupted between the two.
                (folder / CONFIG).unlink()
                if old.exists():
                    old.rename(folder / CONFIG)


def _text(parts: list[Part], stock: list[str]) -> str:
    """Returns one config for all transformers. Where they differ, each one's rules name it."""
    configs = {part.name: part.installation.config for part in parts} | dict.fromkeys(stock, load("dense"))
    if len({config_text(config) for config in configs.values()}) == 1:
        return config_text(parts[0].installation.config)
    rules: list[Rule] = [replace(rule, transformer=name) for name, config in configs.items() for rule in config.rules]
    return config_text(Config((replace(rules[0], transformer=None), *rules[1:])))


def _checked_weights(part: Part) -> dict[str, Tensor]:
    """Returns a transformer's variants' tensors, unless other code has changed them into what would not load."""
    for variants in part.installation.variants:
        now = {name: getattr(x, "shape", None) for name, x in variants.state_dict().items()}
        if changed := sorted(name for name, _ in now.items() ^ variants.shapes.items()):
            raise ValueError(
                f"other code has renamed or sharded the variants' {changed[0]}, which would then not load. Keep "
                "adapters and quantisation off the variants, and under FSDP1 save within summon_full_params."
            )
        if any(x.is_floating_point() and x.element_size() == 1 for x in variants.parameters()):
            raise ValueError("the variants' weights were cast to 8 bits: save before you enable layerwise casting")
    return own_weights(part)


def _whole(name: str, x: Tensor) -> Tensor:
    """Copies a tensor to the CPU, with the shards of all ranks."""
    if x.is_meta:
        raise ValueError(f"{name} is offloaded and holds no data: save before you enable sequential offload")
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().to("cpu", copy=True).contiguous()
