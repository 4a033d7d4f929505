"""Wan, and the models that are built on it."""

import diffusers
import PIL.Image

from tests.helpers import tiny_models
from tests.helpers.tiny_models import CHANNELS
from tests.pipelines.case import FRAME, VIDEO, Case, after, case, schedule
from tests.pipelines.parts import (
    AREA,
    SIZE,
    assemble,
    clip,
    clip_encoder,
    modular,
    picture,
    prompts,
    unipc,
    wan_22_vae,
    wan_vae,
)

GUIDED = schedule(calls=2)
# Noise, a mask and the image's latents. The cross-attention then counts on 512 text tokens.
_IMAGE = dict(in_channels=2 * CHANNELS + 4, image_dim=8, added_kv_proj_dim=64)


def _wan(pipeline, model, flow_shift=3.0, **components):
    return assemble(pipeline, **dict(transformer=model[0], vae=wan_vae(), scheduler=unipc(flow_shift)) | components)


@case
def wan():
    return Case(_wan(diffusers.WanPipeline, tiny_models.wan()), SIZE | prompts(), GUIDED)


@case
def wan_22():
    """Each transformer takes two of the steps."""
    pipe = _wan(diffusers.WanPipeline, tiny_models.wan(), transformer_2=tiny_models.wan()[0], boundary_ratio=0.875)
    return Case(pipe, SIZE | prompts(), GUIDED)


def _wan_without_vae():
    """A modular pipeline with no VAE counts on 16 channels."""
    return tiny_models.wan(in_channels=16, out_channels=16)[0]


@case
def wan_modular():
    pipe = modular(diffusers.WanBlocks(), transformer=_wan_without_vae(), scheduler=unipc())
    return Case(pipe, SIZE | prompts(), GUIDED)


@case
def wan_22_modular():
    models = dict(transformer=_wan_without_vae(), transformer_2=_wan_without_vae())
    return Case(modular(diffusers.Wan22Blocks(), **models, scheduler=unipc()), SIZE | prompts(), GUIDED)


@case
def wan_image_modular():
    parts = dict(transformer=tiny_models.wan(**_IMAGE)[0], vae=wan_vae(), scheduler=unipc())
    pipe = modular(diffusers.WanImage2VideoAutoBlocks(), **parts, **clip_encoder())
    return Case(pipe, SIZE | prompts(512) | dict(image=picture()), GUIDED)


@case
def wan_22_image_modular():
    models = {name: tiny_models.wan(in_channels=_IMAGE["in_channels"])[0] for name in ("transformer", "transformer_2")}
    pipe = modular(diffusers.Wan22Image2VideoBlocks(), **models, vae=wan_vae(), scheduler=unipc())
    return Case(pipe, SIZE | prompts() | dict(image=picture()), GUIDED)


@case
def wan_image():
    pipe = _wan(diffusers.WanImageToVideoPipeline, tiny_models.wan(**_IMAGE), **clip_encoder())
    return Case(pipe, SIZE | prompts(512) | dict(image=picture()), GUIDED)


@case
def wan_ti2v():
    pipe = _wan(diffusers.WanImageToVideoPipeline, tiny_models.wan(), 5.0, vae=wan_22_vae(), expand_timesteps=True)
    return Case(pipe, SIZE | prompts() | dict(image=picture(), height=128, width=192), GUIDED, after(1))


@case
def wan_video():
    """The default strength, 0.8, leaves out the first of five steps."""
    arguments = AREA | prompts() | dict(video=clip(), num_inference_steps=5)
    forwards = schedule(calls=2, total=5, steps=range(1, 5))
    return Case(_wan(diffusers.WanVideoToVideoPipeline, tiny_models.wan()), arguments, forwards)


def _vace():
    return tiny_models.wan_vace(vace_in_channels=2 * CHANNELS + 64)


@case
def wan_vace():
    return Case(_wan(diffusers.WanVACEPipeline, _vace()), SIZE | prompts(), GUIDED)


@case
def wan_vace_first_frame():
    """The mask keeps the first frame, which is still a frame of the video."""
    mask = [PIL.Image.new("L", (96, 64), 255 * (frame > 0)) for frame in range(9)]
    return Case(_wan(diffusers.WanVACEPipeline, _vace()), SIZE | prompts() | dict(video=clip(), mask=mask), GUIDED)


@case
def wan_vace_references():
    """Each reference image is a frame before the video, which the pipeline cuts off when it decodes."""
    pipe, forwards = _wan(diffusers.WanVACEPipeline, _vace()), schedule(VIDEO._replace(start=2 * FRAME), calls=2)
    return Case(pipe, SIZE | prompts() | dict(reference_images=clip(2)), forwards, after(2))


