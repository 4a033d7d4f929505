"""3D block-sparse attention, which chooses its blocks by their means (LongCat-Video, Meituan LongCat Team, 2025)."""

import math
from typing import NamedTuple

from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.grid import Grids
from vidattn.core.layouts import Blocks
from vidattn.core.order import Chunk, SerpentineOrder, as_chunk
from vidattn.core.params import InputGrads, OutputGrads
from vidattn.core.permutation import Permutation
from vidattn.core.precision import Precision, as_precision, check_precision
from vidattn.core.selection import UNSET, Fill, Quota, Selection, has_fill
from vidattn.core.softmax import Normalizer, Softmax, softpick_eps, with_positive_scale
from vidattn.ops import blocks
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Blocking, BlockResult, Orders
from vidattn.ops.library import attention_op
from vidattn.variants.base import Attention
from vidattn.variants.registry import register


@register("bsa")
class BlockSparse(Attention):
    """Each chunk of queries attends to the chunks of keys whose means score highest against its own.

    Args:
        sparsity: the share of key blocks to skip. 0.875 by default, unless `cdf_threshold` is given alone.
        cdf_threshold: keep the best blocks while their share of the softmax over block scores stays within this.
        chunk: frames, rows and columns of a block.
        key_chunk: the same for keys, where it differs.
        normalizer: softmax, or softpick. The choice of blocks is the same for both.
        fill: `centroids` lets each skipped block join the softmax as one key, its mean.
        precision: `8bit` computes in int8 and fp8, for inference, and `auto` does where that is faster and needs no
            gradient. None keeps the inputs' dtype.
    """

    def __init__(
        self,
        sparsity: float | None = UNSET,
        cdf_threshold: float | None = None,
        chunk: tuple[int, int, int] = (4, 4, 8),
        key_chunk: tuple[int, int, int] | None = None,
        normalizer: Normalizer = "softmax",
        fill: Fill = None,
        precision: Precision = None,
    ) -> None:
        super().__init__()
        self.selection = Selection.of(sparsity, cdf_threshold)
        self.chunks = as_chunk("chunk", chunk), as_chunk("key_chunk", chunk if key_chunk is None else key_chunk)
        if fill is not None and normalizer == "softpick":
            raise ValueError("fill does not apply to softpick, whose weights are not shares of one sum")
        if precision == "8bit" and normalizer == "softpick":
            raise ValueError("precision 8bit does not apply to softpick, as it centres the keys")
        precision = as_precision(precision, *map(math.prod, self.chunks))
        self.precision = None if normalizer == "softpick" else precision
        self.fill, self.softpick_eps = has_fill(fill), softpick_eps(normalizer)

    def _attend(self, inputs: Inputs, grids: Grids, scale: float | None) -> Tensor:
        options = self.softpick_eps, self.fill, self.precision
        return block_sparse_attention(inputs, grids, self.chunks, self.selection, scale, *options)

    def _check_inference(self, inputs: Inputs) -> None:
        check_precision(self.precision, *inputs[:3])

    def extra_repr(self) -> str:
        options = f"fill={self.fill}, softpick={self.softpick_eps is not None}, precision={self.precision}"
        return f"{self.selection}, chunks={self.chunks}, {options}"


class _BsaCall(NamedTuple):
    inputs: Inputs
    blocking: Blocking
    selection: Selection
    scoring_q: Tensor | None  # The blocks are chosen by q as it was given, where a scale of 0 or less has changed it.
    heads_first: bool  # The op's output is [B, H, S, D].

    @property
    def quota(self) -> Quota:
        return self.selection.quota(self.blocking.queries.video_blocks, self.blocking.keys.video_blocks)


class _BsaResult(NamedTuple):
    blocks: BlockResult
    keep: Tensor


def _empty(call: _BsaCall) -> _BsaResult:
    result = _BsaResult(
        blocks.empty_result(call.inputs, call.blocking), blocks.empty_keep(call.inputs.q, call.blocking)
    )
    out = result.blocks.output.out
    return _with_out(result, out.new_empty(out.transpose(1, 2).shape)) if call.heads_first else result


def _with_out(result: _BsaResult, out: Tensor) -> _BsaResult:
    return result._replace(blocks=result.blocks._replace(output=result.blocks.output._replace(out=out)))


def _layout(call: _BsaCall, orders: Orders, result: _BsaResult) -> Blocks:
    max_pairs = call.quota.max_pairs(*result.keep.shape[2:])
    layout = blocks.layout_of(call.blocking, orders, result.blocks.occupancy, result.keep, max_pairs)
    return layout._replace(keeps_all=not call.quota.rows)


def _forward(plan: Plan, call: _BsaCall, into: _BsaResult) -> None:
    if call.heads_first:
        into = _with_out(into, into.blocks.output.out.transpose(1, 2))
    (q, k, v, _), blocking, block = call.inputs, call.blocking, call.blocking.queries.block
    orders, query_means = blocks.serpentine_orders(plan, blocking), blocks.empty_means(plan, q, blocking.queries.blocks)
    scoring_q = q if call.scoring_q is None else call.scoring_q
    queries = Permutation(scoring_q, orders.queries, None, block, block, means=query_means)
    permuted = blocks.permute(plan, call.inputs, blocking, orders, into.blocks, queries)
    assert permuted.key_means is not None
    token_bytes = (k.shape[3] + v.shape[3]) * (1 if blocking.eight_bit else k.element_size())
    layout = _layout(call, orders, into)
    layout = backend_of(plan).select_by_means(plan, query_means, permuted.key_means, call.quota, layout, token_bytes)
    blocks.forward(plan, q, permuted, blocking, layout, into.blocks)


def _backward(plan: Plan, call: _BsaCall, result: _BsaResult, grads: tuple[Tensor, ...], into: InputGrads) -> None:
    if call.heads_first:
        result, grads = _with_out(result, result.blocks.output.out.transpose(1, 2)), (grads[0].transpose(1, 2),)
    orders = blocks.serpentine_orders(plan, call.blocking)
    layout = _layout(call, orders, result)
    blocks.backward(plan, call.inputs.q, call.blocking, orders.keys, layout, result.blocks, OutputGrads(*grads), into)


_op = attention_op("bsa", _BsaCall, _BsaResult, _empty, _forward, _backward, ["blocks_output_out"], lambda call: False)


def block_sparse_attention(
    inputs: Inputs,
    grids: Grids,
    chunks: tuple[Chunk, Chunk],
    selection: Selection,
    scale: float | None = None,
    softpick_eps: float | None = None,
    fill: bool = False,
    precision: Precision = None,
    heads_first: bool = False,
) -> Tensor:
    """Runs `bsa` on checked inputs that are not empty. `chunks` are those of the queries and of the keys.

    The result is contiguous: [B, S, H, D], or with `heads_first` [B, H, S, D].
    """
    q, k, v, key_mask = inputs
    queries, keys = (
        SerpentineOrder.of(grids[0], q.shape[1], chunks[0]),
        SerpentineOrder.of(grids[1], k.shape[1], chunks[1]),
    )
    scoring_q = None if scale is None or scale > 0 else q.detach()
    q, scale = with_positive_scale(q, scale)
    blocking = Blocking(queries, keys, Softmax(scale, softpick_eps), keys.block, fill).in_precision(precision, inputs)
    return _op(_BsaCall(Inputs(q, k, v, key_mask), blocking, selection, scoring_q, heads_first))[0]
