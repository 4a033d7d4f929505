"""A stand-in for LightX2V's Wan. The tests copy it into a package of that name, so each gets fresh classes."""

from types import SimpleNamespace

import torch
from torch.nn import functional as F

from tests.serving.cases import DIM, GRID, HEADS, LAYERS, STEPS, guided, heads, prompt, sdpa

SETTINGS = dict(dim=DIM, num_heads=HEADS, num_layers=LAYERS, patch_size=(1, 1, 1), self_attn_1_type="flash_attn3")
SETTINGS |= dict(seq_parallel=False, cfg_parallel=False, feature_caching="NoCaching", parallel={})


class BaseTransformerModel:
    def __init__(self, config, model_type):
        self.config, self.model_type, self.own_calls = config, model_type, 0


class WanTransformerInfer:
    def infer_self_attn(self, phase, x, block_idx, padding, grid_sizes=None):
        """With `padding`, the back end gets what it does after Ulysses' exchange, one head at a time."""
        qkv = F.pad(phase.self_attn_v.apply(x), (0, 0, 0, 0, 0, padding), value=3)
        options = dict(block_idx=block_idx, grid_sizes=grid_sizes)
        parts = qkv.split(1, 1) if padding else [qkv]
        return torch.cat([phase.self_attn_1.apply(q=each, k=each, v=each, **options) for each in parts], 1)[: len(x)]


class WanModel(BaseTransformerModel):
    def __init__(self, model_type="wan2.1", **config):
        super().__init__(SETTINGS | config, model_type)
        self.phases = [
            SimpleNamespace(self_attn_1=SimpleNamespace(apply=self.own), self_attn_v=SimpleNamespace(apply=heads))
            for _ in range(LAYERS)
        ]
        self.transformer_weights = SimpleNamespace(_modules=dict(enumerate(self.phases)))
        self.scheduler = SimpleNamespace(infer_steps=STEPS)

    def own(self, q, k, v, **options):
        self.own_calls += 1
        return sdpa(q[None], k[None], v[None])[0].flatten(1)

    def _infer_cond_uncond(self, inputs, infer_condition=True):
        x, padding = self.scheduler.latents.flatten(1).T + prompt(not infer_condition)[0], self.config["seq_parallel"]
        for number, phase in enumerate(self.phases):
            x = x + WanTransformerInfer().infer_self_attn(phase, x, number, int(padding), GRID[:3])
        return x[None]

    def infer(self, inputs):
        return guided(lambda x, step, branch: self._infer_cond_uncond(inputs, not branch), None, None)

    @torch.no_grad()
    def generate(self, x, inputs, steps=STEPS):
        for step in range(steps):
            self.scheduler.step_index, self.scheduler.latents = step, x[0].T.unflatten(1, GRID[:3])
            x = self.infer(inputs)
        return x


class WanDistillModel(WanModel):
    pass


class WanAudioModel(WanModel):
    pass
