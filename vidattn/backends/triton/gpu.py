"""What the kernels need to know of the current GPU."""

import functools

import triton

from vidattn.core import settings

L2_BYTES = 35 * 10**6  # what stays in an H100's 50 MB when every SM reads it


def architecture() -> str:
    """Returns a name such as `sm90` or `gfx942`."""
    if (name := settings.current().architecture) is not None:
        return name
    target = triton.runtime.driver.active.get_current_target()
    if target.backend == "hip":
        return str(target.arch)
    if target.arch < 80:
        raise ValueError(f"the kernels need a GPU of compute capability 8.0 or more, got {target.arch / 10}")
    return f"sm{target.arch}"


def is_amd(architecture: str) -> bool:
    return architecture.startswith("gfx")


def uses_mma_sync(architecture: str) -> bool:
    """Tells whether each warp multiplies on its own, from registers: on Ampere, Ada and consumer Blackwell."""
    return architecture.startswith(("sm8", "sm12"))


def has_fp8(architecture: str) -> bool:
    return not is_amd(architecture) and int(architecture.removeprefix("sm")) >= 89


def dot_precision(item_size: int) -> str:
    """Returns `tl.dot`'s input precision. For fp32, three tf32 products on tensor cores are about as exact."""
    return "tf32x3" if item_size == 4 and not is_amd(architecture()) else "ieee"


def wave(head_bytes: int, block: int) -> int:
    """Returns how many blocks run at one time, if what they read of a head overflows the L2 cache, or else 1."""
    if (blocks := settings.current().wave) is not None:
        return blocks
    return resident_tiles(block) if head_bytes > L2_BYTES and architecture() == "sm90" else 1


def resident_tiles(rows: int) -> int:
    """Returns how many tiles of so many rows run at one time on Hopper, where each SM holds 128 rows."""
    return _sm_count(triton.runtime.driver.active.get_current_device()) * 128 // rows


@functools.cache
def _sm_count(device: int) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device)["multiprocessor_count"]
