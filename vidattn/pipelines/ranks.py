"""What a script needs to share one generation among the processes that torchrun starts, one for each GPU."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, DiffusionPipeline
from torch.distributed.device_mesh import init_device_mesh

from vidattn.diffusers import internals
from vidattn.pipelines import loading
from vidattn.pipelines.forwards import named_transformers


def rank_count() -> int:
    """Returns the number of processes that torchrun started, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1)) if dist.is_available() and dist.is_torchelastic_launched() else 1


def is_first_rank() -> bool:
    """Tells whether this is the process that should print and write."""
    return rank_count() == 1 or dist.get_rank() == 0


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """Joins the processes of torchrun for the block, each on its own GPU. It does nothing in a single process."""
    if rank_count() == 1:
        yield
        return
    if torch.cuda.is_available():
        if (local := int(os.environ["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
            raise ValueError(f"torchrun started {local} processes, but there are {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # With gloo beside NCCL, the ranks compare their shapes without waiting for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "cpu:gloo")
    yield
    dist.destroy_process_group()


def share_tokens(pipe: DiffusionPipeline, ring: int, offload: bool) -> None:
    """Splits the tokens among all ranks: rings of `ring` ranks, and Ulysses across the rings."""
    ulysses, gpu = rank_count() // ring, torch.cuda.is_available()
    mesh = init_device_mesh("cuda" if gpu else "cpu", (ring, ulysses), mesh_dim_names=("ring", "ulysses"))
    # Offloading must come last. It renews its hooks after each generation, which drops any that were added later.
    pipe.remove_all_hooks()
    for transformer in named_transformers(pipe).values():
        if not internals.has_context_parallel_plan(transformer):
            raise ValueError(f"diffusers cannot split the tokens of {type(transformer).__name__}: use one process")
        config = ContextParallelConfig(ring, ulysses, mesh=mesh, ulysses_anything=ring == 1, ring_anything=ulysses == 1)
        if gpu:
            transformer.enable_parallelism(config=config)
        else:
            internals.enable_context_parallelism_on_cpu(transformer, config)
    if offload:
        loading.enable_offload(pipe)
