"""What `cluster`'s kernels and their PyTorch twins both provide. Each function adds steps to a plan."""

from typing import Protocol

from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.grid import Grid
from vidattn.variants.cluster import eager
from vidattn.variants.cluster.centroids import Centroids, Keys, MeanQuery
from vidattn.variants.cluster.locality import Locality
from vidattn.variants.cluster.probes import BudgetTrial, ErrorTarget, Levels, ProbeQueries
from vidattn.variants.cluster.tree import Leaves, Side, Trees


class ClusterPasses(Protocol):
    def moments(self, plan: Plan, queries: Side, keys: Side, covariances: Tensor) -> None:
        """Fills both sides' means and spreads, and `covariances` [2, B * Hk, D, D]. A group of query heads has one.

        No token can sway them. One that is far longer than is typical weighs little in the mean, and the covariance is
        that of the centred tokens scaled to length 1.
        """

    def directions(self, plan: Plan, covariances: Tensor, first: Tensor, maps: Tensor) -> None:
        """Fills `maps` [3, B * Hk, D, features] by subspace iteration: the queries' map, the keys', and its partner.

        It starts from `first` as the keys' map. Each turn makes one side's map orthonormal in that side's covariance,
        and takes its image as the other's. Distance between mapped keys is then the spread of their logits over the
        queries. The maps are scaled so that they keep the length of their side's tokens, on average. A query mapped by
        the partner, times a mapped key, is the part of their product that the features explain.
        """

    def project(self, plan: Plan, sides: tuple[Side, Side], maps: Tensor, trees: tuple[Trees, Trees]) -> None:
        """Fills each side's members, and its features, squeezed into the unit ball so that no token lies far out."""

    def split(self, plan: Plan, queries: Trees, keys: Trees) -> None:
        """Fills each side's order: the video's tokens as the leaves of a tree, invalid ones last, and then the context.

        A node fits centroids to a sample of its tokens, by halving it along main directions. The node's left child then
        takes the tokens that most prefer a centroid of the left half to one of the right half. A subtree is its own
        sample. The members are overwritten.
        """

    def find_local_heads(
        self, plan: Plan, sides: tuple[Side, Side], maps: Tensor, tables: Locality, scale: float, into: Tensor
    ) -> None:
        """Marks the key heads that pass `locality`'s test, in bool [B * Hk]."""

    def average_queries(self, plan: Plan, q: Tensor, mask: Tensor | None, drawn: Tensor, into: MeanQuery) -> None:
        """Averages the `drawn` queries, except those that are masked, not finite or far larger than the rest."""

    def make_centroids(
        self, plan: Plan, keys: Keys, mask: Tensor | None, query: MeanQuery, scale: float, into: Centroids
    ) -> None:
        """Fills the centroids, the keys' occupancy, and any rows of theirs."""

    def key_grads(
        self, plan: Plan, grads: Keys, rows: tuple[Tensor, Tensor], bias_grad: Tensor, mean: Tensor, scale: float
    ) -> Tensor:
        """Fills `grads.k` and `grads.v` from the gradients of the `rows` of k and v, which end in the centroids.

        Returns that of the mean query, fp32 [B, Hk, D].
        """

    def masses(
        self, plan: Plan, queries: Leaves, keys: Centroids, parts: int, rows: slice, columns: int, scale: float
    ) -> Tensor:
        """Returns [B, H, rows, columns]: the log of the attention that a block's `parts` leaves give to a key block."""

    def scores(
        self, plan: Plan, queries: Leaves, keys: Centroids, video: tuple[int, int], scale: float, into: Tensor
    ) -> None:
        """Fills `into`, int16 [B, H, query blocks, key blocks], with the error to expect of skipping each pair.

        Pairs outside the `video`'s rows and columns are always kept, and so is the best of each row.
        """

    def keep_best(self, plan: Plan, scores: Tensor, count: int | Tensor, keep: Tensor) -> None:
        """Marks the `count` best pairs of each head, or all that may be kept. Of equal ones, the first are taken.

        A tensor, int64 [B, H], gives each head a count of its own.
        """

    def pack_mask(self, plan: Plan, keep: Tensor, columns: int, bits: Tensor) -> None:
        """Fills `bits`, as `Choices.keep`, from the first rows and `columns` of the mask."""

    def unpack_mask(self, plan: Plan, keep: Tensor, columns: int, bits: Tensor) -> None:
        """Undoes `pack_mask`, into each part of the batch. All other pairs are kept."""

    def correct(
        self, plan: Plan, out: Tensor, exact: Tensor, rows: Tensor, grid: Grid, query_mask: Tensor | None
    ) -> None:
        """Applies `correction.corrected` to `out`, in place."""

    def draw_probes(
        self, plan: Plan, q: Tensor, mask: Tensor | None, order: Tensor, leaves: Leaves, into: ProbeQueries
    ) -> None:
        """Draws a stratified sample of the valid queries in `order`, which holds the video's slots.

        Half of the chances are even. The others follow the fourth power of a query's distance from its leaf's mean, as
        the scores know only that mean.
        """

    def make_levels(self, plan: Plan, scores: Tensor, drawn: Tensor, context: int, into: Levels) -> None:
        """Finds each level's limit among the `drawn` scores, and counts all that reach it. The `context` is on top."""

    def measure_errors(
        self, plan: Plan, trial: BudgetTrial, probes: ProbeQueries, limits: Tensor, scale: float, into: Tensor
    ) -> None:
        """Fills `into`, fp32 [B, H, draws, parts, levels], with each probe's weighted |out - dense|^2 at each level.

        The last level, which has no error, gets |dense|^2. A probe that is not finite gets zeros.
        """

    def interpolate_counts(
        self, plan: Plan, squares: Tensor, counts: Tensor, target: ErrorTarget, into: Tensor
    ) -> None:
        """Fills `into`, int64 [B, H], with the pairs at which the error meets the bound, past the last level above it.

        The error is taken as linear in the log of the video's pairs. Next to dense attention, its square is taken as
        linear in the pairs, as it is for noise.
        """


def passes_of(plan: Plan) -> ClusterPasses:
    """Returns `cluster`'s kernels, or their PyTorch twins. mypy checks both modules against the protocol here."""
    if plan.target.backend == "eager":
        return eager
    backend_of(plan)  # Raises a clear error if Triton is missing.
    import vidattn.variants.cluster.kernels as kernels

    return kernels
