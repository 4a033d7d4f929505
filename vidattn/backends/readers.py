"""Rebuilds a step's arguments in each run of a plan, with that run's tensors or addresses in them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from vidattn.core.records import leaves

Buffers = list[Any]  # The real tensors of one run, by number. None stands for one that is not alive.
Reader = Callable[[Sequence[Any]], Any]


class Address(int):
    """Stands in for a tensor of which only the address is read."""

    data_ptr = int.__int__


def address_of(number: int, offset: int) -> str:
    """Returns an expression for `reader`: the address so many bytes into a buffer."""
    return f"buffers[{number}].data_ptr() + {offset}"


def reader(record: Any, read_leaf: Callable[[Any], Reader | str], kinds: tuple[type, ...] = (Tensor,)) -> Reader:
    """Returns a function that rebuilds a record for one run, with each leaf of these kinds read by `read_leaf`.

    That returns a function of the run's buffers, or the source of an expression in `buffers`.
    The function is one compiled expression, as walking the record would take the host as long as a launch does.
    """
    names: dict[str, Any] = {}

    def named(value: Any) -> str:
        names[name := f"x{len(names)}"] = value
        return name

    def expression(x: Any) -> str:
        if isinstance(x, kinds):
            read = read_leaf(x)
            return read if isinstance(read, str) else f"{named(read)}(buffers)"
        if not any(isinstance(leaf, kinds) for leaf in leaves((x,))):
            return named(x)
        items = "".join(f"{expression(item)}, " for item in x)
        return f"{named(type(x))}({items})" if hasattr(x, "_make") else f"({items})"

    return eval(f"lambda buffers: {expression(record)}", names)
