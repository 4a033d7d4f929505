"""Finds the files that a model was loaded from. It asks the hub only what the cache cannot tell."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from vidattn.config.saved import CONFIG, WEIGHTS
from vidattn.config.types import TRANSFORMERS
from vidattn.diffusers import internals
from vidattn.diffusers.extra import LazyModule
from vidattn.diffusers.weights.checkpoints import Snapshot, folder_with, is_hub_name, model_files, read_model
from vidattn.diffusers.weights.published import plain_name
from vidattn.diffusers.weights.values import StockSample, stock_sample

huggingface_hub = LazyModule("huggingface_hub")

_MIN_LIKENESS = 0.5  # the cosine of a model's weights and a file's. Training leaves it near 1, and others' is near 0.


def roots_of(source: str | None) -> list[Path]:
    """Returns the folders that a model's folder or hub name may stand for.

    A relative path may date from before a change of directory, so it is also tried from where the process started.
    """
    if not source:
        return []
    local = Path(os.environ.get("PWD", ""), source), Path(source)
    folders = list({each.resolve(): each for each in local if os.path.isdir(each)}.values())
    if not is_hub_name(source):
        return folders
    cached = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "snapshots")
    return folders + sorted(cached.glob("*"))


def origins_of(model: nn.Module, layers: Sequence[nn.Module], name: str | None) -> list[Path]:
    """Returns the files that may hold the model's weights: one, unless nothing tells several apart.

    Diffusers notes a model's folder or hub name, but not its subfolder, variant or revision, and `from_config` copies
    that note to other models. So one of the weights is compared with the files. Then its `name` in a pipeline decides.
    """
    roots = roots_of(internals.loaded_from(model))
    files = [file for root in roots for folder in (root, *sorted(root.glob("*/"))) for file in model_files(folder)]
    sample = stock_sample(model, layers) if files else None
    distances = {file: found for file in files if sample and (found := _distance(file, sample)) is not None}
    nearest = [file for file, distance in distances.items() if distance == min(distances.values())]
    for is_likely in (lambda folder: folder in roots, lambda folder: folder.name == name):
        nearest = [file for file in nearest if is_likely(file.parent)] or nearest
    return list({file.parent: file for file in nearest[::-1]}.values())


def _distance(file: Path, sample: StockSample) -> float | None:
    """Returns how far a file's weights are from the model's, or None if they cannot be the same model's."""
    try:
        tensors, key = read_model(file), plain_name(sample.name)
        if (read := tensors.get(key)) is None or sample.values is None:  # A quantiser may rename a layer's tensors.
            return math.inf if any(name.startswith(key.rpartition(".")[0]) for name in tensors) else None
        stored, own = read().flatten()[: len(sample.values)], sample.values.float()
    except ValueError:  # The model was not loaded from a file that cannot be read.
        return None
    if stored.shape != own.shape or not stored.is_floating_point():  # It is quantised.
        return math.inf
    stored = stored.bfloat16().float()
    distance = (stored - own).norm().item()
    return distance if distance == 0 or torch.cosine_similarity(stored, own, 0) > _MIN_LIKENESS else None


def saved_folder_of(origin: Path) -> Path | None:
    """Returns the folder of a config that was saved with the model in `origin`: that one, or its pipeline's."""
    folders = [origin, origin.parent] if origin.name in TRANSFORMERS else [origin]
    if (snapshot := Snapshot.around(origin)) is not None:
        for folder in folders:
            _fetch_saved(snapshot, Path(*folder.parts[folder.parts.index(snapshot.revision) + 1 :]))
    return next((folder for folder in folders if (folder / CONFIG).is_file()), None)


def _fetch_saved(snapshot: Snapshot, subfolder: Path) -> None:
    """Fetches the files of `vidattn.save`, which `from_pretrained` leaves on the hub, if the repository has them."""
    files, is_there = [(subfolder / name).as_posix() for name in (CONFIG, WEIGHTS)], False
    try:
        is_there = any(each.path == files[0] for each in huggingface_hub.get_cached_repo_tree(**snapshot._asdict()))
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        with contextlib.suppress(Exception):  # Offline, the cache is all there is. The errors share no base class.
            is_there = huggingface_hub.file_exists(snapshot.repo_id, files[0], revision=snapshot.revision)
    if is_there:
        folder_with(snapshot, *files)
