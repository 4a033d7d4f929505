"""Command-line parsing shared by the example scripts."""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Report what the user can mend without a traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
