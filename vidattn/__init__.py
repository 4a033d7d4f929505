"""Fast attention for video diffusion transformers.

Every name is imported at its first use: a serving engine imports this package even if it will not run it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vidattn import blocks as blocks
    from vidattn import compat as compat
    from vidattn import variants as variants
    from vidattn.config.build import build
    from vidattn.config.errors import ConfigError
    from vidattn.core.grid import Grid
    from vidattn.core.patterns import BlockPattern
    from vidattn.diffusers.api import apply, remove, save, set_step
    from vidattn.diffusers.models.families import register_model
    from vidattn.functional import attention
    from vidattn.layers import SelfAttention
    from vidattn.parallel.api import parallel_attention
    from vidattn.recording import Recording, record
    from vidattn.schedule import AttentionSchedule
    from vidattn.tuning.api import tune
    from vidattn.tuning.result import Tuning
    from vidattn.variants.base import Attention
    from vidattn.variants.registry import register

__all__ = [
    "Attention",
    "AttentionSchedule",
    "BlockPattern",
    "ConfigError",
    "Grid",
    "Recording",
    "SelfAttention",
    "Tuning",
    "apply",
    "attention",
    "build",
    "parallel_attention",
    "record",
    "register",
    "register_model",
    "remove",
    "save",
    "set_step",
    "tune",
]

_SUBPACKAGES = "blocks", "compat", "variants"
_HOMES = {
    "Attention": "vidattn.variants.base",
    "AttentionSchedule": "vidattn.schedule",
    "BlockPattern": "vidattn.core.patterns",
    "ConfigError": "vidattn.config.errors",
    "Grid": "vidattn.core.grid",
    "Recording": "vidattn.recording",
    "SelfAttention": "vidattn.layers",
    "Tuning": "vidattn.tuning.result",
    "apply": "vidattn.diffusers.api",
    "attention": "vidattn.functional",
    "build": "vidattn.config.build",
    "parallel_attention": "vidattn.parallel.api",
    "record": "vidattn.recording",
    "register": "vidattn.variants.registry",
    "register_model": "vidattn.diffusers.models.families",
    "remove": "vidattn.diffusers.api",
    "save": "vidattn.diffusers.api",
    "set_step": "vidattn.diffusers.api",
    "tune": "vidattn.tuning.api",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBPACKAGES})


if not TYPE_CHECKING:  # A type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES and name not in _SUBPACKAGES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importlib.import_module("vidattn.core")  # First, as it refuses an old Python or PyTorch.
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]
