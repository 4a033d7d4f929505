"""`cluster`'s `max_error`: how near the heads come to it, what measuring costs, and what the preset gains.

python -m benchmarks.bound error FILE ...   each head's true error, on files from benchmarks.activations or .capture
python -m benchmarks.bound time             on a GPU, at Wan 14B's size for 720p
python -m benchmarks.bound videos           PSNR on the demo model, beside `auto`, `fast` and tuned configs

`error` also saves the share that each query block kept. If that file exists, `time` runs those budgets too.
"""

import argparse
import contextlib
import math
import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch import Tensor

import vidattn
from benchmarks import quality, tune
from benchmarks.timing import by_turns, milliseconds, random_inputs, require_gpu, save
from vidattn.config import rules
from vidattn.config.writer import config_text
from vidattn.core.order import cdiv
from vidattn.ops import cache
from vidattn.tuning.calibrator import Calibrator
from vidattn.tuning.candidates import DEFAULTS
from vidattn.variants.cluster import op
from vidattn.variants.cluster.centroids import KEY_BLOCK

BOUNDS = (0.05, 0.1)
TOKENS, HEADS = math.prod(quality.TIMED_GRID), quality.TIMED_HEADS
Config = Mapping[str, Any]


def cluster(**options: Any) -> Callable[..., Tensor]:
    return vidattn.build({"type": "cluster", **options})


@contextlib.contextmanager
def after_selection(function: Callable[[Tensor], object]) -> Iterator[None]:
    """Calls `function` on each call's mask of block pairs, before attention reads it."""
    select = op.select

    def watched(plan: Any, *arguments: Any) -> None:
        select(plan, *arguments)
        plan.call(function, arguments[-1].keep)

    cache.clear()
    with mock.patch.object(op, "select", watched):
        yield
    cache.clear()


def errors(args: argparse.Namespace) -> None:
    budgets: dict[str, Tensor] = {}
    for path in args.files:
        tensors = [x.float() for x in quality.load(path)[0]]
        error, masks = quality.head_errors(tensors), list[Tensor]()
        for bound in BOUNDS:
            with after_selection(masks.append):
                found = error(cluster(max_error=bound)(*tensors))
            shares = budgets[path.stem] = masks.pop()[0].float().mean(2).cpu()
            row = {"kept": shares.mean(), "least kept": shares.mean(1).min(), "most kept": shares.mean(1).max()}
            row |= {"median": found.quantile(0.5), "9 in 10": found.quantile(0.9), "worst": found.max()}
            row["worst with one share"] = error(cluster(sparsity=1 - shares.mean().item())(*tensors)).max()
            save("bound", {f"{path.stem} at {bound}": {name: x.item() for name, x in row.items()}})
    args.budgets.parent.mkdir(parents=True, exist_ok=True)
    save_file(budgets, args.budgets)


def random_mask(shares: Tensor, block: int) -> Tensor:
    """Stretches shares [heads, query blocks] to the timed shape, and returns a random mask that keeps them."""
    heads, rows = (
        torch.arange(n) * own // n for n, own in zip((HEADS, cdiv(TOKENS, block)), shares.shape, strict=True)
    )
    shares = shares[heads][:, rows, None].cuda()
    return torch.rand(1, *shares.shape[:2], cdiv(TOKENS, KEY_BLOCK), device="cuda") < shares


def times(args: argparse.Namespace) -> None:
    """Noise meets a bound of 1 with few keys, so `sparsity` decides, and both calls keep the same blocks."""
    tensors = random_inputs(TOKENS, HEADS, quality.TIMED_SIZE)
    budgets = load_file(args.budgets) if args.budgets.is_file() else {}
    for block, precision in ((128, None), (128, "8bit"), (64, "8bit")):
        build = partial(cluster, sparsity=5 / 6, block=block, precision=precision)
        plain, measuring = (partial(layer, *tensors) for layer in (build(), build(max_error=1)))
        before, after = by_turns((plain, measuring), 4, 300)
        setting = f"block {block}, {precision or 'bf16'}"
        save("bound", {f"{setting}: a sixth": {"ms": before, "measuring ms": after, "ratio": after / before}})
        for name, shares in budgets.items():
            row, mask = {}, random_mask(shares, block)
            row["kept"] = share = mask.count_nonzero().item() / mask.numel()
            for kind, own in (("even", random_mask(torch.full((1, 1), share), block)), ("uneven", mask)):
                with after_selection(partial(Tensor.copy_, other=own)):
                    row[f"{kind} ms"] = milliseconds(measuring, 150)
            save("bound", {f"{setting}: budgets of {name}": row | {"ratio": row["uneven ms"] / row["even ms"]}})


