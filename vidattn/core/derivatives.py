"""Which derivatives a call is asked for, and the refusals of those that no kernel computes."""

from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

_REMEDY = "Only `dense` has one, in one process and on SDPA's math back end."


def needs_gradient(*tensors: Tensor) -> bool:
    """Returns whether autograd will record a call on these tensors, at any level of torch.func."""
    return torch.is_grad_enabled() and any(_requires_grad(x) for x in tensors)


def _requires_grad(x: Tensor) -> bool:
    if x.requires_grad or torch.compiler.is_compiling():
        return x.requires_grad
    inner = torch.func.debug_unwrap(x, recurse=False)  # The wrappers of vmap and functionalize never require one.
    return inner is not x and _requires_grad(inner)


def has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None


def in_forward_mode(x: Tensor) -> bool:
    """Tells whether any tensor may have a tangent now. Only then does PyTorch unpack x into a new view."""
    return forward_ad.unpack_dual(x).primal is not x


def refuse_tangent() -> NoReturn:
    raise NotImplementedError(
        "vidattn's attention has no forward-mode derivative, which jvp, jacfwd, linearize, hessian and the dual "
        f"tensors of forward AD need. {_REMEDY} Use reverse mode: backward, grad, vjp or jacrev."
    )


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError(
        "vidattn's attention can be differentiated only once. Double backward, and the jvp, hvp and hessian of "
        f"torch.autograd.functional, need a second derivative. {_REMEDY}"
    )
