"""Answers the calls of the engine's attention layers. Each function here wraps the one that it gets as `own`.

A call is taken before the engine exchanges its tokens. Some of the engine's paths never reach a back end, as with
padding, and others give it a few heads or a rank's queries at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vidattn.serving.host import Declined, Forward, current_forward
from vidattn.serving.sglang import ENGINE
from vidattn.serving.sglang.ranks import on_joined_shards, on_whole_sequence, ranks

NUMBER = "_vidattn_layer"  # The attribute that marks a video self-attention layer.

Own = Callable[..., Any]


def _serves(forward: Forward, layer: Any, backend: Any, tokens: int) -> bool:
    if backend.is_sparse:
        raise Declined(f"they have a sparse back end, {backend.name.lower()}")
    return forward.variant(getattr(layer, NUMBER), tokens) is not None


def _attention(forward: Forward, layer: Any, impl: Any, tokens: int) -> Callable[..., Tensor]:
    """Returns a layer's attention over the whole sequence."""

    def stock(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return impl.forward(q, k, v, None)

    number = getattr(layer, NUMBER)
    return functools.partial(forward.attend, number, tokens=tokens, scale=layer.softmax_scale, stock=stock)


def _or_own(serve: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a hook of a function that answers a call in a forward of ours, or returns `NotImplemented`."""

    @torch.compiler.disable
    def uncompiled(own: Own, /, *args: Any, **kwargs: Any) -> Any:
        if (forward := current_forward()) is not None:
            try:
                if (out := serve(forward, *args, **kwargs)) is not NotImplemented:
                    return out
            except Declined as why:
                forward.host.leave("some calls", why)
        return own(*args, **kwargs)

    def hook(own: Own, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(layer, NUMBER):  # Compiled code keeps such a layer in its graph.
            return own(layer, *args, **kwargs)
        return uncompiled(own, layer, *args, **kwargs)

    return hook


@_or_own
def attend(forward: Forward, layer: Any, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> Any:
    """`USPAttention.forward`."""
    count, video = ranks().sequence(), forward.video
    lengths, padding = options.pop("seq_lens", None), options.pop("attn_mask_meta", None) or {}
    if video.tokens is not None:  # The forward has read the mask.
        options.pop("attn_mask", None)
    if count == 1:  # These only say how the ranks share the tokens.
        options.pop("num_replicated_suffix", None)
        options.pop("skip_sequence_parallel_override", None)
    if unknown := [name for name, value in options.items() if isinstance(value, Tensor) or value]:
        raise Declined(f"they have the argument {' and '.join(sorted(unknown))}")
    total = sum(lengths) if lengths else count * q.shape[1]
    is_plain = not others and q.shape[1] == k.shape[1] and (not lengths or len(lengths) == count)
    if not is_plain or (padding and padding.get("pad_end") != total):
        raise Declined("they do not hold one sequence with any padding at its end")
    tokens = video.tokens or padding.get("pad_start", total)
    if not video.grid.tokens <= tokens <= total:
        raise Declined("they do not hold the video")
    if not _serves(forward, layer, layer.backend, tokens):
        return NotImplemented
    attention = _attention(forward, layer, layer.attn_impl, tokens)
    if lengths and count > 1:
        return on_joined_shards(attention, q, k, v, lengths, video.grid.tokens)
    return on_whole_sequence(attention, q, k, v)


@_or_own
def skip_shortcut(forward: Forward, layer: Any, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`USPAttention.forward_qk_filled`, whose caller turns to `forward` if it gets None."""
    tokens = forward.video.tokens
    return None if tokens is None or _serves(forward, layer, layer.backend, tokens) else NotImplemented


@functools.cache
def hook_packed_attention() -> None:
    """Hooks MiniMax H3's own attention. Its module is imported only by a server that loads it."""
    module = ENGINE.find(name := "models.dits.minimax_h3")
    bind = ENGINE.find(f"{name}._minimax_h3_bind_attention_backend", ["attention", "dtype"])

    def serves(forward: Forward, layer: Any, q: Tensor) -> bool:
        bind(layer, q.dtype)
        return _serves(forward, layer, layer._attention_backend_enum, forward.video.tokens or 0)

    def core(forward: Forward, layer: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if not serves(forward, layer, q):
            return NotImplemented
        attention = _attention(forward, layer, layer._attention_impl, forward.video.tokens or 0)
        return on_whole_sequence(attention, q[None], k[None], v[None])[0]

    def shortcut(forward: Forward, layer: Any, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        return None if serves(forward, layer, q) else NotImplemented

    hooks: dict[str, Own] = {"attention_core_impl": core, "qknorm_rope_pipelined_attention": shortcut}
    for function, hook in hooks.items():
        own = ENGINE.find(f"{name}._minimax_h3_{function}", ["attention", "q", "k", "v"])
        setattr(module, f"_minimax_h3_{function}", functools.partial(_or_own(hook), own))
