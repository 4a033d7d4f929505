"""Ranks compare their calls before any tokens move: a transfer of mismatched sizes would hang or corrupt memory."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from vidattn.parallel.exchange import gather

_RECORD_BYTES = 2048
_TEXT = 160  # characters of a value or an error that other ranks are told


class CallSignature(NamedTuple):
    """What one rank is about to do. Only the lengths and the times may differ from rank to rank."""

    queries: int = 0
    keys: int = 0
    shared: dict[str, str] | None = None
    error: str | None = None
    times: Sequence[Any] | None = None  # by which this rank would choose. All take those of the first


def brief(value: object) -> str:
    """Returns a value as printable ASCII of bounded length, so that a signature fits its record."""
    return ascii(str(value))[1:-1].replace("\\", "").replace('"', "'")[:_TEXT]


def agree(signature: CallSignature, groups: Sequence[dist.ProcessGroup], like: object) -> list[CallSignature]:
    """Gathers the signatures of all ranks, with the first group's ranks running fastest. Each gets the same list."""
    records = torch.frombuffer(bytearray(json.dumps(signature).encode().ljust(_RECORD_BYTES)), dtype=torch.uint8)[None]
    for group in groups:
        records = gather(records.to(_device(group, like)), [len(records)] * group.size(), group)
    return [CallSignature(*json.loads(bytes(record))) for record in records.tolist()]


def check_signatures(signatures: Sequence[CallSignature]) -> None:
    for rank, signature in enumerate(signatures):
        if signature.error is not None:
            raise ValueError(f"rank {rank} refused its input: {signature.error}")
    shared: list[Any] = [signature.shared for signature in signatures]
    for name, first in shared[0].items():
        for rank, values in enumerate(shared):
            if values[name] != first:
                raise ValueError(f"ranks must agree on {name}: rank 0 has {first}, but rank {rank} has {values[name]}")


def _device(group: dist.ProcessGroup, like: object) -> torch.device:
    """Returns the CPU if the group has a back end for it, as reading records from a GPU waits for all its work."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return like.device if isinstance(like, torch.Tensor) and like.device.type in kinds else torch.device(kinds[0])
