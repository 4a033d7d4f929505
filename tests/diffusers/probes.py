"""Variants that show what reached them, and which of them ran."""

import collections
from typing import NamedTuple

import torch

import vidattn
from tests.helpers.oracle import ANYWHERE
from vidattn.diffusers.api import transformers_of
from vidattn.variants.dense import Dense


class Seen(NamedTuple):
    tag: str
    grid: vidattn.Grid
    key_mask: torch.Tensor | None
    q: torch.Tensor
    k: torch.Tensor
    key_grid: vidattn.Grid | None


SEEN: list[Seen] = []

# Blocks of 16 tokens make the 72 of a tiny model sparse.
SPARSE = {"type": "bsa", "sparsity": 0.5, "chunk": [2, 2, 4]}


class Launches:
    """The calls that reached a back end's forward or backward, from eager or compiled code.

    It keeps no tensor, which a CUDA graph's pool would not allow.
    """

    def __init__(self):
        self.kinds = []

    def see(self, kind, k, params):
        keep = getattr(params.layout, "keep", None)
        if keep is not None and keep.is_cuda and torch.cuda.is_current_stream_capturing():
            self.kinds.append("captured")
        else:
            self.kinds.append("unmasked" if keep is None or keep.all() else kind)

    def take(self):
        """How many there were of each kind since the last look. Those named forward or backward skipped blocks."""
        counts, self.kinds = dict(collections.Counter(self.kinds)), []
        return counts


class Recording(Dense):
    def __init__(self, tag: str = ""):
        super().__init__()
        self.tag = tag

    def forward(self, q, k, v, **options):
        SEEN.append(
            Seen(self.tag, options["grid"], options["key_mask"], q.detach(), k.detach(), options.get("key_grid"))
        )
        return super().forward(q, k, v, **options)


class Marking(Dense):
    """Leaves its gain and its grid in the result, with no side effect to stop compilation."""

    def __init__(self, gain: float):
        super().__init__()
        self.gain = gain

    def forward(self, q, k, v, **options):
        return super().forward(q, k, v * (self.gain * options["grid"].height), **options)


class Gated(Dense):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.ones(32))

    def forward(self, q, k, v, **options):
        return super().forward(q, k, v, **options) * self.gate


class Learned(Dense):
    def __init__(self, dim: int, heads: int, head_dim: int, sparsity: float = 0.5, gain: float = 1.0):
        super().__init__()
        self.sizes, self.gate = (heads, head_dim), torch.nn.Linear(dim, head_dim)
        self.gain = torch.nn.Parameter(torch.tensor(gain))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, q, k, v, *, hidden_states, **options):
        assert q.shape[2:] == self.sizes and options["grid"].tokens <= hidden_states.shape[1] <= q.shape[1]
        return super().forward(q, k, v, **options) * self.gain + self.gate(hidden_states).mean()


LEARNED = {"type": "learned"}
VSA = {"type": "vsa", "sparsity": 0.5, "chunk": [2, 2, 4]}


def own_weights(model):
    return {name: x for name, x in model.state_dict(keep_vars=True).items() if ".variants." in name}


def trained(model, config=LEARNED):
    """Applies a config, and moves each of its variants' tensors from where it starts."""
    vidattn.apply(model, config)
    for x in (x for each in transformers_of(model) for x in own_weights(each).values()):
        x.detach().add_(torch.randn_like(x) / 4)
    return model


def as_short_default(model):
    """Leaves a model stock, but for the kernel for norm and RoPE that the default runs on a GPU."""
    if ANYWHERE == "cuda":
        vidattn.apply(model, {"attention": "dense", "fuse_norm_rope": True})
    else:
        vidattn.remove(model)
    return model


def recording(tag=""):
    return {"type": "recording", "tag": tag}


def marking(gain):
    return {"type": "marking", "gain": gain}


# Step 0 has one variant in both layers. The others have one for each layer.
MARKED = {
    "attention": marking(0.5),
    "overrides": [{"layers": [1], "attention": marking(-1)}, {"steps": {"first": 1}, "attention": {"type": "dense"}}],
}

# Layer 1 records the number of the step. Layer 0 adds nothing to the tags.
BY_STEP = {
    "attention": recording(),
    "overrides": [{"steps": {"from": n}, "layers": [1], "attention": recording(str(n))} for n in range(8)],
}
GUIDED = "00112233"


def tags():
    """The tags of the calls since the last look, as one string."""
    result = "".join(seen.tag for seen in SEEN)
    SEEN.clear()
    return result


def video(model, inputs):
    out = model(**inputs)[0]
    return out[-1] if isinstance(out, list) else out  # Cosmos 3 returns its control videos too.


run = torch.no_grad()(video)


def fingerprint(model):
    """Everything that `apply` could leave behind."""
    return [
        (
            name,
            sorted(vars(module)),
            list(module._modules),
            list(module._forward_pre_hooks),
            list(module._forward_hooks),
            id(vars(module).get("_gradient_checkpointing_func")),
            id(getattr(module, "processor", None)),
            dict(getattr(getattr(module, "processor", None), "__dict__", {})),
        )
        for name, module in model.named_modules()
    ]
