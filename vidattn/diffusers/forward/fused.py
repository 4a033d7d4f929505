"""Self-attention of Wan's family with q's and k's norm and RoPE in one kernel, in place of the stock processor.

It runs only where it computes what that processor would, and bypasses nothing that other code has added.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vidattn.core.derivatives import has_tangent
from vidattn.core.torch_internals import has_forward_hooks, in_transform, may_be_checkpointed, outer_modes
from vidattn.diffusers.internals import backend_setting, wan_helpers
from vidattn.ops.norm_rope import MAX_WIDTH, has_kernel, norm_rope

# The code that this was written for, by `_digest`: Wan's, VACE's, Animate's and ChronoEdit's, and SkyReels V2's.
_KNOWN = {"11f2c660fa707537", "bef05f2956488eaf"}
_ARGUMENTS = "attn", "hidden_states", "encoder_hidden_states", "attention_mask", "rotary_emb"
_DTYPES = torch.bfloat16, torch.float16, torch.float32


@functools.cache
def _digest(function: Callable[..., Any]) -> str | None:
    """Returns a hash of a function's statements, whatever their comments and layout, or None if it has no source."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except (AttributeError, OSError, SyntaxError, ValueError):
        return None
    return hashlib.sha256("\n".join(map(ast.unparse, getattr(definition, "body", ()))).encode()).hexdigest()[:16]


def _is_plain(x: Any, like: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.device == like.device


def _is_stock_norm(norm: Any, x: Tensor, width: int) -> bool:
    is_stock = type(norm) is nn.RMSNorm and "forward" not in vars(norm) and not has_forward_hooks(norm)
    return is_stock and _is_plain(norm.weight, x) and (norm.weight.shape, norm.weight.dtype) == ((width,), x.dtype)


def can_fuse(processor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tells whether `attend` can stand for a call of a processor."""
    if torch.is_grad_enabled() or _digest(type(processor).__call__) not in _KNOWN or kwargs.keys() - _ARGUMENTS:
        return False
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    attn, x, context, _, angles = map(given.get, _ARGUMENTS)
    if attn is None or type(x) is not Tensor or x.ndim != 3 or not x.numel() or not has_kernel(x.device):
        return False
    # A checkpoint would recompute it with the stock code, and a mode or a transform would not see the kernel.
    if may_be_checkpointed() or in_transform() or outer_modes() or torch.jit.is_tracing() or has_tangent(x):
        return False
    width, is_cast = attn.inner_dim, torch.is_autocast_enabled(x.device.type)
    if context is not None or attn.add_k_proj is not None or angles is None or is_cast or x.dtype not in _DTYPES:
        return False
    shape = 1, x.shape[1], 1, width // attn.heads
    return (
        width <= MAX_WIDTH
        and all(_is_stock_norm(norm, x, width) for norm in (attn.norm_q, attn.norm_k))
        and attn.norm_q.eps == attn.norm_k.eps is not None
        and all(_is_plain(each, x) and each.shape == shape for each in angles)
    )


def attend(
    processor: Any,
    /,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Any = None,
) -> Tensor:
    """Does what `processor` does, where `can_fuse` says so. The projections are its own, with any adapters or hooks."""
    project, dispatch = wan_helpers(processor)
    q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in project(attn, hidden_states, None))
    cos, sin = rotary_emb
    q, k = norm_rope((q, k), (attn.norm_q.weight, attn.norm_k.weight), cos, sin, attn.norm_q.eps)
    out = dispatch(q, k, v, attn_mask=attention_mask, backend=backend_setting(processor)).flatten(2).type_as(q)
    linear, dropout = attn.to_out
    return dropout(linear(out))
