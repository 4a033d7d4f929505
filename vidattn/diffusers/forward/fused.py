"""Makes a stock processor run q's and k's norm and RoPE in one kernel.

The processor gets no angles, and a copy of its layer whose two norms also rotate. That happens only where the kernel
computes what the stock code would, and bypasses nothing that other code has added.
"""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vidattn.core.derivatives import in_forward_mode
from vidattn.core.norm_rope import Norm, Rope
from vidattn.core.records import map_leaves
from vidattn.core.torch_internals import has_forward_hooks, in_transform, may_be_checkpointed, outer_modes
from vidattn.diffusers.extra import LazyModule
from vidattn.diffusers.models.ropes import PROCESSORS, NormRopeCode
from vidattn.ops.norm_rope import MAX_WIDTH, has_kernel, norm_rope

_EMBEDDINGS = LazyModule("diffusers.models.embeddings")
_DTYPES = torch.bfloat16, torch.float16, torch.float32
# Each with the function that it calls in `torch.nn.functional`, if any.
_NORMS = {
    ("torch.nn.modules.normalization", "LayerNorm"): "layer_norm",
    ("torch.nn.modules.normalization", "RMSNorm"): "rms_norm",
    ("diffusers.models.normalization", "MochiRMSNorm"): None,
    ("diffusers.models.normalization", "RMSNorm"): None,
}


@functools.cache
def _digest(*functions: Callable[..., Any]) -> str | None:
    """Returns a hash of the functions' statements, whatever their comments and layout, or None if one has no source."""
    try:
        trees = [ast.parse(textwrap.dedent(inspect.getsource(function.__code__))) for function in functions]
        statements = [statement for tree in trees for statement in tree.body[0].body]  # type: ignore[attr-defined]
    except (AttributeError, OSError, SyntaxError, ValueError):
        return None
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode()).hexdigest()[:8]


def digest_of(call: Any, code: NormRopeCode) -> str | None:
    """Returns the digest of a processor's `__call__`, and of the functions with which it would now rotate."""
    names = getattr(call, "__globals__", {})
    functions = call, *(names.get(name) or getattr(_EMBEDDINGS, name, None) for name in code.functions)
    return _digest(*functions) if all(map(inspect.isfunction, functions)) else None


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter)


def _can_run(x: Any) -> bool:
    """Tells whether the kernel can run now, in a layer with this input."""
    if type(x) is not Tensor or x.dtype not in _DTYPES or not x.numel() or not has_kernel(x.device):
        return False
    # A checkpoint would recompute it with the stock code, and a mode or a transform would not see the kernel.
    is_watched = may_be_checkpointed() or in_transform() or outer_modes() or torch.jit.is_tracing()
    return not (is_watched or in_forward_mode(x) or torch.is_autocast_enabled(x.device.type))


def _is_defined_in(function: Any, module: ModuleType) -> bool:
    return getattr(function, "__globals__", None) is vars(module)


def _runs_stock_code(norm: Any) -> bool:
    kind = type(norm)
    if (key := (kind.__module__, kind.__name__)) not in _NORMS or "forward" in vars(norm) or has_forward_hooks(norm):
        return False
    calls_stock = (name := _NORMS[key]) is None or _is_defined_in(getattr(F, name), F)
    return calls_stock and _is_defined_in(kind.forward, sys.modules[kind.__module__])


def _stock_norm(module: Any, x: Tensor) -> Norm | None:
    """Returns what a norm computes, or None if it may do anything else."""
    bias = getattr(module, "bias", None)
    # The kernel subtracts the mean exactly when it is given a bias.
    if not _runs_stock_code(module) or isinstance(module, nn.LayerNorm) != (bias is not None):
        return None
    # With weights in fp32, PyTorch's RMSNorm still returns the dtype of its input, as the kernel does.
    weight, dtypes = module.weight, (x.dtype, torch.float32) if isinstance(module, nn.RMSNorm) else (x.dtype,)
    for each in (weight,) if bias is None else (weight, bias):
        if not _is_plain(each) or each.ndim != 1 or each.dtype not in dtypes or each.device != x.device:
            return None
    return Norm(weight, bias, torch.finfo(torch.float32).eps if module.eps is None else module.eps)


def _fits(rope: Rope, tokens: int, head_size: int) -> bool:
    if not all(_is_plain(x) and x.shape == rope.cos.shape for x in (rope.cos, rope.sin, *(rope.second or ()))):
        return False
    channels = 2 * rope.cos.shape[-1]
    fills_head = channels <= head_size if rope.split else channels == head_size
    return rope.cos.ndim in (3, 4) and rope.cos.shape[-3] == tokens and fills_head


def _run_kernel(axes: str, head_size: int, norm: Norm, rope: Rope | None, x: Tensor) -> Tensor:
    if x.shape[-1] != len(norm.weight):
        raise ValueError(f"a norm of q or k has {len(norm.weight)} weights, but got a tensor {list(x.shape)}")
    if axes == "BHSD":
        return norm_rope(x.transpose(1, 2), norm, rope).transpose(1, 2)
    by_head = x[None] if axes == "SHD" else x.view(*x.shape[:2], -1, head_size)
    return norm_rope(by_head, norm, rope).view(x.shape)


def fused_arguments(processor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the keywords with which a call of a processor uses the kernel, or None if it must stay as it is."""
    call = type(processor).__call__
    code = PROCESSORS.get(getattr(call, "__qualname__", "").removesuffix(".__call__"))
    if torch.is_grad_enabled() or code is None or digest_of(call, code) not in code.digests.split():
        return None
    given = dict(zip(call.__code__.co_varnames[1:], args, strict=False)) | kwargs
    attn, x = given.get("attn"), given.get(code.video)
    if attn is None or x is None or not _can_run(x) or x.ndim != (3 if "B" in code.axes else 2):
        return None
    q_norm, k_norm = (_stock_norm(getattr(attn, name), x) for name in code.norms)
    if q_norm is None or k_norm is None or not len(q_norm.weight) == len(k_norm.weight) <= MAX_WIDTH:
        return None
    head_size, rope = len(q_norm.weight) // (attn.heads if "C" in code.axes else 1), None
    if head_size % 2 or getattr(attn, "is_cross_attention", False):
        return None
    angles = [given.get(name) for name in code.arguments]
    if code.rope is not None and any(each is not None for each in angles):
        rope = None if angles[0] is None else code.rope(attn, *angles)
        if rope is None or not _fits(rope, x.shape[-2], head_size):
            return None
        rope = map_leaves(lambda each: each.to(x.device) if isinstance(each, Tensor) else each, rope)
    layer = object.__new__(type(attn))
    kernels = (functools.partial(_run_kernel, code.axes, head_size, norm, rope) for norm in (q_norm, k_norm))
    vars(layer).update(vars(attn) | dict(zip(code.norms, kernels, strict=True)))
    return given | dict.fromkeys(code.arguments) | {"attn": layer}
