"""A stand-in for ComfyUI's models and sampler, which behaves as the source of version 0.45 reads."""

import copy
import functools
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from vidattn import Grid

OVERRIDE = "optimized_attention_override"
HEADS, DIM, LAYERS = 2, 32, 3
LATENT = 1, 4, 2, 8, 16
GRID = Grid(2, 4, 8)


def host_attention(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, scale=None, **others):
    if not skip_reshape:
        q, k, v = (x.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for x in (q, k, v))
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def attention(*args, preferred_attention=None, **kwargs):
    """An override gets plain tensors, and is not told of the attention that a checkpoint prefers."""
    if override := kwargs["transformer_options"].get(OVERRIDE):
        return override(host_attention, *args, _inside_attn_wrapper=True, **kwargs)
    return (getattr(preferred_attention, "function", None) or host_attention)(*args, **kwargs)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.keywords, self.kv_heads = nn.Linear(DIM, 3 * DIM), {}, HEADS
        self.comfy_attention = SimpleNamespace(function=None)

    def attend(self, q, k, v, options, heads=HEADS, **keywords):
        keywords |= self.keywords | {"preferred_attention": self.comfy_attention}
        return attention(q, k, v, heads=heads, transformer_options=options, **keywords)

    def forward(self, x, context, options):
        q, (_, k, v) = self.qkv(x)[..., :DIM], self.qkv(context).chunk(3, -1)
        k, v = (each[..., : DIM // HEADS * self.kv_heads] for each in (k, v))
        if self.keywords.get("skip_reshape"):
            q, k, v = (each.unflatten(2, (-1, DIM // HEADS)).transpose(1, 2) for each in (q, k, v))
        out = self.attend(q, k, v, options)
        return x + (out.transpose(1, 2).flatten(2) if self.keywords.get("skip_output_reshape") else out)


class Block(nn.Module):
    def __init__(self, name="self_attn"):
        super().__init__()
        self.add_module(name, Attend())
        self.cross_attn = Attend()

    def forward(self, x, text, options):
        return self.cross_attn(next(self.children())(x, x, options), text, options)


class WanModel(nn.Module):
    """A text refiner, then blocks of self- and cross-attention. With `keys`, it passes what newer versions do."""

    patch_size, ref_conv = (1, 2, 2), None

    def __init__(self, keys=False, lists=("blocks",), name="self_attn"):
        super().__init__()
        torch.manual_seed(0)
        self.keys, self.lists = keys, lists
        self.embed, self.refiner = nn.Conv3d(4, DIM, self.patch_size, self.patch_size), Attend()
        for each in lists:
            self.add_module(each, nn.ModuleList(Block(name) for _ in range(LAYERS)))

    def forward(self, x, text, options, **conds):
        if "time_dim_concat" in conds:
            x = torch.cat([x, conds["time_dim_concat"]], 2)
        x = self.embed(F.pad(x, (0, x.shape[4] % 2, 0, x.shape[3] % 2)))
        if self.keys:
            options["grid_sizes"] = x.shape[2:]
        x, text = x.flatten(2).transpose(1, 2), self.refiner(text, text, options)
        before, after = (x.new_ones(len(x), conds.get(side, 0), DIM) for side in ("before", "after"))
        x = torch.cat([before, x, after], 1)
        for name in self.lists:
            for index, block in enumerate(getattr(self, name)):
                if index == conds.get("skip"):
                    continue
                if self.keys:
                    kind = "single" if name == "single_blocks" else "double"
                    options.update(block_index=index, total_blocks=LAYERS, block_type=kind)
                x = block(x, text, options)
                if index in getattr(self, "vace_layers_mapping", {}):
                    x = self.vace_blocks[self.vace_layers_mapping[index]](x, text, options)
        return x


class HunyuanVideo(WanModel):
    pass


class Unknown(WanModel):
    pass


def shifted(percent):
    return 8 * (1 - percent) / (1 + 7 * (1 - percent))


def schedule(steps):
    return torch.tensor([shifted(step / steps) for step in range(steps + 1)])


class Patcher:
    """Clones share the model, and each has its own options, wrappers and callbacks."""

    load_device = torch.device("cpu")

    def __init__(self, model=None):
        self.model, self.model_options, self.wrappers = model or WanModel(), {"transformer_options": {}}, {}
        self.before_each_step = []

    def clone(self):
        other = Patcher(self.model)
        other.model_options = copy.deepcopy(self.model_options)
        other.wrappers = {key: list(wrappers) for key, wrappers in self.wrappers.items()}
        other.before_each_step = list(self.before_each_step)
        return other

    def get_model_object(self, name):
        return {"diffusion_model": self.model, "model_sampling": SimpleNamespace(percent_to_sigma=shifted)}[name]

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault((kind, key), []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def wrapped(self, kind, function, owner):
        for wrapper in (each for key, wrappers in self.wrappers.items() if key[0] == kind for each in wrappers):
            executor = functools.partial(function)
            executor.class_obj = owner
            function = functools.partial(wrapper, executor)
        return function

    def forward(self, sigma, options, shape=LATENT, text_tokens=5, seed=0, **conds):
        def run(x, t, c_concat, c_crossattn, control, transformer_options, **conds):
            return self.model(x, c_crossattn, transformer_options, **conds)

        generator = torch.Generator().manual_seed(seed)
        x, text = (torch.randn(size, generator=generator) for size in (shape, (shape[0], text_tokens, DIM)))
        apply_model = self.wrapped("apply_model", run, SimpleNamespace(diffusion_model=self.model))
        return apply_model(x * sigma, torch.full(shape[:1], sigma), None, text, None, dict(options), **conds)

    @torch.inference_mode()
    def sample(self, sigmas=None, at=None, passes=({},), **inputs):
        """Calls the model at each sigma of `at`, once for each set of options in `passes`."""
        guider = SimpleNamespace(model_patcher=self, model_options=copy.deepcopy(self.model_options))

        def run(noise, latent_image, sampler, sigmas):
            options = guider.model_options["transformer_options"]
            outputs = []
            for sigma in at or sigmas[:-1].tolist():
                for callback in self.before_each_step:
                    callback(options)
                outputs += [self.forward(sigma, options | own, **inputs) for own in passes]
            return torch.stack(outputs)

        return self.wrapped("outer_sample", run, guider)(None, None, None, schedule(1) if sigmas is None else sigmas)
