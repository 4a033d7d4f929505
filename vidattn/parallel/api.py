"""The one entry: checks a call on all ranks, then runs it by Ulysses, on a ring, or both."""

import torch
import torch.distributed as dist
from torch import Tensor

from vidattn.core.checks import as_scale, checked_inputs
from vidattn.core.derivatives import needs_gradient
from vidattn.core.grid import GridLike, as_grid, as_grids
from vidattn.core.order import cdiv
from vidattn.core.position import as_position
from vidattn.ops.attention import Inputs, nothing_to_attend
from vidattn.parallel.agreement import CallSignature, agree, brief, check_signatures
from vidattn.parallel.exchange import gather
from vidattn.parallel.ring_variants import Split, attend_on_ring, check_ring, passes_shares
from vidattn.parallel.transforms import check_transforms, run_constant
from vidattn.parallel.ulysses import key_copies, ulysses_attention
from vidattn.variants.base import Attention
from vidattn.variants.cluster import Cluster, timing
from vidattn.variants.registry import name_of

_ANY_LENGTH = 2**31


@torch.compiler.disable
def parallel_attention(
    layer: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    ulysses: dist.ProcessGroup | None = None,
    ring: dist.ProcessGroup | None = None,
    grid: GridLike | None = None,
    key_grid: GridLike | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    layer_index: int | None = None,
    step: int | None = None,
    steps: int | None = None,
) -> Tensor:
    """Returns this rank's rows of `layer(q, k, v, ...)`, where the ranks hold runs of the tokens, in their order.

    Every rank must call it, and run its backward pass if any does. The runs may have any lengths, 0 included.

    Args:
        layer: a variant, as `vidattn.build` makes.
        q: this rank's queries, [B, Sq, H, D].
        k: this rank's keys, [B, Sk, Hk, D].
        v: this rank's values, [B, Sk, Hk, Dv].
        ulysses: the process group that shares out the heads. It runs any variant that needs no `hidden_states`.
        ring: the process group that passes k and v round. It runs bsa, dense and softpick, and shares out the
            heads for cluster and 8 bits. With both groups, they are the two dimensions of a mesh, and a rank holds run
            `ring.rank() * ulysses.size() + ulysses.rank()`.
        grid: where the video lies in the whole sequence, as does `key_grid`.
        key_mask: bool [B, Sk], for this rank's keys.
        layer_index: for a variant whose `forward` names `layer`. `step` and `steps` are passed on in the same way.

    Raises:
        ValueError: on every rank, if the ranks disagree on anything but their lengths, or one refuses its input.
    """
    groups = _groups(ulysses, ring)
    try:
        if not isinstance(layer, Attention):
            raise TypeError(f"layer must be a vidattn.Attention, as vidattn.build makes, got {type(layer).__name__}")
        if layer._needs_hidden_states:
            raise ValueError(f"{name_of(layer)} does not run across ranks, as it needs the layer's whole input")
        q, k, v = checked_inputs(q, k, v, key_mask)
        scale = as_scale("scale", scale)
        check_transforms(q, k, v)
        layer._check_inference(Inputs(q, k, v))  # A rank with no head never calls the layer.
        position = layer._position_keywords(as_position(layer_index, step, steps))
        signature = _signature(layer, q, k, v, grid, key_grid, key_mask, scale, position)
        if ring is not None:
            check_ring(layer)
    except (TypeError, ValueError, NotImplementedError) as error:
        run_constant(agree, CallSignature(error=brief(error)), groups, q)  # The other ranks are waiting to hear.
        raise
    signatures = run_constant(agree, signature, groups, q)
    check_signatures(signatures)
    queries, keys = [signature.queries for signature in signatures], [signature.keys for signature in signatures]
    grids = as_grids(grid, key_grid, sum(queries), sum(keys), inherit=layer._uses_grids)
    if q.shape[0] == 0 or sum(queries) == 0 or sum(keys) == 0:
        return nothing_to_attend(Inputs(q, k, v)).out

    # Ulysses joins `width` neighbouring runs into one, which is then that rank's run on the ring.
    width = 1 if ulysses is None else ulysses.size()
    runs = [slice(first, first + width) for first in range(0, len(signatures), width)]
    own = runs[0 if ring is None else ring.rank()]
    ring_queries, ring_keys = (tuple(sum(lengths[run]) for run in runs) for lengths in (queries, keys))
    for group, lengths in ((ulysses, keys[own]), (ring, ring_keys)):
        if group is not None and key_mask is not None:
            key_mask = gather(key_mask.byte(), lengths, group, dim=1).bool().contiguous()

    times, heads = signatures[0].times, cdiv(q.shape[2], len(signatures))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.shape[2] == 0:  # With no head, this rank must still take part in the backward pass.
            nothing = sum(parameter.flatten()[:0].sum() for parameter in layer.parameters())
            return nothing_to_attend(Inputs(q, k, v)).out + nothing
        with timing.agreed(times, heads):
            return layer(q, k, v, grid=grid, key_grid=key_grid, key_mask=key_mask, scale=scale, **position).to(q.dtype)

    def across_ring(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if ring is None or q.shape[2] == 0:
            return attend(q, k, v)
        if passes_shares(layer):
            return attend_on_ring(layer, q, k, v, Split(ring, ring_queries, ring_keys, grids, key_mask), scale)
        copies = key_copies(layer, q.shape[2], k.shape[2], ring.size())
        return ulysses_attention(attend, q, k, v, ring_queries, ring_keys, copies, ring)

    if ulysses is None:
        return across_ring(q, k, v)
    copies = key_copies(layer, q.shape[2], k.shape[2], width)
    return ulysses_attention(across_ring, q, k, v, queries[own], keys[own], copies, ulysses)


def _groups(ulysses: dist.ProcessGroup | None, ring: dist.ProcessGroup | None) -> list[dist.ProcessGroup]:
    given = {name: group for name, group in (("ulysses", ulysses), ("ring", ring)) if group is not None}
    if not given:
        raise ValueError(
            "ulysses or ring must be a process group, such as torch.distributed.group.WORLD after "
            "init_process_group, got None for both"
        )
    for name, group in given.items():
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"{name} must be a process group that this rank belongs to, or None, got {group!r}")
    if ulysses is not None and ring is not None:
        common = set(dist.get_process_group_ranks(ulysses)) & set(dist.get_process_group_ranks(ring))
        if len(common) > 1:
            raise ValueError(f"ulysses and ring must have only this rank in common, got the ranks {sorted(common)}")
    return list(given.values())


