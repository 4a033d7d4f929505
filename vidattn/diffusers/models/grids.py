"""Finds where the video lies in a model's tokens, from the arguments of its forward."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vidattn.core.grid import Grid, GridLike

Inputs = Mapping[str, Any]  # The arguments of the model's forward, by name.
FindGrid = Callable[[Any, Inputs], GridLike]  # Takes the model first.

_REFERENCES = threading.local()  # Those of this thread's last forward of Wan VACE.


def patches(axes: str, start: Callable[[Inputs], int] = lambda inputs: 0) -> Callable[[Any, Inputs], Grid]:
    """Returns a function that finds the grid of latents laid out as `axes`, after `start(inputs)` other tokens."""

    def find(model: Any, inputs: Inputs) -> Grid:
        shape = inputs["hidden_states"].shape
        if len(shape) != len(axes):
            raise ValueError(f"hidden_states must have the shape [{', '.join(axes)}], got {list(shape)}")
        patch = model.config.patch_size
        if isinstance(patch, int):
            patch = (model.config.get("patch_size_t") or 1, patch, patch)
        frames, height, width = (shape[axes.index(axis)] // size for axis, size in zip("FHW", patch, strict=True))
        return Grid(frames, height, width, start(inputs))

    return find


def text_tokens(inputs: Inputs) -> int:
    """Counts the text tokens, with those of the second text encoder that EasyAnimate may have."""
    texts = inputs["encoder_hidden_states"], inputs.get("encoder_hidden_states_t5")
    return sum(text.shape[1] for text in texts if text is not None)


def history_tokens(inputs: Inputs) -> int:
    """Counts the tokens of Framepack's three histories, each padded to whole patches of its own size."""
    sizes = {"latents_clean": (1, 2, 2), "latents_history_2x": (2, 4, 4), "latents_history_4x": (4, 8, 8)}
    return sum(
        math.prod(-(-length // size) for length, size in zip(inputs[name].shape[2:], patch, strict=True))
        for name, patch in sizes.items()
        if inputs.get(name) is not None
    )


def wan_animate(model: Any, inputs: Inputs) -> Grid:
    """Finds Wan Animate's video, which follows one frame of the reference image."""
    frames, height, width, _ = patches("BCFHW")(model, inputs)
    return Grid(frames - 1, height, width, height * width)


def wan_vace(model: Any, inputs: Inputs) -> Grid:
    """Finds Wan VACE's video, which follows one frame for each reference image.

    The control latents stack the frames to keep, the frames to generate and a mask. Only a reference has nothing but
    zeros in the last two: the VAE encodes even a blank frame to other values.
    """
    frames, height, width, _ = grid = patches("BCFHW")(model, inputs)
    if (control := inputs.get("control_hidden_states")) is None:
        return grid
    if not (control.is_cuda and torch.cuda.is_current_stream_capturing()):  # A capture follows a run on like inputs.
        blank = ~control[:, model.config.in_channels :].any(dim=(0, 1, 3, 4)).cpu()
        _REFERENCES.count = 0 if blank[:frames].all() else _count_leading(blank) // model.config.patch_size[0]
    references = getattr(_REFERENCES, "count", 0)
    return Grid(frames - references, height, width, references * height * width)


def kandinsky6(model: Any, inputs: Inputs) -> Grid:
    """Finds Kandinsky 6's video. A reference image is a last frame, of a type other than 0."""
    grid = patches("BFHWC")(model, inputs)
    if (types := inputs.get("visual_token_type_ids")) is None:
        return grid
    video = [frame for frame, kind in enumerate(types[0].tolist()) if kind == 0]
    return grid._replace(frames=video[-1] + 1) if video else grid


def _stated_sizes(inputs: Inputs) -> list[int]:
    return [inputs.get(name) or 0 for name in ("num_frames", "height", "width")]


def ltx(model: Any, inputs: Inputs) -> Grid:
    """Finds LTX's video from its sizes, or from its coordinates where a pipeline omits the sizes or gives 1."""
    sizes, tokens = _stated_sizes(inputs), inputs["hidden_states"].shape[1]
    if math.prod(sizes) == tokens:
        return Grid(*sizes)
    if inputs.get("video_coords") is None:
        raise ValueError(f"num_frames, height and width must multiply to the {tokens} tokens, got {sizes}")
    return _video_among_frames(inputs["video_coords"][0].cpu())


def _video_among_frames(coordinates: Tensor) -> Grid:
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


def ltx2(model: Any, inputs: Inputs) -> Grid:
    """Finds LTX-2's video, after any memory frames and before any keyframes and references."""
    if inputs.get("video_self_attention_mask") is not None:
        raise ValueError(
            f"{type(model).__name__} is not supported with video_self_attention_mask, a weight for each pair of "
            "tokens: the variants mask whole keys only. Give the references their full attention strength."
        )
    sizes, coordinates = _stated_sizes(inputs), inputs.get("video_coords")
    patch = model.config.patch_size_t, model.config.patch_size, model.config.patch_size
    stated = Grid(*(-(-length // size) for length, size in zip(sizes, patch, strict=True))) if all(sizes) else None
    if stated is not None and (coordinates is None or coordinates.shape[2] <= stated.tokens):
        return stated
    if coordinates is None:
        raise ValueError(f"num_frames, height and width must be given where video_coords is not, got {sizes}")
    for clip in _clips(coordinates[0].cpu()):
        if stated is None:
            return clip
        if clip.frames >= stated.frames and clip[1:3] == stated[1:3]:
            return stated._replace(start=clip.start)
    raise ValueError(f"video_coords must list a video of the given num_frames, height and width, {sizes}, row by row")


def _clips(coordinates: Tensor) -> Iterator[Grid]:
    """Yields the clip that begins at each frame, those at time 0 first, and otherwise in the order of the tokens.

    `coordinates` is `[3, S, 2]`, the start and end of each token in time, row and column, or `[3, S]`, its middle.
    """
    starts = coordinates[..., 0] if coordinates.ndim == 3 else coordinates
    corners = (starts[1:] == starts[1:, :1]).all(0).nonzero()[:, 0]
    for first in corners[(starts[0, corners] != 0).argsort(stable=True)].tolist():
        clip = _leading_frames("video_coords", starts[:, first:])
        if coordinates.ndim == 3:
            # A keyframe may start later than the video's last frame does, but not at its end.
            times = coordinates[0, first : first + clip.tokens : clip.height * clip.width]
            clip = clip._replace(frames=1 + _count_leading(torch.isclose(times[1:, 0], times[:-1, 1], atol=1e-4)))
        yield clip._replace(start=first)


def minimax_h3(model: Any, inputs: Inputs) -> Grid:
    """Finds MiniMax H3's video: the last run of `video_indices`, after those of keyframes and references."""
    backwards = inputs["video_indices"].cpu().flip(0)
    backwards = backwards[: 1 + _count_leading(backwards.diff() == -1)]
    grid = _leading_frames("position_ids", -inputs["position_ids"].cpu()[backwards].T)
    return grid._replace(start=int(backwards[0]) + 1 - grid.tokens)


def minimax_h3_parts(inputs: Inputs, grid: Grid) -> list[int]:
    """Returns the lengths of the runs of text, pictures and audio that come before MiniMax H3's video."""
    kinds = torch.zeros(len(inputs["position_ids"]), dtype=torch.long)
    for kind, name in enumerate(("video_indices", "audio_indices"), 1):
        kinds[inputs[name].cpu()] = kind
    return kinds[: grid.start].unique_consecutive(return_counts=True)[1].tolist()


def cosmos3(model: Any, inputs: Inputs) -> Grid:
    """Finds Cosmos 3's video: the last vision item, after any control videos. The text is not among the queries."""
    grid = Grid(*inputs["vision_token_shapes"][-1])
    positions = inputs["vision_sequence_indexes"][-grid.tokens :].cpu()
    if not (positions.diff() == 1).all():
        raise ValueError("vision_sequence_indexes must keep the tokens of the last video together and in order")
    return grid._replace(start=int(positions[0]) - int(inputs["und_len"]))


def _leading_frames(name: str, coordinates: Tensor) -> Grid:
    """Finds the frames of one size that start `[3, S]` (time, row, column), for as long as time runs forward."""
    width = 1 + _count_leading(coordinates[2].diff() > 0)
    height = 1 + _count_leading(coordinates[1, ::width].diff() > 0)
    count = coordinates.shape[1] // (height * width)
    times, rows, columns = coordinates[:, : count * height * width].reshape(3, count, height, width)
    whole = (times == times[:, :1, :1]) & (rows == rows[:1, :, :1]) & (columns == columns[:1, :1])
    frames = min(_count_leading(whole.flatten(1).all(1)), 1 + _count_leading(times[:, 0, 0].diff() > 0))
    if frames == 0:
        raise ValueError(f"{name} must list the video in whole frames, each row by row, for it to be found")
    return Grid(frames, height, width)


def _count_leading(flags: Tensor) -> int:
    """Counts the flags that are True before the first that is False."""
    return int(flags.cumprod(0).sum())
