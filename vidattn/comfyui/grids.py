"""Finds the video among the tokens of ComfyUI's models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vidattn.core.grid import Grid

Conds = Mapping[str, Any]  # The keywords of a forward, such as its reference latents.
Finder = Callable[[Any, Sequence[int], Conds, int], Grid]  # Takes the model, its latent's shape, and the tokens.


def _patches(shape: Sequence[int], patch: Sequence[int]) -> Grid:
    """Returns the grid of a latent `[B, C, F, H, W]`, which ComfyUI pads to whole patches."""
    return Grid(*(-(-size // each) for size, each in zip(shape[2:], patch, strict=True)))


def _first(patch: Callable[[Any], Sequence[int]]) -> Finder:
    """Returns the finder for a model whose tokens begin with the video."""
    return lambda model, latent, conds, tokens: _patches(latent, patch(model))


def _reference_tokens(model: Any, reference: Any) -> int:
    return 0 if reference is None else _patches(reference.shape, model.patch_size).tokens


def _wan(model: Any, latent: Sequence[int], conds: Conds, tokens: int) -> Grid:
    """Fun Control puts one reference frame first. The other models put their references last."""
    video = _patches(latent, model.patch_size)
    has_reference = model.ref_conv is not None and conds.get("reference_latent") is not None
    return video._replace(start=video.height * video.width if has_reference else 0)


def _scail(model: Any, latent: Sequence[int], conds: Conds, tokens: int) -> Grid:
    """The reference frames come first, and the poses last."""
    return _patches(latent, model.patch_size)._replace(start=_reference_tokens(model, conds.get("reference_latent")))


def _hunyuan(model: Any, latent: Sequence[int], conds: Conds, tokens: int) -> Grid:
    """The video comes last. Until February 2026 the text did, which a flag of the blocks shows."""
    video = _patches(latent, model.patch_size)
    if getattr(model.double_blocks[0], "flipped_img_txt", False):
        return video._replace(start=_reference_tokens(model, conds.get("ref_latent")))
    return video._replace(start=tokens - video.tokens)


def _ltx(model: Any, latent: Sequence[int], conds: Conds, tokens: int) -> Grid:
    """The latent's last frames are the guides. The model may drop some of their tokens."""
    frames, height, width = latent[2:]
    guides = conds.get("keyframe_idxs")
    return Grid(frames - (0 if guides is None else -(-guides.shape[2] // (height * width))), height, width)


# By exact class: a subclass may order its tokens in another way.
FINDERS: dict[str, Finder] = {
    "AnimateWanModel": _wan,
    "AsymmDiTJoint": _first(lambda model: (1, model.patch_size, model.patch_size)),
    "CameraWanModel": _wan,
    "HumoWanModel": _wan,
    "HunyuanVideo": _hunyuan,
    "Kandinsky5": _first(lambda model: model.patch_size),
    "LTXAVModel": _ltx,
    "LTXVModel": _ltx,
    "MiniTrainDIT": _first(lambda model: (model.patch_temporal, model.patch_spatial, model.patch_spatial)),
    "SCAIL2WanModel": _scail,
    "SCAILWanModel": _scail,
    "VaceWanModel": _wan,
    "WanModel": _wan,
    "WanModel_S2V": _wan,
}


def find_grid(model: Any, latent: Sequence[int], conds: Conds, options: Mapping[str, Any], tokens: int) -> Grid | None:
    """Returns the video's grid among a layer's `tokens`, or None if the video cannot be told from the rest.

    Args:
        latent: the shape of the forward's input.
        options: ComfyUI's `transformer_options`, in which some models describe their tokens.
    """
    latent = (conds.get("latent_shapes") or [latent])[0]  # A video with sound comes flattened into one tensor.
    if len(latent) != 5:
        return None
    if (layout := options.get("minimax_h3_layout")) is not None:
        video = _patches(latent, model.patch_size)
        start = tokens - video.tokens
        return video._replace(start=start) if tuple(layout.segments[-1]) == (start, tokens, "video") else None
    if (finder := FINDERS.get(type(model).__name__)) is not None:
        video = finder(model, latent, conds, tokens)
        return video if video.frames > 0 and 0 <= video.start <= tokens - video.tokens else None
    sizes = options.get("grid_sizes", ())  # They do not say where the video starts.
    return Grid(*sizes) if len(sizes) == 3 and Grid(*sizes).tokens == tokens else None


def part_of(video: Grid, first: int, count: int) -> Grid | None:
    """Returns where the video lies among `count` tokens from token `first` on, or None if none of it does."""
    start, stop = max(video.start, first), min(video.start + video.tokens, first + count)
    frame = video.height * video.width
    if stop <= start:
        return None
    if (start - video.start) % frame or (stop - start) % frame:
        return Grid(1, 1, stop - start, start - first)
    return video._replace(frames=(stop - start) // frame, start=start - first)
