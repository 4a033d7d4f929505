"""The one line that says what a run of a sampler ran, and how much it skipped."""

import collections
import contextlib
import statistics
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from vidattn.recording.api import Recording, record


@dataclass
class _Kind:
    """The calls of one layer's variant at one size. Counting kept pairs takes time, so only the first is recorded."""

    name: str
    sample: Recording = field(default_factory=Recording)
    calls: int = 0
    pairs: int = 0

    def label(self) -> str:
        return self.name + " in 8 bits" * any(call.kernel.endswith("8bit") for call in self.sample)

    def skipped(self) -> float:
        return self.pairs * (1 - statistics.fmean([call.kept for call in self.sample if call.side is None] or [1]))


class Summary:
    """Counts the self-attention calls of a run. Nothing waits for the GPU before `line` does."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}
        self._left: collections.Counter[str] = collections.Counter()  # by cause
        self._left_pairs = 0

    @contextlib.contextmanager
    def running(self, variant: Hashable, name: str, q: Tensor, k: Tensor) -> Iterator[None]:
        """Counts a call that a variant runs within the block. q and k are `[B, S, H, D]`."""
        kind = self._kinds.setdefault((variant, q.shape, k.shape), _Kind(name))
        with contextlib.nullcontext(kind.sample) if kind.calls else record() as kind.sample:
            yield
        kind.calls += 1
        kind.pairs += q.numel() * k.shape[1]

    def leave(self, cause: str, q: Tensor, k: Tensor) -> None:
        """Counts a call that is left to ComfyUI. q and k are in one of its layouts."""
        self._left[cause] += 1
        self._left_pairs += q.numel() * k.shape[-2]

    def calls(self) -> int:
        return self._left.total() + sum(kind.calls for kind in self._kinds.values())

    def line(self, stock: str) -> str:
        """Words the counts. `stock` names the attention that got the calls that were left."""
        ran: collections.Counter[str] = collections.Counter()
        for kind in self._kinds.values():
            ran[kind.label()] += kind.calls
        calls = f"{self.calls():,} self-attention calls"
        causes = ", ".join(f"{count:,} {cause}" for cause, count in self._left.items())
        rest = f". {stock} ran {causes}" if causes else ""
        if not ran.total():
            return f"ran none of {calls}, and skipped nothing{rest}"
        pairs = self._left_pairs + sum(kind.pairs for kind in self._kinds.values())
        share = sum(kind.skipped() for kind in self._kinds.values()) / pairs
        variants = " and ".join(f"{name} in {count:,}" for name, count in ran.items())
        return f"ran {variants} of {calls}, and skipped about {share:.0%} of all query-key pairs{rest}"
