"""`vidattn.record(error=True)`: each call's variant, layer, step and error, the table and the picture."""

import math
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import vidattn
from tests.helpers import oracle, tiny_models, tiny_pipelines
from tests.helpers.host_sync import no_host_sync
from vidattn import Grid
from vidattn.core.settings import override
from vidattn.recording import heat_maps, probes, stopwatch
from vidattn.variants.registry import VARIANTS

pytestmark = pytest.mark.filterwarnings("ignore:softpick gives")

GRID, LENGTH = Grid(4, 6, 8, start=5), 210
CHUNK = {"chunk": [2, 2, 4]}
BSA = {"type": "bsa", "sparsity": 0.5, **CHUNK}
SMALL = {
    "bsa": BSA,
    "cluster": {"sparsity": 0.5, "block": 64, "correction": True},
    "radial": {"band": 0.25, **CHUNK},
    "tile": {"window": [1, 2, 1], **CHUNK},
    "topk": {"top_k": 3, **CHUNK},
}
BUILT_IN = [name for name, cls in VARIANTS.items() if cls.__module__.startswith("vidattn.")]


class Off(vidattn.Attention):
    """Wrong by exactly `by`, on no kernel of the package."""

    def __init__(self, by: float):
        super().__init__()
        self.by = by

    def forward(self, query, key, value, grid=None, key_mask=None, scale=None):
        mask = None if key_mask is None else key_mask[:, None, None]
        out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, key, value)), mask, scale=scale)
        return out.transpose(1, 2) * (1 + self.by)


def off(by):
    return {"type": "off", "by": by}


BY_LAYER = {
    "attention": off(0.1),
    "overrides": [{"layers": 1, "attention": off(0.3)}, {"steps": {"first": 1}, "attention": "dense"}],
}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(VARIANTS, "off", Off)


def inputs(length=LENGTH, dtype=torch.float32, device="cpu", **sizes):
    return oracle.inputs(device, length, size=16, dtype=dtype, **sizes)


def true_error(out, q, k, v, grid=GRID, key_mask=None, scale=None):
    allowed = None if key_mask is None else key_mask[:, None, None]
    dense = oracle.attention(q.double(), k.double(), v.double(), allowed, scale=scale)
    video = slice(grid.start, grid.start + grid.tokens)
    return float((out - dense)[:, video].norm() / dense[:, video].norm())


def labels(calls):
    return [
        (call.variant, call.layer, call.step, None if call.error is None else round(call.error, 3)) for call in calls
    ]


def rows(calls):
    return [re.split(r"\s{2,}", line.strip()) for line in str(calls).splitlines()]


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_error_of_each_variant_with_a_mask_a_scale_and_grouped_heads(name):
    q, k, v = inputs(batch=2, heads=4, key_heads=2)
    options = {"grid": GRID, "key_mask": torch.arange(LENGTH) % torch.tensor([[7], [3]]) > 0, "scale": 0.4}
    schedule = vidattn.AttentionSchedule({"type": name} | SMALL.get(name, {}), 1, dim=8, heads=4, head_dim=16)
    x = torch.randn(2, LENGTH, 8)
    expected = schedule(q, k, v, hidden_states=x, **options).detach()
    states = torch.get_rng_state(), random.getstate()
    with vidattn.record(error=True) as calls:
        out = schedule(q, k, v, hidden_states=x, **options)
    assert torch.equal(out, expected) and torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    (main,) = (call for call in calls if call.side is None)
    assert main.error == pytest.approx(true_error(expected, q, k, v, **options), abs=1e-6)
    assert all(call.variant == name and (call is main or call.error is None) for call in calls)


