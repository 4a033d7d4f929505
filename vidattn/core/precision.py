"""What both back ends agree on for 8-bit attention."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vidattn.core.capabilities import MIN_EIGHT_BIT_BLOCK, architecture_of, check_eight_bit_device
from vidattn.core.checks import check_inference
from vidattn.core.derivatives import needs_gradient
from vidattn.core.torch_internals import may_be_checkpointed

Precision = Literal["8bit", "auto"] | None

INT8_MAX, FP8_MAX = 127.0, 448.0
SCALE_FLOOR = 1e-12  # for a block of zeros
# A row's largest weight in each tile of keys is rounded as 2^8, near the top of fp8's range, so that the tiles beside a
# sink keep their bits. A tile far below the row's maximum is scaled up by at most 2^24, or the sums could overflow.
WEIGHT_BITS, MAX_TILE_GAIN = 8, 24

MAX_QUANT_BLOCK = 128  # The slots of a key block share a scale, up to so many.


class Moments(NamedTuple):
    """Of a sample of each head's tokens. All are fp32 [B, Hk, D]."""

    key_mean: Tensor  # subtracted before rounding, which softmax allows
    key_variance: Tensor
    value_mean: Tensor
    query_mean: Tensor
    query_square: Tensor


class Rounding(NamedTuple):
    """How a head's tokens are moved and scaled before they are rounded. Both are fp32 [B, Hk, D].

    A sample misses a sink: one key that takes most of the attention. So both come from the mean query's attention.

    A value errs in proportion to its distance from `value_centre`, which should thus be near the output. It is the mean
    query's output, held in each channel between 0 and the values' mean, in case that query is unlike the others.

    `balance` multiplies q and divides the centred k, which changes no logit. With a channel's RMS in q and its
    deviation in k, the factor sqrt(deviation / RMS) gives both sides the same size. The deviation is the sample's, or
    that under the mean query's attention if it is larger. A channel whose size would be under half the mean moves only
    as far as it must to stay under that on both sides, so one that is nearly zero in the sample is not blown up.
    """

    value_centre: Tensor
    balance: Tensor


class EightBit(NamedTuple):
    """Q.K in int8 and P.V in fp8, or in bf16 on a GPU without fp8.

    k and v then come unpermuted: the pass that quantizes them reads them through `order`, and appends any centroids.
    """

    order: Tensor  # int32 [B or 1, Hk or 1, slots]
    moments: Moments
    key_centroids: Tensor | None = None  # [B, Hk, groups, D], neither centred nor balanced
    value_centroids: Tensor | None = None


def as_precision(precision: Precision, *blocks: int) -> Precision:
    """Checks a variant's `precision` against its block sizes. For blocks that 8 bits cannot run, `auto` is None."""
    if precision not in ("8bit", "auto", None):
        raise ValueError(f"precision must be '8bit', 'auto' or None, got {precision!r}")
    if precision == "8bit" and min(blocks) < MIN_EIGHT_BIT_BLOCK:
        raise ValueError(f"precision 8bit needs blocks of at least {MIN_EIGHT_BIT_BLOCK} tokens, got {min(blocks)}")
    return precision if min(blocks) >= MIN_EIGHT_BIT_BLOCK else None


def check_precision(precision: Precision, *tensors: Tensor) -> None:
    """Refuses a call that `precision: 8bit` cannot run."""
    if precision == "8bit":
        check_inference("precision 8bit", *tensors)
        check_eight_bit_device(tensors[0].device)


def runs_in_eight_bits(precision: Precision, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Decides a call's precision.

    The two passes of a checkpoint must agree, and the second may need gradients where the first did not. Compiled code
    cannot tell that it is in one, so there the op checks again when it runs.
    """
    if precision != "auto":
        return precision == "8bit"
    if needs_gradient(q, k, v) or not gains_from_eight_bits(q, v):
        return False
    return torch.compiler.is_compiling() or not may_be_checkpointed()


def gains_from_eight_bits(q: Tensor, v: Tensor) -> bool:
    """Tells whether 8 bits are known to be faster than 16 for these inputs."""
    if not q.is_cuda or q.dtype == torch.float32:
        return False
    architecture = architecture_of(q.device)
    return architecture is not None and architecture.auto_eight_bits(q.shape[3], v.shape[3])
