"""Guidance branches share `cluster`'s choices in diffusers, and nothing else does."""

import copy
import itertools
import threading

import diffusers
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vidattn
from tests.diffusers.probes import run
from tests.helpers import tiny_models
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE
from tests.helpers.sharing import CLUSTER, pattern, watched
from tests.helpers.tiny_pipelines import PIPELINES, cancel, for_request, generate
from tests.pipelines import CASES
from vidattn.config.rules import load
from vidattn.diffusers.models.families import FAMILIES

LARGE = {"height": 128, "width": 192}


def wan(config="auto", **changes):
    pipe, arguments = PIPELINES["wan"]()
    vidattn.apply(pipe, config, min_tokens=0)
    return pipe, arguments | LARGE | changes


def bare(name="wan"):
    model, inputs = tiny_models.MODELS[name]((4, 8, 8))
    vidattn.apply(model, CLUSTER)
    return model, inputs


def negative(inputs):
    return inputs | {"encoder_hidden_states": -inputs["encoder_hidden_states"]}


def test_the_default_shares_in_every_step_and_keeps_nothing_between_them():
    (pipe, arguments), kept = wan(), []
    with watched(layers=2) as seen:
        generate(pipe, arguments, callback_on_step_end=lambda *_: kept.append(seen.bytes()) or {})
    assert (seen.pattern(), kept) == ("-s" * 4, [0] * 4)


@pytest.mark.parametrize(("guidance", "kept"), [(1.0, "x..."), (5.0, "xxx.x.x.")])
@pytest.mark.parametrize("set_step", [False, True])
def test_state_is_freed_by_the_last_branch(guidance, kept, set_step):
    (pipe, arguments), sizes = wan(guidance_scale=guidance), []
    if set_step:
        prepare = pipe.prepare_latents  # It runs after set_timesteps, which would clear the step.
        pipe.prepare_latents = lambda *given: vidattn.set_step(pipe, 2, 9) or prepare(*given)
    with watched() as seen, pipe.transformer.register_forward_hook(lambda *_: sizes.append(seen.bytes())):
        generate(pipe, arguments)
        assert not seen.bytes()
    assert "".join("x" if size else "." for size in sizes) == kept


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.filterwarnings("ignore:this pipeline has no scheduler")
@pytest.mark.parametrize("name", CASES)
def test_the_default_shares_wherever_a_pipeline_repeats_its_latents(name):
    case, seen_inputs = CASES[name](), []
    vidattn.apply(case.pipe, min_tokens=0)

    def note(model, args, kwargs):
        x = kwargs.get("hidden_states", args[0] if args else None)
        x = torch.cat([own.flatten() for own in kwargs["vision_tokens"]])[None] if x is None else x
        seen_inputs.append((x.clone(), len(calls)))

    for model in case.transformers():
        model.register_forward_pre_hook(note, with_kwargs=True)
    with watched() as seen, vidattn.record() as calls:
        assert case.generate().isfinite().all()
        assert not seen.bytes()
    ends = [start for _, start in seen_inputs[1:]] + [len(calls)]
    for number, ((x, start), end) in enumerate(zip(seen_inputs, ends, strict=True)):
        same_step = number and case.forwards[number - 1].step == case.forwards[number].step
        repeated = same_step and torch.equal(seen_inputs[number - 1][0][:1], x[:1])
        doubled = len(x) > 1 and torch.equal(x[0], x[-1])
        assert ("s" in pattern(calls[start:end])) == bool(repeated or doubled), f"forward {number}"


@pytest.mark.parametrize("name", ["wan", "cogvideox", "hunyuan", "mochi"])
def test_a_batch_gives_what_two_forwards_give(name):
    """On a CPU: a GPU rounds the projections of another batch size differently, which is enough to change an order."""
    model, inputs = bare(name)
    model, inputs = model.cpu(), {key: x.cpu() if torch.is_tensor(x) else x for key, x in inputs.items()}
    inputs |= {key: inputs[key][[0, 0]] for key in ("hidden_states", "timestep")}
    samples = [{key: x[[n]] if torch.is_tensor(x) and len(x) == 2 else x for key, x in inputs.items()} for n in (0, 1)]
    unshared = run(model, samples[1])
    with watched() as seen:
        batch = run(model, inputs)  # It needs no step.
        assert "s" in seen.pattern() and not seen.bytes()
    vidattn.set_step(model, 0, 4)
    torch.testing.assert_close(batch, torch.cat([run(model, own) for own in samples]), atol=1e-4, rtol=0)
    assert not torch.allclose(batch[1:], unshared, atol=1e-4, rtol=0)


