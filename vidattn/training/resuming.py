"""The files that a run resumes from. Each is whole or absent, and names the settings that made it."""

import os
import pickle
import reprlib
from pathlib import Path
from typing import Any

import torch


def write(path: Path, settings: dict[str, Any], contents: Any) -> None:
    """Write the file aside and then put it in place, so that an interruption leaves the earlier one."""
    aside = path.with_suffix(".partial")
    try:
        with aside.open("wb") as file:
            torch.save({"settings": settings, "contents": contents}, file)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def read(path: Path, settings: dict[str, Any], mmap: bool = True) -> Any:
    """Return a file's contents, unless other settings made it. With `mmap`, tensors stay on disk until used."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} cannot be read. Delete it to make it anew. {str(error)[:200]}") from error
    short = reprlib.Repr()
    short.maxstring = 200
    for name, value in settings.items():
        if (earlier := stored["settings"].get(name)) != value:
            raise ValueError(
                f"{path} is from a run with {name} {short.repr(earlier)}, not {short.repr(value)}. "
                "To resume, repeat that run's command. For a new run, give another --output."
            )
    return stored["contents"]
