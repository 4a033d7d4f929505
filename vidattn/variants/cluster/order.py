"""Orders each head's queries and keys by their content.

Keys are mapped through the square root of the queries' covariance, and queries through that of the keys, so that
distance means difference in logits. The 16 main directions are their features. Covariances come from 1,024 tokens, each
centred and scaled to length 1, and features level off far from the mean, so one huge token cannot spoil the order.
"""

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.grid import Grid
from vidattn.core.order import SerpentineOrder, cdiv
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Orders
from vidattn.variants.cluster import locality, tree
from vidattn.variants.cluster.passes import passes_of


def sample(plan: Plan, count: int, tokens: int, start: int = 0) -> Tensor:
    """Returns a constant: one token from each of `count` equal ranges, placed by a hash so as not to follow columns."""
    with plan.once():
        return plan.compute((count,), torch.int64, _sample, count, tokens, start, plan.target.device)


def _sample(count: int, tokens: int, start: int, device: torch.device) -> Tensor:
    draws = torch.arange(count, device=device)
    return start + (draws * tokens + draws * draws * tree.JITTER % tokens) // count


def _first_maps(size: int, device: torch.device) -> Tensor:
    """Returns where the subspace iteration starts. Any fixed matrix of full rank will do."""
    return torch.arange(1, size * tree.FEATURES + 1, device=device, dtype=torch.float32).square().sin().view(size, -1)


def empty_orders(q: Tensor, k: Tensor, queries: SerpentineOrder, keys: SerpentineOrder) -> Tensor:
    """Allocates the orders of all heads of q and then of k, as one flat tensor."""
    return q.new_empty(q.shape[0] * (q.shape[2] * queries.slots + k.shape[2] * keys.slots), dtype=torch.int32)


def split_orders(orders: Tensor, q: Tensor, queries: SerpentineOrder, keys: SerpentineOrder) -> Orders:
    """Returns views of the flat orders, each [B, heads, slots]."""
    batch, _, heads, _ = q.shape
    end = batch * heads * queries.slots
    return Orders(orders[:end].view(batch, heads, -1), orders[end:].view(batch, -1, keys.slots))


def content_orders(
    plan: Plan,
    inputs: Inputs,
    queries: SerpentineOrder,
    keys: SerpentineOrder,
    into: Tensor,
    scale: float | None = None,
) -> None:
    """Fills the flat orders. The context follows the video, unmoved. Local heads are found if given `scale`."""
    (q, k, _, key_mask), passes = inputs, passes_of(plan)
    batch, _, key_heads, size = k.shape
    mask = None if key_mask is None else key_mask.narrow(1, keys.grid.start, keys.grid.tokens)

    def side(x: Tensor, grid: Grid, mask: Tensor | None) -> tree.Side:
        heads = x.shape[2]
        count = min(grid.tokens, cdiv(tree.COVARIANCE_SAMPLE, heads // key_heads))
        drawn = sample(plan, cdiv(count, tree.MEAN_SAMPLE) * tree.MEAN_SAMPLE, grid.tokens)
        means, spreads = (plan.empty(shape, torch.float32) for shape in ((batch, heads, size), (batch, heads)))
        return tree.Side(x.narrow(1, grid.start, grid.tokens), mask, drawn, means, spreads)

    def trees(order: Tensor, runs: SerpentineOrder) -> tree.Trees:
        rows = order.flatten(0, 1)
        shape = len(rows), cdiv(runs.grid.tokens, tree.SUBTREE) * tree.SUBTREE
        features, members = plan.empty((*shape, tree.FEATURES), torch.float16), plan.empty(shape, torch.int32)
        return tree.Trees(features, members, rows, runs)

    # In self-attention, a masked token's query is padding too, and must not sway the order of the others.
    same_tokens = len({(runs.grid.start, runs.grid.tokens, runs.length) for runs in (queries, keys)}) == 1
    sides = side(q, queries.grid, mask if same_tokens else None), side(k, keys.grid, mask)
    covariances = plan.empty((2, batch * key_heads, size, size), torch.float32)
    passes.moments(plan, *sides, covariances)
    with plan.once():
        first = plan.compute((size, tree.FEATURES), torch.float32, _first_maps, size, plan.target.device)
    maps = plan.empty((3, batch * key_heads, size, tree.FEATURES), torch.float32)
    passes.directions(plan, covariances, first, maps)

    orders = split_orders(into, q, queries, keys)
    query_trees, key_trees = trees(orders.queries, queries), trees(orders.keys, keys)
    if scale is not None and locality.can_test(queries.grid, keys.grid):
        far = sample(plan, locality.BOXES * locality.FAR_TILES * locality.BOX, keys.grid.tokens)
        tables, is_local = (
            locality.locality_of(plan, queries.grid, keys.grid, far),
            plan.empty(maps.shape[1:2], torch.bool),
        )
        with plan.aside(is_local):
            passes.find_local_heads(plan, sides, maps, tables, scale, is_local)
        query_trees = query_trees._replace(is_local=is_local, path=tables.query_path)
        key_trees = key_trees._replace(is_local=is_local, path=tables.key_path)
    passes.project(plan, sides, maps, (query_trees, key_trees))
    passes.split(plan, query_trees, key_trees)
