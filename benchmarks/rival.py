"""The presets beside comfy-kitchen 0.2.44, which holds ComfyUI's built-in attention kernels.

python -m benchmarks.rival time             whole calls at a late step, against cuDNN
python -m benchmarks.rival run              a whole run of Wan 1.3B at 81 frames, as `benchmarks.runs` times it
python -m benchmarks.rival videos WEIGHTS   the footage model's PSNR, as `benchmarks.fidelity` measures it

All need a GPU, and `pip install comfy-kitchen==0.2.44`. The row "node" has the defaults of ComfyUI's own node, which in
whole runs and videos include a fifth of the steps in dense attention.
"""

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import vidattn
from benchmarks import fidelity, footage, runs
from benchmarks.calls import PRESETS
from benchmarks.timing import by_turns, require_gpu, save, sdpa
from benchmarks.zoo import WAN_1B, WAN_14B, WAN_SHORT

SIZE = 128  # The node takes no other head size, so smaller heads are padded with zeros.
KERNELS: dict[str, dict[str, Any] | None] = {
    "int8_attention": None,
    "node": {"tau": 1.3, "token_aug": 256},
    "Sol-Attn at 20%": {"topk_ratio": 0.2},
    "Spark-Attn at 10%": {"topk_ratio": 0.1, "key_order_from": 0},
}
SETTINGS = fidelity.Setting(20, 4.0, 16, 40), fidelity.Setting(20, 4.0, 48, 24)


class Kitchen(vidattn.Attention):
    """One of `KERNELS`."""

    def __init__(self, kernel: str) -> None:
        super().__init__()
        self.options = KERNELS[kernel]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, **_: Any) -> Tensor:
        import comfy_kitchen

        size, dtype = q.shape[3], v.dtype
        tensors = [x.to(dtype) if size == SIZE else F.pad(x.to(dtype), (0, SIZE - size)) for x in (q, k, v)]
        if self.options is None:
            out = comfy_kitchen.int8_attention(*(x.transpose(1, 2) for x in tensors), scale=scale or size**-0.5)
            return out.transpose(1, 2)[..., :size]
        return comfy_kitchen.sol_attn(*tensors, scale=scale or size**-0.5, **self.options)[..., :size]


def configs() -> dict[str, Any]:
    """Returns both defaults. The node gets our kernel for norm and RoPE, as ComfyUI has one of its own."""
    vidattn.register("kitchen")(Kitchen)
    warmup = [{"steps": {"first": "20%"}, "attention": "dense"}]
    node = {"attention": {"type": "kitchen", "kernel": "node"}, "overrides": warmup, "fuse_norm_rope": True}
    return {"auto": "auto", "comfy-kitchen node": node}


def times() -> None:
    layers = {name: vidattn.build(config) for name, config in PRESETS.items()}
    layers |= {f"comfy-kitchen {name}": Kitchen(name) for name in KERNELS}
    for shape in (WAN_14B, WAN_1B, WAN_SHORT):
        tensors = shape.inputs()
        calls = [partial(sdpa, *tensors), *(partial(layer, *tensors, grid=shape.grid) for layer in layers.values())]
        stock, *others = by_turns(calls, rounds=1 if shape is WAN_14B else 3, duration=60)
        save("rival", {f"{x}: {shape}": {"ms": ms, "ratio": stock / ms} for x, ms in zip(layers, others, strict=True)})


def run() -> None:
    spec, contenders = runs.MODELS["wan-1.3b"], configs()
    model = runs.random_model(spec)
    timed = partial(runs.timed_run, model, runs.prepared(spec.inputs(model.config, WAN_1B.grid), "cuda"), runs.STEPS)
    stock = timed()
    for name, config in contenders.items():
        seconds = timed(config)
        save("rival", {f"{name}: {spec.label}, 81 frames": {"s": seconds, "ratio": stock / seconds}})


def videos(model: Any) -> None:
    contenders = configs()
    for setting in SETTINGS:
        rows = fidelity.measure(model, contenders, setting)
        save("rival", {name: {"PSNR": row["PSNR"], "worst PSNR": row["worst PSNR"]} for name, row in rows.items()})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["time", "run", "videos"])
    parser.add_argument("weights", type=Path, nargs="?")
    args = parser.parse_args()
    if args.part == "videos" and args.weights is None:
        parser.error("videos needs the footage model's weights")
    require_gpu(parser, args.part)
    if importlib.util.find_spec("comfy_kitchen") is None:
        parser.error("the rival is missing: pip install comfy-kitchen==0.2.44")
    import comfy_kitchen

    if not (comfy_kitchen.int8_attention_is_available() and comfy_kitchen.sol_attn_is_available(head_dim=SIZE)):
        parser.error("comfy-kitchen has no kernels for this GPU, and would time its PyTorch fallback")
    if args.part == "videos":
        videos(footage.load(args.weights).cuda())
    else:
        {"time": times, "run": run}[args.part]()


if __name__ == "__main__":
    main()
