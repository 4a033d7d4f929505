"""`parallel_attention` under PyTorch's transforms, in two processes on gloo."""

import multiprocessing
import os
import subprocess
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import func

import vidattn
from tests import ROOT
from tests.helpers import oracle
from tests.helpers.any_variant import used_keys
from tests.helpers.transforms import CONFIGS, FORWARD_MODE, GRID, LENGTH, SECOND_ORDER, assert_same, dual, loss_of

# With one head, Ulysses leaves rank 1 with none.
CASES = [("ulysses", "bsa", 2), ("ulysses", "dense", 1), ("ring", "bsa", 2), ("ring", "dense", 1)]


def check(rank, method, name, heads):
    layer = vidattn.build(CONFIGS.get(name, {"type": name}))
    whole = oracle.inputs("cpu", LENGTH, heads=heads, size=16, dtype=torch.float32)
    key_mask, own = torch.arange(LENGTH)[None] % 7 > 0, [slice(0, 30), slice(30, None)][rank]
    allowed = used_keys(partial(layer, grid=GRID, key_mask=key_mask), *whole[:2])
    exact = func.grad(loss_of(partial(oracle.attention, allowed=allowed)), (0, 1, 2))(*(x.double() for x in whole))
    expected, (q, k, v) = [x[:, own].float() for x in exact], [x[:, own] for x in whole]

    def call(q, k=k, v=v):
        options = {method: dist.group.WORLD, "grid": GRID, "key_mask": key_mask[:, own].clone()}
        return vidattn.parallel_attention(layer, q, k, v, **options)

    assert_same(func.grad(loss_of(call), (0, 1, 2))(q, k, v), expected)
    out, pull_back = func.vjp(call, q, k, v)
    for grad_enabled in (True, False):
        with torch.set_grad_enabled(grad_enabled):
            assert_same(pull_back(2 * out), expected)

    for transform in FORWARD_MODE.values():
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            transform(call, q)
    with pytest.raises((NotImplementedError, ValueError)[rank], match="no forward-mode derivative"):
        call(q) if rank else dual(call, q)
    for transform in SECOND_ORDER.values():
        with pytest.raises(RuntimeError, match="differentiated only once"):
            transform(call, q)
    for cause, transformed in {
        "vmap": lambda q: func.vmap(call)(q[None]),
        "jacrev": func.jacrev(loss_of(call)),
        "functionalize": func.functionalize(call),
    }.items():
        with pytest.raises(NotImplementedError, match=f"cannot run under .*{cause}"):
            transformed(q)

    leaves = [x.clone().requires_grad_() for x in (q, k, v)]  # The group and the caches are still good.
    assert_same(torch.autograd.grad(loss_of(call)(*leaves), leaves), expected)


def run_rank(rank, store):
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=120)}
    dist.init_process_group("cpu:gloo", store=dist.FileStore(store, 2), **options)
    for case in CASES:
        check(rank, *case)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.no_gpu
def test_grad_and_vjp_work_and_every_rank_refuses_the_rest(tmp_path):
    command = [sys.executable, "-m", "tests.parallel.test_transforms", str(tmp_path / "store")]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    func.grad(torch.sum)(torch.ones(1))  # It imports the compiler, which each rank would otherwise do for itself.
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(n, sys.argv[1])) for n in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
