"""Fine-tune a pipeline's transformers for sparse attention, by distilling from their own dense attention.

Run the same command again to resume.
"""

import argparse
from pathlib import Path

from vidattn.scripting import add_generation_flags, one_line_errors, positive_float, positive_int
from vidattn.training import Distillation, distil


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a hub name or a folder (default: the demo model)")
    add("--config", help="a preset's name or a YAML file (default: %(default)s)")
    add("--prompts", type=Path, help="a text file with a prompt on each line (default, for the demo model: its 72)")
    add("--output", type=Path, help="a folder (default: %(default)s)")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--rank", type=positive_int, help=f"of the LoRA (default: {Distillation.rank})")
    kind.add_argument("--full", action="store_true", help="train all the weights, with no LoRA")
    add("--train-steps", type=positive_int, help="steps of the optimizer (default: %(default)s)")
    add("--batch", type=positive_int, help="prompts in a generation, and so in a forward (default: %(default)s)")
    add("--accumulate", type=positive_int, help="forwards in a step, on each process (default: %(default)s)")
    add("--lr", type=positive_float, help="peak learning rate (default: by the model's width)")
    add("--save-every", type=positive_int, help="steps between checkpoints (default: %(default)s)")
    add_generation_flags(parser)
    parser.set_defaults(**vars(Distillation(rank=None, arg=[])))
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> tuple[float, float]:
    settings = vars(parse_arguments(argv))
    settings["rank"] = None if settings.pop("full") else settings["rank"] or Distillation.rank
    return distil(Distillation(**settings))


if __name__ == "__main__":
    with one_line_errors():
        main()
