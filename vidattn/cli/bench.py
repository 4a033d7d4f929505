"""`vidattn bench`: times whole calls of variants on random inputs."""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from vidattn.cli.flags import grid_sizes, positive_int
from vidattn.config.build import build_at
from vidattn.config.describe import distinct_variants
from vidattn.config.errors import Place
from vidattn.config.reader import Source
from vidattn.core.grid import Grid
from vidattn.core.table import format_table
from vidattn.recording import stopwatch
from vidattn.schedule import attend
from vidattn.tuning.candidates import DENSE
from vidattn.variants.base import Attention

DEFAULT_CONFIGS: tuple[Source, ...] = ({"type": "bsa"}, {"type": "bsa", "fill": "centroids"}, {"type": "cluster"})
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

SECONDS = 0.4  # For each figure, unless the fewest calls take longer.
MIN_CALLS, MAX_CALLS = 3, 100


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("configs", nargs="*", help="presets or YAML files (default: bsa, bsa with fill, and cluster)")
    add("--grid", type=grid_sizes, help="in tokens, as FRAMESxHEIGHTxWIDTH (default: 21x30x52, or 8x16x16 on a CPU)")
    add("--heads", type=positive_int, default=12, help="(default: 12)")
    add("--head-size", type=positive_int, default=128, help="(default: 128)")
    add("--batch", type=positive_int, default=1, help="(default: 1)")
    add("--dtype", choices=list(DTYPES), help="(default: bf16, or fp32 on a CPU)")
    add("--backward", action="store_true", help="also time the backward pass")


def run(args: argparse.Namespace) -> None:
    """Times variants against PyTorch's SDPA on this machine."""
    variants = distinct_variants([DENSE.attention, *(args.configs or DEFAULT_CONFIGS)])
    gpu = torch.cuda.is_available()
    grid = args.grid or (Grid(21, 30, 52) if gpu else Grid(8, 16, 16))
    dtype = args.dtype or ("bf16" if gpu else "fp32")
    generator = torch.Generator("cuda" if gpu else "cpu").manual_seed(0)
    shape = args.batch, grid.tokens, args.heads, args.head_size
    inputs = [torch.randn(shape, generator=generator, device=generator.device, dtype=DTYPES[dtype]) for _ in range(3)]
    sizes = {"dim": args.heads * args.head_size, "heads": args.heads, "head_dim": args.head_size}
    times = [_seconds(build_at(each, Place(), sizes), inputs, grid, args.backward) for each in variants.values()]

    print(
        f"{torch.cuda.get_device_name() if gpu else 'CPU'}, torch {torch.__version__}, {dtype}, batch {args.batch}, "
        f"grid {'x'.join(map(str, grid[:3]))} ({grid.tokens:,} tokens), {args.heads} heads of {args.head_size}"
    )
    rows = [["Forward, ms", "x SDPA", *(["Backward, ms", "x SDPA"] if args.backward else []), "Attention"]]
    for name, own in zip(variants, times, strict=True):
        pairs = zip(own, times[0], strict=True)
        rows.append([*(cell for mine, dense in pairs for cell in (f"{1000 * mine:.3f}", f"{dense / mine:.2f}")), name])
    print(format_table(rows))


def _seconds(variant: Attention, inputs: list[Tensor], grid: Grid, backward: bool) -> list[float]:
    """Times a forward call, and then a backward call if it is asked for."""
    device = inputs[0].device
    call = lambda *qkv: attend(variant.to(device, inputs[0].dtype), *qkv, inputs[0].flatten(2), grid=grid)  # noqa
    with torch.no_grad():
        times = [_median(device, lambda: call(*inputs))]
    if backward:
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = call(*leaves)
        times.append(_median(device, lambda: torch.autograd.grad(out, leaves, inputs[0], retain_graph=True)))
    return times


def _median(device: torch.device, call: Callable[[], object]) -> float:
    """Returns the median time of `call` in seconds, after one call that compiles."""
    call()
    estimate = stopwatch.timed(device, call)[1]()
    count = min(MAX_CALLS, max(MIN_CALLS, round(SECONDS / estimate)))
    times = [stopwatch.timed(device, call)[1] for _ in range(count)]
    return statistics.median(read() for read in times)
