"""A pipeline of tiles in shared memory, which TMA fills for the consumer warpgroups; and the tile scheduler."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu
from vidattn.backends.triton.launch import Descriptor
from vidattn.backends.triton.tiles import Tiles, padded_head_dim

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # The second is its name in Triton 3.6.
_WINDOW = gl.constexpr(2**30)


class Pipeline(NamedTuple):
    tiles: Any
    full: Any
    empty: Any


def descriptor(x: Tensor, rows: int, packed: bool = False) -> Descriptor:
    """Describes tiles of one head of x, [B, S, H, D]. What lies past its tokens or its head size reads as zero.

    So does what lies past a `packed` sequence, though TMA knows only one length. As in Triton's ragged descriptors, two
    more coordinates take the batch's place, and move a window of `_WINDOW` rows so that it ends where the sequence
    does. One moves it on by that end, and the other back by its own length, as the address wraps round at 2^64.
    Moving the base back instead would fault, as TMA may touch the base for the rows that read as zero.
    """
    shape, strides = list(x.transpose(1, 2).shape), list(x.transpose(1, 2).stride())
    if packed:
        shape = [_WINDOW.value + 1, x.shape[1] + 1, x.shape[2], _WINDOW.value, x.shape[3]]
        strides = [2**64 // _WINDOW.value - x.stride(1), x.stride(1), *strides[1:]]
    block = [*[1] * (len(shape) - 2), rows, padded_head_dim(x.shape[3])]
    return Descriptor(TensorDescriptor(x, shape, strides, block, _layout(block[-1], x.element_size(), len(block))))


@gluon.jit
def copy_tile(
    source: gl.tensor, sequence: gl.tuple, head: gl.tensor, first: gl.tensor, full: gl.tensor, into: gl.tensor
) -> None:
    """Starts to load a tile of a `descriptor`. `sequence` is its sample, and if it is packed its start and length."""
    batch, start, length = sequence
    if len(source.block_shape) == 5:
        tma.async_copy_global_to_shared(
            source, [_WINDOW, start + length, head, _WINDOW - length + first, 0], full, into
        )
    else:
        tma.async_copy_global_to_shared(source, [batch, head, first, 0], full, into)


def box_descriptor(x: Tensor, rows: int) -> Descriptor:
    """Describes the boxes that `tma_gather` takes from x: so many rows, and no more than the 128 bytes of a swizzle."""
    block = [1, 1, rows, min(padded_head_dim(x.shape[3]), 128 // x.element_size())]
    return Descriptor(TensorDescriptor.from_tensor(x.transpose(1, 2), block, _layout(block[3], x.element_size())))


@functools.cache
def _layout(width: int, item_size: int, rank: int = 4) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, width * item_size), 8 * item_size, rank=rank)


@gluon.constexpr_function
def _stacked(stages: int, shape: list[int]) -> list[int]:
    return [stages, *shape]


@gluon.constexpr_function
def _stacked_tiles(stages: int, box: list[int], rows: int, columns: int) -> list[int]:
    return [stages, *[1] * (len(box) - 2), rows, columns]


@gluon.jit
def allocate(source: gl.tensor, stages: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, _stacked(stages, source.block_shape), source.layout)


@gluon.jit
def allocate_tiles(
    source: gl.tensor, stages: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Allocates tiles that may each hold several of the source's boxes."""
    return gl.allocate_shared_memory(
        source.dtype, _stacked_tiles(stages, source.block_shape, rows, columns), source.layout
    )


