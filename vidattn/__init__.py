"""Fast attention for video diffusion transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from vidattn.core import versions as _versions  # noqa: F401 (First, as it refuses an old Python or PyTorch.)

# isort: split
from vidattn import blocks as blocks
from vidattn import compat as compat
from vidattn import variants as variants
from vidattn.config.build import build
from vidattn.config.errors import ConfigError
from vidattn.core.grid import Grid
from vidattn.core.patterns import BlockPattern
from vidattn.diffusers.models.families import register_model
from vidattn.functional import attention
from vidattn.layers import SelfAttention
from vidattn.recording import Recording, record
from vidattn.schedule import AttentionSchedule
from vidattn.variants.base import Attention
from vidattn.variants.registry import register

if TYPE_CHECKING:
    from vidattn.diffusers.api import apply, remove, save, set_step
    from vidattn.parallel.api import parallel_attention
    from vidattn.tuning.api import tune
    from vidattn.tuning.result import Tuning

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

_LAZY = {
    "apply": "vidattn.diffusers.api",
    "parallel_attention": "vidattn.parallel.api",
    "remove": "vidattn.diffusers.api",
    "save": "vidattn.diffusers.api",
    "set_step": "vidattn.diffusers.api",
    "tune": "vidattn.tuning.api",
    "Tuning": "vidattn.tuning.result",
}


def __getattr__(name: str) -> Any:
    """Imports a name at its first use, to keep `import vidattn` quick."""
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
