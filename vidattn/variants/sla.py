"""Sparse-linear attention, as TurboDiffusion trains it (SLA, Zhang et al., 2025)."""

import torch
from torch import Tensor

from vidattn.core.checks import as_block_size, as_count
from vidattn.core.grid import Grid, Grids
from vidattn.core.precision import Precision, as_precision, check_precision
from vidattn.core.selection import Selection
from vidattn.ops.attention import Inputs
from vidattn.variants.base import Attention
from vidattn.variants.bsa import block_sparse_attention
from vidattn.variants.registry import register
from vidattn.variants.trained import as_share, project, without_autocast, zero_linear

_EPS = 1e-5  # added to each row's sum in the linear attention


@register("sla")
class SparseLinear(Attention):
    """Each run of queries attends to its best runs of keys, and a learned layer adds linear attention over all keys.

    Args:
        head_dim: the head size of v. Only the linear attention needs it.
        sparsity: the share of key blocks to skip. The number kept is rounded down.
        block: the queries in a block.
        key_block: the keys in a block.
        precision: as for `bsa`. It applies to the sparse attention alone.
        linear: False leaves out the linear attention and its weights, as the LoRAs that were distilled with SLA do.
    """

    def __init__(
        self,
        head_dim: int | None = None,
        sparsity: float = 0.9,
        block: int = 128,
        key_block: int = 64,
        precision: Precision = None,
        linear: bool = True,
    ) -> None:
        super().__init__()
        if linear and head_dim is None:
            raise TypeError("head_dim is missing: the linear attention needs the head size of v")
        self.head_dim = as_count("head_dim", head_dim) if linear else 0
        self.selection = Selection.of(as_share("sparsity", sparsity), None)
        self.block, self.key_block = as_block_size("block", block), as_block_size("key_block", key_block)
        self.precision = as_precision(precision, self.block, self.key_block)
        self.proj_l = zero_linear(self.head_dim, self.head_dim) if linear else None

    def _attend(self, inputs: Inputs, grids: Grids, scale: float | None) -> Tensor:
        if self.proj_l is not None and inputs.v.shape[3] != self.head_dim:
            raise ValueError(
                f"sla was built with head_dim {self.head_dim}, got a head size of {inputs.v.shape[3]} in v"
            )
        if scale is not None and scale <= 0:
            raise ValueError(f"sla needs a scale above 0, as it ranks blocks by their unscaled scores, got {scale}")
        rows, chunks = (_as_row(grids[0]), _as_row(grids[1])), ((1, 1, self.block), (1, 1, self.key_block))
        sparse = block_sparse_attention(inputs, rows, chunks, self.selection, scale, precision=self.precision)
        if self.proj_l is None:
            return sparse
        with without_autocast(sparse):
            totals, means = _by_feature(inputs)
        # A row's linear attention is a weighted mean of these few, so projecting them projects it.
        values = project(self.proj_l, means.to(sparse.dtype))
        with without_autocast(sparse):
            return sparse + _linear_attention(inputs.q, totals, values)

    def _check_inference(self, inputs: Inputs) -> None:
        check_precision(self.precision, *inputs[:3])

    def extra_repr(self) -> str:
        sizes = f"block={self.block}, key_block={self.key_block}" + ", linear=False" * (self.proj_l is None)
        return f"sparsity={self.selection.sparsity}, {sizes}, precision={self.precision}"


def _as_row(grid: Grid | None) -> Grid | None:
    """Returns the video as one row, whose blocks are runs in the original order."""
    return None if grid is None else Grid(1, 1, grid.tokens, grid.start)


def _by_feature(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Returns each feature's sum over the keys, [B, Hk, D], and the mean of v weighted by it, [B, Hk, D, Dv].

    The features φ are a softmax over a head's channels. As a query's sum to 1, `_EPS` can be added to the keys'.
    """
    _, k, v, key_mask = inputs
    dtype = torch.float32 if k.dtype == torch.float16 else k.dtype  # A sum over all keys can overflow fp16.
    if key_mask is None:
        keys = k.softmax(3, dtype=dtype)
    else:  # A weight of 0 does not cancel NaN.
        valid = key_mask[:, :, None, None]
        keys, v = k.where(valid, 0).softmax(3, dtype=dtype) * valid, v.where(valid, 0)
    totals = keys.sum(1) + _EPS
    return totals, torch.einsum("bshd,bshe->bhde", keys, v.to(dtype)) / totals[..., None]


def _linear_attention(q: Tensor, totals: Tensor, values: Tensor) -> Tensor:
    """Attends with the weights φ(q)·φ(k), given the keys and values as `_by_feature` has them. Returns [B, Sq, H, Dv].

    A feature's share of a row is φ(q) times its total, normalised: that is one softmax.
    """
    logs = totals.float().log()
    logs = (logs - logs.detach().amax(2, keepdim=True)).to(totals.dtype)  # Near 0, they lose little to rounding.
    shares = (q.reshape(*q.shape[:2], totals.shape[1], -1, q.shape[3]) + logs[:, None, :, None]).softmax(4)
    return torch.einsum("bshgd,bhde->bshge", shares, values.to(totals.dtype)).flatten(2, 3).to(q.dtype)