@case
def wan_22_vace_modular():
    """With one reference image."""
    models = dict(transformer=_vace()[0], transformer_2=_vace()[0])
    pipe = modular(diffusers.Wan22VaceBlocks(), **models, vae=wan_vae(), scheduler=unipc())
    forwards = schedule(VIDEO._replace(start=FRAME), calls=2)
    return Case(pipe, SIZE | prompts() | dict(reference_images=clip(1)), forwards, after(1))


@case
def wan_animate():
    """Two segments, each after a frame of the reference image."""
    model = tiny_models.wan_animate(image_dim=8, added_kv_proj_dim=64)
    videos = dict(image=picture(), pose_video=clip(17), face_video=clip(17, 8, 8), segment_frame_length=9)
    pipe = _wan(diffusers.WanAnimatePipeline, model, 5.0, **clip_encoder())
    return Case(pipe, AREA | prompts() | videos, 2 * schedule(VIDEO._replace(start=FRAME)), after(1))


@case
def lucy_edit():
    pipe = _wan(diffusers.LucyEditPipeline, tiny_models.wan(in_channels=2 * CHANNELS), 5.0, expand_timesteps=True)
    return Case(pipe, SIZE | prompts() | dict(video=clip()), GUIDED)


def _chronoedit():
    pipe = _wan(diffusers.ChronoEditPipeline, tiny_models.chronoedit(**_IMAGE), 5.0, **clip_encoder())
    return pipe, SIZE | prompts(512) | dict(image=picture())


@case
def chronoedit():
    """The image and its edit are two frames, whatever `num_frames` is."""
    return Case(*_chronoedit(), schedule(VIDEO._replace(frames=2), calls=2))


@case
def chronoedit_reasoning():
    """With `enable_temporal_reasoning`, the frames between the two are dropped in the middle of the schedule."""
    pipe, arguments = _chronoedit()
    arguments |= dict(enable_temporal_reasoning=True, num_temporal_reasoning_steps=2)
    return Case(pipe, arguments, GUIDED[:4] + schedule(VIDEO._replace(frames=2), calls=2, steps=[2, 3]))


def _anyflow():
    scheduler = diffusers.FlowMapEulerDiscreteScheduler(shift=5.0)
    pipe = _wan(diffusers.AnyFlowPipeline, tiny_models.anyflow(), scheduler=scheduler)
    return pipe, SIZE | dict(prompt_embeds=prompts()["prompt_embeds"])


@case
def anyflow():
    return Case(*_anyflow(), schedule())


@case
def anyflow_video():
    pipe, arguments = _anyflow()
    return Case(pipe, arguments | dict(video=clip(5)), schedule(), after(2))


@case
def skyreels():
    return Case(_wan(diffusers.SkyReelsV2Pipeline, tiny_models.skyreels(), 8.0), SIZE | prompts(), GUIDED)


@case
def skyreels_image():
    pipe = _wan(diffusers.SkyReelsV2ImageToVideoPipeline, tiny_models.skyreels(**_IMAGE), 5.0, **clip_encoder())
    return Case(pipe, SIZE | prompts(512) | dict(image=picture()), GUIDED)


def _forcing(pipeline=diffusers.SkyReelsV2DiffusionForcingPipeline, **arguments):
    """Each frame has a copy of the scheduler, and the pipeline's own never takes a step."""
    pipe = _wan(pipeline, tiny_models.skyreels(inject_sample_info=True), 8.0)
    return pipe, SIZE | prompts() | dict(prompt=None, base_num_frames=9) | arguments


@case
def skyreels_forcing():
    return Case(*_forcing(), GUIDED)


@case
def skyreels_forcing_staggered():
    """With `ar_step`, each frame starts a step after the one before it. The step is that of the noisiest frame."""
    return Case(*_forcing(ar_step=1), schedule(calls=2, steps=[0, 0, 0, 1, 2, 3]), after(2))


@case
def skyreels_forcing_long():
    """Two windows. With `addnoise_condition`, the frame that they share has a timestep of its own."""
    return Case(*_forcing(num_frames=17, overlap_history=4, addnoise_condition=20), 2 * GUIDED, after(-2))


@case
def skyreels_forcing_image():
    return Case(*_forcing(diffusers.SkyReelsV2DiffusionForcingImageToVideoPipeline, image=picture()), GUIDED, after(1))


@case
def skyreels_forcing_video():
    pipeline = diffusers.SkyReelsV2DiffusionForcingVideoToVideoPipeline
    return Case(*_forcing(pipeline, video=clip(), overlap_history=4), GUIDED, after(-2))