def _signature(
    layer: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: GridLike | None,
    key_grid: GridLike | None,
    key_mask: Tensor | None,
    scale: float | None,
    position: dict[str, int],
) -> CallSignature:
    grids = [
        None if x is None else as_grid(name, x, _ANY_LENGTH) for name, x in (("grid", grid), ("key_grid", key_grid))
    ]
    training = needs_gradient(q, k, v)
    precision = getattr(layer, "precision", None)
    # The text of a user's own variant may hold an address or a device, which rightly differ.
    settings = layer.extra_repr() if type(layer).__module__.startswith("vidattn.") else ""
    shared = {
        "the variant": type(layer).__name__,
        "softpick's eps": getattr(layer, "softpick_eps", None),
        "precision": precision if isinstance(precision, str) else None,
        "the variant's settings": settings,
        "the batch size": q.shape[0],
        "the heads of q and k": (q.shape[2], k.shape[2]),
        "the head sizes of k and v": (k.shape[3], v.shape[3]),
        "the dtype": q.dtype,
        "the kind of device": q.device.type,
        "grid": grids[0],
        "key_grid": grids[1],
        "whether there is a key_mask": key_mask is not None,
        "scale": None if scale is None else float(scale),
        "the layer and the step": position,
        "whether q, k or v needs a gradient": training,
    }
    times = timing.times_for(q, v) if isinstance(layer, Cluster) and layer._is_timed(q, k, v) else None
    return CallSignature(q.shape[1], k.shape[1], {name: brief(value) for name, value in shared.items()}, times=times)
