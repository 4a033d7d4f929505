"""From scores to weights and back: softmax or softpick, with a soft cap and dropout.

A score times `softmax.scale_log2` is the logit in base 2. Running maxima, and the LSE within a kernel, are in base 2.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from vidattn.core.params import AttentionParams
from vidattn.core.precision import MAX_TILE_GAIN, WEIGHT_BITS
from vidattn.core.softmax import DROPOUT_BITS, DROPOUT_FACTORS

LOG2_E = tl.constexpr(math.log2(math.e))
_SPREAD, _MIX_A, _MIX_B = (tl.constexpr(factor) for factor in DROPOUT_FACTORS)
_WEIGHT_BITS, _MAX_TILE_GAIN = tl.constexpr(WEIGHT_BITS), tl.constexpr(MAX_TILE_GAIN)
_DROPOUT_SHIFT = tl.constexpr(32 - DROPOUT_BITS)


class SoftmaxParams(NamedTuple):
    scale: float
    scale_log2: float
    softcap_scale: float
    eps: float
    dropout_threshold: float
    dropout_scale: float


def softmax_params(params: AttentionParams) -> SoftmaxParams:
    (scale, eps, softcap), dropout_p = params.softmax, 0.0 if params.dropout is None else params.dropout.p
    return SoftmaxParams(
        scale=scale,
        scale_log2=(softcap or scale) * math.log2(math.e),
        softcap_scale=scale / softcap if softcap else 0.0,
        eps=eps or 0.0,
        dropout_threshold=float(round(dropout_p * 2**DROPOUT_BITS)),
        dropout_scale=1 / (1 - dropout_p),
    )


@triton.jit
def soft_cap(scores: tl.tensor, softmax: SoftmaxParams, cfg: tl.constexpr) -> tl.tensor:
    if cfg.SOFTCAP:
        x = scores * softmax.softcap_scale
        # This form of tanh survives overflow, but cancels near 0, where the series takes over.
        far = 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0)
        square = x * x
        near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
        scores = tl.where(square < 0.04, near, far)
    return scores


@triton.jit
def mask_scores(scores: tl.tensor, seen: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Hides the scores that are not `seen`. Softpick would count -inf in its sum: the score that it ignores is 0."""
    return tl.where(seen, scores, 0.0 if cfg.SOFTPICK else float("-inf"))


@triton.jit
def initial_max(zeros: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    # Finite, so that a row whose keys are all hidden so far does not subtract -inf from -inf.
    return zeros if cfg.SOFTPICK else zeros - 3e38


@triton.jit
def rectify(
    powers: tl.tensor, row_max: tl.tensor, cfg: tl.constexpr, clamps: tl.constexpr = True
) -> tuple[tl.tensor, tl.tensor]:
    """Turns 2^(logit - row_max) into the weights, and the terms of the sum that normalises them.

    Without `clamps`, it is left to the caller to raise softpick's negative weights to 0.
    """
    terms = powers
    if cfg.SOFTPICK:
        powers -= tl.exp2(-row_max)[:, None]
        powers, terms = tl.maximum(powers, 0.0) if clamps else powers, tl.abs(powers)
    return powers, terms


@triton.jit
def fp8_reference(top: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Returns what to subtract from the logits of a tile whose maximum is `top`, for weights in fp8."""
    return tl.maximum(top - _WEIGHT_BITS, floor)


@triton.jit
def raised_floor(floor: tl.tensor, reference: tl.tensor) -> tl.tensor:
    """Returns the floor for the next `fp8_reference`, which keeps that near the row's maximum."""
    return tl.maximum(floor, reference - _MAX_TILE_GAIN)


@triton.jit
def online_softmax_step(
    scores: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
    row_scales: tl.tensor = None,
    floor: tl.tensor = None,
) -> tuple[tl.tensor, ...]:
    """Takes in one tile of scores. Returns its weights, the factor for what came before, and the new maximum and sum.

    `row_scales` multiplies each row of scores, at no cost. With a `floor`, the maximum is an `fp8_reference`.
    """
    scale_log2 = softmax.scale_log2 if row_scales is None else softmax.scale_log2 * row_scales
    top = tl.max(scores, 1) * scale_log2
    new_max = tl.maximum(row_max, top) if floor is None else fp8_reference(top, floor)
    powers = tl.exp2(scores * (scale_log2 if row_scales is None else tl.expand_dims(scale_log2, 1)) - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    weights, terms = rectify(powers, new_max, cfg)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(terms, 1)


@triton.jit
def finalize(row_max: tl.tensor, row_sum: tl.tensor, softmax: SoftmaxParams) -> tuple[tl.tensor, tl.tensor]:
    """Returns the factor that normalises each row, and its natural LSE: -inf for a row with nothing in it."""
    row_sum += softmax.eps
    empty = row_sum == 0.0
    row_sum = tl.where(empty, 1.0, row_sum)
    return 1.0 / row_sum, tl.where(empty, float("-inf"), (row_max + tl.log2(row_sum)) / LOG2_E)


@triton.jit
def recompute_weights(
    scores: tl.tensor, row_lse: tl.tensor, softmax: SoftmaxParams, cfg: tl.constexpr, clamps: tl.constexpr = True
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the normalised weights, as `rectify` does, and the slope of each logit's term in the normalising sum."""
    weights = tl.exp2(scores * softmax.scale_log2 - row_lse)
    slopes = weights
    if cfg.SOFTPICK:
        signed = weights.to(tl.uint32, bitcast=True) | (scores.to(tl.uint32, bitcast=True) & 0x80000000)
        slopes = tl.where(tl.abs(scores) > 0.0, signed.to(tl.float32, bitcast=True), 0.0)
        weights -= tl.exp2(-row_lse)
        if clamps:
            weights = tl.maximum(weights, 0.0)
    return weights, slopes


@triton.jit
def logit_grads(slopes: tl.tensor, weight_grads: tl.tensor, delta: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if cfg.SOFTPICK:
        return tl.maximum(slopes, 0.0) * weight_grads - slopes * delta
    return slopes * (weight_grads - delta)


@triton.jit
def softmax_backward(
    scores: tl.tensor,
    weight_grads: tl.tensor,
    row_lse: tl.tensor,
    delta: tl.tensor,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the normalised weights, and the gradient of the logits before any cap."""
    weights, slopes = recompute_weights(scores, row_lse, softmax, cfg)
    grads = logit_grads(slopes, weight_grads, delta, cfg)
    if cfg.SOFTCAP:
        grads *= tl.maximum(1.0 - scores * scores, 0.0)
    return weights, grads


@triton.jit
def dropout_keeps(seeds: tl.tensor, keys: tl.tensor, softmax: SoftmaxParams) -> tl.tensor:
    """Returns which weights dropout keeps. A hash of the query's seed and the key's place is alike in any tiling."""
    bits = seeds.to(tl.uint32) ^ (keys.to(tl.uint32) * _SPREAD)
    bits = (bits ^ (bits >> 16)) * _MIX_A
    bits = (bits ^ (bits >> 15)) * _MIX_B
    return (bits >> _DROPOUT_SHIFT).to(tl.int32) >= tl.cast(softmax.dropout_threshold, tl.int32)
