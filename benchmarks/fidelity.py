"""How close a config's videos stay to those of dense attention, on the footage model. docs/quality.md has the method.

python -m benchmarks.fidelity WEIGHTS [CONFIG ...] [--picture FILE.png]

WEIGHTS is the folder that `benchmarks.footage_train` wrote. A config is a preset or a file, and runs at any size.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

import vidattn
from benchmarks import footage
from benchmarks.timing import Row, save
from vidattn.comparing.fidelity import psnr, ssim
from vidattn.config.rules import load

PICTURED = 1, 2  # seeds


class Setting(NamedTuple):
    steps: int
    guidance: float
    frames: int
    seeds: int
    apart: bool = False

    def __str__(self) -> str:
        guidance = "no guidance" if self.guidance == 1 else f"guidance {self.guidance:g}"
        return f"{self.steps} steps, {guidance}, {self.frames} frames, {self.seeds} seeds" + ", apart" * self.apart


def scores(score: Callable[[Tensor, Tensor], float], videos: Tensor, dense: Tensor) -> list[float]:
    """Returns the score of each video of `[B, 3, T, H, W]`."""
    return list(map(score, videos.movedim(1, 4), dense.movedim(1, 4)))


def measure(
    model: WanTransformer3DModel, configs: Mapping[str, Any], setting: Setting, picture: Path | None = None
) -> dict[str, Row]:
    """Returns a row for each config. Keys are the mean share over all calls, less the correction's exact rows."""
    generate = partial(footage.generate, model, range(setting.seeds), *setting[:3], apart=setting.apart)
    dense, rows = generate(), {}
    shown = {"dense": dense}
    for name, config in configs.items():
        vidattn.apply(model, config, min_tokens=0)
        with vidattn.record() as recording:
            shown[name] = videos = generate(partial(vidattn.set_step, model))
        vidattn.remove(model)
        calls, decibels = [call for call in recording if call.side is None], scores(psnr, videos, dense)
        rows[f"{name}: {setting}"] = {
            "PSNR": statistics.fmean(decibels),
            "worst PSNR": min(decibels),
            "SSIM": statistics.fmean(scores(ssim, videos, dense)),
            "keys": statistics.fmean(call.kept for call in calls) if calls else None,
            "kernels": sorted({call.kernel for call in calls}),
        }
    if picture is not None:
        seeds = [seed for seed in PICTURED if seed < setting.seeds] or [0]
        footage.draw([(name, videos[seed]) for seed in seeds for name, videos in shown.items()], picture)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("weights", type=Path)
    add("configs", nargs="*", default=["auto", "fast", "bounded"])
    add("--steps", type=int, nargs="+", default=[20, 4])
    add("--guidance", type=float, nargs="+", default=[4, 1], help="1 is none")
    add("--frames", type=int, nargs="+", default=[16, 48])
    add("--seeds", type=int, help="(default: 40, or 24 above 16 frames)")
    add("--head-dim", type=int, default=footage.HEAD_DIM, help="of the model, if it was trained with another")
    add("--apart", action="store_true", help="guidance branches share nothing, as on different ranks")
    add("--picture", type=Path, help="a .png of the first setting's videos")
    args = parser.parse_args()
    try:
        for config in args.configs:
            load(config)
        model = footage.load(args.weights, args.head_dim).to("cuda" if torch.cuda.is_available() else "cpu")
    except ValueError as error:
        parser.error(str(error))
    settings = [
        Setting(steps, guidance, frames, args.seeds or (40 if frames <= footage.FRAMES else 24), args.apart)
        for frames in args.frames
        for steps in args.steps
        for guidance in args.guidance
    ]
    configs = {Path(config).stem: config for config in args.configs}
    for setting in settings:
        save("fidelity", measure(model, configs, setting, args.picture if setting is settings[0] else None))


if __name__ == "__main__":
    main()
