"""Refusals of wrong input, made before any launch."""

import math
import operator
from typing import Any, cast

import torch
from torch import Tensor

from vidattn.core.derivatives import needs_gradient
from vidattn.core.scalars import plain_number

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_SIZE = 256
BLOCK_SIZES = (16, 32, 64, 128, 256)


def check_tensor(name: str, value: object, layout: str) -> None:
    """Refuses anything but a tensor with the dimensions that `layout` names, as in "[B, S, H, D]"."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor {layout}, got {type(value).__name__}")
    if value.ndim != layout.count(",") + 1:
        raise ValueError(f"{name} must have the shape {layout}, got {list(value.shape)}")


def check_device(name: str, value: Tensor, q: Tensor) -> None:
    if value.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}, got {value.device}")


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float | torch.SymFloat):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def as_number(name: str, value: object) -> float:
    """Returns the argument `name` as a finite Python number, or refuses it."""
    number = plain_number(name, value)
    check_number(name, number)
    return number


def as_integer(name: str, value: Any) -> int:
    try:
        return value if isinstance(value, int) else operator.index(value)  # The latter would fix a symbolic one.
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def as_count(name: str, value: object) -> int:
    """Returns the argument `name` as an integer of at least 1, or refuses it."""
    value = plain_number(name, value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return value


def as_scale(name: str, value: object) -> float | None:
    return None if value is None else as_number(name, value)


def as_block_size(name: str, value: object) -> int:
    size = plain_number(name, value)
    if not isinstance(size, int | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if size not in BLOCK_SIZES:
        raise ValueError(f"{name} must be 16, 32, 64, 128 or 256 tokens, got {size}")
    return cast(int, size)


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, "[B, S, H, D]")
        check_device(name, x, q)
        if x.dtype not in DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16 or float32, got {x.dtype}")
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {x.dtype}")
        if not 1 <= x.shape[3] <= MAX_HEAD_SIZE:
            raise ValueError(f"{name} must have a head size from 1 to {MAX_HEAD_SIZE}, got {x.shape[3]}")
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        raise ValueError(f"k must have the batch size and head size of q {list(q.shape)}, got {list(k.shape)}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have the batch size, length and heads of k {list(k.shape)}, got {list(v.shape)}")
    if k.shape[2] == 0 or q.shape[2] == 0 or q.shape[2] % k.shape[2] != 0:
        raise ValueError(f"k must have a number of heads that divides q's {q.shape[2]}, got {k.shape[2]}")
    if key_mask is not None:
        check_tensor("key_mask", key_mask, "[B, Sk]")
        check_device("key_mask", key_mask, q)
        if key_mask.dtype != torch.bool:
            raise TypeError(f"key_mask must be bool, True where a key counts, got {key_mask.dtype}")
        if key_mask.shape != k.shape[:2]:
            raise ValueError(f"key_mask must have the shape [B, Sk] = {list(k.shape[:2])}, got {list(key_mask.shape)}")


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts as SDPA does under autocast, where a norm or RoPE often leaves q and k in fp32 beside a 16-bit v."""
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if not tensors or q.device.type == "meta" or not torch.is_autocast_enabled(q.device.type):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = (x.to(dtype) if x.dtype in DTYPES else x for x in (q, k, v))
    return q, k, v


def checked_inputs(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v after autocast, or refuses the call."""
    q, k, v = autocast(q, k, v)
    _check_inputs(q, k, v, key_mask)
    return q, k, v


def tokens_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Transposes from [B, H, S, D] to [B, S, H, D]."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, "[B, H, S, D]")
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def check_inference(setting: str, *tensors: Tensor) -> None:
    if needs_gradient(*tensors):
        raise ValueError(f"{setting} is for inference and has no gradient: use torch.no_grad(), or leave it out")
