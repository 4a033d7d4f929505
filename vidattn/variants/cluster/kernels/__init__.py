"""The kernels of `cluster`. `ClusterPasses` in `..passes` says what each does."""

from vidattn.variants.cluster.kernels.bits import pack_mask, unpack_mask
from vidattn.variants.cluster.kernels.budget import keep_best
from vidattn.variants.cluster.kernels.centroids import key_grads, make_centroids
from vidattn.variants.cluster.kernels.correction import correct
from vidattn.variants.cluster.kernels.errors import measure_errors
from vidattn.variants.cluster.kernels.features import directions, project
from vidattn.variants.cluster.kernels.levels import interpolate_counts, make_levels
from vidattn.variants.cluster.kernels.locality import find_local_heads
from vidattn.variants.cluster.kernels.masses import masses, scores
from vidattn.variants.cluster.kernels.mean_query import average_queries
from vidattn.variants.cluster.kernels.moments import moments
from vidattn.variants.cluster.kernels.probes import draw_probes
from vidattn.variants.cluster.kernels.split import split

__all__ = [
    "average_queries",
    "correct",
    "directions",
    "draw_probes",
    "find_local_heads",
    "interpolate_counts",
    "keep_best",
    "key_grads",
    "make_centroids",
    "make_levels",
    "masses",
    "measure_errors",
    "moments",
    "pack_mask",
    "project",
    "scores",
    "split",
    "unpack_mask",
]
