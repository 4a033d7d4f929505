"""The time that tuning takes, and tuned configs against uniform ones of the same cost, on the demo model.

python -m benchmarks.tune [--videos N] [--output FILE.yaml]

It tunes on one prompt and seed, and compares on others. A config's cost is the time of its self-attention, as the
tuner measured it. The table also gives the time that self-attention then took in the compared videos.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import vidattn
from vidattn import stopwatch
from vidattn.diffusers.loading import default_device
from vidattn.tuning.result import Estimate

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from demo_pipeline import DemoPipeline
from shapes import PROMPTS
from video_output import psnr

TUNING_PROMPT, TUNING_SEED = "a yellow triangle moving right", 0
DEVICE = torch.device(default_device())


class Run(NamedTuple):
    video: np.ndarray
    attention_seconds: float


def generate(pipe: DemoPipeline, config: Mapping[str, Any], prompt: str, seed: int) -> Run:
    vidattn.apply(pipe, config)
    readings = []

    def time_calls(variant: vidattn.Attention) -> None:
        forward = variant.forward

        def timed(*args: Any, **kwargs: Any) -> torch.Tensor:
            out, reading = stopwatch.timed(DEVICE, lambda: forward(*args, **kwargs))
            readings.append(reading)
            return out

        variant.forward = timed

    for module in pipe.transformer.modules():
        if isinstance(module, vidattn.Attention):
            time_calls(module)
    video = pipe(prompt, generator=torch.Generator().manual_seed(seed)).frames[0]
    vidattn.remove(pipe)
    return Run(video, sum(read() for read in readings))


def tune(pipe: DemoPipeline, output: Path) -> vidattn.Tuning:
    """Prints its time against that of a stock generation before it and of one after it."""

    def seconds(call: Any, **arguments: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        result = call(prompt=TUNING_PROMPT, generator=torch.Generator().manual_seed(TUNING_SEED), **arguments)
        return result, time.perf_counter() - start

    vidattn.tune(pipe, TUNING_PROMPT, num_inference_steps=1, progress=False)  # Compiles the kernels.
    before = seconds(pipe)[1]
    tuning, tuning_seconds = seconds(vidattn.tune, pipe=pipe, budget=0.03, output=output, progress=False)
    after = seconds(pipe)[1]
    ratio = 2 * tuning_seconds / (before + after)
    print(f"dense: {before:.2f} s and {after:.2f} s; tuning: {tuning_seconds:.2f} s, {ratio:.2f} times as long")
    print(tuning, flush=True)
    return tuning


def as_fast_as(tuning: vidattn.Tuning, speedup: float) -> vidattn.Tuning:
    """The config of the smallest budget that is at least this fast."""
    low, high = 0.0, 0.999
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if tuning.within(middle).speedup >= speedup else (middle, high)
    return tuning.within(high)


def rivals(tuning: vidattn.Tuning) -> list[Estimate]:
    """The slowest, the middle and the fastest of the uniform configs that no other beats in both time and error.

    The fastest candidate of all is left out: at its cost, the tuner has no other choice.
    """
    front: list[Estimate] = []
    for uniform in sorted(tuning.uniform, key=lambda uniform: -uniform.speedup):
        if uniform.speedup > 1 and (not front or uniform.error < front[-1].error):
            front.append(uniform)
    others = front[:0:-1]
    return [uniform for n, uniform in enumerate(others) if n in (0, len(others) // 2, len(others) - 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--videos", type=int, default=5, help="prompts to compare on, each with its own seed; 0 only tunes"
    )
    parser.add_argument("--output", type=Path, default=Path("outputs/tuned.yaml"))
    args = parser.parse_args()
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{name}, torch {torch.__version__}", flush=True)
    pipe = DemoPipeline.load().to(DEVICE)
    pipe.set_progress_bar_config(disable=True)
    tuning = tune(pipe, args.output)
    if not args.videos:
        return

    pairs = [(uniform, as_fast_as(tuning, uniform.speedup)) for uniform in rivals(tuning)]
    if not pairs:
        sys.exit("fewer than two candidates are faster than dense attention here, so there is nothing to compare")
    configs = [config for uniform, tuned in pairs for config in (uniform.attention, tuned)]
    prompts = random.Random(0).sample([prompt for prompt in PROMPTS if prompt != TUNING_PROMPT], args.videos)
    scores, seconds = np.zeros((len(prompts), len(configs))), np.zeros((len(prompts), len(configs)))
    for row, prompt in enumerate(prompts):
        dense = generate(pipe, {"type": "dense"}, prompt, 100 + row)
        for column, config in enumerate(configs):
            run = generate(pipe, config, prompt, 100 + row)
            scores[row, column] = psnr(run.video, dense.video)
            seconds[row, column] = run.attention_seconds / dense.attention_seconds
        print(f"{prompt}: PSNR {scores[row].round(1)}, time over dense {seconds[row].round(2)}", flush=True)

    print("| Config | Estimated error | Cost | Attention time in the videos | PSNR, dB | Videos won |")
    for column, config in enumerate(configs):
        estimate = pairs[column // 2][column % 2]
        wins = int((scores[:, column] > scores[:, column ^ 1]).sum())
        print(
            f"| {'tuned' if column % 2 else config} | {estimate.error:.2%} | {1 / estimate.speedup:.3f} "
            f"| {statistics.median(seconds[:, column]):.3f} | {scores[:, column].mean():.1f} | {wins} |"
        )


if __name__ == "__main__":
    main()
