"""Builds the variants of a model's layers: in each layer's sizes, mode, device and dtype."""

from collections.abc import Sequence

import torch
from torch import nn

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


def device_of(layer: nn.Module) -> torch.device | None:
    """Returns the device for a layer's variants. Offloaded weights may rest on another than the layer computes on."""
    weight = next(layer.parameters(), None)
    return onload_device(layer) or (None if weight is None or weight.is_meta else weight.device)


def dtype_of(layer: nn.Module) -> torch.dtype | None:
    """Returns the dtype for a layer's variants, which do not follow it into 8 bits or fewer."""
    weight = next(layer.parameters(), None)
    return weight.dtype if weight is not None and weight.is_floating_point() and weight.element_size() > 1 else None


def variants_for(layer: nn.Module, rules: Sequence[Rule]) -> LayerSchedule:
    """Builds the variants of a layer's rules."""
    return LayerSchedule(rules, sizes_of(layer)).train(layer.training).to(device_of(layer), dtype_of(layer))
