"""Save q, k and v from a dense generation of any supported pipeline, for benchmarks.quality.

    python -m benchmarks.capture Wan-AI/Wan2.1-T2V-1.3B-Diffusers outputs/wan.safetensors --prompt "A cat"

The file maps "q", "k" and "v" to [frames, height, width, heads, D]: the video's tokens, without any context, for
every sixth head of every fourth layer at the middle step.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import vidattn
from vidattn.pipelines.loading import call_arguments, load_pipeline
from vidattn.variants import Dense


def capture(pipe: Any, arguments: dict[str, Any], step: int, layer_stride: int, head_stride: int) -> dict[str, Tensor]:
    """Returns q, k and v. Under guidance, they are of the first forward's last sample: the one with the prompt."""
    layers: dict[int, Tensor] = {}
    seen: list[Dense] = []

    @vidattn.register("capturing")
    class Capturing(Dense):
        def forward(self, q: Tensor, k: Tensor, v: Tensor, *, grid: vidattn.Grid, **options: Any) -> Tensor:
            if self not in seen:
                if len(seen) % layer_stride == 0:
                    video = [x[-1, grid.start : grid.start + grid.tokens, ::head_stride] for x in (q, k, v)]
                    layers[len(seen)] = torch.stack(video).unflatten(1, grid[:3]).cpu()
                seen.append(self)
            return super().forward(q, k, v, grid=grid, **options)

    rule = {"steps": {"from": step, "to": step + 1}, "attention": {"type": "capturing"}}
    vidattn.apply(pipe, {"attention": {"type": "dense"}, "overrides": [rule]})
    try:
        pipe(**arguments, generator=torch.Generator().manual_seed(0), output_type="latent")
    finally:
        vidattn.remove(pipe)
    if not layers:
        raise ValueError(f"the generation has no step {step}")
    return {name: x.clone() for name, x in zip("qkv", torch.cat(list(layers.values()), 4), strict=True)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("output", type=Path)
    parser.add_argument("--prompt", required=True)
    for name in ("height", "width", "frames"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--at", type=int, help="the step to save (default: the middle one)")
    parser.add_argument("--layer-stride", type=int, default=4)
    parser.add_argument("--head-stride", type=int, default=6)
    parser.add_argument("--offload", action="store_true")
    args = parser.parse_args(argv)
    if min(args.layer_stride, args.head_stride, args.steps) < 1:
        parser.error("the strides and --steps must be at least 1")
    pipe, step = load_pipeline(args.model, args.offload), args.steps // 2 if args.at is None else args.at
    tensors = capture(pipe, call_arguments(pipe, vars(args), {}), step, args.layer_stride, args.head_stride)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, args.output)


if __name__ == "__main__":
    main()
