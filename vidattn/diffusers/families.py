"""The supported models, one row each: where the self-attention layers are, and where the video lies in their tokens."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from vidattn.grid import Grid

Inputs = Mapping[str, Any]  # The arguments of the model's forward, by name.
FindLayers = Callable[[nn.Module], list[nn.Module]]
FindGrid = Callable[[Any, Inputs], Grid]  # Takes the model's config first.


@dataclass(frozen=True)
class Family:
    """`layers` gives the self-attention modules in running order. `grid` runs once for each forward."""

    layers: FindLayers
    grid: FindGrid


def each(attention: str, *block_lists: str) -> FindLayers:
    """The module named `attention` in each block of the named lists."""
    return lambda model: [getattr(block, attention) for name in block_lists for block in getattr(model, name)]


def patches(axes: str, *, after: str | None = None) -> FindGrid:
    """The patches of latents laid out as `axes`, which follow the tokens of the input named by `after`."""

    def find(config: Any, inputs: Inputs) -> Grid:
        shape = inputs["hidden_states"].shape
        if len(shape) != len(axes):
            raise ValueError(f"hidden_states must have the shape [{', '.join(axes)}], got {list(shape)}")
        patch = config.patch_size
        if isinstance(patch, int):
            patch = (config.get("patch_size_t") or 1, patch, patch)
        frames, height, width = (shape[axes.index(axis)] // size for axis, size in zip("FHW", patch, strict=True))
        return Grid(frames, height, width, inputs[after].shape[1] if after else 0)

    return find


def stated_or_coordinates(config: Any, inputs: Inputs) -> Grid:
    """For flat tokens. Pipelines that pass coordinates leave the sizes out, or set them to 1."""
    sizes = [inputs.get(name) or 0 for name in ("num_frames", "height", "width")]
    tokens = inputs["hidden_states"].shape[1]
    if math.prod(sizes) == tokens:
        return Grid(*sizes)
    if inputs.get("video_coords") is None:
        raise ValueError(f"num_frames, height and width must multiply to the {tokens} tokens, got {sizes}")
    return _from_coordinates(inputs["video_coords"][0].cpu())


def _from_coordinates(coordinates: Tensor) -> Grid:
    """Finds the video among whole frames of `[3, S]` (time, row, column). Conditions come before or after it."""
    rows, columns = coordinates[1].unique(), coordinates[2].unique()
    height, width = len(rows), len(columns)
    frames = coordinates.unflatten(1, (-1, height, width)) if coordinates.shape[1] % (height * width) == 0 else None
    if frames is None or not (
        (frames[0] == frames[0, :, :1, :1]).all()
        and (frames[1] == rows[:, None]).all()
        and (frames[2] == columns).all()
    ):
        raise ValueError("video_coords must list whole frames of one size, each row by row, for the video to be found")
    times = frames[0, :, 0, 0].tolist()
    starts = [n for n, time in enumerate(times) if n == 0 or time == 0 or time <= times[n - 1]]
    # The video starts at time 0 and runs forward. Where an overlap with an earlier window does too, it is shorter.
    first, end = max(pairwise([*starts, len(times)]), key=lambda run: (times[run[0]] == 0, run[1] - run[0]))
    return Grid(end - first, height, width, first * height * width)


FAMILIES: dict[str, Family] = {
    "CogVideoXTransformer3DModel": Family(
        each("attn1", "transformer_blocks"), patches("BFCHW", after="encoder_hidden_states")
    ),
    "HunyuanVideoTransformer3DModel": Family(
        each("attn", "transformer_blocks", "single_transformer_blocks"), patches("BCFHW")
    ),
    "LTXVideoTransformer3DModel": Family(each("attn1", "transformer_blocks"), stated_or_coordinates),
    "MochiTransformer3DModel": Family(each("attn1", "transformer_blocks"), patches("BCFHW")),
    "WanTransformer3DModel": Family(each("attn1", "blocks"), patches("BCFHW")),
}


def family_of(model: nn.Module) -> str:
    """The model's key in FAMILIES. Subclasses count, such as those that FSDP makes."""
    for cls in type(model).__mro__:
        if cls.__name__ in FAMILIES and cls.__module__.startswith("diffusers."):
            return cls.__name__
    raise ValueError(f"{type(model).__name__} is not supported. The supported models are: {', '.join(FAMILIES)}.")
