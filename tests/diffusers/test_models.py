"""Each supported transformer against stock."""

import math

import diffusers
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vidattn
from tests import ROOT
from tests.diffusers.probes import SEEN, SPARSE, fingerprint, recording, run, tags
from tests.helpers import tiny_models
from tests.helpers.oracle import ANYWHERE
from tests.helpers.tiny_models import GRID, MODELS, TEXT, VALID_TEXT
from vidattn import Grid
from vidattn.diffusers.models.families import FAMILIES, REFUSED, family_of

every_model = pytest.mark.parametrize("name", MODELS)
every_family = pytest.mark.parametrize("name", ["wan", "hunyuan", "cogvideox", "ltx", "mochi"])

FRAME = 4 * 6
HISTORY = FRAME + 2 * 3 + 1 * 2
# The context tokens before and after the video of the first sample, where there are any.
CONTEXT = {
    **dict.fromkeys(["cogvideox", "cogvideox_2b", "cogvideox_15", "consisid"], (TEXT, 0)),
    **dict.fromkeys(["hunyuan", "hunyuan_image", "pan2"], (0, TEXT)),
    **dict.fromkeys(["hunyuan_15", "hunyuan_15_image"], (0, 3 + 4 + TEXT)),
    **dict.fromkeys(["ltx_2", "ltx_2_coordinates"], (0, FRAME + 4)),
    "cosmos_3": (FRAME, 0),
    "easyanimate": (TEXT + 3, 0),
    "framepack": (HISTORY, 3 + TEXT),
    "framepack_single": (HISTORY, 3 + VALID_TEXT[0]),
    "helios": (HISTORY, 0),
    "kandinsky_6_image": (0, FRAME),
    "kandinsky_s2v": (3 + FRAME, 0),
    "minimax_h3": (TEXT + 2 * FRAME + 6, 0),
    "mochi": (0, VALID_TEXT[0]),
    "motif": (0, 3 + TEXT),
    "wan_animate": (FRAME, 0),
}
# The keys at the end of each sample that are padding.
PADDING = {
    **dict.fromkeys(["hunyuan", "hunyuan_image", "framepack", "motif"], (2, 4)),
    "hunyuan_15": (3 + 2 + 2, 3 + 3 + 4),
    "hunyuan_15_image": (2 + 2, 3 + 4),
}
# The layer of each call. Mochi makes one for each sample, and VACE's control block runs first.
CALLS = {"mochi": "0011", "wan_vace": "001"}


def test_every_family_is_tested_and_documented():
    assert {family_of(build()[0]) for build in MODELS.values()} == FAMILIES.keys()
    page = (ROOT / "docs" / "diffusers.md").read_text(encoding="utf-8")
    assert [name for name in FAMILIES | REFUSED if f"`{name}`" not in page] == []


@every_model
def test_dense_equals_stock_and_remove_leaves_no_trace(name):
    model, inputs = MODELS[name]()
    stock, before, keys = run(model, inputs), fingerprint(model), list(model.state_dict())
    vidattn.apply(model, "dense")
    if ANYWHERE == "cuda" and name in ("allegro", "hunyuan_15", "hunyuan_15_image"):
        torch.testing.assert_close(run(model, inputs), stock)  # SDPA chooses its kernel by the form of the mask.
    else:
        assert torch.equal(run(model, inputs), stock)
    assert list(model.state_dict()) == keys
    wrapped = sum(isinstance(getattr(module, "processor", None), torch.nn.Module) for module in model.modules())
    assert wrapped == 2 + (name == "wan_vace")
    vidattn.remove(model)
    assert fingerprint(model) == before
    assert torch.equal(run(model, inputs), stock)


@every_model
def test_each_layer_in_running_order_gets_the_grid_and_the_key_mask(name):
    model, inputs = MODELS[name]()
    vidattn.apply(model, {"attention": recording("0"), "overrides": [{"layers": [-1], "attention": recording("1")}]})
    run(model, inputs)
    before, after = CONTEXT.get(name, (0, 0))
    length = before + 3 * FRAME + after
    assert {seen.grid for seen in SEEN} == {Grid(*GRID, before)}
    assert [seen.q.shape[1] for seen in SEEN] == ([length, length - 2] * 2 if name == "mochi" else [length] * len(SEEN))
    mask = None
    if name in PADDING:
        mask = [[True] * (length - padding) + [False] * padding for padding in PADDING[name]]
    elif name == "allegro":
        mask = [[True] * length, ([True] * 5 + [False]) * 12]
    for seen in SEEN:
        assert (None if seen.key_mask is None else seen.key_mask.tolist()) == mask
        assert seen.key_grid == (Grid(*GRID, TEXT + before) if name == "cosmos_3" else None)
    assert tags() == CALLS.get(name, "01")


