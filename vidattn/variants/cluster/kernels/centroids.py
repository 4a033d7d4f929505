"""One pass over k and v that permutes them and makes each group's weighted centroid; and its gradient."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.launch import KernelConfig, kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core.permutation import Occupancy
from vidattn.variants.cluster import centroids as constants
from vidattn.variants.cluster.centroids import KEY_BLOCK, Centroids, Keys, MeanQuery
from vidattn.variants.cluster.tree import LEAF

_LEAF, _PARTS = tl.constexpr(LEAF), tl.constexpr(KEY_BLOCK // LEAF)
_VARIANCE_FLOOR, _VALUE_FLOOR = tl.constexpr(constants.VARIANCE_FLOOR), tl.constexpr(constants.VALUE_FLOOR)


class _KeyGroups(NamedTuple):
    order: Any
    occupancy: Occupancy
    heads: int
    groups: int
    blocks: int  # the programs for each head


class _KeyMask(NamedTuple):
    data: Any
    batch: int
    token: int


@triton.jit
def _locate(layout: _KeyGroups) -> tuple[tl.tensor, ...]:
    """Returns a program's sample, head, row in a table [B, Hk, ...] and block."""
    # Heads run fastest: programs that run together then write neighbouring bytes of the same tokens.
    program = tl.program_id(0).to(tl.int64)
    batch, head = program // layout.heads // layout.blocks, program % layout.heads
    return batch, head, batch * layout.heads + head, program // layout.heads % layout.blocks


