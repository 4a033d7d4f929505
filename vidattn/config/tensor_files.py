"""Opens a file of tensors, and reads just those that are asked for."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vidattn.config.errors import excerpt

Tensors = Mapping[str, Callable[[], Tensor]]  # Each function reads the tensor of its name.

PICKLES = ".pth", ".pt", ".bin"


def read_file(path: Path) -> Tensors:
    """Opens a safetensors file, or one that `torch.save` wrote."""
    if not path.is_file():
        raise ValueError(f"{excerpt(str(path))}: no such file or folder")
    with naming_errors(path):
        if path.suffix.lower() not in PICKLES:
            with safe_open(path, "pt") as file:
                return {name: partial(read_tensor, path, name) for name in file.keys()}  # noqa: SIM118
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(found, Mapping):
        raise ValueError(f"{excerpt(str(path))} must hold a state dict, got {type(found).__name__}")
    return {str(name): x.clone for name, x in found.items() if isinstance(x, Tensor)}


def read_tensor(path: Path, name: str) -> Tensor:
    with naming_errors(path), safe_open(path, "pt") as file:
        return file.get_tensor(name)


def metadata_of(path: Path) -> dict[str, str]:
    """Returns the texts in the header of a safetensors file."""
    with naming_errors(path), safe_open(path, "pt") as file:
        return file.metadata() or {}


@contextlib.contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Names the file in the errors of its readers."""
    try:
        yield
    except (OSError, RuntimeError, ValueError, KeyError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"{excerpt(str(path))} cannot be read: {excerpt(str(error))}") from error