@gluon.constexpr_function
def _as_boxes(tiles: list[int], box: list[int]) -> list[int]:
    return [math.prod(tiles) // math.prod(box), *box]


@gluon.jit
def boxes_of(tiles: gl.shared_memory_descriptor, source: gl.tensor) -> gl.shared_memory_descriptor:
    """Views tiles as the source's boxes. Within a tile, those above one another come first."""
    return tiles._reinterpret(source.dtype, _as_boxes(tiles.shape, source.block_shape), source.layout)


@gluon.jit
def make_barriers(stages: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(stages):
        mbarrier.init(barriers.index(slot), count=arrivals)
    return barriers


@gluon.jit
def make_pipeline(source: gl.tensor, stages: gl.constexpr, consumers: gl.constexpr) -> Pipeline:
    return Pipeline(allocate(source, stages), make_barriers(stages, 1), make_barriers(stages, consumers))


@gluon.jit
def producer_acquire(pipeline: Pipeline, step: gl.tensor, size: gl.constexpr) -> gl.shared_memory_descriptor:
    """Waits for the step's stage to be empty, and returns the barrier on which `size` bytes are to arrive."""
    stages: gl.constexpr = pipeline.tiles.shape[0]
    mbarrier.wait(pipeline.empty.index(step % stages), ((step // stages) & 1) ^ 1)
    mbarrier.expect(pipeline.full.index(step % stages), size)
    return pipeline.full.index(step % stages)


@gluon.jit
def tma_load(
    pipeline: Pipeline, step: gl.tensor, source: gl.tensor, sequence: gl.tuple, head: gl.tensor, first: gl.tensor
) -> None:
    full = producer_acquire(pipeline, step, source.block_type.nbytes)
    copy_tile(source, sequence, head, first, full, pipeline.tiles.index(step % pipeline.tiles.shape[0]))


@gluon.jit
def tma_gather(
    pipeline: Pipeline, step: gl.tensor, source: gl.tensor, batch: gl.tensor, head: gl.tensor, starts: gl.tuple
) -> None:
    """Loads a tile whose two halves start at rows of their own, from a `box_descriptor`."""
    width: gl.constexpr = source.block_shape[3]
    across: gl.constexpr = pipeline.tiles.shape[4] // width
    full = producer_acquire(pipeline, step, 2 * across * source.block_type.nbytes)
    boxes, first = boxes_of(pipeline.tiles, source), step % pipeline.tiles.shape[0] * 2 * across
    for part in gl.static_range(across):
        for half in gl.static_range(2):
            box = boxes.index(first + 2 * part + half)
            tma.async_copy_global_to_shared(source, [batch, head, starts[half], part * width], full, box)


@gluon.jit
def tile_at(tiles: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(slot).reshape([tiles.shape[-2], tiles.shape[-1]])


@gluon.jit
def consumer_wait(pipeline: Pipeline, step: gl.tensor) -> gl.shared_memory_descriptor:
    stages: gl.constexpr = pipeline.tiles.shape[0]
    mbarrier.wait(pipeline.full.index(step % stages), (step // stages) & 1)
    return tile_at(pipeline.tiles, step % stages)


@gluon.jit
def consumer_release(pipeline: Pipeline, step: gl.tensor) -> None:
    mbarrier.arrive(pipeline.empty.index(step % pipeline.tiles.shape[0]))


def persistent_programs(num_tiles: int, tiles: Tiles) -> int:
    """Returns how many programs stay on the SMs and share the tiles. An SM holds two if their registers are limited."""
    return min(num_tiles, gpu.resident_tiles(128 if tiles.maxnreg is None else 64))


def make_tile_counter(plan: Plan) -> Tensor:
    """Returns the counter for `fetch_tile`. Each launch leaves it at 0 for the next."""
    with plan.once():
        return plan.zeros((1,), torch.int32)


@gluon.jit
def make_scheduler(consumers: gl.constexpr) -> Pipeline:
    """Makes a pipeline of tile numbers, from the producer warp to the consumers."""
    numbers = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Pipeline(numbers, make_barriers(2, 1), make_barriers(2, consumers))


@gluon.jit
def fetch_tile(scheduler: Pipeline, count: gl.tensor, tile_counter: gl.tensor, num_tiles: gl.tensor) -> gl.tensor:
    """Draws the program's next tile from the shared counter, and sends it. The first is the program's own number."""
    drawn = gl.atomic_add(tile_counter, 1, sem="relaxed")
    gl.store(tile_counter, 0, drawn == num_tiles - 1)  # There is one draw for each tile, and this was the last.
    number = gl.num_programs(0) + drawn
    mbarrier.wait(scheduler.empty.index(count % 2), ((count // 2) & 1) ^ 1)
    scheduler.tiles.index(count % 2).store(number + gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    barrier()
    mbarrier.arrive(scheduler.full.index(count % 2))
    return number


@gluon.jit
def receive_tile(scheduler: Pipeline, count: gl.tensor) -> gl.tensor:
    mbarrier.wait(scheduler.full.index(count % 2), (count // 2) & 1)
    number = gl.max(scheduler.tiles.index(count % 2).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
    barrier()
    consumer_release(scheduler, count)
    return number
