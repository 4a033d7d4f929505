"""The node beside other nodes, under ComfyUI's allocation graph, and where the kernels or the memory fail."""

import contextlib
import gc
import logging
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

import vidattn
from tests.comfyui.nodes import patched, warnings_in
from tests.helpers.comfyui_host import GRID, LAYERS, OVERRIDE, Patcher, host_attention, schedule
from tests.helpers.sharing import watched
from vidattn.backends import readiness
from vidattn.variants.cluster import Cluster, sharing

pytestmark = pytest.mark.no_gpu

GUIDED = {"sigmas": schedule(3), "passes": [{}, {}], "shape": (1, 4, 4, 16, 16)}
ONE_DENSE = "attention: spy\noverrides: [{layers: 1, attention: dense}]"


def with_sage(model, seen):
    """Returns a clone with an override that notes each call's keys, and passes none on."""

    def sage(func, q, k, *args, **kwargs):
        seen.append(k.shape[1])
        return host_attention(q, k, *args, **kwargs)

    model = model.clone()
    model.model_options["transformer_options"][OVERRIDE] = sage
    return model


def with_sparse_node(model, seen):
    """As ComfyUI's own node: it takes all self-attention, and puts itself on top at each step."""

    def install(options):
        def override(func, q, k, *args, **kwargs):
            seen.append(k.shape[1])
            return func(q, k, *args, **kwargs)

        override.__module__ = "/ComfyUI/comfy_extras/nodes_sparse_attention"
        options[OVERRIDE] = override

    model = model.clone()
    install(model.model_options["transformer_options"])
    model.before_each_step.append(install)
    return model


@pytest.mark.parametrize("ours_first", [False, True])
def test_another_override_gets_the_dense_layers_and_all_other_attention(calls, caplog, ours_first):
    caplog.set_level(logging.INFO, "vidattn")
    seen = []
    ours = (
        with_sage(patched(Patcher(), ONE_DENSE), seen) if ours_first else patched(with_sage(Patcher(), seen), ONE_DENSE)
    )
    with vidattn.record() as recorded:
        ours.sample()
    assert seen == [5, 5, GRID.tokens, 5, 5]
    assert [call.kernel for call in recorded] == ["pytorch", "sdpa", "pytorch"]
    (line,) = caplog.messages
    assert "Another node's sage ran 1 " in line


@pytest.mark.parametrize(("precision", "passed_on"), [("auto", LAYERS), ("8bit", 0)])
def test_dense_stays_with_the_host_unless_it_runs_in_eight_bits(precision, passed_on):
    seen = []
    patched(with_sage(Patcher(), seen), f"{{type: dense, precision: {precision}}}").sample()
    assert seen.count(GRID.tokens) == passed_on


def test_calls_that_were_timed_to_be_faster_dense_go_to_the_other_override(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "vidattn")
    monkeypatch.setattr(Cluster, "_prefers_stock", lambda self, inputs, grids: grids == (GRID, GRID))
    seen = []
    assert torch.equal(patched(with_sage(Patcher(), seen), min_tokens=0).sample(), Patcher().sample())
    assert seen.count(GRID.tokens) == LAYERS
    assert "sage ran 3 that were timed to be faster dense" in caplog.messages[0]


def test_a_dense_layer_keeps_the_attention_that_its_checkpoint_prefers(calls):
    model = Patcher()
    model.model.blocks[1].self_attn.comfy_attention.function = lambda *args, **kwargs: (
        2 * host_attention(*args, **kwargs)
    )
    torch.testing.assert_close(patched(model, ONE_DENSE).sample(), model.sample())
    assert not torch.allclose(model.sample(), Patcher().sample())


@pytest.mark.parametrize("ours_first", [False, True])
def test_ours_runs_beside_comfyuis_sparse_node_and_names_it(calls, caplog, ours_first):
    seen, model = [], Patcher()
    model = (
        with_sparse_node(patched(model, "type: spy"), seen)
        if ours_first
        else patched(with_sparse_node(model, seen), "type: spy")
    )
    model.sample(schedule(2))
    assert len(calls) == 2 * LAYERS and GRID.tokens not in seen
    (warning,) = warnings_in(caplog)
    assert "Model Sparse Attention" in warning


def test_a_patch_that_replaces_the_layers_is_named(calls, caplog):
    def lean_forward(x, context, options):
        return x

    model = Patcher()
    for block in model.model.blocks:
        block.self_attn.forward = lean_forward
    patched(model, "type: spy").sample(schedule(2))
    (warning,) = warnings_in(caplog)
    assert "has no effect" in warning and "another node's lean_forward" in warning


@pytest.mark.parametrize("config", ["{preset: auto, min_tokens: 0}", "{type: cluster, reuse: 2}"])
def test_what_outlives_a_block_is_allocated_outside_the_allocation_graph(monkeypatch, config):
    """The graph needs the model's own tensors to be freed in their block, and not while it is paused."""
    graph, kept, freed_in_pause, alive = SimpleNamespace(paused=False), [], [], []

    @contextlib.contextmanager
    def pause():
        assert not graph.paused  # Pauses do not nest.
        graph.paused = True
        yield
        graph.paused = False

    def run_planned(*arguments, run=sharing.run_planned):
        results = run(*arguments)
        kept.extend(graph.paused for _ in results[2:])
        return results

    def attend(q, k, v, options, own):
        mask = torch.ones(1, 1, k.shape[1], dtype=torch.bool)
        alive.extend(
            weakref.ref(x.untyped_storage(), lambda _: freed_in_pause.append(graph.paused)) for x in (q, k, mask)
        )
        return own(q, k, v, options, mask=mask)

    def after_block(*_):
        assert not any(storage() is not None for storage in alive)

    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", SimpleNamespace(pause_malloc_graph=pause))
    monkeypatch.setattr(sharing, "run_planned", run_planned)
    model = Patcher()
    for block in model.model.blocks:
        block.self_attn.attend = lambda *args, own=block.self_attn.attend: attend(*args, own)
        block.register_forward_hook(after_block)
    gc.disable()
    try:
        patched(model, config).sample(**GUIDED)
    finally:
        gc.enable()
    assert kept and all(kept)
    assert len(freed_in_pause) == 3 * 6 * LAYERS and not any(freed_in_pause)


def test_running_out_of_memory_reaches_comfyui_as_it_is_and_frees_the_shared_choices(monkeypatch):
    model, error, turns = patched(Patcher(), min_tokens=0), torch.OutOfMemoryError("CUDA out of memory"), []
    expected = model.sample(**GUIDED)

    def run_planned(*arguments, run=sharing.run_planned):
        turns.append(None)
        if len(turns) > LAYERS:  # from the second branch on
            raise error
        return run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sharing, "run_planned", run_planned)
        with watched() as seen, pytest.raises(torch.OutOfMemoryError) as raised:
            model.sample(**GUIDED)
    assert raised.value is error
    error.__traceback__ = None
    del raised
    assert not seen.bytes()
    assert torch.equal(model.sample(**GUIDED), expected)


def test_kernels_that_cannot_run_are_reported_before_the_first_step(caplog, monkeypatch):
    monkeypatch.setattr(readiness, "fault", lambda device: "Triton cannot compile. Install gcc.")
    model, warned = Patcher(), []
    ours = patched(model, min_tokens=0)
    ours.before_each_step.append(lambda options: warned.append(warnings_in(caplog)))
    assert torch.equal(ours.sample(**GUIDED), model.sample(**GUIDED))
    assert warned == [["Triton cannot compile. Install gcc. ComfyUI's own attention runs instead."]] * 3
