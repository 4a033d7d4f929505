"""On a GPU that was never measured, the presets time their choices once."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.conftest import older_gpu
from tests.helpers import tiny_pipelines
from tests.helpers.oracle import ANYWHERE, inputs
from vidattn import AttentionSchedule, Grid
from vidattn.backends.triton.portable import forward as portable
from vidattn.config.rules import load
from vidattn.config.writer import config_text
from vidattn.core import precision
from vidattn.core.settings import override
from vidattn.variants.cluster import sharing, timing
from vidattn.variants.cluster.timing import Probes, Times

GRID = Grid(4, 8, 8)
TIMED = {"attention": load("auto").rules[0].attention, "never_slower": True}
FAST, SLOW = Probes(1e-8, 16e-8, 45e-8), Probes(10.0, 20.0, 30.0)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of the stored times, which starts empty."""
    file = timing._file
    monkeypatch.setattr(timing, "_file", lambda *kind: tmp_path / "times" / file(*kind).name)
    monkeypatch.setattr(timing, "_known", {})
    with override(times_choices=True):
        yield tmp_path / "times"


@pytest.fixture
def measured(monkeypatch):
    """What each measurement is going to find, first to last. One more would fail."""
    results = []
    monkeypatch.setattr(timing, "_measure", lambda q, v: results.pop(0))
    for module in (timing, precision):
        monkeypatch.setattr(module, "gains_from_eight_bits", lambda q, v: True)
    return results


def ran(config=TIMED, wrap=lambda attend: attend, tensors=None, grid=GRID, step=9):
    """Tells what a call ran: the stock attention, or ours in 8 or 16 bits."""
    tensors = tensors or inputs(ANYWHERE, GRID.tokens)
    with vidattn.record() as calls, mock.patch.object(sharing, "run_planned", wraps=sharing.run_planned) as planned:
        wrap(partial(AttentionSchedule(config, layers=1), grid=grid, step=step, steps=10))(*tensors)
    (call,) = (call for call in calls if call.side is None)
    eight_bit = planned.called and planned.call_args.args[1].blocking.eight_bit
    return "stock" if call.kernel == "sdpa" else "8bit" if eight_bit else "16bit"


@pytest.mark.parametrize(
    ("sixteen", "eight", "wanted"), [(SLOW, FAST, "8bit"), (FAST, SLOW, "16bit"), (SLOW, SLOW, "stock")]
)
def test_the_fastest_runs_and_later_processes_read_the_answer(measured, sixteen, eight, wanted):
    measured.append(Times(1.0, sixteen, eight))
    assert ran() == wanted
    timing._known.clear()
    assert ran() == wanted


def test_the_stock_choice_is_exact_and_compiles(measured):
    measured.append(Times(1.0, SLOW, SLOW))
    tensors, mask = inputs(ANYWHERE, GRID.tokens, key_heads=1), torch.arange(GRID.tokens, device=ANYWHERE)[None] > 5
    wanted = vidattn.build({"type": "dense"})(*tensors, key_mask=mask, scale=0.2)
    attend = partial(AttentionSchedule(TIMED, layers=1), grid=GRID, key_mask=mask, scale=0.2)
    with torch.no_grad():
        assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*tensors), wanted)


def test_the_answer_goes_by_size_and_share(measured):
    """Ours has the stock attention's rate at half the keys, and a fixed cost that only larger calls repay."""
    pairs = [grid.tokens**2 * (share + 0.05) for grid, share in ((timing._SMALL, 0.14), (timing._LARGE, 0.14))]
    pairs.append(timing._LARGE.tokens**2 * 0.55)
    ours = Probes(*(1e-4 + 2 * n / timing._LARGE.tokens**2 for n in pairs))
    measured.append(Times(1.0, ours, ours))
    large = dict(tensors=inputs(ANYWHERE, 1024), grid=(16, 8, 8))
    config = TIMED | {"warmup": [{"first": 1, "sparsity": 0.5}]}
    assert [ran(config), ran(config, **large), ran(config, step=0, **large)] == ["stock", "8bit", "stock"]


@given(*[st.floats(1e-3, 1)] * 3, st.integers(1, 80), st.integers(1000, 200_000), st.floats(0, 1))
def test_the_model_recovers_the_costs_that_made_its_probes(fixed, per_token, per_pair, heads, tokens, share):
    def seconds(heads, tokens, share):
        return fixed + heads * (1e-5 * per_token * tokens + 1e-9 * per_pair * tokens**2 * (share + 0.05))

    probes = Probes(seconds(8, 4096, 0.14), seconds(8, 16384, 0.14), seconds(8, 16384, 0.5))
    assert probes.predict(heads, tokens, tokens, share) == pytest.approx(seconds(heads, tokens, share))


