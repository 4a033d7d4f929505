"""On one GPU: one rank over NCCL, which takes no more, and two ranks over gloo, which copies through the host.

The same jobs run on the CPU, so that a machine with no GPU keeps them working.
"""

import os
from collections import Counter

import pytest
import torch

from tests.helpers.oracle import FLOOR
from tests.parallel import gpu_jobs
from tests.parallel.gpu_jobs import HOP, SECONDS, SHARDED, Job

pytestmark = pytest.mark.slow


@pytest.fixture(
    scope="session",
    params=[pytest.param("cpu", marks=pytest.mark.no_gpu), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def where(request):
    return request.param


@pytest.fixture(scope="session")
def results(where, launch_once, cpu_environment):
    """Gives a job's results, one for each rank."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1"}
    environment = os.environ | loopback if where == "cuda" else cpu_environment
    folder = launch_once(f"one-device-{where}", gpu_jobs.__name__, environment, where)

    def of(job):
        files = [job.file(folder, rank) for rank in range(job.ranks)]
        found = [torch.load(file) if file.exists() else {"fault": f"died, or took over {SECONDS} s"} for file in files]
        faults = [f"{job}, rank {rank}: {each['fault']}" for rank, each in enumerate(found) if "fault" in each]
        assert not faults, "\n".join(faults)
        return found

    return of


@pytest.mark.parametrize("job", SHARDED, ids=str)
def test_the_output_and_gradients_are_those_of_the_plain_layer(results, job):
    ranks, (alone,) = results(job), results(Job("alone", job.variant))
    for index, name in enumerate(("out", "dq", "dk", "dv")):
        got, want = torch.cat([rank["tensors"][index] for rank in ranks], 1), alone["tensors"][index]
        assert got.shape == want.shape and got.dtype == want.dtype, name
        error, bound = (got.float() - want).abs().max(), FLOOR[want.dtype] * want.float().abs().max().clamp(min=1)
        assert error <= bound, f"{name} is off by {error:.2e}, more than {bound:.2e}"


@pytest.mark.parametrize("job", SHARDED, ids=str)
def test_every_transfer_is_made_and_the_devices_kernels_run(results, where, job):
    # The ranks' signatures stay on the host if the back end takes them there.
    signatures = "cuda" if (where, job.backend) == ("cuda", "nccl") else "cpu"
    wanted = Counter([(signatures, "torch.uint8"), (where, "torch.uint8")])  # The second is the key mask.
    if job.method == "ulysses" or job.variant == "bsa":
        wanted[where, "torch.bfloat16"] += 8  # q, k, v and the output, and their gradients
    if job.method == "ring":
        wanted[where, "torch.bfloat16"] += 6 * (job.ranks - 1)  # k and v in both passes, and their gradients
        wanted[where, "torch.float32"] += job.variant == "bsa"  # the blocks' means
    for rank in results(job):
        assert Counter(rank["transfers"]) == wanted
        assert len(rank["kernels"]) == (job.ranks if job.method == "ring" else 1)
        assert set(rank["kernels"]) <= ({"triton", "hopper"} if where == "cuda" else {"pytorch"})


def test_a_ring_of_one_passes_k_and_v_to_itself(results, where):
    (rank,) = results(HOP)
    assert rank["transfers"] == 4 * [(where, "torch.bfloat16")]
    torch.testing.assert_close(rank["tensors"], gpu_jobs.inputs()[1:3], rtol=0, atol=0)
