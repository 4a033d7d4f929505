"""Compiled and checkpointed models run the right variant in each layer and step."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import vidattn
from tests.diffusers.probes import MARKED, SPARSE, fingerprint, marking, run, video
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.oracle import ANYWHERE
from tests.helpers.tiny_models import MODELS
from tests.helpers.tiny_pipelines import generate
from vidattn.variants.registry import VARIANTS


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _at_each_step(model, inputs, total):
    outputs = []
    for step in range(total):
        vidattn.set_step(model, step, total)
        outputs.append(run(model, inputs))
    return torch.stack(outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how", "graphs"),
    [("wan", "wrapped", 2), ("wan", "blocks", 3), ("hunyuan", "wrapped", 2), ("cogvideox", "in place", 2)],
)
def test_fullgraph_compiles_once_for_each_setting(name, how, graphs):
    model, inputs = MODELS[name]()
    vidattn.apply(model, MARKED)
    eager = _at_each_step(model, inputs, 12)
    assert not torch.allclose(eager[0], eager[1])
    counter = CompileCounterWithBackend("eager")
    if how == "wrapped":
        model = torch.compile(model, backend=counter, fullgraph=True)
    else:
        (model.compile_repeated_blocks if how == "blocks" else model.compile)(backend=counter, fullgraph=True)
    torch.testing.assert_close(_at_each_step(model, inputs, 12), eager)
    assert counter.frame_count == graphs


@pytest.mark.slow
@pytest.mark.parametrize("how", ["whole", "blocks"])
def test_a_compiled_pipeline_runs_the_kernel_and_compiles_in_no_later_step(how, launches):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    vidattn.apply(pipe, SPARSE)
    eager = generate(pipe, arguments)
    assert launches.take() == {"forward": 16}
    counter, counts = CompileCounterWithBackend("eager"), []
    if how == "whole":
        pipe.transformer = torch.compile(pipe.transformer, backend=counter, fullgraph=True)
    else:
        pipe.transformer.compile_repeated_blocks(backend=counter, fullgraph=True)
    latents = generate(pipe, arguments, callback_on_step_end=lambda *_: counts.append(counter.frame_count) or {})
    torch.testing.assert_close(latents, eager)
    assert counts == [1] * 4
    assert launches.take() == {"forward": 16}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hunyuan_15", "cosmos_3"])
def test_a_block_with_quirks_compiles_whole(name, launches):
    model, inputs = MODELS[name]()
    vidattn.apply(model, SPARSE)
    eager = run(model, inputs)
    for block in model.layers if name == "cosmos_3" else model.transformer_blocks:
        block.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(run(model, inputs), eager)
    assert launches.take() == {"forward": 4}


@pytest.mark.slow
def test_apply_and_remove_reach_a_model_that_is_already_compiled():
    model, inputs = tiny_models.ltx()
    stock = run(model, inputs)
    vidattn.apply(model, marking(2))
    marked = run(model, inputs)
    vidattn.remove(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(run(compiled, inputs), stock)
    vidattn.apply(compiled, marking(2))
    torch.testing.assert_close(run(compiled, inputs), marked)
    vidattn.remove(compiled)
    torch.testing.assert_close(run(compiled, inputs), stock)


@pytest.mark.slow
def test_layers_and_video_sizes_share_the_graphs_of_bsa(launches):
    model, _ = tiny_models.wan()
    batches = [tiny_models.wan((n, n + 5, 6 + n % 3))[1] for n in (3, 4, 5, 6)]
    vidattn.apply(model, "bsa")
    eager = [run(model, inputs) for inputs in batches]
    counter = CompileCounterWithBackend("aot_eager")
    model.compile_repeated_blocks(backend=counter, fullgraph=True)
    torch.testing.assert_close([run(model, inputs) for inputs in batches], eager)
    assert counter.frame_count == 2  # One for the first size, one for any size.
    assert launches.take() == {"forward": 2 * 2 * len(batches)}


@pytest.mark.slow
@pytest.mark.parametrize("third", [[], [{"layers": [0], "steps": {"last": 1}, "attention": "tile"}]])
def test_a_config_leaves_room_for_the_graphs_of_every_size(third):
    """Landscape, portrait, shorter, one frame and a batch of two, for which stock needs four graphs."""
    config = {"attention": {"type": "cluster"}, "overrides": [{"steps": {"first": 1}, "attention": "dense"}, *third]}
    model, limit = tiny_models.wan()[0], torch.compiler.config.recompile_limit
    batches = [tiny_models.wan(grid)[1] for grid in [(5, 6, 10), (5, 10, 6), (3, 6, 10), (1, 6, 10), (5, 6, 10)]]
    batches[:4] = [{name: x[:1] if torch.is_tensor(x) else x for name, x in inputs.items()} for inputs in batches[:4]]
    vidattn.apply(model, config)
    eager = [_at_each_step(model, inputs, 3) for inputs in batches]
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    torch.testing.assert_close([_at_each_step(model, inputs, 3) for inputs in batches], eager)
    assert torch.compiler.config.recompile_limit == limit


@pytest.mark.slow
def test_a_compiled_forward_method_follows_the_step():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, MARKED)
    eager, counter = _at_each_step(model, inputs, 4), CompileCounterWithBackend("eager")
    model.forward = torch.compile(model.forward, backend=counter, fullgraph=True)
    torch.testing.assert_close(_at_each_step(model, inputs, 4), eager)
    assert counter.frame_count == 2


def _gradients(model, batches, autocast=False):
    """Of one backward after a forward for each batch, each at a step of its own."""
    model.zero_grad()
    loss = 0
    for step, inputs in enumerate(batches):
        vidattn.set_step(model, len(batches) - 1 - step, len(batches))
        with torch.autocast(ANYWHERE, torch.bfloat16, enabled=autocast):
            loss = loss + video(model, inputs).float().square().mean()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def _reentrant(block, *args):
    assert block.attn1.heads == 2
    return torch.utils.checkpoint.checkpoint(block, *args, use_reentrant=True)


@pytest.mark.parametrize(
    ("name", "function"),
    [*((name, None) for name in ("wan", "hunyuan", "cogvideox", "ltx", "mochi")), ("wan", _reentrant)],
)
def test_checkpointing_recomputes_each_forward_under_its_own_grid_and_step(name, function):
    model, inputs = MODELS[name]((2, 4, 6))
    batches = [inputs, MODELS[name]((2, 6, 4))[1], inputs]
    vidattn.apply(model.train(), MARKED)
    expected = _gradients(model, batches)
    for _ in range(2):  # Enabling it again replaces the function.
        model.enable_gradient_checkpointing(function)
        torch.testing.assert_close(_gradients(model, batches), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["blocks", "whole"])
def test_checkpointing_when_compiled(how):
    model, inputs = tiny_models.wan()
    vidattn.apply(model.train(), MARKED)
    expected = _gradients(model, [inputs, inputs])
    model.enable_gradient_checkpointing()
    if how == "blocks":
        model.compile_repeated_blocks(backend="eager", fullgraph=True)
    else:
        model.compile(backend="aot_eager")
    torch.testing.assert_close(_gradients(model, [inputs, inputs]), expected, atol=1e-5, rtol=1e-4)


def _flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def _checkerboard(blocks):
    numbers = torch.arange(blocks, device=ANYWHERE)
    return ((numbers[:, None] + numbers) % 2 == 0)[None, None]


class _Checkerboard(vidattn.Attention):
    def forward(self, q, k, v, **_):
        pattern = vidattn.BlockPattern.from_mask(_checkerboard(q.shape[1] // 16), block_size=16)
        return vidattn.attention(q, k, v, pattern=pattern)


def test_autocast_and_checkpointing_give_the_gradients_of_stock_under_the_same_mask(launches, monkeypatch):
    """The error against fp32 may be twice that of stock under autocast."""
    model, inputs = tiny_models.wan((4, 4, 6))

    def gradients(autocast):
        model.zero_grad()
        with torch.autocast(ANYWHERE, torch.bfloat16, enabled=autocast):
            out = model(**inputs)[0]
        out.float().square().mean().backward()
        return _flat({name: parameter.grad for name, parameter in model.named_parameters() if ".attn1." in name})

    dense = gradients(False)
    mask = _checkerboard(6).repeat_interleave(16, 2).repeat_interleave(16, 3)
    hooks = [
        block.attn1.register_forward_pre_hook(lambda _, args: (*args[:2], mask, args[3])) for block in model.blocks
    ]
    exact = gradients(False)
    allowed = 2 * (gradients(True) - exact).norm()
    assert (dense - exact).norm() > 3 * allowed
    for hook in hooks:
        hook.remove()
    monkeypatch.setitem(VARIANTS, "checkerboard", _Checkerboard)
    vidattn.apply(model.train(), {"type": "checkerboard"})
    model.enable_gradient_checkpointing()
    assert (gradients(True) - exact).norm() <= allowed
    assert launches.take() == {"forward": 4, "backward": 2}


@pytest.mark.parametrize("name", ["wan_vace", "hunyuan_15"])
def test_checkpointing_under_autocast_recomputes_the_same_blocks(name, launches):
    """Three forwards on two grids come before the backward, and the last is dense."""
    model, inputs = MODELS[name]()
    batches = [inputs, MODELS[name]((3, 6, 4))[1], inputs]
    vidattn.apply(model.train(), {"attention": SPARSE, "overrides": [{"steps": {"first": 1}, "attention": "dense"}]})
    calls = 2 * (3 if name == "wan_vace" else 2)
    expected = _flat(_gradients(model, batches, autocast=True))
    assert launches.take() == {"forward": calls, "backward": calls}
    model.enable_gradient_checkpointing()
    # bf16 gradients that are summed in another order differ by their rounding.
    assert (_flat(_gradients(model, batches, autocast=True)) - expected).norm() <= 2**-8 * expected.norm()
    assert launches.take() == {"forward": 2 * calls, "backward": calls}


def test_bsa_trains_as_stock_at_sparsity_0_and_remove_restores_checkpointing():
    model, inputs = tiny_models.hunyuan((3, 7, 8))
    model.enable_gradient_checkpointing()
    before = fingerprint(model)
    model(**inputs)[0].square().mean().backward()
    stock = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    vidattn.apply(model, {"type": "bsa", "sparsity": 0})
    torch.testing.assert_close(_gradients(model, [inputs]), stock, atol=1e-4, rtol=1e-2)
    vidattn.remove(model)
    assert fingerprint(model) == before
