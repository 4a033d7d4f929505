"""CogVideoX and ConsisID, whose text comes before the video."""

import diffusers
import torch
from diffusers.pipelines.consisid.pipeline_consisid import ConsisIDPipeline  # Exported only if OpenCV is installed.

from tests.helpers import tiny_models
from tests.helpers.tiny_models import CHANNELS, TEXT
from tests.pipelines.case import VIDEO, Case, case, schedule
from tests.pipelines.parts import AREA, SIZE, SMALL_VAE, assemble, clip, picture, prompts

AFTER_TEXT = VIDEO._replace(start=TEXT)
DDIM, DPM = diffusers.CogVideoXDDIMScheduler, diffusers.CogVideoXDPMScheduler


def _cogvideo(pipeline, model, scheduler, arguments, forwards=None, patch_frames=1):
    scheduler = scheduler(
        timestep_spacing="trailing", prediction_type="v_prediction", rescale_betas_zero_snr=True, clip_sample=False
    )
    vae = diffusers.AutoencoderKLCogVideoX(**SMALL_VAE)
    pipe = assemble(pipeline, transformer=model[0], scheduler=scheduler, vae=vae)
    forwards = forwards or schedule(AFTER_TEXT)
    return Case(pipe, prompts() | arguments, forwards, lambda latents: latents[0, ::patch_frames].transpose(0, 1))


@case
def cogvideox():
    return _cogvideo(diffusers.CogVideoXPipeline, tiny_models.cogvideox(), DDIM, SIZE)


@case
def cogvideox_15():
    """Five latent frames, which the pipeline pads to three patches of two."""
    arguments = SIZE | dict(num_frames=17)
    return _cogvideo(diffusers.CogVideoXPipeline, tiny_models.cogvideox_15(), DDIM, arguments, patch_frames=2)


@case
def cogvideox_image():
    model = tiny_models.cogvideox(in_channels=2 * CHANNELS)
    return _cogvideo(diffusers.CogVideoXImageToVideoPipeline, model, DDIM, SIZE | dict(image=picture()))


@case
def cogvideox_video():
    """The default strength, 0.8, leaves out the first of five steps."""
    arguments = AREA | dict(video=clip(), num_inference_steps=5)
    forwards = schedule(AFTER_TEXT, total=5, steps=range(1, 5))
    return _cogvideo(diffusers.CogVideoXVideoToVideoPipeline, tiny_models.cogvideox(), DPM, arguments, forwards)


@case
def cogvideox_control():
    model, arguments = tiny_models.cogvideox(in_channels=2 * CHANNELS), AREA | dict(control_video=clip())
    return _cogvideo(diffusers.CogVideoXFunControlPipeline, model, diffusers.DDIMScheduler, arguments)


@case
def consisid():
    """With the face's embeddings, which reach the video by cross-attention."""
    face = dict(is_train_face=True, cross_attn_dim_head=8, cross_attn_num_heads=2, LFE_id_dim=8, LFE_vit_dim=8)
    face |= dict(LFE_depth=1, LFE_num_scale=1, LFE_dim_head=8, LFE_num_heads=2, LFE_output_dim=64 * 2 // 3)
    model = tiny_models.consisid(in_channels=2 * CHANNELS, **face)
    identity = dict(image=picture(), id_cond=torch.randn(1, 8), id_vit_hidden=[torch.randn(1, 3, 8)])
    return _cogvideo(ConsisIDPipeline, model, DPM, SIZE | identity)
