"""The PyTorch twins of the kernels that follow `cluster`'s ordering."""

import torch
from einops import einsum, reduce
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.grid import Grid
from vidattn.variants.cluster import correction
from vidattn.variants.cluster.tree import Leaves


def masses(plan: Plan, queries: Leaves, keys: Leaves, parts: int, rows: slice, columns: int, scale: float) -> Tensor:
    """Returns [B, H, rows, columns]: the log of the attention that a block's `parts` leaves give to another's."""
    shape = *queries.sizes.shape[:2], rows.stop - rows.start, columns
    return plan.compute(shape, torch.float32, _masses, queries, keys, parts, rows, columns, scale)


def correct(plan: Plan, out: Tensor, exact: Tensor, rows: Tensor, grid: Grid, query_mask: Tensor | None) -> None:
    """Applies `correction.corrected` to `out`, in place."""
    plan.call(lambda out, *rest: out.copy_(correction.corrected(out, *rest)), out, exact, rows, grid, query_mask)


def _masses(queries: Leaves, keys: Leaves, parts: int, rows: slice, columns: int, scale: float) -> Tensor:
    own = slice(rows.start * parts, rows.stop * parts)
    means = queries.means[:, :, own].float().unflatten(1, (keys.means.shape[1], -1))
    logits = einsum(means, keys.means.float(), "b h g m d, b h n d -> b h g m n") * scale
    shares = (logits + keys.sizes.float().log()[:, :, None, None]).softmax(4).flatten(1, 2)[..., : columns * parts]
    shares = reduce(shares * queries.sizes[:, :, own, None], "b h (m i) (n j) -> b h m n", "sum", i=parts, j=parts)
    return shares.clamp(min=1e-37).log()
