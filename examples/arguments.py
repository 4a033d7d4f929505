"""Command-line parsing that the example scripts need beyond that of `vidattn.cli`."""

import argparse
import math


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)
