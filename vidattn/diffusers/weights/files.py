"""Decides which config a transformer was trained with, and which file holds its variants' weights."""

import functools
import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from vidattn.config.errors import excerpt, show
from vidattn.config.rules import load
from vidattn.config.saved import CONFIG, WEIGHTS, Checkpoint, SavedWeights, digest, kind_of, weights_beside
from vidattn.config.tensor_files import metadata_of, read_file
from vidattn.config.types import TRANSFORMERS, Config
from vidattn.diffusers import internals
from vidattn.diffusers.weights.checkpoints import (
    Location,
    Snapshot,
    folder_with,
    is_hub_name,
    model_files,
    read_folder,
    read_model,
)
from vidattn.diffusers.weights.kept import lineage_of
from vidattn.diffusers.weights.origin import origins_of, roots_of, saved_folder_of
from vidattn.diffusers.weights.published import variants_in

_PRESETS = {"vsa": "fastwan", "sla": "turbowan"}


class Files:
    """The files of one transformer.

    Args:
        name: that under which a pipeline holds it, or None if it was given bare.
        is_alone: no other transformer was given with it.
    """

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], name: str | None, is_alone: bool) -> None:
        self.model, self.layers, self.name, self.is_alone = model, layers, name, is_alone

    @functools.cached_property
    def origins(self) -> list[Path]:
        return origins_of(self.model, self.layers, self.name)

    def pinned(self, source: Location) -> Location | Snapshot:
        """Returns `source`, or if the model came from that repository of the hub, the revision that it came from."""
        found = {Snapshot.around(file) for file in self.origins} if is_hub_name(source) else set()
        if not (snapshots := [each for each in found if each is not None and each.repo_id == source]):
            return source
        if len(snapshots) > 1:
            _ = self._trained_origin  # It refuses revisions that differ in their attention.
        return min(snapshots)

    def name_in(self, folder: Path) -> str | None:
        """Returns the transformer's name in a saved folder, or None if only its being alone there could tell."""
        folders = [file.parent.resolve() for file in self.origins]
        if folder.resolve() in folders:
            return None
        own = [x.name for x in folders if x.name in TRANSFORMERS and x.parent == folder.resolve()]
        return own[0] if len(own) == 1 else self.known_name()

    def known_name(self) -> str | None:
        """Returns the name that it has in its pipeline, had at an earlier `apply`, or had in the files."""
        names = {file.parent.name for file in self.origins} if self.name is None else set()
        earlier = lineage_of(self.model).name
        return self.name or earlier or (names.pop() if len(names) == 1 and names <= {*TRANSFORMERS} else None)

    def trained_config(self, weights: Location | None) -> Config | None:
        """Returns the config that was saved with `weights`, or else with the model. Refuses weights that have none."""
        if weights is not None:
            path = folder_with(self.pinned(_checked(weights)), CONFIG, WEIGHTS)
            folder = path.parent if path.name == WEIGHTS else path
            if (folder / CONFIG).is_file():
                return self.config_in(folder)
            raise no_config_error(self.given(weights))
        if self._trained_origin is None:
            if (source := internals.loaded_from(self.model)) and not roots_of(source):
                warnings.warn(
                    f"vidattn cannot find {show(source)}, which this model was loaded from, and so takes it for one "
                    'that was trained with dense attention. If it was, pass "auto". If not, pass its folder.',
                    stacklevel=1,
                )
            return None
        saved, checkpoint = self._trained_origin
        if saved is None:
            raise no_config_error(checkpoint)
        if checkpoint.variants and (saved / WEIGHTS).is_file():
            stored = SavedWeights(saved / WEIGHTS)
            known = {kind_of(name) for own in stored.checkpoints.values() for _, name in own.variants}
            others = {key: x for key, x in checkpoint.variants.items() if kind_of(key[1]) not in known}
            if others and _is_newer(checkpoint, stored):  # It was trained with another variant after that save.
                raise no_config_error(replace(checkpoint, variants=others))
        return self.config_in(saved)

    def config_in(self, folder: Path) -> Config:
        """Returns a saved folder's config, or if the transformer's name there is known, its part of that."""
        config = load(folder / CONFIG)
        return config if (name := self.name_in(folder)) is None else config.for_transformer(name)

    def found(self, config: Config) -> Checkpoint | None:
        """Returns the weights that lie beside a config's file, or else those in the model's own files, if any."""
        if (path := weights_beside(config)) is not None:
            return self.saved(path)
        if self._trained_origin is None:
            return None
        folder, checkpoint = self._trained_origin
        saved = self.saved(folder / WEIGHTS, is_asked=False) if folder and (folder / WEIGHTS).is_file() else None
        return saved if saved and saved.variants else checkpoint

    def given(self, weights: Location) -> Checkpoint:
        """Returns the checkpoint that the argument `weights` names."""
        source = self.pinned(_checked(weights))
        path, where = folder_with(source, WEIGHTS), excerpt(os.fspath(weights))
        if path.is_dir() and (path / WEIGHTS).is_file():
            return self.saved(path / WEIGHTS)
        if path.is_file() and path.suffix == ".safetensors" and "vidattn_version" in metadata_of(path):
            return self._own_part(SavedWeights(path), is_asked=True)
        is_folder, name = path.is_dir() or is_hub_name(weights), self.name_in(path)
        if name is None and is_folder and any(read_folder(source, x) for x in TRANSFORMERS[1:]):
            raise ValueError(
                f"{where} holds several transformers, and a bare one does not tell which it is. Pass its pipeline to "
                "apply, or its own subfolder as weights."
            )
        name = name or TRANSFORMERS[0]
        if (tensors := read_folder(source, name) if is_folder else None) is None:
            if not self.is_alone and (is_folder or path.exists()):
                raise ValueError(
                    f"{where} has no subfolder {name} with a model, and the pipeline has 2 transformers or more. "
                    "Pass its folder, or apply each transformer's own file to that transformer."
                )
            if (tensors := read_folder(source) if is_folder else read_file(path)) is None:
                raise ValueError(
                    f"{where} holds neither {WEIGHTS} nor a model that diffusers saved. Pass the path of the "
                    "checkpoint's file."
                )
        return variants_in(tensors, f"{where}, for {name},", self.model, self.layers)

    def saved(self, path: Path, is_asked: bool = True) -> Checkpoint:
        """Returns the weights that `save` wrote, unless `save_pretrained` has since put others into their folder."""
        saved = SavedWeights(path)
        own, beside = self._own_part(saved, is_asked), self.model_checkpoint_in(path.parent)
        if beside is None or _agree(own, beside):
            return own
        if _is_newer(beside, saved):
            message = f"{beside.where} has newer weights than {saved.where}, so those are loaded. The config is older."
            own = replace(own, where=beside.where, variants=own.variants | beside.variants)
        elif "weights_id" not in saved.metadata:
            message = f"{saved.where} is loaded, but {beside.where} has other weights, which may be newer."
        else:
            return own
        warnings.warn(f"{message} To bring the folder up to date, call vidattn.save again.", stacklevel=1)
        return own

    def model_checkpoint_in(self, folder: Path) -> Checkpoint | None:
        """Returns any variants' tensors in the files that `save_pretrained` wrote into a saved folder."""
        if (name := self.name_in(folder)) is None and _has_several(folder):
            return None
        for each in (folder / (name or TRANSFORMERS[0]), folder):
            own = [file for file in self.origins if file.parent.resolve() == each.resolve()] or model_files(each)
            if own and (checkpoint := self._model_checkpoint(own[0])).variants:
                return checkpoint
        return None

    def _own_part(self, saved: SavedWeights, is_asked: bool) -> Checkpoint:
        """Returns this transformer's tensors. One that was saved bare, with no known name, is called `transformer`."""
        may_be_unnamed = "unnamed" in saved.metadata or (not saved.bases and len(saved.checkpoints) < 2)
        if may_be_unnamed and self.is_alone and (is_asked or not _has_several(saved.path.parent)):
            return saved.checkpoint(None)
        return saved.checkpoint(self.name_in(saved.path.parent))

    def _is_saved_in(self, folder: Path) -> bool:
        """Tells whether a saved folder beside the model's files is for this transformer, and not just for another."""
        if (name := self.name_in(folder)) is None or not (folder / WEIGHTS).is_file():
            return True
        metadata = metadata_of(folder / WEIGHTS)
        if "unnamed" in metadata and _has_several(folder):
            raise ValueError(
                f"{excerpt(str(folder / WEIGHTS))} was saved from one transformer without its pipeline, so it does not "
                "tell which. Apply that folder to that transformer, and a config to the other."
            )
        return "unnamed" in metadata or name in json.loads(metadata.get("bases", "{}")) or "bases" not in metadata

    def _model_checkpoint(self, file: Path) -> Checkpoint:
        return variants_in(read_model(file), excerpt(str(file.parent)), self.model, self.layers)

    @functools.cached_property
    def _trained_origin(self) -> tuple[Path | None, Checkpoint] | None:
        """Returns the saved folder that came with the model and the tensors in its own files, unless it has neither."""
        internals.check_origin_is_noted(self.model)
        found = {}  # by their files. Revisions in a cache link to the same ones where they have not changed.
        for file in self.origins:
            folder, checkpoint = saved_folder_of(file.parent), self._model_checkpoint(file)
            folder = folder if folder is not None and self._is_saved_in(folder) else None
            files = [*file.parent.iterdir()] * bool(checkpoint.variants)
            files += [] if folder is None else [folder / CONFIG, folder / WEIGHTS]
            subfolder = file.parent.name if files and file.parent.name in TRANSFORMERS else None
            found[subfolder, frozenset(map(Path.resolve, files))] = (folder, checkpoint) if files else None
        if len(found) > 1:
            where = next(each[1].where for each in found.values() if each)
            raise ValueError(
                f"{where} holds a trained sparse attention, but vidattn cannot tell whether this "
                f"{type(self.model).__name__} came from there. Give apply a config, and for any weights the path of "
                "their folder as weights=."
            )
        return next(iter(found.values()), None)


