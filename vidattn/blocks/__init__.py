"""Tools for a block-sparse variant of your own: order the tokens, sum up the blocks, keep the best, and attend."""

from vidattn.blocks.attend import attention
from vidattn.blocks.content import Centroids, centroids, content_orders
from vidattn.blocks.order import Order, orders
from vidattn.blocks.pooling import means
from vidattn.blocks.selection import top_k

__all__ = ["Centroids", "Order", "attention", "centroids", "content_orders", "means", "orders", "top_k"]
