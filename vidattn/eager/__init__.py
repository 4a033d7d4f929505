"""The PyTorch back end, for CPU and MPS tensors. It has the functions of `vidattn.kernels`."""

from vidattn.eager.attention import backward, forward
from vidattn.eager.blocks import arrange, choose, restore, ribbon
from vidattn.eager.cluster import directions, masses, project, split
from vidattn.eager.tokens import best_blocks

__all__ = [
    "arrange",
    "backward",
    "best_blocks",
    "choose",
    "directions",
    "forward",
    "kernel_name",
    "masses",
    "project",
    "restore",
    "ribbon",
    "split",
]


def kernel_name(*_: object) -> str:
    return "pytorch"
