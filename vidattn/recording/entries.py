"""What a recording holds. Counts, errors and times stay on their way from the device until they are read."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.recording.stopwatch import Elapsed


@dataclass(frozen=True)
class Call:
    """One forward pass of an attention kernel. Two are equal if their first three fields are.

    Attributes:
        kernel: `sdpa`, `pytorch`, `triton`, `triton-8bit`, `hopper`, `hopper-8bit` or `per-token`. It is `unknown` for
            a measured variant that ran none of these.
        queries: the length of q.
        kept: the share of query-key pairs computed exactly. 1 where no blocks are chosen, NaN for an `unknown` kernel.
        variant: the variant's `type`. This and the next three are None where they are not known.
        layer: counted from 0 in running order.
        step: the denoising step, counted from 0.
        error: |out - dense| / |dense| of the variant's whole call, over the video's rows.
        side: None for the main pass. Otherwise what the pass is for: `exact rows`, `context` or `recomputation`.
        shared: whether the pass ran on the choices of another guidance branch, which may be in the same batch.
    """

    kernel: str
    queries: int
    kept: float
    variant: str | None = field(default=None, compare=False)
    layer: int | None = field(default=None, compare=False)
    step: int | None = field(default=None, compare=False)
    error: float | None = field(default=None, compare=False)
    side: str | None = field(default=None, compare=False)
    shared: bool = field(default=False, compare=False)


class Label(NamedTuple):
    """Names what a call ran under."""

    variant: str | None = None
    rule: str | None = None  # its key in the config, such as `overrides[0]`
    settings: str = ""  # tells apart two variants of one type


class Site(NamedTuple):
    """Where in a model, and when, a host is calling a variant."""

    layer: int | None
    step: int | None
    label: Callable[[int, int], Label]  # for a call with so many queries and keys


class Pass(NamedTuple):
    """One forward pass of a kernel, which computed `kept` of `pairs` pairs."""

    kernel: str
    queries: int
    kept: Tensor | float = 1
    pairs: Tensor | int = 1
    side: str | None = None
    shared: bool = False


def share_kept(passes: Sequence[Pass]) -> float:
    """Returns the share of the passes' pairs that they computed. With no pair, none was skipped."""
    pairs = sum(int(each.pairs) for each in passes)
    return sum(float(each.kept) for each in passes) / pairs if pairs else 1.0


def to_host(x: Tensor) -> Tensor:
    """Copies without waiting. torch.compile's CUDA graphs would refuse a tensor that stays behind in their pool."""
    return x.to("cpu", non_blocking=x.is_cuda)


@dataclass(eq=False)
class Entry:
    """One call of a variant with its passes, or one pass that belongs to no such call."""

    label: Label
    layer: int | None
    step: int | None
    recomputed: bool  # by checkpointing, in the backward pass
    module: int | None = None  # Identifies a variant that was called with no host.
    passes: list[Pass] = field(default_factory=list)
    devices: set[torch.device] = field(default_factory=set)  # to wait for, before any tensor here is read
    measured_error: Tensor | None = None
    elapsed: Elapsed | None = None
    overheads: list[Elapsed] = field(default_factory=list)  # the recording's own work within `elapsed`
    dense_times: Sequence[Elapsed] = ()  # shared by all calls of this shape
    planned: bool = False  # The call built a plan, and may have compiled kernels.

    def error(self) -> float | None:
        return None if self.measured_error is None else float(self.measured_error)

    def seconds(self) -> float | None:
        return None if self.elapsed is None else self.elapsed() - sum(read() for read in self.overheads)

    def dense_seconds(self) -> float | None:
        return statistics.median_low(read() for read in self.dense_times) if self.dense_times else None

    def calls(self) -> list[Call]:
        """Returns an item for each pass. The error is that of the result, so a pass beside the main one has none."""
        where, usual = (self.label.variant, self.layer, self.step), "recomputation" if self.recomputed else None
        return [
            Call(
                x.kernel,
                x.queries,
                share_kept([x]),
                *where,
                None if x.side else self.error(),
                x.side or usual,
                x.shared,
            )
            for x in self.passes
        ]
