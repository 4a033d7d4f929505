"""Part of sparse attention's error is linear in its own output. A few exact rows are enough to fit that part.

The fit is a ridge regression. It is scaled down to the share that best predicts each exact row from the others, so a
fit that would not carry over is dropped. Each guidance branch makes its own.
"""

import torch
from torch import Tensor

from vidattn.core.derivatives import needs_gradient
from vidattn.core.grid import Grid

EXACT_ROWS = 384
RIDGE = 0.05  # of each dimension's variance
MAX_FUSED_HEAD_SIZE = 128  # The kernel that fits holds a head's Gram matrix in registers.
MIN_REST, MIN_SIZE = 1e-3, 1e-15  # Floors under 1 - leverage, and under the squared size of the predictions.
NOISE = 1e-4  # of the mean square: variance below this is rounding, and must not be amplified


def _trust(predicted: Tensor, errors: Tensor, leverage: Tensor) -> Tensor:
    """Returns the share of the fit, from 0 to 1, that best predicts each row's error from the other rows."""
    left_out = (predicted - leverage * errors) / (1 - leverage).clamp(min=MIN_REST)
    agreement, size = ((left_out * x).sum((1, 2), keepdim=True) for x in (errors, left_out))
    return (agreement / size.clamp(min=MIN_SIZE)).clamp(0, 1)


def _fit(out: Tensor, exact: Tensor, rows: Tensor, query_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the weights [B * H, D, D] and the offset [B * H, 1, D] that correct a row of `out`, in its dtype.

    `exact` is dense attention's output in `rows`. Those that `query_mask` [B, Sq] hides are left out.
    """
    found, wanted = (x.transpose(1, 2).flatten(0, 1).float() for x in (out.index_select(1, rows), exact))
    usable = (found + wanted).isfinite().all(2, keepdim=True)
    if query_mask is not None:
        usable = usable & query_mask.index_select(1, rows).repeat_interleave(out.shape[2], 0)[..., None]
    found, errors = found.where(usable, 0), (wanted - found).where(usable, 0)
    shares = usable.float() / usable.sum(1, keepdim=True).clamp(min=1)
    mean, mean_error = shares.mT @ found, shares.mT @ errors
    centred = (found - mean).where(usable, 0)
    floor = NOISE * found.square().sum(1).mean(1, keepdim=True) + 1e-20
    gram = centred.mT @ centred + torch.diag_embed(RIDGE * centred.square().sum(1) + floor)
    # The `_ex` form does not wait for the device to report failure.
    lower = torch.linalg.cholesky_ex(gram).L
    whitened = torch.linalg.solve_triangular(lower, centred.mT, upper=False)
    halfway = whitened @ errors
    predicted = (whitened.mT @ halfway + mean_error).where(usable, 0)
    trust = _trust(predicted, errors, shares + whitened.square().sum(1)[..., None])
    weights = trust * torch.linalg.solve_triangular(lower.mT, halfway, upper=True)
    weights = (weights + torch.eye(found.shape[2], device=found.device)).to(out.dtype)
    return weights, (mean + trust * mean_error - mean @ weights.float()).to(out.dtype)


def corrected(out: Tensor, exact: Tensor, rows: Tensor, grid: Grid, query_mask: Tensor | None) -> Tensor:
    """Adds the ridge regression of its error to the video's rows of `out`, for each head of each sample."""
    (batch, length, heads, size), end = out.shape, grid.start + grid.tokens
    # The fit's gradients are sums over all rows, which would overflow in fp16.
    source = out.float() if needs_gradient(out) else out
    with torch.autocast("cpu" if out.is_meta else out.device.type, enabled=False):
        weights, offset = _fit(source, exact, rows, query_mask)
        video = source[:, grid.start : end].transpose(1, 2).flatten(0, 1)
        video = torch.baddbmm(offset, video, weights).to(out.dtype)
    video = video.view(batch, heads, grid.tokens, size).transpose(1, 2)
    return video.contiguous() if grid.tokens == length else torch.cat([out[:, : grid.start], video, out[:, end:]], 1)
