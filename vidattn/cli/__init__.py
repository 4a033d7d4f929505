"""The `vidattn` command."""

from vidattn.cli.commands import main as main
