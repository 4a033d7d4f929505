"""What the pass that permutes tokens into blocks reads and writes."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

# The statistics of 8-bit attention come from a sample of each head's tokens, in rounds. Draw i is the token at the
# fraction i * SAMPLE_STEP / 2^32 (mod 1) of the sequence: the golden ratio spreads every round over all of it.
SAMPLE_ROUNDS, SAMPLE_ROWS, SAMPLE_STEP = 8, 32, 0x9E3779B9
# A draw is dropped if it is masked, is not finite, or has an L1 norm over so many times its round's geometric mean.
OUTLIER_RATIO = 8.0


class Occupancy(NamedTuple):
    """Which slots of an order hold a token. A hole does not, and nor does the slot of a masked token."""

    valid: Tensor  # bool [B, H, slots]
    counts: Tensor  # int32 [B, H, blocks]: the valid slots of each block
    sizes: Tensor  # int32 [B, H, groups]: those of each group

    @classmethod
    def empty(cls, x: Tensor, slots: int, block: int, group: int) -> Self:
        """Allocates the tables for x, [B, S, H, D]."""
        batch, _, heads, _ = x.shape
        counts, sizes = (x.new_empty((batch, heads, slots // n), dtype=torch.int32) for n in (block, group))
        return cls(x.new_empty((batch, heads, slots), dtype=torch.bool), counts, sizes)


class QuerySample(NamedTuple):
    """Asks for the moments of the queries of each key head, as fp32 [B, Hk, D]."""

    q: Tensor  # [B, Sq, H, D]. The rounds of the sample take a key head's query heads in turn
    mask: Tensor | None  # bool [B, Sq]
    mean: Tensor
    square: Tensor


class Permutation(NamedTuple):
    """One tensor's part in `permute_and_pool`. Of the last six, those that are given are filled."""

    x: Tensor  # [B, S, H, D]
    order: Tensor  # int32 [B or 1, H or 1, slots]: each slot's token, or -1
    mask: Tensor | None  # bool [B, S]
    block: int
    group: int  # the slots that are pooled together. It divides `block`
    rows: Tensor | None = None  # [B, slots, H, D], zeros in invalid slots. Any further rows get the groups' means
    means: Tensor | None = None  # [B, H, groups, D], over the valid slots
    occupancy: Occupancy | None = None
    mean: Tensor | None = None  # fp32 [B, H, D]: of a sample of x, whatever the order
    variance: Tensor | None = None  # of the same sample
    queries: QuerySample | None = None  # only for keys, and with the two before

    @property
    def by_block(self) -> bool:
        """Tells whether the pass must read every block, and not just a sample."""
        return any(x is not None for x in (self.rows, self.means, self.occupancy))

    @property
    def appends_centroids(self) -> bool:
        return self.rows is not None and self.rows.shape[1] > self.order.shape[2]
