"""Fills the results' rows that lie outside every packed sequence, which no attention kernel writes."""

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, rows_of, store_rows
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core.order import cdiv

_ROWS = tl.constexpr(32)


@triton.jit
def _unowned_kernel(x: Rows, lse: tl.tensor, bounds: tl.tensor, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    sequences, length, heads = sizes
    tokens, dims = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, cfg.BLOCK_D)
    unowned = (tokens < tl.load(bounds)) | ((tokens >= tl.load(bounds + sequences)) & (tokens < length))
    for number in range(heads * tl.max(unowned.to(tl.int32))):
        head, zeros = tl.cast(number, tl.int64), tl.zeros([_ROWS, cfg.BLOCK_D], tl.float32)
        store_rows(x, head * 0, head, tokens, unowned, dims, cfg.HEAD_DIM, zeros)
        if lse is not None:
            tl.store(lse + head * length + tokens, float("-inf"), unowned)


def fill_unowned(plan: Plan, bounds: Tensor | None, x: Tensor, lse: Tensor | None = None) -> None:
    """Writes 0 to those rows of x, [1, total, H, D], and -inf to those of the LSE."""
    if bounds is not None:
        _, length, heads, size = x.shape
        cfg, sizes = kernel_config(HEAD_DIM=size, BLOCK_D=padded_head_dim(size)), (len(bounds) - 1, length, heads)
        launch(plan, _unowned_kernel, cdiv(length, _ROWS.value), rows_of(x), lse, bounds, sizes, cfg)
