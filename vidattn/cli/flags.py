"""The types of the flags' values, and the flags that the commands and the examples share."""

import argparse
import math
import re
from typing import Any, NamedTuple

from vidattn.config import spellings
from vidattn.core.grid import Grid


def positive_int(text: str) -> int:
    """Parses a whole number above 0."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    """Parses a whole number of at least 0."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 0, not {text!r}")
    return int(text)


def positive_float(text: str) -> float:
    """Parses a number above 0."""
    value = spellings.number(text.strip())
    if value is None or not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(value)


def share(text: str) -> float:
    """Parses a number or a percentage."""
    value = spellings.percent(text) if "%" in text else spellings.number(text.strip())
    if value is None:
        raise argparse.ArgumentTypeError(f"expected a share such as 0.05 or 5%, not {text!r}")
    return float(value)


def grid_sizes(text: str) -> Grid:
    """Parses frames, rows and columns, spelt as sizes are in a config."""
    sizes = spellings.sizes(text)
    if sizes is None or len(sizes) != 3 or 0 in sizes:
        raise argparse.ArgumentTypeError(f"expected three sizes above 0, such as 21x30x52, not {text!r}")
    return Grid(*sizes)


def _seed(text: str) -> int:
    if not re.fullmatch(r"-?\d{1,20}", text) or not -(2**63) <= int(text) < 2**64:
        raise argparse.ArgumentTypeError(f"expected a whole number of at most 64 bits, not {text!r}")
    return int(text)


class Keyword(NamedTuple):
    """One `--arg`. With `is_json`, the text is JSON, to be passed whatever the parameter's annotation says."""

    name: str
    text: str
    is_json: bool


def _keyword(text: str) -> Keyword:
    if (match := re.fullmatch(r"([A-Za-z_][\w-]*)(:?)=(.*)", text, re.DOTALL)) is None:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as guidance_scale=6, not {text!r}")
    return Keyword(match[1].replace("-", "_"), match[3], bool(match[2]))


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a pipeline's hub name or folder, or demo for the demo model")
    parser.add_argument("--prompt", help="a typical one. The demo model has a default")


def add_generation_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that describe a generation, apart from --model and --prompt."""
    add = parser.add_argument
    add("--height", type=positive_int, help="in pixels (default: the pipeline's own, as for the next three)")
    add("--width", type=positive_int, help="in pixels")
    add("--frames", type=positive_int)
    add("--steps", type=positive_int, help="denoising steps")
    any_other = (
        "any other argument of the pipeline, read by its annotation: text, a number, true, false, null, JSON for a "
        "list, mapping or dataclass, or an image, video or .pt file. NAME:=JSON passes the JSON whatever the "
        "annotation says. Repeatable"
    )
    add("--arg", type=_keyword, action="append", default=[], metavar="NAME=VALUE", help=any_other)
    add("--seed", type=_seed, default=0, help="(default: 0)")
    add("--offload", action="store_true", help="keep each part of a large pipeline on the GPU only while it runs")


def add_lora_flags(parser: argparse.ArgumentParser) -> None:
    """Adds --lora and --lora-2, whose values `load_pipeline` takes."""
    repeatable: dict[str, Any] = {"action": "append", "default": [], "metavar": "LORA[:STRENGTH]"}
    first = "a .safetensors file, or one on the hub as owner/name/file.safetensors. Repeatable"
    parser.add_argument("--lora", help=first, **repeatable)
    parser.add_argument("--lora-2", help="the same for Wan 2.2's second, low-noise transformer", **repeatable)
