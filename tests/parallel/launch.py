"""Runs the cases in groups of 2, 3 and 4 processes on gloo, and records what became of each on each rank.

Importing takes longer than the cases do, so all the processes are forked from this one.
"""

import gc
import importlib
import json
import multiprocessing
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.parallel import attention_cases, diffusers_cases, pipeline_cases, tensor_cases

CASES = attention_cases.CASES | diffusers_cases.CASES | pipeline_cases.CASES | tensor_cases.CASES
RANKS = (2, 3, 4)
# What each child would otherwise import for itself.
LAZY = [
    "diffusers.hooks.context_parallel",
    "diffusers.models.transformers",
    "tests.conftest",
    "vidattn.backends.triton",
]


def _rank(rank, ranks, folder, only):
    store = dist.FileStore(str(folder / f"store-{ranks}"), ranks)
    dist.init_process_group("cpu:gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    faults = {}
    for name, (case, sizes) in CASES.items():
        if ranks not in sizes or only not in name:
            continue
        try:
            case()
            faults[name] = None
        except (AssertionError, pytest.fail.Exception):
            faults[name] = traceback.format_exc()
        except Exception:
            # It may have left a transfer half done. Leaving makes the other ranks fail too, rather than wait.
            faults[name] = traceback.format_exc()
            break
    (folder / f"{ranks}-{rank}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()


def main(folder, only=""):
    warnings.filterwarnings("ignore", "softpick gives other results")
    torch.set_num_threads(1)
    for module in LAZY:
        importlib.import_module(module)
    gc.freeze()  # Or each child would walk, and so copy, every imported object.
    fork = multiprocessing.get_context("fork")
    for ranks in RANKS:
        processes = [fork.Process(target=_rank, args=(rank, ranks, Path(folder), only)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
