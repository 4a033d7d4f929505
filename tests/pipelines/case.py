"""A toy pipeline with its arguments, and what its transformer should see."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch

from tests.helpers.tiny_models import GRID
from vidattn import Grid

STEPS = 4
VIDEO = Grid(*GRID)
FRAME = VIDEO.height * VIDEO.width


class Forward(NamedTuple):
    """One call of a transformer. `step` and `total` are None where the pipeline has no scheduler to tell them."""

    grid: Grid
    step: int | None
    total: int | None


def schedule(grid=VIDEO, calls=1, total=STEPS, steps=None):
    """Lists the forwards of one schedule: `calls` for each of `steps`, which are all by default."""
    return [Forward(grid, step, total) for step in steps or range(total) for _ in range(calls)]


class Case(NamedTuple):
    """A pipeline, the arguments of its call, and the forwards that the call makes, in order.

    `traced` is the index of the last forward that reaches the result. `part` takes the result to the latents
    `[C, F, H, W]` of that forward's video, less any leading frames that the pipeline does not take from it.
    """

    pipe: Any
    arguments: dict[str, Any]
    forwards: list[Forward]
    part: Callable[[torch.Tensor], torch.Tensor] = lambda latents: latents[0]
    traced: int = -1

    def generate(self, **changes):
        """Calls the pipeline and returns its video's latents, which are the same each time."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Some pipelines sample from their VAE without the generator.
            result = self.pipe(**self.arguments | changes, generator=torch.Generator().manual_seed(0))
        result = result if isinstance(self.pipe, diffusers.ModularPipeline) else result[0]
        return result[-1] if isinstance(result, list) else result

    def transformers(self):
        parts = (getattr(self.pipe, name, None) for name in ("transformer", "transformer_2", "transformer_ref"))
        return [part for part in parts if part is not None]


def after(frames):
    """Returns a `part` that leaves out the first `frames` of latents `[B, C, F, H, W]`."""
    return lambda latents: latents[0, :, frames:]


WHOLE = after(0)

CASES: dict[str, Callable[[], Case]] = {}


def case(build):
    """Adds a builder to `CASES`. It leaves the global generator alone."""

    @functools.wraps(build)
    def seeded():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            built = build()
        for component in built.pipe.components.values():
            if isinstance(component, torch.nn.Module):
                component.cpu().eval()
        built.pipe.set_progress_bar_config(disable=True)
        if isinstance(built.pipe, diffusers.ModularPipeline):
            return built._replace(arguments=dict(output="latents") | built.arguments)
        return built._replace(arguments=dict(output_type="latent") | built.arguments)

    CASES[build.__name__] = seeded
    return seeded
