"""What else is at work in a forward: ComfyUI's allocation graph, and other nodes' patches."""

import contextlib
import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from vidattn.comfyui.layers import numbered_layers

SPARSE_NODE = "ComfyUI's node Model Sparse Attention"


def outside_allocation_graph() -> contextlib.AbstractContextManager[Any]:
    """Returns a context whose tensors may outlive the running block of the model.

    Newer versions of ComfyUI replay a block's allocations, and need each to be freed within its block. Shared choices
    and reused orders are not. The model's own tensors must not be freed within this context.
    """
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", contextlib.nullcontext)()


def name_of(patch: Any) -> str:
    """Names another node's function, as well as can be done: ComfyUI does not note which node set it."""
    patch = getattr(patch, "func", patch)  # of a partial
    if re.search(r"\bnodes_sparse_attention$", getattr(patch, "__module__", None) or ""):
        return SPARSE_NODE
    return f"another node's {getattr(patch, '__name__', type(patch).__name__)}"


def replacements(model: nn.Module, options: Mapping[str, Any]) -> list[str]:
    """Names the patches that replace whole layers or blocks, and so may attend without asking any override."""
    patches = [vars(layer.module).get("forward") for layer in numbered_layers(model)]
    patches += [*options.get("patches_replace", {}).get("dit", {}).values(), options.get("chunked_attention_override")]
    return sorted({name_of(patch) for patch in patches if patch is not None})
