"""Runs the node as ComfyUI does."""

import logging

from vidattn.comfyui import NODE_CLASS_MAPPINGS
from vidattn.config.writer import config_text

Node = NODE_CLASS_MAPPINGS["ApplyVidattn"]


def patched(model, config="", **inputs):
    (result,) = getattr(Node(), Node.FUNCTION)(model=model, config=config, **inputs)
    return result


def config_of(model):
    """Returns the config in a patched model, as text."""
    (patch,) = {wrapper.__self__ for wrappers in model.wrappers.values() for wrapper in wrappers}
    return config_text(patch.config)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
