"""Fast attention for video diffusion transformers."""

from typing import TYPE_CHECKING, Any

from vidattn import compat as compat
from vidattn import variants as variants
from vidattn.config.errors import ConfigError
from vidattn.functional import attention
from vidattn.grid import Grid
from vidattn.layers import SelfAttention
from vidattn.patterns import BlockPattern
from vidattn.registry import Attention, build, register

if TYPE_CHECKING:
    from vidattn.diffusers.api import apply, remove, set_step

__all__ = [
    "Attention",
    "BlockPattern",
    "ConfigError",
    "Grid",
    "SelfAttention",
    "apply",
    "attention",
    "build",
    "register",
    "remove",
    "set_step",
]


def __getattr__(name: str) -> Any:
    """Importing diffusers takes seconds, so it waits for the first use."""
    if name in ("apply", "remove", "set_step"):
        from vidattn.diffusers import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
