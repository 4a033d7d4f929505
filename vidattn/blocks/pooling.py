"""The mean of each block."""

from torch import Tensor

from vidattn.blocks.order import Order, check_order
from vidattn.core.checks import DTYPES, MAX_HEAD_SIZE, check_tensor
from vidattn.ops.pooling import OrderedTokens, block_means


def means(x: Tensor, order: Order) -> Tensor:
    """Averages x [B, S, H or Hk, D] over each block, and returns fp32 [B, H, blocks, D]. It is differentiable.

    Masked keys do not count, and a block with no other gives 0. Grouped heads are repeated to q's H, so that
    `means(q, query_order) @ means(k, key_order).mT` scores every pair of blocks.
    """
    check_tensor("x", x, "[B, S, H, D]")
    check_order("order", order, x)
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be float16, bfloat16 or float32, got {x.dtype}")
    if not 1 <= x.shape[3] <= MAX_HEAD_SIZE:
        raise ValueError(f"x must have a head size from 1 to {MAX_HEAD_SIZE}, got {x.shape[3]}")
    if x.shape[2] == 0 or order._heads % x.shape[2] != 0:
        raise ValueError(f"x must have a number of heads that divides q's {order._heads}, got {x.shape[2]}")
    if x.numel() == 0:
        return x.float().reshape(x.shape[0], order._heads, order.blocks, x.shape[3])
    return means_and_sizes((x, order))[0][0]


def means_and_sizes(*pairs: tuple[Tensor, Order]) -> list[tuple[Tensor, Tensor]]:
    """Returns the `means` of up to three checked tensors that are not empty, from one launch.

    With each come the unmasked tokens of its blocks, int32 [B, H or Hk, blocks].
    """
    results = block_means(*(_ordered(x, order) for x, order in pairs))
    return [(_repeated(pooled, pairs[0][1]._heads), sizes) for pooled, sizes in results]


def _ordered(x: Tensor, order: Order) -> OrderedTokens:
    tokens = order._by_content
    if tokens is not None and tokens.shape[1] != x.shape[2]:  # Each head has an order of its own.
        x, tokens = x.repeat_interleave(order._heads // x.shape[2], 2), _repeated(tokens, order._heads)
    return OrderedTokens(x, order._mask, order._tokens, tokens)


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)
