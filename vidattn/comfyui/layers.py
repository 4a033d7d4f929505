"""Finds the self-attention layers of ComfyUI's models. The arguments of an attention call do not tell them."""

from typing import NamedTuple

from torch import nn

# The names that models give their lists of blocks, in running order.
_BLOCKS = "blocks", "transformer_blocks", "visual_transformer_blocks", "double_blocks", "single_blocks"
_SELF_ATTENTION = "self_attn", "attn1", "self_attention", "attn"


class Layer(NamedTuple):
    """The module that runs the video's self-attention in a block."""

    module: nn.Module
    number: int
    is_block: bool  # The block attends by itself, and only its first call is known to be self-attention.


def numbered_layers(model: nn.Module) -> list[Layer]:
    """Lists the layers in running order. It is empty for a model that keeps its blocks under another name."""
    layers: list[Layer] = []
    for blocks in (getattr(model, name, None) for name in _BLOCKS):
        if isinstance(blocks, nn.ModuleList | nn.ModuleDict):
            layers += [_layer(block, number) for number, block in enumerate(blocks.children(), len(layers))]
    return layers


def control_layers(model: nn.Module) -> list[Layer]:
    """Lists the layers of VACE's control blocks, each with the number of the layer that it feeds."""
    feeds = getattr(model, "vace_layers_mapping", {})
    return [_layer(model.get_submodule(f"vace_blocks.{own}"), fed) for fed, own in feeds.items()]


def check_model(model: nn.Module) -> None:
    """Refuses a model that is known to run its layers in a way that vidattn cannot follow."""
    if any(hasattr(layer.module, "forward_gen") for layer in numbered_layers(model)):
        raise ValueError(
            f"vidattn cannot run Wan Animate 2 ({type(model).__name__}): it attends one frame at a time, each with "
            "other keys. Remove or bypass this node."
        )


def _layer(block: nn.Module, number: int) -> Layer:
    module = next((getattr(block, name) for name in _SELF_ATTENTION if hasattr(block, name)), block)
    return Layer(module, number, module is block)
