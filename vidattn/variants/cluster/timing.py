"""Chooses among 8 bits, 16 bits and the stock attention, on a GPU that the presets' rules were not measured on.

A few calls are timed once, and a simple model extends their times to any size and share of keys. The times are kept on
disk, so that every later run makes the same choices, and repeats bit for bit.
"""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import pydantic
import torch
from torch import Tensor

from vidattn.core import settings
from vidattn.core.capabilities import architecture_of
from vidattn.core.context import is_capturing
from vidattn.core.grid import Grid
from vidattn.core.order import SerpentineOrder
from vidattn.core.precision import gains_from_eight_bits
from vidattn.core.selection import Selection
from vidattn.core.softmax import Softmax
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Blocking
from vidattn.recording import state, stopwatch
from vidattn.variants.cluster.centroids import KEY_BLOCK
from vidattn.variants.cluster.op import ClusterCall, cluster_op
from vidattn.variants.cluster.tree import LEAF
from vidattn.variants.dense import exact_attention

Answer = Literal["8bit", "16bit", "stock"]
Seconds = Annotated[float, pydantic.Field(gt=0, lt=3600)]

_VERSION = 1  # Raise it when the probes or the kernels' speed change, so that stored times are taken again.
_HEADS, _SMALL, _LARGE, _FEW, _MANY = 8, Grid(4, 32, 32), Grid(16, 32, 32), 0.14, 0.5
_ROUNDS = 3
_CENTROIDS = 0.05  # The centroids and the selection cost about as much as this share of the keys.
_BOUNDED = 0.25  # The share of keys that is assumed where the inputs decide it.
_MARGIN = 0.95  # A sparse call must be clearly faster, as it is also less exact.


class Probes(NamedTuple):
    """The times of three sparse calls in one precision."""

    small: Seconds
    large: Seconds
    large_with_many_keys: Seconds

    def predict(self, heads: int, queries: int, keys: int, share: float) -> float:
        """Fits a fixed cost, one for each token and one for each kept pair, and applies them to a call."""
        small, large = _SMALL.tokens, _LARGE.tokens
        per_pair = max(0.0, self.large_with_many_keys - self.large) / (_HEADS * large**2 * (_MANY - _FEW))
        per_square = per_pair * _HEADS * (_FEW + _CENTROIDS)
        rests = self.small - per_square * small**2, self.large - per_square * large**2
        per_token = max(0.0, rests[1] - rests[0]) / (_HEADS * (large - small))
        fixed = max(0.0, rests[0] - per_token * _HEADS * small)
        return fixed + heads * (per_token * (queries + keys) / 2 + per_pair * queries * keys * (share + _CENTROIDS))


class Times(NamedTuple):
    """What was timed on one kind of GPU, for one head size and dtype."""

    stock: Seconds  # of the large call
    sixteen: Probes
    eight: Probes | None


_TIMES = pydantic.TypeAdapter(Times)
_agreed: ContextVar[tuple[Times | None, int] | None] = ContextVar("agreed", default=None)


def is_timed_on(device: torch.device) -> bool:
    """Tells whether the presets time their choices on a device. torch.compile can trace it."""
    if (forced := settings.current().times_choices) is not None:
        return forced
    architecture = architecture_of(device) if device.type == "cuda" else None
    return architecture is not None and not architecture.measured


def fastest(call: ClusterCall, allows_stock: bool) -> Answer:
    """Returns how to run a call in inference. With no times, that is as it stands."""
    (q, _, v, _), blocking = call.inputs, call.blocking
    fixed: Answer = "8bit" if blocking.eight_bit else "16bit"
    times, heads = _agreed.get() or (times_for(q, v), q.shape[2])
    if times is None or (own := times.eight if blocking.eight_bit else times.sixteen) is None:
        return fixed
    # The branches of a step must agree, and their prompts may differ in length. So only the video counts.
    size = len(q) * heads, blocking.queries.grid.tokens, blocking.keys.grid.tokens
    sparsity = call.selection.sparsity
    share = _BOUNDED if sparsity is None else 1 - sparsity
    seconds = {fixed: own.predict(*size, share)}
    if blocking.auto_precision:
        seconds["16bit"] = times.sixteen.predict(*size, share)
    if allows_stock:
        seconds["stock"] = _MARGIN * times.stock * size[0] * size[1] * size[2] / (_HEADS * _LARGE.tokens**2)
    return min(seconds, key=seconds.__getitem__)


