"""Mends Triton's interpreter where the 8-bit kernels need it: its casts to bf16 and fp8, and its dot in bf16.

Any other arithmetic in bf16 stays silently wrong.
"""

import functools

import numpy as np
import torch

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


def _convert(data, source, target, rounding):
    """Casts as PyTorch does. The interpreter holds bf16 and fp8 as their bits."""
    bits = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
    converted = bits.view(_DTYPES[source.scalar.name]).to(_DTYPES[target.scalar.name])
    return converted.view(torch.uint8).numpy().view(f"uint{target.scalar.primitive_bitwidth}").reshape(data.shape)


@functools.cache
def mend():
    import triton.language as tl
    from triton.runtime import interpreter

    dot = interpreter.InterpreterBuilder.create_dot

    def widening_dot(builder, a, b, *rest):
        a, b = (builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return dot(builder, a, b, *rest)

    interpreter._convert_float, interpreter.InterpreterBuilder.create_dot = _convert, widening_dot
