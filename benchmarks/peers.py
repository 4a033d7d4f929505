"""Kernel against kernel on the same blocks, in bf16: vidattn beside flash-attn-4 and fastvideo-kernel.

python -m benchmarks.peers masks outputs/bunny.safetensors --masks outputs/masks.safetensors
python -m benchmarks.peers time [--masks outputs/masks.safetensors] [--peer NAME]
python -m benchmarks.peers compile [--size 128] [--peer NAME]

masks    saves the blocks that bsa selects on a file from benchmarks.activations. It needs no GPU.
time     keeps a random eighth of the blocks, and with --masks also those blocks, stretched to the largest shape.
compile  only checks the results, on a short sequence, which fills the disk caches. Several can run at once.
         flash-attn-4 has a disk cache only with FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED=1, which is set here.

No time includes reordering or selection. vidattn's includes making its block lists from the mask. The peers are given
theirs, though fastvideo-kernel transposes them in each backward call. TFLOP/s count the kept blocks alone: 4 x head
size for each pair of tokens forward, and 2.5 times that backward.

The published figures are of flash-attn-4 4.0.0b43 and fastvideo-kernel 0.3.0. The latter's wheel brings its own
libcuda: if it fails to create TMA descriptors, link that file to the system's.
"""

import argparse
import importlib
import importlib.metadata
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.timing import directions, hardware, milliseconds, random_inputs, require_gpu, save, turns
from vidattn.backends.eager.passes import serpentine_tokens
from vidattn.core.grid import Grid
from vidattn.core.layouts import Blocks
from vidattn.core.order import SerpentineOrder
from vidattn.core.params import AttentionParams, Output
from vidattn.core.permutation import Occupancy
from vidattn.core.selection import Selection
from vidattn.core.softmax import Softmax
from vidattn.parallel import passes

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
Shape = tuple[int, int, int]  # tokens, heads, head size
Call = tuple[Attention, Sequence[Tensor]]

SHAPES = [(32_768, 12, 128), (76_800, 40, 128), (18_432, 48, 64)]
SHORT = 4096
ROUNDS = 4
CHUNKS = {128: (4, 4, 8), 64: (4, 4, 4)}
TOLERANCE = 0.02  # rounding to bf16 alone leaves two kernels about 0.004 apart


class KernelsAlone(torch.autograd.Function):
    """vidattn's attention kernels, on k and v that are already in blocks."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Tensor:
        out, lse = passes.forward(q, k, v, params)
        ctx.params = params
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        return *passes.backward(q, k, v, ctx.params, Output(out, lse), out_grad), None


def full_blocks(k: Tensor, block: int) -> Occupancy:
    valid, counts, _ = Occupancy.empty(k, k.shape[1], block, block)
    return Occupancy(valid.fill_(True), counts.fill_(block), counts)


def own(keep: Tensor, block: int, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """Prepares vidattn's call. The tokens keep their order, so k and v change only in their strides."""
    order = torch.arange(q.shape[1], dtype=torch.int32, device=q.device)[None, None]
    layout = Blocks(keep, order, full_blocks(k, block), block, block, int(keep.sum((2, 3)).max()), in_order=True)
    params = AttentionParams(layout, Softmax(q.shape[3] ** -0.5))
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    return lambda *tensors: KernelsAlone.apply(*tensors, params), (q, k, v)


