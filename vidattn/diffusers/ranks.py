"""Attention under diffusers' `enable_parallelism`, whose hooks split the tokens among the ranks and join the output.

Diffusers' own exchange is left out: its backward pass recomputes dense attention, whatever ran forward.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vidattn.core.grid import Grid
from vidattn.core.position import Position
from vidattn.diffusers import internals
from vidattn.diffusers.models.families import FAMILIES
from vidattn.parallel.agreement import CallSignature, agree, check_signatures
from vidattn.parallel.api import parallel_attention
from vidattn.parallel.exchange import Route, even_shares, exchange
from vidattn.parallel.ring_variants import check_ring
from vidattn.schedule import Choice
from vidattn.variants.registry import name_of

# Their plans split the video and the text separately, so each rank holds a run of the one, then a run of the other.
_TEXT_SPLIT_APART = ("PAN2Transformer3DModel",)


class ContextParallel(NamedTuple):
    """The process groups of a model, and how its tokens are split. `group` holds the ranks of both kinds."""

    ulysses: dist.ProcessGroup | None
    ring: dist.ProcessGroup | None
    group: dist.ProcessGroup
    video_last: bool
    text_apart: bool


def context_parallel_of(model: Any, family: str, variants: Iterable[Any]) -> ContextParallel | None:
    """Returns the model's context parallelism, or None. Refuses a model or a variant that cannot run with it.

    It also mends diffusers' plan for LTX-Video, and so must run before the model's own hook splits the inputs.
    """
    if (config := internals.context_parallel_config(model)) is None:
        return None
    quirks = FAMILIES[family].quirks
    if not internals.has_context_parallel_plan(model) or quirks.causal_text or quirks.causal_frames or quirks.kv_cache:
        raise NotImplementedError(
            f"{type(model).__name__} is not supported with context parallelism: diffusers has no plan for splitting "
            "its tokens, and under a cp_plan of your own vidattn cannot tell which of them a rank holds."
        )
    if family == "LTX2VideoTransformer3DModel" and not internals.split_hook(model.cross_attn_rope, "cross_attn_rope"):
        raise NotImplementedError(
            f"{type(model).__name__} is not supported with context parallelism: diffusers' plan splits the video, "
            "but not its positions in the attention between audio and video. Use one process."
        )
    internals.check_exchange_can_be_left_out(model)
    *meshes, flattened = internals.meshes(config)
    ulysses, ring = (mesh.get_group() if mesh.size() > 1 else None for mesh in meshes)
    for variant in variants:
        if variant._takes_hidden_states:
            raise NotImplementedError(
                f"{name_of(variant)} does not run with context parallelism: it takes the layer's input, of which "
                "each rank holds a part. Use one process."
            )
        if ring is not None:
            check_ring(variant)
    if family == "LTXVideoTransformer3DModel":
        _mend_ltx(model)
    return ContextParallel(ulysses, ring, flattened.get_group(), quirks.video_last, family in _TEXT_SPLIT_APART)


def _mend_ltx(model: Any) -> None:
    """Leaves LTX-Video's text whole on each rank, as Wan's is, and splits the timesteps if each token has one.

    Diffusers' plan splits the text and its mask, but its attention joins only the text, and fails on the mask.
    """
    hook = internals.split_hook(model, "")
    if hook is None or "encoder_hidden_states" not in hook.metadata:
        return
    tokens = hook.metadata["hidden_states"]
    hook.metadata = {"hidden_states": tokens, "timestep": dataclasses.replace(tokens, expected_dims=2)}
    hook.fn_ref.pre_forward = functools.partial(_split_ltx_inputs, hook.fn_ref.pre_forward)
    for block in model.transformer_blocks:
        block.attn2.processor = internals.local_copy(block.attn2.processor)


def _split_ltx_inputs(split: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls diffusers' hook, with timesteps `[B, 1]` as `[B]`, which it does not try to split."""
    if "timestep" in kwargs and kwargs["timestep"].shape[1:] == (1,):
        kwargs["timestep"] = kwargs["timestep"][:, 0]
    return split(model, *args, **kwargs)


@torch.compiler.disable
def context_parallel_attention(
    parallel: ContextParallel,
    choice: Choice,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Grid,
    key_mask: Tensor | None,
    scale: float | None,
    position: Position,
) -> Tensor:
    """Runs a layer's variant across the ranks, on this rank's q, k, v `[B, S, H, D]` and key mask.

    `grid` is that of the whole sequence. With `video_last`, its start is found here from the ranks' lengths.
    """
    options: dict[str, Any] = {"ulysses": parallel.ulysses, "ring": parallel.ring, "key_mask": key_mask, "scale": scale}
    options |= {"layer_index": position.layer, "step": position.step, "steps": position.steps}
    if parallel.video_last:
        grid = grid._replace(start=sum(_lengths(q, grid, parallel.group)) - grid.tokens)
    length = grid.start + grid.tokens
    length = length if choice.is_settled_from(length) else sum(_lengths(q, grid, parallel.group))
    variant: Any = choice.variant(length, length)
    if not parallel.text_apart:
        return parallel_attention(variant, q, k, v, grid=grid, **options)
    if key_mask is not None:
        raise ValueError("attention_mask must be None where the ranks split the text apart from the video")

    # With all the text on the last rank, the ranks hold runs of the sequence again.
    group, lengths = parallel.group, _lengths(q, grid, parallel.group)
    videos = even_shares(grid.tokens, group.size())
    texts = [length - video for length, video in zip(lengths, videos, strict=True)]
    video, nothing = videos[group.rank()], [0] * group.size()
    route = Route([*nothing[1:], texts[group.rank()]], texts if group.rank() == group.size() - 1 else nothing)

    def move_text(tensors: list[Tensor], route: Route) -> list[Tensor]:
        moved = exchange([x[:, video:].transpose(0, 1) for x in tensors], [route] * len(tensors), group)
        return [torch.cat([x[:, :video], text.transpose(0, 1)], 1) for x, text in zip(tensors, moved, strict=True)]

    out = parallel_attention(variant, *move_text([q, k, v], route), grid=grid, **options)
    return move_text([out], route.reversed())[0]


def _lengths(q: Tensor, grid: Grid, group: dist.ProcessGroup) -> list[int]:
    shared = {"the batch size, heads and dtype": str((q.shape[0], *q.shape[2:], q.dtype)), "grid": str(grid[:3])}
    signatures = agree(CallSignature(q.shape[1], shared=shared), [group], q)
    check_signatures(signatures)
    return [signature.queries for signature in signatures]
