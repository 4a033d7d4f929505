"""Who attends to whom: one record for each of the three layouts that the kernels know."""

from typing import NamedTuple

from torch import Tensor

from vidattn.core.order import cdiv
from vidattn.core.permutation import Occupancy


class Band(NamedTuple):
    """Dense, causal, windowed or packed attention.

    Query i sees the keys from i - left to i + right, counted from the ends of the two sequences. -1 is no limit.
    """

    left: int = -1
    right: int = -1
    key_valid: Tensor | None = None  # as in Occupancy. k and v hold zeros where it is False
    query_bounds: Tensor | None = None  # packed sequences, with B = 1: int32 [sequences + 1], sorted and in range
    key_bounds: Tensor | None = None
    splits: int = 1  # The keys are cut into so many shares, and each query gets a row of the output for each.


class BlockLists(NamedTuple):
    """For each query head and each block of one side, the blocks of the other side to visit, partial ones first."""

    headers: Tensor  # int64 [B, H, blocks, 3]: the list's offset in `entries`, its partial blocks, and its length
    entries: Tensor  # int32


class ListRoom(NamedTuple):
    """The entries of block lists, which are handed out as the lists are made."""

    entries: Tensor  # int32
    cursor: Tensor  # int64 [1]: how many are taken


class Blocks(NamedTuple):
    """Block-sparse attention. k and v are permuted into blocks, and q is read through `query_order`.

    With `fill_group`, k and v end in further blocks that hold one centroid for each `fill_group` slots, and `keep` is
    not broadcast. A query sees the centroids of the blocks that it skips, with log(size) added to the logit.
    """

    keep: Tensor  # bool [B or 1, H or 1, query blocks, key blocks]
    query_order: Tensor  # int32 [B or 1, H or 1, slots]: each slot's token, or -1
    occupancy: Occupancy  # of the keys
    query_block: int
    key_block: int
    max_pairs: int  # a bound on the True entries in a head of `keep`, on average, which sizes the lists
    fill_group: int = 0
    in_order: bool = False  # a promise that `query_order` puts token i in slot i
    lists: BlockLists | None = None  # of the query blocks, where the selection has already made them
    centroid_bias: Tensor | None = None  # fp32 [B, Hk, groups]: in place of log(size), and -inf for an empty group
    centroid_bias_grad: Tensor | None = None  # zeros, to which the backward pass adds that bias's gradient
    keeps_all: bool = False  # a promise that `keep` is True throughout
    room: ListRoom | None = None  # for its lists, where it shares that with the other segments of a larger layout

    @property
    def centroid_blocks(self) -> int:
        return cdiv(self.occupancy.sizes.shape[2], self.key_block) if self.fill_group else 0

    @property
    def key_length(self) -> int:
        """Returns the rows of the permuted k and v, centroids included."""
        return (self.keep.shape[3] + self.centroid_blocks) * self.key_block


class Tokens(NamedTuple):
    """Each query token attends to key blocks of its own. k and v are read through `key_order`."""

    chosen: Tensor  # int32 [B, Hk, Sq, top]: a set of blocks. Numbers out of range are ignored
    key_order: Tensor  # int32 [B, slots]: each slot's key, or -1
    key_block: int
    causal: bool
    bounds: Tensor | None = None  # of packed sequences, as in Band: a promise that no token chose outside its own
    distinct: bool = False  # a promise that no token chose a block twice


Layout = Band | Blocks | Tokens
