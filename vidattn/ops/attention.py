"""What the ops of all layouts share."""

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.layouts import Layout
from vidattn.core.params import AttentionParams, Output
from vidattn.recording import passes

_SIDE: ContextVar[str | None] = ContextVar("side", default=None)
_SHARED: ContextVar[bool] = ContextVar("shared", default=False)


class Inputs(NamedTuple):
    """The checked tensors of a call, with the shapes that `Attention.forward` gives."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_mask: Tensor | None = None

    @property
    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.k.numel() == 0


def empty_output(q: Tensor, v: Tensor, length: int | None = None) -> Output:
    """Allocates the output for all of q's rows, or for `length` of them."""
    batch, heads, length = q.shape[0], q.shape[2], q.shape[1] if length is None else length
    out = q.new_empty((batch, length, heads, v.shape[3]))
    return Output(out, q.new_empty((batch, heads, length), dtype=torch.float32))


def nothing_to_attend(inputs: Inputs) -> Output:
    """Returns the result where q or k is empty: zeros, with zero gradients."""
    q, k, v, _ = inputs
    zero = q[:, :0].sum() + k[:, :0].sum() + v[:, :0].sum()
    lse = q.new_full((q.shape[0], q.shape[2], q.shape[1]), -math.inf, dtype=torch.float32)
    return Output(q.new_zeros((*q.shape[:3], v.shape[3])) + zero, lse)


def attend(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> None:
    """Adds the forward kernel, and within a recording a note of it."""
    note_pass(plan, backend_of(plan).forward(plan, q, k, v, params, into), q, k, params.layout)


def note_pass(plan: Plan, kernel: str, q: Tensor, k: Tensor, layout: Layout) -> None:
    if plan.target.recording:
        passes.note_planning()
        shape, labels = (*q.shape[:3], k.shape[1]), (_SIDE.get(), _SHARED.get())
        plan.call(passes.note, plan.target.device, kernel, shape, layout, *labels)


@contextlib.contextmanager
def _labelled(label: ContextVar[Any], value: object) -> Iterator[None]:
    token = label.set(value)
    try:
        yield
    finally:
        label.reset(token)


def side_pass(purpose: str) -> AbstractContextManager[None]:
    """Labels the kernels that are planned within the block, so that a recording tells them from the main pass."""
    return _labelled(_SIDE, purpose)


def sharing_pass(is_shared: bool) -> AbstractContextManager[None]:
    """Tells a recording whether the kernels that are planned within the block run on another branch's choices."""
    return _labelled(_SHARED, is_shared)
