"""Part of sparse attention's error is linear in its own output. A few exact rows are enough to fit that part."""

import torch
from torch import Tensor

from vidattn.clustering import sample
from vidattn.functional import attend_band
from vidattn.grid import Grid
from vidattn.patterns import Problem

EXACT_ROWS = 384
RIDGE = 0.05  # of each dimension's variance
_NOISE = 1e-4  # of the mean square: variance below this is rounding, and must not be amplified


def corrected(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, grid: Grid, key_mask: Tensor | None, scale: float
) -> Tensor:
    """`out`, with the ridge regression of its error added to the video's rows, for each head of each sample."""
    rows, end = grid.start + sample(q.device, EXACT_ROWS, grid.tokens), grid.start + grid.tokens
    exact = attend_band(q.index_select(1, rows), k, v, key_mask, Problem(scale))[0]
    with torch.autocast(q.device.type, enabled=False):
        found, wanted = (x.transpose(1, 2).flatten(0, 1).float() for x in (out.index_select(1, rows), exact))
        mean = found.mean(1, keepdim=True)
        centred = found - mean
        gram = centred.mT @ centred
        floor = _NOISE * found.square().sum(1).mean(1, keepdim=True) + 1e-20
        gram = gram + torch.diag_embed(RIDGE * centred.square().sum(1) + floor)
        # The `_ex` form does not wait for the device to report failure.
        lower = torch.linalg.cholesky_ex(gram).L
        halfway = torch.linalg.solve_triangular(lower, centred.mT @ (wanted - found), upper=False)
        weights = torch.linalg.solve_triangular(lower.mT, halfway, upper=True)
        weights = (weights + torch.eye(out.shape[3], device=out.device)).to(out.dtype)
        offset = (wanted.mean(1, keepdim=True) - mean @ weights.float()).to(out.dtype)
        video = torch.baddbmm(offset, out[:, grid.start : end].transpose(1, 2).flatten(0, 1), weights)
    video = video.view(q.shape[0], q.shape[2], grid.tokens, -1).transpose(1, 2)
    return video if grid.tokens == q.shape[1] else torch.cat([out[:, : grid.start], video, out[:, end:]], 1)
