"""Record what a pipeline's transformers take and give under dense attention."""

import random
from functools import partial
from typing import Any, TypedDict

import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from vidattn.diffusers.api import apply, remove
from vidattn.pipelines.clips import seeded_call
from vidattn.pipelines.forwards import named_transformers, step_of

SAMPLES_KEPT = 16  # of each transformer's forwards in one generation


class Sample(TypedDict):
    """One forward of the teacher. `step` is the denoising step and their total, if a scheduler tells them."""

    transformer: str
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: list[Tensor]
    step: tuple[int, int] | None


def predictions(output: Any) -> list[Tensor]:
    """Return the floating-point tensors in a transformer's output: the video, and any sound."""
    return [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]


def record(pipe: DiffusionPipeline, call: dict[str, Any], seed: int) -> list[Sample]:
    """Generate once with dense attention, and return a random choice of each transformer's forwards."""
    models, choice = named_transformers(pipe), random.Random(seed)
    kept: dict[str, list[Sample]] = {name: [] for name in models}
    seen = dict.fromkeys(models, 0)
    running: list[Sample] = []

    def before(name: str, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Reservoir sampling, as only the pipeline knows how many forwards it will make.
        seen[name] += 1
        if (slot := len(kept[name]) if seen[name] <= SAMPLES_KEPT else choice.randrange(seen[name])) < SAMPLES_KEPT:
            inputs = tree_map(_stored, (args, kwargs))
            step = step_of(model, args, kwargs)  # It is stored as a plain tuple, which loads without pickle's risks.
            running.append(Sample(transformer=name, inputs=inputs, outputs=[], step=step and (step[0], step[1])))
            kept[name][slot : slot + 1] = running

    def after(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if running:
            running.pop()["outputs"] = [_stored(x) for x in predictions(output)]

    apply(pipe, "dense")  # It computes what stock does, and follows the scheduler.
    hooks = [model.register_forward_pre_hook(partial(before, name), with_kwargs=True) for name, model in models.items()]
    hooks += [model.register_forward_hook(after) for model in models.values()]
    try:
        seeded_call(pipe, call, seed)
    finally:
        for hook in hooks:
            hook.remove()
        remove(pipe)
    samples = [sample for own in kept.values() for sample in own]
    if not all(x.isfinite().all() for sample in samples for x in sample["outputs"]):
        raise ValueError("the model's output is not finite even with dense attention, so it cannot be the teacher")
    return samples


def _stored(value: Any) -> Any:
    """Return a copy on the CPU, as pipelines change their tensors in place."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if value is None or type(value) in (bool, int, float, str, torch.Size, torch.dtype):
        return value
    raise ValueError(f"the pipeline passes its transformer a {type(value).__name__}, which cannot be stored")
