"""The engine's transformers: their video self-attention, and where the video lies in a forward."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.core.grid import Grid
from vidattn.serving.host import Declined, Video
from vidattn.serving.sglang.ranks import ranks

Arguments = Mapping[str, Any]  # of a forward, by name


class Family(NamedTuple):
    blocks: tuple[str, ...]  # The model's lists of blocks, in running order.
    attention: str  # The path of the self-attention within a block.
    video: Callable[[Any, Arguments, Any], Video]  # of the model, its arguments and the request
    latents: str = "hidden_states"
    is_packed: bool = False  # It attends by functions of its own module, and not by `USPAttention`.
    projection: str | None = None  # The block's method that takes the self-attention's input.
    # Its name in diffusers, by which rules and saved weights go, given the engine's name and the server's arguments.
    transformer: Callable[[str, Any], str] = lambda component, server_args: component


def _patches(model: Any, arguments: Arguments, shards: int = 1) -> Grid:
    """Returns the grid of latents that are one of so many `shards` of the frames."""
    sizes = zip(arguments["hidden_states"].shape[2:], model.patch_size, strict=True)
    frames, height, width = (size // patch for size, patch in sizes)
    return Grid(frames * shards, height, width)


def _wan(model: Any, arguments: Arguments, request: Any) -> Video:
    """The model pads and splits the tokens itself, unless the request has split the frames."""
    grid = _patches(model, arguments, 1 if getattr(request, "enable_sequence_shard", False) else ranks().sequence())
    return Video(grid, grid.tokens)


def _hunyuan(model: Any, arguments: Arguments, request: Any) -> Video:
    return Video(_patches(model, arguments, ranks().sequence()))


def _hunyuan_15(model: Any, arguments: Arguments, request: Any) -> Video:
    return Video(_patches(model, arguments))


def _ltx_2(model: Any, arguments: Arguments, request: Any) -> Video:
    """Each rank has as many frames. A mask hides those that were added to make that so."""
    frames, height, width = arguments["num_frames"], arguments["height"], arguments["width"]
    if arguments["hidden_states"].shape[1] != frames * height * width or arguments.get("video_memory_prefix_len"):
        raise Declined("their video comes with other tokens")
    tokens = frames * height * width * ranks().sequence()
    if (mask := arguments.get("video_self_attention_mask")) is not None:
        tokens = _unpadded(mask, height * width)
    return Video(Grid(tokens // (height * width), height, width), tokens)


def _unpadded(mask: Tensor, frame: int) -> int:
    """Counts the tokens of all ranks that a mask keeps. It must hide the same last frames in every sample."""
    if mask.ndim == 2 and mask.dtype == torch.bool:
        whole = (ranks().all_gather(mask.contiguous(), dim=1) if ranks().sequence() > 1 else mask).cpu()
        kept = int(whole[0].sum())
        if kept and kept % frame == 0 and whole[:, :kept].all() and not whole[:, kept:].any():
            return kept
    raise Declined("their mask hides more than padding")


def _minimax_h3(model: Any, arguments: Arguments, request: Any) -> Video:
    """Text, references and audio come first, then the video that is generated, and then padding."""
    packing = arguments["packed_seq_params"]
    bounds, spans = (packing.get(key) if isinstance(packing, Mapping) else None for key in _PACKING)
    if not bounds or not spans:
        raise Declined("they do not tell where their video lies")
    grid = Grid(*spans[-1]["latent_shape"])._replace(start=spans[-1]["start"])
    if len(bounds) > 3 or grid.start + grid.tokens != bounds[1]:
        raise Declined("they pack more than one sequence")
    return Video(grid, bounds[1])


_PACKING = "cu_seqlens_q_host", "video_spans"


def _ltx_2_name(component: str, server_args: Any) -> str:
    """Where memory allows, the engine loads the transformer a second time for the second stage."""
    return "transformer"


def _minimax_h3_name(component: str, server_args: Any) -> str:
    """The model for references is the second one, or the only one if the server was given its folder."""
    folder = Path(server_args.model_subfolder or server_args.model_path).name
    return "transformer_ref" if component == "transformer_2" or folder.lower() == "ref2va" else component


# By exact name, as the engine's subclasses have other tokens or a KV cache.
FAMILIES = {
    "WanTransformer3DModel": Family(("blocks",), "attn1", _wan, projection="_project_qkv"),
    "HunyuanVideoTransformer3DModel": Family(("double_blocks", "single_blocks"), "attn", _hunyuan),
    "HunyuanVideo15Transformer3DModel": Family(("double_blocks",), "attn", _hunyuan_15),
    "LTX2VideoTransformer3DModel": Family(("transformer_blocks",), "attn1.attn", _ltx_2, transformer=_ltx_2_name),
    "MiniMaxH3DiTModel": Family(
        ("blocks",), "attn", _minimax_h3, latents="x", is_packed=True, transformer=_minimax_h3_name
    ),
}
