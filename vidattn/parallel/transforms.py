"""Parallel attention under torch.func. `grad` and `vjp` work, and the other transforms are refused."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from vidattn.core.derivatives import has_tangent, refuse_second_derivative, refuse_tangent
from vidattn.core.torch_internals import in_transform, outside_transforms, private

T = TypeVar("T")

_interpreters = private("torch._C._functorch.get_interpreter_stack", "torch.func on several ranks")
_tree_map_only = private("torch.utils._pytree.tree_map_only", "torch.func on several ranks")


def _refuse(transform: str) -> NoReturn:
    raise NotImplementedError(f"parallel attention cannot run under {transform}. Of torch.func, it takes grad and vjp.")


def check_transforms(*tensors: Tensor) -> None:
    """Refuses the transforms that the transfers lack, while the other ranks can still be told."""
    kinds = [level.key().name.lower() for level in _interpreters()] if in_transform() else []
    if "jvp" in kinds or any(map(has_tangent, tensors)):
        refuse_tangent()
    for kind in kinds:
        if kind != "grad":
            _refuse(kind)


def unwrapped(record: T) -> T:
    """Returns a record of tensors that carry no gradient, without the wrappers of torch.func, which hold no data."""
    if not in_transform():
        return record
    return _tree_map_only(Tensor, torch.func.debug_unwrap, record)


def run_constant(function: Callable[..., T], *arguments: Any) -> T:
    """Runs a function whose results carry no gradient, out of the sight of torch.func."""
    arguments = unwrapped(arguments)
    with outside_transforms(), torch.no_grad():
        return function(*arguments)


class ReverseOnly(torch.autograd.Function):
    """The base of this package's Functions. A backward pass can still meet these two, after `check_transforms`."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_tangent()

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> NoReturn:
        _refuse("vmap or jacrev")


def run_backward(function: Callable[..., T], *arguments: Any) -> T:
    """Runs a backward pass on plain tensors, and refuses its gradient with respect to any tensor among `arguments`.

    `once_differentiable` looks only at the incoming gradients, so the Hessian of a plain sum would come out as 0.
    """
    return _Backward.apply(function, *arguments)


class _Backward(ReverseOnly):
    @staticmethod
    def forward(function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        refuse_second_derivative()
