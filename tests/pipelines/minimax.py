"""MiniMax H3, which packs text, conditions, audio and video into one sequence."""

import functools

import diffusers
import torch
from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference, MiniMaxH3VideoReference

from tests.helpers import tiny_models
from tests.helpers.tiny_models import OLDEST_DIFFUSERS, TEXT, random_text
from tests.pipelines.case import STEPS, Case, case, schedule
from tests.pipelines.parts import clip, modular, picture
from vidattn import Grid

# The shortest video that it takes: 124 frames, which are 37 latent ones, with 207 audio tokens for each ear.
_SIZE = dict(height=64, width=96, num_frames=124)
_FRAME, _AUDIO = 2 * 3, 2 * 207


def _minimax(blocks, workflow=None, name="transformer", **scheduling):
    if workflow is not None:  # The inputs that would choose it belong to the encoders, which are left out.
        blocks.sub_blocks["denoise"] = blocks.sub_blocks["denoise"].sub_blocks[workflow]
    model = tiny_models.minimax_h3(in_channels=24, audio_in_channels=32)[0]
    scheduler = functools.partial(diffusers.MiniMaxH3Scheduler, **scheduling)
    schedulers = dict(scheduler=scheduler(), audio_scheduler=scheduler(shift=3.0))
    without = ["before_encode", "text_encoder", "vae_encoder", "decode"]
    text = dict(prompt_embeds=random_text(1), text_token_tags=torch.ones(TEXT, dtype=torch.long))
    return modular(blocks, without=without, **schedulers, **{name: model}), _SIZE | text


def _still(frames=1, height=4, width=6):
    return torch.randn(1, 24, frames, height, width)


@case
def minimax_h3():
    """`num_inference_steps` counts the final noise level too."""
    pipe, arguments = _minimax(diffusers.MiniMaxH3Blocks())
    return Case(pipe, arguments | dict(num_inference_steps=STEPS + 1), schedule(Grid(37, 2, 3, TEXT + _AUDIO)))


@case
def minimax_h3_keyframes():
    pipe, arguments = _minimax(diffusers.MiniMaxH3Blocks(), "fl2va")
    arguments |= dict(condition_latents=[_still(), _still()], keyframe_anchors=("first", "last"))
    forwards = schedule(Grid(37, 2, 3, TEXT + 2 * _FRAME + _AUDIO))
    return Case(pipe, arguments | dict(num_inference_steps=STEPS + 1), forwards)


@case
def minimax_h3_references():
    """The second transformer, with an image and a video of other sizes as references."""
    pipe, arguments = _minimax(diffusers.MiniMaxH3Blocks(), "ref2va", "transformer_ref")
    references = [MiniMaxH3ImageReference(picture()), MiniMaxH3VideoReference(clip(5), fps=24.0)]
    arguments |= dict(normalized_references=references, num_inference_steps=STEPS + 1)
    arguments |= dict(condition_latents=[_still(1, 8, 8), _still(2, 6, 4)], audio_condition_latents=[])
    return Case(pipe, arguments, schedule(Grid(37, 2, 3, TEXT + 4 * 4 + 2 * 3 * 2 + _AUDIO)))


@case
def p_image():
    """An image model on the same transformer. Its eight noise levels are fixed, and already shifted."""
    blocks = diffusers.PH3ImageBlocks() if OLDEST_DIFFUSERS else diffusers.PImageOSSBlocks()
    blocks.sub_blocks.pop("prompt_upsampler")
    pipe, arguments = _minimax(blocks, shift_provided_sigmas=False)
    del arguments["num_frames"]
    return Case(pipe, arguments, schedule(Grid(1, 2, 3, TEXT + 2 * pipe.num_audio_latents), total=8))


@case
def pika_h3_flex():
    """Its six noise levels are fixed, and each scheduler shifts them."""
    pipe, arguments = _minimax(diffusers.PikaH3FlexBlocks(), shift_provided_sigmas=True)
    return Case(pipe, arguments, schedule(Grid(37, 2, 3, TEXT + _AUDIO), total=6))
