import math

import numpy as np
import pytest

from vidattn.comparing.fidelity import psnr, ssim

pytestmark = pytest.mark.no_gpu

GREY = np.full((2, 8, 8, 3), 0.5)


def test_known_videos():
    assert psnr(GREY + 0.1, GREY) == pytest.approx(20, abs=1e-4)
    assert ssim(GREY + 0.1, GREY) == pytest.approx((0.6 + 1e-4) / (0.61 + 1e-4))
    stripes = GREY + 0.1 * (-1) ** np.arange(8)[:, None]
    assert ssim(1 - stripes, stripes) == pytest.approx((9e-4 - 0.02) / (9e-4 + 0.02), abs=2e-3)


@pytest.mark.parametrize("side", [1, 4, 9])
def test_equal_videos_of_any_size(side):
    video = np.random.default_rng(0).random((2, side, side, 3), np.float32)
    assert (psnr(video, video), ssim(video, video)) == (math.inf, 1)


def test_ssim_is_the_mean_of_every_windows_own():
    x, noise = np.random.default_rng(0).random((2, 2, 9, 11, 3))
    y, scores = 0.7 * x + 0.2 * noise, []
    windows = (np.lib.stride_tricks.sliding_window_view(each, (7, 7), (1, 2)).reshape(-1, 49) for each in (x, y))
    for a, b in zip(*windows, strict=True):
        covariance = np.cov(a, b)
        brightness = (2 * a.mean() * b.mean() + 1e-4) / (a.mean() ** 2 + b.mean() ** 2 + 1e-4)
        scores.append(brightness * (2 * covariance[0, 1] + 9e-4) / (covariance.trace() + 9e-4))
    assert ssim(x, y) == pytest.approx(np.mean(scores))


@pytest.mark.parametrize("score", [psnr, ssim])
def test_videos_of_two_shapes_are_refused(score):
    with pytest.raises(ValueError, match="of one shape"):
        score(GREY, GREY[:, :1])
