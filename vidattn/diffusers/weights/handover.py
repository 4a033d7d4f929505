"""Gives a new config's variants their weights: the tensors that the model has kept, and the values in a checkpoint.

Planning changes only the new variants, so an `apply` that fails leaves the model as it was.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from vidattn.config.saved import Checkpoint, check_fit, kind_of
from vidattn.config.types import Rule
from vidattn.diffusers.models.families import FAMILIES, family_of
from vidattn.diffusers.weights.kept import Holder, Slot, extremes_of, keep_slots, move, named
from vidattn.diffusers.weights.values import Values, is_sharded, tensors_of, write
from vidattn.diffusers.weights.variants import device_of, dtype_of
from vidattn.schedule import LayerSchedule

_SELECTORS = attrgetter("steps", "tokens", "pairs", "transformer")


class Handover:
    """The change of one transformer's weights.

    Args:
        find: opens the checkpoint, if there is one. It is called only if values are needed.
        overwrites: the checkpoint was asked for, so it must serve every variant, and comes before the values in memory.
    """

    def __init__(
        self, model: nn.Module, values: Values, find: Callable[[], Checkpoint | None], overwrites: bool
    ) -> None:
        self.model, self.values, self.find, self.overwrites = model, values, find, overwrites
        self.slots: dict[nn.Module, list[Slot]] = {}
        self.checkpoint: Checkpoint | None = None
        self.new: list[nn.Module] = []  # the variants that start untrained
        self._used: set[tuple[int, str]] = set()  # the checkpoint's variants that were loaded
        self._changes: list[Callable[[], None]] = []
        self._same: dict[object, set[str]] = {}

    def open_checkpoint(self) -> None:
        """Makes the plan keep all of the checkpoint's weights, even if no variant needs any."""
        self.checkpoint = self.find()

    def plan(self, layers: Sequence[nn.Module], slots: Sequence[list[Slot]], new: Sequence[LayerSchedule]) -> None:
        """Fills the `new` variants of the layers, which have these `slots` now."""
        for number, (layer, own, schedule) in enumerate(zip(layers, slots, new, strict=True)):
            holders = _holders(schedule)
            matches = _matches(holders, own)
            filled = [self._fill(number, layer, *each, matches.get(each[0]), own) for each in holders.items()]
            unused = [replace(slot, name=None) for slot in own if all(slot is not x for x in matches.values())]
            self.slots[layer] = [*filled, *unused]
        if self.checkpoint is not None:
            self.checkpoint.check_layers(len(layers))
            for (number, name), stored in self.checkpoint.variants.items():
                if (number, name) not in self._used:
                    self._keep_unused(layers[number], name, {path: each.read() for path, each in stored.items()})

    def commit(self) -> None:
        """Makes the planned changes to the model."""
        for change in self._changes:
            change()
        for layer, slots in self.slots.items():
            keep_slots(layer, [self._noted(slot) for slot in slots])

    def _noted(self, slot: Slot) -> Slot:
        return slot if slot.name is None else replace(slot, extremes=extremes_of(slot.holders[0].variant, self.values))

    def _fill(
        self, number: int, layer: nn.Module, name: str, new: Holder, match: Slot | None, others: list[Slot]
    ) -> Slot:
        """Gives one new variant the tensors of its slot, and any values that are to be loaded. Returns the slot."""
        slot, fresh = match or Slot(kind_of(name)), tensors_of(new.variant)
        loaded = self._values_for(number, name, new, slot, others)
        for path in fresh.keys() & loaded.keys():
            check_fit(f"layer {number} has kept {name}.{path}", loaded[path], fresh[path])
        holders, waiting = [new], set(fresh)
        for old in slot.holders:
            paths = self._same_at_start(old, new) & waiting & old.held
            self._hand_over(name, old, new, paths, set(loaded), slot.name is not None and old is slot.holders[0])
            waiting -= paths
            if held := old.held - paths:
                holders.append(old._replace(held=held))
        for path, x in tensors_of(new.variant).items():
            if path in loaded:
                self._changes.append(partial(write, x, loaded[path]))
            is_back = slot.name is None and x is not fresh.get(path) and x not in self.values.offloaded
            if is_back and self.values.is_in_place(x) and not is_sharded(x):
                dtype = dtype_of(layer) if dtype_of(layer) != slot.dtype else None  # The model was cast meanwhile.
                self._changes.append(partial(move, x, device_of(layer), dtype))
        if waiting - loaded.keys():
            self.new.append(new.variant)
        spare = {path: x for path, x in loaded.items() if path not in fresh}
        return Slot(slot.kind, tuple(holders), spare, name, slot.has_values or bool(loaded), dtype=dtype_of(layer))

    def _values_for(self, number: int, name: str, new: Holder, slot: Slot, others: list[Slot]) -> dict[str, Tensor]:
        """Returns the values to load into a variant: those in memory, or else those in the checkpoint."""
        if not self.overwrites:
            if slot.has_values:
                return slot.loaded
            # A further rule of one type, as for a warm-up, starts from the trained one.
            trained = next((x for x in others if x.kind == slot.kind and x.has_values), None)
            if trained is not None and not slot.holders:
                paths = trained.loaded.keys() | {x for old in trained.holders for x in self._same_at_start(old, new)}
                return {path: x for path, x in trained.read(trained.name or name, self.values).items() if path in paths}
            self.open_checkpoint()
        if self.checkpoint is None:
            return {}
        if (stored := self.checkpoint.name_for(number, name, new.variant)) is not None:
            self._used.add((number, stored))
            values = self.checkpoint.read(number, stored, tensors_of(new.variant))
            self._check_split(self.checkpoint, number, stored, new.variant)
            return values
        if self.overwrites:
            raise self.checkpoint.lack_error(number, name, new.shapes)
        return {}

    def _check_split(self, checkpoint: Checkpoint, number: int, stored: str, variant: nn.Module) -> None:
        """Refuses FastVideo's gates for a context in parts, unless the config says how that context is tiled."""
        if getattr(variant, "split_context", False) is not None or not FAMILIES[family_of(self.model)].context_parts:
            return
        names = [each.name for each in checkpoint.variants[number, stored].values()]
        if checkpoint.save is None and not any(".variants." in name for name in names):
            raise ValueError(
                f"{checkpoint.where} has gates under FastVideo's names, and FastVideo starts a new tile at each part "
                "of this model's context. Set split_context: true, or false for gates that were trained without that."
            )

    def _keep_unused(self, layer: nn.Module, name: str, loaded: dict[str, Tensor]) -> None:
        """Keeps the values of a stored variant that the config has no use for."""
        slots, old = self.slots[layer], named(self.slots[layer]).get(name)
        if old is None or (old.name is not None and self.overwrites):
            slots.append(Slot(kind_of(name), loaded=loaded, has_values=True))
        elif old.name is None and (self.overwrites or not old.has_values):
            self.slots[layer] = [replace(x, loaded=loaded, has_values=True) if x is old else x for x in slots]

    def _hand_over(
        self, name: str, old: Holder, new: Holder, paths: set[str], loaded: set[str], is_in_use: bool
    ) -> None:
        """Puts the old variant's tensors at `paths` into the new one, but for those that could not be `loaded` into.

        A part of the variant goes whole, with the adapters, hooks and shards that other code has given it.
        """
        tensors = tensors_of(old.variant)
        if changed := [x for x in paths & loaded if x not in tensors or tensors[x].shape != old.shapes[x]]:
            raise ValueError(f"other code has renamed or sharded the variants' {name}.{min(changed)}: load before that")
        paths = {path for path in paths if path not in loaded or self.values.is_in_place(tensors[path])}
        for part, module in old.variant.named_children():
            before, after = ({x for x in each.shapes if x.startswith(f"{part}.")} for each in (old, new))
            if before and before == after and before <= paths and _is_rebuilt_alike(old, new, part):
                setattr(new.variant, part, module if is_in_use else self._with_model_s_adapters(module))
                paths -= before
        for path in paths:
            owner, _, attribute = path.rpartition(".")
            x = tensors.get(path)
            if x is not None and is_sharded(x):
                raise ValueError(f"{name}.{path} is sharded, and cannot pass to a new variant: apply before sharding")
            if x is not None and self.values.is_in_place(x) and tensors.keys() == old.shapes.keys():
                setattr(new.variant.get_submodule(owner), attribute, x)
            else:
                write(tensors_of(new.variant)[path], self.values.read(name, old.variant, old.shapes)[path])

    def _with_model_s_adapters(self, part: Any) -> nn.Module:
        """Returns a part that was aside, after what PEFT has since done to the model's adapters."""
        if not hasattr(part, "base_layer"):
            return part
        if not getattr(self.model, "peft_config", None):  # They were unloaded.
            return part.base_layer
        other: Any = next((module for module in self.model.modules() if hasattr(module, "base_layer")), part)
        if other.disable_adapters != part.disable_adapters:
            self._changes.append(partial(part.enable_adapters, not other.disable_adapters))
        if other.active_adapters != part.active_adapters:
            self._changes.append(partial(part.set_adapter, other.active_adapters))
        return part

    def _same_at_start(self, old: Holder, new: Holder) -> set[str]:
        """Names the tensors that two rules' variants start alike, or at random in the same shape."""
        if (key := (id(old.rule), id(new.rule), *old.sizes.items(), *new.sizes.items())) not in self._same:
            before, after = _at_start(old), _at_start(new)
            both = {x for x in before.keys() & after.keys() if before[x].shape == after[x].shape}
            differing = {x for x in both if not torch.equal(before[x].cpu(), after[x].cpu())}
            again = _at_start(new) if differing else {}  # A generator other than PyTorch's is not forked.
            self._same[key] = both - {x for x in differing if torch.equal(again[x].cpu(), after[x].cpu())}
        return self._same[key]


