"""How many key blocks a query block keeps."""

from typing import Any, Literal, NamedTuple, Self

from vidattn.core.checks import as_number

UNSET: Any = object()
Fill = Literal["centroids"] | None

# Block scores are clamped to the limit, with NaN lowest. A block with no valid key ranks below them all.
SCORE_LIMIT = 1e30
EMPTY_SCORE = -1e38

_PARTS = 10**9
# Rounding in a running sum must not cost a block that lies exactly on the threshold.
_SLACK = 1 + 2**-21


class Quota(NamedTuple):
    """A Selection for one size of video.

    Each of the first `rows` query blocks keeps its best `top` of the first `columns` key blocks, or as many as hold
    at most `share` of its softmax, if that is more. All other pairs are kept.
    """

    rows: int
    columns: int
    top: int
    share: float | None

    def max_pairs(self, query_blocks: int, key_blocks: int) -> int:
        """Returns a bound on the pairs that one head keeps."""
        return query_blocks * key_blocks - (self.rows * (self.columns - self.top) if self.share is None else 0)


class Selection(NamedTuple):
    """A variant's two rules. A query block keeps the larger of their counts, and at least one key block."""

    sparsity: float | None
    cdf_threshold: float | None

    @classmethod
    def of(cls, sparsity: float | None, cdf_threshold: float | None) -> Self:
        """Checks a variant's keys. A threshold that is given alone is the only rule."""
        if sparsity is UNSET:
            sparsity = 0.875 if cdf_threshold is None else None
        if sparsity is None and cdf_threshold is None:
            raise ValueError("sparsity and cdf_threshold cannot both be None")
        return cls(optional_share("sparsity", sparsity, 0.875), optional_share("cdf_threshold", cdf_threshold, 0.9))

    def quota(self, rows: int, columns: int) -> Quota:
        """Returns the quota for a video of so many query and key blocks. With nothing to skip, it has no rows."""
        if self.cdf_threshold == 1:
            count = columns
        elif self.sparsity is None:
            count = 1
        else:  # In integers, as (1 - 0.9) * 20 is below 2 in floats.
            count = max(1, columns * (round((1 - self.sparsity) * _PARTS) + 1) // _PARTS)
        share = None if self.cdf_threshold is None else self.cdf_threshold * _SLACK
        return Quota(rows if count < columns else 0, columns, count, share)


def optional_share(name: str, value: float | None, example: float) -> float | None:
    """Returns the key `name` as None or as a number from 0 to 1, or refuses it."""
    if value is not None:
        value = as_number(name, value)
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be a share from 0 to 1, such as {example}, got {value}")
    return value


def has_fill(fill: Fill) -> bool:
    """Checks a variant's `fill`, and returns whether centroids stand in for skipped keys."""
    if fill not in ("centroids", None):
        raise ValueError(f"fill must be 'centroids' or None, got {fill!r}")
    return fill is not None
