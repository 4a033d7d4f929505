"""LTX-Video and LTX-2, which take a flat sequence of tokens with conditions before or after the video."""

import diffusers
import torch
from diffusers.pipelines.ltx2.dfr_layout import epilogue_tiles
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_hdr_lora import LTX2HDRReferenceCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

from tests.helpers import tiny_models
from tests.helpers.tiny_models import CHANNELS, TEXT_DIM, random_text, text_mask
from tests.pipelines.case import FRAME, STEPS, VIDEO, WHOLE, Case, Forward, after, case, schedule
from tests.pipelines.parts import assemble, clip, euler, masked_prompts, modular, picture
from vidattn import Grid

# `VIDEO` under a VAE that compresses 8 x 32 x 32.
_PIXELS = dict(height=128, width=192, num_frames=17)
_SIZE = _PIXELS | dict(num_inference_steps=STEPS)


def _shifted():
    shift = dict(base_shift=0.95, max_shift=2.05, base_image_seq_len=1024, shift_terminal=0.1)
    return euler(use_dynamic_shifting=True, **shift)


def _ltx(scheduler):
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=CHANNELS,
        block_out_channels=(4,) * 4,
        decoder_block_out_channels=(4,) * 4,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
    )
    return dict(transformer=tiny_models.ltx()[0], vae=vae, scheduler=scheduler)


def _unpacked(first=0):
    """Returns a `part` for tokens `[B, S, C]`, from the frame `first`."""
    return lambda tokens: tokens[0].T.unflatten(1, VIDEO[:3])[:, first:]


@case
def ltx():
    return Case(assemble(diffusers.LTXPipeline, **_ltx(_shifted())), _SIZE | masked_prompts(), schedule(), _unpacked())


@case
def ltx_modular():
    pipe = modular(diffusers.LTXAutoBlocks(), **_ltx(_shifted()))
    return Case(pipe, _SIZE | masked_prompts(), schedule(calls=2))


@case
def ltx_image():
    pipe = assemble(diffusers.LTXImageToVideoPipeline, **_ltx(_shifted()))
    return Case(pipe, _SIZE | masked_prompts() | dict(image=picture()), schedule(), _unpacked(1))


@case
def ltx_condition():
    """The first image goes into the video. The other two become frames before it, one at a strength of a half."""
    conditions = dict(image=clip(3), video=[None] * 3, frame_index=[0, 8, 16], strength=[1.0, 0.5, 1.0])
    pipe = assemble(diffusers.LTXConditionPipeline, **_ltx(euler()))
    return Case(pipe, _SIZE | masked_prompts() | conditions, schedule(VIDEO._replace(start=2 * FRAME)), after(1))


@case
def ltx_long():
    """Two windows, of which the second is followed by its overlap with the first. The schedule lists its final 0."""
    pipe = assemble(diffusers.LTXI2VLongMultiPromptPipeline, **_ltx(diffusers.LTXEulerAncestralRFScheduler()))
    text = random_text(1), text_mask()[:1].long(), None, None
    pipe.encode_prompt = lambda **_: text  # This pipeline takes no embeddings.
    windows = dict(num_frames=41, temporal_tile_size=32, temporal_overlap=16, sigmas=[1.0, 0.9, 0.7, 0.4, 0.0])
    return Case(pipe, _PIXELS | windows | dict(prompt=""), 2 * schedule(VIDEO._replace(frames=4)), after(-2))


