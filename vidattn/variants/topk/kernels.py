"""Each query token's best key blocks, in one kernel that never writes a score.

A score and its block's number share one int32, so that a sorting network needs only min and max. That costs the
score as many bits as the number takes. The network keeps four running lists for each token, split as the tensor
cores spread a row over four threads, so that only its last merge crosses threads.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core.capabilities import KB
from vidattn.core.order import cdiv
from vidattn.core.selection import SCORE_LIMIT
from vidattn.variants.topk.candidates import NO_KEY, Candidates

_BEST, _SPAN = tl.constexpr(32), tl.constexpr(128)
_CLOSED, _NO_KEY, _LIMIT = tl.constexpr(-(2**31)), tl.constexpr(NO_KEY), tl.constexpr(SCORE_LIMIT)


class _TopKArguments(NamedTuple):
    """The tensors of Candidates, where to write, and sizes."""

    firsts: Any
    lasts: Any
    own: Any
    lse_rows: Any
    chosen: Any
    head_stride: int
    token_stride: int
    queries: int
    key_heads: int
    blocks: int
    top: int
    number_mask: int


@triton.jit
def _exchange(x: tl.tensor, distance: tl.constexpr, run: tl.constexpr, rising: tl.constexpr) -> tl.tensor:
    """Orders the entries `distance` apart in the lists [tokens, lists, 32]. Every second `run` goes the other way."""
    pairs = x.reshape(x.shape[0], x.shape[1], _BEST // (2 * distance), 2, distance)
    low, high = tl.min(pairs, 3, keep_dims=True), tl.max(pairs, 3, keep_dims=True)
    turned = tl.arange(0, _BEST // (2 * distance)) * (2 * distance) // run % 2
    second = (turned[:, None] ^ tl.arange(0, 2)[None, :]) == rising
    return tl.where(second[None, None, :, :, None], high, low).reshape(x.shape)


@triton.jit
def _merge(x: tl.tensor, stage: tl.constexpr, rising: tl.constexpr) -> tl.tensor:
    """Sorts bitonic runs of 2^stage entries."""
    for level in tl.static_range(stage):
        x = _exchange(x, 1 << (stage - 1 - level), 1 << stage, rising)
    return x


@triton.jit
def _halve(x: tl.tensor) -> tl.tensor:
    """Merges bitonic lists into half as many, each with the best of two."""
    odd = (tl.arange(0, x.shape[1]) % 2 == 1)[None, :, None]
    x = _merge(tl.where(odd, ~x, x), 5, 1)
    return tl.max(tl.where(odd, ~x, x).reshape(x.shape[0], x.shape[1] // 2, 2, _BEST), 2)


@triton.jit
def _logits(
    q: Rows,
    coarse: Rows,
    fine: Rows,
    work: tl.tuple,
    member: tl.tensor,
    blocks: tl.tensor,
    count: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Multiplies queries by block means, given as two terms in q's dtype that together are about as exact as fp32."""
    batch, key_head, tokens, live = work
    logits = tl.zeros([cfg.BLOCK_M, _SPAN], tl.float32)
    for first in range(0, cfg.HEAD_DIM, cfg.BLOCK_K):
        dims = first + tl.arange(0, cfg.BLOCK_K)
        query = load_rows(q, batch, key_head * cfg.GROUP + member, tokens, live, dims, cfg.HEAD_DIM)
        means = load_rows(coarse, batch, key_head, blocks, blocks < count, dims, cfg.HEAD_DIM)
        logits = tl.dot(query, means.T, logits, input_precision=cfg.INPUT_PRECISION)
        if cfg.SPLIT:
            logits = tl.dot(
                query, load_rows(fine, batch, key_head, blocks, blocks < count, dims, cfg.HEAD_DIM).T, logits
            )
    return logits


