"""Plots each variant's error against its time."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

from vidattn.cli.bench.entrants import Entrant
from vidattn.cli.bench.measuring import Result
from vidattn.recording.heat_maps import BLUES, INK, PAPER, UNKNOWN, draw_text

WIDTH, HEIGHT = 900, 360  # of the axes
LEFT, RIGHT, TOP, BOTTOM = 60, 40, 84, 56
LINE, RADIUS = 20, 9  # of the legend, and of a point


def draw(title: Sequence[str], entrants: Sequence[Entrant], results: Sequence[Result]) -> Image.Image:
    """Draws a numbered point for each row that has a time and a finite error, over a legend of all rows."""
    points = {
        number: (1000 * result.seconds[0], result.error)
        for number, result in enumerate(results, 1)
        if result.seconds[0] is not None and result.error is not None and math.isfinite(result.error)
    }
    times, errors = (_ticks(max((point[axis] for point in points.values()), default=0)) for axis in range(2))
    bottom = TOP + HEIGHT
    image = Image.new("RGB", (LEFT + WIDTH + RIGHT, bottom + BOTTOM + LINE * (len(results) + 1)), PAPER)
    pen = ImageDraw.Draw(image)

    def pixel(time: float, error: float) -> tuple[float, float]:
        return LEFT + WIDTH * time / times[-1], bottom - HEIGHT * error / errors[-1]

    for line, text in enumerate(title):
        draw_text(image, (LEFT, 18 + LINE * line), text, "lm")
    for time in times:
        pen.line((pixel(time, 0), pixel(time, errors[-1])), UNKNOWN)
        draw_text(image, (pixel(time, 0)[0], bottom + 18), f"{time:g}", "mm")
    for error in errors:
        pen.line((pixel(0, error), pixel(times[-1], error)), UNKNOWN)
        draw_text(image, (LEFT - 12, pixel(0, error)[1]), f"{error:g}", "rm")
    draw_text(image, (LEFT - 12, TOP - 20), "Error", "rm")
    draw_text(image, (LEFT + WIDTH / 2, bottom + 38), "Forward, ms. Lower left is better", "mm")
    for number, entrant in enumerate(entrants, 1):
        text = f"{number}  {entrant.source}{'' if number in points else ' (not drawn)'}: {entrant.keys}"
        draw_text(image, (LEFT, bottom + BOTTOM + LINE * (number - 0.5)), text, "lm", size=12)
    for number, point in points.items():
        x, y = pixel(*point)
        pen.ellipse((x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS), BLUES[1], INK)
        draw_text(image, (x, y), str(number), "mm", size=12)
    return image


def _ticks(most: float) -> list[float]:
    """Returns up to seven round values, from 0 to at least `most`."""
    most = max(most, 1e-3)
    power = 10 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 6 * power * factor >= most)
    return [step * count for count in range(math.ceil(most / step) + 1)]
