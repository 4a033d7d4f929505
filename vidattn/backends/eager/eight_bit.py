"""The rounding of 8-bit attention, in fp32. It shows the error on a CPU, and gains no speed."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn.backends.eager.passes import take
from vidattn.backends.eager.slabs import keys_per_slot
from vidattn.core import precision
from vidattn.core.layouts import Blocks
from vidattn.core.precision import EightBit


def _rounded(x: Tensor, dims: tuple[int, ...], integer: bool) -> Tensor:
    limit = precision.INT8_MAX if integer else precision.FP8_MAX
    scale = (x.abs().amax(dims, keepdim=True) / limit).clamp(min=precision.SCALE_FLOOR)
    return ((x / scale).round() if integer else (x / scale).to(torch.float8_e4m3fn).float()) * scale


def round_keys_and_values(k: Tensor, v: Tensor, layout: Blocks, eight_bit: EightBit) -> tuple[Tensor, Tensor]:
    """Returns k and v permuted, centred, balanced and rounded: [B, rows, Hk, D]."""

    def rounded(x: Tensor, centre: Tensor, centroids: Tensor | None, integer: bool) -> Tensor:
        rows = take(x.transpose(1, 2), eight_bit.order).float()
        if centroids is not None:
            rows = torch.cat([rows, centroids], 2)
        rows = F.pad(rows, (0, 0, 0, layout.key_length - rows.shape[2]))
        rows = (rows - centre[:, :, None]).where(keys_per_slot(layout)[..., None] > 0, 0)
        if integer:
            rows /= eight_bit.balance[:, :, None]
        blocks = rows.unflatten(2, (-1, min(layout.key_block, precision.MAX_QUANT_BLOCK)))
        return _rounded(blocks, (3, 4), integer).flatten(2, 3).transpose(1, 2)

    keys = rounded(k, eight_bit.key_centre, eight_bit.key_centroids, integer=True)
    return keys, rounded(v, eight_bit.value_centre, eight_bit.value_centroids, integer=False)


def round_queries(queries: Tensor, eight_bit: EightBit) -> Tensor:
    """Returns the queries [B, H, slots, D] balanced and rounded."""
    balance = eight_bit.balance.repeat_interleave(queries.shape[1] // eight_bit.balance.shape[1], 1)
    return _rounded(queries * balance[:, :, None], (3,), True)


def round_weights(weights: Tensor) -> Tensor:
    return (weights * 2**precision.WEIGHT_BITS).to(torch.float8_e4m3fn).float() / 2**precision.WEIGHT_BITS
