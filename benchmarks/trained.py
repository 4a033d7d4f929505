"""Whole calls of vsa, sla, nabla and the tools of `vidattn.blocks`, beside cuDNN, bsa and the publishers' code.

python -m benchmarks.trained [wan] [kandinsky]

Inputs are random and in bf16, and the sparsity is 0.9. Every row includes its choice of blocks, and vsa's its gate. On
random inputs nabla's default keeps nine tiles in ten, so its rows take a threshold of 0.1. The publishers' rows need
fastvideo-kernel installed, and TurboDiffusion's folder `turbodiffusion` on the path.

FlexAttention has tiles of 64 that were set and not tuned, as its default tiles and its autotuning fail on torch 2.11.
"""

import contextlib
import importlib.util
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.nn import functional as F

import vidattn
from benchmarks import timing
from vidattn import Grid, blocks

Call = Callable[[Tensor, Tensor, Tensor], Tensor]
SPARSITY, NABLA_THRESHOLD = 0.9, 0.1
WAN = Grid(21, 45, 80), 40, 128
KANDINSKY = Grid(61, 32, 48), 28, 64  # Kandinsky 5 Lite: ten seconds at 512x768


def bsa_from_tools(q: Tensor, k: Tensor, v: Tensor, grid: Grid) -> Tensor:
    queries, keys = blocks.orders(q, k, grid=grid)
    keep = blocks.top_k(blocks.means(q, queries) @ blocks.means(k, keys).mT, queries, keys, sparsity=SPARSITY)
    return blocks.attention(q, k, v, keep, queries, keys)


def own_calls(grid: Grid, q: Tensor) -> dict[str, Call]:
    heads, size = q.shape[2:]
    configs = {
        "vsa": {"dim": heads * size, "heads": heads, "head_dim": size},
        "sla": {"head_dim": size},
    }
    calls: dict[str, Call] = {
        "bsa": partial(vidattn.build({"type": "bsa", "sparsity": SPARSITY}), grid=grid),
        "bsa from the tools": partial(bsa_from_tools, grid=grid),
    }
    for name, keys in configs.items():
        extra = {"hidden_states": q.flatten(2)} if name == "vsa" else {}
        calls[name] = partial(vidattn.build({"type": name, "sparsity": SPARSITY, **keys}).to(q), grid=grid, **extra)
    return calls


def tile_tokens(grid: Grid, chunk: tuple[int, int, int], device: torch.device) -> Tensor:
    """Returns [tiles, slots]: each tile's tokens, and then -1."""
    tokens = torch.arange(grid.tokens, device=device).view(grid[:3])
    tiles = [
        tile for slab in tokens.split(chunk[0]) for rows in slab.split(chunk[1], 1) for tile in rows.split(chunk[2], 2)
    ]
    return torch.stack([F.pad(tile.flatten(), (0, math.prod(chunk) - tile.numel()), value=-1) for tile in tiles])


def fastvideo(grid: Grid, gate: nn.Module, hidden_states: Tensor) -> Call:
    from fastvideo_kernel import video_sparse_attn

    tokens = tile_tokens(grid, (4, 4, 4), hidden_states.device)
    sizes, slots = (tokens >= 0).sum(1), tokens.flatten().argsort()[-grid.tokens :]
    count = math.ceil((1 - SPARSITY) * len(tokens))

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tensors = (x.transpose(1, 2) for x in (q, k, v, gate(hidden_states).view_as(q)))
        *qkv, gates = (
            x.new_zeros((*x.shape[:2], tokens.numel(), x.shape[3])).index_copy_(2, slots, x) for x in tensors
        )
        return video_sparse_attn(*qkv, sizes, sizes, count, (4, 4, 4), gates).transpose(1, 2)[:, slots]

    return call


def kandinsky(grid: Grid, device: torch.device) -> Call:
    """Takes the tokens as already tiled, which the model does once for all its layers."""
    from diffusers import Kandinsky5T2VPipeline
    from diffusers.models.attention_dispatch import dispatch_attention_fn
    from diffusers.models.transformers.transformer_kandinsky import nablaT_v2

    window = Kandinsky5T2VPipeline.fast_sta_nabla(grid.frames, grid.height // 8, grid.width // 8, 11, 3, 3, device)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return dispatch_attention_fn(q, k, v, nablaT_v2(q, k, window, NABLA_THRESHOLD), backend="flex")

    return torch.compile(call)


def flex_tiles_of_64() -> contextlib.AbstractContextManager[Any]:
    """Gives FlexAttention tiles that divide NABLA's blocks. On Hopper its default ones do not, and fail to compile."""
    from torch._inductor.choices import InductorChoices as Choices

    def with_tiles(configs: Callable[..., list[Any]], *sides: str) -> Callable[..., list[Any]]:
        return lambda *arguments: [replace(configs(*arguments)[0], num_warps=4, **dict.fromkeys(sides, 64))]

    return mock.patch.multiple(
        Choices,
        get_flex_attention_fwd_configs=with_tiles(Choices.get_flex_attention_fwd_configs, "block_m", "block_n"),
        get_flex_attention_bwd_configs=with_tiles(Choices.get_flex_attention_bwd_configs, "block_n1", "block_m2"),
    )


def publishers_calls(grid: Grid, q: Tensor) -> dict[str, Call]:
    calls, dim = {}, q.shape[2] * q.shape[3]
    if importlib.util.find_spec("fastvideo_kernel"):
        calls["FastVideo's vsa"] = fastvideo(grid, nn.Linear(dim, dim).to(q), q.flatten(2))
    if importlib.util.find_spec("SLA"):
        layer = importlib.import_module("SLA").SparseLinearAttention(q.shape[3], 1 - SPARSITY, BLKQ=128, BLKK=64)
        calls["TurboDiffusion's sla"] = layer.to(q.device)
    return calls


def at_wan_size() -> None:
    grid, heads, size = WAN
    tensors = timing.random_inputs(grid.tokens, heads, size)
    calls = {"cuDNN": timing.sdpa} | own_calls(grid, tensors[0]) | publishers_calls(grid, tensors[0])
    timing.compare("trained", timing.label(grid[:3], heads, size), calls, tensors)


def at_kandinsky_size() -> None:
    torch._functorch.config.donated_buffer = False  # Timing one backward pass many times needs its saved tensors kept.
    grid, heads, size = KANDINSKY
    tensors = timing.random_inputs(grid.tokens, heads, size)
    ours = partial(vidattn.build({"type": "nabla", "cdf_threshold": NABLA_THRESHOLD}), grid=grid)
    calls = {"cuDNN": timing.sdpa, "nabla": ours, "Kandinsky's nabla": kandinsky(grid, tensors[0].device)}
    with flex_tiles_of_64():
        timing.compare("trained", timing.label(grid[:3], heads, size), calls, tensors)


if __name__ == "__main__":
    timing.run_parts(__doc__, {"wan": at_wan_size, "kandinsky": at_kandinsky_size})
