"""The ways in which a model's attention differs from one SDPA call over all its tokens with at most a key mask."""

from typing import NamedTuple


class Quirks(NamedTuple):
    video_last: bool = False  # The video ends the sequence, so its start follows from the length.
    square_mask: bool = False  # The processor repeats its key mask into an S x S one.
    additive_mask: bool = False  # The key mask is [B, H, 1, S], alike for all heads: 0, or a large negative number.
    causal_text: bool = False  # Text attends to itself in a causal call, and comes before the other call's keys.
    skipped_by: str | None = None  # A keyword of the processor with which it may leave attention out.
    causal_frames: str | None = None  # A key of the model's config: frames in a block that sees no later block.
    by_sample: bool = False  # Each sample of the batch has a call of its own.
    nabla: bool = False  # The forward's `sparse_params` turn on a sparse attention of the model's own.
    kv_cache: bool = False  # Cached frames come before the queries' own among the keys.
    sink_frames: int = 0  # So many of the first cached frames are context.


NO_QUIRKS = Quirks()