def block_lists(keep: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how many blocks each row keeps, and the numbers of all blocks with the kept ones first, rising."""
    keep = keep.contiguous()
    return keep.sum(3, dtype=torch.int32), keep.byte().argsort(dim=3, descending=True, stable=True).int()


def flash_attn_4(keep: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Call:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    from flash_attn.cute import flash_attn_func
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    def whole_blocks(mask: Tensor) -> BlockSparseTensorsTorch:
        """Lists full blocks only: the first list is for partial ones. `block_size` makes it choose tiles that fit."""
        counts, numbers = block_lists(mask)
        return BlockSparseTensorsTorch(torch.zeros_like(counts), numbers, counts, numbers, block_size=(128, 128))

    lists = {"block_sparse_tensors": whole_blocks(keep), "block_sparse_tensors_bwd": whole_blocks(keep.mT)}
    return lambda *tensors: flash_attn_func(*tensors, **lists)[0], (q, k, v)


def fastvideo_kernel(keep: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Call:
    from fastvideo_kernel import block_sparse_attn_from_indices

    # If its CUDA extension does not load, it runs a Triton kernel without saying so.
    importlib.import_module("fastvideo_kernel._C.fastvideo_kernel_ops")
    counts, numbers = block_lists(keep)
    lists = numbers[..., : int(counts.max())].contiguous(), counts, counts.new_full((keep.shape[3],), 64)

    def attend(*tensors: Tensor) -> Tensor:
        return block_sparse_attn_from_indices(*(x.transpose(1, 2) for x in tensors), *lists)[0].transpose(1, 2)

    # With any other layout it would copy its inputs.
    return attend, [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]


class Peer(NamedTuple):
    block: int
    prepare: Callable[[Tensor, Tensor, Tensor, Tensor], Call]


class Row(NamedTuple):
    kernel: str
    call: Call
    check: str


PEERS = {"flash-attn-4": Peer(128, flash_attn_4), "fastvideo-kernel": Peer(64, fastvideo_kernel)}


def save_masks(activations: Path, path: Path) -> None:
    tensors, masks = load_file(activations), {}
    grid = Grid(*tensors["q"].shape[:3])
    q, k = (tensors[name].flatten(0, 2)[None].float() for name in "qk")
    for block, chunk in CHUNKS.items():
        order = SerpentineOrder(grid, grid.tokens, chunk)
        tokens, quota = serpentine_tokens(order), Selection(0.875, None).quota(order.blocks, order.blocks)
        _, means = passes.permute(k, tokens, None, block, fill=False)
        keep = passes.select(q, means, tokens, full_blocks(k, block), (block, block), quota)[0]
        shares = keep.float().mean(1)
        print(
            f"blocks of {block}: each head's most wanted key block is kept by {shares.amax(1).mean():.0%} of the rows"
            f" on average, and {(shares == 0).float().mean():.0%} of the key blocks by none"
        )
        masks[str(block)] = keep
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(masks, path)


def random_mask(heads: int, blocks: int) -> Tensor:
    torch.manual_seed(0)
    return torch.rand(1, heads, blocks, blocks, device="cuda").argsort() < blocks // 8


def stretched(keep: Tensor, heads: int, blocks: int) -> Tensor:
    """Repeats the heads of `keep`, and each of its rows and columns in place. Neighbouring rows are then equal."""
    source = torch.arange(blocks, device=keep.device) * keep.shape[1] // blocks
    return keep[torch.arange(heads, device=keep.device) % len(keep)][:, source][:, :, source][None].contiguous()


def cases(args: argparse.Namespace, block: int) -> Iterator[tuple[Shape, str, Tensor]]:
    shapes = [shape for shape in SHAPES if args.size in (None, shape[2])]
    for tokens, heads, size in shapes:
        length = SHORT if args.part == "compile" else tokens
        yield (length, heads, size), "random", random_mask(heads, length // block)
    if args.masks is not None and args.part == "time":
        tokens, heads, _ = largest = max(shapes)
        yield largest, "real", stretched(load_file(args.masks)[str(block)].cuda(), heads, tokens // block)


def results(call: Call, grad: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in call[1]]
    out = call[0](*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def differences(call: Call, reference: Call) -> list[float]:
    """Returns the relative distance of the outputs, and of the gradients of q, k and v."""
    grad = torch.randn_like(reference[1][0])
    pairs = zip(results(call, grad), results(reference, grad), strict=True)
    return [float((x.float() - y.float()).norm() / y.float().norm()) for x, y in pairs]


def speeds(calls: Sequence[Call], operations: int) -> list[dict[str, float]]:
    """Times the calls by turns, and returns the TFLOP/s of each."""
    times: list[list[tuple[float, float]]] = [[] for _ in calls]
    for number in turns(len(calls), ROUNDS):
        times[number].append(tuple(map(milliseconds, directions(*calls[number]).values())))
    medians = [map(statistics.median, zip(*own, strict=True)) for own in times]
    return [
        {"forward TFLOP/s": operations / forward / 1e9, "backward TFLOP/s": 2.5 * operations / backward / 1e9}
        for forward, backward in medians
    ]


def report(setting: str, rows: Sequence[Row], operations: int | None) -> None:
    """Times and saves the rows. With no count of operations, it only prints their checks."""
    if operations is None:
        print(setting, *(f"{row.kernel} {row.check}" for row in rows), flush=True)
        return
    setting += "" if len(rows) > 1 else ", alone"  # Its figure must not pass for one from a peer's run.
    for row, figures in zip(rows, speeds([row.call for row in rows], operations), strict=True):
        save("peers", {f"{setting}: {row.kernel}": figures | ({"errors": row.check} if row.check else {})})


def run(name: str, args: argparse.Namespace) -> bool:
    """Reports one peer, and vidattn at its block size. Returns False if the peer disagreed."""
    block, prepare = PEERS[name]
    try:
        peer = None if args.alone else f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        peer = None
        print(f"{name} is not installed: vidattn runs alone on blocks of {block}", flush=True)
    sound = True
    for shape, pattern, keep in cases(args, block):
        ours = own(keep, block, *random_inputs(*shape))
        rows = [Row("vidattn", ours, "")]
        if peer is None:
            results(ours, torch.ones_like(ours[1][0]))
        else:
            theirs = prepare(keep, *ours[1])
            errors = differences(theirs, ours)
            agrees = all(math.isfinite(error) and error < TOLERANCE for error in errors)
            check = " ".join(f"{error:.4f}" for error in errors) + ("" if agrees else " DISAGREES")
            rows.append(Row(peer, theirs, check))
            sound &= agrees
        operations = 4 * shape[2] * block**2 * int(keep.sum()) if args.part == "time" else None
        report(f"{shape[0]:,}x{shape[1]}x{shape[2]}, {pattern} blocks of {block}", rows, operations)
    return sound


def run_apart(names: Sequence[str]) -> None:
    """Runs each peer in a process of its own, since a kernel that faults spoils the CUDA context."""
    command = [sys.executable, "-m", "benchmarks.peers", *sys.argv[1:], "--here", "--peer"]
    failed = []
    for name in names:
        if subprocess.run([*command, name]).returncode:
            failed.append(name)
            print(f"the comparison with {name} failed: vidattn runs alone on its blocks", flush=True)
            subprocess.run([*command, name, "--alone"])
    if failed:
        sys.exit(f"the comparison with {' and '.join(failed)} failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["time", "compile", "masks"])
    parser.add_argument("activations", type=Path, nargs="?")
    parser.add_argument("--masks", type=Path)
    parser.add_argument("--peer", choices=list(PEERS))
    parser.add_argument("--size", type=int, choices=sorted({shape[2] for shape in SHAPES}), help="of a head")
    parser.add_argument("--alone", action="store_true", help="run only vidattn, on the peers' blocks")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if args.part == "masks":
        if args.activations is None or args.masks is None:
            parser.error("masks needs a file of activations, and --masks")
        return save_masks(args.activations, args.masks)
    if args.masks is not None and not args.masks.is_file():
        parser.error(f"{args.masks} is not a file")
    require_gpu(parser, args.part)
    if not args.here:
        return run_apart([args.peer] if args.peer else list(PEERS))
    print(hardware())
    sys.exit(0 if run(args.peer, args) else 1)


if __name__ == "__main__":
    main()
