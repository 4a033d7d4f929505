"""Trains the demo's transformer on drawn clips of moving shapes, with any attention config."""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from vidattn.config.saved import CONFIG, WEIGHTS
from vidattn.demo.pipeline import DEFAULT_STEPS, DemoPipeline, noise_shift, predict_clean
from vidattn.demo.shapes import PROMPTS, ClipPainter
from vidattn.diffusers.api import apply, save, set_step
from vidattn.pipelines.writing import write_strips
from vidattn.training.muon import BatchedMuon, adamw

WARMUP_SHARE, DECAY_SHARE = 0.03, 0.7
REPORT_EVERY = 50
HELD_OUT_SEED, HELD_OUT_BATCH = 2**31 - 1, 8
SAMPLE_PROMPTS = [PROMPTS[i] for i in (0, 17, 34, 39, 53, 68, 9, 18, 27, 46, 49, 67)]


def denoising_loss(transformer: Any, painter: ClipPainter, count: int) -> Tensor:
    """Return the weighted squared error of the clean clips that the model estimates from `count` new noisy ones."""
    device = transformer.device
    random: dict[str, Any] = {"generator": painter.generator, "device": painter.device}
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
    """Returns the training loss on so many clips that no run trains on."""
    # Drawn on the CPU, so that every run on every device is judged on the same clips, noise and levels.
    painter = ClipPainter(pipe.size, torch.Generator().manual_seed(HELD_OUT_SEED))
    counts = [min(HELD_OUT_BATCH, clips - start) for start in range(0, clips, HELD_OUT_BATCH)]
    # One evaluation would not repay compiling the block again without gradients.
    with torch.compiler.set_stance("force_eager"):
        return sum(count * denoising_loss(pipe.transformer, painter, count).item() for count in counts) / clips


def make_optimizers(transformer: nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    hidden: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in transformer.named_parameters():
        is_hidden = parameter.ndim == 2 and not name.startswith("proj_out") and "linear_1" not in name
        (hidden if is_hidden else others).append(parameter)
    return [BatchedMuon(hidden, lr), adamw(others, lr)]


def train_demo(
    pipe: DemoPipeline, *, steps: int | None, minutes: float, batch: int, lr: float, seed: int, compiled: bool
) -> None:
    """Trains for so many steps, or else minutes, at whose end the learning rate reaches zero."""
    transformer = pipe.transformer.train()
    painter = ClipPainter(pipe.size, torch.Generator(pipe.device).manual_seed(seed))
    optimizers = make_optimizers(transformer, lr)
    if compiled:
        transformer.compile_repeated_blocks(dynamic=False)
    # A first pass compiles the kernels before the clock starts.
    denoising_loss(transformer, painter, batch).backward()

    bar_format = "training {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"
    bar = tqdm(total=1.0, bar_format=bar_format, mininterval=0.5 if sys.stderr.isatty() else 10, miniters=0)
    recent_losses = []
    start = time.perf_counter()
    for step in itertools.count():
        done = (step + 0.5) / steps if steps else (time.perf_counter() - start) / (60 * minutes)
        if done >= 1:
            break
        transformer.zero_grad()
        loss = denoising_loss(transformer, painter, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(transformer.parameters(), 0.5)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * min(done / WARMUP_SHARE, 1.0, (1 - done) / DECAY_SHARE)
            optimizer.step()

        # Reading the loss waits for the device, so it is done rarely.
        recent_losses.append(loss.detach())
        if step % REPORT_EVERY == 0:
            mean_loss = torch.stack(recent_losses).mean()
            if not mean_loss.isfinite():
                raise ValueError(f"the loss is {mean_loss.item()} at step {step}; try a lower --lr than {lr}")
            bar.set_postfix_str(f"step {step}, loss {mean_loss.item():.5f}", refresh=False)
            recent_losses.clear()
        bar.update(done - bar.n)
    bar.n = 1.0
    bar.close()
    transformer.eval()
    print(f"trained for {step} steps in {time.perf_counter() - start:.0f} s")


def use_attention(model: DemoPipeline | nn.Module, config: str) -> None:
    """Applies a config, except that dense is left to stock diffusers: a baseline should owe nothing to vidattn."""
    if config != "dense":
        apply(model, config)
        if isinstance(model, nn.Module):
            # A batch mixes all noise levels, so no step is the right one; the middle is past any dense warm-up.
            set_step(model, DEFAULT_STEPS // 2, DEFAULT_STEPS)


def save_demo(pipe: DemoPipeline, folder: Path, config: str) -> None:
    """Writes the model with the attention that it was trained with, in place of any earlier model and its attention."""
    pipe.save(folder)
    for name in (CONFIG, WEIGHTS):
        (folder / name).unlink(missing_ok=True)
    if config != "dense":
        save(pipe.transformer, folder)


def write_samples(folder: Path, config: str, device: str) -> None:
    """Draws twelve videos of a saved model into its folder, as samples.png."""
    pipe = DemoPipeline.load(folder).to(device)
    use_attention(pipe, config)
    videos = pipe(SAMPLE_PROMPTS, generator=torch.Generator().manual_seed(0)).frames
    write_strips(folder / "samples.png", dict(zip(SAMPLE_PROMPTS, videos, strict=True)))
