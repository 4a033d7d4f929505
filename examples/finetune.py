"""Fine-tune a pipeline's transformers for sparse attention, by distilling from their own dense attention.

Run the same command again to resume.
"""

import argparse
import functools
import random
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import generate
import resuming
import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from arguments import positive_float
from demo_pipeline import DEMO_MODEL, is_demo_folder
from diffusers import DiffusionPipeline
from prompts import read_prompts, split_prompts
from shapes import PROMPTS, parse_prompt
from student import Student, apply_anew, check_trainable
from teacher import Sample, named_transformers, record
from tqdm import tqdm

import vidattn
from vidattn.cli.errors import one_line_errors
from vidattn.cli.flags import add_generation_flags, positive_int
from vidattn.config.rules import load as load_config
from vidattn.config.saved import CONFIG
from vidattn.config.types import Config
from vidattn.config.writer import config_text

TEACHER, CHECKPOINT = "teacher", "checkpoint.pt"
RANK = 32
# The sparsity reaches the config's after so many easier stages, which together take that share of the run.
STAGES, RAMP_SHARE = 3, 0.15
WARMUP_SHARE, DECAY_SHARE = 0.05, 0.7
ROUNDING = 1e-10  # A loss below it is fp32's alone.


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=str(DEMO_MODEL), help="a hub name or a folder (default: the demo model)")
    add("--config", default="bsa", help="a preset's name or a YAML file (default: bsa)")
    add("--prompts", type=Path, help="a text file with a prompt on each line (default, for the demo model: its 72)")
    add("--output", type=Path, default=Path("outputs/finetuned"), help="a folder (default: outputs/finetuned)")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--rank", type=positive_int, help=f"of the LoRA (default: {RANK})")
    kind.add_argument("--full", action="store_true", help="train all the weights, with no LoRA")
    add("--train-steps", type=positive_int, default=500, help="steps of the optimizer (default: 500)")
    add("--batch", type=positive_int, default=1, help="prompts in a generation, and so in a forward (default: 1)")
    add("--accumulate", type=positive_int, default=2, help="forwards in a step, on each process (default: 2)")
    add("--lr", type=positive_float, help="peak learning rate (default: by the model's width)")
    add("--save-every", type=positive_int, default=50, help="steps between checkpoints (default: 50)")
    add_generation_flags(parser)
    args = parser.parse_args(argv)
    args.rank = None if args.full else args.rank or RANK
    return args


def prompts_of(args: argparse.Namespace) -> list[str]:
    if given := [each.name for each in args.arg if each.name == "prompt" or each.name.startswith("prompt_embeds")]:
        raise ValueError(f"--arg cannot set {given[0]}: the prompts come from --prompts")
    if not is_demo_folder(Path(args.model)):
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


def generation_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that decide what the teacher makes of a prompt."""
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    flags = {f"--{name}": getattr(args, name) for name in ("height", "width", "frames", "steps", "seed", "batch")}
    return {"--model": model, "--arg": sorted(map(tuple, args.arg)), **flags}


def load_pipeline(args: argparse.Namespace, config: Config) -> DiffusionPipeline:
    """Load the pipeline, and refuse now what would fail only after the teacher's generations."""
    pipe = generate.load_pipeline(args.model, args.offload)
    pipe.set_progress_bar_config(disable=True)
    apply_anew(pipe, config)
    vidattn.remove(pipe)
    for model in named_transformers(pipe).values():
        if not args.full and not hasattr(model, "add_adapter"):
            raise ValueError(f"diffusers cannot load a LoRA into {type(model).__name__}: train it with --full")
    return pipe


def teacher_samples(
    pipe: DiffusionPipeline,
    call: dict[str, Any],
    name: str,
    prompts: list[str],
    args: argparse.Namespace,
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


def samples_at(
    step: int, pools: list[list[Sample]], args: argparse.Namespace, accelerator: Accelerator
) -> list[Sample]:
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
    with vidattn.record() as calls:
        loss = student.mean_loss(held_out)
    sparse = torch.tensor(sum(call.kernel != "sdpa" for call in calls), device=student.accelerator.device)
    if not student.accelerator.reduce(sparse, "sum") or loss < ROUNDING:
        raise ValueError("--config computes dense attention at this size, so there is nothing to learn")
    return loss


def train(student: Student, samples: list[Sample], state: dict[str, Any], args: argparse.Namespace) -> None:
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


def main(argv: list[str] | None = None) -> tuple[float, float]:
    """Run the script, and return the held-out loss before and after."""
    args = parse_arguments(argv)
    config, prompts = load_config(args.config), prompts_of(args)
    check_trainable(config)
    training_prompts, held_out_prompts = split_prompts(prompts)
    check_output(args.output)
    accelerator = new_accelerator()
    call = generate.call_arguments(argparse.Namespace(**vars(args), prompt=prompts[0]))
    call |= {"output_type": "latent"} if "output_type" in call else {}
    settings = generation_settings(args) | {
        "the prompts": prompts,
        "--config": config_text(config),
        "--full": args.full,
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


if __name__ == "__main__":
    with one_line_errors():
        main()
