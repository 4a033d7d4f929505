"""The module, with its keys."""

import torch
from torch import Tensor

from vidattn.core.checks import check_inference
from vidattn.core.grid import Grid, Grids, or_whole, same_grid
from vidattn.core.order import SerpentineOrder
from vidattn.core.precision import Precision, as_precision, check_precision
from vidattn.core.selection import UNSET, Fill, Selection, has_fill, optional_share
from vidattn.core.softmax import Softmax, with_positive_scale
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Blocking
from vidattn.variants.base import Attention
from vidattn.variants.cluster.centroids import KEY_BLOCK
from vidattn.variants.cluster.correction import EXACT_ROWS, MAX_FUSED_HEAD_SIZE, corrected
from vidattn.variants.cluster.op import ClusterCall, ReusingCall, cluster_op, reusing_op
from vidattn.variants.cluster.reuse import OrderCache
from vidattn.variants.cluster.tree import LEAF
from vidattn.variants.registry import register


def _may_need_gradient(*tensors: Tensor) -> bool:
    """Returns whether autograd may reach a call. A traced graph may later get other inputs, and vmap hides them."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return any(x.requires_grad or torch.func.debug_unwrap(x) is not x for x in tensors)


def _runs(grid: Grid, length: int, block: int) -> SerpentineOrder:
    return SerpentineOrder(Grid(1, 1, grid.tokens, grid.start), length, (1, 1, block))


@register("cluster")
class Cluster(Attention):
    """Similar queries share a block, and so do similar keys. Attention is exact where a centroid would err most.

    Args:
        sparsity: the share of keys that a head skips. 0.875 by default, unless `cdf_threshold` or `max_error` is given.
        cdf_threshold: each query block keeps its heaviest keys while their share of its attention stays within this.
        block: the queries in a block: 64, 128 or 256. Keys are kept in runs of 64.
        fill: `centroids` lets each 32 skipped keys join the softmax as one key, their weighted mean. None drops them.
        correction: fit the remaining error on a few exact rows, and subtract the fit from all.
        precision: `8bit` computes in int8 and fp8, for inference, and `auto` does where that is faster and needs no
            gradient. None keeps the inputs' dtype.
        reuse: the calls that share one ordering, for inference. A pipeline orders afresh for each video.
        max_error: each head keeps as few keys as hold its relative error at this, as estimated on probe queries in
            each call. With `sparsity`, the larger count is kept.
    """

    def __init__(
        self,
        sparsity: float | None = UNSET,
        cdf_threshold: float | None = None,
        block: int = 128,
        fill: Fill = "centroids",
        correction: bool = False,
        precision: Precision = None,
        reuse: int = 1,
        max_error: float | None = None,
    ) -> None:
        super().__init__()
        if block not in (64, 128, 256):
            raise ValueError(f"block must be 64, 128 or 256 tokens, got {block!r}")
        if reuse < 1:
            raise ValueError(f"reuse must be at least 1 call, got {reuse}")
        self.order_cache = OrderCache(reuse) if reuse > 1 else None
        self.max_error = optional_share("max_error", max_error, 0.1)
        if max_error is not None and cdf_threshold is not None:
            raise ValueError("max_error and cdf_threshold cannot both be given: each sets the keys to keep")
        by_error_alone = max_error is not None and (sparsity is UNSET or sparsity is None)
        self.selection = Selection(None, None) if by_error_alone else Selection.of(sparsity, cdf_threshold)
        self.block, self.fill, self.correction = block, has_fill(fill), correction
        self.precision = as_precision(precision, block)

    def _attend(self, inputs: Inputs, grids: Grids, scale: float | None) -> Tensor:
        (q, scale), (_, k, v, key_mask) = with_positive_scale(inputs.q, scale), inputs
        grid, key_grid = or_whole(grids[0], q.shape[1]), or_whole(grids[1], k.shape[1])
        queries, keys = _runs(grid, q.shape[1], self.block), _runs(key_grid, k.shape[1], KEY_BLOCK)
        blocking = Blocking(queries, keys, Softmax(scale), LEAF, self.fill).in_precision(self.precision, inputs)
        # In self-attention, a masked token's query is padding too.
        padded = key_mask is not None and q.shape[1] == k.shape[1] and same_grid(grid, key_grid)
        fused = self.correction and v.shape[3] <= MAX_FUSED_HEAD_SIZE and not _may_need_gradient(q, k, v)
        exact_rows = EXACT_ROWS if self.correction else 0
        options = self.selection, exact_rows, bool(fused), padded, self.max_error
        call = ClusterCall(Inputs(q, k, v, key_mask), blocking, *options)
        cache = self.order_cache
        exact, _, rows, out = (cluster_op(call) if cache is None else reusing_op(ReusingCall(call, cache.handle)))[:4]
        return out if fused or not self.correction else corrected(out, exact, rows, grid, key_mask if padded else None)

    def _check_inference(self, inputs: Inputs) -> None:
        check_precision(self.precision, *inputs[:3])
        if self.order_cache is not None:  # Checkpointing would recompute the call with another order.
            check_inference("reuse", *inputs[:3])

    def _keeps_state(self) -> bool:
        return self.order_cache is not None

    def extra_repr(self) -> str:
        options = f"fill={self.fill}, correction={self.correction}, precision={self.precision}"
        bound = "" if self.max_error is None else f", max_error={self.max_error}"
        return f"{self.selection}, block={self.block}, {options}{bound}"
