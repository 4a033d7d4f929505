"""The correction for inference, in three launches: fit the regression, scale it by its trust, and apply it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.gpu import dot_precision
from vidattn.backends.triton.launch import kernel_config, launch
from vidattn.backends.triton.memory import Rows, load_rows, rows_of, store_rows
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.core.grid import Grid
from vidattn.core.order import cdiv
from vidattn.variants.cluster import correction

_ROWS, _RIDGE, _NOISE = map(tl.constexpr, (correction.EXACT_ROWS, correction.RIDGE, correction.NOISE))
_MIN_REST, _MIN_SIZE = tl.constexpr(correction.MIN_REST), tl.constexpr(correction.MIN_SIZE)
_FIT_ROWS, _APPLY_ROWS = tl.constexpr(16), tl.constexpr(128)


class _Probes(NamedTuple):
    """The rows that the regression is fitted on."""

    rows: Any
    mask: Any
    mask_batch: int
    mask_token: int
    heads: int


class _Fit(NamedTuple):
    """Each head's regression, in fp32."""

    solution: Any  # [B * H, BLOCK_D, 2 * BLOCK_D]: the weights, and then the inverse of the Gram matrix
    means: Any  # [B * H, 2, BLOCK_D]: of the sparse output, and of its error
    counts: Any  # [B * H]: the usable rows


@triton.jit
def _load_probes(
    out: Rows, exact: Rows, probes: _Probes, unit: tl.tensor, first: tl.tensor, columns: tl.tensor, cfg: tl.constexpr
) -> tuple[Any, ...]:
    """Returns which of some rows are usable, their sparse output, and these columns of it and of the exact one."""
    batch, head, dims = unit // probes.heads, unit % probes.heads, tl.arange(0, cfg.BLOCK_D)
    places = first + tl.arange(0, _FIT_ROWS)
    tokens, usable = tl.load(probes.rows + places), places < _ROWS
    if probes.mask is not None:
        usable = tl.load(probes.mask + batch * probes.mask_batch + tokens * probes.mask_token) != 0
    found = load_rows(out, batch, head, tokens, usable, dims, cfg.HEAD_DIM).to(tl.float32)
    wanted = load_rows(exact, batch, head, places, usable, dims, cfg.HEAD_DIM).to(tl.float32)
    own_found = load_rows(out, batch, head, tokens, usable, columns, cfg.HEAD_DIM).to(tl.float32)
    own_wanted = load_rows(exact, batch, head, places, usable, columns, cfg.HEAD_DIM).to(tl.float32)
    finite = tl.min((tl.abs(found + wanted) < float("inf")).to(tl.int32), 1) > 0
    usable = (usable & finite)[:, None]
    return usable, tl.where(usable, found, 0.0), tl.where(usable, own_found, 0.0), tl.where(usable, own_wanted, 0.0)


