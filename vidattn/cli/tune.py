"""`vidattn tune`"""

import argparse

import torch

from vidattn.backends import readiness
from vidattn.cli.flags import add_generation_flags, add_lora_flags, add_model_flags, share
from vidattn.config.describe import distinct_variants
from vidattn.diffusers.extra import require
from vidattn.tuning.candidates import DEFAULT_BUDGET, as_candidates


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_flags(parser)
    add("--budget", type=share, default=DEFAULT_BUDGET, help="the error allowed, as 0.05 or 5%% (default: %(default)s)")
    add("--candidates", nargs="+", metavar="CONFIG", help="choose among the variants in these presets or YAML files")
    add("--output", default="tuned.yaml", help="the picture goes beside it (default: %(default)s)")
    add_generation_flags(parser)
    add_lora_flags(parser)


def run(args: argparse.Namespace) -> None:
    """Calibrates on one dense generation, and writes the fastest config within an error budget."""
    require("diffusers")
    # These import diffusers, which takes seconds that the other commands are spared.
    from vidattn.pipelines import loading
    from vidattn.pipelines.keywords import call_keywords
    from vidattn.tuning.api import tune
    from vidattn.tuning.result import check_budget, output_paths

    check_budget(args.budget)
    config, picture = output_paths(args.output)
    candidates = None if args.candidates is None else list(distinct_variants(args.candidates).values())
    as_candidates(candidates)
    readiness.check(torch.device(loading.default_device()))
    call = call_keywords(loading.pipeline_class(args.model), args)
    pipe = loading.load_pipeline(args.model, args.offload, args.lora, args.lora_2)
    if not hasattr(pipe, "scheduler"):
        raise ValueError(f"{type(pipe).__name__} is not supported: it has no scheduler")
    call["generator"] = torch.Generator().manual_seed(args.seed)
    tuning = tune(pipe, budget=args.budget, candidates=candidates, output=config, **call)
    print(f"estimated error {tuning.error:.2%}, self-attention {tuning.speedup:.2f}x as fast as dense")
    print(f"wrote {config} and {picture}")
