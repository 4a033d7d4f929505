"""The (token, key tile) pairs of a part of a call, sorted by key tile, and the pieces that programs take of them.

A `batch_head` is one key head of one sample, with its group of query heads. A part is some of those and some of their
tokens. Within it, pairs are numbered by (batch_head, token, slot), and key tiles by (batch_head, tile).
Partial results lie in the sorted order, as scattered writes cost far more than scattered reads.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton.gpu import dot_precision
from vidattn.backends.triton.launch import KernelConfig, kernel_config, launch
from vidattn.backends.triton.tiles import Tiles, padded_head_dim
from vidattn.core import settings
from vidattn.core.layouts import Tokens
from vidattn.core.order import cdiv
from vidattn.core.softmax import Softmax

_TOKENS, _SLOTS = tl.constexpr(32), tl.constexpr(32)
_PLACES = tl.constexpr(1024)
MERGE_ROWS = tl.constexpr(16)


class TokenPart(NamedTuple):
    first_batch_head: int
    batch_heads: int
    first_token: int
    tokens: int
    slots: int  # for each token
    tiles: int  # for each batch_head
    key_heads: int
    queries: int
    keys: int


class Pairs(NamedTuple):
    place_of: Any  # by pair: its place among the sorted ones, or -1 if it is not in use
    sorted_tiles: Any  # The number after the last tile marks a pair that is not in use.
    sorted_tokens: Any
    starts: Any  # by tile: where its pairs start among the sorted ones
    key_order: Any


class Piece(NamedTuple):
    """Rows `first` to `end`, where a row is one query head of one sorted pair."""

    tile: Any
    first: Any
    end: Any


class Partition(NamedTuple):
    """How a call is cut into parts, so that its partial results fit the scratch memory."""

    tiles: Tiles
    cfg: KernelConfig
    slots: int
    batch_heads: int  # the most in one part
    tokens: int
    cut: int

    @property
    def pairs(self) -> int:
        return self.batch_heads * self.tokens * self.slots


@triton.jit
def _tile_kernel(chosen: tl.tensor, top: tl.tensor, tile_of: tl.tensor, part: TokenPart, cfg: tl.constexpr) -> None:
    """Gives each pair its key tile. A block too large for a program is several tiles. Repeats and strays get none."""
    tokens, slots, tiles = part.tokens, part.slots, part.tiles
    split = slots // top
    batch_head = tl.program_id(0) // tl.cdiv(tokens, _TOKENS)
    rows = tl.program_id(0) % tl.cdiv(tokens, _TOKENS) * _TOKENS + tl.arange(0, _TOKENS)
    source = (part.first_batch_head + batch_head).to(tl.int64) * part.queries + part.first_token + rows
    for first in range(0, slots, _SLOTS):
        columns = first + tl.arange(0, _SLOTS)
        places = (columns // split)[None, :]
        inside = (rows < tokens)[:, None] & (columns < slots)[None, :]
        blocks = tl.load(chosen + source[:, None] * top + places, inside, other=-1)
        used = (blocks >= 0) & (blocks < tiles // split)
        for earlier in range(0 if cfg.DISTINCT else top):
            other = tl.load(chosen + source * top + earlier, rows < tokens, other=-1)
            used &= (blocks != other[:, None]) | (places <= earlier)
        tile = tl.where(
            used, batch_head * tiles + blocks * split + (columns % split)[None, :], part.batch_heads * tiles
        )
        tl.store(tile_of + (batch_head * tokens + rows)[:, None] * slots + columns[None, :], tile, inside)


@triton.jit
def _places_kernel(sorted_pairs: tl.tensor, pairs: Pairs, part: TokenPart) -> None:
    places = tl.program_id(0) * _PLACES + tl.arange(0, _PLACES)
    inside = places < part.batch_heads * part.tokens * part.slots
    pair = tl.load(sorted_pairs + places, inside, other=0).to(tl.int32)
    used = tl.load(pairs.sorted_tiles + places, inside, other=0) < part.batch_heads * part.tiles
    tl.store(pairs.place_of + pair, tl.where(used, places, -1), inside)
    tl.store(pairs.sorted_tokens + places, part.first_token + pair // part.slots % part.tokens, inside)


@triton.jit
def find_piece(pairs: Pairs, part: TokenPart, cfg: tl.constexpr) -> Piece:
    """Returns the program's piece. The sorted pairs are cut at each tile's start, and at each multiple of `cfg.CUT`."""
    program, tiles = tl.program_id(0), part.batch_heads * part.tiles
    at_multiple = program >= tiles
    multiple = (program - tiles) * cfg.CUT
    tile = tl.where(at_multiple, tl.load(pairs.sorted_tiles + multiple, at_multiple, other=0).to(tl.int32), program)
    start, end = tl.load(pairs.starts + tile), tl.load(pairs.starts + tl.minimum(tile + 1, tiles))
    first = tl.where(at_multiple, multiple, start)
    end = tl.where(at_multiple & (first == start), first, tl.minimum(end, (first // cfg.CUT + 1) * cfg.CUT))
    return Piece(tile, first * cfg.GROUP, end * cfg.GROUP)


@triton.jit
def tile_keys(
    tile: tl.tensor, within: tl.tensor, pairs: Pairs, part: TokenPart, cfg: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the sample, the key head and the keys at these places of a tile."""
    tiles = part.tiles
    batch_head = part.first_batch_head + tile // tiles
    batch = batch_head // part.key_heads
    keys = tl.load(pairs.key_order + (batch.to(tl.int64) * tiles + tile % tiles) * cfg.BLOCK_N + within)
    return batch, batch_head % part.key_heads, keys


