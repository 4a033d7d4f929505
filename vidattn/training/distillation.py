"""Fine-tunes a pipeline's transformers for sparse attention, by distilling from their own dense attention."""

import argparse
import functools
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from diffusers import DiffusionPipeline
from tqdm import tqdm

from vidattn.config.rules import load as load_config
from vidattn.config.saved import CONFIG
from vidattn.config.types import Config
from vidattn.config.writer import config_text
from vidattn.demo.shapes import PROMPTS, parse_prompt
from vidattn.diffusers.api import remove
from vidattn.pipelines import loading
from vidattn.pipelines.forwards import named_transformers
from vidattn.pipelines.keywords import call_keywords, gives_prompt
from vidattn.recording import record as record_calls
from vidattn.training import resuming
from vidattn.training.prompts import read_prompts, split_prompts
from vidattn.training.student import Student, apply_anew, check_trainable
from vidattn.training.teacher import Sample, record

TEACHER, CHECKPOINT = "teacher", "checkpoint.pt"
RANK = 32
# The sparsity reaches the config's after so many easier stages, which together take that share of the run.
STAGES, RAMP_SHARE = 3, 0.15
WARMUP_SHARE, DECAY_SHARE = 0.05, 0.7
ROUNDING = 1e-10  # A loss below it is fp32's alone.


@dataclass(frozen=True)
class Distillation:
    """The settings of a run. Each is the flag of that name of examples/finetune.py, whose --help explains it."""

    model: str = "demo"
    config: str = "bsa"
    prompts: Path | None = None
    output: Path = Path("outputs/finetuned")
    rank: int | None = RANK  # None trains all the weights.
    train_steps: int = 500
    batch: int = 1
    accumulate: int = 2
    lr: float | None = None
    save_every: int = 50
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    steps: int | None = None
    arg: Sequence[tuple[str, str, bool]] = ()  # A keyword of the pipeline, its text, and whether that is JSON.
    seed: int = 0
    offload: bool = False


def prompts_of(args: Distillation) -> list[str]:
    if gives_prompt(args.arg):
        raise ValueError("--arg cannot set the prompt or its embeddings: the prompts come from --prompts")
    if not loading.demo_folder(args.model):
        if args.prompts is None:
            raise ValueError("this model needs --prompts, a text file with a prompt on each line")
        return read_prompts(args.prompts)
    prompts = list(PROMPTS) if args.prompts is None else read_prompts(args.prompts)
    for prompt in prompts:
        parse_prompt(prompt)  # For its refusal.
    return prompts


def check_output(folder: Path) -> None:
    """Refuse a folder in which the run would overwrite what it did not make, such as the model itself."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--output {folder} is a file, not a folder")
    if folder.exists() and any(folder.iterdir()) and not (folder / TEACHER).is_dir():
        raise ValueError(f"--output {folder} is not empty, and holds no run to resume")
    if (folder / CONFIG).exists() and not (folder / CHECKPOINT).exists():
        raise ValueError(f"--output {folder} holds a finished run: give another")


def new_accelerator() -> Accelerator:
    gpu = torch.cuda.is_available()
    patience = InitProcessGroupKwargs(timeout=timedelta(days=1))  # One process may wait while others generate.
    accelerator = Accelerator(cpu=not gpu, mixed_precision="bf16" if gpu else "no", kwargs_handlers=[patience])
    if (kind := accelerator.distributed_type) in (DistributedType.FSDP, DistributedType.DEEPSPEED):
        raise ValueError(f"accelerate is set up for {kind.value}, but this script is data-parallel: use --multi_gpu")
    return accelerator


def generation_settings(args: Distillation) -> dict[str, Any]:
    """Return the flags that decide what the teacher makes of a prompt."""
    folder = loading.demo_folder(args.model) or Path(args.model)
    model = str(folder.resolve()) if folder.is_dir() else args.model
    flags = {f"--{name}": getattr(args, name) for name in ("height", "width", "frames", "steps", "seed", "batch")}
    return {"--model": model, "--arg": sorted(map(tuple, args.arg)), **flags}


def load_pipeline(args: Distillation, config: Config) -> DiffusionPipeline:
    """Load the pipeline, and refuse now what would fail only after the teacher's generations."""
    pipe = loading.load_pipeline(args.model, args.offload)
    pipe.set_progress_bar_config(disable=True)
    apply_anew(pipe, config)
    remove(pipe)
    for model in named_transformers(pipe).values():
        if args.rank is not None and not hasattr(model, "add_adapter"):
            raise ValueError(f"diffusers cannot load a LoRA into {type(model).__name__}: train it with --full")
    return pipe


