"""A config built for one transformer. It decides what each layer does in a forward."""

import contextlib
import functools
import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from vidattn.backends import readiness
from vidattn.config.types import FIRST_STEP, Config
from vidattn.core.context import Context
from vidattn.core.grid import Grid, as_grid
from vidattn.core.runs import Step
from vidattn.core.shapes import as_shape
from vidattn.core.torch_internals import outside_transforms
from vidattn.diffusers import kernels
from vidattn.diffusers.forward.backend import is_plain_dense, on_chosen_backend
from vidattn.diffusers.forward.state import Forward, LayerState
from vidattn.diffusers.models import nabla
from vidattn.diffusers.models.families import FAMILIES, attention_layers, family_of
from vidattn.diffusers.models.latents import latents_of
from vidattn.diffusers.models.layers import has_processor
from vidattn.diffusers.models.quirks import NO_QUIRKS, Quirks
from vidattn.diffusers.ranks import ContextParallel, context_parallel_of
from vidattn.diffusers.steps.tracker import NoScheduler, Progress, StepTracker, UnknownStep
from vidattn.diffusers.weights.variants import device_of, variants_for
from vidattn.recording import is_measuring, is_open
from vidattn.recording.entries import Site
from vidattn.schedule import Choice, LayerSchedule, position_at, position_names

_PLAIN_QUIRKS = NO_QUIRKS, Quirks(video_last=True)


