"""The time that tuning takes, and tuned configs against uniform ones of the same cost.

python -m benchmarks.tune demo      the time on the demo model
python -m benchmarks.tune wan       the time on 8 blocks of Wan 1.3B with random weights, on a GPU
python -m benchmarks.tune videos    PSNR on the demo model, with prompts and seeds that tuning did not see, on a GPU
"""

import random
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler, WanPipeline

import vidattn
from benchmarks import runs
from benchmarks.timing import run_parts, save
from vidattn.comparing.fidelity import psnr
from vidattn.demo import PROMPTS, DemoPipeline
from vidattn.pipelines.loading import default_device
from vidattn.tuning.calibrator import Calibrator

SHARES = (0.5, 0.375, 0.25, 0.1875, 0.125)
TUNINGS = 12
TURNS = 3


def demo_pipeline() -> DemoPipeline:
    pipe = DemoPipeline.load().to(default_device())
    pipe.set_progress_bar_config(disable=True)
    return pipe


def time_tuning(name: str, pipe: Any, **arguments: Any) -> None:
    def seconds(call: Callable[..., Any], **changes: Any) -> float:
        start = time.perf_counter()
        call(**arguments | changes, generator=torch.Generator().manual_seed(0))
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    tune = partial(vidattn.tune, pipe, progress=False)
    seconds(tune, num_inference_steps=1)  # Compiles the kernels.
    turns = np.array([(seconds(pipe), seconds(tune)) for _ in range(TURNS)])
    dense, tuning = np.median(turns, axis=0)
    row = {"dense s": dense, "tuning s": tuning, "ratio": tuning / dense, "worst ratio": max(turns[:, 1] / turns[:, 0])}
    save("tune", {f"{name}, {pipe.device.type}": row})


def time_demo() -> None:
    time_tuning("demo", demo_pipeline(), prompt="a yellow triangle moving right")


def time_wan() -> None:
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    model = runs.random_model(runs.with_blocks(runs.MODELS["wan-1.3b"], 8))
    pipe = WanPipeline(tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=model)
    pipe.set_progress_bar_config(disable=True)
    text, negative = torch.randn(2, 1, 512, 4096, device="cuda", dtype=torch.bfloat16)
    time_tuning(
        "wan", pipe, prompt_embeds=text, negative_prompt_embeds=negative, num_inference_steps=16, output_type="latent"
    )


def kept_shares(calibrator: Calibrator) -> np.ndarray:
    """Stands in for the candidates' times, which follow it at a real model's size but not at 4,096 tokens."""
    return np.array([candidate.kept for candidate in calibrator.candidates])


def keeping(tuning: vidattn.Tuning, share: float) -> vidattn.Tuning:
    """Returns the config of least error that costs at most this share of dense attention."""
    low, high = 0.0, 0.5
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (low, middle) if 1 / tuning.within(middle).speedup <= share else (middle, high)
    return tuning.within(high)


def compare(pipe: DemoPipeline, prompt: str, seed: int) -> np.ndarray:
    """Tunes on one prompt, and generates all the others from another seed. PSNR as `[shares, uniform and tuned]`."""
    others = [other for other in PROMPTS if other != prompt]

    def generate(config: Mapping[str, Any]) -> np.ndarray:
        vidattn.apply(pipe, config)
        return pipe(others, generator=torch.Generator().manual_seed(100 + seed)).frames

    tuning = vidattn.tune(pipe, prompt, generator=torch.Generator().manual_seed(seed), progress=False)
    dense = generate({"type": "dense"})
    pairs = (({"type": "cluster", "sparsity": 1 - share}, keeping(tuning, share)) for share in SHARES)
    return np.array([[np.mean(list(map(psnr, generate(config), dense))) for config in pair] for pair in pairs])


def videos() -> None:
    pipe, prompts = demo_pipeline(), random.Random(0).sample(PROMPTS, TUNINGS)
    with torch.autocast(pipe.device.type, torch.float16), mock.patch.object(Calibrator, "_costs", kept_shares):
        results = np.stack([compare(pipe, prompt, seed) for seed, prompt in enumerate(prompts)], axis=-1)
    print("| Blocks kept | Uniform, dB | Tuned, dB | Gain, with its standard error | Worst gain | Tunings ahead |")
    for share, (uniform, tuned) in zip(SHARES, results, strict=True):
        gain = tuned - uniform
        print(
            f"| {share:.2%} | {uniform.mean():.1f} | {tuned.mean():.1f} "
            f"| {gain.mean():+.2f} +- {gain.std(ddof=1) / TUNINGS**0.5:.2f} | {gain.min():+.2f} "
            f"| {(gain > 0).sum()} of {TUNINGS} |"
        )


if __name__ == "__main__":
    parts = {"demo": time_demo, "wan": time_wan, "videos": videos}
    run_parts(__doc__, parts, on_cpu=["demo", "videos"])
