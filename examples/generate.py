"""Generate a video with a diffusers pipeline and a vidattn config, and optionally compare it with dense attention."""

import argparse
import contextlib
import re
import time
from pathlib import Path
from typing import Any

import ranks
import torch
from arguments import positive_float
from demo_pipeline import DEMO_MODEL, DemoPipeline, is_demo_folder
from diffusers import DiffusionPipeline
from pipeline_output import RATE_KEYWORDS, Clip, clip_of, frame_rate
from video_output import psnr, write_mp4, write_strips

import vidattn
from vidattn.cli import loading
from vidattn.cli.errors import one_line_errors
from vidattn.cli.flags import add_generation_flags, positive_int
from vidattn.cli.keywords import call_keywords
from vidattn.config.rules import load as load_config
from vidattn.config.saved import CONFIG
from vidattn.diffusers.api import transformers_of
from vidattn.diffusers.weights.checkpoints import saved_folder

DEMO_PROMPT = "a yellow triangle moving right"
DEMO_CONFIG = Path(__file__).with_name("auto-any-size.yaml")
WARM_UP_STEPS = 2
SCHEDULE_KEYWORDS = {"sigmas", "timesteps", "strength", "denoise_strength", "ar_step"}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=str(DEMO_MODEL), help="a hub name or a folder (default: the demo model)")
    add("--config", help="a preset, a YAML file or a saved folder (default: the one it was trained with, or auto)")
    add("--prompt", help=f"(default: {DEMO_PROMPT})")
    add_generation_flags(parser)
    add("--fps", type=positive_float, help="of the mp4 (default: the model's own)")
    add("--tiling", action=argparse.BooleanOptionalAction, help="run the VAE in tiles (default: all but Wan's)")
    add("--output", type=Path, default=Path("outputs/video.mp4"), help="an .mp4, or a .png for a strip of frames")
    add("--compare", action="store_true", help="also run dense attention, and report times, PSNR and errors")
    add("--ring", type=positive_int, default=1, help="under torchrun, the ranks in a ring (default: 1, Ulysses alone)")
    args = parser.parse_args(argv)
    if args.config is None and is_demo_folder(Path(args.model)):
        args.config = str(DEMO_CONFIG)
    if args.prompt is None and not any(re.match("prompt$|prompt_embeds", each.name) for each in args.arg):
        args.prompt = DEMO_PROMPT
    return args


def check_arguments(args: argparse.Namespace) -> None:
    """Catch what would otherwise fail only after a download or a generation."""
    if args.output.suffix.lower() not in (".mp4", ".png") or args.output.is_dir():
        raise ValueError(f"--output must be an .mp4 or .png file, not {args.output}")
    if ranks.count() % args.ring:
        raise ValueError(f"--ring must divide the number of processes, {ranks.count()}, got {args.ring}")
    if args.config is not None:
        load_config(args.config if (folder := saved_folder(args.config)) is None else folder / CONFIG)
    args.output.parent.mkdir(parents=True, exist_ok=True)


def load_pipeline(model: str, offload: bool) -> DiffusionPipeline:
    if not is_demo_folder(Path(model)):
        return loading.load_pipeline(model, offload)
    if offload:
        raise ValueError("--offload needs a --model other than the demo's")
    return DemoPipeline.load(Path(model)).to(loading.default_device())


def call_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Return the pipeline's keywords. They are checked against its class, before any weights are fetched."""
    pipeline = DemoPipeline if is_demo_folder(Path(args.model)) else loading.pipeline_class(args.model)
    call = call_keywords(pipeline, args)
    for name in RATE_KEYWORDS:
        if name in call and not (isinstance(call[name], int | float) and call[name] > 0):
            raise ValueError(f"--arg {name} must be above 0, not {call[name]}")
    return call | ({"output_type": "np"} if "output_type" in loading.call_parameters(pipeline) else {})


def generate(pipe: DiffusionPipeline, call: dict[str, Any], seed: int, label: str) -> tuple[Clip, float]:
    """Return the clip and the seconds that the whole pipeline took."""
    pipe.set_progress_bar_config(desc=label)
    synchronise()
    start = time.perf_counter()
    output = pipe(**call, generator=torch.Generator().manual_seed(seed))
    synchronise()
    seconds = time.perf_counter() - start
    return clip_of(pipe, output), seconds


