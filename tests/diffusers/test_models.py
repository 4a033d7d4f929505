"""Each supported transformer against stock."""

import pytest
import torch

import vidattn
from tests import tiny_models
from tests.diffusers.probes import SEEN, fingerprint, recording, run, tags
from tests.tiny_models import DEVICE, MODELS, TEXT, VALID_TEXT
from vidattn import Grid

every_model = pytest.mark.parametrize("name", MODELS)
every_family = pytest.mark.parametrize("name", ["wan", "hunyuan", "cogvideox", "ltx", "mochi"])


@every_model
def test_dense_equals_stock_and_remove_leaves_no_trace(name):
    model, inputs = MODELS[name]()
    stock, before, keys = run(model, inputs), fingerprint(model), list(model.state_dict())
    vidattn.apply(model, "dense")
    assert torch.equal(run(model, inputs), stock)
    assert list(model.state_dict()) == keys
    assert sum(isinstance(getattr(module, "processor", None), torch.nn.Module) for module in model.modules()) == 2
    vidattn.remove(model)
    assert fingerprint(model) == before
    assert torch.equal(run(model, inputs), stock)


@every_model
@pytest.mark.parametrize("grid", [(3, 4, 6), (1, 5, 3)])
def test_the_variant_gets_the_grid_and_the_key_mask(name, grid):
    model, inputs = MODELS[name](grid)
    vidattn.apply(model, recording())
    run(model, inputs)
    video = Grid(*grid, start=TEXT if name.startswith("cogvideox") else 0)
    if name == "mochi":
        shapes = [(1, video.tokens + valid, 2, 32) for valid in VALID_TEXT] * 2
    else:
        shapes = [(2, video.tokens + TEXT * name.startswith(("cogvideox", "hunyuan")), 2, 32)] * 2
    assert [(seen.grid, seen.q.shape) for seen in SEEN] == [(video, shape) for shape in shapes]
    for seen in SEEN:
        if name.startswith("hunyuan"):
            assert seen.key_mask.tolist() == [[True] * video.tokens + row for row in tiny_models.text_mask().tolist()]
        else:
            assert seen.key_mask is None


@every_model
def test_the_grid_says_where_a_pixel_lands(name):
    """Changing one latent pixel changes one query of the first layer: the one that the grid predicts."""
    model, inputs = MODELS[name]()
    vidattn.apply(model, recording())
    run(model, inputs)
    before = SEEN[0]
    SEEN.clear()
    frame, row, column = 2, 1, 4
    latents = inputs["hidden_states"]
    if name == "ltx":
        latents.view(2, 3, 4, 6, -1)[0, frame, row, column] += 1
    elif name.startswith("cogvideox"):
        latents[0, frame * (model.config.patch_size_t or 1), :, 2 * row, 2 * column] += 1
    else:
        latents[0, :, frame, 2 * row, 2 * column] += 1
    run(model, inputs)
    changed = (SEEN[0].q[0] - before.q[0]).abs().amax((1, 2)).gt(1e-4).nonzero().flatten().tolist()
    grid = before.grid
    assert changed == [grid.start + (frame * grid.height + row) * grid.width + column]


@every_family
def test_layers_are_numbered_in_running_order(name):
    model, inputs = MODELS[name]()
    vidattn.apply(model, {"attention": recording("a"), "overrides": [{"layers": [-1], "attention": recording("b")}]})
    run(model, inputs)
    assert tags() == ("aabb" if name == "mochi" else "ab")


@every_family
def test_bsa_equals_stock_until_it_is_sparse(name):
    model, inputs = MODELS[name]((5, 9, 10))
    stock = run(model, inputs)
    vidattn.apply(model, {"type": "bsa", "sparsity": 0})
    torch.testing.assert_close(run(model, inputs), stock, atol=2e-3 if DEVICE == "cuda" else 2e-5, rtol=0)
    exact = run(model, inputs)
    vidattn.apply(model, "bsa")
    sparse = run(model, inputs)
    assert sparse.isfinite().all()
    assert (sparse - exact).abs().max() > 1e-3


@every_family
def test_autocast_reaches_the_variant(name):
    model, inputs = MODELS[name]()
    with torch.autocast(DEVICE, torch.bfloat16):
        stock = run(model, inputs)
        vidattn.apply(model, recording())
        torch.testing.assert_close(run(model, inputs), stock, atol=0.05 if DEVICE == "cuda" else 0, rtol=0)
    assert {seen.q.dtype for seen in SEEN} == {torch.bfloat16}


def test_positional_arguments_and_a_new_size():
    model, inputs = tiny_models.cogvideox()
    vidattn.apply(model, recording())
    with torch.no_grad():
        model(inputs["hidden_states"], inputs["encoder_hidden_states"], inputs["timestep"])
        model(inputs["hidden_states"][:, :2], inputs["encoder_hidden_states"][:, :4], inputs["timestep"])
    assert [seen.grid for seen in SEEN[::2]] == [Grid(3, 4, 6, TEXT), Grid(2, 4, 6, 4)]


def _ltx_at(times):
    model, inputs = tiny_models.ltx((len(times), 2, 3))
    coordinates = torch.cartesian_prod(torch.tensor(times).float(), torch.arange(2.0) * 32, torch.arange(3.0) * 32)
    vidattn.apply(model, recording())
    return model, inputs | dict(num_frames=1, height=1, width=1, video_coords=coordinates.T.repeat(2, 1, 1).to(DEVICE))


@pytest.mark.parametrize(
    ("times", "frames", "first"),
    [
        ([0], 1, 0),
        ([0, 1, 9], 3, 0),
        ([8, 0, 1, 9], 3, 1),
        ([2, 3, 4, 5, 0, 1], 2, 4),  # More conditions than video.
        ([-1, 0, 1, 9], 3, 1),
        ([0, 1, 9, 0, 1, -1], 3, 0),  # A long video's window, then its overlap and its reference frame.
        ([5, 6, 7], 3, 0),
    ],
)
def test_ltx_finds_the_video_among_its_coordinates(times, frames, first):
    run(*_ltx_at(times))
    assert SEEN[0].grid == Grid(frames, 2, 3, start=6 * first)


def test_ltx_refuses_tokens_that_form_no_grid():
    model, inputs = _ltx_at([0, 1])
    with pytest.raises(ValueError, match="video_coords must list whole frames"):
        run(model, inputs | dict(video_coords=inputs["video_coords"].roll(1, 2)))
    with pytest.raises(ValueError, match="must multiply to the 12 tokens"):
        run(model, inputs | dict(video_coords=None))
