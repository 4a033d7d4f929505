"""Where the video lies in ComfyUI's newer models, and layers that make several calls."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import vidattn
from tests.comfyui.nodes import patched, warnings_in
from tests.helpers.comfyui_host import DIM, HEADS, LAYERS, Attend, HunyuanVideo, Patcher, WanModel, schedule
from vidattn import Grid

pytestmark = pytest.mark.no_gpu

SHAPE, VIDEO = (1, 4, 4, 16, 16), Grid(4, 8, 8)
AUTO = {"min_tokens": 0}


class WithSound(Patcher):
    """The sampler flattens video and sound into one tensor, and passes their shapes."""

    def wrapped(self, kind, function, owner):
        if kind != "apply_model":
            return super().wrapped(kind, function, owner)

        def unpacking(x, *args, latent_shapes, **conds):
            return function(x[..., :-6].view(latent_shapes[0]), *args, **conds)

        def packing(x, *args, **conds):
            flat = torch.cat([x.view(1, 1, -1), x.new_ones(1, 1, 6)], 2)
            return wrapped(flat, *args, latent_shapes=[x.shape, (1, 1, 2, 3)], **conds)

        wrapped = super().wrapped(kind, unpacking, owner)
        return packing


class MiniMaxH3Model(nn.Module):
    """One layer over text, a reference, sound and the video, after a text refiner."""

    patch_size = 1, 2, 2

    def __init__(self, publishes=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.refiner, self.publishes = nn.Conv3d(4, DIM, (1, 2, 2), (1, 2, 2)), Attend(), publishes
        self.blocks, self.others = nn.ModuleList([nn.ModuleDict({"attn": Attend()})]), torch.randn(1, 100, DIM)
        self.blocks[0].attn.keywords = {"skip_reshape": True, "mask": None}

    def forward(self, x, text, options):
        parts = self.refiner(text, text, options), *self.others.split([64, 36], 1), self.embed(x).flatten(2).mT
        spans = itertools.pairwise(itertools.accumulate((part.shape[1] for part in parts), initial=0))
        segments = [(*span, kind) for span, kind in zip(spans, ["text", "ref_img", "audio", "video"], strict=True)]
        if self.publishes:
            options["minimax_h3_layout"] = SimpleNamespace(segments=segments)
        options["block_index"], x = 0, torch.cat(parts, 1)
        return self.blocks[0].attn(x, x, options)


class Split(Attend):
    """Attends in parts of the queries. Each is its end, and the keywords of its call."""

    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def attend(self, q, k, v, options):
        starts, attend = [0, *(stop for stop, _ in self.parts)], super().attend
        parts = zip(starts, self.parts, strict=False)
        return torch.cat([attend(q[:, start:stop], k, v, options, **own) for start, (stop, own) in parts], 1)


class ByHeads(Attend):
    def attend(self, q, k, v, options):
        heads, attend = zip(*(x.chunk(HEADS, 2) for x in (q, k, v)), strict=True), super().attend
        return torch.cat([attend(*head, options, heads=1) for head in heads], 2)


class LTXAVModel(nn.Module):
    """One layer. A token is one latent pixel, and sound has attention of its own."""

    def __init__(self, parts=((None, {}),)):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(4, DIM)
        self.transformer_blocks = nn.ModuleList([nn.ModuleDict({"attn1": Split(parts), "audio_attn1": Attend()})])

    def forward(self, x, text, options, keyframe_idxs=None, dropped=0):
        x, block = self.embed(x.flatten(2).mT[:, : -dropped or None]), self.transformer_blocks[0]
        return block.attn1(x, x, options) + block.audio_attn1(x, x, options)


def guided(frames):
    return {"shape": (1, 4, 4 + frames, 8, 8), "keyframe_idxs": torch.zeros(1, 3, 64 * frames, 2)}


def assert_only_the_video_changes(model, video, **inputs):
    """Runs the default under guidance on a model of one layer."""
    inputs |= {"sigmas": schedule(4), "passes": [{}, {}]}
    changed = (patched(model, **AUTO).sample(**inputs) - model.sample(**inputs)).abs().amax((0, 1, 3)) > 1e-5
    assert changed[video.start : video.start + video.tokens].any()
    assert not changed[: video.start].any() and not changed[video.start + video.tokens :].any()


@pytest.mark.parametrize("text", [5, 256])
def test_h3_keeps_its_text_references_and_sound_exact(calls, caplog, text):
    model, video = WithSound(MiniMaxH3Model()), VIDEO._replace(start=text + 100)
    patched(model, "type: spy").sample(shape=SHAPE, text_tokens=text)
    assert [call.grid for call in calls] == [video]
    assert_only_the_video_changes(model, video, shape=SHAPE, text_tokens=text)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("segments", [None, [(0, 256, "video"), (256, 361, "audio")], [(0, 361, "video")]])
def test_h3_stays_dense_without_a_layout_that_fits(caplog, segments):
    model = WithSound(MiniMaxH3Model(publishes=False))
    inputs = {"shape": SHAPE, "passes": [{"minimax_h3_layout": segments and SimpleNamespace(segments=segments)}]}
    assert torch.equal(patched(model, **AUTO).sample(**inputs), model.sample(**inputs))
    (warning,) = warnings_in(caplog)
    assert "calls of MiniMaxH3Model, as it cannot tell their video" in warning


def test_hunyuan_15_has_no_patches_and_its_video_last():
    model = HunyuanVideo(lists=("double_blocks",))
    model.patch_size, model.embed = (1, 1, 1), nn.Conv3d(4, DIM, 1)
    del model.double_blocks[1:]
    model.double_blocks[0].self_attn.keywords = {
        "mask": torch.zeros(1, 1, 296).index_fill(2, torch.tensor(9), -torch.inf)
    }
    assert_only_the_video_changes(Patcher(model), VIDEO._replace(start=40), shape=(1, 4, 4, 8, 8), before=40)


def test_scails_references_are_context(calls):
    model = type("SCAIL2WanModel", (WanModel,), {})()
    patched(Patcher(model), "type: spy").sample(shape=SHAPE, before=128, reference_latent=torch.ones(1, 4, 2, 16, 16))
    assert [call.grid for call in calls] == [VIDEO._replace(start=128)] * LAYERS


@pytest.mark.parametrize("dropped", [0, 48])
def test_ltx_2_keeps_its_guides_and_sound_exact(calls, dropped):
    model, inputs = WithSound(LTXAVModel()), guided(2) | {"dropped": dropped}
    patched(model, "type: spy").sample(**inputs)
    assert [call.grid for call in calls] == [VIDEO]
    assert_only_the_video_changes(model, VIDEO, **inputs)


def guide_parts(log_weight):
    """The calls of LTX for a guide that has a strength, and a second one that has none."""
    noisy, guide = torch.zeros(1, 1, 1, 384), torch.zeros(1, 1, 64, 384)
    noisy[..., 256:320] = guide[..., :256] = log_weight
    exact = {"low_precision_attention": False}
    return [(256, {"mask": noisy, **exact}), (320, {"mask": guide, **exact}), (None, {})]


def test_a_guide_of_strength_0_is_served_and_never_in_eight_bits(calls, caplog):
    model = WithSound(LTXAVModel(guide_parts(torch.finfo().min)))
    torch.testing.assert_close(patched(model, "type: spy").sample(**guided(2)), model.sample(**guided(2)))
    assert [(call.grid, call.key_grid, int(call.key_mask.sum())) for call in calls] == [(VIDEO, VIDEO, 320)]
    assert_only_the_video_changes(model, VIDEO, **guided(2))
    eight, plain = (patched(model, f"{{type: cluster, precision: {x}}}").sample(**guided(2)) for x in ("8bit", "null"))
    assert torch.equal(eight, plain)
    assert not warnings_in(caplog)


def test_a_guide_with_a_weight_is_declined_for_that(caplog):
    model = WithSound(LTXAVModel(guide_parts(-0.7)))
    assert torch.equal(patched(model, **AUTO).sample(**guided(2)), model.sample(**guided(2)))
    (warning,) = warnings_in(caplog)
    assert "additive mask that weighs keys" in warning


@pytest.mark.parametrize(
    ("cut", "grids"), [(128, [Grid(2, 8, 8), Grid(2, 8, 8)]), (100, [Grid(1, 1, 100), Grid(1, 1, 156)])]
)
def test_each_part_of_the_queries_is_served(calls, caplog, cut, grids):
    model = WithSound(LTXAVModel([(cut, {}), (None, {})]))
    torch.testing.assert_close(patched(model, "type: spy").sample(**guided(1)), model.sample(**guided(1)))
    assert [(call.grid, call.key_grid) for call in calls] == [(grid, VIDEO) for grid in grids]
    assert_only_the_video_changes(model, VIDEO, **guided(1))
    assert not warnings_in(caplog)
    assert torch.equal(patched(model, preset="tile").sample(**guided(1)), model.sample(**guided(1)))
    assert "tile goes by their places" in warnings_in(caplog)[0]


def test_each_group_of_heads_is_served_and_shares_with_its_own():
    model = WanModel()
    for block in model.blocks:
        block.self_attn = ByHeads()
    with vidattn.record() as recorded:
        first, second = patched(Patcher(model), **AUTO).sample(schedule(3), passes=[{}, {}], shape=SHAPE)[-2:]
    shared = [call.shared for call in recorded if call.side is None]
    assert shared == ([False] * HEADS * LAYERS + [True] * HEADS * LAYERS) * 3
    torch.testing.assert_close(first, second)


def test_a_call_with_other_keys_than_the_layers_tokens_is_declined(calls, caplog):
    model = WanModel()
    for layer in (block.self_attn for block in model.blocks):
        layer.attend = lambda q, k, v, options, own=layer.attend: own(q, k.repeat(1, 2, 1), v.repeat(1, 2, 1), options)
    assert torch.equal(patched(Patcher(model), "type: spy").sample(), Patcher(model).sample())
    assert not calls and "keys are not their layer's tokens" in warnings_in(caplog)[0]


def test_wan_animate_2_is_refused_by_name():
    model = Patcher(type("WanAnimate2Model", (WanModel,), {})())
    for block in model.model.blocks:
        block.self_attn.forward_gen = block.self_attn.forward
    with pytest.raises(ValueError, match="cannot run Wan Animate 2"):
        patched(model)
    assert not model.wrappers
