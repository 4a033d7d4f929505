"""A pipeline's transformers, and the denoising step of their forwards."""

from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from vidattn.config.types import TRANSFORMERS
from vidattn.core.runs import Step
from vidattn.diffusers.forward.hooks import installation_of
from vidattn.diffusers.installation import Installation
from vidattn.diffusers.steps.tracker import UnknownStep


def named_transformers(pipe: DiffusionPipeline) -> dict[str, Any]:
    return {name: model for name in TRANSFORMERS if (model := getattr(pipe, name, None)) is not None}


def applied(model: nn.Module) -> Installation:
    """Returns the installation of a transformer that has a config."""
    installation = installation_of(model)
    assert installation is not None
    return installation


def step_of(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    """Returns the step of a forward of a transformer that has a config, if a scheduler tells it."""
    installation = applied(model)
    try:
        return installation.read_progress(installation.inputs(args, kwargs)).step
    except UnknownStep:
        return None
