"""A kernel launch as a step of a plan. The kernel is compiled while planning, and a run only fills in addresses."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.readers import Address, Buffers, Reader, reader
from vidattn.backends.stages import STREAM
from vidattn.backends.triton.compiler import Compiler
from vidattn.core.records import leaves, map_leaves


class KernelConfig:
    """Named constants that travel through a kernel's helpers as one `tl.constexpr` argument."""

    def __init__(self, values: dict[str, object]) -> None:
        self.__dict__.update({name: tl.constexpr(value) for name, value in values.items()})
        self._text = "_".join(f"{name}_{value}" for name, value in values.items())

    def __repr__(self) -> str:
        # Triton's cache on disk tells builds apart by this text.
        return self._text


@functools.cache
def kernel_config(**values: object) -> KernelConfig:
    return KernelConfig(values)


class Stride(int):
    """An integer on which Triton may specialise: it builds a kernel apart for 1, and for multiples of 16.

    That lets it vectorise loads. Any other integer is a size, and a new size must not build the kernel again.
    """


@dataclass
class Descriptor:
    """A TMA descriptor of Triton or of Gluon, whose `base` is a placeholder."""

    descriptor: Any


def launch(plan: Plan, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Adds a step that launches `kernel`. `options` are Triton's, such as `num_warps`."""
    grid = programs, 1, 1
    uses = tuple(x.descriptor.base if isinstance(x, Descriptor) else x for x in leaves(arguments))
    compiler = plan.context(Compiler)
    compiled = kernel.warmup(*map_leaves(_for_compiling, arguments), grid=grid, **options)
    arguments = map_leaves(lambda x: int(x) if isinstance(x, Stride) else x, arguments)
    if compiled is None:  # Triton's interpreter takes tensors.
        return plan.call(functools.partial(kernel[grid], **options), *arguments)

    def read_leaf(x: Tensor | Descriptor) -> Reader | str:
        return _descriptor_reader(plan, x) if isinstance(x, Descriptor) else plan.address_reader(x)

    loaded, read = compiler.loaded(compiled, grid), reader(_plain(arguments), read_leaf, (Tensor, Descriptor))

    def run(buffers: Buffers) -> None:
        # As Inductor does, this skips Triton's wrapper. The three that are None are for its launch hooks.
        own = loaded()
        own.run(programs, 1, 1, buffers[STREAM], own.function, own.packed_metadata, None, None, None, *read(buffers))

    plan.add(run, uses, is_launch=True)


def _for_compiling(x: Any) -> Any:
    """Swaps a size for one that Triton does not specialise on, as `do_not_specialize` does not reach into tuples."""
    if isinstance(x, Descriptor):
        return x.descriptor
    if isinstance(x, Stride):
        return int(x)
    if type(x) is int:
        return 3 if -(2**31) <= x < 2**31 else 2**32 + 3
    return x


def _plain(record: Any) -> Any:
    """Drops the names from a record, which makes it quicker to rebuild."""
    return tuple(map(_plain, record)) if isinstance(record, tuple) else record


def _descriptor_reader(plan: Plan, x: Descriptor) -> Reader:
    read_base, fields = reader(x.descriptor.base, plan.address_reader), vars(x.descriptor).copy()
    del fields["base"]
    # A new descriptor would check its fields again.
    return lambda buffers: SimpleNamespace(base=Address(read_base(buffers)), **fields)