def teacher_samples(
    pipe: DiffusionPipeline,
    call: dict[str, Any],
    name: str,
    prompts: list[str],
    args: Distillation,
    accelerator: Accelerator,
) -> list[Sample]:
    """Return the teacher's forwards for the prompts. The processes share the generations that are not on disk yet."""
    batches = [prompts[start : start + args.batch] for start in range(0, len(prompts), args.batch)]
    paths = [args.output / TEACHER / f"{name}-{index}.pt" for index in range(len(batches))]
    settings = [generation_settings(args) | {"the prompts": batch} for batch in batches]
    missing = []
    for index, path in enumerate(paths):
        if path.exists():
            resuming.read(path, settings[index])  # For its refusal.
        else:
            missing.append(index)
    accelerator.wait_for_everyone()
    own = missing[accelerator.process_index :: accelerator.num_processes]
    for index in progress(own, accelerator, desc=f"dense attention, {name} prompts", disable=not own):
        seed = random.Random(f"{args.seed} {name} {index}").getrandbits(63)
        prompt = batches[index] if args.batch > 1 else batches[index][0]
        resuming.write(paths[index], settings[index], record(pipe, call | {"prompt": prompt}, seed))
    accelerator.wait_for_everyone()
    return [sample for path, each in zip(paths, settings, strict=True) for sample in resuming.read(path, each)]


def progress(items: Any, accelerator: Accelerator, disable: bool = False, **options: Any) -> tqdm:
    disable = disable or not accelerator.is_main_process
    return tqdm(items, disable=disable, mininterval=0.5 if sys.stderr.isatty() else 10, **options)


def keep_transformers(pipe: DiffusionPipeline, device: torch.device) -> None:
    """Free the text encoders and the VAE, and put the transformers on the device."""
    pipe.remove_all_hooks()
    models = named_transformers(pipe)
    for name, component in pipe.components.items():
        if isinstance(component, torch.nn.Module) and name not in models:
            setattr(pipe, name, None)
    for model in models.values():
        model.to(device)


