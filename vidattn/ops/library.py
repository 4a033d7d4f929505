"""Turns functions that plan a forward and a backward pass into torch.library ops, with fakes and autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.derivatives import refuse_second_derivative
from vidattn.core.params import InputGrads
from vidattn.core.records import from_leaves, leaf_types, leaves, map_leaves
from vidattn.core.torch_internals import may_be_checkpointed
from vidattn.ops.blocks import Blocking
from vidattn.ops.cache import run_planned
from vidattn.ops.dispatch import define_op
from vidattn.ops.schema import Schema

# A call is a record whose first field is Inputs. A result is a record of tensors.
CallT = TypeVar("CallT", bound=tuple[Any, ...])
ResultT = TypeVar("ResultT", bound=tuple[Any, ...])
Op = Callable[[CallT], tuple[Tensor, ...]]  # Returns the leaves of the result.


def attention_op(
    name: str,
    call_type: type[CallT],
    result_type: type[ResultT],
    empty: Callable[[CallT], ResultT],
    forward: Callable[[Plan, CallT, ResultT], None],
    backward: Callable[[Plan, CallT, ResultT, Any, InputGrads], None],
    differentiable: Sequence[str],
    reads_kv: Callable[[CallT], bool] = lambda call: True,
) -> Op[CallT]:
    """Defines the ops `vidattn::name` and `vidattn::name_backward`, and returns a function that calls the first.

    Args:
        empty: allocates the result with `new_empty`. It is also the op's fake, so sizes may be symbolic.
        forward: adds the steps that fill the result.
        backward: adds the steps that fill the gradients of q, k and v. It gets those of `differentiable` as a tuple.
        differentiable: the result's leaves that carry a gradient. Those after the first may get None.
        reads_kv: whether `backward` reads k, v and the key mask. If not, they are not saved, and it gets None.
    """
    schema, results = Schema(call_type), list(leaf_types(result_type))
    graded = [results.index(leaf) for leaf in differentiable]
    tensors = [position for position, kind in enumerate(schema.arguments.values()) if kind.startswith("Tensor")]

    def plan_forward(plan: Plan, *flat: Any) -> list[Tensor]:
        return _planned_result(plan, schema.unflatten(flat), empty, forward)

    def empty_grads(*flat: Any) -> InputGrads:
        q, (key_length, key_heads, value_size) = flat[0], flat[-1]
        shapes = q.shape, *((q.shape[0], key_length, key_heads, size) for size in (q.shape[3], value_size))
        return InputGrads(*(q.new_empty(shape) for shape in shapes))

    def plan_backward(plan: Plan, *flat: Any) -> InputGrads:
        items, into = iter(flat[len(schema.arguments) :]), map_leaves(plan.empty_like, empty_grads(*flat))
        call, result = schema.unflatten(flat), from_leaves(result_type, items)
        result = map_leaves(plan.contiguous, result)  # A hook on saved tensors may have changed their strides.
        backward(plan, call, result, tuple(next(items) for _ in graded), into)
        return into

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        flat, ctx.value_shape = list(inputs), inputs[2].shape[1:]
        if not reads_kv(schema.unflatten(inputs)):
            flat[1:4] = None, None, None
        elif flat[3] is not None:  # A mask, and the cache that it covers, are often refilled before the backward pass.
            flat[1:4] = (x.clone() for x in flat[1:4])
        ctx.save_for_backward(*(flat[position] for position in tensors), *output)
        ctx.numbers = [None if position in tensors else x for position, x in enumerate(flat)]
        ctx.mark_non_differentiable(*(x for position, x in enumerate(output) if position not in graded))
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, *all_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        flat, saved, grads = list(ctx.numbers), ctx.saved_tensors, [all_grads[position] for position in graded]
        for position, x in zip(tensors, saved, strict=False):
            flat[position] = x
        output = saved[len(tensors) :]
        if grads[0] is None:
            grads[0] = torch.zeros_like(output[graded[0]])
        return *backward_op(*flat, *output, *grads, ctx.value_shape), *[None] * (len(flat) - 3)

    backward_arguments = (
        schema.arguments
        | dict.fromkeys(list(schema.arguments)[1:3], "Tensor?")
        | {f"result_{leaf}": "Tensor" for leaf in results}
        | {f"{leaf}_grad": "Tensor?" for leaf in differentiable}
        | {"value_shape": "SymInt[]"}
    )
    backward_op = define_op(
        f"{name}_backward",
        backward_arguments,
        len(InputGrads._fields),
        run=functools.partial(run_planned, plan_backward),
        fake=lambda *flat: tuple(empty_grads(*flat)),
        gradients=lambda *_: refuse_second_derivative(),
    )
    run = _without_auto_eight_bits_in_checkpoints(functools.partial(run_planned, plan_forward), schema, empty)
    op = define_op(name, schema.arguments, len(results), run, _fake(schema, empty), gradients, save)
    return lambda call: op(*schema.flatten(call))


def _without_auto_eight_bits_in_checkpoints(
    run: Callable[..., tuple[Tensor, ...]], schema: Schema, empty: Callable[[CallT], ResultT]
) -> Callable[..., tuple[Tensor, ...]]:
    """Turns automatic 8 bits off under checkpointing, which may also run a graph that was compiled for inference."""
    if (positions := schema.positions_of(Blocking)) is None:
        return run
    eight_bit, auto_precision = positions.eight_bit, positions.auto_precision

    def checked(*flat: Any) -> tuple[Tensor, ...]:
        if not (flat[auto_precision] and may_be_checkpointed()):
            return run(*flat)
        results = run(*flat[:eight_bit], False, *flat[eight_bit + 1 :])
        # The graph expects the shapes of 8 bits, in which the tensors that only a backward pass reads are empty.
        expected = leaves(empty(schema.unflatten(flat)))
        return tuple(x if x.shape == other.shape else other for x, other in zip(results, expected, strict=True))

    return checked


def stateful_op(
    name: str, call_type: type[CallT], empty: Callable[[CallT], Tensor], run: Callable[[CallT], Tensor]
) -> Callable[[CallT], Any]:
    """Defines an op for inference that returns one tensor, and keeps state between calls."""
    schema = Schema(call_type)

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(f"vidattn::{name} is for inference and has no gradient")

    def on_flat(function: Callable[[CallT], Tensor]) -> Callable[..., Any]:
        return lambda *flat: function(schema.unflatten(flat))

    op = define_op(name, schema.arguments, 1, on_flat(run), on_flat(empty), refuse, stateful=True)
    return lambda call: op(*schema.flatten(call))


def gradient_free_op(
    name: str,
    call_type: type[CallT],
    results: int,
    empty: Callable[[CallT], Sequence[Tensor]],
    forward: Callable[[Plan, CallT], Sequence[Tensor]],
) -> Op[CallT]:
    """Defines an op that detaches its inputs. `forward` plans and returns two or more results, shaped as by `empty`."""
    schema = Schema(call_type)

    def plan_forward(plan: Plan, *flat: Any) -> Sequence[Tensor]:
        return forward(plan, schema.unflatten(flat))

    op = define_op(
        name,
        schema.arguments,
        results,
        run=functools.partial(run_planned, plan_forward),
        fake=lambda *flat: tuple(empty(schema.unflatten(flat))),
        gradients=lambda *_: (None,) * len(schema.arguments),
    )
    return lambda call: op(*[x.detach() if isinstance(x, Tensor) else x for x in schema.flatten(call)])


def _planned_result(
    plan: Plan, call: CallT, empty: Callable[[CallT], ResultT], forward: Callable[[Plan, CallT, ResultT], None]
) -> list[Tensor]:
    """Plans a forward pass into new buffers, and returns the leaves of its result."""
    result = map_leaves(plan.empty_like, empty(call))
    forward(plan, call, result)
    return leaves(result)


def _fake(schema: Schema, empty: Callable[[CallT], ResultT]) -> Callable[..., tuple[Tensor, ...]]:
    return lambda *flat: tuple(leaves(empty(schema.unflatten(flat))))