@pytest.mark.slow
@pytest.mark.parametrize("config", [BSA, {"type": "cluster", **SMALL["cluster"]}])
def test_probes_estimate_the_error_of_all_rows(config):
    """The later frames have far more error, and `correction` has fitted some rows."""
    grid = Grid(12, 16, 16, start=3)
    q, k, v = inputs(grid.tokens + 10, heads=1)
    q *= torch.linspace(0.2, 2, q.shape[1])[:, None, None]
    with vidattn.record(error=True) as calls:
        out = vidattn.build(config)(q, k, v, grid=grid)
    assert grid.tokens == 3 * probes.PROBES
    assert calls[0].error == pytest.approx(true_error(out, q, k, v, grid), rel=0.05)


def test_one_huge_row_is_not_missed():
    class Spike(Off):
        def forward(self, q, k, v):
            return super().forward(q, k, v).index_fill(1, torch.tensor([7777]), 100)

    q, k, v = inputs(20_000, keys=8, heads=1)
    with vidattn.record(error=True) as calls:
        out = Spike(0)(q, k, v)
    assert calls[0].error == pytest.approx(true_error(out, q, k, v, Grid(1, 1, 20_000)), rel=0.05)


def test_masked_nan_a_sample_with_no_key_and_other_lengths_and_sizes_do_not_spoil_the_reference():
    q, k, v = inputs(40, keys=70, batch=2, value_size=24)
    key_mask = torch.arange(70) < torch.tensor([[50], [0]])
    k[~key_mask], v[~key_mask] = math.nan, math.nan
    with vidattn.record(error=True) as calls, override(table_size=1000):
        vidattn.build({"type": "dense"})(q, k, v, key_mask=key_mask)
    assert calls[0].kernel == "sdpa" and calls[0].error < 1e-6


def test_autocast_reaches_the_inputs_but_not_the_reference():
    tensors = inputs()
    with vidattn.record(error=True) as calls, torch.autocast("cpu", torch.bfloat16):
        out = vidattn.build({"type": "dense"})(*tensors, grid=GRID)
    assert calls[0].error == pytest.approx(true_error(out, *(x.bfloat16() for x in tensors)), rel=1e-3)


def test_a_nan_in_a_row_that_is_no_probe_shows(monkeypatch):
    monkeypatch.setattr(probes, "PROBES", 4)
    q, k, v = inputs()
    broken = q.clone()
    broken[:, 0] = math.nan
    assert 0 not in probes.draw_probes(broken, Grid(1, 1, LENGTH)).rows
    schedule = vidattn.AttentionSchedule(off(0.5), layers=2)
    with vidattn.record(error=True) as calls:
        schedule(q, k, v, layer=0)
        schedule(broken, k, v, layer=1)
    assert math.isnan(calls[1].error) and rows(calls)[1][-2:] == ["nan", "nan"]
    assert [row[:2] for row in rows(calls)[-2:]] == [["1", "nan"], ["0", "0.500"]]
    assert cell(calls.picture(), 0, 1, 1, 2) == heat_maps.INFINITE


def test_a_variant_of_ones_own_is_measured_however_it_is_called():
    (q, k, v), variant = inputs(), Off(0.25)
    key_mask = torch.arange(LENGTH)[None] < 100
    with vidattn.record() as plain, vidattn.record(error=True) as calls:
        variant(q, k, v, GRID, key_mask, 0.7)
        variant.forward(value=v, key=k, query=q, key_mask=key_mask)
    assert labels(calls) == [("off", None, None, 0.25)] * 2 and not plain
    assert all(call.kernel == "unknown" and math.isnan(call.kept) for call in calls)
    assert rows(calls)[1][:6] == ["-", "off", "unknown", "2", "210", "-"]


def test_a_variant_is_measured_whole_against_the_inputs_that_it_was_given():
    class Twice(vidattn.Attention):
        def __init__(self):
            super().__init__()
            self.sparse = vidattn.build(BSA)

        def forward(self, q, k, v, **options):
            return self.sparse(q, k, v.mul_(2), **options) - vidattn.attention(q, k[:, :9], v[:, :9])

    q, k, v = inputs()
    with vidattn.record(error=True) as calls:
        out = Twice()(q, k, v.clone(), grid=GRID)
    assert labels(calls) == [("Twice", None, None, round(true_error(out, q, k, v), 3))] * 2


