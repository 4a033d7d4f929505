"""What `topk`'s kernels and their PyTorch twins both provide. Each function adds steps to a plan."""

from typing import Protocol

from torch import Tensor

from vidattn.backends import backend_of
from vidattn.backends.plan import Plan
from vidattn.variants.topk import eager
from vidattn.variants.topk.candidates import Candidates


class TopKPasses(Protocol):
    def best_blocks(
        self, plan: Plan, q: Tensor, candidates: Candidates, chosen: Tensor, scale: float, causal: bool
    ) -> None:
        """Fills `chosen` [B, Hk, Sq, top], best first, with -1 where the open blocks run out."""


def passes_of(plan: Plan) -> TopKPasses:
    """Returns `topk`'s kernels, or their PyTorch twins. mypy checks both modules against the protocol here."""
    if plan.target.backend == "eager":
        return eager
    backend_of(plan)  # Raises a clear error if Triton is missing.
    import vidattn.variants.topk.kernels as kernels

    return kernels
