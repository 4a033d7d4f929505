"""Whole calls of every variant and drop-in function at any shape, each beside SDPA on the same inputs."""

import math
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import vidattn
from benchmarks.timing import Row, by_turns, directions, estimate, sdpa
from vidattn import compat
from vidattn.config.rules import load

PRESETS = {name: load(name).rules[0].attention for name in ("auto", "fast")}  # their sparse calls
PRESETS["dense, 8bit"] = {"type": "dense", "precision": "8bit"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOW, FSA_TOP, FSA_BLOCK = 1024, 16, 64

Function = Callable[..., Tensor]  # of q, k and v, each [B, S, H, D]


class Shape(NamedTuple):
    grid: tuple[int, int, int]  # of the keys
    heads: int
    size: int
    batch: int = 1  # For a packed call, its sequences.
    group: int = 1  # query heads for each key head
    queries: int | None = None  # the last so many tokens, if not all

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    def inputs(self) -> list[Tensor]:
        torch.manual_seed(0)
        sizes = (self.queries or self.tokens, self.heads), *[(self.tokens, self.heads // self.group)] * 2
        return [torch.randn(self.batch, *own, self.size, device=DEVICE, dtype=torch.bfloat16) for own in sizes]

    def __str__(self) -> str:
        grid = "x".join(map(str, self.grid)) if self.grid[0] > 1 else f"{self.tokens:,}"
        tokens = grid if self.queries is None else f"{self.queries:,} on {grid}"
        heads = f"{self.heads}/{self.heads // self.group}" if self.group > 1 else self.heads
        return f"{f'{self.batch} of ' if self.batch > 1 else ''}{tokens}, {heads}x{self.size}"


class Call(NamedTuple):
    ours: Function
    stock: Function = sdpa  # It takes a `backend`.
    share: float | None = 1.0  # of the pairs that `stock` computes. None asks a recording


def variant(shape: Shape, config: Any) -> Call:
    with warnings.catch_warnings(action="ignore"):  # Softpick warns that it needs its own weights.
        layer = vidattn.build(config).to(DEVICE, torch.bfloat16).requires_grad_(False)
    frames = (shape.queries or shape.tokens) // math.prod(shape.grid[1:])
    return Call(partial(layer, grid=(frames, *shape.grid[1:]), key_grid=shape.grid), share=None)


def vsa(shape: Shape) -> Call:
    dim = shape.heads * shape.size
    call = variant(shape, {"type": "vsa", "sparsity": 0.9, "dim": dim, "heads": shape.heads, "head_dim": shape.size})
    return call._replace(ours=partial(call.ours, hidden_states=shape.inputs()[0].flatten(2)))


def packed(shape: Shape, function: Function, causal: bool, ragged: bool) -> Call:
    """Lays the batch end to end. SDPA takes equal sequences as a batch, and `ragged` ones one by one."""
    total = shape.batch * shape.tokens
    weights = range(1, shape.batch + 1) if ragged else [1] * shape.batch
    ends = [total * part // sum(weights) for part in accumulate(weights, initial=0)]
    lengths, bounds = torch.tensor(ends).diff().tolist(), torch.tensor(ends, dtype=torch.int32, device=DEVICE)

    def ours(*tensors: Tensor) -> Tensor:
        return function(*(x.flatten(0, 1) for x in tensors), bounds, max(lengths), causal).view_as(tensors[0])

    def one_by_one(*tensors: Tensor, **options: Any) -> Tensor:
        sequences = zip(*(x.flatten(0, 1)[None].split(lengths, 1) for x in tensors), strict=True)
        return torch.cat([sdpa(*own, causal, **options) for own in sequences], 1).view_as(tensors[0])

    return Call(ours, one_by_one if ragged else partial(sdpa, causal=causal))


def _varlen(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, causal: bool) -> Tensor:
    return compat.flash_attn_varlen_func(q, k, v, bounds, bounds, longest, longest, causal=causal)


def _packed_softpick(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, causal: bool) -> Tensor:
    return compat.parallel_softpick_attn(q[None], k[None], v[None], cu_seqlens=bounds)


def fsa(shape: Shape) -> Call:
    """Each token keeps its own block and random earlier ones."""
    own = (torch.arange(shape.tokens, device=DEVICE) // FSA_BLOCK)[:, None]
    numbers = torch.arange(-(-shape.tokens // FSA_BLOCK), device=DEVICE)
    scores = torch.rand(shape.heads // shape.group, shape.tokens, len(numbers), device=DEVICE)
    best, blocks = (
        scores.masked_fill_(numbers == own, 2).masked_fill_(numbers > own, -1).topk(min(FSA_TOP, len(numbers)))
    )
    blocks = blocks.masked_fill(best < 0, -1).int().repeat(1, shape.batch, 1)

    def attend(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, *_: Any) -> Tensor:
        return compat.FSA_topk_sparse_attention(q, k, v, blocks, FSA_BLOCK, bounds)

    share = float((best >= 0).sum() / (len(best) * (own + 1).sum()))
    return packed(shape, attend, causal=True, ragged=False)._replace(share=share)


def longcat(shape: Shape) -> Call:
    def attend(*tensors: Tensor) -> Tensor:
        return compat.flash_attn_bsa_3d(*(x.transpose(1, 2) for x in tensors), shape.grid, shape.grid).transpose(1, 2)

    return Call(attend, share=None)


def flash(shape: Shape, **options: Any) -> Call:
    return Call(partial(compat.flash_attn_func, **options), partial(sdpa, **options))


def windowed(shape: Shape) -> Call:
    share = 1 - max(0, 1 - WINDOW / shape.tokens) ** 2
    return Call(partial(compat.flash_attn_func, window_size=(WINDOW, WINDOW)), share=share)


CONFIGS = PRESETS | {
    "bsa": {"type": "bsa"},
    "bsa, 8bit": {"type": "bsa", "precision": "8bit"},
    "bsa, fill": {"type": "bsa", "fill": "centroids"},
    "cluster": {"type": "cluster"},
    "cluster, 8bit": {"type": "cluster", "sparsity": 0.86, "block": 64, "precision": "8bit"},
    "topk": {"type": "topk"},
    "tile": {"type": "tile"},
    "radial": {"type": "radial"},
    "nabla": {"type": "nabla", "cdf_threshold": 0.1},  # On random inputs, its default keeps nine tiles in ten.
    "softpick": {"type": "softpick"},
}
CALLS: dict[str, Callable[[Shape], Call]] = {
    **{name: partial(variant, config=config) for name, config in CONFIGS.items()},
    "topk, an eighth": lambda shape: variant(shape, {"type": "topk", "top_k": round(shape.tokens / 1024) or 1}),
    "vsa": vsa,
    "sla": lambda shape: variant(shape, {"type": "sla", "head_dim": shape.size}),
    "flash_attn_func": flash,
    "flash_attn_func, causal": partial(flash, causal=True),
    "flash_attn_func, dropout": partial(flash, dropout_p=0.1),
    "flash_attn_func, window": windowed,
    "flash_attn_varlen_func": partial(packed, function=_varlen, causal=False, ragged=False),
    "flash_attn_varlen_func, causal": partial(packed, function=_varlen, causal=True, ragged=False),
    "flash_attn_varlen_func, ragged": partial(packed, function=_varlen, causal=False, ragged=True),
    "flash_attn_varlen_func, ragged and causal": partial(packed, function=_varlen, causal=True, ragged=True),
    "parallel_softpick_attn, packed": partial(packed, function=_packed_softpick, causal=True, ragged=False),
    "flash_attn_bsa_3d": longcat,
    "FSA_topk_sparse_attention": fsa,
}


def share_of(call: Call, tensors: list[Tensor]) -> float:
    if call.share is not None:
        return call.share
    with vidattn.record() as recording:
        call.ours(*tensors)
    return statistics.fmean(entry.kept for entry in recording if entry.side is None)


def fastest(stock: Function, tensors: list[Tensor], trains: bool) -> dict[str, Callable[[], object]]:
    """Returns `directions` of SDPA, each with the back end that is faster at it."""
    peers = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with warnings.catch_warnings(action="ignore"):
            try:
                peers.append(directions(partial(stock, backend=backend), tensors, trains))
            except RuntimeError:  # It has no kernel for this call.
                continue
    return {way: min((peer[way] for peer in peers), key=estimate) for way in peers[0]}


def measure(name: str, shape: Shape, rounds: int = 3, duration: float = 60) -> Row:
    """Returns a call's share of the pairs, and each way its time and its speed over the faster of SDPA's back ends."""
    call, tensors = CALLS[name](shape), shape.inputs()
    trains = name not in PRESETS and "8bit" not in name
    row, stock = {"share": share_of(call, tensors)}, fastest(call.stock, tensors, trains)
    for way, ours in directions(call.ours, tensors, trains).items():
        stock_ms, ms = by_turns([stock[way], ours], rounds, duration)
        row |= {f"{way} ms": ms, f"{way} ratio": stock_ms / ms}
    return row
