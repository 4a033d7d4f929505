"""Cuts the queries and the keys of a call into blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vidattn.core.checks import checked_inputs
from vidattn.core.grid import Grid, GridLike, as_grids
from vidattn.core.order import Chunk, as_chunk
from vidattn.ops.orders import TokenOrder


@dataclass(frozen=True, eq=False)
class Order:
    """How one call's queries or keys are cut into blocks: first the video's, then the context's.

    `orders` and `content_orders` make it.
    """

    _tokens: TokenOrder
    _mask: Tensor | None
    _batch: int
    _heads: int  # of q
    _of_keys: bool
    _by_content: Tensor | None = None  # int32 [B, H or Hk, slots]: each slot's token, or -1

    @property
    def blocks(self) -> int:
        """Returns the number of all blocks."""
        return self._tokens.blocks

    @property
    def video_blocks(self) -> int:
        """Returns the number of the video's blocks."""
        return self._tokens.video_blocks


def orders(
    q: Tensor,
    k: Tensor,
    *,
    grid: GridLike | None = None,
    key_grid: GridLike | None = None,
    key_mask: Tensor | None = None,
    chunk: Sequence[int] = (4, 4, 8),
    key_chunk: Sequence[int] | None = None,
    tiled: bool = False,
) -> tuple[Order, Order]:
    """Returns the orders of the queries [B, Sq, H, D] and of the keys [B, Sk, Hk, D]. It launches no kernel.

    Args:
        grid: where the video lies among the queries. Without one, blocks are runs of tokens.
        key_grid: where it lies among the keys. Defaults to `grid`.
        key_mask: bool [B, Sk], True where a key counts. Every function that takes the keys' order obeys it.
        chunk: frames, rows and columns of a block, which must hold 16, 32, 64, 128 or 256 tokens.
        key_chunk: the same for keys, where it differs.
        tiled: make each block one box of the grid, short where the border cuts it. By default blocks follow `bsa`'s
            winding path, which fills all but the last.
    """
    checked_inputs(q, k, k, key_mask)
    if not isinstance(tiled, bool):
        raise TypeError(f"tiled must be True or False, got {tiled!r}")
    grids = as_grids(grid, key_grid, q.shape[1], k.shape[1])
    queries = _token_order(grids[0], q.shape[1], as_chunk("chunk", chunk), tiled)
    keys = _token_order(grids[1], k.shape[1], as_chunk("key_chunk", chunk if key_chunk is None else key_chunk), tiled)
    batch, heads = q.shape[0], q.shape[2]
    return Order(queries, None, batch, heads, _of_keys=False), Order(keys, key_mask, batch, heads, _of_keys=True)


def _token_order(grid: Grid | None, length: int, chunk: Chunk, tiled: bool) -> TokenOrder:
    return TokenOrder.runs(length, math.prod(chunk)) if grid is None else TokenOrder(grid, length, chunk, tiled)


def check_order(name: str, order: Order, x: Tensor | None = None) -> None:
    """Refuses anything but an order, and one that was not made for the tokens of x [B, S, H, D]."""
    if not isinstance(order, Order):
        raise TypeError(f"{name} must be an Order, as vidattn.blocks.orders makes, got {type(order).__name__}")
    if x is None:
        return
    if x.shape[0] != order._batch or x.shape[1] != order._tokens.length:
        raise ValueError(
            f"{name} was made for a batch of {order._batch} with {order._tokens.length} tokens, "
            f"got a tensor [B, S, H, D] of {list(x.shape)}"
        )
    check_order_device(name, order, x)


def check_order_device(name: str, order: Order, x: Tensor) -> None:
    for what, own in (("has a key_mask", order._mask), ("was made", order._by_content)):
        if own is not None and own.device != x.device:
            raise ValueError(f"{name} {what} on {own.device}, got a tensor on {x.device}")


def check_orders(query_order: Order, key_order: Order, q: Tensor | None = None, k: Tensor | None = None) -> None:
    """Refuses orders that are swapped, or were not made for q and k."""
    check_order("query_order", query_order, q)
    check_order("key_order", key_order, k)
    if query_order._of_keys or not key_order._of_keys:
        raise ValueError("query_order and key_order must be the first and the second of the two that `orders` gives")
    if q is not None and q.shape[2] != query_order._heads:
        raise ValueError(f"query_order was made for {query_order._heads} heads, got a q with {q.shape[2]}")
    if k is not None and key_order._by_content is not None and k.shape[2] != key_order._by_content.shape[1]:
        raise ValueError(f"key_order was made for {key_order._by_content.shape[1]} heads, got a k with {k.shape[2]}")


def check_pairs(name: str, pairs: Tensor, query_order: Order, key_order: Order) -> None:
    """Refuses a table [B or 1, H or 1, query blocks, key blocks] of another shape."""
    batch, heads, rows, columns = pairs.shape
    broadcasts = (batch == query_order._batch or batch == 1) and (heads == query_order._heads or heads == 1)
    if not broadcasts or rows != query_order.blocks or columns != key_order.blocks:
        raise ValueError(
            f"{name} must have the shape [{query_order._batch} or 1, {query_order._heads} or 1, {query_order.blocks}, "
            f"{key_order.blocks}], with the blocks of any context, got {list(pairs.shape)}"
        )
