"""One transformer's weights over an `apply` or a `remove`."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vidattn.config.errors import ConfigError, excerpt
from vidattn.config.saved import WEIGHTS, Checkpoint, digest, weights_beside
from vidattn.config.types import Config
from vidattn.diffusers import internals
from vidattn.diffusers.weights.checkpoints import Location
from vidattn.diffusers.weights.files import Files, config_needed_error
from vidattn.diffusers.weights.handover import Handover
from vidattn.diffusers.weights.kept import (
    Lineage,
    has_changed,
    keep_lineage,
    lineage_of,
    looked_at,
    slots_of,
    values_of,
)
from vidattn.diffusers.weights.values import stock_sample, tensors_of
from vidattn.schedule import LayerSchedule
from vidattn.variants.registry import name_of


class Weights:
    """Looks at what a transformer has kept, plans a change, and then commits it.

    Args:
        applied: the config that it has now.
    """

    def __init__(self, files: Files, applied: Config | None) -> None:
        self.files, self.lineage = files, lineage_of(files.model)
        self.values = values_of(files.model, files.layers)
        self.slots = [looked_at(layer, self.values) for layer in files.layers]
        before = (slot for layer in files.layers for slot in slots_of(layer))
        after = (slot for slots in self.slots for slot in slots)
        if applied is not None and any(map(has_changed, before, after)):
            self.lineage = replace(self.lineage, config=applied, is_as_loaded=False)
        self.handover = Handover(self.files.model, self.values, lambda: None, overwrites=False)

    def trained_config(self) -> Config | None:
        """Returns the config of the weights in memory, or else that in the files. Refuses weights that have none."""
        if self.lineage.config is not None:
            return self.lineage.config
        found = self.files.trained_config(None)
        if found is None and (slot := next((x for own in self.slots for x in own if x.loaded), None)):
            raise config_needed_error(f"this {type(self.files.model).__name__}", slot.kind, list(slot.loaded))
        return found

    def plan(self, config: Config, variants: Sequence[LayerSchedule], weights: Location | None, is_saved: bool) -> None:
        """Fills the new `variants` of a config. If that `is_saved`, the weights in its folder are loaded with it."""
        needs_weights = any(map(tensors_of, variants))
        path = config.file.with_name(WEIGHTS) if is_saved and config.file else None
        # Weights that are just as another save had them do not go with this one's config.
        if self.lineage.is_as_loaded and config.weights_id not in (None, *(each for each, _ in self.lineage.saves)):
            path = path or weights_beside(config)
        overwrites = weights is not None or (path is not None and (needs_weights or path.exists()))

        @functools.cache
        def find() -> Checkpoint | None:
            if weights is not None:
                return self.files.given(weights)
            return self.files.saved(path) if path and overwrites else self.files.found(config)

        self.handover = Handover(self.files.model, self.values, find, overwrites)
        has_values = any(slot.has_values for slots in self.slots for slot in slots)
        if overwrites or (not has_values and weights_beside(config)):
            self.handover.open_checkpoint()
        self.handover.plan(self.files.layers, self.slots, variants)
        checkpoint = self.handover.checkpoint
        if weights is not None and checkpoint and not checkpoint.variants and checkpoint.save is None:
            raise ValueError(f"{checkpoint.where} has nothing to load: it holds no variant's weights")
        if config.weights_id and self.handover.new and not has_values and not (checkpoint and checkpoint.variants):
            raise ValueError(
                f"{excerpt(str(config.file or 'this config'))} was saved with weights, but no {WEIGHTS} lies beside "
                "it. Pass them as weights=, or delete its weights_id to start anew."
            )
        # Weights from elsewhere than the config were paired with it by the caller.
        if checkpoint and checkpoint.save and (weights is None or _lies_in(checkpoint.save.folder, config)):
            checkpoint.check_pair(config)
        self._note_lineage(config, checkpoint if checkpoint and checkpoint.variants else None, is_saved)

    def _note_lineage(self, config: Config, loaded: Checkpoint | None, is_saved: bool) -> None:
        trained, base, saves = self.lineage.config, self.lineage.base, self.lineage.saves
        has_values = any(slot.name and slot.has_values for slots in self.handover.slots.values() for slot in slots)
        has_slots = any(self.handover.slots.values())
        replaces = loaded is not None and (self.handover.overwrites or trained is None)
        if is_saved or replaces or trained is None:
            trained = config if is_saved or has_values else None
        if loaded is not None and loaded.save is not None:
            saves, base = saves | {loaded.save[:2]}, (loaded.save.base if replaces else None) or base
            with contextlib.suppress(ConfigError):  # The weights may have come without their config.
                trained = self.files.config_in(loaded.save.folder) if replaces else trained
        if base is None and has_slots:
            values = stock_sample(self.files.model, self.files.layers).values
            base = None if values is None else digest({"": values})
        name = (self.files.name if has_slots else None) or self.lineage.name
        self.lineage = Lineage(trained, base, name, self.lineage.is_as_loaded or replaces, saves)

    def plan_removal(self) -> None:
        """Sets all weights aside."""
        for layer, slots in zip(self.files.layers, self.slots, strict=True):
            self.handover.slots[layer] = [replace(slot, name=None) for slot in slots]

    def commit(self) -> None:
        self.handover.commit()
        if self.lineage != Lineage():
            keep_lineage(self.files.model, self.lineage)
        in_use = {
            layer: [x for slot in slots if slot.name for x in tensors_of(slot.holders[0].variant).values()]
            for layer, slots in self.handover.slots.items()
        }
        if any(in_use.values()):
            internals.join_offload_groups(self.files.model, in_use)


def _lies_in(folder: Path, config: Config) -> bool:
    return config.file is not None and config.file.parent == folder.absolute()


def warn_of_new_weights(changes: Sequence[Weights]) -> None:
    """Warns if a built-in variant has parameters that were neither loaded nor kept."""
    variants = (variant for change in changes for variant in change.handover.new)
    if names := {name_of(variant) for variant in variants if type(variant).__module__.startswith("vidattn.")}:
        warnings.warn(
            f"the new parameters of {' and '.join(sorted(names))} start at zero, for training. To run a checkpoint "
            "that was trained with them, pass it as weights=.",
            stacklevel=3,
        )
