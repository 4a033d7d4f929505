"""The custom ops: what torch.compile, autograd and CUDA graphs see of the two back ends."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vidattn import eager
from vidattn.patterns import Arranged, Problem

SCORE_TABLE = 2**23  # the block scores that exist at one time


def backend_for(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        return eager
    try:
        return importlib.import_module("vidattn.kernels")
    except ModuleNotFoundError as error:
        raise RuntimeError(f"vidattn needs Triton for tensors on {device}: {error}") from error


@contextlib.contextmanager
def running_on(x: Tensor) -> Iterator[ModuleType]:
    """Triton launches on the current device, and autocast would reach the fp32 products inside an op."""
    with torch.cuda.device(x.device.index if x.is_cuda else -1), torch.autocast(x.device.type, enabled=False):
        yield backend_for(x.device)


@torch.library.custom_op("vidattn::arrange", mutates_args=())
def _arrange(
    x: Tensor, order: Tensor, mask: Tensor | None, block: int, copy: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    with running_on(x) as backend:
        return tuple(backend.arrange(x, order.contiguous(), mask, block, copy))


@_arrange.register_fake
def _(x: Tensor, order: Tensor, mask: Tensor | None, block: int, copy: bool) -> tuple[Tensor, ...]:
    return tuple(Arranged.empty(x, order, block, copy))


@torch.library.custom_op("vidattn::restore", mutates_args=())
def _restore(arranged: Tensor, order: Tensor, valid: Tensor, block: int, length: int) -> Tensor:
    with running_on(arranged) as backend:
        return backend.restore(arranged, order.contiguous(), valid.contiguous(), block, length)


@_restore.register_fake
def _(arranged: Tensor, order: Tensor, valid: Tensor, block: int, length: int) -> Tensor:
    return arranged.new_empty((arranged.shape[0], length, *arranged.shape[2:]))


def _save_arrangement(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, order, _, ctx.block, _ = inputs
    ctx.length = x.shape[1]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(order, output[2])


def _arrange_grads(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    order, valid = ctx.saved_tensors
    return _restore(grad, order, valid, ctx.block, ctx.length), None, None, None, None


_arrange.register_autograd(_arrange_grads, setup_context=_save_arrangement)


def arrange(x: Tensor, order: Tensor, mask: Tensor | None, block: int) -> Arranged:
    """Only `rows` carries a gradient."""
    return Arranged(*_arrange(x, order, mask, block, True))


def block_means(x: Tensor, order: Tensor, block: int) -> Tensor:
    return _arrange(x.detach(), order, None, block, False)[1]


@torch.library.custom_op("vidattn::select", mutates_args=())
def select(
    query_means: Tensor, key_means: Tensor, key_counts: Tensor, rows: int, columns: int, count: int, share: float | None
) -> Tensor:
    """The mask of block pairs. The first `rows` by `columns` are video, and the rest is context, which is all kept."""
    batch, heads, query_blocks, size = query_means.shape
    key_heads, key_blocks = key_means.shape[1:3]
    keep = key_counts.new_ones((batch, heads, query_blocks, key_blocks), dtype=torch.bool)
    if count >= columns:
        return keep
    height = max(1, SCORE_TABLE // (batch * heads * columns))
    with running_on(query_means) as backend:
        for first in range(0, rows, height):
            slab = slice(first, min(first + height, rows))
            scores = query_means[:, :, slab].reshape(batch, key_heads, -1, size) @ key_means[:, :, :columns].mT
            scores = scores.view(batch, heads, -1, columns)
            backend.choose(scores, key_counts.contiguous(), keep[:, :, slab, :columns], count, share, size**-0.5)
    return keep


@select.register_fake
def _(query_means: Tensor, key_means: Tensor, *_: Any) -> Tensor:
    return key_means.new_empty((*query_means.shape[:3], key_means.shape[2]), dtype=torch.bool)


_SCHEMA_TYPES = {float: "float", float | None: "float?", int: "SymInt", Tensor | None: "Tensor?"}
_PROBLEM = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Problem.__annotations__.items())
_FIRST_TENSOR = Problem._fields.index("keep")


def _problem(fields: tuple[Any, ...]) -> Problem:
    """Kernels take strides for `keep` alone, which may be broadcast."""
    tables = (x if x is None else x.contiguous() for x in fields[_FIRST_TENSOR + 1 :])
    return Problem(*fields[: _FIRST_TENSOR + 1], *tables)


@torch.library.custom_op(
    "vidattn::attend", mutates_args=(), schema=f"(Tensor q, Tensor k, Tensor v, {_PROBLEM}) -> (Tensor, Tensor)"
)
def _attend(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    with running_on(q) as backend:
        return backend.forward(q, k, v, _problem(fields))


@_attend.register_fake
def attention_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _size = q.shape
    return q.new_empty((batch, length, heads, v.shape[3])), q.new_empty((batch, heads, length), dtype=torch.float32)


@torch.library.custom_op(
    "vidattn::attend_backward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor out_grad, Tensor lse_grad, {_PROBLEM})"
    " -> (Tensor, Tensor, Tensor)",
)
def _attend_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    with running_on(arguments[0]) as backend:
        return backend.backward(*arguments[:7], _problem(arguments[7:]))


@_attend_backward.register_fake
def attention_grads(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.numbers = inputs[3 : 3 + _FIRST_TENSOR]
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 + _FIRST_TENSOR :])


def _attend_grads(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grads = _attend_backward(*saved[:5], out_grad, lse_grad, *ctx.numbers, *saved[5:])
    return *grads, *(None for _ in Problem._fields)


_attend.register_autograd(_attend_grads, setup_context=_save_attention)


def attend(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    """The output [B, Sq, H, Dv], and the log of each row's normalising sum [B, H, Sq]. Both are differentiable."""
    return _attend(q, k, v, *problem)
