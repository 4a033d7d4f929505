"""Error against time, for every variant. docs/quality.md gives the method.

python -m benchmarks.quality error FILE [--crop 21x15x13]   on q, k and v from benchmarks.activations or .capture
python -m benchmarks.quality presets FILE                   the calls of `auto` and `fast`, on the same
python -m benchmarks.quality rounding FILE                  8 bits against bf16, on the same
python -m benchmarks.quality time                           on a GPU, at Wan 14B's size for 720p
python -m benchmarks.quality videos                         PSNR and SSIM of the demo model's videos
python -m benchmarks.quality plot --column NAME FILE.png    one column of errors against the times

All but the last write a column into the results file.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

import vidattn
from benchmarks.calls import PRESETS
from benchmarks.timing import hardware, milliseconds, random_inputs, require_gpu, sdpa
from vidattn.comparing.fidelity import psnr, ssim
from vidattn.demo import PROMPTS, DemoPipeline

RESULTS = Path(__file__).parent / "results" / "quality.json"
TIMED_GRID, TIMED_HEADS, TIMED_SIZE = (21, 45, 80), 40, 128
SHARES = (0.0625, 0.125, 0.25)
BY_SHARE = {
    "bsa": {"type": "bsa"},
    "bsa, fill": {"type": "bsa", "fill": "centroids"},
    "cluster, no fill": {"type": "cluster", "fill": None},
    "cluster": {"type": "cluster"},
    "cluster, block 64, 8 bits": {"type": "cluster", "block": 64, "precision": "8bit"},
    "cluster, correction": {"type": "cluster", "correction": True},
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def candidates(grid: tuple[int, ...], prefix: str = "") -> dict[str, dict[str, Any]]:
    """Returns configs named "variant @ setting". A name keeps about the same share of the blocks on every grid."""
    found = {f"{name} @ {s}": config | {"sparsity": 1 - s} for name, config in BY_SHARE.items() for s in SHARES}
    for share in SHARES:
        found[f"topk @ {share}"] = {"type": "topk", "top_k": max(1, int(share * math.ceil(math.prod(grid) / 128)))}
    for share in SHARES[1:]:
        chunks = [n / side for n, side in zip(grid, (4, 4, 8), strict=True)]
        sides = [max(1, round(n * share ** (1 / 3))) for n in chunks[1:]]
        frames = max(1, round(share * math.prod(chunks) / math.prod(sides)))
        found[f"tile @ {share}"] = {"type": "tile", "window": [frames, *sides]}
    found["radial @ default"] = {"type": "radial"}
    return {name: config for name, config in found.items() if name.startswith(prefix)}


def load(path: Path, crop: tuple[int, ...] | None = None) -> tuple[list[Tensor], tuple[int, ...]]:
    """Returns q, k and v as [1, S, H, D], and their grid."""
    saved = load_file(path, device=DEVICE)
    grid = crop or tuple(saved["q"].shape[:3])
    if any(n > limit for n, limit in zip(grid, saved["q"].shape, strict=False)):
        raise SystemExit(f"the crop {grid} does not fit the grid {tuple(saved['q'].shape[:3])}")
    return [saved[name][: grid[0], : grid[1], : grid[2]].flatten(0, 2)[None] for name in "qkv"], grid


def relative_errors(out: Tensor, reference: Tensor) -> Tensor:
    """Returns |out - reference| / |reference| for each head."""
    return (out - reference)[0].float().norm(dim=(0, 2)) / reference[0].float().norm(dim=(0, 2))


def head_errors(tensors: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Returns a function from an output to its errors against dense attention."""
    dense = vidattn.build({"type": "dense"})(*(x.float() for x in tensors))
    return partial(relative_errors, reference=dense)


