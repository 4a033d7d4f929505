"""Kernels that order tokens by content. `..eager_order` says what each does."""

from vidattn.variants.cluster.kernels.features import directions, project
from vidattn.variants.cluster.kernels.moments import moments
from vidattn.variants.cluster.kernels.split import split

__all__ = ["directions", "moments", "project", "split"]