@triton.jit
def piece_rows(piece: Piece, rows: tl.tensor, pairs: Pairs, cfg: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns which of these rows exist, their tokens, their heads in the group, and their partial results' rows."""
    live = rows < piece.end
    return live, tl.load(pairs.sorted_tokens + rows // cfg.GROUP, live, other=0), rows % cfg.GROUP, rows.to(tl.int64)


@triton.jit
def partial_rows(
    pairs: Pairs, pair: tl.tensor, heads: tl.tensor, live: tl.tensor, cfg: tl.constexpr
) -> tuple[Any, Any]:
    """Returns, as columns, whether these query heads' pairs have a partial result, and its row."""
    places = tl.load(pairs.place_of + pair[:, None], live[:, None], other=-1)
    return places >= 0, places.to(tl.int64) * cfg.GROUP + (heads % cfg.GROUP)[:, None]


@triton.jit
def sees(queries: tl.tensor, keys: tl.tensor, part: TokenPart, cfg: tl.constexpr) -> tl.tensor:
    seen = keys >= 0
    if cfg.CAUSAL:
        seen &= keys <= queries + (part.keys - part.queries)
    return seen


@triton.jit
def merged_rows(part: TokenPart, cfg: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns a merging program's sample, and whether each row exists, its token, its query head and its first pair."""
    count = part.tokens * cfg.GROUP
    batch_head = tl.program_id(0) // tl.cdiv(count, MERGE_ROWS)
    rows = tl.program_id(0) % tl.cdiv(count, MERGE_ROWS) * MERGE_ROWS + tl.arange(0, MERGE_ROWS)
    whole, key_heads = part.first_batch_head + batch_head, part.key_heads
    tokens, heads = part.first_token + rows // cfg.GROUP, whole % key_heads * cfg.GROUP + rows % cfg.GROUP
    pair = (batch_head * part.tokens + rows // cfg.GROUP).to(tl.int64) * part.slots
    return whole // key_heads, rows < count, tokens, heads, pair


def partition(tiles: Tiles, q: Tensor, v: Tensor, layout: Tokens, softmax: Softmax) -> Partition:
    batch, length, heads, head_size = q.shape
    group, widest, limits = heads // v.shape[2], max(head_size, v.shape[3]), settings.current()
    block_n = min(tiles.block_n, layout.key_block)
    tiles = tiles._replace(block_n=block_n, num_warps=max(4, tiles.num_warps * block_n // tiles.block_n))
    slots, cut = layout.chosen.shape[3] * layout.key_block // block_n, cdiv(limits.token_split_rows, group)
    # A pair costs its partial rows and their statistics, and some 32 bytes in the sort.
    most = max(1, limits.token_scratch_bytes // (slots * (group * (widest * q.element_size() + 8) + 32)))
    cfg = kernel_config(
        BLOCK_M=tiles.block_m,
        BLOCK_N=block_n,
        GROUP=group,
        CUT=cut,
        HEAD_DIM=head_size,
        BLOCK_D=padded_head_dim(head_size),
        HEAD_DIM_V=v.shape[3],
        BLOCK_DV=padded_head_dim(v.shape[3]),
        INPUT_PRECISION=dot_precision(q.element_size()),
        CAUSAL=layout.causal,
        DISTINCT=layout.distinct,
        SOFTPICK=softmax.softpick_eps is not None,
        SOFTCAP=False,
        QUANT_BLOCK=0,
    )
    batch_heads, tokens = (
        cdiv(n, cdiv(n, max(1, m))) for n, m in ((batch * v.shape[2], most // length), (length, most))
    )
    return Partition(tiles, cfg, slots, batch_heads, tokens, cut)


class SortedPart(NamedTuple):
    """A part with its sorted pairs, and the programs of each kind of kernel that works on it."""

    part: TokenPart
    pairs: Pairs
    tiles: int
    pieces: int
    merges: int


def _sort(tile_of: Tensor, sorted_pairs: Tensor, pairs: Pairs, tiles: Tensor) -> None:
    # Stable, so that dk and dv are summed in the same order every time.
    torch.sort(tile_of, stable=True, out=(pairs.sorted_tiles, sorted_pairs))
    torch.searchsorted(pairs.sorted_tiles, tiles, out_int32=True, out=pairs.starts)


def sorted_parts(plan: Plan, q: Tensor, v: Tensor, layout: Tokens, cuts: Partition) -> Iterator[SortedPart]:
    """Yields each part, after adding the steps that sort its pairs."""
    batch, key_heads, length, top = layout.chosen.shape
    tiles, device = layout.key_order.shape[1] // cuts.tiles.block_n, plan.target.device
    count = cuts.batch_heads * tiles + 1
    # Short numbers halve the passes of the radix sort.
    kind = torch.int16 if count <= 2**15 else torch.int32
    with plan.once():
        numbers = plan.compute((count,), kind, lambda: torch.arange(count, dtype=kind, device=device))
    for first_batch_head in range(0, batch * key_heads, cuts.batch_heads):
        for first_token in range(0, length, cuts.tokens):
            batch_heads = min(cuts.batch_heads, batch * key_heads - first_batch_head)
            tokens = min(cuts.tokens, length - first_token)
            part = TokenPart(
                first_batch_head, batch_heads, first_token, tokens, cuts.slots, tiles, key_heads, length, v.shape[1]
            )
            size = batch_heads * tokens * cuts.slots
            tile_of, sorted_tiles, sorted_pairs = (plan.empty((size,), own) for own in (kind, kind, torch.int64))
            place_of, sorted_tokens, starts = (plan.empty((n,), torch.int32) for n in (size, size, count))
            pairs = Pairs(place_of, sorted_tiles, sorted_tokens, starts, layout.key_order)
            launch(
                plan,
                _tile_kernel,
                batch_heads * cdiv(tokens, _TOKENS.value),
                layout.chosen,
                top,
                tile_of,
                part,
                cuts.cfg,
            )
            plan.call(_sort, tile_of, sorted_pairs, pairs, numbers)
            launch(plan, _places_kernel, cdiv(size, _PLACES.value), sorted_pairs, pairs, part)
            merges = batch_heads * cdiv(tokens * q.shape[2] // key_heads, MERGE_ROWS.value)
            yield SortedPart(part, pairs, batch_heads * tiles, batch_heads * tiles + cdiv(size, cuts.cut), merges)
