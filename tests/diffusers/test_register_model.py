"""A family added from outside the package."""

import copy
import functools
import pickle

import accelerate
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.diffusers.probes import SEEN, SPARSE, fingerprint, recording, run
from tests.helpers import tiny_models
from tests.helpers.oracle import ANYWHERE
from tests.helpers.tiny_models import GRID
from vidattn import Grid
from vidattn.diffusers.models.families import FAMILIES


@pytest.fixture(autouse=True)
def _forget_registered_models():
    known = set(FAMILIES)
    yield
    for name in FAMILIES.keys() - known:
        del FAMILIES[name]


class Processor:
    def __call__(self, attention, x):
        q, k, v = attention.project(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.processor = nn.Linear(32, 96), Processor()

    def forward(self, x):
        return x + self.processor(self, x)


class Plain(nn.Module):
    """Has nothing of diffusers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer())

    def forward(self, clip, registers=2):
        return (self.layers(nn.functional.pad(clip.flatten(1, 3), (0, 0, registers, 0))),)


class Derived(Plain):
    pass


def _grid(model, inputs):
    return Grid(*inputs["clip"].shape[1:4], start=inputs["registers"])


def _plain(kind=Plain, layers=lambda model: model.layers, grid=_grid):
    vidattn.register_model(Plain, layers=layers, grid=grid)
    return kind().to(ANYWHERE), dict(clip=torch.randn(2, *GRID, 32, device=ANYWHERE))


@pytest.mark.parametrize("kind", [Plain, Derived])
def test_a_registered_model_runs_the_variants(kind, launches):
    model, inputs = _plain(kind)
    stock, before = run(model, inputs), fingerprint(model)
    vidattn.apply(model, recording())
    assert torch.equal(run(model, inputs), stock)
    model(inputs["clip"], 5)
    assert [seen.grid for seen in SEEN] == [Grid(*GRID, 2)] * 2 + [Grid(*GRID, 5)] * 2
    vidattn.apply(model, SPARSE)
    assert torch.equal(run(pickle.loads(pickle.dumps(model)), inputs), run(model, inputs))
    assert launches.take() == {"forward": 4}
    vidattn.remove(model)
    assert fingerprint(model) == before


def test_a_size_rule_counts_the_tokens_of_a_layer_that_takes_them_first(launches):
    class TokensFirst(Processor):
        def __call__(self, attention, x):
            return super().__call__(attention, x.transpose(0, 1)).transpose(0, 1)

    model, inputs = _plain()
    for layer in model.layers:
        layer.processor = TokensFirst()
        layer.register_forward_pre_hook(lambda _, args: args[0].transpose(0, 1))
        layer.register_forward_hook(lambda *rest: rest[2].transpose(0, 1))
    vidattn.apply(model, {"attention": SPARSE, "overrides": [{"tokens": {"below": 10}, "attention": "dense"}]})
    run(model, inputs)
    assert launches.take() == {"forward": 2}


def test_a_registration_comes_before_the_built_in_row():
    model, inputs = tiny_models.wan()
    vidattn.register_model(type(model), layers=lambda model: [model.blocks[1].attn1], grid=lambda *_: (1, 4, 6))
    vidattn.apply(model, recording())
    run(model, inputs)
    assert [seen.grid for seen in SEEN] == [Grid(1, 4, 6)]


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="model_class must be a subclass"):
        vidattn.register_model(Plain(), layers=list, grid=_grid)
    with pytest.raises(TypeError, match="layers must be a function, got 'layers'"):
        vidattn.register_model(Plain, layers="layers", grid=_grid)
    with pytest.raises(ValueError, match=r"Plain is not supported.*register_model"):
        vidattn.apply(Plain(), "dense")


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        (dict(layers=lambda model: []), ValueError, "at least one module"),
        (dict(layers=lambda model: [model.layers[0]] * 2), ValueError, "listed twice"),
        (dict(layers=lambda model: [model.layers]), TypeError, "not containers, got Sequential"),
        (dict(grid=lambda *_: None), TypeError, "the grid of Plain must be a Grid"),
        (dict(grid=lambda *_: (9, 9, 9)), ValueError, "needs 729 tokens, but the sequence has 74"),
    ],
)
def test_a_wrong_row_is_refused(row, error, message):
    model, inputs = _plain(**row)
    with pytest.raises(error, match=message):
        vidattn.apply(model, "dense")
        run(model, inputs)


class Bare(nn.Module):
    """A layer with no processor, as in the original Wan code."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 96)

    def forward(self, x):
        return x + self.attend(x)

    def attend(self, x):
        return Processor()(self, x)


def _bare(kind=Bare):
    model, inputs = _plain()
    model.layers = nn.Sequential(kind(), kind()).to(ANYWHERE)
    return model, inputs


def test_layers_with_no_processor_take_rules_steps_recordings_and_remove():
    model, inputs = _bare()
    stock, before = run(model, inputs), fingerprint(model)
    rule = {"steps": {"from": 1}, "layers": [1], "attention": SPARSE}
    vidattn.apply(model, {"attention": "dense", "overrides": [rule]})
    vidattn.set_step(model, 0, 2)
    assert torch.equal(run(model, inputs), stock)
    vidattn.set_step(model, 1, 2)
    with vidattn.record() as calls:
        sparse = run(model, inputs)
    assert [call.kept < 1 for call in calls] == [False, True] and not torch.equal(sparse, stock)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(run(clone, inputs), sparse)
        vidattn.remove(clone)
        assert torch.equal(run(clone, inputs), stock) and torch.equal(run(model, inputs), sparse)
    vidattn.remove(model)
    assert fingerprint(model) == before


def _checkpointed(model, **options):
    model.layers = nn.Sequential(*(checkpoint_wrapper(layer, **options) for layer in model.layers))


def _compiled(model):
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("first", [False, True], ids=["after apply", "before apply"])
@pytest.mark.parametrize(
    "change",
    [
        _checkpointed,
        functools.partial(_checkpointed, checkpoint_impl=CheckpointImpl.REENTRANT),
        lambda model: accelerate.cpu_offload(model, ANYWHERE),
        pytest.param(_compiled, marks=pytest.mark.slow),
    ],
    ids=["checkpointed", "reentrant", "offloaded", "compiled"],
)
def test_layers_with_no_processor_train_with_other_features(change, first):
    model, inputs = _bare()
    changed = copy.deepcopy(model)
    if first:
        change(changed)
    for each in (model, changed):
        vidattn.apply(each, SPARSE)
    if not first:
        change(changed)
    torch.testing.assert_close(*(_gradient(each, inputs["clip"]) for each in (changed, model)))


def _gradient(model, clip):
    leaf = clip.detach().requires_grad_()
    model(leaf)[0].square().sum().backward()
    return leaf.grad


class OwnKernel(Bare):
    def attend(self, x):
        return x.softmax(1)


class OwnCheckpoint(Bare):
    def attend(self, x):
        return checkpoint(super().attend, x, use_reentrant=False)


@pytest.mark.parametrize(("kind", "message"), [(OwnKernel, "never called"), (OwnCheckpoint, "checkpoints its own")])
def test_a_layer_that_would_run_without_the_variant_is_refused(kind, message):
    model, inputs = _bare(kind)
    vidattn.apply(model, SPARSE)
    with pytest.raises(RuntimeError, match=f"{message}.*AttentionSchedule"):
        model(**inputs)
