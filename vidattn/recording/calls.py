"""Records a variant's whole call: the passes that belong to it, and its error and time against dense attention."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vidattn.core.checks import as_scale, checked_inputs
from vidattn.core.grid import Grid, GridLike, as_grid, or_whole
from vidattn.core.torch_internals import SDPA, in_transform, private
from vidattn.recording import state, stopwatch
from vidattn.recording.entries import Entry, Label, Pass, to_host
from vidattn.recording.probes import estimate_error

_NUMBERS = itertools.count()
_MODULES: "weakref.WeakKeyDictionary[nn.Module, int]" = weakref.WeakKeyDictionary()

_without_function_modes = private("torch._C.DisableTorchFunction", "measuring a call's error")
_without_dispatch_modes = private("torch.utils._python_dispatch._disable_current_modes", "measuring a call's error")


class Arguments(NamedTuple):
    """What dense attention needs of a call. They are as the caller gave them, and may be wrong."""

    q: Any
    k: Any
    v: Any
    grid: GridLike | None = None
    key_mask: Tensor | None = None
    scale: float | None = None


def sees_calls() -> bool:
    """Tells whether a recording is open and this code runs eagerly. Compiled code reads no state here."""
    return not torch.compiler.is_compiling() and state.is_open()


def recorded(variant: nn.Module, name: str, run: Callable[[], Any], arguments: Arguments) -> Any:
    """Returns `run()`, which calls a variant, and records that. A variant within another is part of the outer one."""
    q, site = arguments.q, state.THREAD.site
    on_gpu = isinstance(q, Tensor) and q.is_cuda
    if state.THREAD.entry is not None or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return run()
    if site is not None and all(isinstance(x, Tensor) and x.ndim == 4 for x in arguments[:2]):
        entry = state.new_entry(site.label(q.shape[1], arguments.k.shape[1]))
    else:
        entry = state.new_entry(Label(name, None, variant.extra_repr()))
        entry.module = _MODULES.setdefault(variant, next(_NUMBERS))
    state.THREAD.entry = entry
    try:
        if not state.is_measuring():
            return run()
        out = _measured(entry, run, arguments, not type(variant).__module__.startswith("vidattn."))
        if not entry.passes and not entry.recomputed and isinstance(q, Tensor) and q.ndim == 4 and q.numel():
            entry.passes.append(Pass("unknown", q.shape[1], math.nan))
        return out
    finally:
        state.THREAD.entry = None
        if entry.passes:
            state.add(entry)


def _measured(entry: Entry, run: Callable[[], Any], arguments: Arguments, may_change_inputs: bool) -> Any:
    """Returns `run()`, and gives the entry its error and times if dense attention can take the same arguments."""
    if (checked := _checked(arguments)) is None:
        return run()
    device, grid = checked.q.device, checked.grid
    assert isinstance(grid, Grid)
    entry.devices.add(device)
    with _unobserved(device):
        q, k, v = (x.detach().clone() if may_change_inputs else x.detach() for x in checked[:3])
        if not entry.recomputed:
            entry.dense_times = _dense_times(checked)
    out, entry.elapsed = stopwatch.timed(device, run)
    if isinstance(out, Tensor) and out.shape == (*q.shape[:3], v.shape[3]) and out.device == device:
        with _unobserved(device):
            entry.measured_error = to_host(estimate_error(out.detach(), q, k, v, grid, checked.key_mask, checked.scale))
    return out


def _checked(arguments: Arguments) -> Arguments | None:
    """Returns the arguments after autocast and with a grid, or None if the call has no values to compare."""
    plain = all(type(x) in (Tensor, nn.Parameter) and not x.is_meta and x.numel() for x in arguments[:3])
    if not plain or in_transform() or torch.jit.is_tracing():
        return None
    q, k, v, grid, key_mask, scale = arguments
    try:
        with _unobserved():
            q, k, v = checked_inputs(q, k, v, key_mask)
            grid = or_whole(None if grid is None else as_grid("grid", grid, q.shape[1]), q.shape[1])
            return Arguments(q, k, v, grid, key_mask, as_scale("scale", scale))
    except (TypeError, ValueError):  # It is for the variant to refuse them.
        return None


@contextlib.contextmanager
def _unobserved(device: torch.device | None = None) -> Iterator[None]:
    """Hides the block's work from autograd and from all modes, and with a `device` from autocast.

    Selective checkpointing, for one, counts ops, and would hand the model a result of ours when it recomputes.
    """
    autocast = contextlib.nullcontext() if device is None else torch.autocast(device.type, enabled=False)
    with _without_function_modes(), _without_dispatch_modes(), torch.no_grad(), autocast:
        yield


def _dense_times(checked: Arguments) -> list[stopwatch.Elapsed]:
    """Returns SDPA's times for calls of this shape. It is timed at their 1st, 2nd, 4th, 8th call and so on."""
    q, k, v = (x.detach().transpose(1, 2) for x in checked[:3])
    mask = None if checked.key_mask is None else checked.key_mask[:, None, None]
    shape = q.shape, k.shape, v.shape, q.dtype, q.device, mask is None
    times = state.DENSE_TIMES.setdefault(shape, [])
    state.CALLS[shape] += 1

    def dense() -> Tensor:
        return SDPA(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])

    if state.CALLS[shape].bit_count() == 1:
        # SDPA may have no kernel among those allowed, or no room for its scores. There is then no time to compare with.
        with contextlib.suppress(RuntimeError):
            if not times:
                dense()  # It may choose or compile a kernel.
            times.append(stopwatch.timed(q.device, dense)[1])
    return times
