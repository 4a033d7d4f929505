"""Builds the variants of a model's layers: in each layer's sizes, mode, device and dtype, with the weights they had."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn

from vidattn.config.build import Sizes
from vidattn.config.types import Rule
from vidattn.diffusers.internals import onload_device
from vidattn.schedule import LayerSchedule

# What attention layers call these.
_QUERY_PROJECTIONS = "to_q", "to_query", "q_proj", "q", "wq", "to_qkv", "qkv"
_HEADS = "heads", "num_heads", "num_attention_heads", "n_heads"


def sizes_of(layer: nn.Module) -> Sizes:
    """Returns those of `dim`, `heads` and `head_dim` that can be read off an attention layer."""
    heads = next((count for name in _HEADS if isinstance(count := getattr(layer, name, None), int)), None)
    sizes = {"heads": heads, "head_dim": getattr(layer, "head_dim", None)}
    for name in _QUERY_PROJECTIONS:
        if (width := getattr(getattr(layer, name, None), "out_features", None)) is not None:
            sizes["dim"] = getattr(layer, name).in_features
            if heads and not name.endswith("qkv"):
                sizes["head_dim"] = width // heads
            break
    return {name: size for name, size in sizes.items() if isinstance(size, int)}


def variants_for(layer: nn.Module, rules: Sequence[Rule]) -> LayerSchedule:
    """Builds the variants of a layer's rules."""
    variants = LayerSchedule(rules, sizes_of(layer)).train(layer.training)
    # Offloaded weights rest on another device and quantised ones have 8 bits or fewer: a variant follows neither.
    if (weight := next(layer.parameters(), None)) is None:
        return variants
    if (device := onload_device(layer)) is not None:
        variants.to(device)
    elif not weight.is_meta:
        variants.to(weight.device)
    if weight.is_floating_point() and weight.element_size() > 1:
        variants.to(weight.dtype)
    return variants


def keep_weights(pairs: Sequence[tuple[LayerSchedule, LayerSchedule]]) -> None:
    """Gives the new variants of each pair the tensors of the old ones that they succeed, so an optimizer goes on too.

    A tensor is not kept if the new keys would have started it at another value or shape, as a new `gain` would.
    """
    unchanged: dict[object, set[str]] = {}
    for old, new in pairs:
        for before, after in _successions(old, new):
            if not getattr(new, new.names[after]).state_dict():
                continue
            if (key := (id(old.rules[before]), id(new.rules[after]), *new.sizes.items())) not in unchanged:
                unchanged[key] = _same_at_start(old.rules[before], new.rules[after], new.sizes)
            _hand_over(getattr(old, old.names[before]), getattr(new, new.names[after]), unchanged[key])


def _successions(old: LayerSchedule, new: LayerSchedule) -> list[tuple[int, int]]:
    """Pairs the positions of rules of one type: those with the same selectors, then the rest in the order written."""
    free, waiting, pairs = list(range(len(old.rules)))[::-1], list(range(len(new.rules)))[::-1], []
    for likeness in (attrgetter("type", "steps", "tokens", "transformer"), attrgetter("type")):
        for after in list(waiting):
            before = next((n for n in free if likeness(old.rules[n]) == likeness(new.rules[after])), None)
            if before is not None:
                pairs.append((before, after))
                free.remove(before)
                waiting.remove(after)
    return pairs


def _hand_over(old: nn.Module, new: nn.Module, paths: set[str]) -> None:
    """Puts the old variant's tensors at `paths` into the new one. A linear layer goes whole, with any offload hooks."""
    for path, tensor in old.state_dict(keep_vars=True).items():
        if path in paths:
            owner, _, attribute = path.rpartition(".")
            before, after = old.get_submodule(owner), new.get_submodule(owner)
            names = {f"{owner}.{name}" for each in (before, after) for name in each.state_dict()}
            if type(before) is type(after) is nn.Linear and names <= paths:
                new.set_submodule(owner, before)
            else:
                setattr(after, attribute, tensor)


def _same_at_start(old: Rule, new: Rule, sizes: Sizes) -> set[str]:
    """Names the tensors that two rules' variants start alike, given the same random numbers."""

    def start(rule: Rule) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            return {path: x for path, x in rule.build(sizes).state_dict().items() if isinstance(x, Tensor)}

    before, after = start(old), start(new)
    return {path for path in before.keys() & after.keys() if torch.equal(before[path].cpu(), after[path].cpu())}
