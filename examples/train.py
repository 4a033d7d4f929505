"""Train the demo's video transformer on drawn clips of moving shapes, with any attention config."""

import argparse
import itertools
import sys
import time
from pathlib import Path

import torch
from arguments import positive_float
from demo_pipeline import (
    DEFAULT_STEPS,
    DEMO_MODEL,
    DemoPipeline,
    check_size,
    new_transformer,
    noise_shift,
    predict_clean,
)
from muon import BatchedMuon, adamw
from shapes import PROMPTS, ClipPainter, ClipSize
from torch import Tensor, nn
from tqdm import tqdm
from video_output import write_strips

import vidattn
from vidattn.cli.errors import one_line_errors
from vidattn.cli.flags import positive_int
from vidattn.cli.loading import default_device

WARMUP_SHARE, DECAY_SHARE = 0.03, 0.7
REPORT_EVERY = 50
HELD_OUT_SEED, HELD_OUT_BATCH = 2**31 - 1, 8
SAMPLE_PROMPTS = [PROMPTS[i] for i in (0, 17, 34, 39, 53, 68, 9, 18, 27, 46, 49, 67)]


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
    check_size(size)
    transformer = loaded.transformer if loaded else new_transformer(args.layers or 5, args.heads or 4)
    return DemoPipeline.around(transformer, size)


def denoising_loss(transformer: nn.Module, painter: ClipPainter, count: int) -> Tensor:
    """Return the weighted squared error of the clean clips that the model estimates from `count` new noisy ones."""
    device = transformer.device
    random = {"generator": painter.generator, "device": painter.device}
    clean, labels = painter.sample(count)
    noise = torch.randn(clean.shape, **random)
    # One level from each of `count` equal ranges steadies the gradient.
    level = (torch.arange(count, device=painter.device) + torch.rand(count, **random)) / count
    clean, labels, noise, level = (tensor.to(device) for tensor in (clean, labels, noise, level))

    shift = noise_shift(painter.size)
    sigma = shift * level / (1 + (shift - 1) * level)
    noisy = clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1))
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        estimate = predict_clean(transformer, noisy, sigma, labels)
    # Errors at low noise are small, but they are the ones left in the final frames.
    return ((estimate - clean).square().mean(dim=(1, 2, 3, 4)) / (level + 0.1)).mean()


@torch.no_grad()
def held_out_loss(pipe: DemoPipeline, clips: int) -> float:
    # Drawn on the CPU, so that every run on every device is judged on the same clips, noise and levels.
    painter = ClipPainter(pipe.size, torch.Generator().manual_seed(HELD_OUT_SEED))
    counts = [min(HELD_OUT_BATCH, clips - start) for start in range(0, clips, HELD_OUT_BATCH)]
    # One evaluation would not repay compiling the block again without gradients.
    with torch.compiler.set_stance("force_eager"):
        return sum(count * denoising_loss(pipe.transformer, painter, count).item() for count in counts) / clips


def make_optimizers(transformer: nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    hidden, others = [], []
    for name, parameter in transformer.named_parameters():
        is_hidden = parameter.ndim == 2 and not name.startswith("proj_out") and "linear_1" not in name
        (hidden if is_hidden else others).append(parameter)
    return [BatchedMuon(hidden, lr), adamw(others, lr)]


def train(pipe: DemoPipeline, args: argparse.Namespace) -> None:
    transformer = pipe.transformer.train()
    painter = ClipPainter(pipe.size, torch.Generator(pipe.device).manual_seed(args.seed))
    optimizers = make_optimizers(transformer, args.lr)
    if args.compile:
        transformer.compile_repeated_blocks(dynamic=False)
    # A first pass compiles the kernels before the clock starts.
    denoising_loss(transformer, painter, args.batch).backward()

    bar_format = "training {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"
    bar = tqdm(total=1.0, bar_format=bar_format, mininterval=0.5 if sys.stderr.isatty() else 10, miniters=0)
    recent_losses = []
    start = time.perf_counter()
    for step in itertools.count():
        done = (step + 0.5) / args.steps if args.steps else (time.perf_counter() - start) / (60 * args.minutes)
        if done >= 1:
            break
        transformer.zero_grad()
        loss = denoising_loss(transformer, painter, args.batch)
        loss.backward()
        nn.utils.clip_grad_norm_(transformer.parameters(), 0.5)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = args.lr * min(done / WARMUP_SHARE, 1.0, (1 - done) / DECAY_SHARE)
            optimizer.step()

        # Reading the loss waits for the device, so it is done rarely.
        recent_losses.append(loss.detach())
        if step % REPORT_EVERY == 0:
            mean_loss = torch.stack(recent_losses).mean()
            if not mean_loss.isfinite():
                raise ValueError(f"the loss is {mean_loss.item()} at step {step}; try a lower --lr than {args.lr}")
            bar.set_postfix_str(f"step {step}, loss {mean_loss.item():.5f}", refresh=False)
            recent_losses.clear()
        bar.update(done - bar.n)
    bar.n = 1.0
    bar.close()
    transformer.eval()
    print(f"trained for {step} steps in {time.perf_counter() - start:.0f} s")


def use_attention(model: DemoPipeline | nn.Module, config: str) -> bool:
    """Apply the config, except that dense is left to stock diffusers: a baseline should owe nothing to vidattn."""
    if config != "dense":
        vidattn.apply(model, config)
    return config != "dense"


def write_samples(folder: Path, config: str, device: str) -> None:
    pipe = DemoPipeline.load(folder).to(device)
    use_attention(pipe, config)
    videos = pipe(SAMPLE_PROMPTS, generator=torch.Generator().manual_seed(0)).frames
    write_strips(folder / "samples.png", dict(zip(SAMPLE_PROMPTS, videos, strict=True)))


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    device = default_device()
    if device == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    torch.manual_seed(args.seed)

    pipe = starting_pipeline(args).to(device)
    if use_attention(pipe.transformer, args.config):
        # A batch mixes all noise levels, so no step is the right one; the middle is past any dense warm-up.
        vidattn.set_step(pipe.transformer, DEFAULT_STEPS // 2, DEFAULT_STEPS)
    args.output.mkdir(parents=True, exist_ok=True)
    print(f"{pipe.transformer.num_parameters():,} parameters, {args.config} attention, on {device}")
    if args.init:
        print(f"held-out loss before: {held_out_loss(pipe, args.held_out):.6f}")

    train(pipe, args)
    pipe.save(args.output)
    print(f"held-out loss: {held_out_loss(pipe, args.held_out):.6f}")
    write_samples(args.output, args.config, device)
    print(f"wrote the model and samples.png to {args.output}")


if __name__ == "__main__":
    with one_line_errors():
        main()
