"""Runs stock attention and each config in turn, and keeps the results of all that succeed."""

import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from vidattn.comparing.comparison import Comparison
from vidattn.comparing.folder import QKV, REPORT, STOCK, write_files, write_report
from vidattn.comparing.report import summary
from vidattn.comparing.result import Result
from vidattn.diffusers.api import apply


def run_all(
    comparison: Comparison,
    configs: Mapping[str, str],
    min_tokens: int | None,
    save_qkv: bool,
    folder: Path,
    settings: Mapping[str, str],
) -> list[Result]:
    """Writes into `folder` after each run, and prints the table at the end, even after Ctrl-C."""
    runs = {STOCK: partial(comparison.stock, qkv=folder / QKV if save_qkv else None)}
    misfits = []
    for name, config in configs.items():  # A config that does not fit the model is named now, not after an hour.
        try:
            apply(comparison.pipe, config, min_tokens=min_tokens)
            runs[name] = partial(comparison.run, name, config, min_tokens=min_tokens)
        except Exception as error:
            misfits.append(_failed(name, error))
    if not runs.keys() - {STOCK}:
        raise ValueError("no config can run on this model, so there is nothing to compare")
    results: list[Result] = []
    try:
        for number, (name, run) in enumerate(runs.items(), 1):
            print(f"[{number}/{len(runs)}] {name}", file=sys.stderr)
            try:
                results.append(result := _attempt(name, run))
            except KeyboardInterrupt:
                results.append(Result(name, failure="Interrupted."))
                raise
            finally:
                if results:
                    write_report(folder, results + misfits, settings)
            try:
                write_files(folder, result, results)
            except (OSError, ValueError) as error:
                result.notes.append(f"Not all of its files were written. {_cause(error)}")
                write_report(folder, results + misfits, settings)
    finally:
        if results:
            print(f"\n{summary(results + misfits)}\n\nThe videos, the pictures and {REPORT} are in {folder}")
    return results + misfits


def _attempt(name: str, run: Callable[[], Result]) -> Result:
    try:
        result = run()
    except Exception as error:
        # What the stock pipeline refuses, such as a wrong height, it would refuse under every config.
        if name == STOCK and not isinstance(error, torch.OutOfMemoryError):
            raise
        return _failed(name, error)
    print(result.label, file=sys.stderr)
    return result


def _failed(name: str, error: Exception) -> Result:
    if not isinstance(error, ValueError | torch.OutOfMemoryError):
        traceback.print_exception(error)
    print(f"{name} failed. {_cause(error)}", file=sys.stderr)
    return Result(name, failure=_cause(error))


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