def test_prompts_of_different_lengths_share():
    model, inputs = bare("hunyuan")
    short = inputs | {key: inputs[key][:, :2] for key in ("encoder_hidden_states", "encoder_attention_mask")}
    vidattn.set_step(model, 0, 4)
    with watched(layers=2) as seen:
        run(model, inputs), run(model, short)
    assert seen.pattern() == "-s"


def _in_place(model, inputs):
    inputs["hidden_states"].neg_()
    return inputs


def _with(key, change):
    return lambda model, inputs: inputs | {key: change(inputs[key])}


def _one_bit(x):
    return x.flatten().index_copy(0, torch.tensor([77], device=x.device), x.flatten()[77:78].nextafter(x.new_ones(1)))


OTHERS = {
    "one bit": _with("hidden_states", lambda x: _one_bit(x).view_as(x)),
    "another window": _with("hidden_states", lambda x: x.roll(1, 2)),
    "other samples": _with("hidden_states", lambda x: x.flip(0)),
    "changed in place": _in_place,
    "another timestep": _with("timestep", lambda t: t - 1),
    "the step set again": lambda model, inputs: vidattn.set_step(model, 1, 4) or inputs,
    "no step": lambda model, inputs: vidattn.set_step(model, None) or inputs,
    "a new config": lambda model, inputs: vidattn.apply(model, CLUSTER) or inputs,
}


@pytest.mark.parametrize("other", OTHERS)
def test_forwards_that_are_no_branches_share_nothing(other):
    model, inputs = bare()
    vidattn.set_step(model, 1, 4)
    with watched() as seen:
        run(model, inputs)
        run(model, negative(OTHERS[other](model, inputs)))
        assert "s" not in seen.pattern()
        vidattn.remove(model)
        assert not seen.bytes()


def test_each_window_has_its_own_branches_and_reuses_no_other_s_order():
    model, inputs = bare()
    windows = [inputs, inputs | {"hidden_states": inputs["hidden_states"].roll(1, 2)}]

    def denoise(config, windows):
        vidattn.apply(model, config)
        for step in range(2):
            vidattn.set_step(model, step, 2)
            outs = [run(model, own) for window in windows for own in (window, negative(window))]
        return outs[-1]

    with watched(layers=2) as seen:
        assert torch.equal(denoise(CLUSTER | {"reuse": 8}, windows), denoise(CLUSTER, windows[1:]))
    assert seen.pattern() == "-s" * 6


def test_threads_never_share():
    model, inputs = bare()
    vidattn.set_step(model, 0, 4)
    with watched(layers=2) as seen:
        run(model, inputs)
        (thread := threading.Thread(target=run, args=(model, negative(inputs)))).start()
        thread.join()
        run(model, negative(inputs))
    assert seen.pattern() == "--s"


@pytest.mark.parametrize(("form", "shared"), [("view", "--ss"), ("copy", "----")])
def test_requests_with_one_seed_that_take_turns_never_join(form, shared):
    """A copy of the timestep fits both requests, so vidattn cannot tell whose it is."""
    (pipe, _), inputs = wan(), tiny_models.wan((4, 8, 8))[1]
    requests = [for_request(pipe) for _ in range(2)]
    for request in requests:
        request.scheduler.set_timesteps(4, device=ANYWHERE)
    with watched(layers=2) as seen:
        for own, request in itertools.product((inputs, negative(inputs)), requests):
            timestep = request.scheduler.timesteps[0].expand(2)
            run(pipe.transformer, own | {"timestep": timestep if form == "view" else timestep.clone()})
    assert seen.pattern() == shared


@pytest.mark.parametrize("forwards", [1, 2])
def test_a_cancelled_request_s_scheduler_stops_no_later_sharing(forwards):
    """This pipeline gives each branch a timestep of its own, which fits the cancelled request's scheduler too."""
    case, count = CASES["wan_modular"](), itertools.count()
    vidattn.apply(case.pipe, min_tokens=0)

    def interrupt(*_):
        if next(count) == forwards:
            raise InterruptedError

    with case.transformers()[0].register_forward_pre_hook(interrupt), pytest.raises(InterruptedError):
        case.generate()
    case.pipe.scheduler = copy.deepcopy(cancelled := case.pipe.scheduler)
    with watched(layers=2) as seen:
        case.generate()
    assert seen.pattern() == "-s" * len(cancelled.timesteps)


def test_a_failed_or_cancelled_run_leaves_nothing():
    pipe, arguments = wan()
    wanted, forwards = generate(pipe, arguments), itertools.count()

    def fail(*_):
        if next(forwards) == 1:
            raise torch.OutOfMemoryError

    with watched() as seen:
        cancel(pipe, arguments, after_step=0)
        with pipe.transformer.blocks[1].register_forward_pre_hook(fail), pytest.raises(torch.OutOfMemoryError):
            generate(pipe, arguments)
        assert not seen.bytes()
    assert torch.equal(generate(pipe, arguments), wanted)


