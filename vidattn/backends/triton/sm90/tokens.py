"""The per-token forward kernel on Hopper. A program is one warpgroup, and up to head size 128 three share an SM.

Queries go from global memory straight to the tensor cores' registers, and results straight back, 16 bytes at a time.
A thread then holds other columns than the products expect, so the keys' and values' columns are shuffled to match.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from vidattn.backends.plan import Plan
from vidattn.backends.triton.memory import Rows, load_rows
from vidattn.backends.triton.sm90.pipeline import barrier
from vidattn.backends.triton.sm90.softmax import scale_rows
from vidattn.backends.triton.sm90.warpgroup import mma_layout, operand_layout
from vidattn.backends.triton.softmax import SoftmaxParams, initial_max, mask_scores, online_softmax_step
from vidattn.backends.triton.tiles import Tiles
from vidattn.backends.triton.tokens import forward as portable
from vidattn.backends.triton.tokens.forward import store_partials
from vidattn.backends.triton.tokens.pairs import Pairs, TokenPart, find_piece, piece_rows, sees, tile_keys
from vidattn.core.params import AttentionParams, Output

_REGISTERS = 168  # the most that leaves room for three programs


@gluon.constexpr_function
def _wide(dim: int | None = None) -> gl.DotOperandLayout:
    """Returns the layout in which a thread has 8 neighbouring columns of each 32, in the rows that an MMA gives it."""
    layout = gl.DotOperandLayout(0, mma_layout(64), 8)
    return layout if dim is None else gl.SliceLayout(dim, layout)


@gluon.jit
def _shuffled(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Transposes each 4 by 4 pairs of columns. That turns `_wide` into an MMA's layout, or back, and moves nothing."""
    pairs = x.reshape(x.shape[0], x.shape[1] // 32, 4, 4, 2).permute(0, 1, 3, 2, 4)
    return gl.convert_layout(pairs.reshape(x.shape[0], x.shape[1]), layout, assert_trivial=True)


@gluon.jit
def _to_shared(x: Rows, tile: gl.tuple, size: gl.constexpr, width: gl.constexpr) -> gl.shared_memory_descriptor:
    batch, head, keys = tile
    rows = load_rows(x, batch, head, keys, keys >= 0, gl.arange(0, width, _wide(0)), size)
    rows = _shuffled(rows, operand_layout(64))
    return gl.allocate_shared_memory(rows.dtype, rows.shape, gl.NVMMASharedLayout(128, 16), rows)


@gluon.jit
def _hopper_token_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    partials: gl.tensor,
    statistics: gl.tensor,
    pairs: Pairs,
    part: TokenPart,
    softmax: SoftmaxParams,
    cfg: gl.constexpr,
) -> None:
    piece = find_piece(pairs, part, cfg)
    if piece.first < piece.end:
        layout: gl.constexpr = mma_layout(cfg.BLOCK_N)
        by_row: gl.constexpr = gl.SliceLayout(1, layout)
        within, dims = gl.arange(0, 64, _wide(1)), gl.arange(0, cfg.BLOCK_D, _wide(0))
        upcoming = piece_rows(piece, piece.first + within, pairs, cfg)
        tile = tile_keys(piece.tile, gl.arange(0, cfg.BLOCK_N, _wide(1)), pairs, part, cfg)
        key = _to_shared(k, tile, cfg.HEAD_DIM, cfg.BLOCK_D).permute((1, 0))
        value = _to_shared(v, tile, cfg.HEAD_DIM_V, cfg.BLOCK_DV)
        is_partial, zeros = cfg.CAUSAL or gl.min(tile[2], 0) < 0, gl.zeros([64], gl.float32, by_row)
        fence_async_shared()
        barrier()
        for first in range(piece.first, piece.end, 64):
            live, tokens, members, targets = upcoming
            query = load_rows(q, tile[0], (tile[1] * cfg.GROUP + members)[:, None], tokens, live, dims, cfg.HEAD_DIM)
            upcoming = piece_rows(piece, first + 64 + within, pairs, cfg)
            unused = gl.zeros([64, cfg.BLOCK_N], gl.float32, layout)
            scores = warpgroup_mma(_shuffled(query, operand_layout(cfg.BLOCK_N)), key, unused, use_acc=False)
            if is_partial:
                keys = tile_keys(piece.tile, gl.arange(0, cfg.BLOCK_N, gl.SliceLayout(0, layout)), pairs, part, cfg)[2]
                queries = gl.convert_layout(tokens, by_row, assert_trivial=True)
                scores = mask_scores(scores, sees(queries[:, None], keys[None, :], part, cfg), cfg)
            weights, _, row_max, row_sum = online_softmax_step(scores, initial_max(zeros, cfg), zeros, softmax, cfg)
            weights = gl.convert_layout(weights.to(query.dtype), operand_layout(cfg.BLOCK_DV))
            out = gl.zeros([64, cfg.BLOCK_DV], gl.float32, mma_layout(cfg.BLOCK_DV))
            out = warpgroup_mma(weights, value, out, use_acc=False)
            out = _shuffled(scale_rows(out, 1.0 / gl.where(row_sum == 0.0, 1.0, row_sum)).to(query.dtype), _wide())
            row_max, row_sum = gl.convert_layout(row_max, _wide(1), True), gl.convert_layout(row_sum, _wide(1), True)
            value_dims = gl.arange(0, cfg.BLOCK_DV, _wide(0))
            store_partials(partials, statistics, targets, live, value_dims, out, row_max, row_sum, cfg)


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    tiles = Tiles(64, 128, 4, 1, _REGISTERS if max(q.shape[3], v.shape[3]) <= 128 else None)
    portable.forward(plan, q, k, v, params, into, _hopper_token_kernel, tiles)
