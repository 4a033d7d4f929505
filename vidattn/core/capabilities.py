"""What each GPU can do, what 8 bits need, and how a call that needs more is refused.

Other code reads a field of `Architecture`, and never compares a GPU's name or compute capability. To add a GPU, add a
row to `ARCHITECTURES`, and any tiles of its own to `backends/triton/tiles.py`.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

KB = 1024
MIN_EIGHT_BIT_BLOCK = 64  # tokens, on any device
MIN_CAPABILITY = 80  # Compute capabilities are written as Triton writes them: 80 is 8.0.
MIN_GPU = f"a GPU of compute capability {MIN_CAPABILITY / 10} or more"

TileSet = Literal["hopper", "blackwell", "163KB", "99KB", "64KB"]  # Those for several GPUs go by their shared memory.


def _no_heads(head_size: int, value_size: int) -> bool:
    return False


def _equal_heads_of_64_or_128(head_size: int, value_size: int) -> bool:
    """Other sizes are padded to a power of two, which can cost more than 8 bits gain."""
    return head_size in (64, 128) and value_size == head_size


def _heads_of_33_to_128(head_size: int, value_size: int) -> bool:
    return 32 < head_size <= 128 and 32 < value_size <= 128


class Architecture(NamedTuple):
    """What the kernels use of one kind of GPU. The GPU itself may have more."""

    name: str
    shared_bytes: int  # of shared memory, for one program
    tiles: TileSet
    also: tuple[int, ...] = ()  # other compute capabilities that take this row

    int8: bool = True  # Q.K in int8. Without it, `precision: 8bit` is refused.
    fp8: bool = True  # P.V in fp8. Without it, 8-bit attention computes P.V in bf16.
    # The head sizes of q and v at which 8 bits should be faster than 16, so that `precision: auto` picks them.
    auto_eight_bits: Callable[[int, int], bool] = _no_heads
    # Its launch settings and the presets' rules were chosen by timing it. Any other GPU takes settings that spill no
    # registers in a loop, and the presets time their choices there.
    measured: bool = False

    mma_sync: bool = False  # Each warp multiplies on its own, from registers.
    wgmma: bool = False  # Four warps multiply together, as the kernels in `sm90/` need.
    tma: bool = False  # The portable kernels load their tiles through TMA.
    tf32: bool = True  # A product in fp32 runs as three in tf32.
    async_copy: bool = True  # A loop can load later tiles while it computes.
    maxnreg: bool = True  # A launch can limit the registers of a thread.
    l2_bytes: int | None = None  # what stays in the L2 cache when every SM reads it, where that was measured

    def check_eight_bits(self) -> None:
        if not self.int8:
            raise ValueError(f"precision 8bit needs an NVIDIA GPU, got {self.name}. Leave precision out.")


# Every AMD GPU takes this row.
AMD = Architecture("gfx942", 64 * KB, "64KB", int8=False, fp8=False, tf32=False, async_copy=False, maxnreg=False)
ARCHITECTURES = (
    Architecture("sm80", 163 * KB, "163KB", mma_sync=True, fp8=False, auto_eight_bits=_equal_heads_of_64_or_128),
    Architecture(
        "sm86", 99 * KB, "99KB", also=(87, 88), mma_sync=True, fp8=False, auto_eight_bits=_equal_heads_of_64_or_128
    ),
    Architecture("sm89", 99 * KB, "99KB", mma_sync=True, auto_eight_bits=_equal_heads_of_64_or_128),
    Architecture(
        "sm90",
        227 * KB,
        "hopper",
        auto_eight_bits=_heads_of_33_to_128,
        measured=True,
        wgmma=True,
        tma=True,
        l2_bytes=35 * 10**6,
    ),
    Architecture("sm100", 227 * KB, "blackwell", also=(103,)),
    Architecture("sm120", 99 * KB, "99KB", also=(121,), mma_sync=True, auto_eight_bits=_equal_heads_of_64_or_128),
    AMD,
)
_UNLISTED = Architecture("unlisted", 99 * KB, "99KB")  # for an NVIDIA GPU that has no row

_BY_CAPABILITY = {
    capability: row
    for row in ARCHITECTURES
    if row is not AMD
    for capability in (int(row.name.removeprefix("sm")), *row.also)
}


def architecture_named(name: str) -> Architecture:
    """Returns the row for a name such as `sm90` or `gfx942`, under that name. Refuses a GPU that is too old."""
    if name.startswith("gfx"):
        return AMD._replace(name=name)
    capability = int(name.removeprefix("sm"))
    if capability < MIN_CAPABILITY:
        raise ValueError(f"the kernels need {MIN_GPU}, got {capability / 10}")
    return _BY_CAPABILITY.get(capability, _UNLISTED)._replace(name=name)


def architecture_of_target(backend: str, arch: int | str) -> Architecture:
    """Returns the row for these two fields of Triton's `GPUTarget`."""
    return architecture_named(str(arch) if backend == "hip" else f"sm{arch}")


def architecture_of(device: torch.device) -> Architecture | None:
    """Returns the row of a GPU, or None if it is too old. It needs no Triton, and torch.compile can trace it."""
    if torch.version.hip:
        return AMD
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    return _BY_CAPABILITY.get(capability, _UNLISTED) if capability >= MIN_CAPABILITY else None


def check_eight_bit_device(device: torch.device) -> None:
    """Refuses a device on which the PyTorch back end cannot round to 8 bits."""
    if device.type == "mps":
        raise ValueError("precision 8bit needs fp8, which MPS lacks. Leave precision out.")
