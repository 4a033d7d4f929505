"""Exact attention, by PyTorch's own kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn.core.grid import Grids
from vidattn.core.precision import Precision, as_precision, check_precision, runs_in_eight_bits
from vidattn.core.selection import Selection
from vidattn.ops.attention import Inputs
from vidattn.recording import noted_sdpa
from vidattn.variants.base import Attention
from vidattn.variants.bsa import block_sparse_attention
from vidattn.variants.registry import register

_RUN = 1, 1, 128  # The blocks of 8-bit attention, which keeps them all.


@torch.library.register_vmap("vidattn::note_sdpa")
def _note_under_vmap(info: Any, dims: tuple[int], out: Tensor) -> tuple[None, None]:
    """Notes one call for all slices. torch.compile needs the rule, as vmap has no fallback for an op with no result."""
    torch.ops.vidattn.note_sdpa(out.select(dims[0], 0))
    return None, None


def _pytorch_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, grouped: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped).transpose(1, 2)


def exact_attention(inputs: Inputs, scale: float | None, sdpa: Callable[..., Tensor] = _pytorch_sdpa) -> Tensor:
    """Attends to all keys by `sdpa`. A row with no key gives 0."""
    (q, k, v, key_mask), mask = inputs, None
    if key_mask is not None:
        # A weight of 0 does not stop a NaN.
        k, v = (x.where(key_mask[:, :, None, None], 0) for x in (k, v))
        # Back ends disagree on a row with no key. Letting it see the zeroed keys gives 0 on all of them.
        mask = (key_mask | ~key_mask.any(1, keepdim=True))[:, None, None]
    # The branch turns a symbolic comparison into the plain bool that SDPA needs under torch.compile.
    grouped = True if q.shape[2] != k.shape[2] else False  # noqa: SIM210
    return noted_sdpa(sdpa(q, k, v, mask, scale, grouped))


@register("dense")
class Dense(Attention):
    """`scaled_dot_product_attention`, bit for bit. The grids are checked, but change nothing.

    Args:
        precision: `8bit` computes in int8 and fp8 on our kernels, for inference, and `auto` does where that is faster
            and needs no gradient. None keeps the inputs' dtype.
    """

    _uses_grids = False

    def __init__(self, precision: Precision = None) -> None:
        super().__init__()
        self.precision = as_precision(precision, _RUN[2])

    def _check_inference(self, inputs: Inputs) -> None:
        check_precision(self.precision, *inputs[:3])

    def extra_repr(self) -> str:
        return "" if self.precision is None else f"precision={self.precision}"

    def _attend(self, inputs: Inputs, grids: Grids, scale: float | None) -> Tensor:
        if not runs_in_eight_bits(self.precision, inputs.q, inputs.k, inputs.v):
            return exact_attention(inputs, scale, self._sdpa)
        everything = Selection(0.0, None)
        return block_sparse_attention(inputs, (None, None), (_RUN, _RUN), everything, scale, precision=self.precision)

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, grouped: bool) -> Tensor:
        return _pytorch_sdpa(q, k, v, mask, scale, grouped)


def is_sdpa(variant: object, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Tells whether a variant would only call SDPA, in whose place a host can run its own attention."""
    return type(variant) is Dense and not runs_in_eight_bits(variant.precision, q, k, v)