def _is_rebuilt_alike(old: Holder, new: Holder, part: str) -> bool:
    """Tells whether the old part can stand for the new one. Any but a linear layer may hold a key that has changed."""
    return type(getattr(new.variant, part)) is nn.Linear or repr(old.rule.attention) == repr(new.rule.attention)


def _at_start(holder: Holder) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return tensors_of(holder.rule.build(holder.sizes))


def _holders(schedule: LayerSchedule) -> dict[str, Holder]:
    """Returns a layer's variants that have tensors, by name, in the order in which their rules were written."""
    result = {}
    for name, rule in zip(schedule.names[::-1], schedule.rules[::-1], strict=True):
        variant = getattr(schedule, name)
        if shapes := {path: x.shape for path, x in tensors_of(variant).items()}:
            result[name] = Holder(variant, rule, schedule.sizes, shapes, frozenset(shapes))
    return result


def _matches(holders: dict[str, Holder], slots: list[Slot]) -> dict[str, Slot]:
    """Pairs variants with slots of their type: those whose rules have the same selectors, then the rest in order."""

    def same_selectors(slot: Slot, rule: Rule) -> bool:
        return bool(slot.holders) and _SELECTORS(slot.holders[0].rule) == _SELECTORS(rule)

    matches: dict[str, Slot] = {}
    for fits in (same_selectors, lambda slot, rule: True):
        for name, holder in holders.items():
            free = (x for x in slots if x.kind == kind_of(name) and all(x is not taken for taken in matches.values()))
            if name not in matches and (slot := next((x for x in free if fits(x, holder.rule)), None)) is not None:
                matches[name] = slot
    return matches
