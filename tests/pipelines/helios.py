"""Helios, which makes a video in chunks, each after a compressed history."""

import diffusers

from tests.helpers import tiny_models
from tests.pipelines.case import Case, after, case, schedule
from tests.pipelines.parts import assemble, modular, prompts, wan_vae
from vidattn import Grid

# Two chunks of 3 x 4 x 8 tokens.
_CHUNKS = dict(height=64, width=128, num_frames=18, num_latent_frames_per_chunk=3)
# The first and the latest frame in full, 2 frames in patches of 2 x 4 x 4, and 16 in patches of 4 x 8 x 8.
_HISTORY = 2 * 4 * 8 + 1 * 2 * 4 + 4 * 1 * 2
_STAGES = [Grid(3, 1, 2, _HISTORY), Grid(3, 2, 4, _HISTORY), Grid(3, 4, 8, _HISTORY)]
_STEPS = [2, 3, 4]
# At the default gamma of 1/3 the covariance of the pyramid's noise is singular, and rounding decides if it factorises.
_PYRAMID = dict(use_dynamic_shifting=True, gamma=0.33)


def _parts(scheduler):
    return dict(transformer=tiny_models.helios()[0], vae=wan_vae(), scheduler=scheduler)


def _pyramid(calls, steps=_STEPS):
    return [each for grid, total in zip(_STAGES, steps, strict=True) for each in schedule(grid, calls, total)]


@case
def helios():
    scheduler = diffusers.HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)
    pipe = assemble(diffusers.HeliosPipeline, **_parts(scheduler))
    return Case(pipe, _CHUNKS | prompts() | dict(num_inference_steps=4), 2 * schedule(_STAGES[-1], calls=2), after(3))


@case
def helios_pyramid():
    """Each stage of each chunk has a schedule and a grid of its own."""
    pipe = assemble(diffusers.HeliosPyramidPipeline, **_parts(diffusers.HeliosScheduler(**_PYRAMID)))
    return Case(pipe, _CHUNKS | prompts() | dict(pyramid_num_inference_steps_list=_STEPS), 2 * _pyramid(2), after(3))


@case
def helios_distilled():
    """With `is_amplify_first_chunk`, the first chunk takes twice the steps. The scheduler keeps no index."""
    scheduler = diffusers.HeliosDMDScheduler(**_PYRAMID)
    pipe = assemble(diffusers.HeliosPyramidPipeline, **_parts(scheduler), is_distilled=True)
    arguments = _CHUNKS | prompts() | dict(pyramid_num_inference_steps_list=[1, 2, 2], is_amplify_first_chunk=True)
    return Case(pipe, arguments, _pyramid(2, [2, 4, 4]) + _pyramid(2, [1, 2, 2]), after(3))


@case
def helios_distilled_modular():
    parts = _parts(diffusers.HeliosDMDScheduler(**_PYRAMID))
    pipe = modular(diffusers.HeliosPyramidDistilledAutoBlocks(), **parts)
    arguments = _CHUNKS | prompts() | dict(pyramid_num_inference_steps_list=[1, 2, 2], output="latent_chunks")
    return Case(pipe, arguments, _pyramid(1, [2, 4, 4]) + _pyramid(1, [1, 2, 2]))


@case
def helios_modular():
    scheduler = diffusers.HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)
    arguments = _CHUNKS | prompts() | dict(num_inference_steps=4, output="latent_chunks")
    return Case(
        modular(diffusers.HeliosAutoBlocks(), **_parts(scheduler)), arguments, 2 * schedule(_STAGES[-1], calls=2)
    )


@case
def helios_pyramid_modular():
    pipe = modular(diffusers.HeliosPyramidAutoBlocks(), **_parts(diffusers.HeliosScheduler(**_PYRAMID)))
    arguments = _CHUNKS | prompts() | dict(pyramid_num_inference_steps_list=_STEPS, output="latent_chunks")
    return Case(pipe, arguments, 2 * _pyramid(2))
