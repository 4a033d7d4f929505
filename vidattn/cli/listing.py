"""`vidattn list`"""

import argparse
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

from vidattn.config.reader import presets
from vidattn.core.table import format_table
from vidattn.diffusers.models.families import FAMILIES
from vidattn.variants.base import Attention
from vidattn.variants.registry import VARIANTS, load_entry_points


def all_variants() -> dict[str, type[Attention]]:
    """Returns the variants, with those of installed packages. One that cannot be loaded gets a line on stderr."""
    for error in load_entry_points():
        print(f"warning: {' '.join(str(error).split())}", file=sys.stderr)
    return VARIANTS


def _variant_rows() -> Iterator[tuple[str, ...]]:
    for name, variant in sorted(all_variants().items()):
        yield name, " ".join((inspect.getdoc(variant) or "").partition("\n\n")[0].split())


def _preset_rows() -> Iterator[tuple[str, ...]]:
    for name, path in presets().items():
        comment = takewhile(lambda line: line.startswith("#"), path.read_text(encoding="utf-8").splitlines())
        yield name, " ".join(line.lstrip("# ") for line in comment)


_LISTS: dict[str, Callable[[], Iterable[tuple[str, ...]]]] = {
    "variants": _variant_rows,
    "presets": _preset_rows,
    "models": lambda: ((name,) for name in FAMILIES),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", choices=list(_LISTS), help="(default: all three)")


def run(args: argparse.Namespace) -> None:
    """Lists the variants, the presets and the supported models."""
    if args.what:
        print(format_table(_LISTS[args.what]()))
        return
    for what, rows in _LISTS.items():
        print(f"{what.title()}:")
        print(format_table(rows(), indent="  "))
