"""Keeps q, k and v of a few layers, steps and heads of a dense generation, for `vidattn bench`."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vidattn.comparing.meter import Meter
from vidattn.core.grid import Grid
from vidattn.core.runs import Step
from vidattn.diffusers.api import transformers_of
from vidattn.pipelines.forwards import applied, step_of
from vidattn.recording.samples import Sample

LAYERS, STEPS = 3, 2
MAX_BYTES = 2**30  # of all samples. Each has at least one head.


def spread(count: int, total: int) -> list[int]:
    """Returns the middles of `count` equal parts of `range(total)`, each once."""
    return sorted({(2 * part + 1) * total // (2 * count) for part in range(count)})


class Sampler:
    """Takes the first forward at each chosen step, which under guidance is the one with the prompt."""

    def __init__(self, pipe: Any, meter: Meter) -> None:
        self.samples: list[Sample] = []
        self._transformers, self._meter = transformers_of(pipe), meter
        self._step: Step | None = None
        self._parts_taken = 0
        self._wanted: set[int] = set()  # the layers that the running forward has yet to give

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """The pipeline must have the config `dense`."""
        with contextlib.ExitStack() as hooks:
            for model in self._transformers:
                hooks.enter_context(model.register_forward_pre_hook(self._before, with_kwargs=True))
                installation = applied(model)
                for layer in spread(LAYERS, installation.numbered):
                    (dense,) = installation.variants[installation.numbers.index(layer)].children()
                    hooks.enter_context(dense.register_forward_pre_hook(partial(self._take, layer), with_kwargs=True))
            yield

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        step = self._step = step_of(model, args, kwargs)
        reached = 1 if step is None else sum(step.number >= chosen for chosen in spread(STEPS, step.total))
        self._wanted = set(range(applied(model).numbered)) if reached > self._parts_taken else set()
        self._parts_taken = max(self._parts_taken, reached)

    def _take(self, layer: int, _: nn.Module, tensors: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        if layer not in self._wanted:
            return
        self._wanted.remove(layer)
        with self._meter.paused():
            (q, k, v), grid = (x[-1:] for x in tensors), options["grid"]  # In a batch, the prompt's branch is last.
            if options.get("key_mask") is not None or options.get("key_grid") is not None:
                # The file has no place for a mask or a second grid, so only the queries' own frames are kept.
                keys = options.get("key_grid") or grid
                q = q[:, grid.start :][:, : grid.tokens]
                k, v = (x[:, : keys.start + keys.tokens][:, -grid.tokens :] for x in (k, v))
                grid = Grid(*grid[:3])
            step, steps = self._step or (None, None)
            self.samples.append(Sample(*_some_heads(q, k, v), grid, layer, step, steps, options.get("scale")))


def _some_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copies as many heads to the CPU as one sample has room for. Each gets the keys and values of its group."""
    heads, size = q.shape[2], sum(x[:, :, 0].nbytes for x in (q, k, v))
    chosen = spread(max(1, min(heads, MAX_BYTES // (LAYERS * STEPS * size))), heads)
    q, k, v = (torch.stack([x[:, :, head * x.shape[2] // heads].cpu() for head in chosen], 2) for x in (q, k, v))
    return q, k, v
