"""A forward keeps its own grid, step and variants, whatever else happens to the model before its backward pass."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.diffusers.probes import MARKED, SPARSE, fingerprint, marking, run, video
from tests.helpers import tiny_models
from tests.helpers.oracle import ANYWHERE

GRIDS = (2, 4, 6), (2, 6, 4), (3, 4, 4)  # The first two have one length, so only the grid tells them apart.


def _batches(grids=GRIDS):
    return [tiny_models.wan(grid)[1] for grid in grids]


def _in_step(model, barrier):
    """Makes two threads meet inside each forward, so that each begins its forward before the other's layers run."""

    def meet(*_):
        barrier.wait(20)

    return model.blocks[0].register_forward_pre_hook(meet)


def test_two_threads_with_different_grids():
    model, batches = tiny_models.wan()[0], _batches([(4, 8, 8), (4, 16, 8)])
    vidattn.apply(model, SPARSE)
    expected = [run(model, inputs) for inputs in batches]
    with _in_step(model, threading.Barrier(2)), ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda inputs: [run(model, inputs) for _ in range(25)], batches)
        for outputs, alone in zip(results, expected, strict=True):
            assert all(torch.equal(out, alone) for out in outputs)


def test_each_thread_has_its_own_set_step():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, MARKED)
    both_set = threading.Barrier(2)

    def at(step, barrier=None):
        vidattn.set_step(model, step, 4)
        if barrier:
            barrier.wait(20)
        return run(model, inputs)

    expected = [at(0), at(1)]
    assert not torch.equal(*expected)
    with ThreadPoolExecutor(2) as pool:
        assert torch.equal(pool.submit(run, model, inputs).result(), expected[1])  # It has set none of its own.
        assert all(map(torch.equal, pool.map(at, (0, 1), [both_set] * 2), expected))


@pytest.mark.parametrize("change", [vidattn.remove, lambda model: vidattn.apply(model, marking(3))])
def test_a_running_forward_is_not_changed_by_another_thread(change):
    model, inputs = tiny_models.wan()
    before = fingerprint(model)
    vidattn.apply(model, marking(2))
    expected = run(model, inputs)
    with (
        ThreadPoolExecutor(1) as pool,
        model.blocks[1].register_forward_pre_hook(lambda *_: pool.submit(change, model).result()),
    ):
        assert torch.equal(run(model, inputs), expected)
    assert not torch.equal(run(model, inputs), expected)
    vidattn.remove(model)
    assert fingerprint(model) == before


@pytest.mark.parametrize("offload", ["never", "before", "after"])
def test_the_forward_method_equals_a_call(offload):
    model, (first, second, _) = tiny_models.wan()[0], _batches()
    if offload == "before":
        accelerate.cpu_offload(model, torch.device(ANYWHERE))
    stock = run(model, second)
    vidattn.apply(model, marking(2))
    if offload == "after":
        accelerate.cpu_offload(model, torch.device(ANYWHERE))
    expected, _ = run(model, second), run(model, first)
    assert torch.equal(run(model.forward, second), expected)
    vidattn.remove(model)
    assert torch.equal(run(model.forward, second), stock)


def _blocks(model, **options):
    for number, block in enumerate(model.blocks):
        model.blocks[number] = checkpoint_wrapper(block, **options)
    return model


def _children(model):
    """As accelerate's `activation_checkpointing` does under FSDP2."""
    for block in model.blocks:
        for name, child in block.named_children():
            block.register_module(name, checkpoint_wrapper(child, preserve_rng_state=False))
    return model


def _diffusers(model):
    model.enable_gradient_checkpointing()
    return model


def _nested(model):
    return checkpoint_wrapper(_diffusers(model))


def _whole_reentrant(model):
    def call(hidden_states, **inputs):
        latents = hidden_states.clone().requires_grad_()
        return checkpoint(functools.partial(model, **inputs), latents, use_reentrant=True)

    return call


def _with_more(model):
    """The node that starts the recomputation is not the model's."""

    def call(**inputs):
        return checkpoint(lambda: (model(**inputs)[0].exp().log(),), use_reentrant=False)

    call.model = getattr(model, "model", model)  # For `apply` to find.
    return call


def _twice_with_more(model):
    return _with_more(_with_more(model))


WRAPPERS = {
    "blocks": _blocks,
    "reentrant blocks": functools.partial(_blocks, checkpoint_impl=CheckpointImpl.REENTRANT),
    "children": _children,
    "diffusers": _diffusers,
    "whole": checkpoint_wrapper,
    "nested": _nested,
    "with more": _with_more,
    "twice with more": _twice_with_more,
}
every_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def _loss(model, call, inputs, step=None):
    if step is not None:
        vidattn.set_step(model, step, 4)
    return video(call, inputs).square().mean()


def _same_gradients(losses, wrap):
    """Compares the gradients of `losses(model, call)` in a plain model and in a checkpointed one."""
    gradients = []
    for wrapper in (lambda model: model, wrap):
        model = tiny_models.wan()[0].train()
        parameters = list(model.parameters())
        losses(model, functools.partial(wrapper, model)).backward()
        gradients.append([parameter.grad for parameter in parameters])
    assert sum(gradient is not None for gradient in gradients[0]) > 20
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@every_wrapper
@pytest.mark.parametrize("wrap_first", [False, True])
def test_forwards_of_different_grids_and_steps_share_one_backward(wrap, wrap_first):
    def losses(model, wrapped):
        call = wrapped() if wrap_first else None
        vidattn.apply(call or model, MARKED)
        call = call or wrapped()
        return sum(_loss(model, call, inputs, step) for inputs, step in zip(_batches(), (2, 1, 0), strict=True))

    _same_gradients(losses, wrap)