@pytest.mark.parametrize(
    "cache",
    [
        lambda: diffusers.FirstBlockCacheConfig(threshold=10),
        lambda: diffusers.MagCacheConfig(num_inference_steps=4, mag_ratios=[1.0] * 4),
        lambda: diffusers.TaylorSeerCacheConfig(
            cache_interval=3, disable_cache_before_step=1, cache_identifiers=[r"blocks\.\d+\.attn1"]
        ),
    ],
    ids=["first block", "magnitude", "taylor"],
)
def test_under_a_step_cache_each_layer_that_runs_twice_shares(cache):
    pipe, arguments = wan()
    pipe.transformer.enable_cache(cache())
    with vidattn.record() as calls:
        generate(pipe, arguments)
    places = [(call.step, call.layer) for call in calls if call.side is None]
    assert 4 <= len(places) < 16
    assert pattern(calls) == "".join("s" if place in places[:n] else "-" for n, place in enumerate(places))


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "model"])
def test_a_compiled_model_shares_with_one_graph_for_each_budget(whole):
    torch.compiler.reset()
    # Compiled code runs the stock norm and RoPE. The eager kernel's rounding can change a choice of blocks.
    wanted = generate(*wan({"preset": "auto", "fuse_norm_rope": False}))
    (pipe, arguments), graphs = wan(), []
    compile_it = pipe.transformer.compile if whole else pipe.transformer.compile_repeated_blocks
    compile_it(fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    with watched(layers=2) as seen:
        torch.testing.assert_close(generate(pipe, arguments), wanted)
    assert (seen.pattern(), len(graphs)) == ("-s" * 4, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_shares(mode):
    torch.compiler.reset()
    model, inputs = bare()
    model.compile(fullgraph=True, mode=mode)
    with watched(layers=2) as seen:
        for step in range(4):
            vidattn.set_step(model, step, 4)
            first, second = (run(model, inputs).clone() for _ in range(2))
            assert torch.equal(first, second)
    assert seen.pattern() == "-s" * 4


@pytest.mark.gpu
def test_only_a_forward_with_something_to_compare_waits_for_the_gpu():
    model, inputs = bare()
    inputs = {key: x[:1] if torch.is_tensor(x) else x for key, x in inputs.items()}
    vidattn.set_step(model, 0, 4)
    run(model, inputs), run(model, inputs)
    vidattn.set_step(model, 1, 4)
    with no_host_sync():
        run(model, inputs)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_shares_nothing(checkpointing):
    model, inputs = bare()
    vidattn.apply(model, min_tokens=0)
    if checkpointing:
        model.enable_gradient_checkpointing()
    vidattn.set_step(model, 0, 4)
    with watched() as seen:
        run(model, inputs)
        model(**negative(inputs))[0].square().sum().backward()
    assert "s" not in seen.pattern() and model.blocks[0].attn1.to_k.weight.grad.any()


def test_a_registered_model_s_latents_are_found_under_any_name(monkeypatch):
    class Layer(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])[:, 0]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer()

        def forward(self, words, z, t):
            return self.layer(z + words.mean(1, keepdim=True))

    monkeypatch.setitem(FAMILIES, f"{Model.__module__}.{Model.__qualname__}", None)
    vidattn.register_model(Model, layers=lambda model: [model.layer], grid=lambda model, inputs: (4, 8, 8))
    vidattn.apply(model := Model(), CLUSTER)
    words, z = torch.randn(1, 5, 16, device=ANYWHERE), torch.randn(1, 256, 16, device=ANYWHERE)
    vidattn.set_step(model, 0, 4)
    with watched() as seen:
        for arguments in [(words, z, 0.5), (-words, z, 0.5), (-words, -z, 0.5), (words, -z, 0.4)]:
            model(*arguments)
    assert seen.pattern() == "-s--"


@pytest.mark.slow
@pytest.mark.no_gpu
def test_a_pipeline_with_no_scheduler_runs_every_step_as_the_first_and_says_so_once():
    case = CASES["echo"]()
    vidattn.apply(case.pipe, load("auto", min_tokens=0).rules[-1].attention)
    wanted = case.generate()
    vidattn.apply(case.pipe, min_tokens=0)
    with pytest.warns(UserWarning, match="no scheduler") as said, vidattn.record() as calls:
        assert torch.equal(case.generate(), wanted) and torch.equal(case.generate(), wanted)
    assert sum("no scheduler" in str(each.message) for each in said) == 1 and {call.step for call in calls} == {None}