@triton.jit
def _topk_kernel(
    q: Rows, coarse: Rows, fine: Rows, choice: _TopKArguments, scale_log2: tl.tensor, cfg: tl.constexpr
) -> None:
    length, count, number_mask = choice.queries, choice.blocks, choice.number_mask
    batch_head = (tl.program_id(0) // tl.cdiv(length, cfg.BLOCK_M)).to(tl.int64)
    tokens = tl.program_id(0) % tl.cdiv(length, cfg.BLOCK_M) * cfg.BLOCK_M + tl.arange(0, cfg.BLOCK_M)
    batch, live = batch_head // choice.key_heads, tokens < length
    work = (batch, batch_head % choice.key_heads, tokens, live)
    last = tl.load(choice.lasts + tokens, live, other=-1)[:, None]
    own = tl.load(choice.own + batch * length + tokens, live, other=-1)[:, None]
    firsts, lse_rows = choice.firsts + batch * count, choice.lse_rows + batch_head * cfg.GROUP * length + tokens

    if cfg.GROUP > 1:
        for member in range(cfg.GROUP):
            row_max, row_sum = tl.full([cfg.BLOCK_M], -3e38, tl.float32), tl.zeros([cfg.BLOCK_M], tl.float32)
            for first in range(0, count, _SPAN):
                blocks = first + tl.arange(0, _SPAN)
                rivals = tl.load(firsts + blocks, blocks < count, other=_NO_KEY)[None, :] <= last
                if cfg.CAUSAL:
                    # A causal query's own block holds later keys, which must not sway the sum.
                    rivals &= blocks[None, :] != own
                logits = tl.where(
                    rivals, _logits(q, coarse, fine, work, member, blocks, count, cfg) * scale_log2, -3e38
                )
                new_max = tl.maximum(row_max, tl.max(logits, 1))
                row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(logits - new_max[:, None]), 1)
                row_max = new_max
            tl.store(lse_rows + member * length, row_max + tl.log2(row_sum), live)
        tl.debug_barrier()

    # Each round finds the best 32 below those of the round before.
    ceiling = tl.full([cfg.BLOCK_M], _NO_KEY, tl.int32)
    for found in range(0, choice.top, _BEST):
        best = tl.full([cfg.BLOCK_M, 4, _BEST], _CLOSED, tl.int32)
        for first in range(0, count, _SPAN):
            blocks = first + tl.arange(0, _SPAN)
            if cfg.GROUP == 1:
                scores = _logits(q, coarse, fine, work, 0, blocks, count, cfg)
            else:
                scores = tl.zeros([cfg.BLOCK_M, _SPAN], tl.float32)
                for member in range(cfg.GROUP):
                    logits = _logits(q, coarse, fine, work, member, blocks, count, cfg) * scale_log2
                    scores += tl.exp2(logits - tl.load(lse_rows + member * length, live, other=0.0)[:, None])
            scores = tl.where(scores > -_LIMIT, tl.minimum(scores + 0.0, _LIMIT), -_LIMIT)
            bits = tl.where(blocks[None, :] == own, 1e38, scores).to(tl.int32, bitcast=True)
            ranks = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) | number_mask) ^ blocks[None, :]
            is_open = tl.load(firsts + blocks, blocks < count, other=_NO_KEY)[None, :] <= last
            ranks = tl.where(is_open & (ranks < ceiling[:, None]), ranks, _CLOSED)
            lists = ranks.reshape(cfg.BLOCK_M, _BEST // 2, 4, 2).permute(0, 2, 1, 3).reshape(cfg.BLOCK_M, 4, _BEST)
            for stage in tl.static_range(1, 6):
                lists = _merge(lists, stage, 0)
            best = tl.maximum(_merge(best, 5, 1), lists)
        winners = _merge(_halve(_halve(best)), 5, 0).reshape(cfg.BLOCK_M, _BEST)
        ceiling = tl.min(winners, 1)
        places = found + tl.arange(0, _BEST)
        rows = choice.chosen + batch_head * choice.head_stride + tokens.to(tl.int64) * choice.token_stride
        numbers = tl.where(winners == _CLOSED, -1, ~winners & number_mask)
        tl.store(rows[:, None] + places[None, :], numbers, live[:, None] & (places < choice.top)[None, :])


def _split_means(means: Tensor, coarse: Tensor, fine: Tensor) -> None:
    torch.sub(means, coarse.copy_(means), out=fine)


def best_blocks(plan: Plan, q: Tensor, candidates: Candidates, chosen: Tensor, scale: float, causal: bool) -> None:
    """`chosen` must be a slice of the tokens and slots of a contiguous tensor."""
    batch, length, heads, size = q.shape
    _, key_heads, blocks, _ = candidates.means.shape
    coarse, fine = (plan.empty(candidates.means.shape, q.dtype) for _ in range(2))
    plan.call(_split_means, candidates.means, coarse, fine)
    lse = plan.empty((batch, heads, length if heads > key_heads else 1), torch.float32)
    sizes = length, key_heads, blocks, chosen.shape[3], (1 << blocks.bit_length()) - 1
    choice = _TopKArguments(*candidates[1:], lse, chosen, chosen.stride(1), chosen.stride(2), *sizes)
    roomy = gpu.architecture().shared_bytes >= 163 * KB and q.element_size() == 2
    height = 128 if roomy else 64
    cfg = kernel_config(
        BLOCK_M=height,
        BLOCK_K=min(padded_head_dim(size), 64 if roomy else 32),
        HEAD_DIM=size,
        GROUP=heads // key_heads,
        CAUSAL=causal,
        SPLIT=q.element_size() == 2,
        INPUT_PRECISION=gpu.dot_precision(q.element_size()),
    )
    tensors = map(rows_of, (q, coarse.transpose(1, 2), fine.transpose(1, 2)))
    programs, scale_log2 = batch * key_heads * cdiv(length, height), scale * math.log2(math.e)
    launch(plan, _topk_kernel, programs, *tensors, choice, scale_log2, cfg, num_warps=height // 16, num_stages=2)