def errors(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    tensors, grid = load(args.file, args.crop)
    error = head_errors(tensors)
    configs = candidates(grid, args.only).items()
    column = {name: error(vidattn.build(config)(*tensors, grid=grid)).mean().item() for name, config in configs}
    return {f"{args.file.stem} {'x'.join(map(str, grid))}": column}


def presets(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Measures the error of the presets' calls from bf16 inputs, in the 8 bits that they take on a GPU.

    A file holds the heads of several layers, so each has a budget of its own.
    """
    tensors, grid = load(args.file, args.crop)
    tensors = [x.bfloat16() for x in tensors]
    error, column = head_errors(tensors), {}
    for name, config in PRESETS.items():
        own = {key: value for key, value in config.items() if key != "budget"}
        errors = error(vidattn.build({**own, "precision": "8bit"})(*tensors, grid=grid))
        column |= {name: errors.mean().item(), f"{name}, worst head": errors.max().item()}
    return {f"presets on {args.file.stem}": column}


def rounding(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Measures the error of 8 bits against bf16. Both choose the same blocks."""
    tensors, grid = load(args.file, args.crop)
    tensors, column = [x.bfloat16() for x in tensors], {}
    for name in ("bsa", "bsa, fill", "cluster"):
        exact, rounded = (vidattn.build(BY_SHARE[name] | {"precision": p})(*tensors, grid=grid) for p in (None, "8bit"))
        errors = relative_errors(rounded, exact)
        column |= {name: errors.mean().item(), f"{name}, worst head": errors.max().item()}
    return {f"8 bits on {args.file.stem}": column}


def times(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    tensors = random_inputs(math.prod(TIMED_GRID), TIMED_HEADS, TIMED_SIZE)
    layers = {name: partial(vidattn.build(c), grid=TIMED_GRID) for name, c in candidates(TIMED_GRID).items()}
    column = {name: milliseconds(partial(layer, *tensors)) for name, layer in ({"dense": sdpa} | layers).items()}
    return {"ms": column, "x cuDNN": {name: column["dense"] / ms for name, ms in column.items()}}


def videos(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Measures the mean PSNR and SSIM over videos in which every layer is sparse after the first 20% of the steps."""
    pipe, prompts = DemoPipeline.load().to(DEVICE), [PROMPTS[i * 29 % len(PROMPTS)] for i in range(args.count)]
    pipe.set_progress_bar_config(disable=True)

    def generate() -> np.ndarray:
        return pipe(prompts, generator=torch.Generator().manual_seed(0)).frames

    dense, psnrs, ssims = generate(), {}, {}
    warm_up = [{"steps": {"first": "20%"}, "attention": {"type": "dense"}}]
    for name, config in candidates((16, 16, 16), args.only).items():
        vidattn.apply(pipe, {"attention": config, "overrides": warm_up})
        found = generate()
        psnrs[name], ssims[name] = (np.mean(list(map(score, found, dense))) for score in (psnr, ssim))
    return {"PSNR": psnrs, "SSIM": ssims}


def plot(columns: dict[str, Any], column: str, path: Path) -> None:
    from matplotlib.figure import Figure

    if missing := {column, "ms"} - set(columns):
        raise SystemExit(f"the results have no column {sorted(missing)}, only {list(columns)}")
    ms, error = columns["ms"]["values"], columns[column]["values"]
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for variant in dict.fromkeys(name.partition(" @ ")[0] for name in error):
        names = [name for name in error if name.startswith(f"{variant} @ ")]
        axes.plot([ms[name] for name in names], [error[name] for name in names], "o-", label=variant)
    axes.plot(ms["dense"], 0, "ks", label="dense cuDNN", clip_on=False)
    axes.set(xlabel=f"Whole call, ms ({columns['ms']['hardware']})", xlim=0, ylim=0)
    axes.set_ylabel(f"Error on {column}", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main() -> None:
    parts = {"error": errors, "presets": presets, "rounding": rounding, "time": times, "videos": videos}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=[*parts, "plot"])
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--crop", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--only", default="", help="with error or videos: measure the rows that start with this")
    parser.add_argument("--count", type=int, default=24, help="of videos")
    parser.add_argument("--column", default="bunny 32x16x16")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_intermixed_args()
    if args.part in ("error", "presets", "rounding", "plot") and args.file is None:
        parser.error(f"{args.part} needs a file")
    if args.part == "time":
        require_gpu(parser, args.part)
    columns = json.loads(args.results.read_text()) if args.results.exists() else {}
    if args.part == "plot":
        return plot(columns, args.column, args.file)
    for title, column in parts[args.part](args).items():
        values = {name: round(float(x), 4) for name, x in column.items()}
        if args.only and title in columns:
            columns[title]["values"] |= values
            columns[title][f"hardware for {args.only}"] = hardware()
        else:
            columns[title] = {"hardware": hardware(), "values": values}
        print(title, *(f"{name:32}{x:9.3f}" for name, x in column.items()), sep="\n")
    args.results.write_text(json.dumps(columns, indent=1) + "\n")


if __name__ == "__main__":
    main()
