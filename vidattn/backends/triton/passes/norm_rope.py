"""The RMSNorm of q and of k across all their heads, and then RoPE on pairs of neighbouring channels, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, rows_of


@triton.jit
def _pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the even and the odd columns."""
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def _row(x: Rows, batch: tl.tensor, token: tl.tensor, heads: tl.tensor, dims: tl.tensor) -> tl.tensor:
    """Returns the addresses of one token's heads."""
    return x.data + batch * x.batch + token * x.token + heads[:, None] * x.head + dims[None, :] * x.dim


@triton.jit
def _norm_and_turn(
    source: Rows,
    weights: tl.tensor,
    out: Rows,
    batch: tl.tensor,
    token: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    eps: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    heads, dims = tl.arange(0, cfg.BLOCK_H), tl.arange(0, cfg.BLOCK_D)
    live = (heads < cfg.HEADS)[:, None] & (dims < cfg.HEAD_DIM)[None, :]
    x = tl.load(_row(source, batch, token, heads, dims), live, other=0.0)
    weight = tl.load(weights + heads[:, None] * cfg.HEAD_DIM + dims[None, :], live, other=0.0)
    wide = x.to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide) / (cfg.HEADS * cfg.HEAD_DIM) + eps)
    # It is rounded here as the norm's own result is, so that most values equal those of the two apart.
    even, odd = _pairs((wide * factor * weight.to(tl.float32)).to(x.dtype).to(tl.float32))
    turned = tl.join(even * cosines - odd * sines, even * sines + odd * cosines).reshape(x.shape)
    tl.store(_row(out, batch, token, heads, dims), turned.to(x.dtype), live)


@triton.jit
def _norm_rope_kernel(
    q: Rows,
    k: Rows,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_out: Rows,
    k_out: Rows,
    cos: Rows,
    sin: Rows,
    tokens: tl.tensor,
    eps: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    batch, token = program // tokens, program % tokens
    dims, one = tl.arange(0, cfg.BLOCK_D), tl.arange(0, 1)
    in_head = (dims < cfg.HEAD_DIM)[None, :]
    cosines = _pairs(tl.load(_row(cos, batch, token, one, dims), in_head, other=0.0).to(tl.float32))[0]
    sines = _pairs(tl.load(_row(sin, batch, token, one, dims), in_head, other=0.0).to(tl.float32))[1]
    _norm_and_turn(q, q_weight, q_out, batch, token, cosines, sines, eps, cfg)
    _norm_and_turn(k, k_weight, k_out, batch, token, cosines, sines, eps, cfg)


def norm_rope(
    plan: Plan, inputs: tuple[Tensor, Tensor], weights: tuple[Tensor, Tensor], cos: Tensor, sin: Tensor, eps: float
) -> list[Tensor]:
    """Takes q and k `[B, S, H, D]`, their norms' weights `[H * D]`, and `[B or 1, S, 1, D]` of each angle, twice."""
    batch, tokens, heads, size = inputs[0].shape
    outs, blocks = [plan.empty_like(x) for x in inputs], (triton.next_power_of_2(heads), triton.next_power_of_2(size))
    cfg = kernel_config(HEADS=heads, HEAD_DIM=size, BLOCK_H=blocks[0], BLOCK_D=blocks[1])
    sides = *map(rows_of, inputs), *map(plan.contiguous, weights), *map(rows_of, outs)
    angles = (rows_of(x.expand(batch, tokens, 1, size)) for x in (cos, sin))
    warps = 4 if blocks[0] * blocks[1] <= 4096 else 8
    launch(plan, _norm_rope_kernel, batch * tokens, *sides, *angles, tokens, eps, cfg, num_warps=warps)
    return outs