def _corners(name, inputs, grid):
    """A view [frames, height, width] of one latent value in each patch of the first sample's video."""
    frames, height, width = grid
    latents = inputs["vision_tokens"][-1][0] if name == "cosmos_3" else inputs["hidden_states"][0]
    if latents.ndim == 2:
        first = 2 * height * width if name == "minimax_h3" else 0
        return latents[first : first + frames * height * width, 0].view(grid)
    channels = 3 if name.startswith("kandinsky") else 1 if name.startswith(("cogvideox", "consisid", "anyflow")) else 0
    latents = latents.select(channels, 0)[name == "wan_animate" :: 2 if name == "cogvideox_15" else 1]
    patch = 1 if name.startswith("hunyuan_15") else 2
    return latents[:frames, ::patch, ::patch]


@every_model
@pytest.mark.parametrize("grid", [GRID, (1, 5, 3)])
def test_the_grid_holds_the_video_in_frame_row_column_order(name, grid):
    """Numbers the patches from 1, and reads each one's number off the first layer's tokens, a bit for each forward."""
    if name == "kandinsky_s2v":
        grid = (max(2, grid[0]), *grid[1:])  # The fewest frames that it takes.
    model, inputs = MODELS[name](grid)
    vidattn.apply(model, recording())

    def first_call():
        SEEN.clear()
        run(model, inputs)
        return SEEN[0]

    count = math.prod(grid)
    numbers, corners = torch.arange(1, count + 1, device=ANYWHERE), _corners(name, inputs, grid)
    calls = [first_call()]
    for bit in range(count.bit_length()):
        corners += (numbers >> bit & 1).view(grid)
        calls.append(first_call())
    for side, found in (("q", calls[0].grid), ("k", calls[0].key_grid or calls[0].grid)):
        changed = torch.stack([getattr(call, side)[0] for call in calls]).diff(dim=0).abs().amax((2, 3)) > 1e-4
        read = sum(row.long() << bit for bit, row in enumerate(changed)).tolist()
        assert found[:3] == grid
        assert read == [0] * found.start + numbers.tolist() + [0] * (len(read) - found.start - count)


@every_model
def test_the_kernel_runs_sparse_in_every_layer(name, launches):
    model, inputs = MODELS[name]()
    stock = run(model, inputs)
    vidattn.apply(model, SPARSE)
    sparse = run(model, inputs)
    assert launches.take() == {"forward": len(CALLS.get(name, "01"))}
    assert sparse.isfinite().all()
    assert (sparse - stock).abs().max() > 1e-4


@pytest.mark.parametrize("name", ["wan", "hunyuan", "cogvideox", "ltx", "mochi", "hunyuan_15", "cosmos_3", "allegro"])
def test_bsa_equals_stock_until_it_is_sparse(name):
    model, inputs = MODELS[name]((5, 9, 10))
    stock = run(model, inputs)
    vidattn.apply(model, {"type": "bsa", "sparsity": 0})
    torch.testing.assert_close(run(model, inputs), stock, atol=2e-3 if ANYWHERE == "cuda" else 2e-5, rtol=0)
    exact = run(model, inputs)
    vidattn.apply(model, "bsa")
    sparse = run(model, inputs)
    assert sparse.isfinite().all()
    assert (sparse - exact).abs().max() > 1e-3


@every_family
def test_autocast_reaches_the_variant(name):
    model, inputs = MODELS[name]()
    with torch.autocast(ANYWHERE, torch.bfloat16):
        stock = run(model, inputs)
        vidattn.apply(model, recording())
        torch.testing.assert_close(run(model, inputs), stock, atol=0.05 if ANYWHERE == "cuda" else 0, rtol=0)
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
    return model, inputs | dict(
        num_frames=1, height=1, width=1, video_coords=coordinates.T.repeat(2, 1, 1).to(ANYWHERE)
    )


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


