"""Which tile a program takes, and which tiles of the other side its inner loop visits.

The loop takes its partial tiles first, under a mask, and then the full ones without. A block-sparse loop follows a
list. Any other is a band of consecutive tiles, rotated so that both of its ends come first.

With `cfg.GATHER`, a step's tile is two entries of the list. A list of odd length starts with its first entry twice,
and the copy is masked. With `cfg.PAIRS`, a program's tile is two key blocks that share a list.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vidattn.backends.triton.softmax import SoftmaxParams, mask_scores

SLOT_ALIGNMENT = tl.constexpr(128)  # A sequence's per-query statistics start at a multiple of this, and fill one.


class Sizes(NamedTuple):
    tiles: int  # programs for one head of one sample
    heads: int
    group: int  # query heads for each key head
    queries: int  # tokens
    query_slots: int
    keys: int
    key_slots: int
    left: int
    right: int
    sequences: int
    splits: int


class Tables(NamedTuple):
    """The tensors of AttentionParams, and the block lists. Those that a call lacks are None."""

    query_order: Any = None
    order_batch: int = 0
    order_head: int = 0
    key_valid: Any = None
    keep: Any = None
    group_sizes: Any = None
    centroid_bias: Any = None
    centroid_bias_grad: Any = None
    headers: Any = None
    entries: Any = None
    query_bounds: Any = None
    key_bounds: Any = None
    dropout_seeds: Any = None


class WorkTile(NamedTuple):
    """A tile of the outer loop. `first` is its first row within its sequence, which starts at `*_start`."""

    batch: Any
    head: Any
    key_head: Any
    key_row: Any  # of the key head in a tensor [B, Hk, ...]
    first: Any
    query_start: Any
    queries: Any
    key_start: Any
    keys: Any
    slot_start: Any  # of the sequence, in a head's per-query statistics
    split: Any  # its share of the keys


class InnerLoop(NamedTuple):
    masked_steps: Any
    steps: Any
    origin: Any  # the list's address, or the band's first tile
    end: Any  # the list's length, or the band's last tile + 1


@triton.jit
def _find_sequence(bounds: tl.tensor, sequences: tl.tensor, tile: tl.tensor, cfg: tl.constexpr) -> tuple[Any, Any]:
    """Returns a tile's sequence, and its number within it.

    Sequence i has the tiles from bounds[i] // BLOCK_OUTER + i on. That needs no longest length.
    """
    low, high = tile * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(bounds + middle) // cfg.BLOCK_OUTER + middle <= tile
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low, tile - tl.load(bounds + low) // cfg.BLOCK_OUTER - low


@triton.jit
def program_tile(sizes: Sizes, tables: Tables, cfg: tl.constexpr) -> WorkTile:
    return work_tile(tl.program_id(0), sizes, tables, cfg)


@triton.jit
def work_tile(tile_id: tl.tensor, sizes: Sizes, tables: Tables, cfg: tl.constexpr) -> WorkTile:
    tiles, heads = sizes.tiles, sizes.heads
    if cfg.OVER_KEYS:
        heads //= sizes.group
    tile, row = tile_id % tiles, tile_id // tiles
    if cfg.SPARSE or not cfg.OVER_KEYS:
        # The longest loops start first: context blocks and causal queries both come last in the sequence.
        tile = tiles - 1 - tile
    query_start, key_start, slot_start, split = tile * 0, tile * 0, tile * 0, tile * 0
    if cfg.SPLIT:
        split, tile = tile // (tiles // sizes.splits), tile % (tiles // sizes.splits)
    queries, keys = sizes.query_slots if cfg.SPARSE else sizes.queries, sizes.keys
    if cfg.VARLEN:
        bounds = tables.key_bounds if cfg.OVER_KEYS else tables.query_bounds
        sequence, tile = _find_sequence(bounds, sizes.sequences, tile, cfg)
        query_start, key_start = tl.load(tables.query_bounds + sequence), tl.load(tables.key_bounds + sequence)
        queries = tl.load(tables.query_bounds + sequence + 1) - query_start
        keys = tl.load(tables.key_bounds + sequence + 1) - key_start
        tile, slot_start = tl.where(tile < 0, tiles, tile), (query_start // SLOT_ALIGNMENT + sequence) * SLOT_ALIGNMENT
    group = 1 if cfg.OVER_KEYS else sizes.group
    key_head, key_row = row % heads // group, (row // group).to(tl.int64)
    batch, head, first = row // heads, row % heads, tile * cfg.BLOCK_OUTER
    return WorkTile(batch, head, key_head, key_row, first, query_start, queries, key_start, keys, slot_start, split)


@triton.jit
def head_row(work: WorkTile, head: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Returns the row of a query head in a tensor [B, H, ...]."""
    return work.batch.to(tl.int64) * sizes.heads + head


