"""The hooks that `apply` puts into a transformer.

A forward decides everything when it begins. Its state is bound while it runs, and again while its autograd nodes do.
`apply` and `remove` only change what later forwards decide.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from vidattn.core import torch_internals
from vidattn.diffusers import internals
from vidattn.diffusers.forward.bindings import Binding, Bindings, ForwardInputs
from vidattn.diffusers.forward.entry import ForwardEntry, is_shallow_copy, unwrap_forward, wrap_forward
from vidattn.diffusers.forward.processor import Processors
from vidattn.diffusers.forward.recompute import FirstPass, FirstPasses, Regions, has_nodes, hook_nodes
from vidattn.diffusers.forward.state import Forward
from vidattn.diffusers.installation import Installation
from vidattn.diffusers.models import nabla

_ATTRIBUTE = "_vidattn"
_LOCK = threading.RLock()


class Hooks:
    """Stays in a model from `apply` until `remove`, and then for as long as some forward's state is bound."""

    def __init__(self) -> None:
        self.installation: Installation | None = None
        self.processors = Processors()
        self.handles: list[Any] = []
        self._start_idle()

    def _start_idle(self) -> None:
        self.bindings = Bindings()
        self.first_passes, self.regions = FirstPasses(), Regions()
        self.unfinished: collections.deque[Forward] = collections.deque(maxlen=16)

    def __getstate__(self) -> dict[str, Any]:
        return {"installation": self.installation, "processors": self.processors, "handles": self.handles}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_idle()

    def attached_to(self, model: nn.Module | None) -> "Hooks":
        """Returns the hooks that are in the model now. If it has none, as after `remove`, these go in."""
        if model is None:
            return self
        if _hooks_of(model) is None:
            self.handles = [
                model.register_forward_pre_hook(_before_forward, with_kwargs=True),
                model.register_forward_hook(_after_forward, always_call=True),
            ]
            wrap_forward(model, _ModelEntry)
            setattr(model, _ATTRIBUTE, self)
        return getattr(model, _ATTRIBUTE)

    def has_forwards(self) -> bool:
        """Tells whether a forward is running, or is waiting for a checkpoint of the whole model to repeat it."""
        return bool(self.bindings or self.first_passes.by_choice or self.regions)

    def detach_if_idle(self, model: nn.Module | None) -> None:
        """Leaves the stock model, if no config is applied, and no forward is running or waiting to be repeated."""
        if not torch_internals.in_backward():
            self.first_passes.forget_repeated()
        if self.installation is not None or self.has_forwards() or model is None or _hooks_of(model) is not self:
            return
        self.processors.take_out(model)
        for handle in self.handles:
            handle.remove()
        unwrap_forward(model)
        delattr(model, _ATTRIBUTE)

    def install(self, model: nn.Module, installation: Installation | None) -> None:
        """Makes later forwards follow `installation`, or with None run as stock."""
        self.installation = installation
        self.processors.drop_variants()
        if installation is not None:
            for layer, variants in zip(installation.layers, installation.variants, strict=True):
                ours = self.processors.in_place(layer, installation.quirks)
                ours.variants, ours.quirks = variants, installation.quirks
            installation.tracker.follow()
        if not torch_internals.in_backward():
            self.bindings.drop_failed_backward()
        self.detach_if_idle(model)

    def bind(self, model: nn.Module | None, forward: Forward, owner: int, call: ForwardInputs | None = None) -> Binding:
        """Puts a forward's state in force on this thread, even if `remove` has been called since it began."""
        with _LOCK:
            hooks = self.attached_to(model)
            slots = [vars(hooks.processors.in_place(layer, forward.quirks).slot) for layer in forward.layers]
            hooks.bindings.push(binding := Binding(forward, slots, owner, call))
        return binding

    def unbind(self, model: nn.Module | None) -> None:
        """Undoes this thread's last `bind`."""
        with _LOCK:
            hooks = self.attached_to(model)
            if hooks.bindings.innermost() is not None:
                hooks.bindings.pop(threading.get_ident())
            hooks.detach_if_idle(model)

    def begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Decides a forward and binds its state. One that is being recomputed has the config and step that it had."""
        repeated = self.regions.repeated()
        exact = repeated is not None
        if not torch_internals.in_backward():
            with _LOCK:
                self.bindings.drop_interrupted()
                self.detach_if_idle(model)
        elif repeated is None:
            name = type(model).__name__
            repeated = self.first_passes.repeated(name) or self.regions.repeated_unrecognised(name)
        installation, progress = repeated or (self.installation, None)
        forward = None
        if installation is not None:
            inputs = installation.inputs(args, kwargs)
            if repeated is None:
                progress = installation.progress(model, inputs)
            forward = self._enter(model, ForwardInputs(installation, progress, inputs, recomputed=exact))
        with _LOCK:
            self.regions.add(first_pass := FirstPass(installation, progress), forward)
        if torch_internals.in_function_forward() and not exact:
            self.first_passes.add(first_pass)

    def begin_within(self, model: nn.Module, outer: Binding, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Begins a forward at the step of the running one, if a hook or a wrapper has changed the inputs' sizes since.

        Returns whether it did. Context parallelism changes them too, but the grid stays the whole video's.
        """
        if (call := outer.call) is None or internals.context_parallel_config(model) is not None:
            return False
        given = {name: value for name, value in call.installation.inputs(args, kwargs).items() if value is not None}
        if all(_size(value) == _size(call.inputs.get(name)) for name, value in given.items()):
            return False
        self._enter(model, call._replace(inputs=call.inputs | given))
        outer.first_node = None  # The nodes are this forward's,
        outer.forward.context.leave()  # and so are the attention calls.
        return True

    def _enter(self, model: nn.Module, call: ForwardInputs) -> Forward:
        step_known = call.recomputed or not torch_internals.in_backward()
        forward = call.installation.decide(model, call.inputs, call.progress, step_known)
        binding = self.bind(model, forward, threading.get_ident(), call)
        if torch.is_grad_enabled() and not call.recomputed:
            binding.first_node = torch_internals.next_node_number()
        return forward

    def end(self, model: nn.Module, output: Any) -> None:
        """Unbinds the forward's state, and hands it to its autograd nodes. `output` is None if the forward raised."""
        if (binding := self.running_call()) is None or (call := binding.call) is None:
            return
        self.unbind(model)
        binding.forward.context.close(failed=output is None)
        if output is None and not call.recomputed and call.progress and call.progress.schedule:
            call.progress.schedule.in_order = True
        if binding.first_node is not None:
            nodes, reference = range(binding.first_node, torch_internals.next_node_number()), weakref.ref(model)
            before = functools.partial(_before_node, self, reference, binding.forward, binding.owner)
            if not hook_nodes(binding.forward, nodes, output, before, functools.partial(_after_node, self, reference)):
                self.unfinished.append(binding.forward)  # No node holds it, yet a block's output may be trained on.

    def running_call(self) -> Binding | None:
        """Returns this thread's binding, if it is between `begin` and `end`."""
        binding = self.bindings.innermost()
        return binding if binding is not None and binding.call else None