def _ltx_2(scheduler=None, **config):
    """Three layers, so that spatio-temporal guidance can skip the middle one."""
    audio = dict(audio_in_channels=8, audio_out_channels=8)
    model = tiny_models.ltx_2(num_layers=3, perturbed_attn=True, **audio, **config)[0]
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=CHANNELS,
        block_out_channels=(8, 16, 32, 64),
        decoder_block_out_channels=(16, 32, 64),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(base_channels=8, num_res_blocks=1, latent_channels=2, mel_bins=16)
    sizes = dict(num_attention_heads=2, attention_head_dim=TEXT_DIM // 2, num_layers=1, num_learnable_registers=None)
    sizes = {f"{stream}_connector_{key}": size for stream in ("video", "audio") for key, size in sizes.items()}
    connectors = diffusers.LTX2TextConnectors(caption_channels=TEXT_DIM, text_proj_in_factor=1, **sizes)
    return dict(
        transformer=model, vae=vae, audio_vae=audio_vae, connectors=connectors, scheduler=scheduler or _shifted()
    )


def _guided(pipeline, part=WHOLE, calls=3, **inputs):
    """Each step has a forward for text guidance, one that skips a layer, and one that parts video from audio."""
    arguments = _SIZE | masked_prompts() | dict(spatio_temporal_guidance_blocks=[1]) | inputs
    return Case(assemble(pipeline, **_ltx_2()), arguments, schedule(calls=calls), part)


@case
def ltx_2():
    return _guided(diffusers.LTX2Pipeline)


@case
def ltx_2_image():
    return _guided(diffusers.LTX2ImageToVideoPipeline, after(1), image=picture())


@case
def ltx_2_condition():
    """The first image goes into the video, and the second is a keyframe after it."""
    conditions = [LTX2VideoCondition(picture(), index=0), LTX2VideoCondition(picture(), index=2, strength=0.5)]
    return _guided(diffusers.LTX2ConditionPipeline, after(1), conditions=conditions)


@case
def ltx_2_in_context():
    """A reference video of the same size follows the video."""
    return _guided(diffusers.LTX2InContextPipeline, reference_conditions=[LTX2ReferenceCondition(clip(17))])


@case
def ltx_2_hdr():
    """A reference video follows the video. There is no guidance by default."""
    arguments = _SIZE | masked_prompts() | dict(reference_conditions=[LTX2HDRReferenceCondition(clip(17))])
    return Case(assemble(diffusers.LTX2HDRPipeline, **_ltx_2()), arguments, schedule())


def _connected(prefix=""):
    """The text as the modular pipelines' text encoder leaves it."""
    text = dict(prompt_embeds=random_text(1), audio_prompt_embeds=random_text(1), attention_mask=text_mask()[:1].long())
    return {f"{prefix}connector_{name}": value for name, value in text.items()}


def _ltx_2_modular(blocks, **inputs):
    """Each step has four forwards: the prompt, the negative prompt and the two other kinds of guidance."""
    parts = {name: part for name, part in _ltx_2().items() if name != "connectors"}
    pipe = modular(blocks, without=["prompt_enhancer", "text_encoder", "duration", "decode"], **parts)
    arguments = _SIZE | _connected() | _connected("negative_") | dict(batch_size=1, dtype=torch.float32) | inputs
    return Case(pipe, arguments, schedule(calls=4), lambda tokens: _unpacked()(tokens[:, : VIDEO.tokens]))


@case
def ltx_2_modular():
    return _ltx_2_modular(diffusers.LTX2AutoBlocks())


@case
def ltx_25_modular():
    """A reference video follows the video."""
    return _ltx_2_modular(diffusers.LTX25AutoBlocks(), reference_conditions=[LTX2ReferenceCondition(clip(17))])


def _dfr(pipeline=diffusers.LTX2DFRPipeline, scheduler=None, **components):
    """The DFR pipelines state no sizes. Their 25 frames are 4 latent ones, followed by a keyframe."""
    pipe = assemble(pipeline, **_ltx_2(scheduler or euler(), use_keyframes_abs_pos_embedding=True), **components)
    text = dict(prompt_embeds=random_text(1), prompt_attention_mask=text_mask()[:1].long())
    return pipe, _PIXELS | text | dict(num_frames=25)


@case
def ltx_2_dfr():
    return Case(*_dfr(), schedule(VIDEO._replace(frames=4), total=8))


@case
def ltx_2_dfr_tiles():
    """With `video_tiles`, each step has a forward for each of four tiles that overlap."""
    pipe, arguments = _dfr()
    arguments |= dict(sigmas=[1.0, 0.7, 0.4], video_tiles=epilogue_tiles((4, 4, 6), 1, []))
    return Case(pipe, arguments, schedule(Grid(4, 3, 5), calls=4, total=3), lambda latents: latents[0, :, :, 1:, 1:])


@case
def ltx_2_dfr_refine():
    """Doubles the frame rate in two windows. The schedule lists its final 0."""
    upsampler = diffusers.LTX2LatentUpsamplerModel(
        in_channels=CHANNELS, mid_channels=32, num_blocks_per_stage=1, spatial_upsample=False, temporal_upsample=True
    )
    scheduler = diffusers.LTXEulerAncestralRFScheduler(eta=0.5)
    pipe, arguments = _dfr(diffusers.LTX2DFRTemporalRefinePipeline, scheduler, temporal_latent_upsampler=upsampler)
    arguments |= dict(num_frames=33, latents=torch.randn(1, CHANNELS, 5, 4, 6), audio_latents=torch.randn(1, 2, 34, 4))
    arguments |= dict(keyframes_latents=torch.randn(1, CHANNELS, 2, 4, 6), keyframe_positions=[16, 32])
    return Case(pipe, arguments, schedule(VIDEO._replace(frames=5)) + schedule(VIDEO._replace(frames=9)), after(-4))


def _echo(memories, part=WHOLE, **inputs):
    """Echo has no scheduler: its loop runs over the argument `sigmas`."""
    parts = {name: part for name, part in _ltx_2().items() if name not in ("scheduler", "connectors")}
    arguments = _PIXELS | _connected() | inputs | dict(sigmas=[1.0, 0.9, 0.7, 0.4, 0.0], memory_images=clip(memories))
    forwards = STEPS * [Forward(VIDEO._replace(start=memories * FRAME), None, None)]
    return Case(modular(diffusers.EchoBlocks(), **parts), arguments, forwards, part)


@case
def echo():
    return _echo(0)


@case
def echo_memory():
    """Two frames of memory come before the video, whose first frame is an image."""
    return _echo(2, after(1), image=picture())
