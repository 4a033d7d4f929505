"""The rounding of 8-bit attention, in fp32. It shows the error on a CPU, and gains no speed."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn.backends.eager.passes import take
from vidattn.backends.eager.slabs import keys_per_slot
from vidattn.core import precision
from vidattn.core.layouts import Blocks
from vidattn.core.precision import EightBit, Rounding

_TILE = 64  # keys. A kernel's tile has 64 or 128.


def _rounded(x: Tensor, dims: tuple[int, ...], integer: bool) -> Tensor:
    limit = precision.INT8_MAX if integer else precision.FP8_MAX
    scale = (x.abs().amax(dims, keepdim=True) / limit).clamp(min=precision.SCALE_FLOOR)
    return ((x / scale).round() if integer else (x / scale).to(torch.float8_e4m3fn).float()) * scale


def _balance(queries: Tensor, keys: Tensor) -> Tensor:
    """Returns the balance, from each channel's RMS in q and deviation in k."""
    sizes = (keys * queries).sqrt()
    limits = sizes.maximum(sizes.mean(2, keepdim=True) / 2)
    neutral = (keys.sum(2, keepdim=True) / queries.sum(2, keepdim=True)).sqrt()
    factors = neutral.maximum(keys / limits).minimum(limits / queries)
    return factors.where(factors.isfinite() & (factors > 0), 1)


def find_rounding(k: Tensor, v: Tensor, layout: Blocks, eight_bit: EightBit, scale: float) -> Rounding:
    """Weighted centroids stand in for k and v, as they are exact for the mean query."""
    moments = eight_bit.moments
    if (bias := layout.centroid_bias) is not None:
        assert eight_bit.key_centroids is not None and eight_bit.value_centroids is not None
        k, v = eight_bit.key_centroids, eight_bit.value_centroids
    else:
        valid = layout.occupancy.valid
        k, v = (take(x.transpose(1, 2), eight_bit.order).masked_fill_(~valid[..., None], 0) for x in (k, v))
        bias = valid.log()
    k, mean, variance = k - moments.key_mean[:, :, None], moments.value_mean, moments.key_variance
    weights = (scale * moments.query_mean[:, :, None] @ k.mT + bias[:, :, None]).softmax(3)
    square, out = ((weights @ x)[:, :, 0] for x in (k.square(), v.float()))
    centre = out.clamp(mean.clamp(max=0), mean.clamp(min=0)).where(~out.isnan(), mean)
    variance = square.where((square > variance) & square.isfinite(), variance)
    return Rounding(centre, _balance(moments.query_square.sqrt(), variance.sqrt()))


def round_keys_and_values(
    k: Tensor, v: Tensor, layout: Blocks, eight_bit: EightBit, rounding: Rounding
) -> tuple[Tensor, Tensor]:
    """Returns k and v permuted, centred, balanced and rounded: [B, rows, Hk, D]."""

    def rounded(x: Tensor, centre: Tensor, centroids: Tensor | None, integer: bool) -> Tensor:
        rows = take(x.transpose(1, 2), eight_bit.order).float()
        if centroids is not None:
            rows = torch.cat([rows, centroids], 2)
        rows = F.pad(rows, (0, 0, 0, layout.key_length - rows.shape[2]))
        rows = (rows - centre[:, :, None]).where(keys_per_slot(layout)[..., None] > 0, 0)
        if integer:
            rows /= rounding.balance[:, :, None]
        blocks = rows.unflatten(2, (-1, min(layout.key_block, precision.MAX_QUANT_BLOCK)))
        return _rounded(blocks, (3, 4), integer).flatten(2, 3).transpose(1, 2)

    keys = rounded(k, eight_bit.moments.key_mean, eight_bit.key_centroids, integer=True)
    return keys, rounded(v, rounding.value_centre, eight_bit.value_centroids, integer=False)


def round_queries(queries: Tensor, rounding: Rounding) -> Tensor:
    """Returns the queries [B, H, slots, D] balanced and rounded."""
    balance = rounding.balance.repeat_interleave(queries.shape[1] // rounding.balance.shape[1], 1)
    return _rounded(queries * balance[:, :, None], (3,), True)


def round_weights(weights: Tensor) -> Tensor:
    """Rounds weights whose maximum in each row is 1, with a scale for each row of each tile."""
    tiles = weights.unflatten(-1, (-1, _TILE))
    scales = tiles.amax(-1, keepdim=True).clamp(min=2.0**-precision.MAX_TILE_GAIN) / 2**precision.WEIGHT_BITS
    return ((tiles / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)
