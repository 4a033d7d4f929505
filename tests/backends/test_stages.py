"""How a plan's steps run: buffers that share an allocation, the second stream, and rebuilt arguments."""

from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from vidattn.backends import stages
from vidattn.backends.readers import address_of, reader
from vidattn.backends.stages import STREAM, Buffer, PlanStep, Stages


def buffer(size, allocate=torch.empty):
    return Buffer(torch.empty(size, dtype=torch.uint8, device="meta"), allocate)


def test_only_small_buffers_that_kernels_alone_use_share_an_allocation():
    sizes, seen = [1, 513, 700, 2**22 + 1, 8, 8], []
    steps = [PlanStep(seen.extend, range(6), is_launch=True), PlanStep(len, [4])]
    Stages(steps, list(map(buffer, sizes)), [], [5], torch.device("cpu")).run([None] * 7)
    assert [isinstance(x, torch.Tensor) for x in seen[:6]] == [False] * 3 + [True] * 3
    assert [b.data_ptr() - a.data_ptr() for a, b in pairwise(seen[:3])] == [512, 1024]


@pytest.fixture
def on_two_streams(monkeypatch):
    """Runs steps, each a name, its buffers, and the results of its aside. Returns what each stream was given."""
    log = []
    first, second = (mock.Mock(cuda_stream=name) for name in ("first", "second"))
    first.wait_stream = lambda other: log.append("first waits")
    event = mock.Mock(wait=lambda stream: log.append(f"{stream.cuda_stream} waits"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: first)
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(stages, "_second_stream", lambda stream: second)

    def step(name, uses, results=None):
        def launch(buffers):
            if name == "fail":
                raise MemoryError
            alive = "".join(str(n) for n in range(3) if buffers[n] is not None)
            log.append(f"{name} on {buffers[STREAM]} with {alive}")

        return PlanStep(launch, uses, is_launch=name != "torch", aside=results and frozenset(results))

    def run(*steps):
        buffers = [buffer(2**23, lambda *_, **__: object())] * 3
        try:
            Stages([step(*each) for each in steps], buffers, [], [], torch.device("cuda")).run([None] * 4)
        except MemoryError:
            log.append("raised")
        return log

    return run


def test_an_aside_keeps_its_buffers_until_a_step_needs_its_results(on_two_streams):
    assert on_two_streams(("a", [0, 1], [1]), ("b", [2]), ("c", [1])) == [
        *("second waits", "a on second with 01", "b on first with 012", "first waits", "c on first with 1")
    ]


@pytest.mark.parametrize(("name", "next_uses"), [("a", [1]), ("torch", [2])])
def test_an_aside_that_cannot_overlap_stays_on_the_first_stream(on_two_streams, name, next_uses):
    assert not any("second" in line for line in on_two_streams((name, [0, 1], [1]), ("b", next_uses)))


def test_the_first_stream_waits_at_the_end_and_after_an_error(on_two_streams):
    assert on_two_streams(("a", [0], [0]), ("b", [2]))[-1] == "first waits"
    assert on_two_streams(("a", [0], [0]), ("fail", [2]))[-2:] == ["first waits", "raised"]


def test_a_reader_rebuilds_records_and_treats_other_values_as_data():
    class Pair(NamedTuple):
        x: object
        rest: tuple

    placeholder, real = torch.empty(4, device="meta"), torch.zeros(4)
    read = reader((Pair(placeholder, ("1 / 0", None)), (placeholder,)), lambda x: address_of(1, 8))
    pair, single = read([None, real])
    assert type(pair) is Pair and pair == (real.data_ptr() + 8, ("1 / 0", None)) and single == pair[:1]