def no_config_error(checkpoint: Checkpoint) -> ValueError:
    """Returns the error for weights that do not tell the config which they were trained with."""
    if not checkpoint.variants:
        return ValueError(f"{checkpoint.where} has nothing to load: it holds no variant's weights, and no {CONFIG}")
    (_, name), stored = next(iter(checkpoint.variants.items()))
    return config_needed_error(checkpoint.where, kind_of(name), list(stored))


def config_needed_error(where: str, kind: str, paths: Sequence[str]) -> ValueError:
    config = f'"{_PRESETS[kind]}"' if kind in _PRESETS else f'{{"type": {show(kind)}}}'
    if list(paths) == ["to_gate_compress.weight"]:
        config = '{"type": "vsa", "bias": False, "split_context": True}'
    return ValueError(
        f"{where} holds trained weights of {show(kind)}, but not the sparsity that they were trained at. Pass that "
        f'config, as in vidattn.apply(pipe, {config}), or "auto" to ignore them.'
    )


def id_of(checkpoint: Checkpoint) -> str:
    return digest({each.name: each.read() for stored in checkpoint.variants.values() for each in stored.values()})


def _has_several(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in TRANSFORMERS[1:])


def _agree(own: Checkpoint, other: Checkpoint) -> bool:
    """Tells whether each of the other's tensors is in `own` too, and equal to it in the other's dtype."""
    pairs = [
        (own.variants.get(key, {}).get(path), x) for key, each in other.variants.items() for path, x in each.items()
    ]
    return all(x is not None and torch.equal(x.read().to((value := y.read()).dtype), value) for x, y in pairs)


def _is_newer(checkpoint: Checkpoint, saved: SavedWeights) -> bool:
    """Tells whether a model's own file is known to have been written after the saved weights in its folder."""
    return "supersedes" in saved.metadata and id_of(checkpoint) not in saved.metadata["supersedes"].split()


def _checked(weights: object) -> Location:
    if not isinstance(weights, str | os.PathLike):
        raise TypeError(f"weights must be the path of a file or folder, or a hub name, got {show(weights)}")
    return weights