class _Masks(TorchDispatchMode):
    """The size of the largest bool tensor that any op made."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and out.dtype == torch.bool:
            self.largest = max(self.largest, out.numel())
        return out


@pytest.mark.parametrize("config", ["dense", SPARSE])
def test_hunyuan_15_builds_no_square_mask(config):
    model, inputs = tiny_models.hunyuan_15((4, 4, 6))
    length = 4 * FRAME + 3 + 4 + TEXT
    with _Masks() as stock:
        run(model, inputs)
    vidattn.apply(model, config)
    with _Masks() as applied:
        run(model, inputs)
    assert stock.largest == 2 * length * length
    assert applied.largest < stock.largest / 16  # The key mask, or the mask of blocks.


def test_a_vace_control_block_obeys_the_rules_of_the_layer_that_it_feeds():
    model, inputs = tiny_models.wan_vace(num_layers=3, vace_layers=[0, 2])
    rules = [{"layers": [number], "attention": recording(str(number))} for number in (1, 2)]
    vidattn.apply(model, {"attention": recording("0"), "overrides": rules})
    run(model, inputs)
    assert tags() == "02" + "012"
    with pytest.raises(vidattn.ConfigError):
        vidattn.apply(model, {"attention": "dense", "overrides": [{"layers": [3], "attention": "dense"}]})


def test_skyreels_keeps_its_block_causal_mask(launches):
    model, inputs = tiny_models.skyreels((6, 4, 6), num_frame_per_block=2)
    stock = run(model, inputs)
    vidattn.apply(model, "dense")
    torch.testing.assert_close(run(model, inputs), stock)
    vidattn.apply(model, SPARSE)
    sparse = run(model, inputs)
    assert launches.take() == {"forward": 2 * 3}
    inputs["hidden_states"][:, :, 3] += 1
    assert (run(model, inputs) != sparse).any((0, 1, 3, 4)).tolist() == [False] * 2 + [True] * 4


def test_motif_decoder_layers_have_the_encoded_video_as_context():
    model, inputs = tiny_models.motif(num_single_layers=2, num_decoder_layers=1)
    stock = run(model, inputs)
    vidattn.apply(model, recording())
    assert torch.equal(run(model, inputs), stock)
    assert (SEEN[-1].grid, SEEN[-1].q.shape[1]) == (Grid(*GRID), 2 * 3 * FRAME)


@pytest.mark.parametrize(("mask", "calls"), [(None, "a"), ([0.0, 1.0], "aa")])
def test_ltx_2_guidance_may_skip_a_layer(mask, calls):
    model, inputs = tiny_models.ltx_2(perturbed_attn=True)
    mask = mask and torch.tensor(mask, device=ANYWHERE)
    inputs |= dict(spatio_temporal_guidance_blocks=[1], perturbation_mask=mask)
    stock = run(model, inputs)
    vidattn.apply(model, recording("a"))
    assert torch.equal(run(model, inputs), stock)
    assert tags() == calls


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ltx_2", dict(video_self_attention_mask=torch.ones(1)), "LTX2.* not supported with video_self_attention"),
        ("ltx_2_coordinates", dict(video_coords=None), "must be given where video_coords is not"),
        ("minimax_h3", dict(position_ids=-torch.arange(999.0).view(-1, 3) * torch.tensor([1, -1, -1])), "whole frames"),
        ("cosmos_3", dict(vision_sequence_indexes=torch.arange(96).flip(0)), "together and in order"),
    ],
)
def test_a_call_that_the_variants_cannot_serve_is_refused(name, change, message):
    model, inputs = MODELS[name]()
    vidattn.apply(model, "dense")
    with pytest.raises(ValueError, match=message):
        run(model, inputs | change)


def test_a_missing_argument_is_named():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, "dense")
    with pytest.raises(TypeError, match="called without hidden_states"):
        model(timestep=inputs["timestep"])


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_cannot_work_is_refused_with_the_reason(name):
    model = object.__new__(getattr(diffusers, name))
    torch.nn.Module.__init__(model)
    with pytest.raises(ValueError, match=f"{name} is not supported: {REFUSED[name]}"):
        vidattn.apply(model, "dense")
