"""Fast attention for video diffusion transformers."""

from vidattn import variants as variants
from vidattn.config.errors import ConfigError
from vidattn.grid import Grid
from vidattn.registry import Attention, build, register

__all__ = ["Attention", "ConfigError", "Grid", "build", "register"]