def synchronise() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def apply(pipe: DiffusionPipeline, config: str | None) -> None:
    """Apply a config, or with None the one that vidattn chooses for the model."""
    vidattn.apply(pipe, *([] if config is None else [config]))


def name_of(config: str | None) -> str:
    return "default" if config is None else Path(config).stem


def make_dense(pipe: DiffusionPipeline) -> None:
    """Restore the stock model, except among several ranks, where diffusers' default back end has no ring."""
    if ranks.count() == 1:
        vidattn.remove(pipe)
    else:
        vidattn.apply(pipe, "dense")


def warm_up(pipe: DiffusionPipeline, call: dict[str, Any], config: str | None) -> None:
    """Run both kinds of attention briefly at full size, so that neither time includes compiling or choosing kernels.

    Where `num_inference_steps` alone does not decide the schedule, the runs are whole ones.
    """
    parameter = loading.call_parameters(pipe).get("num_inference_steps")
    steps = parameter and call.get(parameter.name, parameter.default)
    shortened = steps and not call.keys() & SCHEDULE_KEYWORDS
    brief = call | {"num_inference_steps": WARM_UP_STEPS} if shortened else call
    make_dense(pipe)
    generate(pipe, brief, 0, "warm-up, dense")
    apply(pipe, config)
    with contextlib.ExitStack() as hooks:
        for model in transformers_of(pipe) if shortened else ():
            # So brief a run could lie wholly within a config's dense first steps.
            hook = model.register_forward_pre_hook(lambda *_: vidattn.set_step(pipe, steps // 2, steps), prepend=True)
            hooks.enter_context(hook)
        generate(pipe, brief, 0, f"warm-up, {name_of(config)}")
    vidattn.set_step(pipe, None)


def measure(pipe: DiffusionPipeline, call: dict[str, Any], seed: int) -> vidattn.Recording:
    """Generate once more, to measure each layer's error and time. That would slow a run that is timed as a whole."""
    pipe.set_progress_bar_config(desc="measuring")
    with vidattn.record(error=True) as calls:
        pipe(**call, generator=torch.Generator().manual_seed(seed))
    return calls


def report(calls: vidattn.Recording, output: Path) -> None:
    """Print the table of a measured run, and write it and its picture beside the video."""
    table, picture = output.with_suffix(".errors.txt"), output.with_suffix(".errors.png")
    table.write_text(f"{calls}\n", encoding="utf-8")
    calls.picture().save(picture)
    print(f"\n{calls}\n\nwrote {table} and {picture}")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    check_arguments(args)
    call = call_arguments(args)
    pipe = load_pipeline(args.model, args.offload)
    if args.tiling is not None:
        loading.set_tiling(pipe, args.tiling)
    if ranks.count() > 1:
        ranks.share_tokens(pipe, args.ring, args.offload)
    apply(pipe, args.config)
    if args.compare:
        warm_up(pipe, call, args.config)

    name = name_of(args.config)
    with vidattn.record() as calls:
        (video, sound), seconds = generate(pipe, call, args.seed, name)
    videos = {f"{name}: {seconds:.2f} s": video}
    if args.compare:
        measured = measure(pipe, call, args.seed)
        make_dense(pipe)
        (dense, _), dense_seconds = generate(pipe, call, args.seed, "dense")
        videos = {
            f"dense: {dense_seconds:.2f} s": dense,
            f"{name}: {seconds:.2f} s ({dense_seconds / seconds:.2f}x), PSNR {psnr(video, dense):.1f} dB": video,
        }
    if not ranks.is_first():
        return
    print(calls, *videos, sep="\n")

    if args.output.suffix.lower() == ".png":
        write_strips(args.output, videos)
    else:
        own_fps = frame_rate(pipe, call)
        fps = args.fps or own_fps
        if sound is not None:  # At another frame rate, the sound keeps up with the picture.
            sound = sound._replace(rate=round(sound.rate * fps / own_fps))
        write_mp4(args.output, videos, fps, sound)
    print(f"wrote {args.output}")
    if args.compare:
        report(measured, args.output)


if __name__ == "__main__":
    with one_line_errors(), ranks.process_group():
        main()
