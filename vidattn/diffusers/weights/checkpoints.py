"""Finds the files of a checkpoint, on disk or on the hub."""

import json
import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from vidattn.config.errors import ConfigError, error_at, excerpt, show
from vidattn.config.reader import Source, presets
from vidattn.config.saved import CONFIG, WEIGHTS
from vidattn.config.tensor_files import PICKLES, Tensors, naming_errors, read_file, read_tensor
from vidattn.diffusers.extra import require

Location = str | os.PathLike[str]

_STEM = "diffusion_pytorch_model"
# A model's files, best first. A star stands for a variant of its weights, such as fp16.
_FILES = [
    f"{_STEM}{end}"
    for kind in ("safetensors", "bin")
    for end in (f".{kind}.index.json", f".{kind}", f".{kind}.index.*.json", f".*.{kind}")
]


class Snapshot(NamedTuple):
    """One revision of a repository of the hub, in a cache."""

    repo_id: str
    revision: str
    cache_dir: Path

    @classmethod
    def around(cls, path: Path) -> "Snapshot | None":
        """Returns the snapshot that a folder of a cache lies in, if it does."""
        for folder in (path, *path.parents):
            if folder.parent.name == "snapshots" and (repo := folder.parent.parent).name.startswith("models--"):
                return cls(repo.name.removeprefix("models--").replace("--", "/"), folder.name, repo.parent)
        return None

    def __str__(self) -> str:
        return self.repo_id


def is_hub_name(source: object) -> bool:
    """Tells whether `source` has the form `owner/name`, is no local path, and does not end as a file of ours does."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not os.path.lexists(source) and not source.lower().endswith((".yaml", ".yml", ".safetensors", *PICKLES))


def snapshot_download(repo_id: str, **options: Any) -> str:
    return require("huggingface_hub").snapshot_download(repo_id, **options)


def folder_with(source: Location | Snapshot, *files: str) -> Path:
    """Returns `source` as a path. For the hub, it is a folder with those of `files` that the repository has."""
    if not isinstance(source, Snapshot) and not is_hub_name(source):
        return Path(os.path.expanduser(source))
    pinned = {"revision": source.revision, "cache_dir": source.cache_dir} if isinstance(source, Snapshot) else {}
    try:
        return Path(snapshot_download(str(source), allow_patterns=list(files), **pinned))
    except ImportError as error:
        raise ImportError(f"{show(str(source))} is no local path, so it is looked for on the hub: {error}") from error
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        raise ValueError(
            f"{show(str(source))} is no local path, and could not be fetched from the hub: {excerpt(str(error))}"
        ) from error


def saved_folder(source: Source | Snapshot) -> Path | None:
    """Returns the folder that `source` names, on disk or from the hub, or None if it is another kind of config."""
    if not isinstance(source, str | os.PathLike | Snapshot):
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
    if isinstance(source, Snapshot) or is_hub_name(source):
        raise error_at(str(source), None, f"this repository of the hub has no {CONFIG}")
    return None


def model_files(folder: Path) -> list[Path]:
    """Lists the weights of the model that diffusers saved in a local folder, or their indexes, the usual one first."""
    found = (path for pattern in _FILES for path in sorted(folder.glob(pattern)))
    return [path for path in found if path.is_file() and not re.search(r"-\d+-of-\d+", path.name)]


def read_folder(source: Location | Snapshot, subfolder: str = "") -> Tensors | None:
    """Opens the model that diffusers saved in a subfolder, or returns None."""
    for name in _FILES[:2]:
        if found := model_files(folder_with(source, Path(subfolder, name).as_posix()) / subfolder):
            return read_model(found[0], source, subfolder)
    return None


def read_model(path: Path, source: Location | Snapshot | None = None, subfolder: str = "") -> Tensors:
    """Opens one of `model_files`. If that is an index in a `source` on the hub, a shard is fetched when it is read."""
    if path.suffix != ".json":
        return read_file(path)
    source = path.parent if source is None else source
    with naming_errors(path):
        shards = {name: Path(subfolder, file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
    fetch = cache(lambda shard: folder_with(source, shard.as_posix()) / shard)
    return {name: partial(_read_from_shard, fetch, shard, name) for name, shard in shards.items()}


def _read_from_shard(fetch: Callable[[Path], Path], shard: Path, name: str) -> Tensor:
    return read_file(path)[name]() if (path := fetch(shard)).suffix in PICKLES else read_tensor(path, name)
