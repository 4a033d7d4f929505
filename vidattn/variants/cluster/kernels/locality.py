"""Tests each key head's locality."""

import math

import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.variants.cluster import locality, tree
from vidattn.variants.cluster.kernels.moments import SideArguments, unmasked
from vidattn.variants.cluster.locality import Locality
from vidattn.variants.cluster.tree import Side

_BOX, _BOXES, _FAR_TILES = map(tl.constexpr, (locality.BOX, locality.BOXES, locality.FAR_TILES))
_MIN_SHARE, _MIN_RATIO, _FEATURES = map(tl.constexpr, (locality.MIN_SHARE, locality.MIN_RATIO, tree.FEATURES))


@triton.jit
def _load_map(maps: tl.tensor, dims: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    places = maps + dims[:, None] * _FEATURES + tl.arange(0, _FEATURES)[None, :]
    return tl.load(places, dims[:, None] < cfg.HEAD_DIM, other=0.0).to(tl.float16)


@triton.jit
def _log_sum(logits: tl.tensor, live: tl.tensor) -> tl.tensor:
    logits = tl.where(live[None, :], logits, -1e30)
    top = tl.max(logits, 1)
    return top + tl.log(tl.sum(tl.exp(logits - top[:, None]), 1))


@triton.jit
def _share(sums: tl.tensor, tile: tl.constexpr, rest_weight: tl.tensor) -> tl.tensor:
    """Returns each query's share of attention on one of the first two tiles, from the log-sums of all."""
    tiles = tl.arange(0, 1 + _FAR_TILES)[None, :]
    rest = _log_sum(sums, tl.arange(0, 1 + _FAR_TILES) > 1) + rest_weight
    return tl.sigmoid(tl.maximum(tl.sum(tl.where(tiles == tile, sums, 0.0), 1) - rest, -80.0, tl.PropagateNan.ALL))


@triton.jit
def _locality_kernel(
    q: Rows,
    queries: SideArguments,
    k: Rows,
    keys: SideArguments,
    maps: tl.tuple,
    tables: Locality,
    is_local: tl.tensor,
    key_heads: tl.tensor,
    scale: tl.tensor,
    rest_weight: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    size: tl.constexpr = cfg.HEAD_DIM
    batch_head, within, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, _BOX), tl.arange(0, 1 + _FAR_TILES)[None, :]
    batch, key_head, own_maps = batch_head // key_heads, batch_head % key_heads, batch_head * size * _FEATURES
    margins, counts = tl.zeros([_BOX], tl.float32), tl.zeros([_BOX], tl.float32)
    for box in range(_BOXES):
        member = box * queries.group // _BOXES
        head, tokens = key_head * queries.group + member, tl.load(tables.boxes + box * _BOX + within)
        live = unmasked(queries, batch, tokens, tokens >= 0)
        true_sums, predicted_sums = (
            tl.zeros([_BOX, 1 + _FAR_TILES], tl.float32),
            tl.zeros([_BOX, 1 + _FAR_TILES], tl.float32),
        )
        for tile in range(1 + _FAR_TILES):
            key_tokens = tl.load(tables.keys + (box * (1 + _FAR_TILES) + tile) * _BOX + within)
            seen = unmasked(keys, batch, key_tokens, key_tokens >= 0)
            products, common = tl.zeros([_BOX, _BOX], tl.float32), tl.zeros([_BOX], tl.float32)
            left, right = tl.zeros([_BOX, _FEATURES], tl.float32), tl.zeros([_BOX, _FEATURES], tl.float32)
            for first in range(0, size, cfg.BLOCK_K):
                dims = first + tl.arange(0, cfg.BLOCK_K)
                mean = tl.load(
                    queries.means + (batch_head * queries.group + member) * size + dims, dims < size, other=0.0
                )
                key_mean = tl.load(keys.means + batch_head * size + dims, dims < size, other=0.0)
                query = (load_rows(q, batch, head, tokens, live, dims, size) - mean[None, :]).to(tl.float16)
                key = load_rows(k, batch, key_head, key_tokens, seen, dims, size) - key_mean[None, :]
                common += tl.sum(key * mean[None, :], 1)
                products = tl.dot(query, key.to(tl.float16).T, products)
                left = tl.dot(query, _load_map(maps[1] + own_maps, dims, cfg), left)
                right = tl.dot(key.to(tl.float16), _load_map(maps[0] + own_maps, dims, cfg), right)
            predicted = tl.dot(left.to(tl.float16), right.to(tl.float16).T)
            true_sum, predicted_sum = (
                _log_sum((products + common[None, :]) * scale, seen),
                _log_sum((predicted + common[None, :]) * scale, seen),
            )
            true_sums = tl.where(tiles == tile, true_sum[:, None], true_sums)
            predicted_sums = tl.where(tiles == tile, predicted_sum[:, None], predicted_sums)
        margin = _share(true_sums, 0, rest_weight) - _share(true_sums, 1, rest_weight)
        margin -= _share(predicted_sums, 0, rest_weight) * _MIN_RATIO
        live &= margin == margin
        margins, counts = margins + tl.where(live, margin, 0.0), counts + live.to(tl.float32)
    tl.store(is_local + batch_head, tl.sum(margins) > tl.sum(counts) * _MIN_SHARE)


def find_local_heads(
    plan: Plan, sides: tuple[Side, Side], maps: Tensor, tables: Locality, scale: float, into: Tensor
) -> None:
    batch, tokens, key_heads, size = sides[1].x.shape
    inputs = [x for side in sides for x in (rows_of(side.x), SideArguments.of(side, key_heads))]
    cfg = kernel_config(HEAD_DIM=size, BLOCK_K=min(padded_head_dim(size), 128 if gpu.architecture().measured else 16))
    arguments = maps[1:].unbind(), tables, into, key_heads, scale, math.log(locality.rest_weight(tokens))
    launch(plan, _locality_kernel, batch * key_heads, *inputs, *arguments, cfg, num_stages=1)
