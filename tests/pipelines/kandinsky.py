"""Kandinsky 5, 6 and S2V, whose latents have their channels last."""

import diffusers
import torch

from tests.helpers import tiny_models
from tests.helpers.tiny_models import CHANNELS, TEXT, random_text
from tests.pipelines.case import FRAME, STEPS, VIDEO, Case, case, schedule
from tests.pipelines.parts import AREA, SIZE, SMALL_VAE, assemble, euler, modular, picture, prompts

GUIDED = schedule(calls=2)


def _parts(model, scheduler=None):
    vae = diffusers.AutoencoderKLHunyuanVideo(**SMALL_VAE)
    return dict(transformer=model[0], vae=vae, scheduler=scheduler or euler(shift=5.0))


def _kandinsky_5(pipeline, visual_cond=True, **components):
    text = {}
    for prefix in ("", "negative_"):
        text |= {f"{prefix}prompt_embeds_qwen": random_text(1), f"{prefix}prompt_embeds_clip": torch.randn(1, 8)}
        text |= {f"{prefix}prompt_cu_seqlens": torch.tensor([0, TEXT])}
    return assemble(pipeline, **_parts(tiny_models.kandinsky_5(visual_cond=visual_cond)) | components), SIZE | text


@case
def kandinsky_5():
    return Case(*_kandinsky_5(diffusers.Kandinsky5T2VPipeline), GUIDED, lambda latents: latents[0].movedim(-1, 0))


@case
def kandinsky_5_image():
    """The pipeline rescales the first four latent frames by the statistics of the next ones, so it needs more."""
    pipe, arguments = _kandinsky_5(diffusers.Kandinsky5I2VPipeline)
    arguments |= dict(image=picture(), num_frames=21)
    forwards = schedule(VIDEO._replace(frames=6), calls=2)
    return Case(pipe, arguments, forwards, lambda latents: latents[0, 4:].movedim(-1, 0))


def _kandinsky_5_still(pipeline, visual_cond, **inputs):
    vae = diffusers.AutoencoderKL(
        **SMALL_VAE, down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4
    )
    pipe, arguments = _kandinsky_5(pipeline, visual_cond, vae=vae)
    pipe.resolutions = [(AREA["width"], AREA["height"])]  # It rounds any size to one of these.
    del arguments["num_frames"]
    forwards = schedule(VIDEO._replace(frames=1), calls=2)
    return Case(pipe, arguments | inputs, forwards, lambda latents: latents[0].movedim(-1, 0))


@case
def kandinsky_5_still():
    return _kandinsky_5_still(diffusers.Kandinsky5T2IPipeline, False)


@case
def kandinsky_5_edit():
    return _kandinsky_5_still(diffusers.Kandinsky5I2IPipeline, True, image=picture())


def _pooled():
    return dict(pooled_prompt_embeds=torch.randn(1, 8), negative_pooled_prompt_embeds=torch.randn(1, 8))


def _kandinsky_6():
    """The audio is stepped by a copy of the scheduler."""
    audio_vae = diffusers.MMAudioVAE(mel_bins=8, latent_channels=20, hidden_channels=8, layers_per_block=1)
    vocoder = diffusers.MMAudioVocoder(
        num_mels=8, upsample_initial_channel=4, upsample_rates=(2,), upsample_kernel_sizes=(4,)
    )
    parts = _parts(tiny_models.kandinsky_6(visual_cond=True))
    pipe = assemble(diffusers.Kandinsky6TI2VAPipeline, **parts, audio_vae=audio_vae, vocoder=vocoder)
    return pipe, SIZE | prompts() | _pooled()


@case
def kandinsky_6():
    return Case(*_kandinsky_6(), GUIDED)


@case
def kandinsky_6_image():
    """The image is a frame after the video."""
    pipe, arguments = _kandinsky_6()
    return Case(pipe, arguments | dict(image=picture()), GUIDED)


def _kandinsky_s2v(blocks, steps, calls, scheduler=None, **config):
    """Two chunks, each after three memories and the image."""
    pipe = modular(blocks, **_parts(tiny_models.kandinsky_s2v(frame_buckets=(1, 2, 4), **config), scheduler))
    text = {name: embeddings[0] for name, embeddings in prompts().items()} | _pooled()
    chunks = dict(audio_embeds=torch.randn(28, 8), num_chunks=2, num_latent_frames=7, output="latent_chunks")
    arguments = AREA | text | chunks | dict(image=picture(), num_inference_steps=steps)
    # One frame in full, 2 in patches of 2 x 4 x 4, and 4 in whole patches of 4 x 8 x 8.
    grid = VIDEO._replace(frames=7, start=FRAME + 2 * 3 + 1 * 1 + FRAME)
    return Case(pipe, arguments, 2 * schedule(grid, calls), lambda latents: latents.movedim(-1, 0))


@case
def kandinsky_s2v():
    """`num_inference_steps` counts the final noise level too."""
    return _kandinsky_s2v(diffusers.KandinskyS2VAutoBlocks(), STEPS + 1, 2)


@case
def kandinsky_s2v_distilled():
    """The model predicts the video at two points of each step."""
    scheduler = diffusers.PiflowScheduler(n_grid=2)
    return _kandinsky_s2v(diffusers.KandinskyS2VDistilledAutoBlocks(), STEPS, 1, scheduler, out_visual_dim=2 * CHANNELS)
