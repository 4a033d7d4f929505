"""The flags, the inputs that they ask for, and the table."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from vidattn.cli.bench import picture
from vidattn.cli.bench.entrants import Entrant, entrants_of
from vidattn.cli.bench.measuring import Result, measure
from vidattn.cli.bench.scene import scene
from vidattn.cli.flags import grid_sizes, positive_int
from vidattn.core.checks import MAX_HEAD_SIZE
from vidattn.core.grid import Grid
from vidattn.core.table import format_table
from vidattn.recording.samples import Sample, load_samples

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SCENE_FLAGS = "grid", "heads", "head_size", "batch"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("configs", nargs="*", help="presets or YAML files (default: auto's late steps, and the other variants)")
    own = "a Python file that registers variants, to measure beside the built-in ones. Repeatable"
    add("--import", dest="imports", type=Path, action="append", default=[], metavar="FILE", help=own)
    add("--qkv", type=Path, metavar="FILE", help="the inputs that `vidattn compare --save-qkv` wrote")
    add("--plot", type=Path, metavar="FILE", help="draw error against time in this .png file")
    add("--grid", type=grid_sizes, help="in tokens, as FRAMESxHEIGHTxWIDTH (default: 21x30x52, or 8x16x16 on a CPU)")
    add("--heads", type=positive_int, help="(default: 12)")
    add("--head-size", type=positive_int, help="(default: 128)")
    add("--batch", type=positive_int, help="(default: 1)")
    add("--dtype", choices=list(DTYPES), help="(default: that of --qkv, else bf16, or fp32 on a CPU)")
    add("--backward", action="store_true", help="also time the backward pass")


def run(args: argparse.Namespace) -> None:
    """Measures the time and the error of variants against PyTorch's SDPA on this machine."""
    if args.plot is not None and (args.plot.suffix.lower() != ".png" or not args.plot.parent.is_dir()):
        raise ValueError(f"--plot must name a .png file in a folder that exists, got {args.plot}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    entrants = entrants_of(args.configs, args.imports)
    samples = _made_up(args, device) if args.qkv is None else _saved(args)
    title = _title(samples, device, args.qkv)
    print("\n".join(title), flush=True)
    progress = tqdm(entrants, "Compiling and timing", leave=False, disable=None)
    results = [measure(entrant, samples, device, args.backward) for entrant in progress]

    print(_table(entrants, results, args.backward))
    if args.plot is not None:
        picture.draw(title, entrants, results).save(args.plot)
    faults = [f"{each.source} {each.keys}: {x.fault}" for each, x in zip(entrants, results, strict=True) if x.fault]
    for fault in faults:
        print(f"Failed: {fault}")
    if faults:
        raise ValueError(f"{len(faults)} of {len(results)} rows failed")


def _made_up(args: argparse.Namespace, device: torch.device) -> list[Sample]:
    gpu, size = device.type == "cuda", args.head_size or 128
    if size > MAX_HEAD_SIZE:
        raise ValueError(f"--head-size must be a head size from 1 to {MAX_HEAD_SIZE}, got {size}")
    grid = args.grid or (Grid(21, 30, 52) if gpu else Grid(8, 16, 16))
    dtype = DTYPES[args.dtype or ("bf16" if gpu else "fp32")]
    return [scene(grid, args.batch or 1, args.heads or 12, size, dtype, device)]


def _saved(args: argparse.Namespace) -> list[Sample]:
    if given := [f"--{name.replace('_', '-')}" for name in _SCENE_FLAGS if getattr(args, name) is not None]:
        raise ValueError(f"--qkv has sizes of its own, so leave out {' and '.join(given)}")
    samples = load_samples(args.qkv)
    if args.dtype is None:
        return samples
    dtype = DTYPES[args.dtype]
    return [x._replace(q=x.q.to(dtype), k=x.k.to(dtype), v=x.v.to(dtype)) for x in samples]


def _title(samples: Sequence[Sample], device: torch.device, file: Path | None) -> list[str]:
    """Returns a line on the machine and the sizes, and one on where the inputs come from."""
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    sizes = "; ".join(dict.fromkeys(map(_sizes, samples)))
    inputs = "a synthetic scene. For your model's errors, use `vidattn compare --save-qkv`, and then --qkv"
    if file is not None:
        layers, steps = (sorted({getattr(x, name) for x in samples} - {None}) for name in ("layer", "step"))
        inputs = f"{file}, the mean of {len(samples)} saved calls, from layers {layers} and steps {steps}"
    return [f"{machine}, torch {torch.__version__}, {sizes}", f"Error: |out - dense| / |dense| on {inputs}"]


def _sizes(sample: Sample) -> str:
    batch, tokens, heads, size = sample.q.shape
    dtype = next(name for name, own in DTYPES.items() if own == sample.q.dtype)
    grid = "no grid" if sample.grid is None else f"grid {'x'.join(map(str, sample.grid[:3]))}"
    return f"{dtype}, batch {batch}, {grid} ({tokens:,} tokens), {heads} heads of {size}"


def _table(entrants: Sequence[Entrant], results: Sequence[Result], backward: bool) -> str:
    passes = ["Forward", "Backward"][: 1 + backward]
    rows = [[*(cell for name in passes for cell in (f"{name}, ms", "x SDPA")), "Error", "Config", "Attention"]]
    for entrant, result in zip(entrants, results, strict=True):
        cells = []
        for own, dense in zip(result.seconds[: len(passes)], results[0].seconds, strict=False):
            cells += ["failed" if own is None else f"{1000 * own:.3f}", f"{dense / own:.2f}" if own and dense else "-"]
        rows.append([*cells, "-" if result.error is None else f"{result.error:.4f}", entrant.source, entrant.keys])
    return format_table(rows)
