"""Generates from the same seeds with stock attention, and then with any configs."""

import contextlib
import gc
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vidattn.comparing import ERROR_STEPS
from vidattn.comparing.fidelity import psnr, ssim
from vidattn.comparing.meter import Meter
from vidattn.comparing.result import Result
from vidattn.comparing.sampler import Sampler
from vidattn.config.reader import Source
from vidattn.config.types import Rule
from vidattn.core.runs import Step
from vidattn.diffusers import internals
from vidattn.diffusers.api import apply, remove, transformers_of
from vidattn.pipelines.clips import Clip, generate, seeded_call
from vidattn.pipelines.forwards import applied
from vidattn.pipelines.loading import call_parameters, with_output_type
from vidattn.recording import record
from vidattn.recording.samples import save_samples

# With any of these, `num_inference_steps` alone does not decide the schedule.
_SCHEDULE_KEYWORDS = {"sigmas", "timesteps", "strength", "denoise_strength", "ar_step"}


class _WarmedUp(Exception):
    """Ends a generation after its first forward."""


class Comparison:
    """Call `stock` first, and then `run` for each config. Each leaves the pipeline with no config.

    Args:
        pipe: a diffusers pipeline.
        call: its keywords, without the generator.
        seeds: one for each video.
        error_steps: the most steps of the generation that measures a config's errors and compiles its kernels.
    """

    def __init__(
        self, pipe: Any, call: Mapping[str, Any], seeds: Sequence[int] = (0,), error_steps: int = ERROR_STEPS
    ) -> None:
        self.pipe, self.call, self.seeds, self.error_steps = pipe, call, seeds, error_steps
        self._stock_videos: list[np.ndarray] = []
        self._stock_seconds = 0.0

    def stock(self, name: str = "stock", qkv: Path | None = None) -> Result:
        """Makes the videos that the others are held against. With `qkv`, it saves some q, k and v in that file."""
        result, meter = Result(name), Meter(self.pipe)
        sampler = Sampler(self.pipe, meter)
        with self._cleaned_up():
            # `dense` computes what stock does. Diffusers' default back end has no ring.
            if qkv is not None or any(map(internals.is_parallel, transformers_of(self.pipe))):
                apply(self.pipe, "dense")
            self._one_forward(f"{name}, warming up")
            with contextlib.nullcontext() if qkv is None else sampler.attached():
                videos = [clip.video for clip in self._timed(result, meter)]
        self._stock_videos, self._stock_seconds = videos, meter.seconds
        if qkv is not None:
            try:
                save_samples(qkv, sampler.samples)
            except (OSError, ValueError) as error:
                result.notes.append(f"q, k and v were not saved: {error}")
        return result

    def run(self, name: str, config: Source | None = None, **dials: Any) -> Result:
        """Runs a config with any dials of `vidattn.apply`. None is the one that `apply` chooses for the model."""
        result, meter, scores = Result(name), Meter(self.pipe), []
        with self._cleaned_up():
            apply(self.pipe, *([] if config is None else [config]), **dials)
            self._measure_errors(result)
            for number, clip in enumerate(self._timed(result, meter)):
                if self._stock_videos:
                    scores.append([score(clip.video, self._stock_videos[number]) for score in (psnr, ssim)])
        if scores:
            result.psnr, result.ssim = map(statistics.fmean, zip(*scores, strict=True))
            result.speedup = self._stock_seconds / meter.seconds
        return result

    @contextlib.contextmanager
    def _cleaned_up(self) -> Iterator[None]:
        """Gives each run the same start, whatever became of the one before."""
        remove(self.pipe)
        self._free_memory()
        try:
            yield
        finally:
            remove(self.pipe)

    def _free_memory(self) -> None:
        self.pipe.maybe_free_model_hooks()  # A generation that was cut short leaves offloaded parts on the GPU.
        gc.collect()
        torch.cuda.empty_cache()

    def _timed(self, result: Result, meter: Meter) -> Iterator[Clip]:
        """Yields each seed's clip, and then gives the result its time and memory."""
        for seed in self.seeds:
            self.pipe.set_progress_bar_config(desc=f"{result.name}, seed {seed}")
            with meter.attached():
                clip = generate(self.pipe, self.call, seed)
            if not np.isfinite(clip.video).all():
                result.notes.append(f"The video of seed {seed} holds NaN or infinity.")
            result.clip = result.clip or clip
            yield clip
        result.seconds, result.peak = meter.seconds / len(self.seeds), meter.peak

    def _untimed(self, label: str, call: Mapping[str, Any]) -> None:
        self.pipe.set_progress_bar_config(desc=label)
        seeded_call(self.pipe, with_output_type(self.pipe, call, "latent"), self.seeds[0])

    def _one_forward(self, label: str) -> None:
        """Lets PyTorch load and choose its kernels."""

        def stop(*_: Any) -> None:
            raise _WarmedUp

        with contextlib.ExitStack() as hooks, contextlib.suppress(_WarmedUp):
            for model in transformers_of(self.pipe):
                hooks.enter_context(model.register_forward_hook(stop))
            self._untimed(label, self.call)
        self._free_memory()

    def _measure_errors(self, result: Result) -> None:
        """Generates with the probes, which would slow a timed run. That also compiles every kernel that one needs."""
        rules = [rule for model in transformers_of(self.pipe) for rule in applied(model).config.rules]
        call = self.call
        if self._may_shorten(rules):
            call = {**call, "num_inference_steps": self.error_steps}
            result.notes.append(f"Its errors and share of keys are those of a run of {self.error_steps} steps.")
        with contextlib.suppress(torch.OutOfMemoryError), record(error=True) as errors:
            self._untimed(f"{result.name}, measuring errors", call)
            result.errors = errors
        if result.errors is None:
            result.notes = ["Its errors were not measured, as the probes ran out of memory."]
            self._free_memory()
            self._untimed(f"{result.name}, warming up", call)
        elif result.calls and all(each.kernel == "sdpa" for each in result.calls):
            result.notes = _why_dense(rules, max(each.queries for each in result.calls))

    def _may_shorten(self, rules: Sequence[Rule]) -> bool:
        """Tells whether the call can be given fewer steps, and would still pass through every stage of the config."""
        parameter = call_parameters(self.pipe).get("num_inference_steps")
        steps = parameter and self.call.get(parameter.name, parameter.default)
        if not isinstance(steps, int) or steps <= self.error_steps or self.call.keys() & _SCHEDULE_KEYWORDS:
            return False

        def stages(total: int) -> set[tuple[bool, ...]]:
            return {tuple(Step(n, total) in rule.steps for rule in rules if rule.steps) for n in range(total)}

        return stages(steps) <= stages(self.error_steps)


def _why_dense(rules: Sequence[Rule], tokens: int) -> list[str]:
    """Explains a run in which every call was the stock attention, unless the config asks for nothing else."""
    if all(rule.type == "dense" for rule in rules):
        return []
    if any(rule.type == "dense" and rule.size and rule.holds_for(tokens, tokens) for rule in rules):
        why = f"this video has {tokens:,} tokens, and the config leaves one so short to the stock attention"
        return [f"No sparse call ran: {why}. Ask for more frames or pixels, or set min_tokens to 0."]
    return ["No sparse call ran: the config chose the stock attention for every step, at this size on this device."]
