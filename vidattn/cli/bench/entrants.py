"""Which variants get a row: those of the configs, of the user's Python files, and the built-in ones."""

import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vidattn.config import describe
from vidattn.config.errors import Place
from vidattn.config.reader import Source
from vidattn.config.rules import load
from vidattn.config.types import Rule
from vidattn.variants.registry import VARIANTS

# Those that need no training. A preset stands for its late steps on a long video.
ZOO: tuple[tuple[str, Source], ...] = (
    ("auto", "auto"),
    ("fast", "fast"),
    ("cluster", {"type": "cluster"}),
    ("bsa", {"type": "bsa"}),
    ("bsa with fill", {"type": "bsa", "fill": "centroids"}),
    *((name, name) for name in ("topk", "tile", "radial")),
)


class Entrant(NamedTuple):
    source: str  # the config or the file that asked for it
    keys: str  # with the defaults filled in
    rule: Rule


def entrants_of(configs: Sequence[str], files: Sequence[Path]) -> list[Entrant]:
    """Lists SDPA and then each distinct variant. The user's come last, as a faulty kernel can end all work on a GPU."""
    added = [(file.name, name) for file in files for name in _import(file)]
    rules = [("SDPA", load({"type": "dense"}).rules[0])]
    if files or not configs:
        rules += [(name, load(config).rules[0]) for name, config in ZOO]
    rules += [(Path(config).name, rule) for config in configs for rule in load(config).rules]
    if not configs:
        rules += [(file, Rule({"type": name}, Place())) for file, name in added]
    if files and not configs and not added:
        raise ValueError(f"{files[0]} registers no variant. Put @vidattn.register(NAME) before its class")
    found: dict[str, Entrant] = {}
    for source, rule in rules:
        keys = _keys(rule)
        found.setdefault(keys, Entrant(source, keys, rule))
    return list(found.values())


def _keys(rule: Rule) -> str:
    try:
        return describe.variant(rule)
    except Exception:  # An imported variant may have no defaults that work. Its row then tells why.
        return f"{{type: {rule.type}}}"


def _import(file: Path) -> list[str]:
    """Runs a Python file, which may import its neighbours. Returns the types that it has registered."""
    spec = importlib.util.spec_from_file_location(f"vidattn_imported_{file.stem}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"--import must name a Python file that exists, got {file}")
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    before = dict(VARIANTS)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ImportError(f"{file} cannot be imported: {describe_error(error, str(spec.origin))}") from error
    return [name for name, cls in VARIANTS.items() if before.get(name) is not cls]


def describe_error(error: Exception, file: str | None) -> str:
    """Returns an error as one line, with the last line of `file` that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    where = f" ({Path(str(file)).name}, line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"