def test_what_cannot_be_measured_has_no_error():
    (q, k, v), sparse = inputs(), vidattn.build(BSA)
    with vidattn.record(error=True) as calls:
        vidattn.attention(q, k, v)
        torch.vmap(lambda q: sparse(q, k, v, grid=GRID))(q[None])
        Off(0.5)(q.double(), k.double(), v.double())
    assert labels(calls) == [(name, None, None, None) for name in (None, "bsa", "off")]
    assert [row[-4:] for row in rows(calls)[1:4]] == [["-"] * 4] * 3


def test_wrong_input_gets_the_usual_error_and_leaves_nothing_behind():
    (q, k, v), sparse = inputs(), vidattn.build(BSA)
    with vidattn.record(error=True) as calls:
        with pytest.raises(TypeError, match="k must have q's dtype"):
            sparse(q, k.half(), v)
        with pytest.raises(TypeError, match="missing 1 required positional argument: 'v'"):
            sparse(q, k)
        with pytest.raises(ValueError, match="no recorded call has one"):
            calls.picture()
        Off(0.5)(q, k, v)
    assert labels(calls) == [("off", None, None, 0.5)]
    with pytest.raises(TypeError, match=r"error must be True or False, got 0\.1"), vidattn.record(error=0.1):
        pass
    with vidattn.record() as calls, pytest.raises(ValueError, match="error=True"):
        calls.picture()


def test_a_schedule_gives_the_layer_and_the_step_that_it_was_given():
    tensors, schedule = inputs(), vidattn.AttentionSchedule(BY_LAYER, layers=3)
    with vidattn.record(error=True) as calls:
        schedule(*tensors, layer=1, step=0, steps=4)
        schedule(*tensors, layer=-2, step=3, steps=4)
        schedule[2](*tensors, step=1, steps=4)
        vidattn.AttentionSchedule(off(0.2), layers=3)(*tensors)
    assert labels(calls) == [("dense", 1, 0, 0), ("off", 1, 3, 0.3), ("off", 2, 1, 0.1), ("off", None, None, 0.2)]


def test_layers_with_no_host_are_numbered_by_first_use():
    layers, x = [vidattn.SelfAttention(16, 2, off(by)) for by in (0.1, 0.4, 0.2)], torch.randn(1, 8, 16)
    with vidattn.record(error=True) as calls:
        for layer in layers * 2:
            layer(x, (2, 2, 2))
    assert labels(calls)[:2] == [("off", None, None, 0.1), ("off", None, None, 0.4)]
    assert [row[:2] for row in rows(calls)[-4:-1]] == [["Worst modules", "Mean error"], ["1", "0.400"], ["2", "0.200"]]
    assert cell(calls.picture(), 1, 2, 1, 3) == heat_maps.REDS[-1]


def cell(image, step, steps, layer, layers, panel=0):
    left = panel * image.width // 2 + heat_maps.LEFT
    across, down = (step + 0.5) * heat_maps.WIDTH / steps, (layer + 0.5) * heat_maps.HEIGHT / layers
    return image.getpixel((left + across, heat_maps.TOP + down))


