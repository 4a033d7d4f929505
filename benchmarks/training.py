"""Fine-tuning with examples/finetune.py: the cost of a step, and what it gains.

python -m benchmarks.training              step and demo
python -m benchmarks.training step         time and peak memory on Wan 1.3B at 480p with random weights, on a GPU
python -m benchmarks.training demo         held-out losses and a picture for the demo model, on a GPU
python -m benchmarks.training demo-short   the same from far less training, which also runs on a CPU

The pictures go to outputs/.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from diffusers import WanPipeline, WanTransformer3DModel

import vidattn
from benchmarks import runs
from benchmarks.timing import Row, milliseconds, run_parts, save
from vidattn.comparing.fidelity import psnr
from vidattn.config.rules import load
from vidattn.config.writer import dump
from vidattn.demo import DEMO_MODEL, PROMPTS, DemoPipeline
from vidattn.pipelines.loading import default_device
from vidattn.pipelines.writing import write_strips
from vidattn.training import Distillation, distil, held_out_loss
from vidattn.training.distillation import RANK, TEACHER, new_accelerator
from vidattn.training.prompts import split_prompts
from vidattn.training.student import Student, apply_anew
from vidattn.training.teacher import Sample

VARIANTS = "bsa", "vsa", "sla"
LORA_FILE = "pytorch_lora_weights.safetensors"
STEP_SPARSITY = 0.9
DEMO_SPARSITY = 29 / 32  # The least above 90% that the blocks of all three allow. `vsa` would round 0.9 down to 89%.


def wan_step(model: WanTransformer3DModel, variant: str, rank: int | None, latents: torch.Size) -> Callable[[], float]:
    """Returns one step of the recipe, on one random sample. With the variant `stock`, vidattn is not in the model."""
    pipe = WanPipeline(tokenizer=None, text_encoder=None, vae=None, scheduler=None, transformer=model)
    config = {"type": "dense"} if variant == "stock" else {"type": variant, "sparsity": STEP_SPARSITY}
    student = Student(pipe, load(config), rank, new_accelerator())
    lr = student.default_lr()
    if variant == "stock":
        vidattn.remove(pipe)
    random = partial(torch.randn, device=model.device, dtype=torch.bfloat16 if model.device.type == "cuda" else None)
    inputs = random(latents), torch.tensor([500.0], device=model.device), random(1, 512, model.config.text_dim)
    sample = Sample(transformer="transformer", inputs=(inputs, {}), outputs=[random(latents)], step=None)
    return partial(student.step, [sample], lr)


def time_steps() -> None:
    for kind, rank in (("LoRA", RANK), ("full", None)):
        stock = None
        for variant in ("stock", *VARIANTS):
            step = wan_step(runs.random_model(runs.MODELS["wan-1.3b"]), variant, rank, torch.Size((1, 16, 21, 60, 104)))
            step()  # It compiles the kernels, and allocates the optimizer's state.
            torch.cuda.reset_peak_memory_stats()
            ms = milliseconds(step)
            stock = stock or ms
            row = {"ms": ms, "ratio": stock / ms, "peak GiB": torch.cuda.max_memory_allocated() / 2**30}
            save("training", {f"1.3B, 480p, 81 frames, {kind}: {variant}": row})
            del step
            gc.collect()


class Run(NamedTuple):
    """How much to train, and on how many drawn clips to measure the denoising loss."""

    prompts: list[str]
    settings: dict[str, int]  # of `Distillation`
    clips: int


RUNS = {
    "demo": Run(list(PROMPTS) * 4, {"batch": 8, "train_steps": 1000, "save_every": 1000}, 256),
    "demo-short": Run(list(PROMPTS), {"steps": 6, "accumulate": 1, "train_steps": 400}, 32),
}


def compare(name: str, run: Run, model: Path = DEMO_MODEL, pictures: Path = Path("outputs")) -> None:
    """Fine-tunes with each variant, and measures the result as it is loaded from its files."""
    prompts, videos = split_prompts(run.prompts)[1], {}

    def measure(label: str, pipe: DemoPipeline) -> Row:
        pipe.to(default_device()).set_progress_bar_config(disable=True)
        with vidattn.record() as calls:
            videos[label] = [
                pipe(prompt, generator=torch.Generator().manual_seed(seed)).frames[0]
                for seed, prompt in enumerate(prompts)
            ]
        row = {"denoising loss": held_out_loss(pipe, run.clips)}
        if label != "dense":
            row["sparsity"] = 1 - float(np.mean([call.kept for call in calls]))
            row["PSNR"] = float(np.mean(list(map(psnr, videos[label], videos["dense"]))))
        return row

    dense = measure("dense", DemoPipeline.load(model))
    save("training", {f"{name}: dense": dense})
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "prompts.txt").write_text("\n".join(run.prompts), encoding="utf-8")
        for index, variant in enumerate(VARIANTS):
            config, output = folder / f"{variant}.yaml", folder / variant
            config.write_text(dump({"attention": {"type": variant, "sparsity": DEMO_SPARSITY}}), encoding="utf-8")
            if index:  # The teacher generates only once.
                output.mkdir()
                (folder / VARIANTS[index - 1] / TEACHER).rename(output / TEACHER)
            settings = Distillation(str(model), str(config), folder / "prompts.txt", output, **run.settings)
            start = time.perf_counter()
            before, after = distil(settings)
            seconds = time.perf_counter() - start

            pipe = DemoPipeline.load(model)
            apply_anew(pipe, load(config))
            untrained = measure(f"{variant}, untrained", pipe) | {"distillation loss": before}
            pipe = DemoPipeline.load(model)
            pipe.transformer.load_lora_adapter(output / "transformer", prefix=None, weight_name=LORA_FILE)
            vidattn.apply(pipe, output)
            trained = measure(f"{variant}, trained", pipe) | {"distillation loss": after, "seconds": seconds}
            gap, left = (row["denoising loss"] - dense["denoising loss"] for row in (untrained, trained))
            trained |= {"denoising gap closed": 1 - left / gap, "distillation gap closed": 1 - after / before}
            save("training", {f"{name}: {variant}, untrained": untrained, f"{name}: {variant}, trained": trained})
    pictures.mkdir(exist_ok=True)
    write_strips(pictures / f"training-{name}.png", {label: each[0] for label, each in videos.items()})


def main() -> None:
    parts = {"step": time_steps} | {name: partial(compare, name, run) for name, run in RUNS.items()}
    sys.argv[1:] = sys.argv[1:] or ["step", "demo"]
    run_parts(__doc__, parts, on_cpu=["demo-short"])


if __name__ == "__main__":
    main()
