"""The engines' entry points. They are called whenever vidattn is installed, so this imports no more until asked."""

import contextlib
import importlib
import os
from collections.abc import Iterator

VARIABLE = "VIDATTN_CONFIG"


@contextlib.contextmanager
def stopping_the_server() -> Iterator[None]:
    """Turns an error into `SystemExit`. The engines log a plug-in's `Exception`, and then serve without it."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"vidattn cannot start: {error}\nUnset {VARIABLE} to serve without it.") from error


def _start(engine: str) -> None:
    if not (source := os.environ.get(VARIABLE, "").strip()):
        return
    with stopping_the_server():
        config = importlib.import_module("vidattn.serving.host").read_config(source)
        importlib.import_module(f"vidattn.serving.{engine}").install(config)


def sglang() -> None:
    """Runs the config that VIDATTN_CONFIG names in SGLang Diffusion."""
    _start("sglang.hooks")


def lightx2v() -> None:
    """Runs the config that VIDATTN_CONFIG names in LightX2V."""
    _start("lightx2v")