def test_the_table_and_the_picture(monkeypatch):
    """By this stopwatch SDPA takes 6 ms, and a variant's call 4 ms, of which 1 ms is spent counting each pass."""
    seconds = {"dense": 0.006, "<lambda>": 0.001}
    timed = lambda device, work: (work(), lambda: seconds.get(getattr(work, "__name__", None), 0.004))  # noqa: E731
    monkeypatch.setattr(stopwatch, "timed", timed)
    first = {"steps": {"first": 1}, "attention": "dense"}
    config = {
        "attention": {"type": "cluster", **SMALL["cluster"]},
        "overrides": [{"layers": 1, "attention": off(2)}, first],
    }
    tensors, schedule = inputs(256), vidattn.AttentionSchedule(config, layers=2)
    with vidattn.record(error=True) as calls:
        for step in (0, 1, 3):
            for layer in schedule:
                layer(*tensors, step=step, steps=4)
    error = f"{calls[2].error:.3f}"
    assert rows(calls) == [
        ["Rule", "Variant", "Kernel", "Calls", "Queries", "Keys kept", "ms", "Speed-up", "Mean error", "Worst error"],
        ["overrides[1]", "dense", "sdpa", "2", "256", "100.0%", "4.00", "1.50x", "0.000", "0.000"],
        ["attention", "cluster", "pytorch", "2", "256", "50.0%", "2.00", "3.00x", error, error],
        ["+ exact rows", "pytorch", "2", "384"],
        ["overrides[0]", "off", "unknown", "2", "256", "-", "4.00", "1.50x", "2.000", "2.000"],
        ["- Not known, or not measured."],
        [""],
        ["Worst layers", "Mean error", "Worst error", "At step"],
        ["1", "1.333", "2.000", "1"],
        ["0", f"{2 * calls[2].error / 3:.3f}", error, "1"],
    ]
    image, (low, _, high), grey = calls.picture(), heat_maps.REDS, heat_maps.UNKNOWN
    assert [cell(image, step, 4, 1, 2) for step in range(4)] == [low, high, grey, high]
    assert [cell(image, step, 4, 0, 2, panel=1) for step in range(3)] == [*heat_maps.BLUES[:0:-1], grey]


def test_the_time_of_a_first_call_is_marked():
    tensors, sparse = inputs(), vidattn.build(BSA)
    with vidattn.record(error=True) as calls:
        sparse(*tensors, grid=GRID)
        assert rows(calls)[1][7].endswith("x*") and "\n* Only first calls" in str(calls)
        sparse(*tensors, grid=GRID)
    assert "*" not in str(calls)


def test_a_pipeline_s_steps_are_found_though_no_rule_needs_them():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    vidattn.apply(pipe, {"attention": BSA, "overrides": [{"layers": 0, "attention": "dense"}]})
    with vidattn.record(error=True) as calls:
        latents = tiny_pipelines.generate(pipe, arguments)
    assert torch.equal(tiny_pipelines.generate(pipe, arguments), latents)
    expected = [(name, layer, step) for step in range(4) for _ in "++" for layer, name in enumerate(["dense", "bsa"])]
    assert [label[:3] for label in labels(calls)] == expected
    assert all((call.error > 1e-3) == (call.variant == "bsa") for call in calls)


def test_dense_is_sdpa_on_any_back_end(monkeypatch):
    model, arguments = tiny_models.wan()
    vidattn.apply(model, "dense")
    with vidattn.record(error=True) as calls, torch.no_grad():
        model.set_attention_backend("_native_math")
        try:
            model(**arguments)
        finally:
            model.set_attention_backend("native")
        sdpa = F.scaled_dot_product_attention
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: sdpa(*args, **kwargs))
        model(**arguments)
    assert labels(calls) == [("dense", layer, None, error) for error in (0, None) for layer in (0, 1)]
    assert {call.kernel for call in calls} == {"sdpa"}


def _save_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.bmm.default, torch.ops.aten.addmm.default])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": _save_products}],
)
def test_checkpointed_training_gets_the_same_gradients_and_counts_each_call_once(options, deterministic):
    model, arguments = tiny_models.wan()
    model.train().enable_gradient_checkpointing(lambda block, *args: checkpoint(block, *args, **options))
    vidattn.apply(model, BSA)

    def gradients():
        model.zero_grad()
        vidattn.set_step(model, 2, 4)
        loss = model(**arguments)[0].square().sum()
        vidattn.set_step(model, 3, 4)
        loss.backward()
        return [x.grad.clone() for x in model.parameters() if x.grad is not None]

    expected = gradients()
    with vidattn.record(error=True) as calls:
        assert all(map(torch.equal, gradients(), expected))
    sides = [(0, None), (1, None), (1, "recomputation"), (0, "recomputation")]
    assert [(call.step, call.layer, call.side) for call in calls] == [(2, *side) for side in sides]
    assert calls[0].error == calls[3].error > 1e-3
    assert rows(calls)[1][3] == "2" and rows(calls)[2][0] == "+ recomputation"


