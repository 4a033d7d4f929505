"""The PyTorch back end, for CPU and MPS tensors. It has the functions of `vidattn.kernels`."""

from vidattn.eager.attention import backward, forward
from vidattn.eager.blocks import arrange, choose, restore, ribbon

__all__ = ["arrange", "backward", "choose", "forward", "restore", "ribbon"]
