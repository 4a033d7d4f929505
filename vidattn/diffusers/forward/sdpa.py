"""The function mode that runs a variant in place of a processor's SDPA call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from vidattn.core.checks import autocast
from vidattn.core.grid import Grid
from vidattn.core.position import Position, position_from_shape
from vidattn.core.shapes import from_shape
from vidattn.core.torch_internals import SDPA, call_with_last_mode, in_function_forward, outer_modes, saved_tensor_hooks
from vidattn.diffusers.forward.state import LayerState
from vidattn.diffusers.models.quirks import Quirks
from vidattn.diffusers.ranks import context_parallel_attention
from vidattn.schedule import attend


class ReplaceSdpa(TorchFunctionMode):
    """Replaces SDPA for one layer. Any other mode sees the call first, and may change it or answer it."""

    def __init__(self, state: LayerState, quirks: Quirks, hidden_states: Tensor | None) -> None:
        super().__init__()
        self.state = state
        self.quirks = quirks
        self.hidden_states = hidden_states
        self.checkpoint = _checkpoint()
        self.unrepeated_mask: Tensor | None = None
        self.calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is SDPA and not (self.quirks.causal_text and kwargs.get("is_causal")):
            self.calls += 1
            if outer_modes():
                return call_with_last_mode(_LastMode(self.attend), lambda: func(*args, **kwargs))
            return self.attend(*args, **kwargs)
        if func is Tensor.unflatten:  # Torch 2.11 cannot compile the method under a mode.
            return torch.unflatten(*args, **kwargs)
        if self.quirks.square_mask and func is Tensor.repeat and args[0].dtype == torch.bool:
            self.unrepeated_mask = args[0]
            # The processor squares one element in its place. That leaves padded queries unmasked, but none is read.
            if not outer_modes() and F.scaled_dot_product_attention is SDPA:
                return args[0].new_ones((1, 1, 1, 1))
        return func(*args, **kwargs)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Runs the layer's variant on SDPA's arguments."""
        if dropout_p or is_causal:
            raise ValueError(f"the variants have no dropout or causal mask, got {dropout_p=} and {is_causal=}")
        if _checkpoint() != self.checkpoint:
            raise RuntimeError(
                "this attention layer checkpoints its own SDPA call, which would be recomputed without the variant. "
                "Checkpoint the whole layer or its block, or call a vidattn.AttentionSchedule in place of SDPA."
            )
        # A mode sees the arguments before autocast does.
        q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
        if q.shape[1] != k.shape[1] and not (self.quirks.causal_text or self.quirks.kv_cache):
            raise ValueError(
                f"expected self-attention, got {q.shape[1]} queries and {k.shape[1]} keys. If the layer has a KV "
                "cache, pass kv_cache=True to register_model."
            )
        frames, height, width, start = from_shape(self.state.grid)
        grid = Grid(frames, height, width, q.shape[1] - frames * height * width if self.quirks.video_last else start)
        position = position_from_shape(self.state.position)
        if (parallel := self.state.parallel) is not None:
            key_mask = self._key_mask(attn_mask, k)
            out = context_parallel_attention(parallel, self.state.choice, q, k, v, grid, key_mask, scale, position)
            return out.transpose(1, 2)
        if self.state.causal_frames > 1:
            return self._block_causal(q, k, v, grid, scale, position).transpose(1, 2)
        options: dict[str, Any] = {"grid": grid, "key_mask": self._key_mask(attn_mask, k), "scale": scale}
        if self.quirks.causal_text:
            options["key_grid"] = Grid(frames, height, width, start + k.shape[1] - q.shape[1])
        if self.quirks.kv_cache:
            options["key_grid"] = _with_cache(grid, k.shape[1] - q.shape[1], self.quirks.sink_frames)
        hidden_states = self.hidden_states
        if self.quirks.by_sample and hidden_states is not None:
            hidden_states = hidden_states[self.calls - 1 : self.calls]
        variant = self.state.choice.variant(q.shape[1], k.shape[1])
        if self.state.context_parts is not None and getattr(variant, "split_context", False):
            options["context_parts"] = from_shape(self.state.context_parts)
        return attend(variant, q, k, v, hidden_states, position, **options).transpose(1, 2)

    def _block_causal(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid, scale: float | None, at: Position) -> Tensor:
        """Attends from each block of frames to the keys up to its end, in place of the model's S x S mask."""
        block, parts = Grid(self.state.causal_frames, grid.height, grid.width), []
        for count in range(1, grid.frames // block.frames + 1):
            seen = Grid(count * block.frames, grid.height, grid.width)
            rows = slice(seen.tokens - block.tokens, seen.tokens)
            hidden_states = None if self.hidden_states is None else self.hidden_states[:, rows]
            tensors = q[:, rows], k[:, : seen.tokens], v[:, : seen.tokens], hidden_states
            variant = self.state.choice.variant(block.tokens, seen.tokens)
            parts.append(attend(variant, *tensors, at, grid=block, key_grid=seen, key_mask=None, scale=scale))
        return torch.cat(parts, 1)

    def _key_mask(self, mask: Tensor | None, k: Tensor) -> Tensor | None:
        if mask is None:
            return None
        if self.unrepeated_mask is not None:
            mask = self.unrepeated_mask
        if self.quirks.additive_mask and mask.is_floating_point():
            mask = mask[:, :1] == mask[:, :1].amax(-1, keepdim=True)
        if mask.dtype != torch.bool or mask.ndim != 4 or mask.shape[1] != 1 or mask.shape[2] != 1:
            raise ValueError(f"attention_mask must be bool [B, 1, 1, S], got {mask.dtype} {list(mask.shape)}")
        return mask[:, 0, 0].expand(k.shape[:2])


class _LastMode(TorchFunctionMode):
    """Takes the SDPA calls that the other modes pass on."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self.attend if func is SDPA else func)(*args, **(kwargs or {}))


def _with_cache(grid: Grid, cached: int, sink_frames: int) -> Grid:
    """Returns the keys' grid, where `cached` tokens of earlier frames come before the video of `grid`."""
    frame = grid.height * grid.width
    if cached < 0 or cached % frame:
        raise ValueError(f"a KV cache must add whole frames of {frame} tokens to the keys, got {cached} tokens")
    sink = min(sink_frames, cached // frame)
    return Grid(grid.frames + cached // frame - sink, grid.height, grid.width, grid.start + sink * frame)


def _checkpoint() -> tuple[object, ...]:
    """Returns what changes when a checkpointed function is entered. Compiled code recomputes what it traced."""
    return () if torch.compiler.is_compiling() else (saved_tensor_hooks(), in_function_forward())
