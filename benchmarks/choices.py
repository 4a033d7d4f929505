"""The measurements behind two choices: the token order, and a fresh order at each step.

python -m benchmarks.choices order FILE          bsa's error under each order, on grids that do not divide
python -m benchmarks.choices reuse               cluster with the order of an earlier step, on the demo model
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import vidattn
from benchmarks.quality import DEVICE, head_errors, load
from vidattn.demo import DemoPipeline
from vidattn.variants import Dense

CROPS = [(21, 15, 13), (21, 14, 16), (13, 15, 14), (30, 13, 12), (9, 14, 15), (3, 15, 16)]


def chunks_first(grid: tuple[int, ...], border_in_chunks: bool) -> Tensor:
    """Orders whole chunks first, then the border's tokens in raster order or chunk by chunk."""
    places, chunk = torch.cartesian_prod(*map(torch.arange, grid)), torch.tensor([4, 4, 8])
    border = (places // chunk >= torch.tensor(grid) // chunk).any(1)
    numbers = (places // chunk * torch.tensor([2**20, 2**10, 1])).sum(1)
    return torch.where(border, 2**30 + numbers * border_in_chunks, numbers).argsort(stable=True)


def order(path: Path) -> None:
    layer, found = vidattn.build({"type": "bsa", "sparsity": 0.75}), defaultdict(list)
    for crop in CROPS:
        tensors, grid = load(path, crop)
        error = head_errors(tensors)
        found["serpentine"].append(error(layer(*tensors, grid=grid)).mean())
        found["raster"].append(error(layer(*tensors)).mean())
        for name, in_chunks in (("whole chunks, raster border", False), ("whole chunks, partial chunks", True)):
            tokens = chunks_first(grid, in_chunks)
            found[name].append(error(layer(*(x[:, tokens] for x in tensors))[:, tokens.argsort()]).mean())
    for name, values in found.items():
        print(f"{name}: {torch.stack(values).mean():.3f}")


def reuse() -> None:
    found = defaultdict(list)

    @vidattn.register("ageing")
    class Ageing(Dense):
        def __init__(self) -> None:
            super().__init__()
            self.earlier: list[tuple[Tensor, Tensor]] = []

        def forward(self, q: Tensor, k: Tensor, v: Tensor, *, grid: vidattn.Grid, **options: Any) -> Tensor:
            self.earlier, dense = [(q, k), *self.earlier[:2]], super().forward(q, k, v)
            for age in range(3 if len(self.earlier) == 3 else 0):
                layer = vidattn.build({"type": "cluster", "reuse": 2})
                layer(*self.earlier[age], v, grid=grid)
                out = layer(q, k, v, grid=grid)
                found[age].append((out - dense).norm(dim=(1, 3)) / dense.norm(dim=(1, 3)))
            return dense

    pipe = DemoPipeline.load().to(DEVICE)
    vidattn.apply(pipe, {"type": "ageing"})
    pipe(["a red circle moving up", "a cyan square moving left"], generator=torch.Generator().manual_seed(0))
    for age, values in found.items():
        print(f"an order {age} steps old: {torch.stack(values).mean():.3f}")


if __name__ == "__main__":
    parts = {"order": (order, 1), "reuse": (reuse, 0)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", type=Path, nargs="*")
    args = parser.parse_args()
    function, files = parts[args.part]
    if len(args.files) != files:
        parser.error(f"{args.part} takes {files} files")
    with torch.no_grad():
        function(*args.files)