@triton.jit
def _weights(key: tl.tensor, live: tl.tensor, mean: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns each key's weight in its group, and its log, which is finite for a hole too. `mean` has the scale."""
    logits = tl.sum(key * mean[None, :], 1)
    logits = tl.where(live, logits - tl.max(tl.where(live, logits, -3e38)), 0.0)
    powers = tl.where(live, tl.exp(logits), 0.0)
    total = tl.maximum(tl.sum(powers), 1.0)
    return powers / total, logits - tl.log(total)


@triton.jit
def _vector(x: Rows, batch: tl.tensor, head: tl.tensor, row: tl.tensor, dims: tl.tensor) -> tl.tensor:
    return x.data + batch * x.batch + head * x.head + row * x.token + dims * x.dim


@triton.jit
def _centroids_kernel(
    k: Rows,
    v: Rows,
    mask: _KeyMask,
    layout: _KeyGroups,
    query: MeanQuery,
    scale: tl.tensor,
    k_rows: Rows,
    v_rows: Rows,
    k_centroids: Rows,
    v_centroids: Rows,
    bias: tl.tensor,
    risk: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    batch, head, row, block = _locate(layout)
    dims, value_dims, occupancy = tl.arange(0, cfg.BLOCK_D), tl.arange(0, cfg.BLOCK_DV), layout.occupancy
    mean = tl.load(query.mean + row * cfg.HEAD_DIM + dims, dims < cfg.HEAD_DIM, other=0.0) * scale
    variance = tl.load(query.variance + row * cfg.HEAD_DIM + dims, dims < cfg.HEAD_DIM, other=0.0) + _VARIANCE_FLOOR
    inside, count = block * _PARTS < layout.groups, 0  # The programs past the last block only store zeros.
    for part in range(_PARTS):
        group = block * _PARTS + part
        slots, index = group * _LEAF + tl.arange(0, _LEAF), row * layout.groups + group
        present, places = slots < layout.groups * _LEAF, index * _LEAF + tl.arange(0, _LEAF)
        tokens = tl.load(layout.order + places, present, other=-1)
        live = tokens >= 0
        if mask.data is not None:
            live = tl.load(mask.data + batch * mask.batch + tokens.to(tl.int64) * mask.token, live, other=0) != 0
        key = load_rows(k, batch, head, tokens, live, dims, cfg.HEAD_DIM)
        value = load_rows(v, batch, head, tokens, live, value_dims, cfg.HEAD_DIM_V)
        if k_rows is not None:
            store_rows(k_rows, batch, head, slots, present, dims, cfg.HEAD_DIM, key)
            store_rows(v_rows, batch, head, slots, present, value_dims, cfg.HEAD_DIM_V, value)
        weights, logs = _weights(key.to(tl.float32), live, mean)
        key_mean, value_mean = tl.sum(weights[:, None] * key, 0), tl.sum(weights[:, None] * value, 0)
        tl.store(_vector(k_centroids, batch, head, group, dims), key_mean, dims < cfg.HEAD_DIM)
        tl.store(_vector(v_centroids, batch, head, group, value_dims), value_mean, value_dims < cfg.HEAD_DIM_V)
        key_offsets, value_offsets = key - key_mean[None, :], value - value_mean[None, :]
        logit_variance = tl.sum(weights * tl.sum(key_offsets * key_offsets * variance[None, :], 1)) * scale * scale
        value_variance = tl.sum(weights * tl.sum(value_offsets * value_offsets, 1))
        value_variance += _VALUE_FLOOR * tl.sum(value_mean * value_mean)
        size = tl.sum(live.to(tl.int32))
        count += size
        tl.store(bias + index, tl.where(size > 0, -tl.sum(weights * logs), float("-inf")), inside)
        tl.store(risk + index, logit_variance * tl.sqrt(value_variance), inside)
        tl.store(occupancy.sizes + index, size, inside)
        tl.store(occupancy.valid + places, live, present)
    tl.store(occupancy.counts + row * (layout.groups // _PARTS) + block, count, inside)


@triton.jit
def _key_grads_kernel(
    k_rows: Rows,
    v_rows: Rows,
    k_row_grads: Rows,
    v_row_grads: Rows,
    bias_grad: tl.tensor,
    layout: _KeyGroups,
    means: tl.tensor,
    scale: tl.tensor,
    k_grad: Rows,
    v_grad: Rows,
    mean_grads: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    batch, head, row, block = _locate(layout)
    dims, value_dims = tl.arange(0, cfg.BLOCK_D), tl.arange(0, cfg.BLOCK_DV)
    mean = tl.load(means + row * cfg.HEAD_DIM + dims, dims < cfg.HEAD_DIM, other=0.0) * scale
    mean_grad = tl.zeros([cfg.BLOCK_D], tl.float32)
    for part in range(_PARTS):
        group = block * _PARTS + part
        slots, index = group * _LEAF + tl.arange(0, _LEAF), row * layout.groups + group
        places, centroid = index * _LEAF + tl.arange(0, _LEAF), layout.groups * _LEAF + group
        tokens, live = tl.load(layout.order + places), tl.load(layout.occupancy.valid + places) != 0
        key = load_rows(k_rows, batch, head, slots, live, dims, cfg.HEAD_DIM).to(tl.float32)
        value = load_rows(v_rows, batch, head, slots, live, value_dims, cfg.HEAD_DIM_V).to(tl.float32)
        key_grad = tl.load(_vector(k_row_grads, batch, head, centroid, dims), dims < cfg.HEAD_DIM, other=0.0)
        value_grad = tl.load(
            _vector(v_row_grads, batch, head, centroid, value_dims), value_dims < cfg.HEAD_DIM_V, other=0.0
        )
        weights, logs = _weights(key, live, mean)
        weight_grads = tl.sum(key * key_grad[None, :], 1) + tl.sum(value * value_grad[None, :], 1)
        weight_grads -= tl.load(bias_grad + index) * logs
        logit_grads = (weights * (weight_grads - tl.sum(weights * weight_grads)))[:, None]
        mean_grad += tl.sum(logit_grads * key, 0)
        own = load_rows(k_row_grads, batch, head, slots, live, dims, cfg.HEAD_DIM)
        total = tl.where(live[:, None], own + weights[:, None] * key_grad[None, :] + logit_grads * mean[None, :], 0.0)
        store_rows(k_grad, batch, head, tokens, tokens >= 0, dims, cfg.HEAD_DIM, total)
        own_value = load_rows(v_row_grads, batch, head, slots, live, value_dims, cfg.HEAD_DIM_V)
        value_total = tl.where(live[:, None], own_value + weights[:, None] * value_grad[None, :], 0.0)
        store_rows(v_grad, batch, head, tokens, tokens >= 0, value_dims, cfg.HEAD_DIM_V, value_total)
    tl.store(mean_grads + (row * layout.blocks + block) * cfg.HEAD_DIM + dims, mean_grad * scale, dims < cfg.HEAD_DIM)


def _config(keys: Keys) -> KernelConfig:
    size, value_size = keys.k.shape[3], keys.v.shape[3]
    return kernel_config(
        HEAD_DIM=size, BLOCK_D=padded_head_dim(size), HEAD_DIM_V=value_size, BLOCK_DV=padded_head_dim(value_size)
    )


def _by_head(x: Tensor | None) -> Rows | None:
    return None if x is None else rows_of(x.transpose(1, 2))


def make_centroids(
    plan: Plan, keys: Keys, mask: Tensor | None, query: MeanQuery, scale: float, into: Centroids
) -> None:
    (batch, heads, groups), blocks = into.bias.shape, into.k.shape[2] // _PARTS.value
    mask_batch, mask_token = (0, 0) if mask is None else mask.stride()
    layout = _KeyGroups(keys.order, keys.occupancy, heads, groups, blocks)
    sources = rows_of(keys.k), rows_of(keys.v), _KeyMask(mask, mask_batch, mask_token), layout, query, scale
    results = *map(_by_head, (keys.k_rows, keys.v_rows, into.k, into.v)), into.bias, into.risk
    warps = 2 if max(keys.k.shape[3], keys.v.shape[3]) <= 128 else 4
    launch(
        plan,
        _centroids_kernel,
        batch * heads * blocks,
        *sources,
        *results,
        _config(keys),
        num_warps=warps,
        num_stages=1,
    )


def key_grads(
    plan: Plan, grads: Keys, rows: tuple[Tensor, Tensor], bias_grad: Tensor, mean: Tensor, scale: float
) -> Tensor:
    batch, heads, blocks = grads.occupancy.counts.shape
    layout = _KeyGroups(grads.order, grads.occupancy, heads, bias_grad.shape[2], blocks)
    by_block = plan.empty((batch, heads, blocks, mean.shape[2]), torch.float32)
    sources = *map(_by_head, (*rows, grads.k_rows, grads.v_rows)), bias_grad, layout, mean
    results = rows_of(grads.k), rows_of(grads.v), by_block
    launch(plan, _key_grads_kernel, batch * heads * blocks, *sources, scale, *results, _config(grads), num_stages=1)
    return plan.compute(mean.shape, torch.float32, Tensor.sum, by_block, 2)
