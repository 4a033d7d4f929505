"""Draws heat maps of layer against step, for recordings and for the tuner."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 360, 240  # Of one map.
LEFT, RIGHT, TOP, BOTTOM = 52, 20, 62, 96
PAPER, INK, UNKNOWN, INFINITE = (255, 255, 255), (30, 30, 30), (200, 200, 200), (0, 0, 0)
REDS = ((255, 247, 236), (252, 141, 89), (127, 0, 0))
BLUES = ((240, 247, 255), (107, 174, 214), (8, 48, 107))

Ramp = tuple[tuple[int, int, int], ...]


class HeatMap(NamedTuple):
    title: str
    values: np.ndarray  # [steps, layers], with NaN where unknown
    most: float  # the end of the colour bar
    ramp: Ramp
    in_percent: bool = True


def draw_maps(title: str, maps: Sequence[HeatMap], across: str = "step", down: str = "layer") -> Image.Image:
    """Draws maps side by side under a title. `across` and `down` name their axes."""
    panel = LEFT + WIDTH + RIGHT
    image = Image.new("RGB", (len(maps) * panel, TOP + HEIGHT + BOTTOM), PAPER)
    draw_text(image, (LEFT, 18), title, "lm", size=15)
    for position, heat_map in enumerate(maps):
        _map(image, position * panel + LEFT, heat_map, across, down)
    return image


def _map(image: Image.Image, left: int, heat_map: HeatMap, across: str, down: str) -> None:
    """Draws one map, with its axes and its colour bar."""
    title, values, most, ramp, in_percent = heat_map
    steps, layers = values.shape
    bottom = TOP + HEIGHT
    draw_text(image, (left, TOP - 14), title, "lm")
    _paint(image, (left, TOP, WIDTH, HEIGHT), values.T / most, ramp)
    for step in range(0, steps, math.ceil(steps / 12)):
        draw_text(image, (left + (step + 0.5) * WIDTH / steps, bottom + 11), str(step), "mm")
    for layer in range(0, layers, math.ceil(layers / 12)):
        draw_text(image, (left - 6, TOP + (layer + 0.5) * HEIGHT / layers), str(layer), "rm")
    draw_text(image, (left + WIDTH / 2, bottom + 29), across, "mm")
    draw_text(image, (left - 8, TOP - 14), down, "rm")
    _paint(image, (left, bottom + 50, WIDTH, 12), np.linspace(0, 1, 64)[None], ramp)
    for share, anchor in ((0, "lm"), (0.5, "mm"), (1, "rm")):
        tick = f"{100 * share * most:.3g}%" if in_percent else f"{share * most:.3f}"
        draw_text(image, (left + share * WIDTH, bottom + 74), tick, anchor)


def _paint(image: Image.Image, box: tuple[int, int, int, int], shares: np.ndarray, ramp: Ramp) -> None:
    left, top, width, height = box
    stops = np.linspace(0, 1, len(ramp))
    colours = np.stack([np.interp(shares, stops, channel) for channel in zip(*ramp, strict=True)], axis=-1)
    colours[np.isnan(shares)], colours[np.isinf(shares)] = UNKNOWN, INFINITE
    cells = Image.fromarray(colours.round().astype(np.uint8))
    image.paste(cells.resize((width, height), Image.Resampling.NEAREST), (left, top))
    ImageDraw.Draw(image).rectangle((left - 1, top - 1, left + width, top + height), outline=INK)


def draw_text(image: Image.Image, position: tuple[float, float], text: str, anchor: str, size: int = 13) -> None:
    ImageDraw.Draw(image).text(position, text, fill=INK, font=ImageFont.load_default(size), anchor=anchor)
