"""A call that does not fit takes its heads in groups, and gives the same result."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch

import vidattn
from tests.helpers.oracle import ANYWHERE, inputs
from vidattn import AttentionSchedule, Grid
from vidattn.core.settings import override
from vidattn.variants.cluster import memory, sharing

GRID, LENGTH = Grid(3, 9, 10, start=5), 280
AUTO = {"preset": "auto", "min_tokens": 0}


def guided(config, tensors, **options):
    """Returns the outputs of two branches."""
    attend = partial(AttentionSchedule(config, layers=1), grid=GRID, step=3, steps=4, **options)
    return torch.stack([attend(*(x + 0.2 * n * x.roll(1, 1) for x in tensors), branch=n) for n in range(2)])


@pytest.fixture
def groups(monkeypatch):
    """The key heads at a time of each plan that attends in groups."""
    seen, attend = [], memory.attend_in_groups
    monkeypatch.setattr(sharing.op, "attend_in_groups", lambda *args: seen.append(args[-1]) or attend(*args))
    return seen


@pytest.mark.parametrize("precision", [None, "8bit"])
def test_groups_give_the_whole_call_s_result(device, precision, groups):
    config = {"type": "cluster", "sparsity": 0.6, "budget": "call", "block": 64, "precision": precision}
    q, k, v = inputs(device, LENGTH, size=64 if device.type == "cuda" else 16)
    v[:, :, 1] *= 30  # This head takes nearly all of the budget.
    whole = guided(config, (q, k, v))
    assert not groups
    with override(free_bytes=0):
        assert torch.equal(guided(config, (q, k, v)), whole)
    assert groups == [1, 1]


@pytest.mark.parametrize("config", [AUTO, {**AUTO, "preset": "bounded"}, {"type": "cluster", "fill": None}], ids=str)
def test_groups_of_uneven_size_with_grouped_heads_a_batch_and_a_mask(config, groups):
    tensors = inputs(ANYWHERE, LENGTH, batch=2, heads=10, key_heads=5, size=64)
    mask = torch.rand(2, LENGTH, generator=torch.Generator().manual_seed(0)).to(ANYWHERE) < 0.8
    with vidattn.record() as calls:
        whole = guided(config, tensors, key_mask=mask)
    with override(free_bytes=0), vidattn.record() as grouped:
        assert torch.equal(guided(config, tensors, key_mask=mask), whole)
    assert set(groups) == {2} and [(x.kernel, x.kept) for x in grouped] == [(x.kernel, x.kept) for x in calls]


def test_each_attempt_is_freed_before_the_next_and_the_last_error_reaches_the_host():
    tensors, attempts, buffers = vidattn.ops.attention.Inputs(*inputs("cpu", 8, heads=12)), [], []

    def run(heads):
        assert not any(buffer() is not None for buffer in buffers)
        attempts.append(heads)
        buffers.append(weakref.ref(held := torch.empty(1)))
        raise torch.OutOfMemoryError(f"no room beside {held.shape}")

    gc.disable()
    try:
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            memory.within_memory(tensors, run)
    finally:
        gc.enable()
    assert attempts == [None, 3, 1]


def test_a_call_that_runs_out_of_memory_tries_again_and_still_shares(monkeypatch):
    tensors, run = inputs(ANYWHERE, LENGTH, heads=8, size=16), sharing.run_planned

    def run_in_little_memory(*arguments):
        return run(*arguments) if arguments[-1] == 1 else mock.Mock(side_effect=torch.OutOfMemoryError)()

    whole = guided(AUTO, tensors)
    monkeypatch.setattr(sharing, "run_planned", run_in_little_memory)
    assert torch.equal(guided(AUTO, tensors), whole)


@pytest.fixture
def no_spare_memory():
    """Earlier tests leave garbage, and gaps in the allocator's segments, which only their own stream can use."""
    gc.collect()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


@pytest.mark.gpu
def test_a_call_fits_into_little_more_than_its_output(no_spare_memory):
    tensors, grid = inputs("cuda", 32_760, heads=24, size=128, dtype=torch.bfloat16), (21, 30, 52)
    attend = partial(AttentionSchedule("auto", layers=1), *tensors, grid=grid, step=3, steps=4)
    whole, size = attend().cpu(), tensors[0].nbytes
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 1.9 * size
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        failures = torch.cuda.memory_stats()["num_ooms"]
        assert torch.equal(attend().cpu(), whole) and torch.cuda.memory_stats()["num_ooms"] > failures
        ballast = torch.empty(size, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            attend()
        del ballast
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(attend().cpu(), whole)