@contextlib.contextmanager
def agreed(times: Sequence[Any] | None, heads: int) -> Iterator[None]:
    """Makes the block's calls choose by these times, as if they had so many heads. So all ranks choose alike."""
    token = _agreed.set((None if times is None else _TIMES.validate_python(times), heads))
    try:
        yield
    finally:
        _agreed.reset(token)


_known: dict[tuple[object, ...], Times | None] = {}


def times_for(q: Tensor, v: Tensor) -> Times | None:
    """Returns the times for inputs like these: from memory, from disk, or taken now. None if they cannot be stored."""
    kind = q.device, q.dtype, q.shape[3], v.shape[3], settings.current().architecture
    if kind not in _known and not is_capturing(q):
        _known[kind] = _stored(_file(q.device, kind[1:]), functools.partial(_measure, q, v))
    return _known.get(kind)


def _file(device: torch.device, kind: tuple[object, ...]) -> Path:
    """The times lie in Triton's cache, so that whatever keeps the kernels keeps them too."""
    import triton

    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = repr((_VERSION, gpu, torch.__version__, triton.__version__, *kind))
    return Path(triton.knobs.cache.dir, "vidattn", f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json")


def _stored(file: Path, measure: Callable[[], Times]) -> Times | None:
    """Of the processes that share a cache, the first one measures, and the others wait for its file."""
    with contextlib.suppress(OSError, pydantic.ValidationError):  # A cache that is read-only has no lock.
        return _TIMES.validate_json(file.read_bytes())
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file.with_suffix(".lock")):
            with contextlib.suppress(FileNotFoundError, pydantic.ValidationError):
                return _TIMES.validate_json(file.read_bytes())
            logging.getLogger("vidattn").warning("vidattn is timing its choices on this GPU, once, into %s.", file)
            file.write_bytes(_TIMES.dump_json(times := measure()))
            return times
    except OSError as error:
        logging.getLogger("vidattn").warning("vidattn cannot store its timings, so it uses fixed choices: %s", error)
        return None


def _measure(q: Tensor, v: Tensor) -> Times:
    """Times the probes by turns with the stock attention, which also keeps the GPU busy while the host launches."""
    generator = torch.Generator(q.device).manual_seed(0)
    whole = [x.new_empty(1, _LARGE.tokens, _HEADS, x.shape[3]).normal_(generator=generator) for x in (q, q, v)]
    precisions, stock = [False, True][: 1 + gains_from_eight_bits(q, v)], Inputs(*whole)
    sizes = (_SMALL, _FEW), (_LARGE, _FEW), (_LARGE, _MANY)
    probes = [functools.partial(cluster_op, _probe(whole, *size, eight)) for eight in precisions for size in sizes]
    calls = [call for probe in probes for call in (functools.partial(exact_attention, stock, None), probe)]
    with state.unrecorded():
        rounds = [[stopwatch.timed(q.device, call)[1] for call in calls] for _ in range(1 + _ROUNDS)]
    best = [min(elapsed() for elapsed in own) for own in zip(*rounds[1:], strict=True)]  # The first round compiles.
    return Times(min(best[::2]), Probes(*best[1:6:2]), Probes(*best[7::2]) if best[7:] else None)


def _probe(whole: list[Tensor], grid: Grid, share: float, eight_bit: bool) -> ClusterCall:
    """Returns a call as the presets make them."""
    inputs, runs = Inputs(*(x[:, : grid.tokens] for x in whole)), SerpentineOrder(grid, grid.tokens, (1, 1, KEY_BLOCK))
    blocking = Blocking(runs, runs, Softmax(inputs.q.shape[3] ** -0.5), LEAF, fill=True, eight_bit=eight_bit)
    selection = Selection(1 - share, None)
    return ClusterCall.of(inputs, blocking, correction=True, is_inference=True, selection=selection, across_heads=True)
