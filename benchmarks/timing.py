"""How every benchmark times a call, and where it keeps its figures."""

import argparse
import json
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

RESULTS = Path(__file__).parent / "results"
Row = dict[str, Any]


def hardware() -> str:
    if not torch.cuda.is_available():
        return f"CPU, torch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def save(name: str, rows: Mapping[str, Row]) -> None:
    """Writes rows into results/NAME.json, in place of those of the same names. Each one says what it ran on."""
    path = RESULTS / f"{name}.json"
    table = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    for key, row in rows.items():
        figures = {column: float(f"{x:.5g}") if isinstance(x, float) else x for column, x in row.items()}
        table[key] = figures | {"hardware": hardware()}
        print(f"{key}: {', '.join(f'{column} {x}' for column, x in figures.items())}", flush=True)
    lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in table.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def require_gpu(parser: argparse.ArgumentParser, what: str) -> None:
    if not torch.cuda.is_available():
        parser.error(f"{what} needs a GPU, and PyTorch finds none. `vidattn bench` also runs on a CPU")


def _times(call: Callable[[], object], count: int) -> list[float]:
    """Returns the times of so many calls in ms, each with a cold L2 cache."""
    cache = torch.empty(2**27, dtype=torch.int8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        cache.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def estimate(call: Callable[[], object]) -> float:
    """Warms a call up, and returns its rough time in ms."""
    return min(_times(call, 2))


def milliseconds(call: Callable[[], object], duration: float = 400) -> float:
    """Returns the median of at least three calls in about `duration` ms, after a warm-up."""
    return statistics.median(_times(call, min(500, max(3, round(duration / estimate(call))))))


def turns(count: int, rounds: int) -> list[int]:
    """Returns the order in which to time calls. The card's clock follows its load, so each round starts one later."""
    return [(first + number) % count for first in range(rounds) for number in range(count)]


def by_turns(calls: Sequence[Callable[[], object]], rounds: int, duration: float) -> list[float]:
    """Returns each call's median time in ms, over rounds in which they take `turns`."""
    times: list[list[float]] = [[] for _ in calls]
    for number in turns(len(calls), rounds):
        times[number].append(milliseconds(calls[number], duration))
    return list(map(statistics.median, times))


def directions(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], trains: bool = True
) -> dict[str, Callable[[], object]]:
    """Returns a forward call, as in inference, and the backward call alone, if there is one."""
    calls: dict[str, Callable[[], object]] = {"forward": partial(function, *tensors)}
    leaves = [x.detach().requires_grad_(trains) for x in tensors]
    if (out := function(*leaves)).requires_grad:
        calls["backward"] = partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)
    return calls


def peak_bytes(call: Callable[[], object]) -> int:
    """Returns the most memory that a call holds, beyond what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def random_inputs(tokens: int, heads: int, size: int) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(1, tokens, heads, size, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    backend: SDPBackend = SDPBackend.CUDNN_ATTENTION,
    dropout_p: float = 0.0,
) -> Tensor:
    options = {"is_causal": causal, "dropout_p": dropout_p, "enable_gqa": q.shape[2] > k.shape[2]}
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def compare(name: str, setting: str, peers: Mapping[str, Callable[..., Tensor]], tensors: Sequence[Tensor]) -> None:
    """Saves a row for each peer under `name`: its time each way, and its speed over the first peer's."""
    first = None
    for peer, function in peers.items():
        times, row = {way: milliseconds(call) for way, call in directions(function, tensors).items()}, {}
        first = first or times
        for way, own in times.items():
            row |= {f"{way} ms": own, f"{way} ratio": first[way] / own}
        save(name, {f"{setting}: {peer}": row})


def label(grid: Sequence[int], heads: int, size: int) -> str:
    return f"{'x'.join(map(str, grid))}, {heads}x{size}"


def run_parts(description: str, parts: Mapping[str, Callable[[], None]], on_cpu: Collection[str] = ()) -> None:
    """Runs the parts that the command line names, or all. Those not in `on_cpu` need a GPU."""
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
