"""Writes a saved folder: a config, and the weights of its variants."""

import json
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from vidattn.config.errors import excerpt
from vidattn.config.rules import load
from vidattn.config.saved import CONFIG, FORMAT, WEIGHTS, SavedWeights, digest
from vidattn.config.types import TRANSFORMERS, Config, Rule
from vidattn.config.writer import config_text
from vidattn.diffusers.weights.checkpoints import Location
from vidattn.diffusers.weights.files import Files, id_of
from vidattn.diffusers.weights.kept import keep_lineage, lineage_of, looked_at, named, slots_of, values_of

# The transformers that this process has saved, by the id of the file and their name in it.
_SAVED: "weakref.WeakValueDictionary[tuple[str, str], nn.Module]" = weakref.WeakValueDictionary()


def write(configs: Mapping[Files, Config | None], folder: Location) -> None:
    """Saves transformers with their configs. One that has none is saved as dense."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, got {type(folder).__name__}")
    folder, tensors, spare = Path(os.path.expanduser(folder)), dict[str, Tensor](), list[str]()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{excerpt(str(folder))} is a file, not a folder")
    old = SavedWeights(folder / WEIGHTS) if (folder / WEIGHTS).exists() else None
    names = {files: files.name or _name_of_bare(files, old) for files in configs}
    transformers = {name or TRANSFORMERS[0]: files for files, name in names.items()}
    for name, each in transformers.items():
        own, unused = _tensors_of(name, each)
        tensors, spare = tensors | own, spare + unused
    saved_id = digest(tensors)
    if old is not None:
        _check_replaceable(old, transformers, tensors, saved_id)
    lineages = {name: lineage_of(each.model) for name, each in transformers.items()}
    beside = [found for each in transformers.values() if (found := each.model_checkpoint_in(folder))]
    metadata = {
        "weights_id": saved_id,
        "bases": json.dumps({name: lineage.base for name, lineage in lineages.items()}),
        "spare": json.dumps(spare),
        "supersedes": " ".join(map(id_of, beside)),
    } | ({"unnamed": "1"} if None in names.values() else {})
    config = _joined({name: configs[files] for name, files in transformers.items()})
    text = config_text(replace(config, weights_id=saved_id if tensors else None))
    _replace_files(folder, text, tensors, FORMAT | metadata)
    for name, each in transformers.items():
        if tensors:
            keep_lineage(each.model, replace(lineages[name], saves=lineages[name].saves | {(saved_id, name)}))
            _SAVED[saved_id, name] = each.model


def _name_of_bare(files: Files, old: SavedWeights | None) -> str | None:
    """Returns the name of a transformer that came without its pipeline: at best, that in the file that it replaces."""
    saves = lineage_of(files.model).saves
    if old is not None and (name := dict(saves).get(old.id)) is not None:
        return None if "unnamed" in old.metadata else name
    return files.known_name()


def _tensors_of(name: str, files: Files) -> tuple[dict[str, Tensor], list[str]]:
    """Returns all that a transformer has kept, and the names of those tensors that their variants do not use."""
    values, tensors, spare = values_of(files.model, files.layers), {}, []
    for number, layer in enumerate(files.layers):
        for variant, slot in named(slots_of(layer)).items():
            for path, x in slot.read(variant, values).items():
                tensors[key := f"{name}.layers.{number}.{variant}.{path}"] = x
                if slot.holders and path not in slot.holders[0].shapes:
                    spare.append(key)
    return tensors, spare


def _check_replaceable(
    old: SavedWeights, transformers: Mapping[str, Files], tensors: Mapping[str, Tensor], saved_id: str
) -> None:
    """Refuses to drop any of a file's tensors, or to overwrite those of another transformer.

    A transformer is the same if it has loaded or written the file, or began from the same stock weights, as when a
    script runs again.
    """
    remedy = "Save into another folder, or delete that file. To save two transformers together, pass their pipeline."
    if dropped := sorted(old.tensors.keys() - tensors.keys()):
        raise ValueError(f"{old.where} holds {dropped[0]}, which this model lacks and saving would drop. {remedy}")
    for name in old.checkpoints if old.id != saved_id else ():
        files = transformers[name]
        own = lineage_of(files.model)
        writer = lineage_of(_SAVED.get((old.id, name), files.model))
        if (old.id, name) in own.saves:
            continue
        if name not in old.bases:
            raise ValueError(
                f"{old.where} does not tell whose weights it holds, and this model has not loaded it. {remedy}"
            )
        if own.base is None or own.base != old.bases[name] or (writer != own and not writer.saves & own.saves):
            raise ValueError(f"{old.where} holds the weights of another transformer. {remedy}")
        values = values_of(files.model, files.layers)
        if not any(slot.has_values for layer in files.layers for slot in looked_at(layer, values)):
            raise ValueError(
                f"{old.where} holds weights that this model has not loaded, and its own are untrained. {remedy}"
            )


def _joined(configs: Mapping[str, Config | None]) -> Config:
    """Returns one config for all transformers. Where they differ, each one's rules name it."""
    own = {name: replace(config or load("dense"), weights_id=None) for name, config in configs.items()}
    if len({config_text(config) for config in own.values()}) == 1:
        return next(iter(own.values()))
    rules: Sequence[Rule] = [replace(rule, transformer=name) for name, config in own.items() for rule in config.rules]
    fuses = all(config.fuse_norm_rope for config in own.values())
    return Config((replace(rules[0], transformer=None), *rules[1:]), fuse_norm_rope=fuses)


def _replace_files(folder: Path, text: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes both files aside, and then puts them in place.

    The config goes first: if the process is killed between the two, its id refuses the old weights.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".vidattn-", dir=folder) as aside:
        new, old = Path(aside), Path(aside, "old.yaml")
        (new / CONFIG).write_text(text, encoding="utf-8")
        save_file(tensors, new / WEIGHTS, metadata)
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
