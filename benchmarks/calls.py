"""Forward calls of the presets and the variants, beside cuDNN and their own CUDA graph's replay, in bf16.

python -m benchmarks.calls
"""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import vidattn
from benchmarks.timing import by_turns, label, random_inputs, run_parts, save, sdpa
from vidattn.config.rules import load

GRIDS, HEADS, SIZE = [(5, 30, 52), (10, 30, 52), (21, 30, 52)], 12, 128
PRESETS = {name: load(name).rules[0].attention for name in ("auto", "fast")}  # their sparse calls
PRESETS["dense, 8bit"] = {"type": "dense", "precision": "8bit"}
LARGE = ((21, 45, 80), 40, 128), ((13, 30, 45), 48, 64)  # Only the presets' calls are timed at these.
VARIANTS = PRESETS | {
    "bsa": {"type": "bsa"},
    "bsa, 8bit": {"type": "bsa", "precision": "8bit"},
    "bsa, fill": {"type": "bsa", "fill": "centroids"},
    "cluster": {"type": "cluster"},
    "cluster, 8bit": {"type": "cluster", "precision": "8bit"},
    "cluster, correction": {"type": "cluster", "correction": True},
    "topk": {"type": "topk"},
    "tile": {"type": "tile"},
    "radial": {"type": "radial"},
}
ROUNDS, ROUND_MS = 3, 150


def host_milliseconds(call: Callable[[], object]) -> float:
    """Returns how long a call takes to return when the GPU is idle."""
    times = []
    for _ in range(11):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def replay_of(call: Callable[[], object]) -> Callable[[], None]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def speed() -> None:
    for shape in (*((grid, HEADS, SIZE) for grid in GRIDS), *LARGE):
        grid, heads, size = shape
        tensors = random_inputs(math.prod(grid), heads, size)
        for name, config in (PRESETS if shape in LARGE else VARIANTS).items():
            call = partial(vidattn.build(config), *tensors, grid=grid)
            calls = partial(sdpa, *tensors), call, replay_of(call)
            dense, plain, replay = by_turns(calls, ROUNDS, ROUND_MS)
            row = {"cuDNN ms": dense, "ms": plain, "ratio": dense / plain, "replay ms": replay}
            save("calls", {f"{label(*shape)}: {name}": row | {"host ms": host_milliseconds(call)}})


if __name__ == "__main__":
    run_parts(__doc__, {"speed": speed})
