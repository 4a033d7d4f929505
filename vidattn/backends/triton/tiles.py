"""The tile sizes of the portable kernels, in sets. `core/capabilities.py` says which set a GPU takes."""

from typing import Literal, NamedTuple

from torch import Tensor

from vidattn.backends.triton import gpu
from vidattn.core.capabilities import KB, TileSet

Pass = Literal["forward", "query_grads", "key_grads", "token_forward", "token_grads"]


class Tiles(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int
    maxnreg: int | None = None  # the registers for a thread
    min_warps: int = 4  # once it is cut down to a smaller block

    @property
    def options(self) -> dict[str, int]:
        """Returns the keywords for a launch."""
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages}
        return options if self.maxnreg is None else options | {"maxnreg": self.maxnreg}


_WIDE = [Tiles(32, 32, 4, 1), Tiles(16, 16, 4, 1)]
# By the bytes in a row of the padded head: up to 128, 256, 512 and 1024. Only Hopper's are tuned by measurement.
# Each column also serves narrow heads: in fp32, or beside a wide one. On Hopper, Triton 3.6 can build those so that
# they read out of bounds, as with 8 warps on 64 rows. So try a new tile on a GPU with unequal head sizes, and in fp32.
_TILES: dict[TileSet, dict[Pass, list[Tiles]]] = {
    "hopper": {
        "forward": [Tiles(128, 64, 4, 3), Tiles(128, 64, 4, 3), Tiles(128, 64, 8, 2), Tiles(32, 32, 4, 1)],
        "query_grads": [Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 2), Tiles(16, 16, 4, 1)],
        "key_grads": [Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2), Tiles(32, 64, 4, 2), Tiles(16, 16, 4, 1)],
        "token_forward": [Tiles(64, 128, 4, 3), Tiles(64, 128, 4, 3), Tiles(64, 64, 4, 2), Tiles(16, 32, 4, 1)],
        "token_grads": [Tiles(64, 128, 8, 3), Tiles(64, 128, 8, 3), *_WIDE],
    },
    # Two programs share an SM: each has under half of its shared memory and of its tensor memory.
    "blackwell": {
        "forward": [*(Tiles(128, 64, 8, stages, min_warps=8) for stages in (3, 2)), Tiles(64, 32, 4, 2), _WIDE[0]],
        "query_grads": [Tiles(128, 32, 4, 3), Tiles(128, 32, 8, 3), *_WIDE],
        "key_grads": [Tiles(32, 128, 4, 3), Tiles(32, 128, 8, 3), *_WIDE],
        "token_forward": [Tiles(64, 128, 4, 3), Tiles(64, 128, 4, 3), *_WIDE],
        "token_grads": [Tiles(64, 64, 4, 3), Tiles(32, 64, 4, 3), *_WIDE],
    },
    "163KB": {
        "forward": [Tiles(128, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 2), Tiles(32, 32, 4, 1)],
        "query_grads": [Tiles(128, 32, 4, 3), Tiles(128, 32, 8, 3), *_WIDE],
        "key_grads": [Tiles(32, 128, 4, 3), Tiles(32, 128, 8, 3), *_WIDE],
        "token_forward": [Tiles(64, 128, 4, 3), Tiles(64, 128, 4, 3), *_WIDE],
        "token_grads": [Tiles(64, 64, 4, 3), Tiles(32, 64, 4, 3), *_WIDE],
    },
    "99KB": {
        "forward": [Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 2), Tiles(16, 16, 4, 1)],
        "query_grads": [Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), *_WIDE],
        "key_grads": [Tiles(64, 64, 4, 2), Tiles(32, 64, 4, 2), *_WIDE],
        "token_forward": [Tiles(64, 128, 4, 3), Tiles(64, 64, 4, 3), *_WIDE],
        "token_grads": [Tiles(32, 64, 4, 3), Tiles(32, 64, 4, 1), *_WIDE],
    },
    "64KB": {
        "forward": [Tiles(128, 64, 4, 1), Tiles(128, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(16, 16, 4, 1)],
        "query_grads": [Tiles(64, 64, 4, 1), Tiles(64, 32, 4, 1), *_WIDE],
        "key_grads": [Tiles(64, 64, 4, 1), Tiles(32, 64, 4, 1), *_WIDE],
        "token_forward": [Tiles(64, 128, 4, 1), Tiles(64, 64, 4, 1), *_WIDE],
        "token_grads": [Tiles(32, 64, 4, 1), Tiles(32, 32, 4, 1), *_WIDE],
    },
}
# In 16 bits, where both head sizes round up to 256. Two warpgroups share the sums of dk and dv, which one would spill.
_HOPPER_256: dict[Pass, Tiles] = {
    "query_grads": Tiles(64, 64, 4, 2),
    "key_grads": Tiles(64, 64, 8, 2),
    "token_grads": Tiles(64, 64, 8, 2),
}


def padded_head_dim(head_size: int) -> int:
    return max(16, 1 << (head_size - 1).bit_length())


def tiles_for(kind: Pass, head_size: int, item_size: int, tile_set: TileSet | None = None) -> Tiles:
    """Returns the tiles of a pass, by default from the current GPU's set."""
    tile_set, row_bytes = tile_set or gpu.architecture().tiles, padded_head_dim(head_size) * item_size
    if item_size == 4:
        # A product in fp32 takes three in tf32, on split copies of its operands.
        row_bytes = min(max(512, 2 * row_bytes), 1024)
    return _TILES[tile_set][kind][max(0, row_bytes.bit_length() - 8)]


def backward_tiles(kind: Pass, q: Tensor, v: Tensor, blocks: bool = False) -> Tiles:
    """Returns the tiles of a backward pass. With `blocks`, it follows lists of blocks."""
    narrow, wide = sorted(padded_head_dim(x.shape[3]) for x in (q, v))
    on_hopper, item_size = gpu.architecture().tiles == "hopper", q.element_size()
    if on_hopper and item_size == 2 and blocks and wide <= 128:
        # Reading the list takes up one stage, which leaves room for two programs on an SM.
        return Tiles(64, 64, 4, 3)
    if on_hopper and item_size == 2 and not blocks and narrow == 256:
        return _HOPPER_256[kind]
    return tiles_for(kind, wide, item_size, "163KB" if on_hopper and kind == "token_grads" and narrow <= 32 else None)


def forward_tiles(head_size: int, key_bytes: int, value_bytes: int, query_block: int | None) -> Tiles:
    """Returns the forward's tiles, for elements of k and v of so many bytes.

    `query_block` is given for contiguous blocks on a GPU with `mma_sync`. Those tiles leave room for two
    programs on an SM.
    """
    if query_block is None or head_size > 128 or key_bytes > 2:
        if key_bytes == 1 and (head_size > 128 or gpu.architecture().tiles != "blackwell"):
            return Tiles(128 if head_size <= 128 else 64, 64, 4, 2)
        return tiles_for("forward", head_size, key_bytes)
    if head_size <= 64:
        return Tiles(128, 64, 4, 3, 255)
    if value_bytes == 1:
        return Tiles(64, 64, 4, 3)
    if query_block <= 64:
        return Tiles(64, 64, 4, 2) if key_bytes == 1 else Tiles(64, 32, 4, 3)
    stages = 3 if key_bytes == 1 or gpu.architecture().shared_bytes >= 163 * KB else 2
    return Tiles(128, 32, 4, stages, 255)  # 64 keys spill registers.