@pytest.mark.parametrize("text", ["", "[1.0, [1.0", "[NaN, [1, 2, 3], null]", "[-1, [1, 2, 3], null]", "{}", "\0\xff"])
def test_a_damaged_file_is_timed_again(measured, cache, text):
    measured += [Times(1.0, FAST, FAST), Times(1.0, SLOW, SLOW)]
    ran()
    (file,) = cache.glob("*.json")
    file.write_text(text, encoding="latin-1")
    for _ in range(2):
        timing._known.clear()
        assert ran() == "stock"


def test_where_nothing_can_be_stored_the_choices_are_fixed(measured, cache, caplog):
    cache.write_text("a file is in the way")
    with caplog.at_level(logging.WARNING, "vidattn"):
        assert [ran(), ran()] == ["8bit"] * 2
    assert sum("cannot store" in line for line in caplog.messages) == 1


def test_of_those_who_share_a_cache_one_measures(tmp_path):
    start, results = threading.Barrier(4), [Times(float(n), FAST, None) for n in range(1, 5)]

    def stored(_):
        start.wait()
        return timing._stored(tmp_path / "times.json", results.pop)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(stored, range(4)))) == 1 and len(results) == 3


def test_timing_leaves_a_saved_config_min_tokens_and_gradients_alone(measured, tmp_path):
    (file := tmp_path / "saved.yaml").write_text(config_text(load(TIMED)))
    leaves = [x.requires_grad_() for x in inputs(ANYWHERE, GRID.tokens)]
    assert [ran(file), ran(TIMED | {"never_slower": False}), ran(tensors=leaves)] == ["8bit", "8bit", "16bit"]
    assert ran(wrap=lambda attend: partial(checkpoint, attend, use_reentrant=True), tensors=leaves) == "16bit"
    measured.append(Times(1.0, SLOW, Probes(20.0, 40.0, 60.0)))
    assert [ran(), ran({"preset": "fast", "min_tokens": 0}), ran(load("auto", min_tokens=10))] == [
        *("stock", "16bit", "16bit")
    ]


def test_the_presets_on_auto_are_timed_but_not_on_a_cpu_or_on_hopper(monkeypatch):
    assert {load(name).rules[0].timing for name in ("auto", "fast", "bounded", "wan")} == {"all"}
    assert {load(name).rules[0].timing for name in ("cluster", "dense", "fastwan")} == {None}
    monkeypatch.setattr(torch.version, "hip", None)
    with override(times_choices=None):
        for capability in ((8, 6), (8, 9), (9, 0), (10, 0), (12, 0), (13, 0)):
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, own=capability: own)
            assert timing.is_timed_on(torch.device("cuda")) == (capability != (9, 0))
        assert not timing.is_timed_on(torch.device("cpu"))


def test_a_guided_pipeline_really_times_and_then_repeats_bit_for_bit(monkeypatch, cache):
    monkeypatch.setattr(timing, "_SMALL", Grid(1, 8, 8))
    monkeypatch.setattr(timing, "_LARGE", Grid(2, 8, 8))
    (pipe, arguments), videos = tiny_pipelines.PIPELINES["wan"](), []
    vidattn.apply(pipe, TIMED)
    for _ in range(2):
        timing._known.clear()
        torch.manual_seed(0)
        with vidattn.record() as calls:
            videos.append((pipe(**arguments | {"generator": None}).frames, len(calls), torch.rand(1)))
    assert all(torch.equal(*map(torch.as_tensor, pair)) for pair in zip(*videos, strict=True))
    assert len(list(cache.glob("*.json"))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("architecture", "slowed"), [("sm86", ""), ("sm89", ""), ("sm86", "8bit"), ("sm89", "both")])
def test_a_kernel_that_is_slowed_on_purpose_is_avoided(architecture, slowed, monkeypatch):
    forward = portable.forward

    def slow_forward(plan, q, k, v, params, into):
        for _ in range(12 if slowed == "both" or (slowed and params.eight_bit) else 1):
            forward(plan, q, k, v, params, into)

    monkeypatch.setattr(portable, "forward", slow_forward)
    tensors = inputs("cuda", 65_536, heads=8, size=128, dtype=torch.bfloat16)
    # With the kind of kernel that SDPA runs on those cards, the comparison is the one that they would make.
    with older_gpu(architecture), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        answer = ran("auto", tensors=tensors, grid=(64, 32, 32))
    assert answer in {"": ("8bit", "16bit"), "8bit": ("16bit",), "both": ("stock",)}[slowed]
