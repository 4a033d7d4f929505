"""Defines an op, with the kernels that make each of PyTorch's transforms give the right answer or a refusal.

`torch.library.custom_op` does not do: its autograd kernel drops tangents in silence, and fails under
`torch.func.grad`. The one here works as a built-in op's does, on one level of `torch.func` at a time. That takes
private parts of PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vidattn.core.derivatives import has_tangent, refuse_tangent
from vidattn.core.torch_internals import Missing, in_transform, never_compiled, private

Results = tuple[Tensor, ...]
Save = Callable[[Any, tuple[Any, ...], Results], None]  # Takes autograd's context, the arguments and the results.
Gradients = Callable[..., tuple[Tensor | None, ...]]  # Takes the context and the results' gradients.

_library = torch.library.Library("vidattn", "FRAGMENT")
_one_level = private("torch._functorch.utils.enable_single_level_autograd_function", "torch.func")
_OneLevelFunction = private("torch.autograd.function._SingleLevelFunction", "torch.func")
_below_autograd = private("torch._C._AutoDispatchBelowAutograd", "torch.func")
_after_autograd = private("torch._C._after_autograd_keyset", "torch.func")


def define_op(
    name: str,
    arguments: dict[str, str],
    results: int,
    run: Callable[..., Results],
    fake: Callable[..., Results],
    gradients: Gradients,
    save: Save = lambda ctx, inputs, output: None,
    stateful: bool = False,
) -> Callable[..., Results]:
    """Defines and returns `vidattn::name`, which takes `arguments` of these schema types and returns new tensors.

    A `stateful` op keeps state between calls, and so stays out of torch.compile's CUDA graphs and refuses vmap.
    """
    parameters = ", ".join(f"{kind} {argument}" for argument, kind in arguments.items())
    tags = [torch.Tag.pt2_compliant_tag, *([torch.Tag.cudagraph_unsafe] if stateful else [])]
    _library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})", tags=tags)
    op = getattr(torch.ops.vidattn, name).default
    tensors = [position for position, kind in enumerate(arguments.values()) if kind.startswith("Tensor")]
    _library.impl(name, never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, _refusing_rule(name) if stateful else _looping_rule(op), lib=_library)
    if missing := [each for each in (_below_autograd, _after_autograd) if isinstance(each, Missing)]:
        torch.library.register_autograd(op, gradients, setup_context=save, lib=_library)
        return _without_transforms(op, missing[0])
    _library.impl(name, _autograd_kernel(name, op, tensors, gradients, save), "Autograd", with_keyset=True)
    return op


def _without_transforms(op: Callable[..., Results], missing: Missing) -> Callable[..., Results]:
    """Returns an op that has PyTorch's own autograd kernel, with the refusals that such a kernel lacks."""

    def call(*inputs: Any) -> Results:
        if in_transform():
            missing()
        if any(isinstance(x, Tensor) and has_tangent(x) for x in inputs):
            refuse_tangent()
        return op(*inputs)

    return call


def _autograd_kernel(
    name: str, op: Any, tensors: Sequence[int], gradients: Gradients, save: Save
) -> Callable[..., Results]:
    """Returns a kernel that refuses tangents, runs the op, and then adds the node for its gradients if needed."""

    def forward(ctx: Any, *inputs_and_output: Any) -> Results:
        save(ctx, inputs_and_output[:-1], inputs_and_output[-1])
        return inputs_and_output[-1]

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradients(ctx, *grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(f"vidattn_{name}", (torch.autograd.Function,), methods)
    # Under torch.func, an ordinary Function would go through all the levels, as the dispatcher is already doing.
    one_level_node: Any = _OneLevelFunction and type(f"vidattn_{name}", (_OneLevelFunction,), methods)

    def kernel(keyset: torch.DispatchKeySet, *inputs: Any) -> Results:
        given = [inputs[position] for position in tensors if inputs[position] is not None]
        if any(map(has_tangent, given)):
            refuse_tangent()
        # Outside the node's `forward`, which would switch off the gradients and tangents of the outer levels.
        with _below_autograd():
            output = op.redispatch(keyset & _after_autograd, *inputs)
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in given):
            return output
        if not in_transform():
            return node.apply(*inputs, output)
        with _one_level():
            return (one_level_node.apply if one_level_node else one_level_node)(*inputs, output)

    return kernel


def _looping_rule(op: Callable[..., Results]) -> Callable[..., Any]:
    """Returns a rule for vmap that calls the op once for each slice."""

    def rule(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Results, tuple[int, ...]]:
        if info.batch_size == 0:
            raise ValueError("vidattn's attention cannot be mapped over a dimension of size 0")
        slices = [
            op(*(x.select(dim, index) if isinstance(dim, int) else x for x, dim in zip(inputs, dims, strict=True)))
            for index in range(info.batch_size)
        ]
        output = tuple(torch.stack(parts) for parts in zip(*slices, strict=True))
        return output, (0,) * len(output)

    return rule


def _refusing_rule(name: str) -> Callable[..., Any]:
    def rule(*_: Any) -> None:
        raise RuntimeError(f"vidattn::{name} cannot run under vmap: each slice would reuse the state of the last")

    return rule
