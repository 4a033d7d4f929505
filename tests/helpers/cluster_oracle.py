"""`cluster` by the words of docs/cluster.md, given its order and its choice of blocks. It has whole matrices."""

import math
from typing import NamedTuple
from unittest import mock

import torch

from tests.helpers import passes
from vidattn.ops import cache
from vidattn.variants.cluster import op
from vidattn.variants.cluster.order import sample


class Choice(NamedTuple):
    query_slots: torch.Tensor  # [B, H, Sq]
    key_slots: torch.Tensor  # [B, Hk, Sk]
    keep: torch.Tensor  # [B, H, query blocks, key blocks]
    drawn: torch.Tensor  # the queries of the mean

    def allowed(self, block):
        """[B, H, Sq, Sk]"""
        columns = by_query_head(self.key_slots, self.query_slots) // 64
        rows = self.keep.take_along_dim(self.query_slots[..., None] // block, 2)
        return rows.take_along_dim(columns[:, :, None], 3)


def by_query_head(x, like):
    return x.repeat_interleave(like.shape[1] // x.shape[1], 1)


def choice_of(call, tensors, grid):
    """Runs a call of `cluster`, and returns what it chose."""
    attend, seen = op.attend, []

    def watched(plan, call, orders, eight_bit, into, *lead):
        attend(plan, call, orders, eight_bit, into, *lead)
        plan.call(lambda *tables: seen.extend(x.clone() for x in tables), orders.queries, orders.keys, into.keep)

    cache.clear()
    with mock.patch.object(op, "attend", watched), torch.no_grad():
        call(*tensors)
    cache.clear()
    slots = []
    for order, x in zip(seen, tensors[:2], strict=False):
        tokens, places = order.long().sort()
        assert (tokens[..., -x.shape[1] :] == torch.arange(x.shape[1], device=x.device)).all()
        slots.append(places[..., -x.shape[1] :])
    return Choice(*slots, seen[2], passes.run(lambda plan, _: sample(plan, 128, grid.tokens, grid.start), tensors[0]))


def members(slots, size, valid):
    """[B, H, groups, S]: which tokens each run of so many slots holds."""
    groups = torch.arange(int(slots.max()) // size + 1, device=slots.device)
    return (slots[:, :, None] // size == groups[:, None]) & valid[:, None, None]


def centroids(q, k, v, choice, key_mask, query_mask):
    """Each group's key, value, bias and risk, for each key head."""
    scale, (k, v) = q.shape[3] ** -0.5, (x.transpose(1, 2) for x in (k, v))
    samples = [
        q[b, choice.drawn[own]].unflatten(1, (k.shape[1], -1)) for b, own in enumerate(query_mask[:, choice.drawn])
    ]
    mean = torch.stack([x.mean((0, 2)) for x in samples])
    variance = torch.stack([x.var((0, 2), correction=0) for x in samples])
    inside = members(choice.key_slots, 32, key_mask)
    logs = ((k @ mean[..., None]).mT * scale).masked_fill(~inside, -1e4).log_softmax(3)
    weights = logs.exp() * inside
    key, value = weights @ k, weights @ v
    bias = -(weights * logs).sum(3).masked_fill(~inside.any(3), math.inf)
    spread = ((weights @ k.square() - key.square()) * variance[:, :, None]).sum(3) * scale**2
    return key, value, bias, spread * (weights @ v.square() - value.square() * 63 / 64).sum(3).sqrt()


def attention(q, k, v, choice, block, key_mask, query_mask, mean_of=None):
    """Each query sees the keys that its block keeps, and the centroids of all others. `mean_of` may stand in for q."""
    q_heads, allowed = q.transpose(1, 2), choice.allowed(block)
    groups = centroids(q if mean_of is None else mean_of, k, v, choice, key_mask, query_mask)
    key, value, bias, _ = (by_query_head(x, q_heads) for x in groups)
    k, v = (by_query_head(x.transpose(1, 2), q_heads) for x in (k, v))
    kept = choice.keep.take_along_dim(choice.query_slots[..., None] // block, 2).repeat_interleave(2, 3)
    exact = (q_heads @ k.mT * q.shape[3] ** -0.5).masked_fill(~(allowed & key_mask[:, None, None]), -math.inf)
    filled = (q_heads @ key.mT * q.shape[3] ** -0.5 + bias[:, :, None]).masked_fill(
        kept[..., : bias.shape[2]], -math.inf
    )
    return (torch.cat([exact, filled], 3).softmax(3) @ torch.cat([v, value], 2)).transpose(1, 2)


def scores(q, k, v, choice, block, key_mask, query_mask, by_risk):
    """[B, H, query blocks, key blocks]: every query is replaced by its leaf's mean, and attends to the centroids."""
    q, k, v = q.double(), k.double(), v.double()
    leaves = members(choice.query_slots, 32, query_mask).double()
    key, _, bias, risk = (by_query_head(x, leaves) for x in centroids(q, k, v, choice, key_mask, query_mask))
    sizes = leaves.sum(3, keepdim=True)
    means = leaves @ q.transpose(1, 2) / sizes.clamp(min=1)
    shares = (means @ key.mT * q.shape[3] ** -0.5 + bias[:, :, None]).softmax(3) * sizes
    shares = shares * risk[:, :, None] if by_risk else shares
    rows, columns = (
        (torch.arange(count, device=q.device) // parts == torch.arange(blocks, device=q.device)[:, None]).double()
        for count, parts, blocks in zip(shares.shape[2:], (block // 32, 2), choice.keep.shape[2:], strict=True)
    )
    return rows @ shares @ columns.mT


def probe_squares(outputs, choice, slots):
    """[B, H, draws, parts, outputs]: the square of each output, in each probe's row and its part's 32 channels."""
    is_probe = slots[..., None] == choice.query_slots[:, :, None, None]
    parts = torch.arange(slots.shape[3], device=slots.device)
    is_measured = torch.arange(outputs[0].shape[3], device=slots.device) // 32 == parts[:, None]
    return torch.einsum("bhnps,pd,lbshd->bhnpl", is_probe.double(), is_measured.double(), torch.stack(outputs) ** 2)


def scene(device="cpu"):
    """4,096 tokens of 24 kinds, with 2 heads of 128."""
    generator = torch.Generator().manual_seed(0)
    centres, values = torch.randn(2, 24, 2, 128, generator=generator)
    kinds, noise = torch.randint(24, (4096,), generator=generator), torch.randn(3, 4096, 2, 128, generator=generator)
    return list((torch.stack([0.6 * centres, 0.6 * centres, values])[:, kinds] + 0.5 * noise)[:, None].to(device))
