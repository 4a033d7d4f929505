"""A ring of tiles in shared memory that the copy engine fills and the warpgroups drain."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vidattn.kernels.settings import padded


class Ring(NamedTuple):
    tiles: Any
    full: Any
    free: Any


def descriptor(x: Tensor, rows: int) -> TensorDescriptor:
    """Tiles of one head of x, [B, S, H, D] in 16 bits. What lies past its tokens or its head size reads as zero."""
    block = [1, 1, rows, padded(x.shape[3])]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=torch.finfo(x.dtype).bits, rank=4)
    return TensorDescriptor.from_tensor(x.transpose(1, 2), block, layout)


@gluon.jit
def make_ring(source: gl.tensor, stages: gl.constexpr, readers: gl.constexpr) -> Ring:
    rows: gl.constexpr = source.block_shape[2]
    width: gl.constexpr = source.block_shape[3]
    tiles = gl.allocate_shared_memory(source.dtype, [stages, 1, 1, rows, width], source.layout)
    full = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(stages):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=readers)
    return Ring(tiles, full, free)


@gluon.jit
def fill(ring: Ring, step: gl.tensor, source: gl.tensor, batch: gl.tensor, head: gl.tensor, first: gl.tensor) -> None:
    stages: gl.constexpr = ring.tiles.shape[0]
    slot = step % stages
    mbarrier.wait(ring.free.index(slot), ((step // stages) & 1) ^ 1)
    mbarrier.expect(ring.full.index(slot), source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [batch, head, first, 0], ring.full.index(slot), ring.tiles.index(slot))


@gluon.jit
def acquire(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    stages: gl.constexpr = ring.tiles.shape[0]
    mbarrier.wait(ring.full.index(step % stages), (step // stages) & 1)
    return ring.tiles.index(step % stages).reshape([ring.tiles.shape[3], ring.tiles.shape[4]])


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(step % ring.tiles.shape[0]))