class Installation:
    """A config in one transformer. Building it changes nothing and is all that can fail; `Hooks` puts it in place.

    It holds no reference to the model, so it forms no cycle that would keep the weights alive.
    `layers` and `variants` cover every attention module: the `numbered` layers, then the family's extra ones.
    """

    def __init__(self, model: Any, config: Config, pipeline: object | None, previous: "Installation | None") -> None:
        self.family, layers = family_of(model), attention_layers(model)
        self.numbers, self.layers = [number for number, _ in layers], [layer for _, layer in layers]
        self.config, self.numbered, self.quirks = config, len(set(self.numbers)), FAMILIES[self.family].quirks
        by_number = config.by_layer(self.numbered, type(model).__name__)
        self.variants = [variants_for(layer, by_number[n]) for layer, n in zip(self.layers, self.numbers, strict=True)]
        rules = [rule for own in self.variants for rule in own.rules]
        self.settings = len({rule.identity() for rule in rules})
        self.step_rule = next((rule for rule in rules if rule.steps is not None), None)
        self.shares, self.reuses = any(own.shares for own in self.variants), any(own.reuses for own in self.variants)
        self.position_names = position_names(variant for own in self.variants for variant in own.children())
        splits = any(getattr(variant, "split_context", False) for own in self.variants for variant in own.children())
        self.find_parts = FAMILIES[self.family].context_parts if splits else None
        self.has_warned = False
        # A size rule's plain `dense` then needs no interception.
        self.may_run_as_stock = self.quirks in _PLAIN_QUIRKS and all(map(has_processor, self.layers))
        parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        self.parameters = [parameter.name for parameter in parameters]
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self.tracker: StepTracker = StepTracker(model, pipeline, previous.tracker if previous else None)
        self._context_parallel(model)  # For its refusals.
        self.may_launch = kernels.may_launch(self.variants)
        kernels.check_at_apply(self.variants, device_of(self.layers[0]))

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns a forward's arguments by name, with the defaults."""
        return self.defaults | dict(zip(self.parameters, args, strict=False)) | kwargs

    def progress(self, model: nn.Module, inputs: dict[str, Any]) -> Progress | None:
        """Finds the step and the run of a forward, if the config needs them or a recording measures."""
        if self.step_rule is None and not self.reuses:
            if self.shares or self.position_names or is_measuring():
                with contextlib.suppress(KeyError, UnknownStep):
                    return self.read_progress(inputs)
            return None
        try:
            return self.read_progress(inputs)
        except KeyError as error:
            raise self._missing(model, error) from None
        except UnknownStep as why:
            if self.step_rule is None:
                message = f"reuse has no effect, as vidattn cannot tell one video from the next. {why.remedy}"
                warnings.warn(message, stacklevel=1)
                return None
            self._context_parallel(model)  # Its refusals come first, as setting the step would not lift them.
            if isinstance(why, NoScheduler) and self.config.is_safe_as_first_step():
                self._warn_of_first_step()
                return Progress(FIRST_STEP, None)
            place = self.step_rule.place.parent / "steps"
            raise place.error(f"the step is unknown, because {why}. {why.remedy}") from None

    def _warn_of_first_step(self) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(
                "this pipeline has no scheduler to tell the step, so every step keeps as many keys as the first. For "
                "the full speed, call vidattn.set_step(model, step, total) before each step.",
                stacklevel=1,
            )

    def read_progress(self, inputs: dict[str, Any]) -> Progress:
        """Returns the step and the run of a forward, or raises `UnknownStep`."""
        with outside_transforms():
            return self.tracker.read(FAMILIES[self.family].timestep, inputs, self._outcome)

    def _outcome(self, progress: Progress) -> object:
        return self.decision(progress), self.reuses and progress.run

    def decision(self, progress: Progress | None) -> object:
        """Returns all that the step decides: the variants, and the numbers that they are told."""
        position = position_at(None, progress and progress.step)
        return self.choose(progress), tuple(getattr(position, name) for name in self.position_names)

    def choose(self, progress: Progress | None) -> tuple[Choice, ...]:
        """Returns what each layer runs at a step."""
        return tuple(own.choose(progress and progress.step) for own in self.variants)

    def decide(self, model: Any, inputs: dict[str, Any], progress: Progress | None, step_known: bool) -> Forward:
        """Decides what each layer does in a forward. Without `step_known`, only the step's variants are certain."""
        parallel = self._context_parallel(model)  # Looked up each time, because it may be enabled after `apply`.
        grid, choices = self._grid(model, inputs), self.choose(progress)
        if self.quirks.nabla and (params := inputs.get(nabla.ARGUMENT)) is not None:
            choices = nabla.on_own_attention(choices, params, grid)
        tensors = (x for x in (inputs.get("hidden_states"), *inputs.values()) if isinstance(x, Tensor))
        device = next((x.device for x in tensors), torch.device("cpu"))
        shape, fuses = as_shape(grid, device), self.config.fuse_norm_rope and readiness.fault(device) is None
        if self.may_launch:  # The model may have moved since `apply`, and only now is the video's size known.
            choices = kernels.runnable(choices, self.variants, grid.tokens, device)
        causal_frames = 1 if self.quirks.causal_frames is None else model.config[self.quirks.causal_frames]
        if parallel is None or parallel.ring is None:  # A ring needs LSEs, which only our kernels give.
            choices = tuple(map(on_chosen_backend, choices, self.layers))
        # On a short video the host is the limit, so intercepting calls that nothing needs to see would slow the run.
        unseen = self.may_run_as_stock and parallel is None and not torch.is_grad_enabled() and not is_open()
        parts = as_shape(self.find_parts(inputs, grid), device) if self.find_parts else None
        tokens, states, step = grid.tokens, {}, progress and progress.step
        for layer, number, choice in zip(self.layers, self.numbers, choices, strict=True):
            stock_below = _stock_below(choice, tokens) if unseen else 0
            names = self.position_names and position_names(choice.variants())
            position = position_at(number, step).as_shape(names, device) if names else None
            states[layer] = LayerState(choice, shape, causal_frames, parallel, stock_below, fuses, position, parts)
        site = functools.partial(_site, self.variants, self.numbers, step, step_known and step != FIRST_STEP)
        latents = (
            latents_of(inputs, FAMILIES[self.family].timestep, progress and progress.turn) if self.shares else None
        )
        context = Context(progress and progress.run, step, latents, by_sample=self.quirks.by_sample)
        return Forward(states, self.quirks, context, self.settings, site)

    def _context_parallel(self, model: nn.Module) -> ContextParallel | None:
        return context_parallel_of(model, self.family, (variant for own in self.variants for variant in own.children()))

    def _grid(self, model: nn.Module, inputs: dict[str, Any]) -> Grid:
        try:
            found = FAMILIES[self.family].grid(model, inputs)
        except KeyError as error:
            raise self._missing(model, error) from None
        # The variants check it against the sequence, whose length only they see.
        return as_grid(f"the grid of {type(model).__name__}", found, sys.maxsize)

    def _missing(self, model: nn.Module, error: KeyError) -> Exception:
        """Returns an error that names the forward's missing argument, if `error` is about one."""
        if error.args and error.args[0] in self.parameters:
            return TypeError(f"{type(model).__name__} was called without {error.args[0]}")
        return error


def _stock_below(choice: Choice, video_tokens: int) -> int:
    """Returns the length below which the strongest size rules give plain SDPA, or 0 if they cannot for this video."""
    limit = 0
    for size, variant in choice.by_size:
        above, below = size.as_lengths()
        if above is not None or below is None or not is_plain_dense(variant):
            break
        limit = max(limit, below)
    return limit if video_tokens < limit else 0


def _site(variants: list[LayerSchedule], numbers: list[int], step: Step | None, known: bool, position: int) -> Site:
    """Returns a layer's site, which names the step only if it is `known`."""
    site = variants[position].site(numbers[position], step)
    return site if known else site._replace(step=None)
