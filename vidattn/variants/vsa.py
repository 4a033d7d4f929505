"""Video sparse attention, as FastVideo trains it (VSA, Zhang et al., 2025)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vidattn import blocks
from vidattn.blocks.order import Order
from vidattn.blocks.pooling import means_and_sizes
from vidattn.core.checks import as_count, as_scale, check_device, check_tensor, checked_inputs
from vidattn.core.grid import Grid, GridLike, Grids, as_grids, same_grid
from vidattn.core.order import as_chunk
from vidattn.core.precision import Precision, as_precision, check_precision
from vidattn.core.selection import EMPTY_SCORE
from vidattn.ops.attention import Inputs, nothing_to_attend
from vidattn.ops.pooling import spread
from vidattn.variants.base import Attention
from vidattn.variants.registry import register
from vidattn.variants.trained import as_share, project, without_autocast, zero_linear


class _Tiles(NamedTuple):
    """Some tokens cut into tiles, and the tiles' means, [B, H, tiles, D]."""

    queries: Order
    keys: Order
    q: Tensor
    k: Tensor
    v: Tensor
    sizes: Tensor  # [B, 1, key tiles, 1]: the keys that are not masked


@register("vsa")
class VideoSparse(Attention):
    """Each tile of queries attends to its best tiles of keys, and a learned gate adds attention among the tiles' means.

    Args:
        dim: the channels of the layer's input, from which the gate is computed.
        heads: the heads of q.
        head_dim: the head size of v.
        sparsity: the share of key tiles to skip. The number kept is rounded up.
        chunk: frames, rows and columns of a tile. Those at the grid's border are short.
        bias: whether the gate has a bias.
        precision: as for `bsa`. It applies to the sparse attention alone.
        split_context: start a new tile at each part of the context, as FastVideo does for MiniMax H3's text, keyframes
            and audio. Otherwise the whole context is cut into runs of one tile's size.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        head_dim: int,
        sparsity: float = 0.8,
        chunk: tuple[int, int, int] = (4, 4, 4),
        bias: bool = True,
        precision: Precision = None,
        split_context: bool | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads, self.head_dim = (
            as_count("dim", dim),
            as_count("heads", heads),
            as_count("head_dim", head_dim),
        )
        self.sparsity, self.chunk = as_share("sparsity", sparsity), as_chunk("chunk", chunk)
        self.precision = as_precision(precision, math.prod(self.chunk))
        self.split_context = split_context  # None acts as False, but is refused with FastVideo's gates for H3.
        self.to_gate_compress = zero_linear(self.dim, self.heads * self.head_dim, bias)

    def forward(  # type: ignore[override]
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        hidden_states: Tensor,
        grid: GridLike | None = None,
        key_grid: GridLike | None = None,
        key_mask: Tensor | None = None,
        scale: float | None = None,
        context_parts: Sequence[int] = (),
    ) -> Tensor:
        """Attends as `Attention.forward` does.

        Args:
            hidden_states: the layer's input, [B, Sq, dim]. Given the video's alone, the context's gate is 0.
            context_parts: the lengths of the context's parts, for `split_context`. The video must follow them.
        """
        q, k, v = checked_inputs(q, k, v, key_mask)
        inputs, scale = Inputs(q, k, v, key_mask), as_scale("scale", scale)
        self._check_inference(inputs)
        grid, key_grid = as_grids(grid, key_grid, q.shape[1], k.shape[1])
        gate = self._gate(hidden_states, q, v, grid)
        if inputs.is_empty:
            return nothing_to_attend(inputs).out * gate

        tiles, factor = self._tiles(inputs, (grid, key_grid)), q.shape[3] ** -0.5 if scale is None else scale
        is_split = self.split_context and len(context_parts) > 1
        parts = self._split(inputs, (grid, key_grid), context_parts) if is_split else [tiles]
        with without_autocast(q):
            query_means, key_means, value_means, sizes = (
                torch.cat(each, 2) if is_split else each[0] for each in zip(*(x[2:] for x in parts), strict=True)
            )
            logits = query_means * factor @ key_means.mT
            scores = tiles.q * factor @ tiles.k.mT if is_split else logits
            weights = (logits if key_mask is None else logits.masked_fill(sizes.mT == 0, EMPTY_SCORE)).softmax(3)
            by_part = (weights @ value_means).to(q.dtype).split([x.queries.blocks for x in parts], 2)
        coarse = [spread(x, part.queries._tokens) for x, part in zip(by_part, parts, strict=True)]
        # In floats, as FastVideo counts: a sparsity of 0.7 keeps 4 of 10 tiles.
        count = math.ceil((1 - self.sparsity) * tiles.keys.video_blocks) if self.sparsity < 1 else 1
        keep = blocks.top_k(scores, tiles.queries, tiles.keys, count=count)
        fine = blocks.attention(q, k, v, keep, tiles.queries, tiles.keys, scale=scale, precision=self.precision)
        return torch.addcmul(fine, gate, torch.cat(coarse, 1) if is_split else coarse[0])

    def _tiles(self, inputs: Inputs, grids: Grids) -> _Tiles:
        q, k, v, key_mask = inputs
        queries, keys = blocks.orders(
            q, k, grid=grids[0], key_grid=grids[1], key_mask=key_mask, chunk=self.chunk, tiled=True
        )
        (query_means, _), (key_means, sizes), (value_means, _) = means_and_sizes((q, queries), (k, keys), (v, keys))
        return _Tiles(queries, keys, query_means, key_means, value_means, sizes[:, :1, :, None])

    def _split(self, inputs: Inputs, grids: Grids, lengths: Sequence[int]) -> list[_Tiles]:
        """Returns the tiles of each part of the context, and then those of the video."""
        grid, length = grids[0], inputs.q.shape[1]
        if grid is None or not same_grid(*grids) or sum(lengths) != grid.start or length != inputs.k.shape[1]:
            raise ValueError(f"context_parts {list(lengths)} must add up to the start of one grid for q and k: {grids}")
        if min(lengths) < 1:
            raise ValueError(f"context_parts must be lengths of at least 1, got {list(lengths)}")
        sizes = [*lengths, length - grid.start]
        own_grids = [*[None] * len(lengths), Grid(grid.frames, grid.height, grid.width)]
        masks = [None] * len(sizes) if inputs.key_mask is None else inputs.key_mask.split(sizes, 1)
        parts = zip(*(x.split(sizes, 1) for x in inputs[:3]), masks, own_grids, strict=True)
        return [self._tiles(Inputs(q, k, v, mask), (own, own)) for q, k, v, mask, own in parts]

    def _gate(self, hidden_states: Tensor, q: Tensor, v: Tensor, grid: Grid | None) -> Tensor:
        """Returns the gate of every query, [B, Sq, H, Dv]."""
        batch, length, heads, _ = q.shape
        if heads != self.heads or v.shape[3] != self.head_dim:
            raise ValueError(
                f"vsa was built with heads {self.heads} and head_dim {self.head_dim}, "
                f"got {heads} heads of q and a head size of {v.shape[3]} in v"
            )
        check_tensor("hidden_states", hidden_states, "[B, Sq, dim]")
        check_device("hidden_states", hidden_states, q)
        video = Grid(1, 1, length) if grid is None else grid
        samples, tokens, dim = hidden_states.shape
        if samples != batch or dim != self.dim or (tokens != length and tokens != video.tokens):
            raise ValueError(
                f"hidden_states must have the shape [B, Sq, dim] = {[batch, length, self.dim]}, or hold the video's "
                f"{video.tokens} tokens alone, got {list(hidden_states.shape)}"
            )
        gate = project(self.to_gate_compress, hidden_states).to(q.dtype)
        if tokens != length:
            gate = F.pad(gate, (0, 0, video.start, length - video.start - tokens))
        return gate.reshape(batch, length, heads, self.head_dim)

    def _check_inference(self, inputs: Inputs) -> None:
        check_precision(self.precision, *inputs[:3])

    def extra_repr(self) -> str:
        return f"sparsity={self.sparsity}, chunk={self.chunk}, precision={self.precision}"
