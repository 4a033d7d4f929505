"""Stands in for the `forward` of one module, and leaves its class alone."""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from vidattn.core.torch_internals import not_compiled_alone
from vidattn.diffusers.internals import FORWARDS


class ForwardEntry:
    """Acts as a bound method, but its reference to the module is weak, so that `del model` frees the weights at once.

    A subclass defines `call`.
    """

    __slots__ = ("__weakref__", "kind", "model", "patched")

    def __init__(self, model: nn.Module, patched: Callable[..., Any] | None) -> None:
        self.model: Callable[[], Any] = weakref.ref(model)
        self.kind = type(model)
        self.patched = patched  # What other code had put in place of the class's forward.

    def call(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the forward of `model`, which is the entry's own or a copy of that."""
        raise NotImplementedError

    @not_compiled_alone
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Accelerate binds a forward anew when it takes its autocast off, and a shallow copy passes itself.
        if args and isinstance(args[0], self.kind):
            return self.call(*args, **kwargs)
        if (model := self.model()) is None:
            raise ReferenceError("this forward's model was deleted. Keep the model, not only its forward.")
        return self.call(model, *args, **kwargs)

    @not_compiled_alone
    def run(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the forward that the entry stands in for."""
        if self.patched is None:
            return type(model).forward(model, *args, **kwargs)
        if model is not self.model() and self._is_method():
            return self.patched.__func__(model, *args, **kwargs)  # type: ignore[attr-defined]
        return self.patched(*args, **kwargs)

    def inner(self) -> Callable[..., Any]:
        return self.patched or MethodType(type(self.model()).forward, self.model())

    def _is_method(self) -> bool:
        return self.patched is None or getattr(self.patched, "__self__", self) is self.model()

    @property
    def __func__(self) -> Callable[..., Any]:
        """Returns the unbound function. Accelerate wraps that if there is one, so that a deep copy runs on itself."""
        if not self._is_method():
            raise AttributeError("__func__")
        stock = self.inner().__func__  # type: ignore[attr-defined]

        @not_compiled_alone
        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self.call(model, *args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(stock)  # With `__wrapped__`, unwrapping would skip it.
        return forward

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner())

    def __getattr__(self, name: str) -> Any:
        if name in ("__self__", "__name__", "__qualname__", "__code__"):
            return getattr(self.inner(), name)
        if name == "__get__":  # cache-dit binds a forward again when it restores it.
            return lambda model, owner=None: self
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model(), self.patched)


def is_shallow_copy(model: nn.Module) -> bool:
    """Tells whether the module's forward is the entry of another, as in a replica of `nn.DataParallel`."""
    return isinstance(entry := vars(model).get("forward"), ForwardEntry) and entry.model() is not model


def wrap_forward(model: nn.Module, entry: type[ForwardEntry]) -> None:
    """Makes the module's `forward` go through an `entry`."""
    name = next((name for name in FORWARDS if name in vars(model)), "forward")
    vars(model)[name] = entry(model, vars(model).get(name))


def unwrap_forward(model: nn.Module) -> None:
    """Undoes `wrap_forward`. Where other code has wrapped the forward since, the entry is still called."""
    for name in FORWARDS:
        if isinstance(entry := vars(model).get(name), ForwardEntry):
            if entry.patched is None and name == "forward":
                del vars(model)[name]
            else:
                vars(model)[name] = entry.inner()
