"""Turns AttentionParams into the arguments that every tile kernel takes, in Triton or in Gluon."""

from typing import NamedTuple

from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import KernelConfig, kernel_config
from vidattn.backends.triton.memory import broadcast_strides, fits_tma
from vidattn.backends.triton.passes.lists import block_lists
from vidattn.backends.triton.softmax import SoftmaxParams, softmax_params
from vidattn.backends.triton.tiles import Tiles, padded_head_dim
from vidattn.backends.triton.traversal import SLOT_ALIGNMENT, Sizes, Tables
from vidattn.core.layouts import Band, Blocks, Layout
from vidattn.core.order import cdiv
from vidattn.core.params import AttentionParams
from vidattn.core.precision import MAX_QUANT_BLOCK


class TileArguments(NamedTuple):
    programs: int  # one for each tile of the outer loop
    tiles: Tiles  # as cut down to the blocks
    shared: tuple[Sizes, Tables, SoftmaxParams, KernelConfig]  # the last four arguments of the kernel


def sequence_count(layout: Layout) -> int:
    """Returns the number of packed sequences, or 0."""
    return len(layout.query_bounds) - 1 if isinstance(layout, Band) and layout.query_bounds is not None else 0


def can_use_tma(layout: Layout, *tensors: Tensor) -> bool:
    """Returns whether a portable kernel streams these through TMA."""
    is_fit = tensors[0].element_size() == 2 and gpu.architecture().tma and all(map(fits_tma, tensors))
    return is_fit and not sequence_count(layout)


def query_slots(q: Tensor, layout: Layout) -> int:
    """Returns the length of a row of per-query statistics, which holds a whole number of any kernel's tiles."""
    if isinstance(layout, Blocks):
        return layout.query_order.shape[2]
    return (cdiv(q.shape[1], SLOT_ALIGNMENT.value) + sequence_count(layout)) * SLOT_ALIGNMENT.value


def tile_arguments(
    plan: Plan,
    q: Tensor,
    v: Tensor,
    params: AttentionParams,
    tiles: Tiles,
    *,
    use_tma: bool = False,
    over_keys: bool = False,
    inner_loop: bool = True,
    gathers: bool = False,
) -> TileArguments:
    """Returns the arguments of a kernel whose programs each take a tile of queries, or of keys if `over_keys`.

    For a block-sparse kernel with an `inner_loop` over the other side, it adds the step that makes the lists.
    One that `gathers` can build a tile from two key blocks: any two of a list, or if `over_keys` two neighbours.
    """
    batch, queries, heads, head_size = q.shape
    _, keys, key_heads, value_size = v.shape
    layout, slots, eight_bit = params.layout, query_slots(q, params.layout), params.eight_bit is not None
    band = layout if isinstance(layout, Band) else Band()
    tables = Tables(key_valid=band.key_valid, query_bounds=band.query_bounds, key_bounds=band.key_bounds)
    query_block = key_block = fill_group = 0
    if isinstance(layout, Blocks):
        keys, fill_group = layout.key_length, layout.fill_group
        query_block, key_block = layout.query_block, layout.key_block
        gathers = gathers and tiles.block_n == 2 * key_block
        within = _within_blocks(tiles, layout, over_keys)
        tiles, tables = within._replace(block_n=tiles.block_n) if gathers else within, _block_tables(layout)
        if inner_loop:
            # A program of keys also adds to dq in fp32.
            streamed = slots * 4 * head_size if over_keys else keys * (head_size + value_size)
            block = max(key_block, tiles.block_n) if over_keys else query_block
            wave = gpu.wave(streamed * (1 if eight_bit else q.element_size()), block)
            lists = None if over_keys else layout.lists
            headers, entries = lists or block_lists(plan, layout, batch, heads, over_keys, wave, gathers and over_keys)
            tables = tables._replace(headers=headers, entries=entries)
    if params.dropout is not None:
        tables = tables._replace(dropout_seeds=params.dropout.seeds)
    outer, inner = (tiles.block_n, tiles.block_m) if over_keys else (tiles.block_m, tiles.block_n)
    sequences = sequence_count(layout)
    # The passes with no inner loop fill every slot.
    length = keys if over_keys else queries if sequences or (inner_loop and layout is band) else slots
    count = (cdiv(length, outer) + sequences) * band.splits
    left, right = (queries + keys if n < 0 else min(n, queries + keys) for n in (band.left, band.right))
    key_slots = 0 if tables.key_valid is None else tables.key_valid.shape[2]
    sizes = Sizes(
        count, heads, heads // key_heads, queries, slots, keys, key_slots, left, right, sequences, band.splits
    )
    cfg = kernel_config(
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        BLOCK_OUTER=outer,
        BLOCK_INNER=inner,
        NUM_STAGES=tiles.num_stages,
        QUERY_BLOCK=query_block,
        KEY_BLOCK=key_block,
        ENTRY_STEPS=(query_block if over_keys else key_block) // inner,  # for each entry of a list
        HEAD_DIM=head_size,
        BLOCK_D=max(padded_head_dim(head_size), 32 if eight_bit else 0),
        HEAD_DIM_V=value_size,
        BLOCK_DV=padded_head_dim(value_size),
        INPUT_PRECISION=gpu.dot_precision(q.element_size()),
        USE_TMA=use_tma,
        OVER_KEYS=over_keys,
        GQA=over_keys and heads > key_heads,
        SPARSE=isinstance(layout, Blocks),
        GATHER=gathers and isinstance(layout, Blocks) and not over_keys,
        PAIRS=gathers and isinstance(layout, Blocks) and over_keys,
        FILL_GROUP=fill_group,
        QUANT_BLOCK=min(key_block, MAX_QUANT_BLOCK) if eight_bit else 0,
        SPLIT=band.splits > 1,
        VARLEN=sequences > 0,
        KEY_MASK=tables.key_valid is not None,
        WINDOW=band.left >= 0 or band.right >= 0,
        SOFTPICK=params.softmax.softpick_eps is not None,
        SOFTCAP=params.softmax.softcap > 0,
        DROPOUT=params.dropout is not None,
    )
    programs = batch * (key_heads if over_keys else heads) * count
    return TileArguments(programs, tiles, (sizes, tables, softmax_params(params), cfg))


def _within_blocks(tiles: Tiles, layout: Blocks, over_keys: bool) -> Tiles:
    """Cuts tiles down to the layout's blocks. The warps shrink with the outer loop's tile."""
    block_m, block_n = min(tiles.block_m, layout.query_block), min(tiles.block_n, layout.key_block)
    cut = tiles.block_n // block_n if over_keys else tiles.block_m // block_m
    return tiles._replace(block_m=block_m, block_n=block_n, num_warps=max(tiles.min_warps, tiles.num_warps // cut))


def _block_tables(layout: Blocks) -> Tables:
    order_batch, order_head, _ = broadcast_strides(layout.query_order)
    tables = Tables(layout.query_order, order_batch, order_head, layout.occupancy.valid)
    if not layout.fill_group:
        return tables
    tables = tables._replace(centroid_bias=layout.centroid_bias, centroid_bias_grad=layout.centroid_bias_grad)
    return tables._replace(keep=layout.keep, group_sizes=layout.occupancy.sizes)
