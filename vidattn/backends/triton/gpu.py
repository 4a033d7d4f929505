"""What the kernels need to know of the current GPU."""

import functools

import triton

from vidattn.core import settings
from vidattn.core.capabilities import Architecture, architecture_named, architecture_of_target


def architecture() -> Architecture:
    """Returns what the GPU that Triton compiles for can do."""
    if (name := settings.current().architecture) is not None:
        return architecture_named(name)
    target = triton.runtime.driver.active.get_current_target()
    return architecture_of_target(target.backend, target.arch)


def register_limit(registers: int) -> dict[str, int]:
    """Returns the launch option that limits a thread's registers, on a GPU that has it."""
    return {"maxnreg": registers} if architecture().maxnreg else {}


def stages(wanted: int) -> int:
    """Returns a loop's `num_stages`, which is 1 on a GPU that cannot load ahead."""
    return wanted if architecture().async_copy else 1


def dot_precision(item_size: int) -> str:
    """Returns `tl.dot`'s input precision. For fp32, three tf32 products on tensor cores are about as exact."""
    return "tf32x3" if item_size == 4 and architecture().tf32 else "ieee"


def wave(head_bytes: int, block: int) -> int:
    """Returns how many blocks run at one time, if what they read of a head overflows the L2 cache, or else 1."""
    if (blocks := settings.current().wave) is not None:
        return blocks
    l2_bytes = architecture().l2_bytes
    return resident_tiles(block) if l2_bytes is not None and head_bytes > l2_bytes else 1


def resident_tiles(rows: int) -> int:
    """Returns how many tiles of so many rows run at one time on Hopper, where each SM holds 128 rows."""
    return _sm_count(triton.runtime.driver.active.get_current_device()) * 128 // rows


@functools.cache
def _sm_count(device: int) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device)["multiprocessor_count"]
