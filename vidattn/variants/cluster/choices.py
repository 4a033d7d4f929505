"""What one call of `cluster` chose, in the form in which another takes it over.

It covers the video alone, as the prompts of two guidance branches may differ in length.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vidattn.backends.plan import Plan


class Choices(NamedTuple):
    """Each tensor has the samples of one branch. What is None is chosen afresh."""

    query_order: Tensor | None = None  # int32 [B, H, video tokens]
    key_order: Tensor | None = None
    query_start: int = 0  # where the video lay in the call that made the orders
    key_start: int = 0
    mean_query: Tensor | None = None  # fp32 [B, Hk, D]
    keep: Tensor | None = None  # uint8 [B, H, video query blocks, bytes]: a bit for each of the video's key blocks

    def to(self, device: torch.device | str) -> "Choices":
        return Choices(*(x.to(device) if isinstance(x, Tensor) else x for x in self))  # type: ignore[arg-type]


class Lead(NamedTuple):
    """Whom a call follows: an earlier call in what is `given`, and the first part of its own batch in the rest."""

    given: Choices = Choices()
    parts: int = 1
    mask: Tensor | None = None  # in place of any choice: bool [B or 1, H or 1, query blocks, key blocks]


ALONE = Lead()


def first_part(x: Tensor, parts: int) -> Tensor:
    return x if parts == 1 else x[: len(x) // parts]


def by_part(x: Tensor, parts: int) -> Tensor:
    return x.unflatten(0, (parts, -1))


def repeat_first_part(plan: Plan, x: Tensor, parts: int) -> None:
    """Copies the first of so many equal parts of a batch over the others."""
    if parts > 1:
        plan.call(Tensor.copy_, by_part(x, parts)[1:], first_part(x, parts))


def fill_order(order: Tensor, video: Tensor, shift: int, rest: Tensor) -> None:
    """Fills each part of `order` with the tokens `video`, moved by `shift`, and then with the slots `rest`."""
    own = by_part(order, len(order) // len(video))[..., : video.shape[2]]
    torch.add(video.expand_as(own), shift, out=own)
    order[..., video.shape[2] :] = rest
