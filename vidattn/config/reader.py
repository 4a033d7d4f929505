"""Finds a config, and reads it from a mapping, a preset or a file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vidattn.config.errors import Place, error_at, show, suggest
from vidattn.config.parser import parse

Source = str | os.PathLike[str] | Mapping[str, Any]

MAX_BYTES = 1_000_000


def presets() -> dict[str, Path]:
    """Returns the files of the presets, by name."""
    package = Path(__file__).resolve().parents[1]
    # A wheel holds them inside the package, a checkout beside it.
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def read(source: Source) -> tuple[Any, Place]:
    """Returns the data of a mapping, a preset or a file, and its root. A preset wins over a file of its name."""
    if isinstance(source, Mapping):
        return source, Place()
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"config must be a preset's name, the path of a YAML file or a mapping, got {show(source)}")
    return parse(_decode(_read_bytes(path := _path_of(source))), path)


def file_of(source: Source) -> Path | None:
    """Returns the file that `read` reads, or None for a mapping."""
    return None if isinstance(source, Mapping) else Path(_path_of(source)).absolute()


def _path_of(source: str | os.PathLike[str]) -> str:
    preset = presets().get(source.strip().lower()) if isinstance(source, str) else None
    return str(preset) if preset else os.path.expanduser(source)


def _read_bytes(path: str) -> bytes:
    if not os.path.isfile(path):
        cause = "no such file or preset"
        if os.path.isdir(path):
            cause = "a folder, not a file. Only apply takes one, if it has a vidattn.yaml"
        raise error_at(path, None, f"{cause}. {suggest(Path(path).stem, presets(), 'presets')}")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise error_at(path, None, f"cannot be read: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise error_at(path, None, "larger than 1 MB, which is too large for a config")
    return data


def _decode(data: bytes) -> str:
    """Returns the text of a file, without DOS's end mark and the no-break spaces of a web page."""
    # A comment in a legacy encoding does no harm. The parser refuses the replacement character in a value.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.removesuffix("\x1a").replace("\N{NO-BREAK SPACE}", " ")
