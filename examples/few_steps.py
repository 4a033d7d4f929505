"""Generate with a checkpoint that was trained for sparse attention and a few steps: FastWan or TurboWan."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel

import vidattn
from vidattn import scripting

MODELS = {"fastwan": "FastVideo/FastWan2.1-T2V-1.3B-Diffusers", "turbowan": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"}
# The noise levels that each was distilled for. TurboDiffusion gives its own as angles.
SIGMAS = {
    "fastwan": [1.0, 0.756757, 0.521739],
    "turbowan": [math.tan(angle) / (1 + math.tan(angle)) for angle in (math.atan(80), 1.5, 1.4, 1.0)],
}


class FewSteps(FlowMatchEulerDiscreteScheduler):
    """Predicts the clean video at each of `levels`, and adds fresh noise for the next. WanPipeline passes no sigmas."""

    levels: list[float]

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        super().set_timesteps(sigmas=self.levels, device=device)


class FewStepsWanPipeline(WanPipeline):
    """Scales the first noise by the first level too."""

    def prepare_latents(self, *arguments: Any) -> torch.Tensor:
        return self.scheduler.levels[0] * super().prepare_latents(*arguments)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoint", choices=list(MODELS), help="its kind, which is also the preset")
    add("--model", help="a hub name or a folder: FastWan's, or for TurboWan the Wan that it came from (default: 1.3B)")
    add("--weights", type=Path, help="TurboWan's .pth file, not quantised")
    add("--config", help="a YAML file in place of the preset, as for another sparsity")
    add("--prompt")
    scripting.add_generation_flags(parser)
    add("--output", type=Path, default=Path("outputs/video.mp4"), help="an .mp4, a .webp, or a .png for some frames")
    args = parser.parse_args(argv)
    if (args.weights is None) == (args.checkpoint == "turbowan"):
        parser.error("turbowan needs --weights, and fastwan reads its own from --model")
    if args.steps not in (None, len(SIGMAS[args.checkpoint])):
        parser.error(f"{args.checkpoint} takes {len(SIGMAS[args.checkpoint])} steps")
    args.model = args.model or MODELS[args.checkpoint]
    return args


def turbowan_transformer(path: Path, model: str, dtype: torch.dtype) -> WanTransformer3DModel:
    """Loads the stock part of a TurboWan file, whose patch embedding is a linear layer where Wan's is a convolution."""
    config = WanTransformer3DModel.load_config(model, subfolder="transformer")
    weights = {
        name.removeprefix("net."): x for name, x in scripting.read_weights(path).items() if ".proj_l." not in name
    }
    if any(x.element_size() == 1 for x in weights.values()) or "patch_embedding.weight" not in weights:
        raise ValueError(f"{path} must be a TurboWan checkpoint that is not quantised")
    patches = weights["patch_embedding.weight"]
    weights["patch_embedding.weight"] = patches.reshape(len(patches), -1, *config["patch_size"])
    return WanTransformer3DModel.from_single_file(weights, config=model, subfolder="transformer", dtype=dtype)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    sigmas, device = SIGMAS[args.checkpoint], scripting.default_device()
    call = {"guidance_scale": 1.0, "num_inference_steps": len(sigmas)} | scripting.call_keywords(WanPipeline, args)
    if args.offload:
        scripting.check_offload()
    scripting.check_video_path(args.output)
    scripting.check_config(args.config or args.checkpoint)

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    parts = {} if args.weights is None else {"transformer": turbowan_transformer(args.weights, args.model, dtype)}
    pipe = FewStepsWanPipeline.from_pretrained(args.model, dtype={"default": dtype, "vae": torch.float32}, **parts)
    pipe.scheduler = FewSteps(stochastic_sampling=True)
    pipe.scheduler.levels = sigmas
    vidattn.apply(pipe, args.config or args.checkpoint, weights=args.weights or args.model)
    scripting.enable_offload(pipe) if args.offload else pipe.to(device)

    # The pipeline gives its scheduler no generator, hence the global seed.
    torch.manual_seed(args.seed)
    clip = scripting.clip_of(pipe, pipe(**call, output_type="np"))
    scripting.write_video(args.output, {args.checkpoint: clip})
    print(f"wrote {args.output}")


if __name__ == "__main__":
    with scripting.one_line_errors():
        main()
