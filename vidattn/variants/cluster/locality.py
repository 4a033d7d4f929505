"""The test for heads that are better ordered by position, which both back ends run.

A query may match a few keys near it by content of full rank, as when a token matches itself. The tree's few features
cannot see that, and would scatter those keys.

So from 1,024 keys on, four boxes of 4x4x4 queries are tried against their own keys and against far ones. A head whose
boxes attend to their own keys far more than the features predict takes `bsa`'s order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core.grid import Grid
from vidattn.core.order import SerpentineOrder

CHUNK, BOX = (4, 4, 4), 64  # The order by position is `bsa`'s, with chunks of this shape.
BOXES, FAR_TILES = 4, 3  # Each box of queries meets its own keys, and so many tiles of keys from all over the video.
MIN_TOKENS = 1024
# A head is ordered by position if its boxes' own keys get more attention than other keys by at least this share, plus
# so many times the share that the features predict. On trained models' heads the ratio was at most 1.6.
MIN_SHARE, MIN_RATIO = 0.05, 2.0


class Locality(NamedTuple):
    """Constants. Tokens count from the video's start."""

    query_path: Tensor  # int32 [slots]: the order by position
    key_path: Tensor
    boxes: Tensor  # int32 [BOXES, BOX]: queries that lie together
    keys: Tensor  # int64 [BOXES, 1 + FAR_TILES, BOX]: the keys at the same places, and then the far ones


def can_test(queries: Grid, keys: Grid) -> bool:
    """Tells whether each query has a key at its own place. With a KV cache, the queries' frames are the keys' last."""
    return queries[1:3] == keys[1:3] and keys.tokens >= max(queries.tokens, MIN_TOKENS) and queries.tokens >= BOX


def rest_weight(tokens: int) -> float:
    """Returns how many keys each stands for in the far tiles after the first, which is compared with the box's own."""
    return (tokens - BOX) / ((FAR_TILES - 1) * BOX)


def locality_of(plan: Plan, queries: Grid, keys: Grid, far: Tensor) -> Locality:
    """`far` is a sample of `BOXES * FAR_TILES * BOX` keys, in ascending order."""
    grids = queries._replace(start=0), keys._replace(start=0)
    with plan.once():
        paths = {
            x: backend_of(plan).serpentine_order(plan, SerpentineOrder(x, x.tokens, CHUNK))[0, 0] for x in set(grids)
        }
        boxes = plan.compute((BOXES, BOX), torch.int32, _boxes, paths[grids[0]][: queries.tokens // BOX * BOX])
        tiles = plan.compute((BOXES, 1 + FAR_TILES, BOX), torch.int64, _keys, boxes, keys.tokens - queries.tokens, far)
    return Locality(paths[grids[0]], paths[grids[1]], boxes, tiles)


def _boxes(path: Tensor) -> Tensor:
    boxes = path.view(-1, BOX)
    return boxes[(2 * torch.arange(BOXES, device=path.device) + 1) * len(boxes) // (2 * BOXES)]


def _keys(boxes: Tensor, cached: int, far: Tensor) -> Tensor:
    return torch.cat([boxes[:, None] + cached, far.view(BOX, BOXES, FAR_TILES).permute(1, 2, 0)], 1)
