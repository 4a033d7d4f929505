"""The Triton back end. `vidattn.eager` has the same functions in PyTorch."""

from vidattn.kernels.arrange import arrange, restore
from vidattn.kernels.backward import backward
from vidattn.kernels.choose import choose
from vidattn.kernels.forward import forward
from vidattn.kernels.ribbon import ribbon

__all__ = ["arrange", "backward", "choose", "forward", "restore", "ribbon"]
