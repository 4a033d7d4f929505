"""A call's plan: what it launches, what it keeps, and that the cache is safe to share."""

import contextlib
import copy
import gc
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

import vidattn
from tests.helpers.oracle import ANYWHERE, inputs, results
from vidattn import Grid
from vidattn.backends.plan import Plan, Target
from vidattn.backends.stages import Stages
from vidattn.backends.triton import gpu
from vidattn.core.settings import current, override
from vidattn.ops import cache

GRID, LENGTH = Grid(7, 10, 14, start=5), 1000
CONFIGS = {
    "bsa": {"type": "bsa", "sparsity": 0.5},
    "cluster": {"type": "cluster", "sparsity": 0.5, "correction": True},
    "topk": {"type": "topk", "top_k": 2},
    "tile": {"type": "tile", "window": [1, 1, 1]},
    "radial": {"type": "radial", "band": 0.2},
}
each_variant = pytest.mark.parametrize("layer", [*map(vidattn.build, CONFIGS.values())], ids=CONFIGS)
BSA_OPTIONS = [{}, {"fill": "centroids"}, {"cdf_threshold": 0.5}, {"precision": "8bit", "fill": "centroids"}]


@pytest.fixture
def launches(monkeypatch):
    """The names of what the last plan's run would launch on a GPU: kernels, and PyTorch's ops. No kernel runs."""
    names = []

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.empty.memory_format:
                return torch.zeros(*args, **kwargs)  # Later steps may index with it.
            names.extend([] if op.is_view else [op.name()])
            return op(*args, **kwargs or {})

    def warmup(kernel, *arguments, **options):
        return mock.MagicMock(run=lambda *arguments: names.append(kernel.fn.__name__))

    def watched(run):
        def watched_run(*arguments):
            names.clear()
            with Ops():
                return run(*arguments)

        return watched_run

    monkeypatch.setattr(KernelInterface, "warmup", warmup)
    monkeypatch.setattr(Stages, "run", watched(Stages.run))
    monkeypatch.setattr(gpu, "resident_tiles", lambda rows: 132)
    return names


@pytest.fixture
def builds(monkeypatch):
    """The plans that were built."""
    plans, build = [], cache._build
    monkeypatch.setattr(cache, "_build", lambda *arguments: plans.append(build(*arguments)) or plans[-1])
    return plans


def rounding_launches(options):
    """8 bits take two more, in which the mean query attends."""
    return 2 if options.get("precision") else 0


def key_mask(device="cpu"):
    return torch.arange(LENGTH, device=device)[None] % 7 > 0


