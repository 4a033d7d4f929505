"""The correction for inference, in four launches: sum the products, solve, test the fit, and apply it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core.grid import Grid
from vidattn.core.order import cdiv
from vidattn.variants.cluster import correction, tree
from vidattn.variants.cluster.kernels.features import whitening

_ROWS, _RIDGE, _NOISE = map(tl.constexpr, (correction.EXACT_ROWS, correction.RIDGE, correction.NOISE))
_MIN_REST, _MIN_SIZE = tl.constexpr(correction.MIN_REST), tl.constexpr(correction.MIN_SIZE)
_TRUST_ROWS, _APPLY_ROWS = tl.constexpr(32), tl.constexpr(64)
_TRUST_PARTS, _PIVOT = tl.constexpr(correction.EXACT_ROWS // _TRUST_ROWS.value), tl.constexpr(tree.FEATURES)


class _ExactRows(NamedTuple):
    """The rows that the regression is fitted on."""

    rows: Any
    mask: Any
    mask_batch: int
    mask_token: int
    heads: int


class _Fit(NamedTuple):
    """Each head's regression. All but `weights` are fp32."""

    system: (
        Any  # [B * H, 2, BLOCK_D, BLOCK_D]: the Gram matrix and the right side, and then its inverse and the weights
    )
    means: Any  # [B * H, 2, BLOCK_D]: of the sparse output, and of its error
    counts: Any  # [B * H]: the usable rows
    weights: Any  # [B * H, BLOCK_D, BLOCK_D], in the output's dtype
    offsets: Any  # [B * H, BLOCK_D]
    trials: Any  # [B * H, _TRUST_PARTS, 2]: how the predictions for rows left out agree with the errors, and their size


@triton.jit
def _kept(x: tl.tensor, usable: tl.tensor) -> tl.tensor:
    """Zeroes the rows where `usable` is 0. A mask by row on a product's operand would fail to compile."""
    x *= usable
    return tl.where(x == x, x, 0.0)


@triton.jit
def _load_probes(
    out: Rows,
    exact: Rows,
    probes: _ExactRows,
    batch_head: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    cfg: tl.constexpr,
) -> tuple[Any, ...]:
    """Returns 1 for the usable of some rows, their sparse output, and these columns of it and of its error."""
    batch, head, dims = batch_head // probes.heads, batch_head % probes.heads, tl.arange(0, cfg.BLOCK_D)
    tokens, usable = tl.load(probes.rows + places), places < _ROWS
    if probes.mask is not None:
        usable = tl.load(probes.mask + batch * probes.mask_batch + tokens * probes.mask_token) != 0
    found = load_rows(out, batch, head, tokens, usable, dims, cfg.HEAD_DIM).to(tl.float32)
    wanted = load_rows(exact, batch, head, places, usable, dims, cfg.HEAD_DIM).to(tl.float32)
    own_found = load_rows(out, batch, head, tokens, usable, columns, cfg.HEAD_DIM).to(tl.float32)
    own_errors = load_rows(exact, batch, head, places, usable, columns, cfg.HEAD_DIM).to(tl.float32) - own_found
    finite = tl.min((tl.abs(found + wanted) < float("inf")).to(tl.int32), 1) > 0
    shares = (usable & finite).to(tl.float32)[:, None]
    return shares, _kept(found, shares), _kept(own_found, shares), _kept(own_errors, shares)


