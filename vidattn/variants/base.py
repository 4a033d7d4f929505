"""The base class of the variants."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

from torch import Tensor, nn

from vidattn.core.checks import as_scale, checked_inputs
from vidattn.core.grid import GridLike, Grids, as_grids
from vidattn.core.position import Position
from vidattn.ops.attention import Inputs, nothing_to_attend
from vidattn.recording.calls import Arguments, recorded, sees_calls

_Forward = TypeVar("_Forward", bound=Callable[..., Any])
# What timing may change on a GPU that was never measured: the precision, and with "all" also sparse to stock attention.
Timing = Literal["precision", "all"] | None


def _recordable(forward: _Forward) -> _Forward:
    """Wraps a variant's `forward`, so that a recording sees its calls. Compiled code sees only `forward`."""

    def wrapper(self: "Attention", /, *args: Any, **kwargs: Any) -> Any:
        if not sees_calls():
            return forward(self, *args, **kwargs)
        run = functools.partial(forward, self, *args, **kwargs)
        return recorded(self, self._type_name(), run, _arguments(forward, args, kwargs))

    wrapper.__code__ = wrapper.__code__.replace()  # torch.compile limits the graphs of each code object.
    vars(wrapper)["_is_recordable"] = True
    return cast(_Forward, functools.update_wrapper(wrapper, forward, updated=()))


def _arguments(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Picks out of a call what dense attention needs. A user's `forward` may have its own names for q, k and v."""
    names = list(inspect.signature(forward).parameters)[1:]
    given = dict(zip(names, args, strict=False)) | kwargs
    own_names = dict(enumerate(names))
    q, k, v = (args[n] if n < len(args) else given.get(x, given.get(own_names.get(n, x))) for n, x in enumerate("qkv"))
    return Arguments(q, k, v, given.get("grid"), given.get("key_mask"), given.get("scale"))


class Attention(nn.Module):
    """The base of every variant. The arguments of a subclass's constructor are its keys in a config.

    A variant of your own overrides `forward`, and also gets `hidden_states`, `layer`, `step` or `steps` if it
    names them. The built-in ones share this `forward`, and define `_attend`.
    """

    _uses_grids = True  # If not, they are checked but change nothing, and `grid` need not fit the keys.
    _takes_hidden_states = _needs_hidden_states = False
    _takes_position: tuple[str, ...] = ()  # the fields of `Position` that `forward` names,
    _needs_position: tuple[str, ...] = ()  # and those of them with no default
    _layer_in_schedule: int | None = None
    _shares_choices = False  # with the other guidance branches of a step
    _timing: Timing = None  # Its rule sets this.

    def __init_subclass__(cls, **options: Any) -> None:
        """Makes `forward` recordable, and notes which of the optional keywords it names.

        One that passes its keywords on is like its base.
        """
        super().__init_subclass__(**options)
        forward = inspect.getattr_static(cls, "forward")
        if inspect.isfunction(forward) and not hasattr(forward, "_is_recordable"):
            cls.forward = _recordable(forward)  # type: ignore[method-assign]
        parameters = inspect.signature(cls.forward).parameters
        named, passes_on = parameters.get("hidden_states"), any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        taken = {name: name in cls._needs_position for name in cls._takes_position if passes_on}
        taken |= {name: x.default is x.empty for name, x in parameters.items() if name in Position._fields}
        cls._takes_position, cls._needs_position = tuple(taken), tuple(name for name in taken if taken[name])
        if named is not None or not passes_on:
            cls._takes_hidden_states = named is not None
            cls._needs_hidden_states = named is not None and named.default is named.empty

    @_recordable
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        grid: GridLike | None = None,
        key_grid: GridLike | None = None,
        key_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Attends from q `[B, Sq, H, D]` to k and v `[B, Sk, Hkv, D]`, and returns `[B, Sq, H, D]`.

        Args:
            grid: where the video lies among the queries. Without one, blocks are runs of tokens.
            key_grid: where it lies among the keys. Defaults to `grid`, with a warning if the keys seem to hold more.
            key_mask: bool `[B, Sk]`, True where a key counts. A row with no key gives 0.
            scale: multiplies the scores. Defaults to `1 / sqrt(D)`.
        """
        if type(self)._attend is Attention._attend:
            raise NotImplementedError(f"{type(self).__name__} must define forward")
        inputs, scale = Inputs(*checked_inputs(q, k, v, key_mask), key_mask), as_scale("scale", scale)
        self._check_inference(inputs)
        grids = as_grids(grid, key_grid, q.shape[1], k.shape[1], inherit=self._uses_grids)
        return nothing_to_attend(inputs).out if inputs.is_empty else self._attend(inputs, grids, scale)

    def _position_keywords(self, position: Position) -> dict[str, int]:
        """Returns the known fields that `forward` names, and refuses the call if one with no default is unknown."""
        named = {name: getattr(position, name) for name in self._takes_position}
        if missing := [name for name in self._needs_position if named[name] is None]:
            raise TypeError(
                f"{type(self).__name__}.forward needs {' and '.join(missing)}, which this call does not tell. Pass "
                "that to the schedule, call vidattn.set_step on a bare transformer, or give the argument a default."
            )
        return {name: value for name, value in named.items() if value is not None}

    def _attend(self, inputs: Inputs, grids: Grids, scale: float | None) -> Tensor:
        """Runs the variant on checked arguments, of which neither q nor k is empty."""
        raise NotImplementedError

    def _check_inference(self, inputs: Inputs) -> None:
        """Refuses inputs that need a gradient, if a setting has none."""

    def _prefers_stock(self, inputs: Inputs, grids: Grids) -> bool:
        """Tells whether the call would run SDPA, as that was timed to be faster. A host may then run its own."""
        return False

    def _type_name(self) -> str:
        """Returns the variant's `type`. The registry imports this module, and puts its `name_of` here."""
        return type(self).__name__

    def _reuses_orders(self) -> bool:
        """Tells whether a call depends on earlier steps of its run."""
        return False
