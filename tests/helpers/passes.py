"""Runs one pass of a back end on real tensors, and watches the attention kernels run."""

import contextlib
from unittest import mock

import torch

from vidattn.backends import backend_of
from vidattn.core.grid import Grid
from vidattn.core.order import SerpentineOrder
from vidattn.ops import cache
from vidattn.ops.attention import Inputs
from vidattn.variants.cluster import order as cluster_order


def run(add_steps, *arguments):
    """Plans and runs `add_steps(plan, *arguments)`, and returns the tensor that it returns, if any."""

    def build(plan, *placeholders):
        x = add_steps(plan, *placeholders)
        return [plan.compute(x.shape, x.dtype, torch.clone, x)] if isinstance(x, torch.Tensor) else []

    return next(iter(cache.run_planned(build, *arguments)), None)


def serpentine(order, device):
    return run(lambda plan, _: backend_of(plan).serpentine_order(plan, order), torch.zeros(1, device=device))


def content_orders(q, k, key_mask, grids, block):
    """The orders that `cluster` gives the queries and the keys."""
    runs = [
        SerpentineOrder(Grid(1, 1, g.tokens, g.start), x.shape[1], (1, 1, block))
        for x, g in zip((q, k), grids, strict=True)
    ]
    orders = cluster_order.empty_orders(q, k, *runs)
    run(cluster_order.content_orders, Inputs(q.detach(), k.detach(), None, key_mask), *runs, orders)
    return cluster_order.split_orders(orders, q, *runs)[:2]


@contextlib.contextmanager
def watching(backend, see):
    """Calls `see(kind, k, params)` whenever the back end's "forward" or "backward" is about to run."""

    def watched(kind, add_steps):
        def add(plan, q, k, v, params, *rest):
            plan.call(see, kind, k, params)
            return add_steps(plan, q, k, v, params, *rest)

        return add

    cache.clear()
    with mock.patch.multiple(
        backend, **{kind: watched(kind, getattr(backend, kind)) for kind in ("forward", "backward")}
    ):
        yield
    cache.clear()
