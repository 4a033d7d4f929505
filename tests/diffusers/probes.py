"""Variants that show what reached them, and which of them ran."""

from typing import NamedTuple

import torch

import vidattn
from vidattn.variants.dense import Dense


class Seen(NamedTuple):
    tag: str
    grid: vidattn.Grid
    key_mask: torch.Tensor | None
    q: torch.Tensor


SEEN: list[Seen] = []


class Recording(Dense):
    def __init__(self, tag: str = ""):
        super().__init__()
        self.tag = tag

    def forward(self, q, k, v, **options):
        SEEN.append(Seen(self.tag, options["grid"], options["key_mask"], q.detach()))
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


def recording(tag=""):
    return {"type": "recording", "tag": tag}


def marking(gain):
    return {"type": "marking", "gain": gain}


def tags():
    """The tags of the calls since the last look, as one string."""
    result = "".join(seen.tag for seen in SEEN)
    SEEN.clear()
    return result


@torch.no_grad()
def run(model, inputs):
    return model(**inputs)[0]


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
