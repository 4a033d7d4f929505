"""The demo model: a small Wan transformer that draws moving shapes, and needs no network and no GPU."""

from vidattn.demo.pipeline import DEFAULT_PROMPT, DEMO_MODEL, DemoPipeline, new_transformer
from vidattn.demo.shapes import PROMPTS, ClipSize

__all__ = ["DEFAULT_PROMPT", "DEMO_MODEL", "PROMPTS", "ClipSize", "DemoPipeline", "new_transformer"]
