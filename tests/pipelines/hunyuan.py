"""HunyuanVideo, its version 1.5, and Framepack."""

import diffusers
import torch

from tests.helpers import tiny_models
from tests.helpers.tiny_models import CHANNELS, random_text, text_mask
from tests.pipelines.case import FRAME, STEPS, VIDEO, Case, after, case, schedule
from tests.pipelines.parts import (
    SIZE,
    SMALL_VAE,
    assemble,
    euler,
    masked_prompts,
    modular,
    picture,
    prompts,
    siglip_encoder,
)


def _hunyuan(pipeline, model, shift=7.0, **components):
    vae = diffusers.AutoencoderKLHunyuanVideo(**SMALL_VAE)
    pipe = assemble(pipeline, transformer=model[0], vae=vae, scheduler=euler(shift=shift), **components)
    pooled = dict(pooled_prompt_embeds=torch.randn(1, 8), negative_pooled_prompt_embeds=torch.randn(1, 8))
    return pipe, SIZE | masked_prompts() | pooled


@case
def hunyuan():
    return Case(*_hunyuan(diffusers.HunyuanVideoPipeline, tiny_models.hunyuan()), schedule())


@case
def hunyuan_image():
    pipe, arguments = _hunyuan(diffusers.HunyuanVideoImageToVideoPipeline, tiny_models.hunyuan_image(), 17.0)
    return Case(pipe, arguments | dict(image=picture()), schedule(), after(1))


@case
def hunyuan_skyreels_image():
    model = tiny_models.hunyuan(in_channels=2 * CHANNELS)
    pipe, arguments = _hunyuan(diffusers.HunyuanSkyreelsImageToVideoPipeline, model)
    return Case(pipe, arguments | dict(image=picture()), schedule(calls=2))


@case
def framepack():
    """Two sections, of which the earlier is made last and follows the image in the result."""
    pipe, arguments = _hunyuan(diffusers.HunyuanVideoFramepackPipeline, tiny_models.framepack(), **siglip_encoder())
    arguments |= dict(image=picture(), num_frames=18, latent_window_size=3)
    # Two frames in full, 2 in patches of 2 x 4 x 4, and 16 in patches of 4 x 8 x 8.
    grid = VIDEO._replace(start=2 * FRAME + 1 * 2 * 3 + 4 * 1 * 2)
    return Case(pipe, arguments, 2 * schedule(grid), lambda latents: latents[0, :, 1:4])


def _hunyuan_15(**config):
    model = tiny_models.hunyuan_15_image(in_channels=2 * CHANNELS + 1, **config)[0]
    vae = diffusers.AutoencoderKLHunyuanVideo15(
        latent_channels=CHANNELS, block_out_channels=(32,) * 5, layers_per_block=1
    )
    guider = diffusers.ClassifierFreeGuidance(guidance_scale=6.0)
    text = prompts()
    for prefix, mask in zip(("", "negative_"), text_mask().long().split(1), strict=True):
        text |= {f"{prefix}prompt_embeds_2": random_text(1)}
        text |= {f"{prefix}prompt_embeds_mask": mask, f"{prefix}prompt_embeds_mask_2": mask}
    return dict(transformer=model, vae=vae, scheduler=euler(shift=5.0), guider=guider), text


@case
def hunyuan_15():
    parts, text = _hunyuan_15(task_type="t2v")
    return Case(assemble(diffusers.HunyuanVideo15Pipeline, **parts), SIZE | text, schedule(calls=2))


@case
def hunyuan_15_modular():
    parts, text = _hunyuan_15(task_type="t2v")
    return Case(modular(diffusers.HunyuanVideo15AutoBlocks(), **parts), SIZE | text, schedule(calls=2))


@case
def hunyuan_15_image():
    """The size follows from the image's shape and the transformer's `target_size`."""
    parts, text = _hunyuan_15(target_size=80)
    pipe = assemble(diffusers.HunyuanVideo15ImageToVideoPipeline, **parts, **siglip_encoder())
    return Case(pipe, text | dict(image=picture(), num_frames=9, num_inference_steps=STEPS), schedule(calls=2))
