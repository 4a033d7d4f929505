"""The variants' tensors in a file, by layer and variant, and the format of the file that `vidattn.save` writes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vidattn.config.errors import excerpt, show
from vidattn.config.tensor_files import metadata_of, read_file
from vidattn.config.types import TRANSFORMERS, Config

CONFIG, WEIGHTS = "vidattn.yaml", "vidattn.safetensors"
FORMAT = {"format": "pt", "vidattn_version": "1"}
_NAME = re.compile(rf"({'|'.join(TRANSFORMERS)})\.layers\.(\d+)\.(\w[^.]*)\.(.+)")


class Stored(NamedTuple):
    """A tensor in a file."""

    name: str
    read: Callable[[], Tensor]
    is_spare: bool = False  # Its variant did not use it when it was saved.


class Save(NamedTuple):
    """One transformer's part of what `vidattn.save` wrote."""

    id: str
    transformer: str
    folder: Path
    base: str | None  # an id of its stock weights before any training


@dataclass
class Checkpoint:
    """The variants' tensors of one transformer: by layer and variant, such as `(7, "vsa_0")`, and then by path."""

    where: str  # for errors
    variants: dict[tuple[int, str], dict[str, Stored]] = field(default_factory=dict)
    spell: Callable[[int, str, str], str] = lambda layer, name, path: path  # names a tensor that is missing
    save: Save | None = None  # None for a model's own files

    def name_for(self, layer: int, name: str, variant: nn.Module) -> str | None:
        """Returns the stored variant that serves one of a layer's: its namesake, or else the first of its type.

        A publisher's tensors also serve any variant with a part of their name, such as a subclass of `vsa`.
        """
        parts = {part for part, _ in variant.named_children()}
        published = [f"{kind}_0" for part, kind in PUBLISHED.items() if part in parts]
        return next((x for x in (name, f"{kind_of(name)}_0", *published) if (layer, x) in self.variants), None)

    def read(self, layer: int, name: str, wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Reads a stored variant, which must have just the `wanted` paths and shapes, and any spare tensors."""
        stored = self.variants[layer, name]
        if missing := [path for path in wanted if path not in stored]:
            path, example = next(iter(stored.items()))
            stem = example.name.removesuffix(path) if example.name.endswith(path) else ""
            has_none = all(missing[0] not in own for own in self.variants.values())
            hint = ". For gates without one, set bias: false" * (has_none and missing == ["to_gate_compress.bias"])
            raise ValueError(f"{self.where} lacks the tensor {stem}{missing[0]}{hint}")
        if surplus := [each.name for path, each in stored.items() if path not in wanted and not each.is_spare]:
            raise self.surplus_error(surplus)
        values = {path: each.read() for path, each in stored.items()}
        for path, x in wanted.items():
            check_fit(f"{self.where} has {stored[path].name}", values[path], x)
        return values

    def lack_error(self, layer: int, name: str, paths: Iterable[str]) -> ValueError:
        return ValueError(f"{self.where} lacks the tensor {self.spell(layer, name, next(iter(paths)))}")

    def surplus_error(self, names: list[str]) -> ValueError:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return ValueError(f"{self.where} has the tensor {show(min(names))}{more}, which no variant here takes")

    def check_pair(self, config: Config) -> None:
        """Refuses a config that was saved with other weights."""
        if self.save is not None and config.weights_id not in (None, self.save.id):
            raise ValueError(
                f"{self.where} and the config come from different saves, as when one was interrupted. Save again, or "
                "delete the config's weights_id to use them together."
            )

    def check_layers(self, count: int) -> None:
        """Refuses the tensors of layers that a model lacks."""
        if surplus := [x.name for (layer, _), own in self.variants.items() if layer >= count for x in own.values()]:
            raise self.surplus_error(surplus)


PUBLISHED = {"to_gate_compress": "vsa", "proj_l": "sla"}  # The layers that publishers' checkpoints add, by variant.


def kind_of(name: str) -> str:
    """Returns the type in a variant's name, such as `vsa` in `vsa_0`."""
    return name.rpartition("_")[0]


def check_fit(what: str, value: Tensor, wanted: Tensor) -> None:
    """Refuses a value that cannot be copied into a tensor."""
    if value.shape != wanted.shape:
        raise ValueError(f"{what} in the shape {list(value.shape)}, not {list(wanted.shape)}")
    if value.dtype != wanted.dtype and (not value.is_floating_point() or value.element_size() == 1):
        raise ValueError(f"{what} in {value.dtype}: use a checkpoint that is not quantised")


def digest(tensors: Mapping[str, Tensor]) -> str:
    """Returns an id of the tensors' names and bits. It starts with a letter, so that YAML reads it as text."""
    result = hashlib.sha256()
    for name, x in sorted(tensors.items()):
        result.update(name.encode())
        result.update(x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"w{result.hexdigest()[:16]}"


class SavedWeights:
    """A `vidattn.safetensors`. docs/training.md has its format."""

    def __init__(self, path: Path) -> None:
        self.path, self.where = path, excerpt(str(path))
        self.tensors, self.metadata = read_file(path), metadata_of(path)
        if (version := self.metadata.get("vidattn_version")) != FORMAT["vidattn_version"]:
            raise ValueError(
                f"{self.where}: this release reads version {FORMAT['vidattn_version']}, got {show(version)}"
            )
        self.id = self.metadata.get("weights_id") or digest({name: read() for name, read in self.tensors.items()})
        self.bases: dict[str, str | None] = json.loads(self.metadata.get("bases", "{}"))  # for each that was saved
        spare = set(json.loads(self.metadata.get("spare", "[]")))
        self.checkpoints: dict[str, Checkpoint] = {}  # by transformer
        for name, read in self.tensors.items():
            if (parts := _NAME.fullmatch(name)) is None:
                raise Checkpoint(self.where).surplus_error([name])
            own = self.checkpoints.setdefault(parts[1], self._empty(parts[1]))
            own.variants.setdefault((int(parts[2]), parts[3]), {})[parts[4]] = Stored(name, read, name in spare)

    def checkpoint(self, transformer: str | None) -> Checkpoint:
        """Returns the tensors of a transformer, or with None those of the only one."""
        if transformer is None and len(self.checkpoints) > 1:
            raise ValueError(
                f"{self.where} holds {' and '.join(self.checkpoints)}, and a model without its pipeline does not tell "
                "which it is. Pass the pipeline to apply."
            )
        name = transformer or next(iter(self.checkpoints), TRANSFORMERS[0])
        return self.checkpoints.get(name) or self._empty(name)

    def _empty(self, transformer: str) -> Checkpoint:
        spell = f"{transformer}.layers.{{}}.{{}}.{{}}".format
        return Checkpoint(
            self.where, spell=spell, save=Save(self.id, transformer, self.path.parent, self.bases.get(transformer))
        )


def weights_beside(config: Config) -> Path | None:
    """Returns the weights that were saved with a config's file, if they lie beside it."""
    if config.file is None or (config.file.name != CONFIG and config.weights_id is None):
        return None
    return path if (path := config.file.with_name(WEIGHTS)).is_file() else None
