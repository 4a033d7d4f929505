"""Animate an image with Wan 2.2 in four steps, with lightx2v's Lightning LoRAs and offload."""

import argparse
import math
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from PIL import Image, ImageOps

import vidattn
from vidattn import scripting

LIGHTNING = "lightx2v/Wan2.2-Lightning/Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1"
STEPS, SHIFT = 4, 5.0


class EvenSteps(FlowMatchEulerDiscreteScheduler):
    """The LoRAs' noise levels: 1, 0.75, 0.5 and 0.25 before the shift. Each transformer then takes two steps."""

    def set_timesteps(self, num_inference_steps: int, device: torch.device | None = None) -> None:
        super().set_timesteps(sigmas=[1 - step / STEPS for step in range(STEPS)], device=device)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("image", type=Path, help="the first frame")
    add("prompt", help="what happens next")
    add("--model", default="Wan-AI/Wan2.2-I2V-A14B-Diffusers", help="a hub name or a folder")
    add("--lora", default=f"{LIGHTNING}/high_noise_model.safetensors", help="for the first transformer")
    add("--lora-2", default=f"{LIGHTNING}/low_noise_model.safetensors", help="for the second")
    add("--config", default="auto", help="a preset or a YAML file")
    add("--pixels", type=scripting.positive_int, default=480 * 832, help="in a frame, which keeps the image's shape")
    add("--frames", type=scripting.positive_int, default=81, help="one more than a multiple of 4")
    add("--seed", type=int, default=0, help="of the noise")
    offload = "keep each part of the pipeline on the GPU only while it runs"
    add("--offload", action=argparse.BooleanOptionalAction, default=torch.cuda.is_available(), help=offload)
    add("--output", type=Path, default=Path("outputs/video.mp4"), help="an .mp4, a .webp, or a .png for some frames")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    image = ImageOps.exif_transpose(Image.open(args.image)).convert("RGB")
    scale = math.sqrt(args.pixels / (image.width * image.height))
    width, height = (16 * max(1, round(side * scale / 16)) for side in image.size)
    scripting.check_config(args.config)
    scripting.check_video_path(args.output)

    pipe = scripting.load_pipeline(args.model, args.offload, [args.lora], [args.lora_2])
    pipe.scheduler = EvenSteps(shift=SHIFT)
    vidattn.apply(pipe, args.config)  # One call serves both transformers.

    call = {"image": image, "prompt": args.prompt, "height": height, "width": width, "num_frames": args.frames}
    with vidattn.record() as calls:
        clip = scripting.generate(pipe, call | {"num_inference_steps": STEPS, "guidance_scale": 1.0}, args.seed)
    scripting.write_video(args.output, {args.config: clip})
    print(f"{calls}\nwrote {args.output}")


if __name__ == "__main__":
    with scripting.one_line_errors():
        main()