@every_wrapper
@pytest.mark.parametrize("last", [None, marking(3)])
def test_apply_and_remove_between_the_forwards_and_their_backward(wrap, last):
    def losses(model, wrapped):
        call, (first, second, third) = wrapped(), _batches()
        loss = _loss(model, call, first)
        vidattn.apply(model, marking(2))
        loss = loss + _loss(model, call, second)
        vidattn.apply(model, SPARSE)
        loss = loss + _loss(model, call, third)
        vidattn.remove(model)
        loss = loss + _loss(model, call, second)
        if last is not None:
            vidattn.apply(model, last)
        return loss

    _same_gradients(losses, wrap)


@every_wrapper
@pytest.mark.parametrize("removed", [False, True])
def test_a_loss_on_a_blocks_output(wrap, removed):
    """As distillation has. Its nodes do not lead to the transformer's output, which is dropped."""

    def losses(model, wrapped):
        hidden, call = [], wrapped()
        model.blocks[1].register_forward_hook(lambda _, args, out: hidden.append(out))
        vidattn.apply(model, MARKED)
        for inputs, step in zip(_batches(), (2, 1, 0), strict=True):
            _loss(model, call, inputs, step)
        if removed:
            vidattn.remove(model)
        return sum(x.square().mean() for x in hidden)

    _same_gradients(losses, wrap)


def test_forwards_of_different_grids_and_steps_share_one_checkpoint():
    steps, gradients = list(zip(_batches(), (2, 1, 0), strict=True)), []
    for call in (lambda work: work(), functools.partial(checkpoint, use_reentrant=False)):
        model = tiny_models.wan()[0]
        vidattn.apply(model, MARKED)
        loss = call(lambda model=model: sum(_loss(model, model, inputs, step) for inputs, step in steps))
        vidattn.apply(model, marking(3))
        gradients.append(torch.autograd.grad(loss, model.blocks[0].attn1.to_q.weight))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("how", ["hook", "wrapper", "windows"])
def test_the_grid_is_that_of_the_latents_which_reach_the_model(how):
    def change(hidden_states, **inputs):
        return inputs | {"hidden_states": torch.cat([hidden_states, hidden_states], 3)}

    def losses(model, wrapped):
        vidattn.apply(model, marking(1))
        inner, inputs = wrapped().forward, _batches()[0]
        if not model.gradient_checkpointing:
            return (2 if how == "windows" else 1) * _loss(model, model, change(**inputs))
        if how == "hook":
            model.register_forward_pre_hook(lambda _, args, given: (args, change(**given)), with_kwargs=True)
        else:
            count = 2 if how == "windows" else 1
            model.forward = lambda **given: (torch.cat([inner(**change(**given))[0] for _ in range(count)]),)
        return (2 if how == "windows" else 1) * _loss(model, model, inputs)

    _same_gradients(losses, _diffusers)


def test_a_reentrant_checkpoint_of_the_whole_model():
    def losses(model, wrapped, steps=(1, 2, 3)):
        vidattn.apply(model, MARKED)
        loss = sum(_loss(model, wrapped(), inputs, step) for inputs, step in zip(_batches(), steps, strict=True))
        vidattn.set_step(model, 0, 4)
        return loss

    _same_gradients(losses, _whole_reentrant)
    with pytest.raises(RuntimeError, match=r"ran with different variants.*use_reentrant=False"):
        _same_gradients(functools.partial(losses, steps=(0, 1, 2)), _whole_reentrant)


def test_a_reentrant_checkpoint_of_the_whole_model_outlives_apply_and_remove():
    models = []

    def losses(model, wrapped):
        call, (first, second, _) = wrapped(), _batches()
        models.append((model, fingerprint(model)))
        loss = _loss(model, call, first)
        vidattn.apply(model, marking(2))
        loss = loss + _loss(model, call, second) + _loss(model, call, first)
        vidattn.remove(model)
        return loss

    _same_gradients(losses, _whole_reentrant)
    for model, before in models:
        run(model, _batches()[0])
        assert fingerprint(model) == before


# Torch 2.11 itself leaves its hooks behind when it fails to recompute a checkpoint within a checkpoint.
@pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "twice with more"])
def test_a_failed_backward_leaves_nothing_behind(name):
    model, (first, second, _) = tiny_models.wan()[0].train(), _batches()
    layer, call = model.blocks[0].attn1, WRAPPERS[name](model)
    stock, before = run(model, second), fingerprint(model)
    vidattn.apply(model, marking(2))
    expected, loss = run(model, second), _loss(model, call, first)

    def fail(*_):
        raise torch.OutOfMemoryError

    with layer.to_q.register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    assert torch.equal(run(model, second), expected)
    del loss  # While it could be recomputed again, a checkpoint of the whole model needs the hooks.
    expected.clone().requires_grad_().sum().backward()  # A GPU's autograd thread holds the graph until it moves on.
    vidattn.remove(model)
    assert fingerprint(model) == before
    assert torch.equal(run(model, second), stock)


def test_two_threads_train_one_checkpointed_model():
    model, batches = _diffusers(tiny_models.wan()[0].train()), _batches(GRIDS[:2])
    vidattn.apply(model, marking(2))

    def gradient(inputs, barrier=None):
        loss = _loss(model, model, inputs)
        if barrier:
            barrier.wait(20)
        return torch.autograd.grad(loss, model.patch_embedding.weight)

    expected = [gradient(inputs) for inputs in batches]
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(gradient, batches, [threading.Barrier(2)] * 2)), expected)
