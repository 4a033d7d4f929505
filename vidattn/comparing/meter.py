"""Measures the time and the peak memory of a pipeline's transformers, without its encoders and its VAE."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from vidattn.diffusers.api import transformers_of
from vidattn.diffusers.internals import execution_device


class Meter:
    """Adds up the forwards that run while it is attached. `peak` is in bytes, and None where nothing tells it."""

    def __init__(self, pipe: Any) -> None:
        self.seconds = 0.0
        self.peak: int | None = None
        self._transformers, self._device = transformers_of(pipe), execution_device(pipe)
        self._began = 0.0
        self._awaits_weights = self._has_peak = False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for model in self._transformers:
                hooks.enter_context(model.register_forward_pre_hook(self._before, prepend=True))
                hooks.enter_context(model.register_forward_hook(self._after))
                for child in model.children():
                    hooks.enter_context(child.register_forward_pre_hook(self._within, prepend=True))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block's time out of the running forward's."""
        began = self._now()
        yield
        self._began += self._now() - began

    def _before(self, model: Any, _: Any) -> None:
        self._awaits_weights = model.device.type != self._device.type
        self._start()

    def _within(self, *_: Any) -> None:
        """Starts again once an offloaded transformer has arrived, as its transfer says nothing about attention."""
        if self._awaits_weights:
            self._awaits_weights = False
            self._start()

    def _start(self) -> None:
        self._has_peak = _reset_peak(self._device)
        self._began = self._now()

    def _after(self, *_: Any) -> None:
        self.seconds += self._now() - self._began
        if self._has_peak and (peak := _peak(self._device)) is not None:
            self.peak = max(self.peak or 0, peak)

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def _reset_peak(device: torch.device) -> bool:
    """Returns whether it could. On a CPU, only Linux can."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return True
    try:
        with open("/proc/self/clear_refs", "r+b", buffering=0) as file:
            return bool(file.write(b"5"))
    except OSError:
        return False


def _peak(device: torch.device) -> int | None:
    """Returns the most that PyTorch has allocated on a GPU, or else the most that the process has had in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
    return None if found is None else 1024 * int(found[1])
