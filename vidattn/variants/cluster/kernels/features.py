"""The few directions in which tokens differ most in their logits, and each token's place along them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.gpu import architecture, dot_precision
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.variants.cluster import tree
from vidattn.variants.cluster.kernels.moments import SideArguments, unmasked
from vidattn.variants.cluster.tree import Side, Trees

_FEATURES, _TURNS, _MIN_PIVOT = map(tl.constexpr, (tree.FEATURES, tree.MAP_TURNS, tree.MIN_PIVOT))
_SUBTREE, _SQUEEZE = tl.constexpr(tree.SUBTREE), tl.constexpr(tree.SQUEEZE)
_PROJECTED_ROWS = 64


@triton.jit
def whitening(gram: tl.tensor, diagonal: tl.tensor) -> tl.tensor:
    """Returns the inverse of the upper Cholesky factor, with zeros for the columns that depend on earlier ones.

    Each step eliminates one row, and leaves that row of the inverse in its place.
    """
    rows, columns = tl.arange(0, _FEATURES)[:, None], tl.arange(0, _FEATURES)[None, :]
    floors, pivots = diagonal[None, :] * _MIN_PIVOT + 1e-30, tl.zeros([1, _FEATURES], tl.float32)
    for step in range(_FEATURES):
        here = columns == step
        row = tl.sum(tl.where(rows == step, gram, 0.0), 0)[None, :]
        gram = tl.where(rows == step, here.to(tl.float32), gram)
        column = tl.sum(tl.where(here, gram, 0.0), 1)[:, None]
        pivots = tl.where(here & (row > floors), row, pivots)
        pivot = tl.sum(tl.where(here, pivots, 0.0), 1)[:, None]
        gram -= column * tl.where((columns > step) & (pivot > 0.0), row * (1.0 / tl.maximum(pivot, 1e-30)), 0.0)
    return tl.where((rows <= columns) & (pivots > 0.0), gram * tl.rsqrt(tl.maximum(pivots, 1e-30)), 0.0)


@triton.jit
def _directions_kernel(covariances: tl.tensor, first_map: tl.tensor, maps: tl.tensor, cfg: tl.constexpr) -> None:
    size: tl.constexpr = cfg.HEAD_DIM
    dims, features = tl.arange(0, cfg.BLOCK_D)[:, None], tl.arange(0, _FEATURES)
    batch_head, within = tl.program_id(0).to(tl.int64), dims * _FEATURES + features[None, :]
    basis = tl.load(first_map + within, dims < size, other=0.0)
    partner = maps + (2 * tl.num_programs(0) + batch_head) * size * _FEATURES + within
    for turn in range(_TURNS + 1):
        matrix = (1 - turn % 2) * tl.num_programs(0) + batch_head
        covariance, own = covariances + matrix * size * size, maps + matrix * size * _FEATURES
        tl.store(own + within, basis, dims < size)
        tl.debug_barrier()
        image = tl.zeros([cfg.BLOCK_D, _FEATURES], tl.float32)
        for first in range(0, size, cfg.BLOCK_K):
            inner = first + tl.arange(0, cfg.BLOCK_K)
            inside = (dims < size) & (inner < size)[None, :]
            left = tl.load(covariance + dims * size + inner[None, :], inside, other=0.0)
            right = tl.load(own + inner[:, None] * _FEATURES + features[None, :], (inner < size)[:, None], other=0.0)
            image = tl.dot(left, right, image, input_precision=cfg.INPUT_PRECISION)
        diagonal = tl.sum(basis * image, 0)
        tl.debug_barrier()
        factor = tl.rsqrt(tl.sum(diagonal) + 1e-8)
        tl.store(own + within, basis * factor, dims < size)
        if turn < _TURNS:
            whitened = whitening(tl.dot(basis.T, image, input_precision=cfg.INPUT_PRECISION), diagonal)
            if turn == _TURNS - 1:
                tl.store(partner, tl.dot(basis, whitened, input_precision=cfg.INPUT_PRECISION), dims < size)
            basis = tl.dot(image, whitened, input_precision=cfg.INPUT_PRECISION)
        else:
            tl.store(partner, tl.load(partner, dims < size) / factor, dims < size)


def directions(plan: Plan, covariances: Tensor, first: Tensor, maps: Tensor) -> None:
    size = maps.shape[2]
    width = padded_head_dim(size)
    cfg = kernel_config(
        HEAD_DIM=size, BLOCK_D=width, BLOCK_K=min(width, 4096 // width), INPUT_PRECISION=dot_precision(4)
    )
    stages = 2 if architecture().measured else 1
    launch(plan, _directions_kernel, maps.shape[1], covariances, first, maps, cfg, num_stages=stages)


@triton.jit
def _project(
    x: Rows,
    side: SideArguments,
    maps: tl.tensor,
    features: tl.tensor,
    members: tl.tensor,
    program: tl.tensor,
    key_heads: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Stores the features and members of one tile of one head."""
    size: tl.constexpr = cfg.HEAD_DIM
    heads, tiles = key_heads * side.group, tl.cdiv(side.tokens, _SUBTREE) * (_SUBTREE // cfg.BLOCK_M)
    head, tile, batch = program % heads, program // heads % tiles, (program // heads // tiles).to(tl.int64)
    tokens, columns = tile * cfg.BLOCK_M + tl.arange(0, cfg.BLOCK_M), tl.arange(0, _FEATURES)[None, :]
    row, live = batch * heads + head, unmasked(side, batch, tokens, tokens < side.tokens)
    maps += (batch * key_heads + head // side.group) * size * _FEATURES
    mapped = tl.zeros([cfg.BLOCK_M, _FEATURES], tl.float32)
    for first in tl.static_range(0, size, cfg.BLOCK_K):
        dims = first + tl.arange(0, cfg.BLOCK_K)
        rows = load_rows(x, batch, head, tokens, live, dims, size)
        centred = (rows - tl.load(side.means + row * size + dims, dims < size, other=0.0)[None, :]).to(rows.dtype)
        part = tl.load(maps + dims[:, None] * _FEATURES + columns, dims[:, None] < size, other=0.0)
        mapped = tl.dot(centred, part.to(rows.dtype), mapped, input_precision=cfg.INPUT_PRECISION)
    squares = tl.sum(mapped * mapped, 1) + tl.load(side.spreads + row) * _SQUEEZE
    valid, places = live & (squares < float("inf")), row * tiles * cfg.BLOCK_M + tokens
    squeezed = tl.where(valid[:, None], mapped * tl.rsqrt(squares)[:, None], 0.0)
    tl.store(features + places[:, None] * _FEATURES + columns, squeezed)
    tl.store(members + places, tl.where(valid, tokens, -1 - tokens))


@triton.jit
def _project_kernel(
    q: Rows,
    queries: SideArguments,
    k: Rows,
    keys: SideArguments,
    maps: tl.tuple,
    features: tl.tuple,
    members: tl.tuple,
    query_programs: tl.tensor,
    key_heads: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < query_programs:
        _project(q, queries, maps[0], features[0], members[0], program, key_heads, cfg)
    else:
        _project(k, keys, maps[1], features[1], members[1], program - query_programs, key_heads, cfg)


def project(plan: Plan, sides: tuple[Side, Side], maps: Tensor, trees: tuple[Trees, Trees]) -> None:
    features, members = (trees[0].features, trees[1].features), (trees[0].members, trees[1].members)
    x = sides[1].x
    key_heads, size = x.shape[2:]
    depth = min(padded_head_dim(size), 32 if x.dtype == torch.float32 else 128)
    cfg = kernel_config(
        HEAD_DIM=size, BLOCK_M=_PROJECTED_ROWS, BLOCK_K=depth, INPUT_PRECISION=dot_precision(x.element_size())
    )
    inputs = [x for side in sides for x in (rows_of(side.x), SideArguments.of(side, key_heads))]
    programs = [len(own) * own.shape[1] // _PROJECTED_ROWS for own in features]
    launch(
        plan, _project_kernel, sum(programs), *inputs, maps[:2].unbind(), features, members, programs[0], key_heads, cfg
    )
