"""The smallest kernel. Building it takes all that a real one does: the compilers, the cache and the driver."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_one(out: tl.tensor) -> None:
    tl.store(out, 1)


def build() -> None:
    """Compiles the kernel for the current GPU and loads it. Nothing is allocated or launched."""
    grid = 1, 1, 1
    if (compiled := _store_one.warmup(torch.int32, grid=grid)) is not None:  # The interpreter compiles nothing.
        compiled[grid]  # This loads it.
