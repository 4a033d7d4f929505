import contextlib
import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import interpreter
from vidattn.core.settings import override
from vidattn.ops import cache

GPU = torch.cuda.is_available()
if not GPU:
    # Triton reads this when a kernel is defined. The tests that compile start processes without it.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # Shrinking a failure takes minutes in the interpreter.
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    if GPU:
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
    items[:] = [item for item in items if not item.get_closest_marker("gpu")]
    for item in items:
        backend = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if backend == "portable" or "kernel_device" in item.fixturenames:
            item.add_marker("slow")


def pytest_collection_finish(session):
    gc.freeze()  # Otherwise each full garbage collection walks all of torch, diffusers and transformers.


@functools.cache
def _hasten_interpreter():
    """Triton's interpreter patches its language anew at each nested call, which takes most of a test's time.

    Once for each module in each launch does the same.
    """
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            scope = patch(function)
            # Triton 3.6 converts a loop's bound in a way that NumPy 2.4 refuses.
            scope.set_attr(interpreter.tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
            return scope

    def fresh_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch
    # It computes a check for overflow at each integer operation, and discards it unless debugging is on.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


def on_kernels(portable=True):
    """Within the block, tensors run on the Triton kernels: with `portable`, on those of a consumer GPU."""
    if not GPU:
        _hasten_interpreter()
        interpreter.mend()
    return override(backend="triton", architecture="sm89" if portable or not GPU else None)


@contextlib.contextmanager
def older_gpu(architecture):
    """Within the block, tensors run on the builds for Ampere or Ada: through their PTX, or with no GPU interpreted."""
    from benchmarks.older_gpus import built_for

    if GPU and (torch.version.hip or torch.cuda.get_device_capability() < divmod(int(architecture[2:]), 10)):
        pytest.skip(f"this GPU cannot run PTX for {architecture}")
    with (
        on_kernels(),
        override(architecture=architecture),
        built_for(architecture) if GPU else contextlib.nullcontext(),
    ):
        yield


class OnlyViews(TorchDispatchMode):
    """Work on a plan's placeholders would be lost without a trace, as they hold no data."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        on_placeholder = any(isinstance(x, torch.Tensor) and x.is_meta for x in args)
        assert not on_placeholder or op.is_view or op is torch.ops.aten.new_empty.default, f"{op} must be a step"
        return op(*args, **kwargs or {})


def _poisoned(allocate):
    def poisoned(*args, **kwargs):
        x = allocate(*args, **kwargs)
        if not x.is_meta:
            floating = x.is_floating_point() or x.is_complex()
            x.detach().fill_(torch.nan if floating else 1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max)
        return x

    return poisoned


@pytest.fixture
def poison(monkeypatch):
    """New tensors start as NaN or as a huge index, so that an element that no kernel wrote shows."""
    for name in ("empty", "empty_like", "empty_strided"):
        monkeypatch.setattr(torch, name, _poisoned(getattr(torch, name)))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, _poisoned(getattr(torch.Tensor, name)))
    build = cache._build

    def watched_build(*arguments):
        with OnlyViews():
            return build(*arguments)

    monkeypatch.setattr(cache, "_build", watched_build)


@pytest.fixture(autouse=True)
def _no_plan_from_another_test():
    cache.clear()


@pytest.fixture(autouse=True)
def _replace_a_worker_whose_gpu_failed():
    """After an illegal access, every later CUDA call of the process fails. xdist starts another in place of it."""
    yield
    if GPU and "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(params=["eager", "portable", pytest.param("native", marks=pytest.mark.gpu)])
def device(request, poison):
    """Each back end in turn: PyTorch, the kernels of consumer GPUs (interpreted if there is no GPU), this GPU's own."""
    if request.param == "eager":
        yield torch.device("cpu")
        return
    with on_kernels(request.param == "portable"):
        yield torch.device("cuda" if GPU else "cpu")


@pytest.fixture
def kernel_device():
    with on_kernels(portable=False):
        yield torch.device("cuda" if GPU else "cpu")


@pytest.fixture(params=[1, 3], ids=["whole", "in segments"])
def segments(request):
    """Hopper's backward pass takes the queries of a long video in segments."""
    with override(segments=request.param):
        yield


@pytest.fixture
def deterministic():
    """Hopper's fastest backward pass sums dq in any order."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
