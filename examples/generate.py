"""Generate a video with a diffusers pipeline and a vidattn config, and optionally compare it with dense attention.

On a GPU, released models run in bf16, with Wan's VAE in fp32. The demo model, and everything on a CPU, runs in fp32.
"""

import argparse
import time
from pathlib import Path

import vidattn
from vidattn import scripting
from vidattn.demo import DEFAULT_PROMPT

DEMO_CONFIG = Path(__file__).with_name("auto-any-size.yaml")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="demo", help="a hub name or a folder, but no modular pipeline (default: the demo model)")
    add("--config", help="a preset, a YAML file or a saved folder (default: the one it was trained with, or auto)")
    add("--prompt", help=f"(default: {DEFAULT_PROMPT})")
    scripting.add_generation_flags(parser)
    scripting.add_lora_flags(parser)
    add("--fps", type=scripting.positive_float, help="of the file. It changes no frame (default: the model's own)")
    tiling = "run the VAE in tiles, which takes less memory and changes the pixels a little (default: all but Wan's)"
    add("--tiling", action=argparse.BooleanOptionalAction, help=tiling)
    add("--output", type=Path, default=Path("outputs/video.mp4"), help="an .mp4, a .webp, or a .png for some frames")
    add("--compare", action="store_true", help="also run dense attention, and report times, PSNR and errors")
    add("--ring", type=scripting.positive_int, default=1, help="under torchrun, the ranks in a ring (default: 1, none)")
    args = parser.parse_args(argv)
    demo = scripting.demo_folder(args.model)
    if args.config is None and demo and not (demo / "vidattn.yaml").is_file():
        args.config = str(DEMO_CONFIG)
    if args.prompt is None and not scripting.gives_prompt(args.arg):
        args.prompt = DEFAULT_PROMPT
    return args


def main(argv: list[str] | None = None) -> None:
    args, ranks = parse_arguments(argv), scripting.rank_count()
    if ranks % args.ring:
        raise ValueError(f"--ring must divide the number of processes, {ranks}, got {args.ring}")
    if args.config is not None:
        scripting.check_config(args.config)
    scripting.check_video_path(args.output)
    call = scripting.call_keywords(scripting.pipeline_class(args.model), args)

    pipe = scripting.load_pipeline(args.model, args.offload, args.lora, args.lora_2)
    if args.tiling is not None:
        scripting.set_tiling(pipe, args.tiling)
    if ranks > 1:
        scripting.share_tokens(pipe, args.ring, args.offload)
    vidattn.apply(pipe, *([] if args.config is None else [args.config]))

    name = "default" if args.config is None else Path(args.config).stem
    if args.compare:
        comparison = scripting.Comparison(pipe, call, [args.seed])
        dense, sparse = comparison.stock("dense"), comparison.run(name, args.config)
        clips, lines = {dense.label: dense.clip, sparse.label: sparse.clip}, [sparse.errors, *sparse.notes]
    else:
        start = time.perf_counter()
        with vidattn.record() as calls:
            clip = scripting.generate(pipe, call, args.seed)
        clips, lines = {f"{name}: {time.perf_counter() - start:.2f} s": clip}, [calls]

    if scripting.is_first_rank():
        scripting.write_video(args.output, clips, args.fps)
        print(*filter(None, lines), "", *clips, f"wrote {args.output}", sep="\n")
        if args.compare and sparse.errors:
            sparse.write_errors(stem := args.output.with_suffix(""))
            print(f"wrote {stem}.errors.txt and {stem}.errors.png")


if __name__ == "__main__":
    with scripting.one_line_errors(), scripting.process_group():
        main()
