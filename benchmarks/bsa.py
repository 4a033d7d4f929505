"""Whole calls of bsa at sparsity 0.875 in bf16, beside dense cuDNN and FlexAttention.

python -m benchmarks.bsa [speed] [memory] [first-call]
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import vidattn
from benchmarks.calls import PRESETS
from benchmarks.timing import compare, label, random_inputs, run_parts, save, scratch_bytes, sdpa
from vidattn.ops import cache

SHAPES = [((21, 45, 80), 40, 128), ((21, 30, 52), 12, 128), ((13, 30, 45), 48, 64)]
LONG, LONGEST = ((75, 100, 100), 4, 128), ((210, 45, 80), 40, 128)
LAYER = vidattn.build({"type": "bsa", "sparsity": 0.875})


def flex(tokens: int, heads: int) -> Callable[..., Tensor]:
    """Returns FlexAttention's kernel on as many random blocks as bsa keeps. It pays for no ordering or selection."""
    blocks = math.ceil(tokens / 128)
    indices = torch.rand(1, heads, blocks, blocks, device="cuda").argsort().int()
    indices[..., : blocks // 8] = indices[..., : blocks // 8].sort().values
    counts = indices.new_full(indices.shape[:3], blocks // 8)
    mask = BlockMask.from_kv_blocks(counts * 0, indices, counts, indices, seq_lengths=(tokens, tokens))
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda *tensors: compiled(*(x.transpose(1, 2) for x in tensors), block_mask=mask).transpose(1, 2)


def settings(grid: tuple[int, ...]) -> dict[str, Callable[..., Tensor]]:
    def variant(**config: object) -> Callable[..., Tensor]:
        return partial(vidattn.build({"type": "bsa", **config}), grid=grid)

    def forward_only(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.no_grad()(layer)

    def repeatable(*tensors: Tensor) -> Tensor:
        """Turns the deterministic mode on. It stays on for the backward pass, so this is timed last."""
        torch.utils.deterministic.fill_uninitialized_memory = False
        torch.use_deterministic_algorithms(True, warn_only=True)
        return LAYER(*tensors, grid=grid)

    return {
        "bsa, chunk 4x4x4": variant(chunk=(4, 4, 4)),
        "bsa, 8bit": forward_only(variant(precision="8bit")),
        "bsa, fill": variant(fill="centroids"),
        "cluster": variant(type="cluster"),
        "cluster, correction": variant(type="cluster", correction=True),
        "cluster, 8bit": forward_only(variant(type="cluster", precision="8bit")),
        "cluster, order reused": forward_only(variant(type="cluster", reuse=10**6)),
        "bsa, deterministic": repeatable,
    }


def speed() -> None:
    # Timing one backward pass many times needs its saved tensors kept.
    torch._functorch.config.donated_buffer = False
    for grid, heads, size in SHAPES:
        tensors = random_inputs(math.prod(grid), heads, size)
        peers = {"cuDNN": sdpa, "FlexAttention": flex(math.prod(grid), heads), "bsa": partial(LAYER, grid=grid)}
        if (grid, heads, size) == SHAPES[0]:
            peers |= settings(grid)
        compare("bsa", label(grid, heads, size), peers, tensors)
        torch.use_deterministic_algorithms(False)


def memory() -> None:
    cases = [*(("bsa", shape) for shape in (*SHAPES, LONG)), *((name, LONGEST) for name in ("bsa", "tile", "radial"))]
    cases += [("auto", shape) for shape in (*SHAPES[:2], LONGEST)]
    for name, (grid, heads, size) in cases:
        tensors = random_inputs(math.prod(grid), heads, size)
        cache.clear()  # The plan's constants count too.
        ratio = (
            scratch_bytes(partial(vidattn.build(PRESETS.get(name, {"type": name})), grid=grid), tensors)
            / tensors[1].nbytes
        )
        save("bsa", {f"{label(grid, heads, size)}: scratch memory of {name}": {"times k": ratio}})
        del tensors


def time_first_call() -> None:
    grid, heads, size = SHAPES[0]
    leaves = [x.requires_grad_() for x in random_inputs(math.prod(grid), heads, size)]
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = LAYER(*leaves, grid=grid)
    torch.cuda.synchronize()
    middle = time.perf_counter()
    out.backward(torch.ones_like(out))
    torch.cuda.synchronize()
    save("bsa", {"first call, empty cache": {"forward s": middle - start, "backward s": time.perf_counter() - middle}})


def first_call() -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = "from benchmarks.bsa import time_first_call; time_first_call()"
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_CACHE_DIR": folder}, check=True)


if __name__ == "__main__":
    run_parts(__doc__, {"speed": speed, "memory": memory, "first-call": first_call})