def any_size(preset: str, factor: float = 1) -> Config:
    """Returns a preset without its size rules, in the inputs' dtype, and with its bounds times `factor`."""
    config = yaml.safe_load(config_text(rules.load(preset, min_tokens=0)))
    for rule in (config, *config["overrides"]):
        rule["attention"].pop("precision", None)
        if "max_error" in rule["attention"]:
            rule["attention"]["max_error"] *= factor
    return config


def generate(pipe: Any, config: Config, prompts: list[str], seed: int) -> tuple[np.ndarray, float]:
    """Returns the videos, and the share of keys kept over all layers and steps."""
    vidattn.apply(pipe, config)
    with vidattn.record() as calls:
        frames = pipe(prompts, generator=torch.Generator().manual_seed(seed)).frames
    return frames, statistics.fmean(call.kept for call in calls if call.side is None)


def factor_for(pipe: Any, share: float, prompts: list[str], rounds: int) -> float:
    """Returns the factor on the bounds of `bounded` at which it keeps about this share, which falls as its inverse."""
    factor = 1.0
    for _ in range(rounds):
        factor *= generate(pipe, any_size("bounded", factor), prompts, 0)[1] / share
    return factor


def videos(args: argparse.Namespace) -> None:
    """Each tuning sees one prompt, with another seed. The gain is over the first config of the same share."""
    pipe, prompts = tune.demo_pipeline(), random.Random(0).sample(tune.PROMPTS, args.count)
    autocast = torch.autocast("cuda", torch.float16) if pipe.device.type == "cuda" else contextlib.nullcontext()
    with autocast, mock.patch.object(Calibrator, "_costs", tune.kept_shares):
        calibrate = partial(vidattn.tune, pipe, candidates=[x | {"precision": None} for x in map(dict, DEFAULTS)])
        tunings = [
            calibrate(prompt, generator=torch.Generator().manual_seed(seed), progress=False)
            for seed, prompt in enumerate(prompts[: args.tunings])
        ]
        dense, _ = generate(pipe, {"type": "dense"}, prompts, 100)

        def measure(*configs: Config) -> tuple[np.ndarray, float]:
            frames, shares = zip(*(generate(pipe, config, prompts, 100) for config in configs), strict=True)
            return np.mean([list(map(tune.psnr, own, dense)) for own in frames], 0), statistics.fmean(shares)

        for preset in args.presets:
            base, share = measure(any_size(preset))
            found = {preset: (base, share), "tuned": measure(*(tune.keeping(tuning, share) for tuning in tunings))}
            factors = {}
            if preset != "bounded":
                factors["bounded"] = factor_for(pipe, share, prompts[::4], args.rounds)
                found["bounded"] = measure(any_size("bounded", factors["bounded"]))
            for name, (psnr, kept) in found.items():
                gain = psnr - base
                row = {"kept": kept, "PSNR": psnr.mean(), "worst PSNR": psnr.min(), "gain": gain.mean()}
                row |= {"+-": gain.std(ddof=1) / len(gain) ** 0.5, "factor": factors.get(name, 1)}
                row |= {"videos": args.count, "tunings": args.tunings}
                save("bound", {f"share of {preset}: {name}": row})


@torch.no_grad()
def main() -> None:
    parts = {"error": errors, "time": times, "videos": videos}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--budgets", type=Path, default=Path("outputs/budgets.safetensors"))
    parser.add_argument("--count", type=int, default=24, help="of videos")
    parser.add_argument("--rounds", type=int, default=8, help="of the search for the bounds that keep a share")
    parser.add_argument("--tunings", type=int, default=4)
    parser.add_argument("--presets", nargs="+", default=["auto", "fast", "bounded"], help="whose shares to compare at")
    args = parser.parse_intermixed_args()
    if args.part == "error" and not args.files:
        parser.error("error needs a file")
    if args.part == "time":
        require_gpu(parser, args.part)
    parts[args.part](args)


if __name__ == "__main__":
    main()
