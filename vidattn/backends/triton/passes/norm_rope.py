"""The norm of q or of k, and then RoPE, in one kernel. It holds a head as the first and second channels of pairs."""

import math

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, rows_of
from vidattn.core.norm_rope import Norm, Rope
from vidattn.core.order import cdiv


@triton.jit
def _starts(x: Rows, batch: tl.tensor, token: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Returns the addresses of one token's heads, as a column."""
    return x.data + batch * x.batch + token * x.token + heads.to(tl.int64)[:, None] * x.head


@triton.jit
def _split_channels(cfg: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns each pair's channels in split RoPE. Channels that do not rotate are also paired by their halves."""
    pairs = tl.arange(0, cfg.BLOCK_D // 2)
    firsts = pairs + tl.where(pairs < cfg.ROTATED, 0, cfg.ROTATED)
    seconds = pairs + tl.where(pairs < cfg.ROTATED, cfg.ROTATED, cfg.HEAD_DIM // 2)
    firsts = tl.max_contiguous(tl.multiple_of(firsts, cfg.RUN), cfg.RUN)
    return firsts[None, :], tl.max_contiguous(tl.multiple_of(seconds, cfg.RUN), cfg.RUN)[None, :]


@triton.jit
def _load_pairs(starts: tl.tensor, stride: tl.tensor, live: tl.tensor, cfg: tl.constexpr) -> tuple[tl.tensor, ...]:
    if cfg.SPLIT:
        live &= tl.arange(0, cfg.BLOCK_D // 2)[None, :] < cfg.HEAD_DIM // 2
        firsts, seconds = _split_channels(cfg)
        first, second = tl.load(starts + firsts * stride, live, 0.0), tl.load(starts + seconds * stride, live, 0.0)
    else:
        dims = tl.arange(0, cfg.BLOCK_D)[None, :]
        both = tl.load(starts + dims * stride, live & (dims < cfg.HEAD_DIM), 0.0)
        first, second = tl.split(both.reshape(both.shape[0], cfg.BLOCK_D // 2, 2))
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_pairs(starts: tl.tensor, first: tl.tensor, second: tl.tensor, live: tl.tensor, cfg: tl.constexpr) -> None:
    if cfg.SPLIT:
        live &= tl.arange(0, cfg.BLOCK_D // 2)[None, :] < cfg.HEAD_DIM // 2
        firsts, seconds = _split_channels(cfg)
        tl.store(starts + firsts, first, live)
        tl.store(starts + seconds, second, live)
    else:
        dims = tl.arange(0, cfg.BLOCK_D)[None, :]
        both = tl.join(first, second).reshape(first.shape[0], cfg.BLOCK_D)
        tl.store(starts + dims, both, live & (dims < cfg.HEAD_DIM))


@triton.jit
def _load_angles(
    cos: Rows, sin: Rows, batch: tl.tensor, token: tl.tensor, heads: tl.tensor, pairs: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    cosines = tl.load(_starts(cos, batch, token, heads) + pairs * cos.dim, live, 1.0)
    sines = tl.load(_starts(sin, batch, token, heads) + pairs * sin.dim, live, 0.0)
    return cosines.to(tl.float32), sines.to(tl.float32)


@triton.jit
def _mean(pair_sums: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Returns the mean over the channels that one norm covers."""
    if cfg.ACROSS_HEADS:
        return tl.sum(pair_sums) / (cfg.HEADS * cfg.HEAD_DIM)
    else:
        return tl.sum(pair_sums, 1, keep_dims=True) / cfg.HEAD_DIM


@triton.jit
def _norm_rope_kernel(
    x: Rows,
    out: Rows,
    weight: Rows,
    bias: Rows | None,
    cos: Rows | None,
    sin: Rows | None,
    second_cos: Rows | None,
    second_sin: Rows | None,
    tokens: tl.tensor,
    first_rotated: tl.tensor,
    rotated_tokens: tl.tensor,
    eps: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    program, groups = tl.program_id(0), tl.cdiv(cfg.HEADS, cfg.BLOCK_H)
    batch, token = (program // groups // tokens).to(tl.int64), (program // groups % tokens).to(tl.int64)
    heads, one = program % groups * cfg.BLOCK_H + tl.arange(0, cfg.BLOCK_H), tl.arange(0, 1)
    live, pairs = heads[:, None] < cfg.HEADS, tl.arange(0, cfg.BLOCK_D // 2)[None, :]
    first, second = _load_pairs(_starts(x, batch, token, heads), x.dim, live, cfg)

    if bias is not None:
        mean, inside = _mean(first + second, cfg), live & (pairs < cfg.HEAD_DIM // 2)
        first, second = tl.where(inside, first - mean, 0.0), tl.where(inside, second - mean, 0.0)
    factor = tl.rsqrt(_mean(first * first + second * second, cfg) + eps)
    own = heads if cfg.ACROSS_HEADS else one
    weights = _load_pairs(_starts(weight, 0, 0, own), weight.dim, own[:, None] < cfg.HEADS, cfg)
    first, second = first * factor * weights[0], second * factor * weights[1]
    if bias is not None:
        biases = _load_pairs(_starts(bias, 0, 0, own), bias.dim, own[:, None] < cfg.HEADS, cfg)
        first, second = first + biases[0], second + biases[1]

    dtype: tl.constexpr = out.data.dtype.element_ty
    if cos is not None and sin is not None:
        # The stock norm rounds its result before RoPE. Doing so too makes most values equal to the stock ones.
        first, second = first.to(dtype).to(tl.float32), second.to(dtype).to(tl.float32)
        place, rows = token - first_rotated, heads if cfg.ANGLES_BY_HEAD else one
        rotated = (rows[:, None] < cfg.HEADS) & (pairs < cfg.ROTATED) & (place >= 0) & (place < rotated_tokens)
        cosines, sines = _load_angles(cos, sin, batch, place, rows, pairs, rotated)
        turned = first * cosines - second * sines
        if second_cos is not None and second_sin is not None:
            cosines, sines = _load_angles(second_cos, second_sin, batch, place, rows, pairs, rotated)
        first, second = turned, first * sines + second * cosines
    _store_pairs(_starts(out, batch, token, heads), first.to(dtype), second.to(dtype), live, cfg)


def norm_rope(plan: Plan, x: Tensor, norm: Norm, rope: Rope | None) -> list[Tensor]:
    batch, tokens, heads, size = x.shape
    out, across_heads = plan.empty_like(x), norm.weight.numel() > size
    block_h, block_d = triton.next_power_of_2(heads), triton.next_power_of_2(size)
    if not across_heads:
        block_h = min(block_h, cdiv(1024, block_d))
    count, angle_heads, rotated = (0, 1, 0) if rope is None else rope.cos.shape[-3:]
    cfg = kernel_config(
        HEADS=heads,
        HEAD_DIM=size,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        ACROSS_HEADS=across_heads,
        ROTATED=rotated,
        RUN=math.gcd(rotated, size // 2, 8),  # split channels that are sure to be adjacent in memory
        SPLIT=rope is not None and rope.split,
        ANGLES_BY_HEAD=angle_heads > 1,
    )
    factors = [None if y is None else rows_of(plan.contiguous(y).view(1, 1, -1, size)) for y in norm[:2]]
    tables = (None,) * 4 if rope is None else (rope.cos, rope.sin, *(rope.second or (None, None)))
    angles = [None if y is None else rows_of(y.expand(batch, count, heads, -1)) for y in tables]
    span = tokens - count if rope is not None and rope.at_end else 0, count
    arguments = rows_of(x), rows_of(out), *factors, *angles, tokens, *span, norm.eps, cfg
    warps = min(8, cdiv(block_h * block_d, 512))
    launch(plan, _norm_rope_kernel, batch * tokens * cdiv(heads, block_h), *arguments, num_warps=warps)
    return [out]
