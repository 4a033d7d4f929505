"""How close a video is to a reference. Both are `[frames, height, width, colours]` in 0..1.

They are read a frame at a time, as a long video in fp64 would take gigabytes. A GPU does the work if there is one.
"""

import statistics
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Video = np.ndarray | Tensor

_WINDOW = 7  # SSIM's, as in scikit-image


def psnr(video: Video, reference: Video) -> float:
    """Returns the peak signal-to-noise ratio over all pixels, in dB. Equal videos give infinity."""
    errors = torch.stack([(x - y).square().mean() for x, y in _frames(video, reference)])
    return float(-10 * errors.mean().log10())


def ssim(video: Video, reference: Video) -> float:
    """Returns the structural similarity (Wang et al., 2004) in uniform windows, as a mean over frames and colours."""
    return statistics.fmean(_frame_ssim(x, y) for x, y in _frames(video, reference))


def _frames(video: Video, reference: Video) -> Iterator[tuple[Tensor, Tensor]]:
    if video.shape != reference.shape or video.ndim != 4:
        shapes = f"{list(video.shape)} and {list(reference.shape)}"
        raise ValueError(f"expected two videos [frames, height, width, colours] of one shape, got {shapes}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for x, y in zip(video, reference, strict=True):
        yield torch.as_tensor(x).to(device).double(), torch.as_tensor(y).to(device).double()


def _frame_ssim(x: Tensor, y: Tensor) -> float:
    rows, columns = min(_WINDOW, x.shape[0]), min(_WINDOW, x.shape[1])
    moments = torch.stack([x, y, x * x + y * y, x * y]).movedim(3, 1)
    mean_x, mean_y, squares, xy = F.avg_pool2d(F.avg_pool2d(moments, (rows, 1), 1), (1, columns), 1)
    unbiased = rows * columns / max(rows * columns - 1, 1)
    variances, covariance = unbiased * (squares - (mean_x**2 + mean_y**2)), unbiased * (xy - mean_x * mean_y)
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    return float((brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean())