@pytest.mark.parametrize("architecture", ["sm89", "sm90"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", BSA_OPTIONS, ids=str)
def test_bsa_takes_at_most_four_launches(launches, architecture, masked, options):
    with override(backend="triton", architecture=architecture):
        layer = vidattn.build({"type": "bsa", **options})
        layer(*inputs("cpu", LENGTH), grid=GRID, key_mask=key_mask() if masked else None)
    assert launches[:2] == ["_permute_kernel", "_select_kernel"] and len(launches) <= 4 + rounding_launches(options)
    assert launches[-1].startswith("_hopper" if architecture == "sm90" else "_forward")


@pytest.mark.gpu
@pytest.mark.parametrize("options", BSA_OPTIONS, ids=str)
def test_the_profiler_sees_at_most_four_launches(options):
    call = partial(vidattn.build({"type": "bsa", **options}), *inputs("cuda", LENGTH), grid=GRID)
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    assert (
        3
        <= sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
        - rounding_launches(options)
        <= 4
    )


@pytest.mark.parametrize("options", [{}, {"correction": True}, {"precision": "8bit"}], ids=str)
def test_cluster_leaves_little_to_pytorch(launches, options):
    """Each of PyTorch's ops costs the host as much as a kernel does, and many launch several."""
    with override(backend="triton", architecture="sm90"):
        vidattn.build({"type": "cluster", **options})(*inputs("cpu", LENGTH), grid=GRID)
    assert (
        len(launches) <= (26 if options.get("correction") else 24)
        and sum(name.startswith("aten::") for name in launches) <= 6
    )


@pytest.mark.parametrize("name", ["tile", "radial"])
def test_a_fixed_pattern_and_its_lists_are_made_once(launches, name):
    layer, tensors = partial(vidattn.build(CONFIGS[name]), grid=GRID), inputs("cpu", LENGTH)
    with override(backend="triton", architecture="sm89"):
        layer(*tensors)
        assert launches == ["_permute_kernel", "_forward_kernel"]
        layer(*tensors, key_mask=key_mask())  # Which blocks are partial now depends on the mask.
        assert launches == ["aten::zeros", "_permute_kernel", "_list_kernel", "_forward_kernel"]


@each_variant
def test_no_call_makes_an_order_or_a_sample_again(launches, layer):
    with override(backend="triton", architecture="sm89"):
        layer(*inputs("cpu", LENGTH), grid=GRID)
    assert launches and not [name for name in launches if "arange" in name or "serpentine" in name]


def test_tile_reserves_lists_for_the_pairs_that_it_keeps(launches, builds, monkeypatch):
    """At 756,000 tokens and 40 heads, room for every pair would be 5.6 GB. Each block keeps about 27."""
    grid = Grid(210, 45, 80)
    q = torch.zeros(128, dtype=torch.half).expand(1, grid.tokens, 40, 128)
    with override(backend="triton", architecture="sm89", constant_bytes=0):
        monkeypatch.setattr(Plan, "run", lambda plan, tensors: tuple(torch.empty(0) for _ in plan._outputs))
        vidattn.build({"type": "tile"})(q, q, q, grid=grid)
    entries = max(x.numel() for x in builds[0]._placeholders if x.dtype == torch.int32)
    assert 20 <= entries / (40 * math.ceil(grid.tokens / 128)) <= 35


@each_variant
def test_a_plan_serves_new_tensors_and_other_layers(builds, layer):
    first, second = inputs("cpu", LENGTH, size=16), [x.flip(1) for x in inputs("cpu", LENGTH, size=16)]
    results(partial(layer, grid=GRID), first)
    found = results(partial(copy.deepcopy(layer), grid=GRID), second)
    assert len(builds) == 2  # forward and backward
    cache.clear()
    assert all(map(torch.equal, found, results(partial(layer, grid=GRID), second)))


@pytest.mark.parametrize(
    "change", [{"grid": Grid(7, 14, 10, start=5)}, {"grid": Grid(7, 10, 14)}, {"scale": 0.5}, {"key_mask": key_mask()}]
)
def test_any_other_argument_gets_its_own_plan(change):
    call = partial(vidattn.build(CONFIGS["bsa"]), *inputs("cpu", LENGTH, size=16), grid=GRID)
    expected = call(**change)
    cache.clear()
    assert not torch.equal(call(), expected) and torch.equal(call(**change), expected)


@each_variant
def test_constants_that_are_too_large_are_rebuilt(builds, layer):
    call = partial(layer, *inputs("cpu", LENGTH, size=16), grid=GRID)
    expected = call()
    with override(constant_bytes=0):
        assert torch.equal(call(), expected) and torch.equal(call(), expected)
    assert [plan.constant_bytes > 0 for plan in builds] == [True, False]


@pytest.mark.parametrize(("limit", "value"), [("MAX_PLANS", 3), ("MAX_CONSTANT_BYTES", 3 * 512)])
def test_the_cache_drops_the_plan_that_was_used_longest_ago(builds, monkeypatch, limit, value):
    """Each of these plans keeps one order of 128 slots."""
    monkeypatch.setattr(cache, limit, value)
    layer = vidattn.build({"type": "bsa"})
    for length in (10, 20, 30, 10, 40, 10, 30, 20):
        layer(*inputs("cpu", length, size=8))
        assert len(cache._plans) <= 3
    assert len(builds) == 5


def test_a_plan_keeps_no_tensor_of_a_call():
    tensors = inputs("cpu", LENGTH, size=16)
    out = vidattn.build(CONFIGS["cluster"])(*tensors, grid=GRID)
    references = [StorageWeakRef(x.untyped_storage()) for x in (*tensors, out)]
    del tensors, out
    gc.collect()
    assert cache._plans and all(reference.expired() for reference in references)


def test_a_buffer_lives_from_its_first_step_to_its_last():
    plan, alive = Plan(Target(torch.device("cpu"), 0, False, False, False, current())), []
    x = plan.input(torch.zeros(8)[2:])
    first, second, out = (plan.empty((3,), torch.float32) for _ in range(3))
    for source, target in ((x[::2], first), (first, second), (second, out)):
        plan.call(torch.Tensor.copy_, target, source)
        plan.add(lambda buffers: alive.append([buffer is not None for buffer in buffers[1:-1]]), ())
    plan.finish([out])
    assert plan.run([torch.arange(12.0)[6:]])[0].tolist() == [6, 8, 10]
    assert alive == [[True, False, False], [False, True, False], [False, False, True]]


def test_a_tensor_from_outside_the_plan_is_refused():
    plan = Plan(Target(torch.device("cpu"), 0, False, False, False, current()))
    with pytest.raises(AssertionError, match="made outside the plan"):
        plan.call(print, plan.input(torch.zeros(4, 4)).T.contiguous())


@each_variant
def test_a_plan_from_inference_mode_trains(deterministic, layer):
    call, tensors = partial(layer, grid=GRID), inputs(ANYWHERE, LENGTH)
    expected = results(call, tensors)
    cache.clear()
    with torch.inference_mode():
        call(*tensors)
    assert all(map(torch.equal, results(call, tensors), expected))


def test_threads_share_the_cache_while_it_evicts(monkeypatch):
    """On a GPU, each thread has a stream of its own."""
    monkeypatch.setattr(cache, "MAX_PLANS", 3)
    layers, tensors = [vidattn.build(CONFIGS[name]) for name in ("bsa", "tile")], inputs(ANYWHERE, 384)
    calls = [partial(layer, *tensors, grid=grid) for layer in layers for grid in ((4, 8, 12), (4, 12, 8), (8, 6, 8))]
    expected = [call() for call in calls]
    torch.get_device_module(ANYWHERE).synchronize()

    def work(first):
        with torch.cuda.stream(torch.cuda.Stream()) if ANYWHERE == "cuda" else contextlib.nullcontext():
            numbers = [(first + turn // 2) % len(calls) for turn in range(24)]
            found = [calls[number]() for number in numbers]
            return all(torch.equal(out, expected[number]) for out, number in zip(found, numbers, strict=True))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


@pytest.mark.slow
@pytest.mark.no_gpu
def test_a_thread_that_outlives_the_main_one_can_plan():
    program = """
import threading, torch, vidattn
layer, x = vidattn.build({"type": "bsa"}), torch.ones(1, 300, 1, 8)
layer(x, x, x)
threading.Thread(target=lambda: (threading.main_thread().join(), print(layer(x[:, :9], x, x).sum().item()))).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "72.0\n"


def test_without_a_thread_the_constants_are_rebuilt(builds, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    call = partial(vidattn.build(CONFIGS["tile"]), *inputs("cpu", LENGTH, size=16), grid=GRID)
    expected = call()
    cache.clear()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert torch.equal(call(), expected) and builds[1].constant_bytes == 0


def scribble():
    """Fills the memory that was freed on this stream with indices that are wrong, but within any tensor."""
    gc.collect()
    return [torch.ones(size, dtype=torch.int32, device="cuda") for size in (128, 1024, 2048) for _ in range(100)]


@pytest.mark.gpu
@each_variant
def test_a_side_stream_does_not_read_constants_that_another_has_yet_to_write(layer):
    call, side = partial(layer, *inputs("cuda", LENGTH), grid=GRID), torch.cuda.Stream()
    expected = call()
    cache.clear()
    scribble()
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    late = call()
    with torch.cuda.stream(side):
        early = call()
        torch.cuda._sleep(10**9)
        outlived = call()
    cache.clear()
    scribble()
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in (late, early, outlived))


@pytest.mark.gpu
@each_variant
def test_a_graph_outlives_the_cache(layer):
    tensors = inputs("cuda", LENGTH)
    call, graph = partial(layer, *tensors, grid=GRID), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        out = call()
    cache.clear()
    _taken = scribble()
    for x in tensors:
        x.copy_(x.flip(1))
    graph.replay()
    assert torch.equal(out, call())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bsa", "tile"])
def test_a_first_call_under_reduce_overhead(name):
    """Its warm-up builds the plan while all allocations go to the graphs' pool, which later sizes share."""
    torch.compiler.reset()
    layer = vidattn.build(CONFIGS[name])
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True, dynamic=False)
    for turn in range(8):
        grid = GRID if turn % 2 else Grid(7, 14, 10)
        tensors = [x.roll(turn, 1) for x in inputs("cuda", LENGTH)]
        found, expected = (results(partial(each, grid=grid), tensors) for each in (compiled, layer))
        for got, want in zip(found, expected, strict=True):
            torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-3)
        del found, got
    torch.compiler.reset()


def test_a_call_runs_on_its_tensors_device(monkeypatch):
    class OnSecondGpu(torch.Tensor):
        device = torch.device("cuda", 1)

    def plan(build, arguments, signature, target):
        return SimpleNamespace(run=lambda tensors: (target.backend, target.stream, *entered))

    entered = []
    monkeypatch.setattr(torch.cuda, "_exchange_device", lambda index: entered.append(index) or 0)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", entered.append)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda index: SimpleNamespace(stream_id=70 + index))
    monkeypatch.setattr(cache, "_plan", plan)
    assert cache.run_planned(None, torch.zeros(1).as_subclass(OnSecondGpu)) == ("triton", 71, 1)
    assert entered == [1, 0]
