"""Compiles all the kernels of a plan side by side, while the plan is being made."""

import contextlib
import functools
import logging
import os
import traceback
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
import triton

from vidattn.backends.plan import Plan

_PATIENCE = 1.5  # seconds of waiting, after which the user is told why. Reading Triton's cache takes less.
_MAX_THREADS = 16

Grid = tuple[int, int, int]


class _Compilers(futures.ThreadPoolExecutor):
    """Before Python 3.11.8 and 3.12.2, `ast.parse` can fail while another thread is in it. That build is run again."""

    def submit(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        def run() -> Any:
            try:
                return build(*args, **kwargs)
            except Exception as error:
                if "recursion depth mismatch" not in "".join(traceback.format_exception(error)):
                    raise
            return run()

        return super().submit(run)


class Compiler(contextlib.ExitStack):
    """Makes Triton compile in threads. When it is left, all the kernels are loaded, or the first error is raised."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._device = plan.target.device
        self._loads: dict[int, futures.Future[Any]] = {}  # one for each new kernel
        threads = min(os.cpu_count() or 1, _MAX_THREADS)
        self._loaders = self.enter_context(futures.ThreadPoolExecutor(4 * threads))  # These mostly wait.
        compilers = self.enter_context(_Compilers(threads))
        # Triton 3.6 would stay in this mode after an error. The loads raise it instead.
        self.enter_context(triton.AsyncCompileMode(compilers, ignore_errors=True))
        self.callback(self._wait)

    def loaded(self, compiled: Any, grid: Grid) -> Callable[[], Any]:
        """Takes the result of a kernel's `warmup`. Returns a function that gives the kernel, once it is loaded."""
        if not isinstance(compiled, triton.FutureKernel):
            compiled[grid]  # This loads it.
            return lambda: compiled
        if (load := self._loads.get(id(compiled))) is None:
            load = self._loads[id(compiled)] = self._loaders.submit(self._load, compiled, grid)
        return functools.cache(load.result)

    def _load(self, future: Any, grid: Grid) -> Any:
        """Waits for a kernel and loads it. Triton 3.6 then runs a C compiler too."""
        kernel = future.future.result()  # Triton's own `result` would let the planner use it before it is loaded.
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            kernel[grid]
        return kernel

    def _wait(self) -> None:
        if futures.wait(self._loads.values(), _PATIENCE).not_done:
            _explain_wait()
        for load in self._loads.values():
            load.result()


@functools.cache
def _explain_wait() -> None:
    logging.getLogger("vidattn").warning(
        "vidattn is compiling its kernels for this GPU. That takes some seconds, once: they are kept in %s.",
        triton.knobs.cache.dir,
    )
