"""What the engines' hosts share: the config, one transformer's variants, and the forward that is running."""

import functools
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn.backends import readiness
from vidattn.config.rules import load
from vidattn.config.saved import CONFIG, WEIGHTS, weights_beside
from vidattn.config.types import Config
from vidattn.core.context import Context, in_context
from vidattn.core.grid import Grid
from vidattn.core.latents import Latents
from vidattn.core.runs import Run, Step
from vidattn.ops.attention import Inputs
from vidattn.recording.state import at_site
from vidattn.schedule import AttentionSchedule, attend
from vidattn.variants.dense import Dense, is_sdpa
from vidattn.variants.registry import name_of

LOG = logging.getLogger("vidattn")


def read_config(source: str) -> Config:
    """Reads a preset, a file, or a folder that `vidattn.save` wrote."""
    saved = Path(source).expanduser() / CONFIG
    config = load(saved if saved.is_file() else source)
    if LOG.level == logging.NOTSET:  # The operator has asked for vidattn, and must see what it does.
        LOG.setLevel(logging.INFO)
    return config


@functools.cache
def say(message: str, level: int = logging.INFO) -> None:
    """Logs a message once in a process. It must not name a request or a size, as each message is kept."""
    LOG.log(level, "vidattn %s.", message)


class Model(NamedTuple):
    """A transformer in an engine."""

    name: str
    transformer: str  # Its name in a pipeline, such as "transformer_2".
    layers: int
    dim: int
    heads: int  # of all ranks together
    head_dim: int
    gives_hidden_states: bool  # whole, and with all the heads on this rank
    splits_branches: bool  # Guidance branches run on different ranks.


class Video(NamedTuple):
    """Where the video lies in the sequence of all ranks."""

    grid: Grid
    tokens: int | None = None  # Any after these are padding. None if only a call tells.


class Declined(Exception):
    """A model, a forward or a call is left to the engine. The message says why."""


class Host:
    """A config as built for one transformer. Building it raises all that can be known before a request."""

    def __init__(self, config: Config, engine: str, model: Model, device: torch.device) -> None:
        self.config, self.engine, self.model = config.for_transformer(model.transformer), engine, model
        self.schedule = AttentionSchedule(
            self.config,
            model.layers,
            dim=model.dim,
            heads=model.heads,
            head_dim=model.head_dim,
            transformer=model.transformer,
        )
        self.schedule.to(device).eval().requires_grad_(False)
        if self.schedule.state_dict() and weights_beside(config) is None:
            raise ValueError(
                f"this config has a variant with weights, but no {WEIGHTS} was saved with it. Load the weights in "
                "diffusers, and name the folder that vidattn.save then writes."
            )
        readers = [name_of(x) for x in self.schedule.modules() if getattr(x, "_takes_hidden_states", False)]
        if readers and not model.gives_hidden_states:
            raise ValueError(
                f"{readers[0]} takes hidden_states, which {engine} can give only for Wan, with no sequence or tensor "
                "parallelism. Use another variant."
            )
        self.takes_hidden_states = bool(readers)
        if not self.config.is_stock():
            readiness.check(device)

        types = " and ".join(dict.fromkeys(rule.type for rule in self.config.rules))
        say(
            f"runs {types} from {config.file} in the {model.layers} video self-attention layers of {model.name} "
            f"({model.transformer}). Cross-attention, and layers for text or audio alone, stay with {engine}"
        )
        if model.splits_branches and any(layer.shares for layer in self.schedule):
            say(
                "cannot share its choices between guidance branches on different ranks, so the video is further from "
                "the dense one. Give those GPUs to Ulysses instead",
                logging.WARNING,
            )

    def leave(self, what: str, why: object, level: int = logging.WARNING) -> None:
        leave(f"{what} of {self.model.name}", self.engine, why, level)

    def begin(self, run: Run | None, step: Step | None, latents: Latents, video: Video) -> None:
        """Makes a forward the current one of this thread, until `end_forward`."""
        if step is None and self.config.place_of("steps") is not None:
            raise Declined("their step is unknown, and the config selects by it")
        _CURRENT.forward = Forward(self, Context(run, step, latents), video)


def leave(what: str, engine: str, why: object, level: int = logging.WARNING) -> None:
    say(f"leaves {what} to {engine}, as {why}", level)


class Forward:
    """One forward of a transformer. Its latents tell whether it is a guidance branch of the last one."""

    def __init__(self, host: Host, context: Context, video: Video) -> None:
        self.host, self.context, self.video = host, context, video
        self.hidden_states: Tensor | None = None  # of the running layer, if a variant takes them

    def variant(self, layer: int, tokens: int) -> Any:
        """Returns what runs in a layer, or None for the engine's own attention. All ranks get the same answer."""
        schedule: Any = self.host.schedule[layer]
        variant = schedule.choose(self.context.step, size=(tokens, tokens)).otherwise
        if type(variant) is not Dense or variant.precision is not None:
            return variant
        self.host.leave("some calls", "the config makes them dense", logging.INFO)
        return None

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tokens: int,
        scale: float | None,
        stock: Callable[..., Tensor],
    ) -> Tensor:
        """Runs a layer's variant on a whole sequence `[B, S, H, D]`. Rows past `tokens` are padding, and give 0.

        `stock(q, k, v)` is the engine's attention on this rank alone, for a call that turns out to be faster there.
        """
        variant, grid, padding = self.variant(layer, tokens), self.video.grid, q.shape[1] - tokens
        q, k, v = q[:, :tokens], k[:, :tokens], v[:, :tokens]
        hidden_states, self.hidden_states = self.hidden_states, None
        if is_sdpa(variant, q, k, v) or variant._prefers_stock(Inputs(q, k, v, None), (grid, grid)):
            self.host.leave("some calls", "they are faster dense on this device", logging.INFO)
            out = stock(q, k, v)
        else:
            schedule: Any = self.host.schedule[layer]
            with in_context(self.context), at_site(schedule.site(layer, self.context.step)):
                out = attend(variant, q, k, v, hidden_states, grid=grid, scale=scale).to(v.dtype)
        return F.pad(out, (0, 0, 0, 0, 0, padding)) if padding else out.contiguous()


class _Current(threading.local):
    forward: Forward | None = None


_CURRENT = _Current()


def current_forward() -> Forward | None:
    return _CURRENT.forward


def end_forward(failed: bool) -> None:
    """Ends this thread's forward, if it has one."""
    forward, _CURRENT.forward = _CURRENT.forward, None
    if forward is not None:
        forward.context.close(failed)


def noting_hidden_states(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a projection, whose first argument is a layer's input `[B, S, dim]` or `[S, dim]`."""

    @torch.compiler.disable
    def wrapper(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (forward := current_forward()) is not None:
            forward.hidden_states = x.reshape(-1, *x.shape[-2:])
        return function(x, *args, **kwargs)

    return wrapper
