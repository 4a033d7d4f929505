"""The kernels compile for every target. `make compile` tries all the cases that these are a sample of."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

# For each tile table, the cases that come nearest to the limit of shared memory.
SAMPLE = {
    "sm_80": ["bsa-128"],
    "sm_86": ["bsa-128", "bsa-256", "bsa-256-fp32", "varlen-all-256"],
    "sm_89": ["bsa-64"],
    "sm_90": ["bsa-128", "bsa-256", "bsa-chunk-64", "dense-128", "softpick-causal-128"],
    "sm_100": ["bsa-128"],
    "sm_120": ["bsa-128"],
    "gfx942": ["bsa-128", "bsa-256"],
}


def compile_for(target, *cases):
    run = subprocess.run(
        [sys.executable, "-m", "tests.cross_compile", target, "-k", *cases],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return Counter(json.loads(line)["kernel"] for line in run.stdout.splitlines())


@pytest.mark.parametrize("target", SAMPLE)
def test_compiles_within_shared_memory(target):
    builds = compile_for(target, *SAMPLE[target])
    assert builds["_key_grads_kernel"] and builds["_query_grads_kernel"]
    assert bool(builds["_hopper_forward_kernel"]) == (target == "sm_90")


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_a_new_length_compiles_nothing(target):
    builds = compile_for(target, "lengths")
    # These two serve queries and keys with a build each.
    assert builds.pop("_arrange_kernel") == 2 and builds.pop("_list_kernel") == 2
    assert set(builds.values()) == {1}
