"""Allegro, EasyAnimate, Mochi, Motif-Video and PAN2."""

import diffusers
import torch

from tests.helpers import tiny_models
from tests.helpers.tiny_models import CHANNELS, TEXT
from tests.pipelines.case import VIDEO, Case, after, case, schedule
from tests.pipelines.parts import (
    SIZE,
    SMALL_VAE,
    assemble,
    euler,
    masked_prompts,
    modular,
    picture,
    prompts,
    wan_22_vae,
    wan_vae,
)

GUIDED = schedule(calls=2)


@case
def allegro():
    scheduler = diffusers.EulerAncestralDiscreteScheduler()
    pipe = assemble(diffusers.AllegroPipeline, transformer=tiny_models.allegro()[0], scheduler=scheduler)
    return Case(pipe, SIZE | masked_prompts() | dict(negative_prompt=None), schedule())


def _easyanimate(pipeline, in_channels, **inputs):
    model = tiny_models.easyanimate(in_channels=in_channels, text_embed_dim_t5=None)[0]
    vae = diffusers.AutoencoderKLMagvit(**SMALL_VAE)
    vae.register_to_config(cache_mag_vae=True)  # Inpainting reads this key, which the class does not declare.
    pipe = assemble(pipeline, transformer=model, vae=vae, scheduler=euler())
    return Case(pipe, SIZE | masked_prompts() | inputs, schedule(VIDEO._replace(start=TEXT)))


@case
def easyanimate():
    return _easyanimate(diffusers.EasyAnimatePipeline, CHANNELS)


@case
def easyanimate_inpaint():
    video, mask = torch.rand(1, 3, 9, 64, 96), torch.full((1, 1, 9, 64, 96), 255.0)
    mask[:, :, 0] = 0
    return _easyanimate(diffusers.EasyAnimateInpaintPipeline, 2 * CHANNELS + 1, video=video, mask_video=mask)


@case
def mochi():
    """Its timesteps run upward."""
    pipe = assemble(diffusers.MochiPipeline, transformer=tiny_models.mochi()[0], scheduler=euler(invert_sigmas=True))
    return Case(pipe, SIZE | masked_prompts(torch.bool) | dict(num_frames=13), schedule())


def _motif(pipeline):
    """The last of three layers is a decoder layer."""
    model = tiny_models.motif(in_channels=2 * CHANNELS + 1, num_single_layers=2, num_decoder_layers=1)[0]
    parts = dict(vae=wan_vae(), scheduler=euler(use_dynamic_shifting=True), guider=diffusers.ClassifierFreeGuidance())
    return assemble(pipeline, transformer=model, **parts), SIZE | masked_prompts() | dict(prompt=None)


@case
def motif():
    return Case(*_motif(diffusers.MotifVideoPipeline), GUIDED)


@case
def motif_image():
    pipe, arguments = _motif(diffusers.MotifVideoImage2VideoPipeline)
    return Case(pipe, arguments | dict(image=picture()), GUIDED)


def _pan2():
    model = tiny_models.pan2(in_channels=2 * CHANNELS + 1)[0]
    pipe = modular(diffusers.PAN2Blocks(), transformer=model, vae=wan_22_vae(), scheduler=euler(shift=7.0))
    return pipe, SIZE | prompts() | dict(height=128, width=192)


@case
def pan2():
    return Case(*_pan2(), GUIDED)


@case
def pan2_image():
    pipe, arguments = _pan2()
    return Case(pipe, arguments | dict(image=picture()), GUIDED, after(1))