@triton.jit
def _products_kernel(out: Rows, exact: Rows, probes: _ExactRows, fit: _Fit, cfg: tl.constexpr) -> None:
    """Fills some columns of one head's Gram matrix, and the same ones of its right side."""
    parts: tl.constexpr = cfg.BLOCK_D // cfg.BLOCK_N
    batch_head = (tl.program_id(0) // parts).to(tl.int64)
    dims, within = tl.arange(0, cfg.BLOCK_D), tl.arange(0, cfg.BLOCK_M)
    columns = tl.program_id(0) % parts * cfg.BLOCK_N + tl.arange(0, cfg.BLOCK_N)
    sums, squares = tl.zeros([cfg.BLOCK_M, cfg.BLOCK_D], tl.float32), tl.zeros([cfg.BLOCK_M, cfg.BLOCK_D], tl.float32)
    own_sums, error_sums = (
        tl.zeros([cfg.BLOCK_M, cfg.BLOCK_N], tl.float32),
        tl.zeros([cfg.BLOCK_M, cfg.BLOCK_N], tl.float32),
    )
    counts = tl.zeros([cfg.BLOCK_M, 1], tl.float32)
    for first in range(0, _ROWS, cfg.BLOCK_M):
        usable, found, own_found, own_errors = _load_probes(
            out, exact, probes, batch_head, first + within, columns, cfg
        )
        sums, squares, counts = sums + found, squares + found * found, counts + usable
        own_sums, error_sums = own_sums + own_found, error_sums + own_errors
    count = tl.maximum(tl.sum(counts), 1.0)
    mean, own_mean = tl.sum(sums, 0) / count, tl.sum(own_sums, 0) / count
    floor = _NOISE * tl.sum(squares) / cfg.HEAD_DIM + 1e-20
    tl.store(fit.means + batch_head * 2 * cfg.BLOCK_D + columns, own_mean)
    tl.store(fit.means + (batch_head * 2 + 1) * cfg.BLOCK_D + columns, tl.sum(error_sums, 0) / count)
    tl.store(fit.counts + batch_head, count)

    gram, right = tl.zeros([cfg.BLOCK_D, cfg.BLOCK_N], tl.float32), tl.zeros([cfg.BLOCK_D, cfg.BLOCK_N], tl.float32)
    for first in range(0, _ROWS, cfg.BLOCK_M):
        usable, found, own_found, own_errors = _load_probes(
            out, exact, probes, batch_head, first + within, columns, cfg
        )
        centred = ((found - mean[None, :]) * usable).T
        gram = tl.dot(centred, own_found - own_mean[None, :], gram, input_precision=cfg.FP32_PRECISION)
        right = tl.dot(centred, own_errors, right, input_precision=cfg.FP32_PRECISION)
    places = fit.system + (batch_head * 2 * cfg.BLOCK_D + dims)[:, None] * cfg.BLOCK_D + columns[None, :]
    tl.store(places, tl.where(dims[:, None] == columns[None, :], gram * (1.0 + _RIDGE) + floor, gram))
    tl.store(places + cfg.BLOCK_D * cfg.BLOCK_D, right)


@triton.jit
def _solve_kernel(fit: _Fit, cfg: tl.constexpr) -> None:
    """Solves one head's system in place. The blocked sweep operator turns the Gram matrix into minus its inverse."""
    size: tl.constexpr = cfg.BLOCK_D
    batch_head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    gram, places = fit.system + batch_head * 2 * size * size, dims[:, None] * size + dims[None, :]
    matrix = tl.load(gram + places)
    for first in tl.range(0, size, _PIVOT, disable_licm=True):  # The hoisted addresses would spill registers.
        own, is_own = first + tl.arange(0, _PIVOT), dims // _PIVOT == first // _PIVOT
        rows = tl.load(gram + own[:, None] * size + dims[None, :])
        root = whitening(tl.load(gram + own[:, None] * size + own[None, :]), tl.load(gram + own * (size + 1)))
        rows = tl.where(is_own[None, :], -(own[:, None] == dims[None, :]).to(tl.float32), rows)
        rows = tl.dot(root.T, rows, input_precision=cfg.FP32_PRECISION)
        matrix = tl.where(is_own[:, None] | is_own[None, :], 0.0, matrix)
        matrix -= tl.dot(rows.T, rows, input_precision=cfg.FP32_PRECISION)
        tl.store(gram + places, matrix, (dims // _PIVOT == first // _PIVOT + 1)[:, None])  # the next pivot's rows
        tl.debug_barrier()
    tl.store(gram + places, -matrix)
    tl.debug_barrier()
    solution = tl.zeros([size, size], tl.float32)
    for first in range(0, size, _PIVOT):
        own = first + tl.arange(0, _PIVOT)
        left, right = gram + dims[:, None] * size + own[None, :], gram + (size + own[:, None]) * size + dims[None, :]
        solution = tl.dot(tl.load(left), tl.load(right), solution, input_precision=cfg.FP32_PRECISION)
    tl.debug_barrier()
    tl.store(gram + size * size + places, solution)
    weights = solution.to(fit.weights.dtype.element_ty)
    tl.store(fit.weights + batch_head * size * size + places, weights)
    mean = tl.load(fit.means + batch_head * 2 * size + dims)
    mean_error = tl.load(fit.means + (batch_head * 2 + 1) * size + dims)
    tl.store(fit.offsets + batch_head * size + dims, mean_error - tl.sum(mean[:, None] * weights.to(tl.float32), 0))


@triton.jit
def _trial_kernel(out: Rows, exact: Rows, probes: _ExactRows, fit: _Fit, cfg: tl.constexpr) -> None:
    """Predicts the errors of some of a head's rows, each as if the fit had been made without it."""
    size: tl.constexpr = cfg.BLOCK_D
    batch_head, dims = (tl.program_id(0) // _TRUST_PARTS).to(tl.int64), tl.arange(0, size)
    places = tl.program_id(0) % _TRUST_PARTS * _TRUST_ROWS + tl.arange(0, _TRUST_ROWS)
    means, tokens = fit.means + batch_head * 2 * size, tl.load(probes.rows + places)
    usable, found, _, errors = _load_probes(out, exact, probes, batch_head, places, dims, cfg)
    predicted, spread = tl.zeros_like(found), tl.zeros_like(found)
    for first in range(0, size, cfg.BLOCK_N):
        inner = first + tl.arange(0, cfg.BLOCK_N)
        part = load_rows(
            out, batch_head // probes.heads, batch_head % probes.heads, tokens, tokens >= 0, inner, cfg.HEAD_DIM
        )
        part = _kept(part.to(tl.float32) - tl.load(means + inner)[None, :], usable)
        inverse = fit.system + (batch_head * 2 * size + inner)[:, None] * size + dims[None, :]
        spread = tl.dot(part, tl.load(inverse), spread, input_precision=cfg.FP32_PRECISION)
        predicted = tl.dot(part, tl.load(inverse + size * size), predicted, input_precision=cfg.FP32_PRECISION)
    leverage = (
        1.0 / tl.load(fit.counts + batch_head) + tl.sum(spread * (found - tl.load(means + dims)[None, :]), 1)[:, None]
    )
    predicted += tl.load(means + size + dims)[None, :]
    left_out = usable * (predicted - leverage * errors) / tl.maximum(1.0 - leverage, _MIN_REST)
    tl.store(fit.trials + 2 * tl.program_id(0), tl.sum(left_out * errors))
    tl.store(fit.trials + 2 * tl.program_id(0) + 1, tl.sum(left_out * left_out))


@triton.jit
def _apply_kernel(video: Rows, fit: _Fit, length: tl.tensor, heads: tl.tensor, cfg: tl.constexpr) -> None:
    program, tiles, dims = tl.program_id(0).to(tl.int64), tl.cdiv(length, _APPLY_ROWS), tl.arange(0, cfg.BLOCK_D)
    batch, head = program // heads // tiles, program % heads
    batch_head, tokens = batch * heads + head, program // heads % tiles * _APPLY_ROWS + tl.arange(0, _APPLY_ROWS)
    parts = tl.arange(0, 16)
    trials = fit.trials + 2 * (batch_head * _TRUST_PARTS + parts)
    agreement, size = (
        tl.load(trials, parts < _TRUST_PARTS, other=0.0),
        tl.load(trials + 1, parts < _TRUST_PARTS, other=0.0),
    )
    trust = tl.minimum(tl.maximum(tl.sum(agreement) / tl.maximum(tl.sum(size), _MIN_SIZE), 0.0), 1.0)
    acc = tl.zeros([_APPLY_ROWS, cfg.BLOCK_D], tl.float32)
    for first in range(0, cfg.BLOCK_D, cfg.BLOCK_K):
        inner = first + tl.arange(0, cfg.BLOCK_K)
        rows = load_rows(video, batch, head, tokens, tokens < length, inner, cfg.HEAD_DIM)
        part = tl.load(fit.weights + (batch_head * cfg.BLOCK_D + inner)[:, None] * cfg.BLOCK_D + dims[None, :])
        acc = tl.dot(rows, part, acc, input_precision=cfg.INPUT_PRECISION)
    acc += tl.load(fit.offsets + batch_head * cfg.BLOCK_D + dims)[None, :]
    acc = (trust * acc).to(video.data.dtype.element_ty)
    found = load_rows(video, batch, head, tokens, tokens < length, dims, cfg.HEAD_DIM)
    tl.debug_barrier()  # The rows are overwritten where they lie.
    store_rows(
        video, batch, head, tokens, tokens < length, dims, cfg.HEAD_DIM, found.to(tl.float32) + acc.to(tl.float32)
    )


def correct(plan: Plan, out: Tensor, exact: Tensor, rows: Tensor, grid: Grid, query_mask: Tensor | None) -> None:
    batch, _, heads, size = out.shape
    batch_heads, width, item_size = batch * heads, padded_head_dim(size), out.element_size()
    columns, depth = min(width, 32), min(width, 128 if item_size == 2 else 32)
    precisions = {"INPUT_PRECISION": gpu.dot_precision(item_size), "FP32_PRECISION": gpu.dot_precision(4)}
    step = 64 if gpu.architecture().measured else 32
    cfg = kernel_config(HEAD_DIM=size, BLOCK_D=width, BLOCK_M=step, BLOCK_N=columns, BLOCK_K=depth, **precisions)

    def table(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return plan.empty((batch_heads, *shape), dtype)

    weights = table(width, width, dtype=out.dtype)
    fit = _Fit(table(2, width, width), table(2, width), table(), weights, table(width), table(_TRUST_PARTS.value, 2))
    mask_batch, mask_token = (0, 0) if query_mask is None else query_mask.stride()
    probes = rows_of(out), rows_of(exact), _ExactRows(rows, query_mask, mask_batch, mask_token, heads)
    launch(plan, _products_kernel, batch_heads * width // columns, *probes, fit, cfg, num_warps=8, num_stages=1)
    launch(plan, _solve_kernel, batch_heads, fit, cfg, num_warps=8, num_stages=1)
    launch(plan, _trial_kernel, batch_heads * _TRUST_PARTS.value, *probes, fit, cfg, num_warps=8, num_stages=1)
    video = rows_of(out.narrow(1, grid.start, grid.tokens))
    programs = batch_heads * cdiv(grid.tokens, _APPLY_ROWS.value)
    launch(plan, _apply_kernel, programs, video, fit, grid.tokens, heads, cfg, num_warps=4, num_stages=1)
