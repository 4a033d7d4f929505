"""A replay of a CUDA graph runs the sparse kernel, and chooses its blocks from the new inputs."""

import pytest
import torch

import vidattn
from tests.diffusers.probes import MARKED, SEEN, recording, run
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.tiny_pipelines import generate

pytestmark = pytest.mark.gpu

WARMUP = {
    "attention": {"type": "bsa", "sparsity": 0.75},
    "overrides": [{"steps": {"first": 1}, "attention": "dense"}],
}


def _wan():
    """With the released dtype and head size, on a grid that does not divide, and two sets of inputs."""
    model, inputs = tiny_models.wan((5, 14, 18), attention_head_dim=128)
    first = inputs | {name: inputs[name].bfloat16() for name in ("hidden_states", "encoder_hidden_states")}
    second = first | dict(hidden_states=-first["hidden_states"].flip(2, 4), timestep=first["timestep"] / 2)
    for block in model.blocks:  # So that attention, and which blocks it keeps, shows well above bf16's rounding.
        block.attn1.to_out[0].weight.data *= 30
    return model.bfloat16(), first, second


def _distance(a, b):
    return float((a.float() - b.float()).norm())


def test_reduce_overhead(launches):
    torch.compiler.reset()
    model, first, second = _wan()
    stock = run(model, second)
    vidattn.apply(model, WARMUP)
    vidattn.set_step(model, 1, 8)
    eager = run(model, second)
    launches.take()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)

    def at(step, inputs):
        vidattn.set_step(model, step, 8)
        torch.compiler.cudagraph_mark_step_begin()
        return run(compiled, inputs).clone()

    # The first call of a graph runs without capture, so these are what its replays must give.
    dense, sparse = at(0, second), at(1, second)
    assert _distance(sparse, eager) < _distance(sparse, stock) / 2
    assert _distance(dense, stock) < _distance(dense, eager) / 2
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in (0, 0, 2, 3):
            at(step, first)
        assert launches.take().get("captured") == 2
        assert torch.equal(at(4, second), sparse)
        assert torch.equal(at(0, second), dense)
        assert torch.equal(at(7, second), sparse)
    assert launches.take() == {}
    torch.compiler.reset()


def test_reduce_overhead_follows_the_scheduler_through_two_videos():
    torch.compiler.reset()
    pipe, arguments = tiny_pipelines.wan_pipeline()
    arguments |= dict(guidance_scale=1.0)  # With two forwards in a step, stock too loses the first one's result.
    stock = generate(pipe, arguments)
    vidattn.apply(pipe, MARKED | {"overrides": MARKED["overrides"][:1]})
    without_warmup = generate(pipe, arguments)
    vidattn.apply(pipe, MARKED)
    eager = generate(pipe, arguments)
    pipe.transformer.compile(mode="reduce-overhead", fullgraph=True)
    videos = [generate(pipe, arguments)]
    with torch.compiler.set_stance("fail_on_recompile"):
        videos += [generate(pipe, arguments) for _ in range(2)]
    for video in videos:
        assert _distance(video, eager) < min(_distance(eager, stock), _distance(eager, without_warmup)) / 10
    torch.compiler.reset()


def test_a_capture_of_vace_keeps_its_reference_frames():
    model, inputs = tiny_models.wan_vace(vace_in_channels=8)
    inputs["control_hidden_states"] = control = torch.cat([inputs["hidden_states"]] * 2, 1)
    control[:, model.config.in_channels :, 0] = 0
    vidattn.apply(model, recording())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    inputs["control_hidden_states_scale"] = torch.ones(len(model.config.vace_layers), device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(model, inputs)
    with torch.cuda.graph(graph, stream=stream):
        run(model, inputs)
    assert [seen.grid for seen in SEEN] == 6 * [vidattn.Grid(2, 4, 6, start=24)]


def test_manual_capture(launches):
    model, first, second = _wan()
    stock = run(model, second)
    vidattn.apply(model, WARMUP)
    vidattn.set_step(model, 1, 8)
    static = {name: value.clone() if torch.is_tensor(value) else value for name, value in first.items()}
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # This also compiles the kernels, which must come before the capture.
        expected = [run(model, inputs) for inputs in (second, first)]
    torch.cuda.synchronize()
    assert launches.take() == {"forward": 4}
    assert not torch.equal(expected[0], stock)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        out = run(model, static)
    assert launches.take() == {"captured": 2}
    for inputs, eager in zip((second, first), expected, strict=True):
        for name in ("hidden_states", "timestep"):
            static[name].copy_(inputs[name])
        graph.replay()
        assert torch.equal(out, eager)
    assert launches.take() == {}
