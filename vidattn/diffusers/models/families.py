"""The supported models, one row each: where the self-attention layers are, and where the video lies in their tokens."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import nn

from vidattn.core.checks import as_count
from vidattn.core.grid import Grid
from vidattn.diffusers.models import grids, timesteps
from vidattn.diffusers.models.grids import FindGrid, patches
from vidattn.diffusers.models.layers import unwrapped
from vidattn.diffusers.models.quirks import NO_QUIRKS, Quirks
from vidattn.diffusers.models.timesteps import Convention

FindLayers = Callable[[Any], Iterable[nn.Module]]


@dataclass(frozen=True)
class Family:
    """Where a model's self-attention is, and where the video lies in its tokens.

    `layers` gives the self-attention modules in running order. `grid` runs once for each forward.
    `extra_layers` gives further modules, each after the number of the layer whose rules it obeys.
    `context_parts` gives the lengths of the context's parts, for a variant with `split_context`.
    """

    layers: FindLayers
    grid: FindGrid
    quirks: Quirks = NO_QUIRKS
    extra_layers: Callable[[Any], Iterable[tuple[int, nn.Module]]] = lambda model: ()
    timestep: Convention = timesteps.USUAL
    context_parts: Callable[[grids.Inputs, Grid], list[int]] | None = None


def each(attention: str, *block_lists: str) -> FindLayers:
    """Returns a function that finds the module at the path `attention` in each block of the named lists."""
    path = attention.split(".")
    return lambda model: [reduce(_child, path, block) for name in block_lists for block in getattr(model, name)]


def _child(module: nn.Module, name: str) -> nn.Module:
    """Returns the submodule `name` of a module, which may be inside a wrapper."""
    return getattr(next((inner for inner in module.modules() if hasattr(inner, name)), module), name)


def _control_blocks(model: Any) -> Iterable[tuple[int, nn.Module]]:
    """Pairs the self-attention of each VACE control block with the number of the layer that it feeds."""
    return zip(sorted(model.config.vace_layers), each("attn1", "vace_blocks")(model), strict=True)


_WAN = each("attn1", "blocks")
_ATTN = each("attn", "transformer_blocks")
_ATTN1 = each("attn1", "transformer_blocks")
_TWO_STREAMS = each("attn", "transformer_blocks", "single_transformer_blocks")
_KANDINSKY = each("self_attention", "visual_transformer_blocks")

# Diffusers' classes go by their name, and those of `register_model` by their module and name.
FAMILIES: dict[str, Family] = {
    "AllegroTransformer3DModel": Family(_ATTN1, patches("BCFHW"), Quirks(additive_mask=True)),
    "AnyFlowTransformer3DModel": Family(_WAN, patches("BFCHW")),
    "ChronoEditTransformer3DModel": Family(_WAN, patches("BCFHW")),
    "CogVideoXTransformer3DModel": Family(_ATTN1, patches("BFCHW", grids.text_tokens)),
    "ConsisIDTransformer3DModel": Family(_ATTN1, patches("BFCHW", grids.text_tokens)),
    "Cosmos3OmniTransformer": Family(
        each("self_attn", "layers"), grids.cosmos3, Quirks(causal_text=True), timestep=timesteps.COSMOS_3
    ),
    "CosmosTransformer3DModel": Family(_ATTN1, patches("BCFHW"), timestep=timesteps.COSMOS),
    "EasyAnimateTransformer3DModel": Family(_ATTN1, patches("BCFHW", grids.text_tokens)),
    "HeliosTransformer3DModel": Family(_WAN, patches("BCFHW"), Quirks(video_last=True)),
    "HunyuanVideo15Transformer3DModel": Family(_ATTN, patches("BCFHW"), Quirks(square_mask=True)),
    "HunyuanVideoFramepackTransformer3DModel": Family(_TWO_STREAMS, patches("BCFHW", grids.history_tokens)),
    "HunyuanVideoTransformer3DModel": Family(_TWO_STREAMS, patches("BCFHW")),
    "Kandinsky5Transformer3DModel": Family(_KANDINSKY, patches("BFHWC"), Quirks(nabla=True)),
    "Kandinsky6Transformer3DModel": Family(
        each("video_dec_block.self_attention", "visual_transformer_blocks"), grids.kandinsky6
    ),
    "KandinskyS2VTransformer3DModel": Family(_KANDINSKY, patches("BFHWC"), Quirks(video_last=True)),
    "LTX2VideoTransformer3DModel": Family(_ATTN1, grids.ltx2, Quirks(skipped_by="perturbation_mask")),
    "LTXVideoTransformer3DModel": Family(_ATTN1, grids.ltx),
    "MiniMaxH3Transformer3DModel": Family(
        _ATTN, grids.minimax_h3, timestep=timesteps.MINIMAX_H3, context_parts=grids.minimax_h3_parts
    ),
    "MochiTransformer3DModel": Family(_ATTN1, patches("BCFHW"), Quirks(by_sample=True)),
    "MotifVideoTransformer3DModel": Family(_TWO_STREAMS, patches("BCFHW")),
    "PAN2Transformer3DModel": Family(_ATTN, patches("BCFHW")),
    "SkyReelsV2Transformer3DModel": Family(
        _WAN, patches("BCFHW"), Quirks(causal_frames="num_frame_per_block"), timestep=timesteps.SKYREELS
    ),
    "WanAnimateTransformer3DModel": Family(_WAN, grids.wan_animate),
    "WanTransformer3DModel": Family(_WAN, patches("BCFHW")),
    "WanVACETransformer3DModel": Family(_WAN, grids.wan_vace, extra_layers=_control_blocks),
}

_LINEAR = "it uses linear attention, which has no table of scores to make sparse"
_FLEX = "its self-attention runs under a flex mask of its own, which the variants cannot honour"

REFUSED: dict[str, str] = {
    "AnyFlowFARTransformer3DModel": _FLEX,
    "Kandinsky6SRTransformer3DModel": _FLEX,
    "LatteTransformer3DModel": "it attends over space and over time in separate layers, never over the whole video",
    "SanaVideoTransformer3DModel": _LINEAR,
    "SanaWMLTX2RefinerTransformer3DModel": "it attends to a cache of keys, and its arguments do not give the grid",
    "SanaWMTransformer3DModel": _LINEAR,
    "WanAnimate2Transformer3DModel": _FLEX,
}


def register_model(
    model_class: type[nn.Module], *, layers: FindLayers, grid: FindGrid, kv_cache: bool = False, sink_frames: int = 0
) -> None:
    """Lets `apply` take a transformer class and its subclasses. It replaces what was known of that class.

    Args:
        model_class: the transformer's class.
        layers: `layers(model)` gives the self-attention modules in running order. Each must call
            `scaled_dot_product_attention`: in its `forward`, or in its `processor` if it has one, as diffusers' do.
        grid: `grid(model, inputs)` gives the `Grid` of the video among those layers' tokens. It runs before each
            forward, and `inputs` maps the names of the forward's arguments to their values.
        kv_cache: whether the keys hold whole earlier frames before the queries' own.
        sink_frames: so many of the cache's first frames are context, which every query sees.
    """
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise TypeError(f"model_class must be a subclass of torch.nn.Module, got {model_class!r}")
    for name, function in (("layers", layers), ("grid", grid)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {function!r}")
    if not isinstance(kv_cache, bool):
        raise TypeError(f"kv_cache must be True or False, got {kv_cache!r}")
    if sink_frames != 0 and not kv_cache:
        raise ValueError("sink_frames counts cached frames, so it needs kv_cache=True")
    quirks = Quirks(kv_cache=kv_cache, sink_frames=0 if sink_frames == 0 else as_count("sink_frames", sink_frames))
    FAMILIES[_full_name(model_class)] = Family(layers, grid, quirks, timestep=timesteps.UNKNOWN)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _key_of(model: object) -> str | None:
    """Finds the model's key in FAMILIES or REFUSED. Subclasses count, such as those that FSDP makes."""
    for cls in type(model).__mro__:
        if _full_name(cls) in FAMILIES:
            return _full_name(cls)
        if cls.__module__.startswith("diffusers.") and (cls.__name__ in FAMILIES or cls.__name__ in REFUSED):
            return cls.__name__
    return None


def attention_layers(model: nn.Module) -> list[tuple[int, nn.Module]]:
    """Returns the self-attention layers and then any extra ones, each after the number whose rules it obeys."""
    name, family = type(model).__name__, FAMILIES[family_of(model)]
    numbered = list(family.layers(model))
    layers = [(n, unwrapped(layer, name)) for n, layer in (*enumerate(numbered), *family.extra_layers(model))]
    if not numbered or len({layer for _, layer in layers}) < len(layers):
        raise ValueError(f"the layers of {name} must be at least one module, none of them listed twice")
    return layers


def is_transformer(model: object) -> bool:
    """Tells whether the model is of a class that is supported, or refused by name."""
    return _key_of(model) is not None


def family_of(model: nn.Module) -> str:
    """Returns the model's key in FAMILIES, or refuses the model."""
    if (key := _key_of(model)) is None:
        raise ValueError(
            f"{type(model).__name__} is not supported. The supported models are: {', '.join(FAMILIES)}. "
            "vidattn.register_model adds another."
        )
    if key in REFUSED:
        raise ValueError(f"{type(model).__name__} is not supported: {REFUSED[key]}.")
    return key