def test_threads_keep_their_own_steps_and_layers(monkeypatch):
    model, arguments = tiny_models.wan()
    barrier, forward = threading.Barrier(2, timeout=60), Off.forward.__wrapped__

    class Meeting(Off):
        def forward(self, *args, **options):
            barrier.wait()
            return forward(self, *args, **options)

    monkeypatch.setitem(VARIANTS, "off", Meeting)
    vidattn.apply(model, BY_LAYER)

    def run(step):
        vidattn.set_step(model, step, 4)
        model(**arguments)

    with vidattn.record(error=True) as calls, ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (1, 2)))
    assert sorted(labels(calls)) == [("off", n, step, by) for n, by in enumerate((0.1, 0.3)) for step in (1, 2)]


@pytest.mark.slow
@torch.no_grad()
def test_compiled_blocks_are_measured_and_keep_their_graphs():
    torch.compiler.reset()
    (model, arguments), graphs, runs = tiny_models.wan(), [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    vidattn.apply(model, BSA)
    model.compile_repeated_blocks(backend=backend, fullgraph=True)
    first, second = vidattn.record(error=True), vidattn.record(error=True)
    with vidattn.record() as plain:
        vidattn.set_step(model, 0, 4)
        expected = model(**arguments)[0]
    calls, _ = first.__enter__(), second.__enter__()
    vidattn.set_step(model, 1, 4)
    assert torch.equal(model(**arguments)[0], expected)
    first.__exit__(None, None, None)  # Two threads' recordings need not nest.
    model(**arguments)
    second.__exit__(None, None, None)
    assert len(runs) == 2
    model(**arguments)
    assert (len(graphs), len(runs)) == (1, 4)
    assert labels(plain) == [(None,) * 4] * 2 and list(plain) == list(calls)
    assert [(call.layer, call.step, call.error > 1e-3) for call in calls] == [(0, 1, True), (1, 1, True)]


@pytest.mark.slow
def test_each_class_of_variant_has_its_own_room_for_graphs():
    class Other(Off):
        def forward(self, q, k, v):
            return v

    with torch.compiler.config.patch(recompile_limit=1):
        for variant in (Off(1.0), Other(1.0)):
            compiled, tensors = torch.compile(variant, backend="eager", fullgraph=True), inputs(8)
            assert torch.equal(compiled(*tensors), variant(*tensors))


@pytest.mark.no_gpu
def test_parallel_attention_is_measured_on_a_rank_s_heads():
    tensors = inputs()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with vidattn.record(error=True) as calls:
            out = vidattn.parallel_attention(vidattn.build(BSA), *tensors, grid=GRID, ulysses=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert labels(calls) == [("bsa", None, None, round(true_error(out, *tensors), 3))]


@pytest.mark.gpu
def test_measuring_waits_for_nothing_and_leaves_a_capture_alone():
    tensors, sparse, graph = inputs(dtype=torch.half, device="cuda"), vidattn.build(BSA), torch.cuda.CUDAGraph()
    with vidattn.record(error=True) as calls:
        expected, state = sparse(*tensors, grid=GRID), torch.cuda.get_rng_state()
        with no_host_sync():
            sparse(*tensors, grid=GRID)
        assert torch.equal(torch.cuda.get_rng_state(), state)
        with torch.cuda.graph(graph):
            out = sparse(*tensors, grid=GRID)
        graph.replay()
    assert torch.equal(out, expected) and float(rows(calls)[1][6]) > 0
    assert [call.error for call in calls] == pytest.approx([true_error(out, *tensors)] * 2, rel=1e-3)
