"""`vidattn bench`: the time and the error of whole calls of variants, beside SDPA's."""

from vidattn.cli.bench.command import add_flags, run

__all__ = ["add_flags", "run"]
