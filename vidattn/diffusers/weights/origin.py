"""Finds the folder that a model was loaded from. It asks the hub only what the cache cannot tell."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import torch
from torch import nn

from vidattn.config.saved import CONFIG, WEIGHTS
from vidattn.config.types import TRANSFORMERS
from vidattn.diffusers import internals
from vidattn.diffusers.weights.checkpoints import Snapshot, folder_with, is_hub_name, model_file, read_folder
from vidattn.diffusers.weights.published import plain_name
from vidattn.diffusers.weights.values import stock_sample


def origins_of(model: nn.Module, layers: Sequence[nn.Module], name: str | None) -> list[Path]:
    """Returns the folders that may hold the model's files: one, unless nothing tells several apart.

    Diffusers notes a model's folder or hub name, but not its subfolder or revision. So where there is a choice, one
    of its weights is compared with the files, and then its `name` in its pipeline decides.
    """
    if not (source := internals.loaded_from(model)):
        return []
    roots = [Path(source)] if os.path.isdir(source) else []
    if is_hub_name(source):
        cached = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "snapshots")
        roots = sorted(cached.glob("*"), key=os.path.getmtime)
    folders = [folder for root in roots for folder in (root, *sorted(root.glob("*/"))) if model_file(folder)]
    if len(folders) > 1:
        key, values = stock_sample(model, layers)
        stored = {x: read for x in folders if (read := (read_folder(x) or {}).get(plain_name(key)))}
        same = [
            x for x, read in stored.items() if len(stored) > 1 and values is not None and _starts_with(read(), values)
        ]
        folders = same or [folder for folder in stored if folder in roots] or list(stored)
    folders = [folder for folder in folders if folder.name == name] or folders
    # Revisions that changed only other files link to the same weights. The latest stands for them all.
    return list({(x.name if x not in roots else "", *_linked_files(x)): x for x in folders}.values())


def _starts_with(stored: torch.Tensor, values: torch.Tensor) -> bool:
    own = stored.flatten()[: len(values)].float()
    return own.shape == values.shape and torch.allclose(own, values.float(), rtol=2**-7, atol=2**-24)


def _linked_files(folder: Path) -> list[Path]:
    return sorted(path.resolve() for path in folder.glob("diffusion_pytorch_model*"))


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
