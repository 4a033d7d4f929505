"""Finds the video, its sound and its frame rate, which each family of pipelines keeps in a place of its own."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline

from vidattn.pipelines.loading import call_parameters, with_output_type

RATE_KEYWORDS = ("fps", "frame_rate")
DEFAULT_FRAME_RATE = 16  # That of Wan, AnyFlow, ChronoEdit, Cosmos Predict 2.5 and the demo model.
# For the pipelines that take no frame rate, by the start of their class's name. The first match counts.
FRAME_RATES = {
    "Allegro": 15,
    "CogVideoX": 8,
    "ConsisID": 8,
    "Cosmos2_5_Transfer": 30,
    "EasyAnimate": 8,
    "Helios": 24,
    "HunyuanVideoFramepack": 30,
    "Hunyuan": 24,
    "Kandinsky": 24,
    "Lucy": 24,
    "Mochi": 30,
    "Motif": 24,
    "SkyReels": 24,
    "WanAnimate": 30,
}


class Sound(NamedTuple):
    samples: np.ndarray  # [channels, length] in -1..1
    rate: int


class Clip(NamedTuple):
    """One video, with its sound and its frame rate."""

    video: np.ndarray  # [T, H, W, 3] in 0..1
    sound: Sound | None = None
    fps: float = DEFAULT_FRAME_RATE


def generate(pipe: DiffusionPipeline, call: Mapping[str, Any], seed: int) -> Clip:
    """Makes one video from a seed. `call` holds the pipeline's other keywords."""
    return clip_of(pipe, seeded_call(pipe, with_output_type(pipe, call, "np"), seed), call)


def seeded_call(pipe: DiffusionPipeline, call: Mapping[str, Any], seed: int) -> Any:
    """Returns the pipeline's output, which is the same for the same call and seed."""
    torch.manual_seed(seed)  # Some pipelines and schedulers draw without the generator.
    # Some change their arguments in place.
    return pipe(**copy.deepcopy(dict(call)), generator=torch.Generator().manual_seed(seed))


def _frame_rate(pipe: DiffusionPipeline, call: Mapping[str, Any]) -> float:
    """Returns the rate at which the video of this call plays at its natural speed."""
    parameters, name = call_parameters(pipe), type(pipe).__name__
    for keyword in RATE_KEYWORDS:
        if keyword in parameters:
            return call.get(keyword, parameters[keyword].default)
    if name.startswith("Wan") and pipe.config.get("expand_timesteps"):
        return 24  # Wan 2.2 TI2V
    if name.startswith("CogVideoX") and pipe.transformer.config.patch_size_t is not None:
        return 16  # CogVideoX 1.5
    return next((rate for start, rate in FRAME_RATES.items() if name.startswith(start)), DEFAULT_FRAME_RATE)


def clip_of(pipe: DiffusionPipeline, output: Any, call: Mapping[str, Any] | None = None) -> Clip:
    """Returns the first video in the output of a call with `output_type="np"`. An image is a video of one frame."""
    frames = _field(output, "frames", "video", "images", "image")
    if frames is None:
        raise ValueError(f"{type(pipe).__name__} returned no video")
    frames, fps = np.asarray(frames), _frame_rate(pipe, call or {})
    video = frames[0] if frames.ndim == 5 else frames  # Cosmos 3 has no batch.
    if (audio := _field(output, "audio", "sound")) is None:
        return Clip(video, None, fps)
    samples = torch.as_tensor(audio).float().cpu().numpy()
    samples = samples[0] if hasattr(output, "audio") else samples
    return Clip(video, Sound(np.atleast_2d(samples), _sample_rate(pipe)), fps)


def _field(output: Any, *names: str) -> Any:
    return next((getattr(output, name) for name in names if hasattr(output, name)), None)


def _sample_rate(pipe: DiffusionPipeline) -> int:
    if hasattr(pipe, "audio_sample_rate"):  # Kandinsky 6
        return pipe.audio_sample_rate
    if hasattr(pipe, "sound_tokenizer"):  # Cosmos 3
        return pipe.sound_tokenizer.config.sampling_rate
    return pipe.vocoder.config.output_sampling_rate  # LTX-2. Its `audio_sampling_rate` is that of the input.
