"""Cuts the queries of a long block-sparse backward pass into segments, which take a launch each.

Each step reads q and the output's gradient, and adds to dq. Once a head's rows outgrow the L2 cache, nearly every step
goes to device memory for them. A segment's rows stay in the cache while all tiles of keys pass over them.
"""

from collections.abc import Iterator

from vidattn.backends.plan import Plan
from vidattn.backends.triton.passes.lists import list_room
from vidattn.core import settings
from vidattn.core.layouts import Blocks
from vidattn.core.order import cdiv

_SEGMENT_BYTES = 45 * 10**6  # of q, the output's gradient and dq
_MIN_QUERIES = 2560  # for each key block in each segment. Adding to dk and dv takes as long as 500 queries.


def segment_count(layout: Blocks, width: int, narrow: bool) -> int:
    """Returns how many segments pay, for heads of a padded `width`. `narrow` tiles have 64 keys, and others 128."""
    if (count := settings.current().segments) is not None:
        return count
    count = cdiv(8 * width * layout.query_order.shape[2], _SEGMENT_BYTES)
    if count == 2 and not narrow:  # Rotating the lists keeps enough in the cache.
        return 1
    return max(1, min(count, layout.max_pairs * layout.query_block // layout.keep.shape[3] // _MIN_QUERIES))


def query_segments(plan: Plan, layout: Blocks, batch: int, heads: int, count: int) -> Iterator[Blocks]:
    """Yields layouts that each have some of the query blocks, and all the keys."""
    whole = layout._replace(in_order=False, lists=None, room=list_room(plan, layout, batch, heads))
    blocks, size = layout.keep.shape[2], layout.query_block
    height = cdiv(blocks, count)
    for first in range(0, blocks, height):
        keep = layout.keep[:, :, first : first + height]
        with plan.once(keep):
            keep = plan.contiguous(keep) if layout.fill_group else keep
        yield whole._replace(keep=keep, query_order=layout.query_order[:, :, first * size : (first + height) * size])
