"""Error and time beside comfy-kitchen 0.2.44, which holds ComfyUI's built-in attention kernels.

python -m benchmarks.rival error FILE   on q, k and v from benchmarks.activations or .capture
python -m benchmarks.rival time         whole calls against cuDNN

Both need a GPU, and `pip install comfy-kitchen==0.2.44`. A preset's row is its top-level `attention`.
"""

import argparse
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

import vidattn
from benchmarks.calls import PRESETS
from benchmarks.quality import head_errors, load
from benchmarks.timing import Row, label, milliseconds, random_inputs, require_gpu, save, sdpa

SIZE = 128
SHAPES = [((21, 45, 80), 40), ((21, 30, 52), 12), ((10, 30, 52), 12)]
SHARES = 0.1, 0.2  # of the key blocks, for the rival's sparse kernels

Contender = tuple[Callable[..., Tensor], Row]  # a function of q, k, v and `scale`, and the settings that its rows state


def ours(grid: tuple[int, ...]) -> dict[str, Contender]:
    """Returns `dense` in 8 bits, and each preset's sparse call."""
    return {f"vidattn {name}": (partial(vidattn.build(c), grid=grid), {"config": c}) for name, c in PRESETS.items()}


def theirs() -> dict[str, Contender]:
    """Returns the rival's dense int8 kernel, and its two sparse ones at each share."""
    import comfy_kitchen

    if not (comfy_kitchen.int8_attention_is_available() and comfy_kitchen.sol_attn_is_available(head_dim=SIZE)):
        raise SystemExit("comfy-kitchen has no kernels for this GPU, and would time its PyTorch fallback")

    def int8(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        return comfy_kitchen.int8_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=scale).transpose(1, 2)

    calls: dict[str, Callable[..., Tensor]] = {"int8_attention": int8}
    for name, start in (("Sol-Attn", None), ("Spark-Attn", 0)):
        for share in SHARES:
            calls[f"{name} @ {share}"] = partial(comfy_kitchen.sol_attn, topk_ratio=share, key_order_from=start)
    return {f"comfy-kitchen {name}": (call, {"version": version("comfy-kitchen")}) for name, call in calls.items()}


def errors(path: Path) -> None:
    """Saves each call's error against dense attention. Heads are padded with zeros to the size that is timed."""
    tensors, grid = load(path)
    tensors = [x.bfloat16() for x in tensors]
    _, _, heads, size = tensors[0].shape
    error, padded = head_errors(tensors), [F.pad(x, (0, max(0, SIZE - size))) for x in tensors]
    for name, (call, settings) in (ours(grid) | theirs()).items():
        by_head = error(call(*padded, scale=size**-0.5)[..., :size])
        row = {"error": by_head.mean().item(), "worst head": by_head.max().item()}
        save("rival", {f"{path.stem} {label(grid, heads, size)}: {name}": row | settings})


def times() -> None:
    """Saves each call's time at each shape, and its speed over cuDNN's."""
    for grid, heads in SHAPES:
        tensors, setting = random_inputs(math.prod(grid), heads, SIZE), label(grid, heads, SIZE)
        base = milliseconds(partial(sdpa, *tensors), 200)
        save("rival", {f"{setting}: cuDNN": {"ms": base, "ratio": 1.0}})
        for name, (call, settings) in (ours(grid) | theirs()).items():
            own = milliseconds(partial(call, *tensors), 200)
            save("rival", {f"{setting}: {name}": {"ms": own, "ratio": base / own} | settings})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["error", "time"])
    parser.add_argument("file", type=Path, nargs="?")
    args = parser.parse_args()
    if args.part == "error" and args.file is None:
        parser.error("error needs a file")
    require_gpu(parser, args.part)
    if importlib.util.find_spec("comfy_kitchen") is None:
        parser.error("the rival is missing: pip install comfy-kitchen==0.2.44")
    if args.part == "error":
        errors(args.file)
    else:
        times()


if __name__ == "__main__":
    main()
