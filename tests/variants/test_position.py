"""A variant whose `forward` names `layer`, `step` or `steps` gets them, in every host. Ulysses has its own case."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.comfyui.nodes import patched
from tests.helpers import comfyui_host, oracle, tiny_models, tiny_pipelines
from tests.helpers.oracle import ANYWHERE
from tests.helpers.placed import Placed
from vidattn.variants.registry import VARIANTS

pytestmark = pytest.mark.no_gpu

PLACED = {"type": "placed"}
QKV = oracle.inputs(ANYWHERE, 8, size=8, dtype=torch.float32)


class NeedsStep(vidattn.Attention):
    def forward(self, q, k, v, step, **options):
        return v * step


class PassesOn(Placed):
    def forward(self, q, k, v, **options):
        return super().forward(q, k, v, **options)


class Unplaced(vidattn.Attention):
    def forward(self, q, k, v, **options):
        assert not options.keys() & {"layer", "step", "steps"}
        return oracle.attention(q, k, v)


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    for variant in (Placed, NeedsStep, PassesOn, Unplaced):
        monkeypatch.setitem(VARIANTS, variant.__name__.lower(), variant)
    monkeypatch.setattr(Placed, "seen", [])
    return Placed.seen


def test_a_schedule_passes_on_what_it_is_told(seen):
    schedule = vidattn.AttentionSchedule({"type": "passeson"}, layers=4)
    schedule(*QKV, layer=2, step=5, steps=9)
    schedule(*QKV, layer=-1, step=torch.tensor(0))
    schedule[1](*QKV, step=0, steps=1)
    schedule(*QKV)
    assert seen == [(2, 5, 9), (3, 0, -1), (1, 0, 1), (-1, -1, -1)]
    with pytest.raises(TypeError, match="step must be an integer"):
        schedule(*QKV, step=0.5)


def test_only_what_is_named_is_passed_and_an_unknown_value_is_refused():
    schedule = vidattn.AttentionSchedule({"type": "needsstep"}, layers=2)
    assert torch.equal(schedule(*QKV, layer=1, step=3, steps=4), 3 * QKV[2])
    with pytest.raises(TypeError, match=r"NeedsStep\.forward needs step"):
        schedule(*QKV, layer=1)
    model, inputs = tiny_models.wan()
    vidattn.apply(model, {"type": "needsstep"})
    with pytest.raises(TypeError, match=r"needs step.*set_step"):
        model(**inputs)


def test_a_pipeline_and_its_recording(seen):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    vidattn.apply(pipe, PLACED)
    expected = [(layer, step, 4) for step in range(4) for _ in "cu" for layer in range(2)]
    tiny_pipelines.generate(pipe, arguments)
    with vidattn.record(error=True) as recording:
        tiny_pipelines.generate(pipe, arguments)
    assert seen == 2 * expected
    errors = [call.error for call in recording]
    assert errors == pytest.approx([1 + layer + step / 4 for layer, step, _ in expected], rel=1e-3)


def test_tuning(seen):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    vidattn.tune(pipe, candidates=[PLACED, {"type": "unplaced"}], progress=False, **arguments)
    assert {(0, 0, 4), (1, 0, 4)} <= set(seen) <= {(layer, step, 4) for layer in range(2) for step in range(4)}


def test_comfyui(seen):
    patched(comfyui_host.Patcher(), "type: placed").sample(comfyui_host.schedule(3))
    assert seen == [(layer, step, 3) for step in range(3) for layer in range(comfyui_host.LAYERS)]


def gradients(model, forward):
    """Two steps share one backward pass, which runs when the model is at a third."""
    outputs = []
    for step in (1, 2):
        vidattn.set_step(model, step, 5)
        outputs.append(forward())
    vidattn.set_step(model, 4, 5)
    model.zero_grad()
    torch.stack(outputs).square().sum().backward()
    return [x.grad.clone() for x in model.parameters() if x.grad is not None]


@pytest.mark.parametrize("checkpointed", ["blocks", "model"])
def test_checkpointing_recomputes_with_the_first_passs_numbers(seen, checkpointed):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, PLACED)
    expected = gradients(model, lambda: model(**inputs)[0])
    first = seen.copy()
    seen.clear()
    if checkpointed == "blocks":
        model.enable_gradient_checkpointing()
        found = gradients(model, lambda: model(**inputs)[0])
    else:
        found = gradients(model, lambda: checkpoint(lambda: model(**inputs)[0], use_reentrant=False))
    torch.testing.assert_close(found, expected)
    assert sorted(seen) == sorted(2 * first)


def test_a_reentrant_checkpoint_of_the_model_refuses_to_guess_the_step():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, PLACED)
    x = inputs.pop("hidden_states").requires_grad_()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradients(model, lambda: checkpoint(lambda x: model(x, **inputs)[0], x, use_reentrant=True))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "graphs"), [("placed", 3), ("unplaced", 1)])
def test_compiled_blocks_share_graphs_between_layers_and_steps(name, graphs):
    """One graph has constants, and the later ones let the layer and then the step vary."""
    torch.compiler.reset()
    model, inputs = tiny_models.wan()
    vidattn.apply(model, {"type": name})

    @torch.no_grad()
    def at_each_step():
        return [(vidattn.set_step(model, step, 6), model(**inputs)[0])[1] for step in range(6)]

    eager, counter = at_each_step(), CompileCounterWithBackend("eager")
    model.compile_repeated_blocks(backend=counter, fullgraph=True)
    torch.testing.assert_close(at_each_step(), eager)
    assert counter.frame_count == graphs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "graphs"), [("placed", 3), ("unplaced", 2)])
def test_a_compiled_schedule_shares_graphs_between_layers_and_steps(name, graphs):
    """The step is an argument here, so its second value always brings a graph in which it varies."""
    torch.compiler.reset()
    schedule, counter = vidattn.AttentionSchedule({"type": name}, layers=12), CompileCounterWithBackend("eager")
    compiled = torch.compile(lambda layer, step: layer(*QKV, step=step, steps=12), backend=counter, fullgraph=True)
    for step in range(12):
        for layer in schedule:
            torch.testing.assert_close(compiled(layer, step), layer(*QKV, step=step, steps=12))
    assert counter.frame_count == graphs