@triton.jit
def first_slot(work: WorkTile, head: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Returns where the tile's sequence starts in a tensor [B, H, query slots]."""
    return (head_row(work, head, sizes) * (sizes.query_slots // 16) + work.slot_start // 16) * 16


@triton.jit
def result_rows(work: WorkTile, tokens: tl.tensor, sizes: Sizes, cfg: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns these tokens' rows of the output, and their places in the LSE. Each share of the keys has its own."""
    length = sizes.queries
    if cfg.SPLIT:
        tokens, length = work.split * length + tokens, sizes.splits * length
    return tokens, head_row(work, work.head, sizes) * length + tokens


@triton.jit
def query_tokens(work: WorkTile, rows: tl.tensor, tables: Tables, cfg: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the token in each of these query rows, and whether there is one."""
    if cfg.SPARSE:
        order = tables.query_order + work.batch.to(tl.int64) * tables.order_batch
        tokens = tl.load(order + work.head.to(tl.int64) * tables.order_head + rows)
        live = tokens >= 0
    else:
        tokens, live = work.query_start + rows, rows < work.queries
    return tokens, live


@triton.jit
def _band(work: WorkTile, sizes: Sizes, cfg: tl.constexpr) -> InnerLoop:
    length, other = (work.keys, work.queries) if cfg.OVER_KEYS else (work.queries, work.keys)
    if cfg.WINDOW:
        before, after = (sizes.right, sizes.left) if cfg.OVER_KEYS else (sizes.left, sizes.right)
        low = work.first + other - length - before
        high = work.first + other - length + after + 1
    else:
        low, high = work.first * 0 - cfg.BLOCK_OUTER, other
    # The first row sees low .. high, and the last row the same range BLOCK_OUTER - 1 further on.
    start = tl.maximum(low, 0) // cfg.BLOCK_INNER
    end = (tl.maximum(tl.minimum(high + cfg.BLOCK_OUTER - 1, other), 0) + cfg.BLOCK_INNER - 1) // cfg.BLOCK_INNER
    inner_start = (tl.maximum(low + cfg.BLOCK_OUTER - 1, 0) + cfg.BLOCK_INNER - 1) // cfg.BLOCK_INNER
    inner_end = tl.maximum(tl.minimum(high, other), 0) // cfg.BLOCK_INNER
    if cfg.SPLIT:
        share = tl.cdiv(tl.maximum(end - start, 0), sizes.splits)
        start += work.split * share
        end = tl.minimum(end, start + share)
        inner_start, inner_end = tl.maximum(inner_start, start), tl.minimum(inner_end, end)
    steps = tl.where(work.first < length, tl.maximum(end - start, 0), 0)
    inner = tl.minimum(tl.maximum(inner_end - inner_start, 0), steps)
    if cfg.KEY_MASK and not cfg.OVER_KEYS:
        inner *= 0
    return InnerLoop(steps - inner, steps, tl.where(inner > 0, inner_end, start), end)


@triton.jit
def inner_loop(work: WorkTile, head: tl.tensor, sizes: Sizes, tables: Tables, cfg: tl.constexpr) -> InnerLoop:
    """Returns the steps that one query head takes for this tile."""
    if cfg.SPARSE:
        block: tl.constexpr = cfg.BLOCK_OUTER if cfg.PAIRS else cfg.KEY_BLOCK if cfg.OVER_KEYS else cfg.QUERY_BLOCK
        blocks = sizes.tiles // (block // cfg.BLOCK_OUTER)
        header = tables.headers + 3 * (head_row(work, head, sizes) * blocks + work.first // block)
        partials, length = tl.load(header + 1).to(tl.int32), tl.load(header + 2).to(tl.int32)
        if cfg.GATHER:
            masked_steps, steps = (partials + (length & 1) + 1) >> 1, (length + 1) >> 1
        else:
            masked_steps, steps = partials * cfg.ENTRY_STEPS, length * cfg.ENTRY_STEPS
        loop = InnerLoop(masked_steps, steps, tables.entries + tl.load(header), length)
    else:
        loop = _band(work, sizes, cfg)
    return loop


@triton.jit
def step_entry(loop: InnerLoop, step: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Returns the list's entry for a step of a block-sparse loop."""
    return tl.load(loop.origin + step // cfg.ENTRY_STEPS)


@triton.jit
def entry_block(entry: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return entry >> 2 if cfg.PAIRS else entry


@triton.jit
def entry_start(entry: tl.tensor, step: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return (entry_block(entry, cfg) * cfg.ENTRY_STEPS + step % cfg.ENTRY_STEPS) * cfg.BLOCK_INNER


@triton.jit
def step_start(loop: InnerLoop, step: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Returns the first row of a step, within its sequence."""
    step = tl.cast(step, tl.int32)
    if cfg.SPARSE:
        first = entry_start(step_entry(loop, step, cfg), step, cfg)
    else:
        tile = loop.origin + step
        first = tl.where(tile < loop.end, tile, tile - loop.steps) * cfg.BLOCK_INNER
    return first


@triton.jit
def half_starts(loop: InnerLoop, step: tl.tensor, cfg: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first row of each half of a step."""
    if cfg.GATHER:
        entry = 2 * tl.cast(step, tl.int32) - (loop.end & 1)
        left = tl.load(loop.origin + tl.maximum(entry, 0)) * cfg.KEY_BLOCK
        right = tl.load(loop.origin + entry + 1) * cfg.KEY_BLOCK
    else:
        left = step_start(loop, step, cfg)
        right = left + cfg.BLOCK_INNER // 2
    return left, right


@triton.jit
def step_keys(work: WorkTile, starts: tl.tuple, columns: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Returns the key in each column of a step with these `half_starts`. A half that is a copy lies past all keys."""
    left, right = starts
    if cfg.GATHER:
        left = tl.where(columns < cfg.KEY_BLOCK, tl.where(left == right, work.keys, left), right - cfg.KEY_BLOCK)
    return left + columns


@triton.jit
def valid_keys(work: WorkTile, keys: tl.tensor, sizes: Sizes, tables: Tables, cfg: tl.constexpr) -> Any:
    valid = keys < work.keys
    if cfg.KEY_MASK:
        # Centroids lie past the table, and count as valid here.
        slots = sizes.key_slots
        valid &= tl.load(tables.key_valid + work.key_row * slots + keys, keys < slots, other=1) != 0
    return valid


@triton.jit
def _groups_of(keys: tl.tensor, sizes: Sizes, cfg: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns a head's count of groups, the group that each of these keys stands for, and whether it is a centroid."""
    groups, group = sizes.key_slots // cfg.FILL_GROUP, keys - sizes.key_slots
    return groups, group, (group >= 0) & (group < groups)


@triton.jit
def seen_bias(
    work: WorkTile, keys: tl.tensor, sizes: Sizes, tables: Tables, scale: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Returns what to add to these keys' scores where they are seen: a centroid's bias, 0, or -inf for a hole."""
    groups, group, centroid = _groups_of(keys, sizes, cfg)
    if tables.centroid_bias is None:
        size = tl.load(tables.group_sizes + work.key_row * groups + group, centroid, other=0)
        bias = tl.where(size > 0, tl.log(tl.maximum(size, 1).to(tl.float32)), float("-inf"))
    else:
        bias = tl.load(tables.centroid_bias + work.key_row * groups + group, centroid, other=float("-inf"))
    return tl.where(group < 0, tl.where(valid_keys(work, keys, sizes, tables, cfg), 0.0, float("-inf")), bias / scale)


@triton.jit
def kept_centroids(
    work: WorkTile, head: tl.tensor, block: tl.tensor, keys: tl.tensor, sizes: Sizes, tables: Tables, cfg: tl.constexpr
) -> tl.tensor:
    """Tells which of these keys are centroids that a query block does not see, as it keeps their own keys."""
    _, group, centroid = _groups_of(keys, sizes, cfg)
    row = head_row(work, head, sizes) * (sizes.query_slots // cfg.QUERY_BLOCK) + block
    kept_row = tables.keep + row * (sizes.key_slots // cfg.KEY_BLOCK)
    return tl.load(kept_row + group // (cfg.KEY_BLOCK // cfg.FILL_GROUP), centroid, other=0)


@triton.jit
def fill_bias(
    work: WorkTile,
    head: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    sizes: Sizes,
    tables: Tables,
    scale: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Returns what to add to these keys' scores, for the block of the slot `query`."""
    bias = seen_bias(work, keys, sizes, tables, scale, cfg)
    kept = kept_centroids(work, head, query // cfg.QUERY_BLOCK, keys, sizes, tables, cfg)
    return tl.where(kept == 0, bias, float("-inf"))


@triton.jit
def add_bias_grads(
    work: WorkTile, keys: tl.tensor, grads: tl.tensor, sizes: Sizes, tables: Tables, cfg: tl.constexpr
) -> None:
    """Adds to the gradient of the bias, for those of these keys that are centroids."""
    groups, group, centroid = _groups_of(keys, sizes, cfg)
    tl.atomic_add(tables.centroid_bias_grad + work.key_row * groups + group, grads, centroid, sem="relaxed")


@triton.jit
def in_window(work: WorkTile, queries: tl.tensor, keys: tl.tensor, sizes: Sizes) -> tl.tensor:
    # One unsigned comparison checks both ends, in fewer registers than two signed ones.
    first = queries + (work.keys - work.queries - sizes.left)
    return (keys - first).to(tl.uint32) <= tl.cast(sizes.left + sizes.right, tl.uint32)


@triton.jit
def visible(
    work: WorkTile, queries: tl.tensor, keys: tl.tensor, sizes: Sizes, tables: Tables, cfg: tl.constexpr
) -> Any:
    """Returns the mask of a partial tile, for a column of queries and a row of keys."""
    seen = valid_keys(work, keys, sizes, tables, cfg)[None, :]
    if cfg.WINDOW:
        seen &= in_window(work, queries[:, None], keys[None, :], sizes)
    return seen


@triton.jit
def mask_partial_tile(
    scores: tl.tensor,
    work: WorkTile,
    queries: tl.tensor,
    keys: tl.tensor,
    sizes: Sizes,
    tables: Tables,
    softmax: SoftmaxParams,
    cfg: tl.constexpr,
) -> tl.tensor:
    if cfg.FILL_GROUP:
        scores += fill_bias(work, work.head, work.first, keys, sizes, tables, softmax.scale, cfg)[None, :]
    else:
        scores = mask_scores(scores, visible(work, queries, keys, sizes, tables, cfg), cfg)
    return scores
