"""Fast attention for video diffusion transformers."""

from vidattn.grid import Grid

__all__ = ["Grid"]
