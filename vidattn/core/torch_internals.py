"""What vidattn needs of PyTorch that has no public name. Check this file first when PyTorch changes.

Each name is looked up for one feature. If it is gone, only that feature raises.
"""

import contextlib
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import overrides
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.module_tracker import ModuleTracker

Function = TypeVar("Function", bound=Callable[..., Any])


class Missing:
    """Stands in for a private name that this PyTorch lacks, and raises when it is used."""

    def __init__(self, name: str, feature: str) -> None:
        self.name, self.feature = name, feature

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"vidattn needs {self.name} for {self.feature}, and PyTorch {torch.__version__} has changed that private "
            "name. Upgrade vidattn, or install an earlier PyTorch."
        )


def private(name: str, feature: str) -> Any:
    """Returns the object with a dotted name, or else a `Missing`."""
    try:
        return pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
    except (ImportError, AttributeError):
        return Missing(name, feature)


def _first_missing(*found: Any) -> Missing | None:
    return next((each for each in found if isinstance(each, Missing)), None)


# What a function mode sees, whatever `F` holds under that name.
SDPA = private("torch._C._nn.scaled_dot_product_attention", "") or torch.nn.functional.scaled_dot_product_attention

# Where the wrappers of checkpointing, FSDP and torch.compile keep their module.
WRAPPED_MODULES = "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"

_CHECKPOINTING, _TRANSFORMS, _MODES = "gradient checkpointing", "torch.func", "running under a function mode"
_is_fwd_grad_enabled = private("torch._C._is_fwd_grad_enabled", _CHECKPOINTING)
_next_node_number = private("torch.autograd._get_sequence_nr", _CHECKPOINTING)
_running_node = private("torch._C._current_autograd_node", _CHECKPOINTING)
_NO_CHECKPOINTING = _first_missing(_is_fwd_grad_enabled, _next_node_number, _running_node)
_top_hooks, _pop_hooks, _push_hooks = (
    private(f"torch._C._autograd._{verb}_saved_tensors_default_hooks", _CHECKPOINTING)
    for verb in ("top", "pop", "push")
)
_are_transforms_active = private("torch._C._are_functorch_transforms_active", _TRANSFORMS) or (lambda: False)
_disable_transforms = private("torch._C._DisableFuncTorch", _TRANSFORMS)
_mode_stack, _pop_mode, _push_mode = (
    private(f"torch.overrides.{name}", _MODES)
    for name in ("_get_current_function_mode_stack", "_pop_mode", "_push_mode")
)
_disable_dynamo = private("torch._disable_dynamo", "")
_TRACKER = ModuleTracker()


def in_backward() -> bool:
    """Tells whether this thread is running a backward pass."""
    return _TRACKER.is_bw