@triton.jit
def _solve(matrix: tl.tensor, right: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Solves a positive definite system by Gauss-Jordan elimination, which needs no pivoting there."""
    dims, pivots = tl.arange(0, cfg.BLOCK_D), tl.full([cfg.BLOCK_D], 1.0, tl.float32)
    for step in range(cfg.HEAD_DIM):
        here = dims == step
        column, row = tl.sum(tl.where(here[None, :], matrix, 0.0), 1), tl.sum(tl.where(here[:, None], matrix, 0.0), 0)
        pivot = tl.sum(tl.where(here, row, 0.0))
        factors = tl.where(here, 0.0, column / pivot)[:, None]
        matrix -= factors * row[None, :]
        right -= factors * tl.sum(tl.where(here[:, None], right, 0.0), 0)[None, :]
        pivots = tl.where(here, pivot, pivots)
    return right / pivots[:, None]


@triton.jit
def _fit_kernel(out: Rows, exact: Rows, probes: _Probes, fit: _Fit, cfg: tl.constexpr) -> None:
    """Solves for some columns of one head's `solution`."""
    parts: tl.constexpr = 2 * cfg.BLOCK_D // cfg.BLOCK_N
    unit, dims = (tl.program_id(0) // parts).to(tl.int64), tl.arange(0, cfg.BLOCK_D)
    columns = tl.program_id(0) % parts * cfg.BLOCK_N + tl.arange(0, cfg.BLOCK_N)
    sums, squares = tl.zeros([_FIT_ROWS, cfg.BLOCK_D], tl.float32), tl.zeros([_FIT_ROWS, cfg.BLOCK_D], tl.float32)
    error_sums, counts = tl.zeros([_FIT_ROWS, cfg.BLOCK_N], tl.float32), tl.zeros([_FIT_ROWS, 1], tl.float32)
    for first in range(0, _ROWS, _FIT_ROWS):
        usable, found, own_found, own_wanted = _load_probes(out, exact, probes, unit, first, columns % cfg.BLOCK_D, cfg)
        sums += found
        squares += found * found
        error_sums += own_wanted - own_found
        counts += usable.to(tl.float32)
    count = tl.maximum(tl.sum(counts), 1.0)
    mean, floor = tl.sum(sums, 0) / count, _NOISE * tl.sum(squares) / cfg.HEAD_DIM + 1e-20
    means = fit.means + unit * 2 * cfg.BLOCK_D
    tl.store(means + cfg.BLOCK_D + columns, tl.sum(error_sums, 0) / count, columns < cfg.BLOCK_D)
    if tl.program_id(0) % parts == 0:
        tl.store(means + dims, mean)
        tl.store(fit.counts + unit, count)

    gram, right = tl.zeros([cfg.BLOCK_D, cfg.BLOCK_D], tl.float32), tl.zeros([cfg.BLOCK_D, cfg.BLOCK_N], tl.float32)
    for first in range(0, _ROWS, _FIT_ROWS):
        usable, found, own_found, own_wanted = _load_probes(out, exact, probes, unit, first, columns % cfg.BLOCK_D, cfg)
        centred = tl.where(usable, found - mean[None, :], 0.0)
        gram = tl.dot(centred.T, centred, gram, input_precision="ieee")
        right = tl.dot(centred.T, own_wanted - own_found, right, input_precision="ieee")
    gram = tl.where(dims[:, None] == dims[None, :], gram * (1.0 + _RIDGE) + floor, gram)
    identity = (dims[:, None] + cfg.BLOCK_D == columns[None, :]).to(tl.float32)
    solved = _solve(gram, tl.where((columns < cfg.BLOCK_D)[None, :], right, identity), cfg)
    tl.store(fit.solution + (unit * cfg.BLOCK_D + dims)[:, None] * 2 * cfg.BLOCK_D + columns[None, :], solved)


@triton.jit
def _trust_kernel(
    out: Rows, exact: Rows, probes: _Probes, fit: _Fit, weights: tl.tensor, offsets: tl.tensor, cfg: tl.constexpr
) -> None:
    """Writes one head's weights and offset, with the share of its fit that best predicts the rows left out."""
    unit, dims = tl.program_id(0).to(tl.int64), tl.arange(0, cfg.BLOCK_D)
    means, solution = fit.means + unit * 2 * cfg.BLOCK_D, fit.solution + unit * 2 * cfg.BLOCK_D * cfg.BLOCK_D
    mean, mean_error = tl.load(means + dims), tl.load(means + cfg.BLOCK_D + dims)
    agreement, size = 0.0, 0.0
    for first in range(0, _ROWS, _FIT_ROWS):
        usable, found, _, wanted = _load_probes(out, exact, probes, unit, first, dims, cfg)
        tokens, errors = tl.load(probes.rows + first + tl.arange(0, _FIT_ROWS)), wanted - found
        predicted, spread = tl.zeros_like(found), tl.zeros_like(found)
        for start in range(0, cfg.BLOCK_D, 16):
            inner = start + tl.arange(0, 16)
            part = load_rows(out, unit // probes.heads, unit % probes.heads, tokens, tokens >= 0, inner, cfg.HEAD_DIM)
            part = tl.where(usable, part.to(tl.float32) - tl.load(means + inner)[None, :], 0.0)
            places = solution + inner[:, None] * 2 * cfg.BLOCK_D + dims[None, :]
            predicted = tl.dot(part, tl.load(places), predicted, input_precision="ieee")
            spread = tl.dot(part, tl.load(places + cfg.BLOCK_D), spread, input_precision="ieee")
        leverage = 1.0 / tl.load(fit.counts + unit) + tl.sum(spread * (found - mean[None, :]), 1)[:, None]
        left_out = (predicted + mean_error[None, :] - leverage * errors) / tl.maximum(1.0 - leverage, _MIN_REST)
        left_out = tl.where(usable, left_out, 0.0)
        agreement, size = agreement + tl.sum(left_out * errors), size + tl.sum(left_out * left_out)
    trust = tl.minimum(tl.maximum(agreement / tl.maximum(size, _MIN_SIZE), 0.0), 1.0)
    fitted = trust * tl.load(solution + dims[:, None] * 2 * cfg.BLOCK_D + dims[None, :])
    fitted = (fitted + (dims[:, None] == dims[None, :]).to(tl.float32)).to(weights.dtype.element_ty)
    tl.store(weights + (unit * cfg.BLOCK_D + dims)[:, None] * cfg.BLOCK_D + dims[None, :], fitted)
    offset = mean + trust * mean_error - tl.sum(mean[:, None] * fitted.to(tl.float32), 0)
    tl.store(offsets + unit * cfg.BLOCK_D + dims, offset)


@triton.jit
def _apply_kernel(
    video: Rows, weights: tl.tensor, offsets: tl.tensor, length: tl.tensor, heads: tl.tensor, cfg: tl.constexpr
) -> None:
    program, tiles, dims = tl.program_id(0).to(tl.int64), tl.cdiv(length, _APPLY_ROWS), tl.arange(0, cfg.BLOCK_D)
    batch, head = program // heads // tiles, program % heads
    unit, tokens = batch * heads + head, program // heads % tiles * _APPLY_ROWS + tl.arange(0, _APPLY_ROWS)
    acc = tl.zeros([_APPLY_ROWS, cfg.BLOCK_D], tl.float32)
    for first in range(0, cfg.BLOCK_D, cfg.BLOCK_N):
        inner = first + tl.arange(0, cfg.BLOCK_N)
        rows = load_rows(video, batch, head, tokens, tokens < length, inner, cfg.HEAD_DIM)
        part = tl.load(weights + (unit * cfg.BLOCK_D + inner)[:, None] * cfg.BLOCK_D + dims[None, :])
        acc = tl.dot(rows, part, acc, input_precision=cfg.INPUT_PRECISION)
    tl.debug_barrier()  # The rows are overwritten where they lie.
    acc += tl.load(offsets + unit * cfg.BLOCK_D + dims).to(tl.float32)[None, :]
    store_rows(video, batch, head, tokens, tokens < length, dims, cfg.HEAD_DIM, acc)


def correct(plan: Plan, out: Tensor, exact: Tensor, rows: Tensor, grid: Grid, query_mask: Tensor | None) -> None:
    batch, _, heads, size = out.shape
    units, width, precision = batch * heads, padded_head_dim(size), dot_precision(out.element_size())
    columns = min(width, 32)
    cfg = kernel_config(HEAD_DIM=size, BLOCK_D=width, BLOCK_N=columns, INPUT_PRECISION=precision)
    fit = _Fit(*(plan.empty((units, *shape), torch.float32) for shape in ((width, 2 * width), (2, width), ())))
    weights, offsets = plan.empty((units, width, width), out.dtype), plan.empty((units, width), out.dtype)
    mask_batch, mask_token = (0, 0) if query_mask is None else query_mask.stride()
    probes = rows_of(out), rows_of(exact), _Probes(rows, query_mask, mask_batch, mask_token, heads)
    launch(plan, _fit_kernel, units * 2 * width // columns, *probes, fit, cfg, num_warps=8, num_stages=1)
    launch(plan, _trust_kernel, units, *probes, fit, weights, offsets, cfg, num_warps=8, num_stages=1)
    video, programs = rows_of(out.narrow(1, grid.start, grid.tokens)), units * cdiv(grid.tokens, _APPLY_ROWS.value)
    launch(plan, _apply_kernel, programs, video, weights, offsets, grid.tokens, heads, cfg, num_warps=8, num_stages=2)
