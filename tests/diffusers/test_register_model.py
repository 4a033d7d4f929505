"""A family added from outside the package."""

import pickle

import pytest
import torch
from torch import nn

import vidattn
from tests import tiny_models
from tests.diffusers.probes import SEEN, SPARSE, fingerprint, recording, run
from tests.oracle import ANYWHERE
from tests.tiny_models import GRID
from vidattn import Grid
from vidattn.diffusers.families import FAMILIES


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
        (dict(layers=lambda model: [model.layers]), TypeError, "with a processor, got Sequential"),
        (dict(grid=lambda *_: None), TypeError, "the grid of Plain must be a Grid"),
        (dict(grid=lambda *_: (9, 9, 9)), ValueError, "needs 729 tokens, but the sequence has 74"),
    ],
)
def test_a_wrong_row_is_refused(row, error, message):
    model, inputs = _plain(**row)
    with pytest.raises(error, match=message):
        vidattn.apply(model, "dense")
        run(model, inputs)