def in_function_forward() -> bool:
    """Tells whether this thread is inside an `autograd.Function`'s forward, as under reentrant checkpointing."""
    if _NO_CHECKPOINTING is not None:  # The recomputation will raise.
        return False
    return not (torch.is_grad_enabled() or _is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saved_tensor_hooks() -> object | None:
    """Returns the hook that packs the tensors which autograd saves now, as under checkpointing, or None."""
    if _top_hooks:
        hooks = _top_hooks(True)
        return hooks and hooks[0]
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:  # There is one, which cannot be named.
        return True


def checkpoint_regions() -> Iterator[tuple[object, object | None]]:
    """Yields the non-reentrant checkpoints that this thread is in, innermost first, as far as it recognises them.

    Each is an object that lives as long as the region can be recomputed, and then another for this one recomputation,
    or None in the first pass. PyTorch shows only the innermost hooks, and keeps both objects in their closures.
    """
    stack = []
    while _top_hooks and _pop_hooks and _push_hooks and (hooks := _top_hooks(True)):
        stack.append(hooks)
        _pop_hooks()
    for hooks in reversed(stack):
        _push_hooks(*hooks)
    for pack, _ in stack:
        if inspect.isfunction(hook := inspect.unwrap(pack)) and hook.__module__ == "torch.utils.checkpoint":
            names = inspect.getclosurevars(hook).nonlocals
            if "frame" in names:
                yield names["frame"], None
            elif "target_frame_ref" in names:
                yield names["target_frame_ref"](), pack


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Suspends `torch.func`'s transforms, under which no tensor's values can be read."""
    return _disable_transforms() if in_transform() else contextlib.nullcontext()


def in_transform() -> bool:
    """Tells whether a transform of `torch.func` is running, such as vmap."""
    return _are_transforms_active()


def may_be_checkpointed() -> bool:
    """Tells whether this thread may be in either pass of a checkpoint, of any kind. Both passes get one answer."""
    if torch.is_inference_mode_enabled():
        return False
    if _NO_CHECKPOINTING is not None and in_backward():
        _NO_CHECKPOINTING()
    return in_backward() or in_function_forward() or saved_tensor_hooks() is not None


def next_node_number() -> int:
    """Returns the sequence number of the next autograd node that this thread makes, or 0 if that is unknown."""
    return _next_node_number() if _NO_CHECKPOINTING is None else 0


def node_number(node: Node) -> int | None:
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else None


def may_recompute(node: Node) -> bool:
    """Tells whether a node may run Python code: its own, or the hook that unpacks a tensor which it saved."""
    kind: type = type(node)
    if isinstance(node, torch.autograd.function.FunctionCtx) or (names := _saved_names(kind)) is None:
        return True
    try:
        saved = [getattr(node, name) for name in names]
    except RuntimeError:  # It has run, and freed them.
        return False
    tensors = (x for each in saved for x in (each if isinstance(each, tuple) else (each,)))
    return any(getattr(x, "unpack_hook", True) for x in tensors)


@functools.cache
def _saved_names(kind: type) -> list[str] | None:
    """Lists the attributes that hold the saved tensors of a built-in op's node. Returns None for any other node."""
    if not re.search(r"Backward\d+$", kind.__name__):
        return None
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def running_node_number() -> int | None:
    """Returns the sequence number of the autograd node that this thread is running, if it is running one."""
    if _NO_CHECKPOINTING is not None:
        _NO_CHECKPOINTING()
    if (node := _running_node()) is not None and node_number(node) is None:
        Missing("Node._sequence_nr", _CHECKPOINTING)()
    return node and node_number(node)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Tells whether calling a module may run hooks, its own or global ones. It says so too if it cannot tell."""
    own = (getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))
    shared = (
        getattr(torch.nn.modules.module, name, True) for name in ("_global_forward_hooks", "_global_forward_pre_hooks")
    )
    return any(own) or any(shared)


def never_compiled(function: Function) -> Function:
    """Does what `torch.compiler.disable` does, but waits for the first call to import the compiler."""
    return cast(Function, (_disable_dynamo or torch.compiler.disable)(function))


def constant_while_compiling(function: Function) -> Function:
    """Makes torch.compile call `function` while it traces, with no graph break.

    `torch.compiler.assume_constant_result` sets the same mark, but would import the compiler with this package.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def not_compiled_alone(function: Function) -> Function:
    """Keeps torch.compile from starting a graph at `function`. It still compiles its callees, and may inline it."""
    if skip_code := private("torch._dynamo.eval_frame.skip_code", ""):  # Without it, there are only more graphs.
        skip_code(function.__code__)
    return function


def outer_modes() -> list[TorchFunctionMode]:
    """Returns the active function modes, outermost first, but for the one that holds the default device."""
    if isinstance(_mode_stack, Missing) and not overrides.has_torch_function((None,)):
        return []
    return [mode for mode in _mode_stack() if type(mode).__name__ != "DeviceContext"]


def call_with_last_mode(last: TorchFunctionMode, function: Callable[[], Any]) -> Any:
    """Calls `function` with `last` below the modes of `outer_modes`, so that it sees a call after they all have."""
    modes = outer_modes()
    _replace_modes(len(modes), [last, *modes])
    try:
        return function()
    finally:
        _replace_modes(len(modes) + 1, modes)


def _replace_modes(count: int, modes: list[TorchFunctionMode]) -> None:
    if isinstance(_push_mode, Missing):  # Before any is popped.
        _push_mode()
    for _ in range(count):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
