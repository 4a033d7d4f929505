"""Kernels that make `cluster`'s centroids, choose its blocks and correct the result. `..eager` says what each does."""

from vidattn.variants.cluster.kernels.budget import keep_best
from vidattn.variants.cluster.kernels.centroids import key_grads, make_centroids
from vidattn.variants.cluster.kernels.correction import correct
from vidattn.variants.cluster.kernels.masses import masses, scores
from vidattn.variants.cluster.kernels.mean_query import average_queries

__all__ = ["average_queries", "correct", "keep_best", "key_grads", "make_centroids", "masses", "scores"]
