"""The folder that `vidattn compare` writes into, after each run."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vidattn.comparing.report import markdown
from vidattn.comparing.result import Result
from vidattn.pipelines.writing import has_ffmpeg, write_video

STOCK, SIDE_BY_SIDE, REPORT, QKV = "stock", "side-by-side", "report.md", "qkv.safetensors"


def free_folder(asked: Path | None) -> Path:
    """Returns a folder that holds nothing yet, so that no earlier result is overwritten. It need not exist."""

    def is_free(folder: Path) -> bool:
        return not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))

    if asked is None:
        return next(filter(is_free, (Path("outputs", f"compare-{number}") for number in itertools.count(1))))
    if not is_free(folder := asked.expanduser()):
        raise ValueError(f"--output must be a new or empty folder, and {asked} is not")
    return folder


def named(configs: Sequence[str]) -> dict[str, str]:
    """Gives each config a name of its own, which is safe in a file's name and in a table."""
    names: dict[str, str] = {}
    for config in dict.fromkeys(configs):
        stem = re.sub(r"\.ya?ml$", "", Path(os.path.abspath(config.strip())).name, flags=re.IGNORECASE)
        stem = re.sub(r"[^\w.-]+", "_", stem).strip(".")[:40] or "config"
        taken = {STOCK, SIDE_BY_SIDE, *map(str.lower, names)}
        choices = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        names[next(name for name in choices if name.lower() not in taken)] = config
    return names


def write_report(folder: Path, results: Sequence[Result], settings: Mapping[str, str]) -> None:
    aside = folder / f"{REPORT}.partial"
    aside.write_text(markdown(results, settings), encoding="utf-8")
    aside.replace(folder / REPORT)


def write_files(folder: Path, result: Result, results: Sequence[Result]) -> None:
    """Writes one result's video and errors, and the videos of all the `results` so far side by side."""
    suffix = ".mp4" if has_ffmpeg() else ".webp"
    result.write_errors(folder / result.name)
    if result.clip is not None:
        write_video(folder / f"{result.name}{suffix}", {result.name: result.clip})
        if len(clips := {each.label: each.clip for each in results if each.clip is not None}) > 1:
            write_video(folder / f"{SIDE_BY_SIDE}{suffix}", clips)
