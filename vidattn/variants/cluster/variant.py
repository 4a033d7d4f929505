"""The module, with its keys."""

from typing import Literal

import torch
from torch import Tensor

from vidattn.core.checks import check_inference
from vidattn.core.context import CURRENT, Numbers
from vidattn.core.grid import Grids, or_whole
from vidattn.core.handles import Handle
from vidattn.core.order import SerpentineOrder
from vidattn.core.precision import Precision, as_precision, check_precision
from vidattn.core.selection import UNSET, Fill, Selection, has_fill, optional_share
from vidattn.core.softmax import Softmax, with_positive_scale
from vidattn.core.torch_internals import in_transform, may_be_checkpointed
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Blocking
from vidattn.variants.base import Attention
from vidattn.variants.cluster import timing
from vidattn.variants.cluster.centroids import KEY_BLOCK
from vidattn.variants.cluster.op import ClusterCall, cluster_op, may_need_gradient
from vidattn.variants.cluster.sharing import SharingCall, sharing_op
from vidattn.variants.cluster.tree import LEAF
from vidattn.variants.registry import register


def check_block(block: object) -> None:
    if block not in (64, 128, 256) or isinstance(block, float):
        raise ValueError(f"block must be 64, 128 or 256 tokens, got {block!r}")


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
        budget: with `head`, each head keeps the share of keys that `sparsity` leaves. With `call`, that is the mean
            over a sample's heads, and a head that would err more keeps more.
    """

    _shares_choices = True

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
        budget: Literal["head", "call"] = "head",
    ) -> None:
        super().__init__()
        check_block(block)
        if reuse < 1:
            raise ValueError(f"reuse must be at least 1 call, got {reuse}")
        if budget not in ("head", "call"):
            raise ValueError(f"budget must be 'head' or 'call', got {budget!r}")
        if budget == "call" and (fill is None or max_error is not None or cdf_threshold is not None):
            raise ValueError(
                "budget: call shares out a sparsity, so it needs centroids, and no max_error or cdf_threshold"
            )
        self.reuse, self.budget, self.handle = reuse, budget, Handle()
        self.max_error = optional_share("max_error", max_error, 0.1)
        if max_error is not None and cdf_threshold is not None:
            raise ValueError("max_error and cdf_threshold cannot both be given: each sets the keys to keep")
        by_error_alone = max_error is not None and (sparsity is UNSET or sparsity is None)
        self.selection = Selection(None, None) if by_error_alone else Selection.of(sparsity, cdf_threshold)
        self.block, self.fill, self.correction = block, has_fill(fill), correction
        self.precision = as_precision(precision, block)

    def _call(self, inputs: Inputs, grids: Grids, scale: float | None, is_inference: bool) -> ClusterCall:
        (q, scale), (_, k, v, key_mask) = with_positive_scale(inputs.q, scale), inputs
        grid, key_grid = or_whole(grids[0], q.shape[1]), or_whole(grids[1], k.shape[1])
        queries = SerpentineOrder(grid, q.shape[1], (1, 1, self.block))
        keys = SerpentineOrder(key_grid, k.shape[1], (1, 1, KEY_BLOCK))
        blocking = Blocking(queries, keys, Softmax(scale), LEAF, self.fill).in_precision(self.precision, inputs)
        options = self.correction, is_inference, self.selection, self.max_error, self.budget == "call"
        return ClusterCall.of(Inputs(q, k, v, key_mask), blocking, *options)

    def _is_timed(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return self._timing is not None and timing.is_timed_on(q.device) and not may_need_gradient(q, k, v)

    def _prefers_stock(self, inputs: Inputs, grids: Grids) -> bool:
        may_choose = self._timing == "all" and self._is_timed(*inputs[:3]) and not may_be_checkpointed()
        return may_choose and timing.fastest(self._call(inputs, grids, None, True), allows_stock=True) == "stock"

    def _attend(self, inputs: Inputs, grids: Grids, scale: float | None) -> Tensor:
        is_inference, is_timed = self.reuse > 1 or not may_need_gradient(*inputs[:3]), self._is_timed(*inputs[:3])
        call = self._call(inputs, grids, scale, is_inference)
        # This op also returns less, and so allocates less, but torch.compile's CUDA graphs cannot hold it.
        is_lean = is_timed or ((call.corrects or call.blocking.eight_bit) and not torch.compiler.is_compiling())
        if self.reuse > 1 or (
            is_inference and (is_lean or CURRENT.has_branches or CURRENT.numbers) and not in_transform()
        ):
            kept = self.handle.tensor, self.reuse, CURRENT.numbers or Numbers()
            return sharing_op(SharingCall(call, *kept, is_timed, self._timing == "all"))
        return call.output(cluster_op(call))

    def _check_inference(self, inputs: Inputs) -> None:
        check_precision(self.precision, *inputs[:3])
        if self.reuse > 1:  # Checkpointing would recompute the call with another order.
            check_inference("reuse", *inputs[:3])

    def _reuses_orders(self) -> bool:
        return self.reuse > 1

    def extra_repr(self) -> str:
        options = f"fill={self.fill}, correction={self.correction}, precision={self.precision}"
        bound = "" if self.max_error is None else f", max_error={self.max_error}"
        return f"{self.selection}, budget={self.budget}, block={self.block}, {options}{bound}"
