"""The correction for inference, applied in place."""

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.gpu import dot_precision
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core.grid import Grid
from vidattn.core.order import cdiv
from vidattn.variants.cluster import correction

_APPLY_ROWS = tl.constexpr(128)


@triton.jit
def _apply_kernel(
    video: Rows, weights: tl.tensor, offsets: tl.tensor, length: tl.tensor, heads: tl.tensor, cfg: tl.constexpr
) -> None:
    program, tiles, dims = tl.program_id(0).to(tl.int64), tl.cdiv(length, _APPLY_ROWS), tl.arange(0, cfg.BLOCK_D)
    batch, head = program // heads // tiles, program % heads
    unit, tokens = batch * heads + head, program // heads % tiles * _APPLY_ROWS + tl.arange(0, _APPLY_ROWS)
    acc = tl.zeros([_APPLY_ROWS, cfg.BLOCK_D], tl.float32)
    for first in range(0, cfg.BLOCK_D, cfg.BLOCK_N):
        inner = first + tl.arange(0, cfg.BLOCK_N)
        rows = load_rows(video, batch, head, tokens, tokens < length, inner, cfg.HEAD_DIM)
        places = weights + (unit * cfg.HEAD_DIM + inner)[:, None] * cfg.HEAD_DIM + dims[None, :]
        part = tl.load(places, (inner < cfg.HEAD_DIM)[:, None] & (dims < cfg.HEAD_DIM), other=0.0)
        acc = tl.dot(rows, part, acc, input_precision=cfg.INPUT_PRECISION)
    tl.debug_barrier()  # The rows are overwritten where they lie.
    acc += tl.load(offsets + unit * cfg.HEAD_DIM + dims, dims < cfg.HEAD_DIM, other=0.0).to(tl.float32)[None, :]
    store_rows(video, batch, head, tokens, tokens < length, dims, cfg.HEAD_DIM, acc)


def _fit(out: Tensor, exact: Tensor, rows: Tensor, mask: Tensor | None, weights: Tensor, offsets: Tensor) -> None:
    with correction.without_autocast(out):
        for into, x in zip((weights, offsets), correction.fit(out, exact, rows, mask), strict=True):
            into.copy_(x)


def correct(plan: Plan, out: Tensor, exact: Tensor, rows: Tensor, grid: Grid, query_mask: Tensor | None) -> None:
    batch, _, heads, size = out.shape
    weights, offsets = (plan.empty((batch * heads, n, size), out.dtype) for n in (size, 1))
    plan.call(_fit, out, exact, rows, query_mask, weights, offsets)
    width, precision = padded_head_dim(size), dot_precision(out.element_size())
    cfg = kernel_config(HEAD_DIM=size, BLOCK_D=width, BLOCK_N=min(width, 32), INPUT_PRECISION=precision)
    video = rows_of(out.narrow(1, grid.start, grid.tokens))
    programs = batch * heads * cdiv(grid.tokens, _APPLY_ROWS.value)
    launch(plan, _apply_kernel, programs, video, weights, offsets, grid.tokens, heads, cfg, num_warps=8, num_stages=2)
