"""The kernels compile for every target. `make compile` tries all the cases that these are a sample of."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests import ROOT
from tests.cross_compile import WITHOUT_SPILLS
from tests.helpers.machine_code import loop_spills

pytestmark = [pytest.mark.slow, pytest.mark.no_gpu]

# For each tile table, the cases that come nearest to the limit of shared memory.
SAMPLE = {
    "sm_80": ["bsa-128", "8bit-128"],
    "sm_86": ["bsa-128", "bsa-256", "bsa-256-fp32", "varlen-all-256", "topk-128", "correction-fp32"],
    "sm_89": ["bsa-64", "8bit-128"],
    "sm_90": [
        "bsa-64",
        "bsa-128",
        "bsa-segments",
        "bsa-chunk-64",
        "dense-128",
        "8bit-bound",
        "8bit-dense",
        "norm-rope",
        "softpick-causal-128",
    ],
    "sm_100": ["bsa-128"],
    "sm_120": ["bsa-128"],
    "gfx942": ["bsa-128", "bsa-256", "cluster-256-fp32", "norm-rope"],
}


def builds_for(target, *cases):
    run = subprocess.run(
        [sys.executable, "-m", "tests.cross_compile", target, "-k", *cases],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return list(map(json.loads, run.stdout.splitlines()))


def compile_for(target, *cases):
    return Counter(build["kernel"] for build in builds_for(target, *cases))


@pytest.mark.parametrize("target", SAMPLE)
def test_compiles_within_shared_memory(target):
    builds = compile_for(target, *SAMPLE[target])
    hopper = all(builds[f"_hopper_{name}_kernel"] for name in ("forward", "backward", "eight_bit", "eight_bit_dense"))
    portable = builds["_forward_kernel"] and builds["_key_grads_kernel"] and builds["_query_grads_kernel"]
    assert (bool(hopper), bool(portable)) == (target == "sm_90", target != "sm_90")


@pytest.mark.parametrize("target", WITHOUT_SPILLS)
def test_the_default_spills_no_register_in_a_loop(target):
    builds = builds_for(target, "8bit-default-128", "default-128", "norm-rope")
    assert len({build["kernel"] for build in builds}) > 20 and not any(build["spills"] for build in builds)


def test_only_spills_within_a_loop_count():
    lines = ["STL [R1], R4 ;", ".L_x_1:", "LDL.64 R4, [R1] ;", "@P0 BRA `(.L_x_2) ;", "STL [R1], R4 ;", ".L_x_2:"]
    assert loop_spills("\n".join(lines)) == 0
    assert loop_spills("\n".join([*lines, "@P1 BRA `(.L_x_1) ;", "LDL R4, [R1] ;"])) == 2


def test_hopper_compiles_wide_heads_with_its_own_kernels():
    builds = compile_for("sm_90", "bsa-256")
    assert builds["_hopper_forward_kernel"] and builds["_hopper_backward_kernel"]


@pytest.mark.parametrize(
    ("target", "case"),
    [("sm_89", "lengths"), ("sm_90", "lengths"), ("sm_90", "cluster-lengths"), ("sm_90", "topk-lengths")],
)
def test_new_lengths_compile_next_to_nothing(target, case):
    builds = compile_for(target, case)
    assert 1 <= max(builds.values()) <= 2
    if case == "lengths":
        # The portable backward pass lists the key blocks of each query block, and the other way round.
        assert {name for name, count in builds.items() if count == 2} == (
            {"_list_kernel"} if target == "sm_89" else set()
        )
