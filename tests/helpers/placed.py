"""A variant that asks for its layer and step."""

import torch

import vidattn
from tests.helpers import oracle


class Placed(vidattn.Attention):
    """Exact attention, times a factor that shows all three numbers. Eager calls also note them."""

    seen = None

    def forward(self, q, k, v, *, layer=-1, step=-1, steps=-1, grid=None, key_grid=None, key_mask=None, scale=None):
        if not torch.compiler.is_compiling() and self.seen is not None:
            self.seen.append((layer, step, steps))
        return oracle.attention(q, k, v) * (2 + layer + step / steps)
