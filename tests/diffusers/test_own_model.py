"""The recipes of docs/own-model.md, on stand-ins that are called as DiffSynth's and Self-Forcing's models are."""

import copy
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import vidattn
from tests import ROOT
from tests.helpers import oracle
from vidattn import Grid
from vidattn.diffusers.models.families import FAMILIES

PAGE = (ROOT / "docs/own-model.md").read_text(encoding="utf-8")
SPARSE = {"type": "bsa", "sparsity": 0.75, "chunk": [1, 4, 4]}


def recipe(word, **names):
    """Runs the page's block of code that has `word` in it, and returns its names."""
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if word in block)
    exec(code, names := {"torch": torch, "vidattn": vidattn, "__name__": __name__, **names})
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def _forget_registered_models():
    known = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(known)


class Sdpa(nn.Module):
    def forward(self, q, k, v):
        q, k, v = (x.unflatten(2, (2, -1)).transpose(1, 2) for x in (q, k, v))
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv, self.attn = 2, nn.Linear(16, 48), Sdpa()

    def forward(self, x, cache=None):
        q, k, v = self.qkv(x).chunk(3, 2)
        if cache is not None:
            cache.append((k, v))
            k, v = (torch.cat(parts, 1) for parts in zip(*cache, strict=True))
        return x + self.attn(q, k, v)


def transformer(layers):
    model = nn.Module()
    model.blocks = nn.ModuleList(nn.ModuleDict({"self_attn": Layer()}) for _ in range(layers))
    return model


def tokens(latents):
    return latents[..., ::2, ::2].flatten(2).mT


def model_fn(dit, latents):
    x = tokens(latents)
    for block in dit.blocks:
        x = block.self_attn(x)
    return x


def test_both_recipes_for_diffsynth_follow_the_rules_alike():
    rules = [{"steps": {"first": 1}, "attention": "dense"}, {"layers": [0], "attention": "dense"}]
    config, dit, latents = {"attention": SPARSE, "overrides": rules}, transformer(2), torch.randn(1, 16, 2, 16, 16)
    videos = []
    for word in ("Denoiser", "Scheduled"):
        pipe = SimpleNamespace(dit=copy.deepcopy(dit), model_fn=model_fn)
        each_step = recipe(word, pipe=pipe, config=config, video_grid=(2, 8, 8)).each_step
        with vidattn.record() as calls:
            videos.append([pipe.model_fn(dit=pipe.dit, latents=latents) for _ in each_step([999, 500])])
        assert [call.kept for call in calls] == [1, 1, 1, 0.25]
        with pytest.raises(vidattn.ConfigError, match="step"):  # and does not stay at the last run's last step
            pipe.model_fn(dit=pipe.dit, latents=latents)
    torch.testing.assert_close(*videos, rtol=0, atol=0)
    assert torch.equal(videos[0][0], model_fn(dit, latents))


@pytest.mark.parametrize("word", ["Denoiser", "Scheduled"])
@torch.no_grad()
def test_both_recipes_for_diffsynth_share_between_guidance_branches(word):
    pipe, latents = SimpleNamespace(dit=transformer(2), model_fn=model_fn), torch.randn(1, 16, 2, 16, 16)
    each_step = recipe(word, pipe=pipe, config={"type": "cluster"}, video_grid=(2, 8, 8)).each_step
    with vidattn.record() as calls:
        for _ in each_step([999, 500]):
            for _ in range(2):
                pipe.model_fn(dit=pipe.dit, latents=latents)
    assert [call.shared for call in calls] == [False, False, True, True] * 2


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformer(1)

    def forward(self, noisy_image_or_video, cache):
        return self.model.blocks[0].self_attn(tokens(noisy_image_or_video.transpose(1, 2)), cache)


def test_both_recipes_for_a_cache_keep_the_first_frame_visible():
    pipe, cache = SimpleNamespace(generator=Generator()), []
    recipe("kv_cache=True", pipe=pipe, config=SPARSE)
    by_hand, layer = recipe("def cached_attention").cached_attention, pipe.generator.model.blocks[0].self_attn
    for chunk, key_grid in zip(
        torch.randn(3, 1, 2, 16, 16, 16), [(2, 8, 8, 0), (3, 8, 8, 64), (5, 8, 8, 64)], strict=True
    ):
        out, x = pipe.generator(chunk, cache), tokens(chunk.transpose(1, 2))
        q = layer.qkv(x)[..., :16]
        q, k, v = (x.unflatten(2, (2, -1)) for x in (q, *(torch.cat(parts, 1) for parts in zip(*cache, strict=True))))
        labels = [
            oracle.chunk_labels(Grid(*grid), (1, 4, 4), t.shape[1]) for grid, t in (((2, 8, 8), q), (key_grid, k))
        ]
        allowed = oracle.bsa_allowed(q, k, *labels, 0.75)
        assert allowed[..., : key_grid[3]].all() and not allowed.all()
        wanted = oracle.attention(q.double(), k.double(), v.double(), allowed).float()
        torch.testing.assert_close(out, x + wanted.flatten(2))
        torch.testing.assert_close(by_hand(vidattn.AttentionSchedule(SPARSE, 1)[0], q, k, v, (2, 8, 8)), wanted)


def test_a_cache_must_be_declared_and_hold_whole_frames():
    model, chunk, part = Generator(), torch.randn(1, 2, 16, 16, 16), [torch.randn(2, 1, 10, 16)]
    row = dict(layers=lambda model: [model.model.blocks[0].self_attn], grid=lambda *_: (2, 8, 8))
    for kv_cache, message in ((False, "pass kv_cache=True"), (True, "whole frames of 64 tokens to the keys, got 10")):
        vidattn.register_model(Generator, **row, kv_cache=kv_cache)
        vidattn.apply(model, SPARSE)
        with pytest.raises(ValueError, match=message):
            model(chunk, list(part))
    with pytest.raises(ValueError, match="needs kv_cache=True"):
        vidattn.register_model(Generator, **row, sink_frames=1)
