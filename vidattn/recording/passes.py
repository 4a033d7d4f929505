"""Notes each forward pass of a kernel, with the pairs that it kept.

That happens inside ops, where torch.compile does not look, so a recording needs no graph of its own for them.
"""

import torch
from torch import Tensor

from vidattn.core import settings
from vidattn.core.layouts import Blocks, Layout, Tokens
from vidattn.recording import state, stopwatch
from vidattn.recording.entries import Label, Pass, to_host

_SLAB = 2**23  # the entries of a mask that are summed at one time, each as 12 bytes


def _sizes(order: Tensor, block: int) -> Tensor:
    """Counts the tokens in each block of an order."""
    return (order >= 0).unflatten(-1, (-1, block)).sum(-1, dtype=torch.int32)


def _block_pairs(layout: Blocks, batch: int, heads: int) -> tuple[Tensor, Tensor]:
    keep, counts = layout.keep, layout.occupancy.counts
    queries = _sizes(layout.query_order, layout.query_block).expand(batch, heads, -1)
    keys = counts.repeat_interleave(heads // counts.shape[1], 1)[:, :, None]
    slabs = settings.slabs(keep.shape[2], keys.numel(), _SLAB)
    seen = torch.cat([(keep[:, :, rows] * keys).sum(3) for rows in slabs], 2)
    return (queries * seen).sum(), (queries * keys.sum(3)).sum()


def _token_pairs(layout: Tokens) -> tuple[Tensor, Tensor]:
    keys, parts = _sizes(layout.key_order, layout.key_block), []
    for rows in settings.slabs(layout.chosen.shape[2], layout.chosen[:, :, :1].numel(), _SLAB):
        chosen = layout.chosen[:, :, rows]
        valid = (chosen >= 0) & (chosen < keys.shape[1])
        seen = keys.gather(1, chosen.where(valid, 0).flatten(1).long()) * valid.flatten(1)
        # Context queries choose nothing here: they have a pass of their own.
        parts.append(torch.stack([seen.sum(), (valid.any(3).sum((1, 2)) * keys.sum(1)).sum()]))
    kept, pairs = torch.stack(parts).sum(0)
    return kept, pairs


def _pairs(layout: Layout, shape: tuple[int, ...]) -> tuple[Tensor | int, Tensor | int]:
    """Counts the query-key pairs that are kept, and all of them. Masked keys count in neither."""
    batch, queries, heads, keys = shape
    if not isinstance(layout, Blocks | Tokens):
        return (batch * queries * heads * keys,) * 2
    kept, pairs = _block_pairs(layout, batch, heads) if isinstance(layout, Blocks) else _token_pairs(layout)
    return to_host(kept), to_host(pairs)


def _add(device: torch.device, done: Pass) -> None:
    if (entry := state.THREAD.entry) is None:
        # With no variant around it, SDPA is a host's own back end, which runs a `dense` rule.
        site = state.THREAD.site if done.kernel == "sdpa" else None
        entry = state.new_entry(Label() if site is None else site.label(done.queries, done.queries))
    entry.passes.append(done)
    entry.passes.sort(key=lambda each: each.side is not None)  # The main pass stands first, whenever it ran.
    entry.devices.add(device)
    if entry is not state.THREAD.entry:
        state.add(entry)


def note(
    device: torch.device, kernel: str, shape: tuple[int, ...], layout: Layout, side: str | None, shared: bool
) -> None:
    """Notes a forward pass. `shape` holds its batch size, queries, heads and keys."""
    if (entry := state.THREAD.entry) is not None and state.is_measuring():
        counts, elapsed = stopwatch.timed(device, lambda: _pairs(layout, shape))
        entry.overheads.append(elapsed)
    else:
        counts = _pairs(layout, shape)
    _add(device, Pass(kernel, shape[1], *counts, side, shared and side is None))


def note_planning() -> None:
    """Notes that the running call is building a plan, and so takes longer than later ones."""
    if (entry := state.THREAD.entry) is not None:
        entry.planned = True


def _note_sdpa(out: Tensor) -> None:
    if state.is_open() and not (out.is_cuda and torch.cuda.is_current_stream_capturing()):
        _add(out.device, Pass("sdpa", out.shape[1]))


# Not a `custom_op`, whose wrappers would cost a short video's host several times as much.
torch.library.define("vidattn::note_sdpa", "(Tensor out) -> ()")
torch.library.impl("vidattn::note_sdpa", "default", _note_sdpa)
torch.library.register_fake("vidattn::note_sdpa", lambda out: None)
_note_sdpa_op = torch.fx.node.has_side_effect(torch.ops.vidattn.note_sdpa.default)


def noted_sdpa(out: Tensor) -> Tensor:
    """Notes a call of SDPA, and returns its `out`. SDPA is no op of ours, so a compiled graph gets one beside it."""
    if torch.compiler.is_compiling():
        _note_sdpa_op(out.detach())
    else:
        _note_sdpa(out)
    return out