@functools.lru_cache(maxsize=4)
def shuffled(count: int, epoch: int, seed: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def samples_at(step: int, pools: list[list[Sample]], args: Distillation, accelerator: Accelerator) -> list[Sample]:
    """Return this process's samples for a step, from each transformer's pool. They depend on no earlier step."""
    start = (step * accelerator.num_processes + accelerator.process_index) * args.accumulate
    return [
        pool[shuffled(len(pool), position // len(pool), args.seed)[position % len(pool)]]
        for pool in pools
        for position in range(start, start + args.accumulate)
    ]


def strength_at(step: int, steps: int) -> float:
    """Return how far the sparsity has risen, as `student.eased` takes it. The last step is always at 1."""
    return min(1.0, (1 + int((step + 0.5) / steps / RAMP_SHARE * STAGES)) / (STAGES + 1))


def untrained_loss(student: Student, held_out: list[Sample]) -> float:
    with record_calls() as calls:
        loss = student.mean_loss(held_out)
    sparse = torch.tensor(sum(call.kernel != "sdpa" for call in calls), device=student.accelerator.device)
    if not student.accelerator.reduce(sparse, "sum") or loss < ROUNDING:
        raise ValueError("--config computes dense attention at this size, so there is nothing to learn")
    return loss


def train(student: Student, samples: list[Sample], state: dict[str, Any], args: Distillation) -> None:
    """Take the steps from `state["step"]` on, and write checkpoints."""
    accelerator, steps, peak = student.accelerator, args.train_steps, args.lr or student.default_lr()
    pools = [pool for name in student.models if (pool := [each for each in samples if each["transformer"] == name])]
    bar = progress(range(state["step"], steps), accelerator, desc="training", initial=state["step"], total=steps)
    for step in bar:
        done = (step + 0.5) / steps
        student.set_strength(strength_at(step, steps))
        lr = peak * min(done / WARMUP_SHARE, 1.0, (1 - done) / DECAY_SHARE)
        loss = student.step(samples_at(step, pools, args, accelerator), lr)
        bar.set_postfix_str(f"loss {loss:.3g}", refresh=False)
        if accelerator.is_main_process and ((step + 1) % args.save_every == 0 or step + 1 == steps):
            contents = state | {"step": step + 1, "student": student.state_dict()}
            resuming.write(args.output / CHECKPOINT, state["settings"], contents)


def distil(args: Distillation) -> tuple[float, float]:
    """Runs or resumes a distillation, and returns the held-out loss before and after."""
    config, prompts = load_config(args.config), prompts_of(args)
    check_trainable(config)
    training_prompts, held_out_prompts = split_prompts(prompts)
    check_output(args.output)
    accelerator = new_accelerator()
    pipeline = loading.pipeline_class(args.model)
    call = call_keywords(pipeline, argparse.Namespace(**vars(args), prompt=prompts[0]))
    call = loading.with_output_type(pipeline, call, "latent")
    settings = generation_settings(args) | {
        "the prompts": prompts,
        "--config": config_text(config),
        "--full": args.rank is None,
        "--rank": args.rank,
        "--train-steps": args.train_steps,
        "--lr": args.lr,
        "--accumulate times the processes": args.accumulate * accelerator.num_processes,
    }
    checkpoint = args.output / CHECKPOINT
    # Not mapped, as the optimizer may keep these tensors while the file is replaced.
    state = resuming.read(checkpoint, settings, mmap=False) if checkpoint.exists() else None

    pipe = load_pipeline(args, config)
    (args.output / TEACHER).mkdir(parents=True, exist_ok=True)
    held_out = teacher_samples(pipe, call, "held-out", held_out_prompts, args, accelerator)
    samples = teacher_samples(pipe, call, "training", training_prompts, args, accelerator)
    keep_transformers(pipe, accelerator.device)

    torch.manual_seed(args.seed)  # The same on each process, for the same new parameters.
    student = Student(pipe, config, args.rank, accelerator)
    count = sum(x.numel() for x in student.parameters.values())
    accelerator.print(f"training {count:,} parameters on {len(samples)} forwards, with {len(held_out)} held out")
    if state is None:
        state = {"settings": settings, "step": 0, "before": untrained_loss(student, held_out)}
    else:
        student.load_state_dict(state.pop("student"))
        accelerator.print(f"resuming after step {state['step']}")
    accelerator.print(f"held-out loss before: {state['before']:.6g}")

    train(student, samples, state, args)
    before, after = state["before"], student.mean_loss(held_out)
    accelerator.print(f"held-out loss after: {after:.6g}")
    if after < before:
        accelerator.print(f"that closes {1 - after / before:.1%} of the gap to dense attention, whose loss is 0")
    else:
        accelerator.print("warning: training made the model no better. Try a lower --lr, or more prompts")
    if accelerator.is_main_process and not (args.output / CONFIG).exists():
        student.save(args.output)
    accelerator.print(f"the result is in {args.output}")
    accelerator.end_training()
    return before, after
