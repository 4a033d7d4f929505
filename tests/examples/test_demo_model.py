"""The shipped weights."""

import math

import numpy as np
import pytest
import torch

from vidattn.demo import DEMO_MODEL, DemoPipeline
from vidattn.demo.shapes import BACKGROUND, COLOURS, DIRECTIONS


def test_size_and_token_limits():
    assert sum(path.stat().st_size for path in DEMO_MODEL.glob("*.safetensors")) <= 12_000_000
    pipe = DemoPipeline.load()
    assert math.prod(pipe.size) // math.prod(pipe.transformer.config.patch_size) >= 4096


@pytest.mark.parametrize(("colour", "shape", "direction"), [("red", "circle", "left"), ("cyan", "triangle", "down")])
@pytest.mark.slow
def test_one_shape_of_the_prompted_colour_moves_as_prompted(colour, shape, direction):
    prompt = f"a {colour} {shape} moving {direction}"
    video = DemoPipeline.load()(prompt, num_inference_steps=6, generator=torch.Generator().manual_seed(0)).frames[0]

    contrast = np.abs(video - BACKGROUND).max(-1)
    inside = contrast > 0.4
    assert np.median(video[inside], axis=0) == pytest.approx(COLOURS[colour], abs=0.15)
    assert (contrast < 0.1).mean() > 0.8

    pixels = [np.argwhere(frame)[:, ::-1] for frame in inside]
    assert all(len(frame) > 120 and frame.std(axis=0).max() < 9 for frame in pixels)
    path = np.stack([frame.mean(axis=0) for frame in pixels])
    assert path[-1] - path[0] == pytest.approx(25.6 * np.array(DIRECTIONS[direction]), abs=6)
