"""The demo's training data: clips of one coloured shape that crosses a dark background, and their prompts."""

import itertools
import re
from typing import NamedTuple

import torch
from torch import Tensor

COLOURS = {
    "red": (0.95, 0.15, 0.15),
    "green": (0.15, 0.9, 0.2),
    "blue": (0.2, 0.4, 1.0),
    "yellow": (0.95, 0.9, 0.15),
    "magenta": (0.95, 0.2, 0.9),
    "cyan": (0.15, 0.9, 0.95),
}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1.0, 0.0), "right": (1.0, 0.0), "up": (0.0, -1.0), "down": (0.0, 1.0)}
BACKGROUND = (0.08, 0.08, 0.12)

WORD_GROUPS = (tuple(COLOURS), SHAPES, tuple(DIRECTIONS))
PROMPTS = tuple("a {} {} moving {}".format(*words) for words in itertools.product(*WORD_GROUPS))

# A frame spans -1 to 1 in both directions.
MIN_RADIUS, MAX_RADIUS = 0.33, 0.41
TRAVEL = 0.8
MARGIN = 0.1


class ClipSize(NamedTuple):
    """In frames and pixels."""

    frames: int = 16
    height: int = 64
    width: int = 64


def parse_prompt(prompt: str) -> list[int]:
    """Return the prompt's labels: the numbers of its colour, shape and direction."""
    words = [word for word in re.findall(r"\w+", prompt.lower()) if word not in ("a", "the", "moving", "moves")]
    labels = [[group.index(word) for word in words if word in group] for group in WORD_GROUPS]
    if len(words) != len(WORD_GROUPS) or any(len(found) != 1 for found in labels):
        grammar = "a {} {} moving {}".format(*("|".join(group) for group in WORD_GROUPS))
        raise ValueError(f"the demo model does not know the prompt {prompt!r}; it knows '{grammar}'")
    return [found[0] for found in labels]


def pixel_centres(count: int, device: torch.device | str) -> Tensor:
    return (2 * torch.arange(count, device=device) + 1) / count - 1


class ClipPainter:
    """Draws random clips on a device, without ever waiting for it."""

    def __init__(self, size: ClipSize, generator: torch.Generator) -> None:
        self.size = size
        self.generator = generator
        self.device = generator.device
        self.labels = torch.tensor([parse_prompt(prompt) for prompt in PROMPTS], device=self.device)
        self.colours = torch.tensor(list(COLOURS.values()), device=self.device)
        self.directions = torch.tensor(list(DIRECTIONS.values()), device=self.device)
        self.background = torch.tensor(BACKGROUND, device=self.device)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Return clips of random prompts and their labels `[count, 3]`."""
        labels = self.labels[torch.randint(len(PROMPTS), (count,), generator=self.generator, device=self.device)]
        return self.draw(labels), labels

    def draw(self, labels: Tensor) -> Tensor:
        """Return clips `[B, 3, T, H, W]` in -1..1, with the size and place of each shape chosen at random."""
        colour, shape, direction = labels.unbind(1)
        chance = torch.rand(len(labels), 3, generator=self.generator, device=self.device)
        radius = MIN_RADIUS + (MAX_RADIUS - MIN_RADIUS) * chance[:, :1]
        half_path = self.directions[direction] * TRAVEL / 2
        midpoint = (2 * chance[:, 1:] - 1) * (1 - MARGIN - radius - half_path.abs())
        time = torch.linspace(-1, 1, self.size.frames, device=self.device)
        centre = midpoint[:, :, None] + half_path[:, :, None] * time

        x = pixel_centres(self.size.width, self.device) - centre[:, 0, :, None, None]
        y = pixel_centres(self.size.height, self.device)[:, None] - centre[:, 1, :, None, None]
        distance = _distance_outside(shape.view(-1, 1, 1, 1), x, y, radius.view(-1, 1, 1, 1))
        pixel = 2 / min(self.size.height, self.size.width)
        coverage = (0.5 - distance / pixel).clamp(0, 1)[:, None]
        contrast = (self.colours[colour] - self.background).view(-1, 3, 1, 1, 1)
        return 2 * (self.background.view(3, 1, 1, 1) + coverage * contrast) - 1


def _distance_outside(shape: Tensor, x: Tensor, y: Tensor, radius: Tensor) -> Tensor:
    circle = (x.square() + y.square()).sqrt() - radius
    square = torch.maximum(x.abs(), y.abs()) - 0.88 * radius
    triangle = torch.maximum((2 * x.abs() - y - 1.15 * radius) / 5**0.5, y - radius)
    return torch.where(shape == 0, circle, torch.where(shape == 1, square, triangle))
