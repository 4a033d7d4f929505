"""What a config does where the kernels cannot be built. It is settled before the first step, for all the steps."""

import sys
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from vidattn.backends import readiness
from vidattn.schedule import Choice, LayerSchedule
from vidattn.variants.base import Attention
from vidattn.variants.cluster import Cluster
from vidattn.variants.dense import Dense

_DENSE = Dense()


def may_launch(layers: Sequence[LayerSchedule]) -> bool:
    """Tells whether any rule needs the kernels. If none does, Triton need not even be tried."""
    return any(_launches(module) for layer in layers for module in layer.modules())


def check_at_apply(layers: Sequence[LayerSchedule], device: torch.device | None) -> None:
    """Refuses a config that would be refused for the shortest video and for the longest."""
    if device is not None and all(_needing_kernels(layers, tokens, device) for tokens in (1, sys.maxsize)):
        readiness.check(device)


def runnable(
    choices: tuple[Choice, ...], layers: Sequence[LayerSchedule], tokens: int, device: torch.device
) -> tuple[Choice, ...]:
    """Returns the choices of a forward, or raises if any step of a video of this size would need the kernels."""
    if (fault := readiness.fault(device)) is None:
        return choices
    if _needing_kernels(layers, tokens, device):
        readiness.check(device)
    if any(_gives_way(variant, device) for variant in _at_any_step(layers, tokens)):
        warnings.warn(f"{fault} So `cluster` is left out, and the video takes as long as stock.", stacklevel=1)
    return tuple(choice.mapped(lambda x: _DENSE if _gives_way(x, device) else x) for choice in choices)


def _gives_way(variant: nn.Module, device: torch.device) -> bool:
    """On a GPU that is too old there is nothing to mend, so `cluster` yields to the attention that it approximates."""
    return type(variant) is Cluster and readiness.is_old_gpu(device)


def _needing_kernels(layers: Sequence[LayerSchedule], tokens: int, device: torch.device) -> bool:
    variants = (variant for variant in _at_any_step(layers, tokens) if not _gives_way(variant, device))
    return any(_launches(module) for variant in variants for module in variant.modules())


def _at_any_step(layers: Sequence[LayerSchedule], tokens: int) -> Iterator[nn.Module]:
    for layer in layers:
        for rule, name in zip(layer.rules, layer.names, strict=True):
            if rule.holds_for(tokens, tokens):
                yield getattr(layer, name)
                if rule.steps is None:
                    break


def _launches(module: nn.Module) -> bool:
    """Tells whether a module is sure to launch a kernel. A variant of the user's own may be plain PyTorch."""
    if isinstance(module, Dense):
        return module.precision == "8bit"
    return any(
        base is not Attention and base.__module__.startswith("vidattn.variants.") for base in type(module).__mro__
    )
