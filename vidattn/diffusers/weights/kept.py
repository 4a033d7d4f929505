"""What a model keeps of its variants' weights, whichever config is applied, and after `remove`.

It lies in plain attributes of the model and its layers, which copies and pickles take along and `state_dict` does not.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vidattn.config.build import Sizes
from vidattn.config.types import Config, Rule
from vidattn.diffusers.weights.values import Values, is_sharded, tensors_of
from vidattn.diffusers.weights.variants import dtype_of

_SLOTS, _LINEAGE = "_vidattn_slots", "_vidattn_lineage"
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_CASTS = torch.float32, torch.float16, torch.bfloat16, *_FP8
_LARGE = 2**24  # bytes. A model's unused weights leave the GPU if they take more.


class Holder(NamedTuple):
    """A variant that holds tensors, and what it was built from."""

    variant: nn.Module
    rule: Rule
    sizes: Sizes
    shapes: dict[str, torch.Size]
    held: frozenset[str]  # the paths of the tensors that no later variant has taken over


@dataclass(frozen=True)
class Slot:
    """The weights of one variant in one layer. Each config's variant of that type takes them over in turn.

    Attributes:
        holders: the variants that have them, the latest first. An earlier one stays only for the tensors that a later
            one did not take, as a changed key gave them another shape or first value.
        loaded: values from a file, which no variant has taken yet.
        has_values: they were loaded or have changed, and so are not what a new variant would start with.
        extremes: each tensor's least and largest value when it was last looked at, by which a change is seen.
        dtype: the layer's, when they were last in use.
    """

    kind: str
    holders: tuple[Holder, ...] = ()
    loaded: dict[str, Tensor] = field(default_factory=dict)
    name: str | None = None  # in the config that is applied, if that uses them
    has_values: bool = False
    extremes: Sequence[tuple[float, ...] | None] = ()
    dtype: torch.dtype | None = None

    def read(self, name: str, values: Values) -> dict[str, Tensor]:
        """Returns copies of the true values, or refuses. The path of a tensor that was displaced gets a `~`."""
        result = dict(self.loaded)
        superseded = set(self.loaded)
        for holder in self.holders:
            paths, superseded = holder.held - superseded, superseded - holder.held
            own = values.read(name, holder.variant, holder.shapes) if paths else {}
            for path in sorted(paths):
                result[next(x for n in itertools.count() if (x := path + "~" * n) not in result)] = own[path]
        return result


@dataclass(frozen=True)
class Lineage:
    """Where a model's weights come from."""

    config: Config | None = None  # that they were trained under, or loaded with
    base: str | None = None  # an id of the stock weights before any training
    name: str | None = None  # that it had in a pipeline
    is_as_loaded: bool = False  # They have not changed since they were loaded.
    saves: frozenset[tuple[str, str]] = frozenset()  # the files that it has loaded or written: their id, and its name


def slots_of(layer: nn.Module) -> list[Slot]:
    """Returns a layer's slots: those in use in the order of their rules, and then the others."""
    return vars(layer).get(_SLOTS, [])


def lineage_of(model: nn.Module) -> Lineage:
    return vars(model).get(_LINEAGE, Lineage())


def keep_slots(layer: nn.Module, slots: list[Slot]) -> None:
    if slots:
        vars(layer)[_SLOTS] = slots


def keep_lineage(model: nn.Module, lineage: Lineage) -> None:
    vars(model)[_LINEAGE] = lineage


def values_of(model: nn.Module, layers: Sequence[nn.Module]) -> Values:
    """Returns access to the tensors of a model and of its layers' slots."""
    kept = [holder.variant for layer in layers for slot in slots_of(layer) for holder in slot.holders]
    return Values([model, *kept] if kept else [])


def extremes_of(variant: nn.Module, values: Values) -> list[tuple[float, ...] | None]:
    """Returns what nearly any training changes, and no move between devices does."""
    tensors = [values.local(x.float() if x.dtype in _FP8 else x) for x in tensors_of(variant).values()]
    return [None if x is None or not x.numel() else (x.amin().item(), x.amax().item()) for x in tensors]


def has_changed(before: Slot, after: Slot) -> bool:
    """Tells whether a slot's values differ by more than a cast."""

    def is_cast(old: tuple[float, ...] | None, new: tuple[float, ...] | None) -> bool:
        return old == new or (old is not None and any(new == (*torch.tensor(old).to(x).tolist(),) for x in _CASTS))

    return len(before.extremes) != len(after.extremes) or not all(map(is_cast, before.extremes, after.extremes))


def looked_at(layer: nn.Module, values: Values) -> list[Slot]:
    """Returns a layer's slots, with what has happened to those in use since the last look."""
    result = []
    for slot in slots_of(layer):
        if slot.name is not None:
            now = replace(slot, extremes=extremes_of(slot.holders[0].variant, values), dtype=dtype_of(layer))
            slot = replace(now, has_values=slot.has_values or has_changed(slot, now))
        result.append(slot)
    return result


def named(slots: Sequence[Slot]) -> dict[str, Slot]:
    """Returns a layer's slots by their names in a file. Those not in use take the next free numbers of their type."""
    result = {slot.name: slot for slot in slots if slot.name is not None}
    for slot in slots:
        if slot.name is None:
            result[next(x for n in itertools.count() if (x := f"{slot.kind}_{n}") not in result)] = slot
    return result


def move(x: Tensor, device: torch.device | None, dtype: torch.dtype | None = None) -> None:
    """Moves a tensor and its gradient as `Module.to` does, so that an optimizer still has them."""
    for each in (x, x.grad if x.is_leaf else None):
        if each is not None:
            each.data = each.data.to(device, dtype if each.is_floating_point() else None)


def _tensors(slots: Sequence[Slot]) -> Iterator[Tensor]:
    return (x for slot in slots for holder in slot.holders for x in tensors_of(holder.variant).values())


def move_unused_to_cpu(model: nn.Module, layers: Sequence[nn.Module]) -> None:
    """Frees the GPU of large weights that the config does not use, unless an optimizer has a gradient to apply."""
    slots = [slot for layer in layers for slot in slots_of(layer)]
    unused = [x for x in _tensors([slot for slot in slots if slot.name is None]) if x.device.type != "cpu"]
    if sum(x.nbytes for x in unused) > _LARGE and all(not x.is_leaf or x.grad is None for x in unused):
        values = values_of(model, layers)
        for x in unused:
            if values.is_in_place(x) and not is_sharded(x) and x not in values.offloaded:
                move(x, torch.device("cpu"))
