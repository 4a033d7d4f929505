"""`dense` attention on the back end that the user chose."""

import functools

from torch import Tensor, nn
from torch.nn import functional as F

from vidattn.core.precision import Precision
from vidattn.core.torch_internals import SDPA
from vidattn.diffusers.forward.mounts import mounted
from vidattn.diffusers.internals import ACTIVE_BACKEND, chosen_backend
from vidattn.schedule import Choice
from vidattn.variants.dense import Dense


class OnBackend(Dense):
    """Dense attention through diffusers' dispatcher, or with no `backend` through PyTorch's original function."""

    def __init__(self, backend: str | None, precision: Precision) -> None:
        super().__init__(precision)
        self.backend = backend

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, grouped: bool) -> Tensor:
        if self.backend is not None:
            from diffusers.models.attention_dispatch import dispatch_attention_fn

            backend = None if self.backend == ACTIVE_BACKEND else self.backend
            return dispatch_attention_fn(q, k, v, mask, scale=scale, enable_gqa=grouped, backend=backend)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return SDPA(q, k, v, mask, scale=scale, enable_gqa=grouped).transpose(1, 2)


_on_backend = functools.cache(OnBackend)


def is_plain_dense(variant: nn.Module) -> bool:
    return type(variant) in (Dense, OnBackend) and variant.precision is None


def on_chosen_backend(choice: Choice, layer: nn.Module) -> Choice:
    """Returns the choice with `dense` on the layer's back end.

    A function in place of `F.scaled_dot_product_attention` has seen the call before a variant gets it, and must not
    see it twice.
    """
    backend = chosen_backend(mounted(layer))
    if backend is None and F.scaled_dot_product_attention is SDPA:
        return choice

    def moved(variant: nn.Module) -> nn.Module:
        return _on_backend(backend, variant.precision) if type(variant) is Dense else variant

    return choice.mapped(moved)
