"""The `vidattn` command: the table of its subcommands, and its entry point."""

import argparse
from collections.abc import Sequence
from importlib import metadata

from vidattn.cli import bench, check, comfyui, compare, listing, schema, tune
from vidattn.cli.errors import OneLineParser, one_line_errors

# The function that runs each subcommand, whose docstring is its help, and the one that adds its flags.
COMMANDS = {
    "list": (listing.run, listing.add_flags),
    "check": (check.run, check.add_flags),
    "schema": (schema.run, None),
    "compare": (compare.run, compare.add_flags),
    "bench": (bench.run, bench.add_flags),
    "tune": (tune.run, tune.add_flags),
    "comfyui": (comfyui.run, comfyui.add_flags),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    args = _parser().parse_args(argv)
    with one_line_errors():
        args.run(args)


def _parser() -> argparse.ArgumentParser:
    parser = OneLineParser(prog="vidattn", description="Fast attention for video diffusion transformers.")
    parser.add_argument("--version", action="version", version=f"vidattn {_version()}")
    commands = parser.add_subparsers(required=True)
    for name, (run, add_flags) in COMMANDS.items():
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        if add_flags is not None:
            add_flags(command)
    return parser


def _version() -> str:
    try:
        return metadata.version("vidattn")
    except metadata.PackageNotFoundError:
        return "from a checkout that is not installed"
