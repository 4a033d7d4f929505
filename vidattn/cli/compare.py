"""`vidattn compare`"""

import argparse
import shlex
from pathlib import Path

from vidattn.cli.flags import add_generation_flags, add_lora_flags, add_model_flags, positive_int, whole_number
from vidattn.comparing import ERROR_STEPS
from vidattn.diffusers.extra import require


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    configs = "presets, YAML files or saved folders (default: auto and fast)"
    add("configs", nargs="*", default=["auto", "fast"], metavar="CONFIG", help=configs)
    add_model_flags(parser)
    add("--output", type=Path, help="a new or empty folder (default: outputs/compare-1, or the next free number)")
    add_generation_flags(parser)
    add_lora_flags(parser)
    add("--videos", type=positive_int, default=1, help="average over this many seeds, from --seed up (default: 1)")
    short = "replaces each config's rule for short videos. With 0, the demo model's default, any size runs sparse"
    add("--min-tokens", type=whole_number, help=short)
    brief = "the most steps of the extra run that measures a config's errors (default: %(default)s)"
    add("--error-steps", type=positive_int, default=ERROR_STEPS, help=brief)
    add("--save-qkv", action="store_true", help="save up to 1 GiB of the stock run's q, k and v, for `vidattn bench`")


def run(args: argparse.Namespace) -> None:
    """Generates with stock attention and with each config, and reports the time, the memory and the difference."""
    require("diffusers")
    # These import diffusers, which takes seconds that the other commands are spared.
    from vidattn.comparing.comparison import Comparison
    from vidattn.comparing.folder import free_folder, named
    from vidattn.comparing.runner import run_all
    from vidattn.pipelines import loading
    from vidattn.pipelines.configs import check_config
    from vidattn.pipelines.keywords import call_keywords

    if args.seed + args.videos > 2**64:
        raise ValueError("--seed and --videos give a seed of more than 64 bits")
    for config in args.configs:
        check_config(config)
    folder, is_demo = free_folder(args.output), loading.demo_folder(args.model) is not None
    call = call_keywords(loading.pipeline_class(args.model), args)
    if is_demo and args.min_tokens is None:
        args.min_tokens = 0
    folder.mkdir(parents=True, exist_ok=True)
    pipe = loading.load_pipeline(args.model, args.offload, args.lora, args.lora_2)
    comparison = Comparison(pipe, call, range(args.seed, args.seed + args.videos), args.error_steps)
    settings = {"Command": _command(args), "Pipeline": type(pipe).__name__}
    results = run_all(comparison, named(args.configs), args.min_tokens, args.save_qkv, folder, settings)
    if is_demo or loading.default_device() == "cpu":
        print("Sparse attention saves time on a GPU with a long video. The times of this run do not show that.")
    if failed := [result.name for result in results if result.failure]:
        raise ValueError(f"{', '.join(failed)} did not finish")


def _command(args: argparse.Namespace) -> str:
    """Returns a command that repeats the run."""
    names = "model", "prompt", "height", "width", "frames", "steps", "seed", "videos", "min_tokens"
    flags = [(name.replace("_", "-"), getattr(args, name)) for name in names]
    flags += [("arg", f"{name}{':' * is_json}={text}") for name, text, is_json in args.arg]
    flags += [("lora", each) for each in args.lora] + [("lora-2", each) for each in args.lora_2]
    words = [f"--{name}={shlex.quote(str(value))}" for name, value in flags if value is not None]
    return " ".join(["vidattn compare", shlex.join(args.configs), *words, *["--offload"] * args.offload])