def _size(value: Any) -> object:
    return value.shape if isinstance(value, torch.Tensor) else value if isinstance(value, int) else None


def _hooks_of(model: nn.Module) -> Hooks | None:
    return vars(model).get(_ATTRIBUTE)


def installation_of(model: nn.Module) -> Installation | None:
    """Returns the installation that the model's next forward follows, if any."""
    return None if (hooks := _hooks_of(model)) is None else hooks.installation


def is_awaited(model: nn.Module, layers: Sequence[nn.Module]) -> bool:
    """Tells whether a forward of the model is running, or may still have its backward pass to come."""
    with _LOCK:
        return ((hooks := _hooks_of(model)) is not None and hooks.has_forwards()) or has_nodes(layers[0])


def install(model: nn.Module, installation: Installation | None) -> None:
    """Puts an installation in place of any earlier one. None leaves the stock model."""
    with _LOCK:
        if installation is None and (previous := installation_of(model)) is not None:
            previous.tracker.unfollow()
        if installation is not None or _hooks_of(model) is not None:
            Hooks().attached_to(model).install(model, installation)


@contextlib.contextmanager
def temporarily_installed(model: nn.Module, installation: Installation | None) -> Iterator[None]:
    """Installs for a `with` block, and then restores any earlier installation, with its variants and set step."""
    if internals.is_parallel(model):
        raise NotImplementedError(
            f"{type(model).__name__} has context or tensor parallelism enabled, so each rank would measure only a "
            "part of its attention. Tune in one process, and apply the config that it writes."
        )
    previous = installation_of(model)
    install(model, installation)
    try:
        yield
    finally:
        install(model, previous)


# These stay out of compiled code, which would otherwise be compiled again for every step.
@torch.compiler.disable
def _before_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Begins a forward, and returns the arguments that the model gets."""
    if (hooks := _hooks_of(model)) is not None:
        hooks.begin(model, args, kwargs)
        args, kwargs = _for_model(model, hooks, args, kwargs)
    return (model, *args) if is_shallow_copy(model) else args, kwargs


def _for_model(model: nn.Module, hooks: Hooks, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if (binding := hooks.running_call()) is not None and binding.forward.quirks.nabla:
        return nabla.without_argument(model, args, kwargs)
    return args, kwargs


@torch.compiler.disable
def _after_forward(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if (hooks := _hooks_of(model)) is not None:
        hooks.end(model, output)


@torch.compiler.disable
def _at_entry(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, Any, Any]:
    """Begins a forward unless the hook has begun this one. Returns whether it did, and the model's arguments."""
    if (hooks := _hooks_of(model)) is None:
        return False, args, kwargs
    if (outer := hooks.running_call()) is None:
        hooks.begin(model, args, kwargs)
    began = outer is None or hooks.begin_within(model, outer, args, kwargs)
    return began, *_for_model(model, hooks, args, kwargs)


class _ModelEntry(ForwardEntry):
    """Does the hooks' work for `model.forward(...)`, unless `model(...)` has. PEFT, for one, calls it that way."""

    __slots__ = ()

    @torch_internals.not_compiled_alone
    def call(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.run(model, *args, **kwargs)
        (began, args, kwargs), output = _at_entry(model, args, kwargs), None
        try:
            output = self.run(model, *args, **kwargs)
        except (KeyboardInterrupt, SystemExit):  # PyTorch runs no hook after these.
            _after_forward(model, args, None)
            raise
        finally:
            if began:
                _after_forward(model, args, output)
        return output


@torch.compiler.disable
def _before_node(hooks: Hooks, model: Callable[[], Any], forward: Forward, owner: int, *_: Any) -> None:
    hooks.bind(model(), forward, owner)


@torch.compiler.disable
def _after_node(hooks: Hooks, model: Callable[[], Any], *_: Any) -> None:
    hooks.unbind(model())
