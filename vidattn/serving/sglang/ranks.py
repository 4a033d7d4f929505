"""The engine's ranks, and its own Ulysses exchange around a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.serving.sglang import ENGINE


class Ranks(NamedTuple):
    """The engine's functions."""

    device: Callable[[], torch.device]
    sequence: Callable[[], int]  # These four count the ranks of a kind of parallelism.
    ring: Callable[[], int]
    tensor: Callable[[], int]
    guidance: Callable[[], int]
    all_gather: Callable[..., Tensor]
    to_heads: Callable[..., Any]
    to_tokens: Callable[..., Tensor]
    uneven_to_heads: Callable[..., Tensor]
    uneven_to_tokens: Callable[..., Tensor]


@functools.cache
def ranks() -> Ranks:
    def count(kind: str) -> Any:
        return ENGINE.find(f"distributed.parallel_state.get_{kind}_world_size")

    return Ranks(
        ENGINE.find("distributed.get_local_torch_device"),
        count("sp"),
        count("ring_parallel"),
        count("tp"),
        count("classifier_free_guidance"),
        ENGINE.find("distributed.communication_op.sequence_model_parallel_all_gather", ["dim"]),
        ENGINE.find("layers.usp._usp_input_all_to_all_qkv", ["q", "k", "v"]),
        ENGINE.find("layers.usp._usp_output_all_to_all", ["head_dim"]),
        ENGINE.find("layers.usp._usp_input_all_to_all_varlen", ["seq_lens", "head_dim"]),
        ENGINE.find("layers.usp._usp_output_all_to_all_varlen", ["seq_lens", "head_dim"]),
    )


Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def on_whole_sequence(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attends with all tokens of this rank's heads, given an equal run of the tokens `[B, S, H, D]` on each rank."""
    if ranks().sequence() == 1:
        return attend(q, k, v)
    return ranks().to_tokens(attend(*ranks().to_heads(q, k, v)), head_dim=2)


def on_joined_shards(attend: Attend, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], video: int) -> Tensor:
    """Does the same where each rank holds an equal share of the `video` tokens, and then some of the text."""
    count = len(lengths)
    videos, texts = [video // count] * count, [length - video // count for length in lengths]
    qkv = ranks().uneven_to_heads(torch.cat([q, k, v]), list(lengths), head_dim=2)
    parts = qkv.split([size for pair in zip(videos, texts, strict=True) for size in pair], dim=1)
    parts = attend(*torch.cat(parts[::2] + parts[1::2], dim=1).chunk(3)).split(videos + texts, dim=1)
    out = torch.cat([part for pair in zip(parts[:count], parts[count:], strict=True) for part in pair], dim=1)
    return ranks().uneven_to_tokens(out, list(lengths), head_dim=2)
