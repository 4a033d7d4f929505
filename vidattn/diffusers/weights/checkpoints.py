"""Finds the files of a checkpoint, on disk or on the hub, and reads just the tensors that are asked for."""

import contextlib
import json
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vidattn.config.errors import excerpt, show

Location = str | os.PathLike[str]
Tensors = Mapping[str, Callable[[], Tensor]]  # Each function reads the tensor of its name.

_PICKLES = ".pth", ".pt", ".bin"
_SINGLE = "diffusion_pytorch_model.safetensors"
_INDEX = f"{_SINGLE}.index.json"


def is_hub_name(source: object) -> bool:
    """Tells whether `source` has the form `owner/name`, is no local path, and does not end as a file of ours does."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not os.path.lexists(source) and not source.lower().endswith((".yaml", ".yml", ".safetensors", *_PICKLES))


def folder_with(source: Location, *files: str) -> Path:
    """Returns `source` as a path. For a hub name, it is a folder with those of `files` that the repository has."""
    if not is_hub_name(source):
        return Path(os.path.expanduser(source))
    try:
        return Path(snapshot_download(str(source), allow_patterns=list(files)))
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        raise ValueError(
            f"{show(source)} is no local path, and could not be fetched from the hub: {excerpt(str(error))}"
        ) from error


def read_file(path: Path) -> Tensors:
    """Opens a safetensors file, or one that `torch.save` wrote."""
    if not path.is_file():
        raise ValueError(f"{excerpt(str(path))}: no such file or folder")
    with _named(path):
        if path.suffix.lower() not in _PICKLES:
            with safe_open(path, "pt") as file:
                return {name: partial(_read_tensor, path, name) for name in file.keys()}  # noqa: SIM118
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(found, Mapping):
        raise ValueError(f"{excerpt(str(path))} must hold a state dict, got {type(found).__name__}")
    return {str(name): x.clone for name, x in found.items() if isinstance(x, Tensor)}


def metadata_of(path: Path) -> dict[str, str]:
    """Returns the texts in the header of a safetensors file."""
    with _named(path), safe_open(path, "pt") as file:
        return file.metadata() or {}


def read_folder(source: Location, subfolder: str) -> Tensors | None:
    """Opens the model that diffusers saved in a subfolder, or returns None. A shard is fetched when it is read."""
    index, single = (Path(subfolder, name).as_posix() for name in (_INDEX, _SINGLE))
    if (path := folder_with(source, index) / index).is_file():
        with _named(path):
            shards = {name: Path(subfolder, file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
        fetch = cache(lambda shard: folder_with(source, shard.as_posix()) / shard)
        return {name: partial(_read_from_shard, fetch, shard, name) for name, shard in shards.items()}
    return read_file(path) if (path := folder_with(source, single) / single).is_file() else None


def _read_from_shard(fetch: Callable[[Path], Path], shard: Path, name: str) -> Tensor:
    return _read_tensor(fetch(shard), name)


def _read_tensor(path: Path, name: str) -> Tensor:
    with _named(path), safe_open(path, "pt") as file:
        return file.get_tensor(name)


@contextlib.contextmanager
def _named(path: Path) -> Iterator[None]:
    """Names the file in the errors of its readers."""
    try:
        yield
    except (OSError, RuntimeError, ValueError, KeyError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"{excerpt(str(path))} cannot be read: {excerpt(str(error))}") from error
