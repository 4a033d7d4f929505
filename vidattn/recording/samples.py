"""The file of q, k and v that `vidattn compare` saves from a run, and `vidattn bench` reads.

It is a safetensors file. Sample n has the tensors `n.q`, `n.k` and `n.v`. The header holds `format`, `version`, and
`samples`, a JSON list with each sample's other fields.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vidattn.core.checks import as_scale, checked_inputs
from vidattn.core.grid import Grid, GridLike, as_grid

FORMAT, VERSION = "vidattn.qkv", "1"


class Sample(NamedTuple):
    """One call of self-attention. q, k and v are [batch, tokens, heads, size]. What is not known is None."""

    q: Tensor
    k: Tensor
    v: Tensor
    grid: GridLike | None
    layer: int | None
    step: int | None
    steps: int | None
    scale: float | None = None


def save_samples(path: str | os.PathLike[str], samples: Iterable[Sample]) -> None:
    """Writes one or more samples, from any device and with any strides."""
    checked = [_checked(sample) for sample in samples]
    if not checked:
        raise ValueError("there are no samples of q, k and v to save")
    tensors = {
        f"{number}.{name}": x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for number, sample in enumerate(checked)
        for name, x in zip("qkv", sample[:3], strict=True)
    }
    fields = [dict(zip(Sample._fields[3:], sample[3:], strict=True)) for sample in checked]
    try:
        save_file(tensors, path, {"format": FORMAT, "version": VERSION, "samples": json.dumps(fields)})
    except SafetensorError as error:
        raise OSError(f"{path} cannot be written: {error}") from error


def load_samples(path: str | os.PathLike[str]) -> list[Sample]:
    """Reads the samples, on the CPU. Raises a ValueError for a file that `save_samples` did not write."""
    if not Path(path).is_file():
        raise ValueError(f"{path}: no such file")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") == FORMAT and header.get("version") == VERSION:
                samples = [_read(file, number, fields) for number, fields in enumerate(json.loads(header["samples"]))]
                if not samples:
                    raise ValueError("it holds no samples")
                return samples
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a file of q, k and v: {error}") from error
    if header.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file of q, k and v, as `vidattn compare --save-qkv` writes")
    raise ValueError(f"{path} has version {header.get('version')} of the format, but this vidattn reads {VERSION}")


def _read(file: Any, number: int, fields: dict[str, Any]) -> Sample:
    q, k, v = (file.get_tensor(f"{number}.{name}") for name in "qkv")
    sample = Sample(q, k, v, **fields)
    return _checked(sample if sample.grid is None else sample._replace(grid=Grid(*sample.grid)))


def _checked(sample: Sample) -> Sample:
    """Returns the sample with a `Grid` and a plain scale, or refuses it."""
    if not isinstance(sample, Sample):
        raise TypeError(f"each sample must be a Sample, got {type(sample).__name__}")
    q, k, _ = checked_inputs(*sample[:3])
    if q.numel() == 0 or k.numel() == 0:
        raise ValueError(f"q and k must not be empty, got the shapes {list(q.shape)} and {list(k.shape)}")
    for name, number in (("layer", sample.layer), ("step", sample.step), ("steps", sample.steps)):
        if number is not None and (type(number) is not int or number < 0):
            raise ValueError(f"{name} must be None or an integer of at least 0, got {number!r}")
    if sample.step is not None and sample.steps is not None and sample.step >= sample.steps:
        raise ValueError(f"step must be below steps, got step {sample.step} of {sample.steps}")
    grid = None if sample.grid is None else as_grid("grid", sample.grid, min(q.shape[1], k.shape[1]))
    return sample._replace(grid=grid, scale=as_scale("scale", sample.scale))
