"""Fits a call in inference into the memory that is left.

Nearly all of a call's scratch is its copy of k and v in block order, which only the attention kernel reads. So only
that last stage takes the heads in groups. The order, the budget and the mask are those of the whole call.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.core import settings
from vidattn.core.context import is_capturing
from vidattn.core.layouts import Blocks
from vidattn.core.order import cdiv
from vidattn.core.params import AttentionParams, Output
from vidattn.core.permutation import Permutation
from vidattn.core.records import map_leaves
from vidattn.ops.attention import Inputs, note_pass
from vidattn.ops.blocks import Blocking
from vidattn.variants.cluster.pooling import Pooled

Result = TypeVar("Result")

_ASKS_FROM = 2**27  # bytes of q. A smaller call would notice the time that it takes to ask for the free memory.
_GROUPS = 4  # More would save little, as the output is then most of what a call holds.
_BLOCK_PEAK = 8  # A transformer block's activations peak at about so many times q, in its feed-forward layer.


def _has_room(q: Tensor, size: int) -> bool:
    if (free := settings.current().free_bytes) is not None:
        return size <= free
    if not q.is_cuda or q.nbytes < _ASKS_FROM or is_capturing(q):
        return True
    missing = size - torch.cuda.mem_get_info(q.device)[0]
    return missing <= 0 or missing <= torch.cuda.memory_reserved(q.device) - torch.cuda.memory_allocated(q.device)


def can_hold_choices(q: Tensor) -> bool:
    """Tells whether a call's choices may wait for the next branch on its device, while the rest of the model runs."""
    return _has_room(q, _BLOCK_PEAK * q.nbytes)


def within_memory(inputs: Inputs, run: Callable[[int | None], Result]) -> Result:
    """Calls `run` with None, or with the number of key heads to take at one time if all of them do not fit.

    It asks first, as Windows answers a lack of memory by paging. If one head is too many, PyTorch's error is raised.
    """
    q, k, v, _ = inputs
    attempts: list[int | None] = [None, *dict.fromkeys([cdiv(k.shape[2], _GROUPS), 1])]
    for heads in attempts[not _has_room(q, q.nbytes + k.nbytes + v.nbytes) : -1]:
        try:
            return run(heads)
        except torch.OutOfMemoryError:
            pass  # The buffers of this attempt are freed only once the block is left.
    return run(1)


def attend_in_groups(
    plan: Plan, inputs: Inputs, blocking: Blocking, pooled: Pooled, layout: Blocks, into: Output, heads: int
) -> None:
    """Attends with so many key heads of one sample at a time. `pooled` holds k and v in the tokens' order."""
    (q, k, v, key_mask), backend = inputs, backend_of(plan)
    batch, _, key_heads, _ = k.shape
    by_head = layout, pooled.permuted.eight_bit, pooled.keys.order, pooled.centroids[:2], into.lse
    for sample in range(batch):
        for first in range(0, key_heads, heads):
            group = slice(sample, sample + 1), first, min(heads, key_heads - first), key_heads
            own_q, *keys, out = _part((q, k, v, into.out), 2, *group)
            own, eight_bit, order, centroids, lse = _part(by_head, 1, *group)
            if eight_bit is None:
                mask = None if key_mask is None else key_mask[group[0]]
                keys = _in_blocks(plan, blocking, keys, order, mask, centroids)
            # These heads may have taken all of their sample's budget.
            max_pairs = min(math.prod(own.keep.shape[2:]), cdiv(layout.max_pairs * key_heads, group[2]))
            params = AttentionParams(own._replace(max_pairs=max_pairs), blocking.softmax, eight_bit=eight_bit)
            kernel = backend.forward(plan, own_q, keys[0], keys[1], params, Output(out, lse))
    note_pass(plan, kernel, q, k, layout)


def _part(record: Any, dim: int, sample: slice, first: int, count: int, key_heads: int) -> Any:
    """Cuts each tensor of a record down to one sample and to some key heads, or to their query heads."""

    def cut(x: Tensor) -> Tensor:
        group = x.shape[dim] // key_heads
        return x[sample].narrow(dim, first * group, count * group)

    return map_leaves(lambda x: cut(x) if isinstance(x, Tensor) else x, record)


def _in_blocks(
    plan: Plan, blocking: Blocking, keys: list[Tensor], order: Tensor, mask: Tensor | None, centroids: list[Tensor]
) -> list[Tensor]:
    """Returns k and v in block order, followed by any centroids."""
    slots, sizes = blocking.keys.slots, (blocking.keys.block, blocking.group)
    rows = [plan.empty((1, x.shape[2], blocking.key_length, x.shape[3]), x.dtype).transpose(1, 2) for x in keys]
    jobs = (Permutation(x, order, mask, *sizes, own[:, :slots]) for x, own in zip(keys, rows, strict=True))
    backend_of(plan).permute_and_pool(plan, *jobs)
    for own, means in zip(rows, centroids if blocking.fill else (), strict=False):
        plan.call(_fill_rows, own[:, slots:], means.transpose(1, 2))
    return rows


def _fill_rows(rows: Tensor, means: Tensor) -> None:
    rows.zero_()[:, : means.shape[1]] = means
