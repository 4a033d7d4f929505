"""Diffusers' pipelines around the toy transformers of `tiny_models`."""

import contextlib
import copy
import functools

import diffusers
import torch

from tests.helpers.oracle import ANYWHERE
from tests.helpers.tiny_models import (
    CHANNELS,
    cogvideox,
    cogvideox_15,
    hunyuan,
    ltx,
    mochi,
    random_text,
    skyreels,
    text_mask,
    to_device,
    wan,
    wan_image,
    wan_vace,
)

PIPELINES = {}  # name -> function that returns (pipeline, arguments)


def _pipeline(build):
    """Four steps on GRID, with no text encoder and no decoding."""

    @functools.wraps(build)
    def seeded():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            pipe, arguments = build()
            shared = dict(prompt_embeds=random_text(1), negative_prompt_embeds=random_text(1), num_inference_steps=4)
        pipe.set_progress_bar_config(disable=True)
        return pipe.to(ANYWHERE), to_device(shared | dict(output_type="latent") | arguments)

    PIPELINES[build.__name__.removesuffix("_pipeline")] = seeded
    return seeded


def generate(pipe, arguments, **changes):
    """The same latents on every call."""
    return pipe(**arguments | changes, generator=torch.Generator().manual_seed(0)).frames


def cancel(pipe, arguments, after_step):
    """Starts a generation and stops it between two steps, as a server does when its client leaves."""

    def stop(_, step, *__):
        if step == after_step:
            raise InterruptedError
        return {}

    with contextlib.suppress(InterruptedError):
        generate(pipe, arguments, callback_on_step_end=stop)


def for_request(pipe):
    """Copies a pipeline as servers do for each request: the same models, and a scheduler of its own."""
    twin = copy.copy(pipe)
    twin.scheduler = copy.deepcopy(pipe.scheduler)
    return twin


_NO_TEXT = dict(tokenizer=None, text_encoder=None)
_PIXELS = dict(num_frames=9, height=64, width=96)


def _wan_parts():
    vae = diffusers.AutoencoderKLWan(
        base_dim=4,
        z_dim=CHANNELS,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return dict(**_NO_TEXT, vae=vae.eval(), scheduler=scheduler)


@_pipeline
def wan_pipeline():
    return diffusers.WanPipeline(**_wan_parts(), transformer=wan()[0]), _PIXELS


@_pipeline
def wan_22_pipeline():
    """Each transformer takes two of the steps."""
    pipe = diffusers.WanPipeline(**_wan_parts(), transformer=wan()[0], transformer_2=wan()[0], boundary_ratio=0.875)
    return pipe, _PIXELS


@_pipeline
def wan_image_pipeline():
    model = wan_image(in_channels=2 * CHANNELS + 4)[0]
    pipe = diffusers.WanImageToVideoPipeline(**_wan_parts(), transformer=model)
    # The image encoder is the one part that these tests do without.
    pipe.encode_image = lambda image, device: torch.ones(1, 3, 8, device=device)
    text = dict(prompt_embeds=random_text(1, 512), negative_prompt_embeds=random_text(1, 512))
    return pipe, _PIXELS | text | dict(image=torch.rand(1, 3, 64, 96))


@_pipeline
def wan_ti2v_pipeline():
    pipe = diffusers.WanImageToVideoPipeline(**_wan_parts(), transformer=wan()[0], expand_timesteps=True)
    return pipe, _PIXELS | dict(image=torch.rand(1, 3, 64, 96))


@_pipeline
def wan_vace_pipeline():
    model = wan_vace(vace_in_channels=2 * CHANNELS + 64)[0]
    return diffusers.WanVACEPipeline(**_wan_parts(), transformer=model), _PIXELS


@_pipeline
def skyreels_pipeline():
    return diffusers.SkyReelsV2Pipeline(**_wan_parts(), transformer=skyreels()[0]), _PIXELS


@_pipeline
def skyreels_forcing_pipeline():
    """Each frame has a scheduler of its own, and the pipeline's never takes a step."""
    pipe = diffusers.SkyReelsV2DiffusionForcingPipeline(**_wan_parts(), transformer=skyreels()[0])
    return pipe, _PIXELS | dict(prompt=None, base_num_frames=9)


@_pipeline
def wan_video_pipeline():
    """Runs the last four steps of eight."""
    pipe = diffusers.WanVideoToVideoPipeline(**_wan_parts(), transformer=wan()[0])
    return pipe, dict(video=torch.rand(1, 9, 3, 64, 96), height=64, width=96, num_inference_steps=8, strength=0.5)


def _masks(dtype=torch.long):
    mask = text_mask().to(dtype)
    return dict(prompt_attention_mask=mask[:1], negative_prompt_attention_mask=mask[1:])


def _flow(model, **scheduler):
    return dict(**_NO_TEXT, transformer=model()[0], scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**scheduler))


@_pipeline
def hunyuan_pipeline():
    pipe = diffusers.HunyuanVideoPipeline(**_flow(hunyuan), vae=None, text_encoder_2=None, tokenizer_2=None)
    return pipe, _PIXELS | _masks() | dict(pooled_prompt_embeds=torch.randn(1, 8))


@_pipeline
def cogvideox_pipeline():
    scheduler = diffusers.CogVideoXDDIMScheduler(timestep_spacing="trailing")
    return diffusers.CogVideoXPipeline(**_NO_TEXT, vae=None, transformer=cogvideox()[0], scheduler=scheduler), _PIXELS


@_pipeline
def cogvideox_15_pipeline():
    """Five latent frames, which the pipeline pads to three patches of two."""
    scheduler = diffusers.CogVideoXDPMScheduler(timestep_spacing="trailing", prediction_type="v_prediction")
    pipe = diffusers.CogVideoXPipeline(**_NO_TEXT, vae=None, transformer=cogvideox_15()[0], scheduler=scheduler)
    return pipe, _PIXELS | dict(num_frames=17)


@_pipeline
def mochi_pipeline():
    pipe = diffusers.MochiPipeline(**_flow(mochi, invert_sigmas=True), vae=None)
    return pipe, _PIXELS | _masks(torch.bool) | dict(num_frames=13)


def _ltx(pipeline):
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=CHANNELS,
        block_out_channels=(4, 4, 4, 4),
        decoder_block_out_channels=(4, 4, 4, 4),
        layers_per_block=(1, 1, 1, 1, 1),
        decoder_layers_per_block=(1, 1, 1, 1, 1),
    )
    return pipeline(**_flow(ltx), vae=vae.eval()), _masks() | dict(num_frames=17, height=128, width=192)


@_pipeline
def ltx_pipeline():
    return _ltx(diffusers.LTXPipeline)


@_pipeline
def ltx_image_pipeline():
    pipe, arguments = _ltx(diffusers.LTXImageToVideoPipeline)
    return pipe, arguments | dict(image=torch.rand(1, 3, 128, 192))


@_pipeline
def ltx_condition_pipeline():
    """The first image goes into the video. The other two become frames in front of it."""
    pipe, arguments = _ltx(diffusers.LTXConditionPipeline)
    images = [torch.rand(1, 3, 128, 192) for _ in range(3)]
    return pipe, arguments | dict(image=images, video=[None] * 3, frame_index=[0, 8, 16], strength=[1.0] * 3)
