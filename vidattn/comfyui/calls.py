"""One call of ComfyUI's attention function, in vidattn's layout."""

from typing import Any

import torch
from torch import Tensor

from vidattn.core.checks import checked_inputs
from vidattn.core.derivatives import needs_gradient

# Keywords that ask for nothing more. Scores are always summed in fp32, and the shapes show grouped heads.
_HARMLESS = {"_inside_attn_wrapper", "attn_precision", "enable_gqa", "preferred_attention", "transformer_options"}


class Declined(Exception):
    """A call is left to ComfyUI. The message names such calls, and so says why."""


class AttentionCall:
    """Takes the arguments of ComfyUI's attention function, and holds q, k and v as `[B, S, H, D]`."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        scale: float | None = None,
        low_precision_attention: bool = True,
        **others: Any,
    ) -> None:
        if unknown := sorted(name for name, value in others.items() if name not in _HARMLESS and value is not None):
            raise Declined(f"calls with the argument {', '.join(unknown)}, which vidattn does not know")
        if any(x.ndim != (4 if skip_reshape else 3) for x in (q, k, v)):
            raise Declined("calls whose tensors are in neither of ComfyUI's two layouts")
        if skip_reshape:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        else:
            size = q.shape[2] // heads
            q, k, v = (x.unflatten(2, (-1, size)) for x in (q, k, v))
        if needs_gradient(q, k, v):
            raise Declined("calls that need a gradient, as the node is for sampling")
        try:
            self.q, self.k, self.v = checked_inputs(q, k, v)
        except (TypeError, ValueError) as error:
            raise Declined(f"calls that the kernels cannot take: {error}") from None
        self.mask, self.scale, self.heads_first = mask, scale, skip_output_reshape
        self.allows_eight_bits = low_precision_attention

    def result(self, out: Tensor) -> Tensor:
        """Returns a variant's output in the layout that the caller asked for."""
        return out.transpose(1, 2) if self.heads_first else out.flatten(2)


def as_key_mask(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Returns a bool `[B, Sk]` that does exactly what ComfyUI's bool or additive mask does, or declines."""
    # Of two axes, the first is the queries'. Of three or four, it is the batch.
    rows = mask.shape[0] if mask.ndim > 2 else 1
    if mask.shape[-1] != keys or mask.numel() != rows * keys or rows not in (1, batch):
        raise Declined("calls with a mask that has a row for each query or head, as the variants mask whole keys only")
    mask = mask.reshape(rows, keys)
    keep = mask if mask.dtype == torch.bool else mask == 0
    if mask.dtype != torch.bool and not (mask.is_floating_point() and (keep | _is_lowest(mask)).all()):
        raise Declined("calls with an additive mask that weighs keys, as the variants can only keep or drop one")
    if not keep.any(1).all():
        raise Declined("calls with a mask that hides every key, on which back ends disagree")
    return keep.expand(batch, keys)


def _is_lowest(mask: Tensor) -> Tensor:
    return mask <= torch.finfo(mask.dtype).min
