"""Finds an attention layer within its wrappers, and its processor."""

from typing import Any

from torch import nn

from vidattn.core.torch_internals import WRAPPED_MODULES


def processor_of(layer: nn.Module) -> Any:
    return vars(layer).get("processor", layer._modules.get("processor"))


def has_processor(layer: nn.Module) -> bool:
    return callable(processor_of(layer))


def unwrapped(layer: object, model: str) -> nn.Module:
    """Returns the attention layer itself, where `layer` may be a wrapper around it."""
    if not isinstance(layer, nn.Module):
        raise TypeError(f"the layers of {model} must be modules, got {type(layer).__name__}")
    holders = [module for module in layer.modules() if has_processor(module)]
    if holders and (holders[0] is layer or len(holders) == 1):
        return holders[0]
    if holders or isinstance(layer, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        raise TypeError(f"the layers of {model} must be attention layers, not containers, got {type(layer).__name__}")
    inner = next((layer._modules[name] for name in WRAPPED_MODULES if name in layer._modules), None)
    return layer if inner is None else unwrapped(inner, model)
