"""Kernels that score `cluster`'s blocks and correct the result. `..eager` says what each does."""

from vidattn.variants.cluster.kernels.correction import correct
from vidattn.variants.cluster.kernels.masses import masses

__all__ = ["correct", "masses"]
