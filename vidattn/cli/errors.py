"""Reports wrong input as one line, with no traceback."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import NoReturn

import torch

from vidattn.backends.readiness import KernelsUnavailable


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Exits with one line on an error that the user can mend."""
    try:
        yield
    except (ValueError, OSError, ImportError, NotImplementedError, torch.OutOfMemoryError, KernelsUnavailable) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


class OneLineParser(argparse.ArgumentParser):
    """A parser that points to `--help` in place of printing the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")
