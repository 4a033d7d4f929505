"""The processes of `test_gpu`. Each saves its results, or its traceback, to a file of its own.

Most of their time is compiling, so all run at once on the one GPU, each group with its own store. A fault or a hang
in one group leaves the others alone. On a CPU the same code runs, with gloo for every back end.
"""

import gc
import importlib
import multiprocessing
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import vidattn
from vidattn.core.settings import override
from vidattn.parallel import ring

SECONDS = 100
GRID = vidattn.Grid(4, 16, 16, start=5)
LENGTH = 1100  # Context on both sides of the video.
SPLIT = 500  # Two ranks hold runs of unequal lengths.
VARIANTS = {
    "bsa": {"type": "bsa", "sparsity": 0.5},
    "cluster": {"type": "cluster", "sparsity": 0.5},
    "dense": {"type": "dense"},
}


class Job(NamedTuple):
    """`method` is an argument of `parallel_attention`, `alone` for the plain layer, or `hop` for `_hop`."""

    method: str
    variant: str = ""
    backend: str = ""
    ranks: int = 1
    segments: int | None = None  # of Hopper's backward pass, as for a long video

    def __str__(self):
        return "-".join(str(part) for part in self if part).replace(":", "_").replace(",", "_")

    def file(self, folder, rank):
        return folder / f"{self}-rank{rank}.pt"


_WAYS = [("ulysses", "bsa"), ("ulysses", "cluster"), ("ring", "bsa"), ("ring", "dense")]
SHARDED = [Job(*way, backend, ranks) for backend, ranks in (("nccl", 1), ("gloo", 2)) for way in _WAYS]
SHARDED.append(Job("ring", "bsa", "gloo", 2, segments=3))
HOP = Job("hop", backend="cpu:gloo,cuda:nccl")
JOBS = [*SHARDED, HOP, *(Job("alone", variant) for variant in VARIANTS)]


def inputs():
    """Returns q, k, v, the output's gradient and a key mask."""
    generator = torch.Generator().manual_seed(0)
    tensors = torch.randn(4, 2, LENGTH, 2, 128, generator=generator).bfloat16()
    return *tensors, torch.rand(2, LENGTH, generator=generator) < 0.9


def _passes(job, rank, device):
    tensors = (x.tensor_split([SPLIT][: job.ranks - 1], 1)[rank].contiguous().to(device) for x in inputs())
    *leaves, grad, key_mask = tensors
    leaves, layer = [x.requires_grad_() for x in leaves], vidattn.build(VARIANTS[job.variant])
    with vidattn.record() as calls:
        if job.method == "alone":
            out = layer(*leaves, grid=GRID, key_mask=key_mask)
        else:
            group = {job.method: dist.group.WORLD}
            out = vidattn.parallel_attention(layer, *leaves, grid=GRID, key_mask=key_mask, **group)
    return [out, *torch.autograd.grad(out, leaves, grad)], [call.kernel for call in calls]


def _hop(device):
    """A ring of one rank passes nothing on. So this makes its two transfers by hand: ahead, and back to the owner."""
    tensors, one = [x.to(device) for x in inputs()[1:3]], ring.Ring(dist.group.WORLD, [LENGTH], [None], None)
    for shift in (1, -1):
        tensors = ring._send(tensors, one, shift, LENGTH)()
    return tensors, []


def _results(job, rank, folder, device):
    if device == "cuda":
        torch.cuda.set_device(0)
    if job.backend:
        store = dist.FileStore(str(folder / f"{job}.store"), job.ranks)
        backend = job.backend if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=job.ranks, timeout=timedelta(0, SECONDS))
    watched = mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)
    with watched as all_to_all, override(segments=job.segments):
        tensors, kernels = _hop(device) if job == HOP else _passes(job, rank, device)
    transfers = [(call.args[1].device.type, str(call.args[1].dtype)) for call in all_to_all.call_args_list]
    return {"tensors": [x.detach().cpu() for x in tensors], "kernels": kernels, "transfers": transfers}


def _rank(job, rank, folder, device):
    start = time.monotonic()
    try:
        results = _results(job, rank, folder, device)
    except Exception:
        results = {"fault": traceback.format_exc()}
    torch.save(results, job.file(folder, rank))
    print(f"{job}, rank {rank}: {time.monotonic() - start:.0f} s", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


def main(folder, device):
    if device == "cpu":
        importlib.import_module("torch._dynamo")  # Or each child would spend seconds on it.
        gc.freeze()
    # A fork saves the imports, but CUDA may not survive one.
    context = multiprocessing.get_context("spawn" if device == "cuda" else "fork")
    ranks = [(job, rank, Path(folder), device) for job in JOBS for rank in range(job.ranks)]
    processes = [context.Process(target=_rank, args=arguments) for arguments in ranks]
    for process in processes:
        process.start()
    deadline = time.monotonic() + SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
