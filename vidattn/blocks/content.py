"""What `cluster` knows of the tokens' content: an order in which similar ones lie together, and their centroids."""

import math
from typing import NamedTuple

from torch import Tensor

from vidattn.blocks.order import Order, check_orders, orders
from vidattn.core.checks import as_scale, checked_inputs
from vidattn.core.grid import GridLike, as_grids, or_whole
from vidattn.core.order import SerpentineOrder, cdiv
from vidattn.core.precision import Precision
from vidattn.core.scalars import plain_number
from vidattn.core.softmax import Softmax, with_positive_scale
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Blocking
from vidattn.ops.orders import TokenOrder
from vidattn.variants.cluster.centroids import KEY_BLOCK
from vidattn.variants.cluster.op import ClusterCall, may_need_gradient
from vidattn.variants.cluster.parts import OrderedCall, centroids_op, empty_centroids, orders_op
from vidattn.variants.cluster.tree import LEAF
from vidattn.variants.cluster.variant import check_block


class Centroids(NamedTuple):
    """Each group of 32 queries, and of 32 keys, as one token. All are fp32, have q's heads, and carry no gradient."""

    q: Tensor  # [B, H, query groups, D]: the mean query
    sizes: Tensor  # [B, H, query groups]: the queries in the group. In self-attention, masked tokens do not count
    k: Tensor  # [B, H, key groups, D]: the key that stands in for a skipped group
    v: Tensor  # [B, H, key groups, Dv]
    bias: Tensor  # [B, H, key groups]: is added to that key's scaled logit. It is -inf for a group with no key
    risk: Tensor  # [B, H, key groups]: the error to expect of the stand-in, for each unit of attention that it gets


def content_orders(
    q: Tensor,
    k: Tensor,
    *,
    grid: GridLike | None = None,
    key_grid: GridLike | None = None,
    key_mask: Tensor | None = None,
    block: int = 128,
    scale: float | None = None,
) -> tuple[Order, Order]:
    """Returns `cluster`'s orders of the queries and of the keys: in each head, a block holds tokens that attend alike.

    The grids and the mask are as for `orders`. The orders carry no gradient.

    Args:
        block: the queries in a block: 64, 128 or 256. A block of keys holds 64.
        scale: that of the attention. Heads that attend mostly to neighbours at this scale are ordered by position.
    """
    q, k, _ = checked_inputs(q, k, k, key_mask)
    block, scale = plain_number("block", block), as_scale("scale", scale)
    check_block(block)
    grid, key_grid = as_grids(grid, key_grid, q.shape[1], k.shape[1])
    if Inputs(q, k, k).is_empty:
        chunks = (1, 1, block), (1, 1, KEY_BLOCK)
        return orders(q, k, grid=grid, key_grid=key_grid, key_mask=key_mask, chunk=chunks[0], key_chunk=chunks[1])
    queries = TokenOrder(or_whole(grid, q.shape[1]), q.shape[1], (1, 1, block))
    keys = TokenOrder(or_whole(key_grid, k.shape[1]), k.shape[1], (1, 1, KEY_BLOCK))
    (q, scale), shape = with_positive_scale(q, scale), (q.shape[0], q.shape[2])
    tokens = orders_op(ClusterCall.of(Inputs(q, k, k, key_mask), _blocking(queries, keys, scale, False)))
    return Order(queries, None, *shape, False, tokens[0]), Order(keys, key_mask, *shape, True, tokens[1])


def centroids(
    q: Tensor, k: Tensor, v: Tensor, query_order: Order, key_order: Order, *, scale: float | None = None
) -> Centroids:
    """Returns what `cluster` scores its blocks by. The keys' are those that `attention` fills with, at this `scale`.

    A block of n tokens has n / 32 groups, which follow one another.
    """
    q, k, v = checked_inputs(q, k, v)
    check_orders(query_order, key_order, q, k)
    inputs, scale = Inputs(q, k, v, key_order._mask), as_scale("scale", scale)
    # These kernels take a scale of either sign.
    call = cluster_call(inputs, query_order, key_order, 1 / math.sqrt(q.shape[3]) if scale is None else float(scale))
    if inputs.is_empty:
        nothing = Centroids(*(x.zero_() for x in empty_centroids(call)))
        return nothing._replace(bias=nothing.bias - math.inf)
    return Centroids(*centroids_op(call))


def cluster_call(
    inputs: Inputs,
    query_order: Order,
    key_order: Order,
    scale: float,
    fill: bool = False,
    precision: Precision = None,
    correction: bool = False,
) -> OrderedCall:
    """Returns the call of `cluster`'s ops for checked arguments, or refuses blocks that are too small for them."""
    queries, keys = query_order._tokens, key_order._tokens
    if min(queries.block, keys.block) < KEY_BLOCK:
        raise ValueError(
            f"centroids, correction and orders by content need blocks of at least {KEY_BLOCK} tokens, "
            f"got {queries.block} queries and {keys.block} keys"
        )
    blocking = _blocking(queries, keys, scale, fill).in_precision(precision, inputs)
    call = ClusterCall.of(inputs, blocking, correction, not may_need_gradient(*inputs[:3]))
    return OrderedCall(call, queries, keys, query_order._by_content, key_order._by_content)


def _blocking(queries: TokenOrder, keys: TokenOrder, scale: float, fill: bool) -> Blocking:
    return Blocking(_same_slots(queries, queries.block), _same_slots(keys, KEY_BLOCK), Softmax(scale), LEAF, fill)


def _same_slots(order: TokenOrder, block: int) -> SerpentineOrder:
    """Returns an order of such blocks with the same grid and as many slots. Extra holes count as context."""
    if order.block == block and not order.tiled:
        return SerpentineOrder(order.grid, order.length, (1, 1, block))
    holes = cdiv(order.grid.tokens, block) * block - order.grid.tokens
    return SerpentineOrder(order.grid, order.slots - holes, (1, 1, block))
