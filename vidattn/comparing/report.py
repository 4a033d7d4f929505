"""The results of a comparison as text: a table for the terminal, and a report in Markdown."""

import math
import platform
import re
from collections.abc import Mapping, Sequence
from importlib import metadata

import torch

from vidattn.comparing.result import Result
from vidattn.core.table import format_table

_HEADINGS = "Attention", "Denoising", "Speed-up", "Peak memory", "PSNR", "SSIM", "Keys kept", "Kernels"
_PACKAGES = "vidattn", "triton", "diffusers", "transformers", "peft"


def summary(results: Sequence[Result]) -> str:
    """Returns the table, and below it the failures and the notes."""
    return "\n".join([format_table([_HEADINGS, *map(_row, results)]), *_remarks(results)])


def markdown(results: Sequence[Result], settings: Mapping[str, str]) -> str:
    """Returns the report. All that a user or an error wrote stands in code, so none of it is read as markup."""
    rows = [_HEADINGS, ["---"] * len(_HEADINGS), *([f"`{name}`", *rest] for name, *rest in map(_row, results))]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    facts = [f"{name}: {value}" for name, value in {**settings, **_machine()}.items()]
    blocks = [_code(lines) for lines in (_remarks(results), facts) if lines]
    return "\n\n".join(["### vidattn compare", table, *blocks]) + "\n"


def _row(result: Result) -> list[str]:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    return [
        result.name,
        "failed" if result.failure else cell(result.seconds, "{:,.2f} s"),
        cell(result.speedup, "{:.2f}x"),
        cell(result.peak and result.peak / 2**30, "{:.2f} GiB"),
        "identical" if result.psnr == math.inf else cell(result.psnr, "{:.1f} dB"),
        cell(result.ssim, "{:.3f}"),
        cell(None if math.isnan(result.kept or 0) else result.kept, "{:.0%}"),
        ", ".join(sorted({call.kernel for call in result.calls})) or "-",
    ]


def _remarks(results: Sequence[Result]) -> list[str]:
    """Gives each note once, after the names of all that it holds for."""
    names: dict[str, list[str]] = {}
    for result in results:
        for note in filter(None, [result.failure, *result.notes]):
            names.setdefault(note, []).append(result.name)
    return [f"{', '.join(own)}: {note}" for note, own in names.items()]


def _code(lines: Sequence[str]) -> str:
    """Returns a fenced block that no line can close."""
    text = "\n".join("".join(x if x.isprintable() else ascii(x)[1:-1] for x in line) for line in lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _machine() -> dict[str, str]:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    versions += [f"{name} {found.version}" for name in _PACKAGES for found in [*metadata.distributions(name=name)][:1]]
    gpu = "none"
    if torch.cuda.is_available():
        device = torch.cuda.get_device_properties(torch.cuda.current_device())
        gpu = f"{device.name}, {device.total_memory / 2**30:.0f} GiB"  # PyTorch's version names CUDA's or ROCm's.
    return {"GPU": gpu, "System": f"{platform.system()} {platform.machine()}", "Versions": ", ".join(versions)}
