"""The backward pass's first step: each query's LSE and delta, in slot order."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import query_slots, sequence_count, tile_arguments
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.softmax import LOG2_E, SoftmaxParams
from vidattn.backends.triton.tiles import Tiles
from vidattn.backends.triton.traversal import Sizes, Tables, first_slot, head_row, program_tile, query_tokens
from vidattn.core.params import AttentionParams, Output, OutputGrads


class RowStats(NamedTuple):
    """Two fp32 tensors [B, H, query slots]. The LSE of a hole or an empty row is +inf, which zeroes its weights."""

    lse: Any
    delta: Any


@triton.jit
def _preprocess_kernel(
    q: Rows,
    out: Rows,
    out_grad: Rows,
    lse: tl.tensor,
    lse_grad: tl.tensor,
    stats: RowStats,
    permuted_q: Rows,
    permuted_grad: Rows,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> None:
    """Writes the statistics. It can also copy q and dO into slot order, for a kernel over keys to stream."""
    work = program_tile(sizes, tables, cfg)
    rows, dims = work.first + tl.arange(0, cfg.BLOCK_M), tl.arange(0, cfg.BLOCK_DV)
    tokens, live = query_tokens(work, rows, tables, cfg)
    inside = rows < (work.queries if cfg.VARLEN else sizes.query_slots)
    grad = load_rows(out_grad, work.batch, work.head, tokens, live, dims, cfg.HEAD_DIM_V)
    output = load_rows(out, work.batch, work.head, tokens, live, dims, cfg.HEAD_DIM_V)
    source = head_row(work, work.head, sizes) * sizes.queries + tokens
    target = first_slot(work, work.head, sizes) + rows
    row_lse = tl.load(lse + source, live, other=float("-inf"))
    empty = row_lse == float("-inf")
    delta = tl.sum(grad.to(tl.float32) * output.to(tl.float32), 1)
    if lse_grad is not None:
        delta -= tl.load(lse_grad + source, live, other=0.0)
    tl.store(stats.lse + target, tl.where(empty, float("inf"), row_lse * LOG2_E), inside)
    tl.store(stats.delta + target, tl.where(empty, 0.0, delta), inside)
    if permuted_q is not None:
        head_dims = tl.arange(0, cfg.BLOCK_D)
        query = load_rows(q, work.batch, work.head, tokens, live, head_dims, cfg.HEAD_DIM)
        store_rows(permuted_q, work.batch, work.head, rows, inside, head_dims, cfg.HEAD_DIM, query)
        store_rows(permuted_grad, work.batch, work.head, rows, inside, dims, cfg.HEAD_DIM_V, grad)


def preprocess(
    plan: Plan, q: Tensor, v: Tensor, params: AttentionParams, output: Output, grads: OutputGrads, permute: bool
) -> tuple[RowStats, Tensor, Tensor]:
    """Returns the statistics, q and dO. With `permute`, the last two are copies in slot order."""
    (batch, _, heads, _), slots = q.shape, query_slots(q, params.layout)
    # The slots after a packed sequence are not written. Kernels read zeros for their q and dO, so any number will do.
    allocate = plan.zeros if sequence_count(params.layout) else plan.empty
    stats = RowStats(*(allocate((batch, heads, slots), torch.float32) for _ in range(2)))
    queries, out_grad = q, grads.out
    if permute:
        queries, out_grad = (
            plan.empty((batch, heads, slots, x.shape[3]), x.dtype).transpose(1, 2) for x in (q, out_grad)
        )
    sources = *map(rows_of, (q, output.out, grads.out)), plan.contiguous(output.lse)
    lse_grad = None if grads.lse is None else plan.contiguous(grads.lse)
    targets = [rows_of(x) if permute else None for x in (queries, out_grad)]
    programs, _, shared = tile_arguments(plan, q, v, params, Tiles(32, 32, 4, 1), inner_loop=False)
    launch(plan, _preprocess_kernel, programs, *sources, lse_grad, stats, *targets, *shared)
    return stats, queries, out_grad
