"""Train the demo's video transformer on drawn clips of moving shapes, with any attention config.

The output folder records the config, which generate.py then runs. A batch mixes all noise levels, so a config's `steps`
rules are read as at step 6 of 12. The held-out loss is taken on the same clips, noise and levels for every seed and
device: to compare configs by it, give each run the same --steps.
"""

import argparse
from pathlib import Path

import torch

from vidattn import training
from vidattn.demo import DEMO_MODEL, ClipSize, DemoPipeline, new_transformer
from vidattn.scripting import default_device, one_line_errors, positive_float, positive_int


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--config", default="dense", help="a preset's name or a YAML file (default: dense)")
    add("--init", type=Path, nargs="?", const=DEMO_MODEL, help="fine-tune this folder (alone: the shipped model)")
    add("--output", type=Path, default=Path("outputs/model"), help="a folder (default: outputs/model)")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=positive_float, default=3.0, help="train for this long (default: 3)")
    length.add_argument("--steps", type=positive_int, help="train for this many steps")
    add("--batch", type=positive_int, default=16, help="clips in a step (default: 16)")
    add("--lr", type=positive_float, help="peak learning rate (default: 2e-3, or 5e-4 with --init)")
    add("--seed", type=int, default=0)
    add("--compile", action="store_true", help="compile the transformer's block")
    add("--held-out", type=positive_int, default=256, help="clips in the held-out loss (default: 256)")
    for name, default in ClipSize()._asdict().items():
        add(f"--{name}", type=positive_int, help=f"of a clip (default: {default}, or that of --init)")
    add("--layers", type=positive_int, help="of a new model (default: 5)")
    add("--heads", type=positive_int, help="of a new model, 64 wide each (default: 4)")
    args = parser.parse_args(argv)
    if args.init and (args.layers or args.heads):
        parser.error("--layers and --heads describe a new model, so they cannot be used with --init")
    args.lr = args.lr or (5e-4 if args.init else 2e-3)
    return args


def starting_pipeline(args: argparse.Namespace) -> DemoPipeline:
    loaded = DemoPipeline.load(args.init) if args.init else None
    asked = {name: getattr(args, name) for name in ClipSize._fields if getattr(args, name)}
    size = (loaded.size if loaded else ClipSize())._replace(**asked)
    transformer = loaded.transformer if loaded else new_transformer(args.layers or 5, args.heads or 4)
    return DemoPipeline.around(transformer, size)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    device = default_device()
    if device == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    torch.manual_seed(args.seed)

    pipe = starting_pipeline(args).to(device)
    training.use_attention(pipe.transformer, args.config)
    args.output.mkdir(parents=True, exist_ok=True)
    print(f"{pipe.transformer.num_parameters():,} parameters, {args.config} attention, on {device}")
    if args.init:
        print(f"held-out loss before: {training.held_out_loss(pipe, args.held_out):.6f}")

    options = {name: getattr(args, name) for name in ("steps", "minutes", "batch", "lr", "seed")}
    training.train_demo(pipe, **options, compiled=args.compile)
    training.save_demo(pipe, args.output, args.config)
    print(f"held-out loss: {training.held_out_loss(pipe, args.held_out):.6f}")
    training.write_samples(args.output, args.config, device)
    print(f"wrote the model and samples.png to {args.output}")


if __name__ == "__main__":
    with one_line_errors():
        main()
