"""Times the builds for Ampere and Ada on a newer card, against PyTorch's FlashAttention-2 on that card.

python -m benchmarks.older_gpus [sm80 sm86 sm89]

The driver compiles a build's PTX for the card that it has.
Shared memory is padded, so that an SM holds no more programs than the target's would. That shows that the target's code
is right and fits. It does not show that card's speed, registers or scheduling. Hopper emulates Ada's fp8 product, so an
int8 product of the same shape stands in for its time.
"""

import contextlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton
from torch.nn.attention import SDPBackend
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

import vidattn
from benchmarks.timing import label, milliseconds, random_inputs, run_parts, save, sdpa
from vidattn.ops import cache

SHAPES = [((21, 30, 52), 12, 128), ((13, 30, 45), 48, 64)]
SHARED_BYTES = {"sm80": 164 * 1024, "sm86": 100 * 1024, "sm89": 100 * 1024}  # of an SM
RESERVED_BYTES = 1024  # of those, for each program
CASES = {
    "bf16": (torch.bfloat16, {"type": "bsa", "sparsity": 0}),
    "fp16": (torch.float16, {"type": "bsa", "sparsity": 0}),
    "8 bits": (torch.bfloat16, {"type": "dense", "precision": "8bit"}),
}

_builds: dict[tuple[object, ...], Any] = {}  # Triton keeps a kernel's builds by device, so each target's are kept here.


def padded_shared(shared: int, architecture: str) -> int:
    """Returns the shared memory to ask for, so that an SM here holds no more programs than one of that architecture."""
    programs = SHARED_BYTES[architecture] // (shared + RESERVED_BYTES)
    if not programs:
        raise triton.OutOfResources(shared, SHARED_BYTES[architecture] - RESERVED_BYTES, "shared memory")
    own = torch.cuda.get_device_properties().shared_memory_per_multiprocessor
    return max(shared, own // (programs + 1) - RESERVED_BYTES + 128)


def with_int8_for_fp8(ptx: str) -> str:
    """Swaps each fp8 product for the int8 one of the same shape, which spoils the results."""
    return re.sub(r"(mma\.sync\S*)\.f32\.e4m3\.e4m3\.f32", r"\1.s32.s8.s8.s32", ptx)


@contextlib.contextmanager
def built_for(architecture: str, timing_only: bool = False) -> Iterator[None]:
    """Within the block, Triton compiles for an older architecture, and the current GPU runs those builds' PTX.

    Hopper only emulates Ada's fp8 product. With `timing_only`, an int8 product stands in for it.
    """
    run, load = JITFunction.run, CompiledKernel._init_handles
    target = GPUTarget("cuda", int(architecture.removeprefix("sm")), 32)

    def run_apart(kernel: Any, *arguments: Any, **options: Any) -> Any:
        builds = _builds.setdefault((kernel, architecture, timing_only), defaultdict(kernel.create_binder))
        with mock.patch.object(kernel, "device_caches", builds):
            return run(kernel, *arguments, **options)

    def load_ptx(kernel: Any) -> None:
        if kernel.module is None:
            ptx, shared = kernel.asm["ptx"], padded_shared(kernel.metadata.shared, architecture)
            kernel.kernel = (with_int8_for_fp8(ptx) if timing_only else ptx).encode()
            kernel.metadata = kernel.metadata._replace(shared=shared)
            kernel.packed_metadata = triton.compiler.make_backend(target).pack_metadata(kernel.metadata)
        load(kernel)

    with (
        mock.patch.object(triton.runtime.driver.active, "get_current_target", lambda: target),
        mock.patch.object(JITFunction, "run", run_apart),
        mock.patch.object(CompiledKernel, "_init_handles", load_ptx),
    ):
        cache.clear()
        try:
            yield
        finally:
            cache.clear()


def measure(architecture: str) -> None:
    """Saves the time of whole calls that keep every block, and how far their output is from FlashAttention-2's."""
    for (grid, heads, size), (name, (dtype, config)) in itertools.product(SHAPES, CASES.items()):
        tensors = [x.to(dtype) for x in random_inputs(math.prod(grid), heads, size)]
        flash = partial(sdpa, *tensors, backend=SDPBackend.FLASH_ATTENTION)
        ours = partial(vidattn.build(config), *tensors, grid=grid)
        with built_for(architecture):
            wanted = flash().float()
            error = ((ours() - wanted).norm() / wanted.norm()).item()
        stand_in = architecture == "sm89" and "precision" in config
        with built_for(architecture, stand_in):
            base, own = milliseconds(flash, 150), milliseconds(ours, 150)
        row = {"ms": own, "FlashAttention-2 ms": base, "ratio": base / own, "error": error}
        key = f"{label(grid, heads, size)}: {architecture}, {name}{', timed with int8 for fp8' if stand_in else ''}"
        save("older_gpus", {key: row})


def main() -> None:
    run_parts(__doc__, {architecture: partial(measure, architecture) for architecture in SHARED_BYTES})


if __name__ == "__main__":
    main()
