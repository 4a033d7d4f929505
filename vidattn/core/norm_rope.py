"""The norm and the RoPE that a model applies to q or k, as the kernel for both takes them."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    """An RMSNorm, or with a bias a LayerNorm. It covers one head or all of them, as its weight's length says."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class Rope(NamedTuple):
    """The angles by which pairs of channels turn. Tokens and channels that have none stay as they are."""

    cos: Tensor  # [B or 1 or none, tokens, H or 1, pairs]
    sin: Tensor
    split: bool = False  # Pair i is channels i and i + pairs, and not 2i and 2i + 1.
    at_end: bool = False  # The angles are those of the last tokens, and not of the first.
    second: tuple[Tensor, Tensor] | None = None  # cos and sin for each pair's second channel, if it has its own
