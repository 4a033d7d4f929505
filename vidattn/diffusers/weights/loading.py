"""Loads the variants' weights, from our own file or from the checkpoints that others have published."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vidattn.config.errors import excerpt, show
from vidattn.config.types import TRANSFORMERS
from vidattn.core.torch_internals import WRAPPED_MODULES
from vidattn.diffusers.installation import Installation
from vidattn.diffusers.weights.checkpoints import (
    Location,
    Tensors,
    folder_with,
    is_hub_name,
    metadata_of,
    read_file,
    read_folder,
)
from vidattn.variants.registry import name_of

WEIGHTS = "vidattn.safetensors"
FORMAT = {"format": "pt", "vidattn_version": "1"}

# Where a checkpoint may hold a variant's tensor. The last two are a model's own `state_dict`.
_PLACES = (
    "{block}.{tensor}",  # FastWan
    "{layer}.{tensor}",
    "{layer}.attn_op.local_attn.{tensor}",  # TurboDiffusion, converted to diffusers' names
    "{block}.self_attn.attn_op.local_attn.{tensor}",  # TurboDiffusion
    "{layer}.processor.variants.{variant}.{tensor}",
    "{layer}.vidattn.variants.{variant}.{tensor}",
)
_MARKS = {"to_gate_compress", "proj_l", "variants"}  # A name with such a part is some variant's.
_WRAPPERS = {*WRAPPED_MODULES, "net"}


class Part(NamedTuple):
    """One of a pipeline's transformers. A bare one has the name `transformer`."""

    name: str
    model: nn.Module
    installation: Installation


def own_weights(part: Part) -> dict[str, Tensor]:
    """Returns the variants' tensors by their names in our file, which no wrapper changes."""
    return {
        f"{part.name}.layers.{position}.{name}": tensor
        for position, variants in enumerate(part.installation.variants)
        for name, tensor in variants.state_dict(keep_vars=True).items()
    }


def load_weights(parts: list[Part], source: Location, bare: bool) -> None:
    """Fills the tensors of variants that are not installed yet, so that a failure leaves the model as it was."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"weights must be the path of a file or folder, or a hub name, got {show(source)}")
    path = folder_with(source, WEIGHTS)
    ours = path / WEIGHTS if path.is_dir() else path
    if ours.is_file() and ours.suffix == ".safetensors" and "vidattn_version" in metadata_of(ours):
        load_own(parts, ours)
        return
    if bare and (path.is_dir() or is_hub_name(source)) and any(read_folder(source, x) for x in TRANSFORMERS[1:]):
        raise ValueError(
            f"{excerpt(os.fspath(source))} holds several transformers, and a bare one does not tell which it is. "
            "Pass its pipeline to apply, or its own subfolder as weights."
        )
    for part in parts:
        tensors = {_without_wrappers(name): read for name, read in _published(source, path, part, len(parts)).items()}
        marked = [name for name in tensors if not _MARKS.isdisjoint(name.split("."))]
        _fill(list(_published_names(part)), tensors, marked, f"{excerpt(os.fspath(source))}, for {part.name},")


def load_own(parts: list[Part], path: Path) -> None:
    """Does what `load_weights` does, from the file that `save` wrote."""
    tensors, where = read_file(path), excerpt(str(path))
    if (version := metadata_of(path).get("vidattn_version")) != FORMAT["vidattn_version"]:
        raise ValueError(f"{where}: this release reads version {FORMAT['vidattn_version']}, got {show(version)}")
    wanted = [([name], tensor) for part in parts for name, tensor in own_weights(part).items()]
    _fill(wanted, tensors, list(tensors), where)


def _published(source: Location, path: Path, part: Part, transformers: int) -> Tensors:
    """Opens one transformer's checkpoint: a file, its subfolder in a pipeline's folder, or a folder of its own."""
    is_folder = path.is_dir() or is_hub_name(source)
    if is_folder and (tensors := read_folder(source, part.name)) is not None:
        return tensors
    if transformers > 1 and (is_folder or path.exists()):
        raise ValueError(
            f"{excerpt(os.fspath(source))} has no subfolder {part.name} with safetensors. The pipeline has "
            f"{transformers} transformers: pass its folder, or apply each transformer's own file to that transformer."
        )
    if (tensors := read_folder(source, "") if is_folder else read_file(path)) is None:
        raise ValueError(
            f"{excerpt(os.fspath(source))} holds neither {WEIGHTS} nor a model in diffusers' safetensors. "
            "Pass the path of the checkpoint's file."
        )
    return tensors


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _published_names(part: Part) -> Iterator[tuple[list[str], Tensor]]:
    """Yields each tensor of the variants, after the names that it may have in a checkpoint."""
    paths = {module: _without_wrappers(path) for path, module in part.model.named_modules()}
    for layer, variants in zip(part.installation.layers, part.installation.variants, strict=True):
        for name, tensor in variants.state_dict(keep_vars=True).items():
            variant, _, inner = name.partition(".")
            words = {"block": paths[layer].rpartition(".")[0], "layer": paths[layer], "variant": variant}
            # A user's `gate.weight` must not be taken for a tensor of the model that has that name.
            places = _PLACES if inner.partition(".")[0] in _MARKS else _PLACES[-2:]
            yield [place.format(**words, tensor=inner) for place in places], tensor


def _fill(wanted: list[tuple[list[str], Tensor]], tensors: Tensors, expected: list[str], where: str) -> None:
    """Copies into each wanted tensor the first of its names that is found. All of `expected` must be used."""
    found = [(next((name for name in names if name in tensors), None), names, tensor) for names, tensor in wanted]
    if missing := [names for name, names, _ in found if name is None]:
        # Name it as the checkpoint names the others, where there are any.
        place = next((names.index(name) for name, names, _ in found if name and len(names) == len(missing[0])), None)
        spelt = " or ".join(missing[0][:4]) if place is None else missing[0][place]
        raise ValueError(f"{where} lacks the tensor {spelt}{_and_more(missing)}")
    if surplus := sorted(set(expected) - {name for name, _, _ in found}):
        raise ValueError(f"{where} has the tensor {show(surplus[0])}{_and_more(surplus)}, which no variant here takes")
    if not wanted and tensors:
        raise ValueError(f"{where} has nothing to load: no variant of this config has weights")
    for name, _, tensor in found:
        stored = tensors[str(name)]()
        if stored.shape != tensor.shape:
            raise ValueError(f"{where} has {name} in the shape {list(stored.shape)}, not {list(tensor.shape)}")
        if stored.dtype != tensor.dtype and (not stored.is_floating_point() or stored.element_size() == 1):
            raise ValueError(f"{where} has {name} in {stored.dtype}: use a checkpoint that is not quantised")
        with torch.no_grad():
            tensor.copy_(stored)


def _and_more(names: list[str] | list[list[str]]) -> str:
    return f" and {len(names) - 1} more" if len(names) > 1 else ""


def warn_of_new_weights(parts: list[Part], kept: set[nn.Parameter]) -> None:
    """Warns if a built-in variant has parameters that were neither loaded nor `kept`."""
    variants = (variant for part in parts for own in part.installation.variants for variant in own.children())
    built_in = (variant for variant in variants if type(variant).__module__.startswith("vidattn."))
    if names := {name_of(variant) for variant in built_in if not kept.issuperset(variant.parameters())}:
        warnings.warn(
            f"the new parameters of {' and '.join(sorted(names))} start at zero, for training. To run a checkpoint "
            "that was trained with them, pass it as weights=.",
            stacklevel=3,
        )
