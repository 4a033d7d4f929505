"""What the hosts need of PyTorch that has no public name. Check this file first when PyTorch changes."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import overrides
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

Function = TypeVar("Function", bound=Callable[..., Any])

SDPA = torch._C._nn.scaled_dot_product_attention  # What a function mode sees, whatever `F` holds under that name.

# Where the wrappers of checkpointing, FSDP and torch.compile keep their module.
WRAPPED_MODULES = "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"


def in_backward() -> bool:
    """Tells whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Tells whether this thread is inside an `autograd.Function`'s forward, as under reentrant checkpointing."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saved_tensor_hooks() -> object | None:
    """Returns the hook that packs the tensors which autograd saves now, as under checkpointing, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def checkpoint_regions() -> Iterator[tuple[object, object | None]]:
    """Yields the non-reentrant checkpoints that this thread is in, innermost first.

    Each is an object that lives as long as the region can be recomputed, and then another for this one recomputation,
    or None in the first pass. PyTorch shows only the innermost hooks, and keeps both objects in their closures.
    """
    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    for pack, _ in stack:
        if inspect.isfunction(hook := inspect.unwrap(pack)) and hook.__module__ == "torch.utils.checkpoint":
            names = inspect.getclosurevars(hook).nonlocals
            yield (names["frame"], None) if "frame" in names else (names["target_frame_ref"](), pack)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspends `torch.func`'s transforms, under which no tensor's values can be read."""
    with torch._C._DisableFuncTorch():
        yield


def in_transform() -> bool:
    """Tells whether a transform of `torch.func` is running, such as vmap."""
    return torch._C._are_functorch_transforms_active()


def may_be_checkpointed() -> bool:
    """Tells whether this thread may be in either pass of a checkpoint, of any kind. Both passes get one answer."""
    if torch.is_inference_mode_enabled():
        return False
    return in_backward() or in_function_forward() or saved_tensor_hooks() is not None


def next_node_number() -> int:
    """Returns the sequence number of the next autograd node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def may_recompute(node: Node) -> bool:
    """Tells whether a node may run Python code: its own, or the hook that unpacks a tensor which it saved."""
    kind: type = type(node)
    if isinstance(node, BackwardCFunction) or (names := _saved_names(kind)) is None:
        return True
    try:
        saved = [getattr(node, name) for name in names]
    except RuntimeError:  # It has run, and freed them.
        return False
    return any(x.unpack_hook for each in saved for x in (each if isinstance(each, tuple) else (each,)))


@functools.cache
def _saved_names(kind: type) -> list[str] | None:
    """Lists the attributes that hold the saved tensors of a built-in op's node. Returns None for any other node."""
    if not re.search(r"Backward\d+$", kind.__name__):
        return None
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def running_node_number() -> int | None:
    """Returns the sequence number of the autograd node that this thread is running, if it is running one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def never_compiled(function: Function) -> Function:
    """Does what `torch.compiler.disable` does, but waits for the first call to import the compiler."""
    return cast(Function, torch._disable_dynamo(function))


def constant_while_compiling(function: Function) -> Function:
    """Makes torch.compile call `function` while it traces, with no graph break.

    `torch.compiler.assume_constant_result` sets the same mark, but would import the compiler with this package.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def not_compiled_alone(function: Function) -> Function:
    """Keeps torch.compile from starting a graph at `function`. It still compiles its callees, and may inline it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def outer_modes() -> list[TorchFunctionMode]:
    """Returns the active function modes, outermost first, but for the one that holds the default device."""
    return [mode for mode in overrides._get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]


def call_with_last_mode(last: TorchFunctionMode, function: Callable[[], Any]) -> Any:
    """Calls `function` with `last` below the modes of `outer_modes`, so that it sees a call after they all have."""
    modes = outer_modes()
    _replace_modes(len(modes), [last, *modes])
    try:
        return function()
    finally:
        _replace_modes(len(modes) + 1, modes)


def _replace_modes(count: int, modes: list[TorchFunctionMode]) -> None:
    for _ in range(count):
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)
