"""How every benchmark times a call."""

import argparse
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
import triton
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def hardware() -> str:
    if not torch.cuda.is_available():
        return f"CPU, torch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def require_gpu(parser: argparse.ArgumentParser, what: str) -> None:
    if not torch.cuda.is_available():
        parser.error(f"{what} needs a GPU, and PyTorch finds none. `vidattn bench` also runs on a CPU")


def milliseconds(call: Callable[[], object], budget: float = 400) -> float:
    """The median of at least three calls in about `budget` ms, after a warm-up, each with a cold L2 cache."""
    cache = torch.empty(2**27, dtype=torch.int8, device="cuda")

    def timed(count: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            cache.zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    estimate = min(timed(2))
    return statistics.median(timed(min(500, max(3, round(budget / estimate)))))


def both_ways(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> tuple[float, float]:
    """Milliseconds for a forward call, as in inference, and for the backward call alone: NaN if there is none."""
    forward = milliseconds(lambda: function(*tensors))
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    if not out.requires_grad:
        return forward, math.nan
    grad = torch.randn_like(out)
    return forward, milliseconds(lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True))


def scratch_bytes(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> int:
    """The peak memory of a forward call, beyond its inputs and its output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        out = function(*tensors)
    return torch.cuda.max_memory_allocated() - before - out.nbytes


def random_inputs(tokens: int, heads: int, size: int) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(1, tokens, heads, size, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION
) -> Tensor:
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)


def compare(setting: str, peers: Mapping[str, Callable[..., Tensor]], tensors: Sequence[Tensor]) -> None:
    """Print a table row for each peer: forward ms, its speed over the first peer's, and the same for backward."""
    first = None
    for name, function in peers.items():
        times = both_ways(function, tensors)
        first = first or times
        cells = [f"{own:.2f} | {base / own:.2f}" for own, base in zip(times, first, strict=True)]
        print(f"| {setting} | {name} | {' | '.join(cells)} |", flush=True)


def label(grid: Sequence[int], heads: int, size: int) -> str:
    return f"{'x'.join(map(str, grid))}, {heads}x{size}"


def run_parts(description: str, parts: Mapping[str, Callable[[], None]], on_cpu: Collection[str] = ()) -> None:
    """Run the parts that the command line names, or all. Those not in `on_cpu` need a GPU."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    names = parser.parse_args().parts
    if unknown := set(names) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}: choose from {list(parts)}")
    for name in names:
        if name not in on_cpu:
            require_gpu(parser, name)
    print(hardware(), flush=True)
    for name in names:
        parts[name]()
