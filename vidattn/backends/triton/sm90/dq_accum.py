"""The fp32 accumulator in which Hopper's backward pass gathers dq, [B, H, query slots, BLOCK_D].

Within 16 rows it lies in the order of the tensor cores' fragments, so that one instruction adds four values.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vidattn.backends.plan import Plan
from vidattn.backends.triton.arguments import tile_arguments
from vidattn.backends.triton.launch import launch
from vidattn.backends.triton.memory import Rows, rows_of, store_rows
from vidattn.backends.triton.softmax import SoftmaxParams
from vidattn.backends.triton.tiles import Tiles
from vidattn.backends.triton.traversal import Sizes, Tables, first_slot, program_tile, query_tokens
from vidattn.core.params import AttentionParams


@gluon.jit
def add_piece(rows: gl.tensor, piece: gl.constexpr, tile: gl.tensor, cfg: gl.constexpr) -> None:
    """Adds 64 by 64 of dq to a step's `rows`. The pieces lie side by side, or in a longer step one on another."""
    down = gl.arange(0, 64, gl.SliceLayout(1, tile.type.layout))[:, None]
    across = gl.arange(0, 64, gl.SliceLayout(0, tile.type.layout))[None, :]
    fragments = (down >> 4) * (16 * cfg.BLOCK_D) + (down & 7) * 16 + (across >> 3) * 128 + (across & 6) * 2
    gl.inline_asm_elementwise(
        "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};",
        "=r,=r,=r,=r,l,l,l,l,f,f,f,f",
        [(rows + piece * (16 if cfg.BLOCK_M == 64 else 64) * 64 + fragments).to(gl.int64), tile],
        dtype=gl.int32,
        is_pure=False,
        pack=4,
    )


@triton.jit
def _postprocess_kernel(
    dq_accum: tl.tensor, q_grad: Rows, sizes: Sizes, tables: Tables, softmax: SoftmaxParams, cfg: tl.constexpr
) -> None:
    work = program_tile(sizes, tables, cfg)
    start = (first_slot(work, work.head, sizes) + work.first) * cfg.BLOCK_D
    sums = tl.load(dq_accum + start + tl.arange(0, cfg.BLOCK_M * cfg.BLOCK_D), work.first < work.queries)
    tile = sums.reshape(cfg.BLOCK_M // 16, cfg.BLOCK_D // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
    tokens, live = query_tokens(work, work.first + tl.arange(0, cfg.BLOCK_M), tables, cfg)
    result = tile.reshape(cfg.BLOCK_M, cfg.BLOCK_D) * softmax.scale
    store_rows(q_grad, work.batch, work.head, tokens, live, tl.arange(0, cfg.BLOCK_D), cfg.HEAD_DIM, result)


def postprocess(plan: Plan, dq_accum: Tensor, q_grad: Tensor, v: Tensor, params: AttentionParams) -> None:
    """Writes dq, scaled and in the order of the tokens."""
    programs, _, shared = tile_arguments(plan, q_grad, v, params, Tiles(32, 32, 4, 1), inner_loop=False)
    launch(plan, _postprocess_kernel, programs, dq_accum, rows_of(q_grad), *shared)
