"""Configs as a command line names them."""

from vidattn.config.rules import load
from vidattn.config.saved import CONFIG
from vidattn.diffusers.weights.checkpoints import saved_folder


def check_config(config: str) -> None:
    """Refuses a wrong preset, YAML file or saved folder, as far as that can be told without a model."""
    load(config if (folder := saved_folder(config)) is None else folder / CONFIG)
