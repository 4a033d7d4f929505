"""Compile the kernels for GPUs that are not here, and check them against each one's shared memory and registers.

    python -m tests.cross_compile                    every case for every target
    python -m tests.cross_compile sm_86 -k bsa-128   some of them

It builds the package's own plans for CPU tensors, and runs none of their steps. Each build is one
line of JSON. It needs a process without TRITON_INTERPRET.
"""

import argparse
import json
import sys
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import vidattn
from tests.helpers.machine_code import disassembled, loop_spills
from vidattn.backends.plan import Plan
from vidattn.compat import flash_attn_func, flash_attn_varlen_func, parallel_softpick_attn
from vidattn.config.rules import load
from vidattn.core.capabilities import ARCHITECTURES, architecture_named
from vidattn.core.norm_rope import Norm, Rope
from vidattn.core.settings import override
from vidattn.ops import cache
from vidattn.ops.norm_rope import norm_rope

# Shared memory for one block, in bytes. The compiler does not check it.
LIMITS = {row.name.replace("sm", "sm_"): row.shared_bytes for row in ARCHITECTURES}
# The default's kernels are held to this where no timing guards them. Triton's version decides the registers.
WITHOUT_SPILLS = ("sm_86", "sm_89", "sm_100", "sm_120") if triton.__version__.startswith("3.8.") else ()


class AbsentGPU:
    def __init__(self, name):
        self.name, self.utils = name, self

    def get_device_properties(self, device):
        return {"multiprocessor_count": 132}

    def get_current_target(self):
        return GPUTarget("cuda", int(self.name[3:]), 32) if "sm_" in self.name else GPUTarget("hip", self.name, 64)

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0


def both_ways(function, size, dtype=torch.bfloat16, length=1000, spacing=1):
    leaves = [torch.zeros(1, length, heads, size * spacing, dtype=dtype, requires_grad=True) for heads in (2, 1, 1)]
    out = function(*(x[..., ::spacing] for x in leaves))
    out.backward(torch.empty_like(out))


def forward_only(function, size, dtype=torch.bfloat16):
    function(*(torch.zeros(1, 1000, heads, size, dtype=dtype) for heads in (2, 1, 1)))


def bsa(**options):
    return vidattn.build({"type": "bsa", **options})


def varlen(q, k, v, **options):
    bounds = torch.tensor([0, 300, 1000])
    return flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, 700, 700, **options)


def masked_softpick(q, k, v):
    return vidattn.build({"type": "softpick"})(q, k, v, key_mask=torch.ones(1, 1000, dtype=torch.bool))


EVERYTHING = {"dropout_p": 0.1, "window_size": (100, 20), "softcap": 30.0}


def topk(**options):
    return vidattn.build({"type": "topk", **options})


def cluster(**options):
    return vidattn.build({"type": "cluster", **options})


def one_key_head_each(layer):
    return lambda q, k, v, **options: layer(q[:, :, :1], k, v, **options)


def many_lengths(layer):
    lengths = [200, 256, 257, 384, 1000, 1024, 1025, 2047, 2048, 2049, 4096, 5000, 8192, 17_550, 17_776, 32_760]
    for length in [*lengths, 32_768, 65_536, 75_600, 75_601]:
        both_ways(partial(layer, grid=(length // 100, 10, 10)), 64, length=length)


def in_segments(layer):
    with override(segments=3):
        both_ways(layer, 128)


def split_keys(size):
    with override(key_splits=2):
        forward_only(partial(flash_attn_func, causal=True), size)


def guided(size, dtype=torch.bfloat16, **options):
    """Two branches in one batch and then a third, on a video that is long enough for the test of locality."""
    schedule = vidattn.AttentionSchedule({"type": "cluster", "block": 64, **options}, layers=1)
    for batch, branch in ((2, (0, 1)), (1, 2)):
        tensors = (torch.zeros(batch, 1100, heads, size, dtype=dtype) for heads in (2, 1, 1))
        with override(key_splits=2):
            schedule(*tensors, step=0, steps=2, branch=branch, grid=(4, 16, 16))


def default(size, dtype=torch.bfloat16, precision="8bit"):
    """What `auto` launches in both branches of a guided step, with the precision that it may pick on a GPU."""
    attention = {**load("auto").rules[0].attention, "precision": precision}
    schedule = vidattn.AttentionSchedule(attention, layers=1)
    for branch in range(2):
        tensors = (torch.zeros(1, 10_500, 12, size, dtype=dtype) for _ in "qkv")
        with override(key_splits=2):
            schedule(*tensors, step=0, steps=2, branch=branch, grid=(7, 30, 50))


def norm_and_rope():
    """As in Wan, HunyuanVideo, a toy model, CogVideoX, MiniMax H3 and LTX-2."""
    zeros, angles = partial(torch.zeros, dtype=torch.bfloat16), torch.zeros(100, 32, 128)
    neighbours, part, by_head = angles[:, :1, ::2], angles[:, :1, :48], angles[..., :64]
    for heads, width, second in ((12, 12 * 128, None), (40, 40 * 128, None), (24, 128, (neighbours, neighbours))):
        rope = Rope(neighbours, neighbours, second=second)
        norm_rope(zeros(1, 100, heads, 128), Norm(zeros(width), None, 1e-6), rope)
    norm_rope(zeros(1, 100, 3, 24), Norm(zeros(72), None, 1e-6), Rope(*[neighbours[..., :12]] * 2))
    norm_rope(zeros(1, 100, 30, 64), Norm(zeros(64), zeros(64), 1e-6), None)
    norm_rope(zeros(1, 100, 56, 128), Norm(zeros(128), None, 1e-6), Rope(part, part, True, second=(part, part)))
    norm_rope(zeros(1, 100, 32, 128), Norm(zeros(32 * 128), None, 1e-6), Rope(by_head, by_head, split=True))


def masked(layer):
    return partial(layer, key_mask=torch.ones(1, 1000, dtype=torch.bool))


MASKED = {
    "correction": cluster(correction=True),
    "fill": bsa(fill="centroids"),
    "8bit-cluster": cluster(precision="8bit"),
    "topk": topk(),
}
CASES = {
    **{f"bsa-{size}": partial(both_ways, bsa(), size) for size in (16, 64, 96, 128, 256)},
    **{f"bsa-{size}-fp32": partial(both_ways, bsa(), size, torch.float32) for size in (32, 64, 128, 256)},
    **{f"dense-{size}": partial(both_ways, vidattn.attention, size) for size in (64, 128, 256)},
    "bsa-fp16-mass": partial(both_ways, bsa(cdf_threshold=0.5), 128, torch.half),
    "bsa-chunk-16": partial(both_ways, bsa(chunk=(1, 4, 4)), 128),
    "bsa-256-chunk-64": partial(both_ways, bsa(chunk=(4, 4, 4)), 256),
    "bsa-chunk-64": partial(both_ways, bsa(chunk=(4, 4, 4)), 128),
    "bsa-key-chunk-64": partial(both_ways, bsa(key_chunk=(4, 4, 4)), 128),
    "bsa-chunk-256": partial(both_ways, bsa(chunk=(4, 8, 8)), 128),
    "bsa-segments": partial(in_segments, bsa()),
    "dense-masked": partial(both_ways, masked(vidattn.attention), 128),
    "dense-strided": partial(both_ways, vidattn.attention, 128, spacing=2),
    "causal-128": partial(both_ways, partial(flash_attn_func, causal=True), 128),
    "softcap-128": partial(both_ways, partial(flash_attn_func, softcap=30.0), 128),
    **{f"varlen-{size}": partial(both_ways, varlen, size) for size in (64, 128, 256)},
    "varlen-causal": partial(both_ways, partial(varlen, causal=True), 128),
    **{f"split-{size}": partial(split_keys, size) for size in (128, 256)},
    **{f"flash-all-{size}": partial(both_ways, partial(flash_attn_func, **EVERYTHING), size) for size in (128, 256)},
    **{f"varlen-all-{size}": partial(both_ways, partial(varlen, **EVERYTHING), size) for size in (128, 256)},
    **{f"softpick-causal-{size}": partial(both_ways, parallel_softpick_attn, size) for size in (128, 256)},
    "softpick-masked": partial(both_ways, masked_softpick, 128),
    **{f"topk-{size}": partial(both_ways, one_key_head_each(topk()), size) for size in (64, 128, 256)},
    **{f"topk-{size}-fp32": partial(both_ways, topk(), size, torch.float32) for size in (64, 256)},
    "topk-grouped-causal": partial(both_ways, topk(chunk=(4, 4, 4), causal=True), 128),
    "topk-lengths": partial(many_lengths, one_key_head_each(topk(top_k=2))),
    **{f"fill-{size}": partial(both_ways, bsa(fill="centroids"), size) for size in (64, 128)},
    "fill-chunk-64": partial(both_ways, bsa(fill="centroids", chunk=(4, 4, 4)), 128),
    **{f"cluster-{size}": partial(both_ways, cluster(), size, length=5000) for size in (64, 128, 256)},
    **{f"cluster-{size}-fp32": partial(both_ways, cluster(), size, torch.float32) for size in (64, 256)},
    **{f"correction-{size}": partial(forward_only, cluster(correction=True), size) for size in (24, 128)},
    "correction-fp32": partial(forward_only, cluster(correction=True), 128, torch.float32),
    **{f"{name}-masked": partial(forward_only, masked(layer), 64) for name, layer in MASKED.items()},
    **{f"bound-{size}": partial(forward_only, cluster(max_error=0.1), size) for size in (16, 64, 96, 128, 256)},
    **{f"bound-{size}-fp32": partial(forward_only, cluster(max_error=0.1), size, torch.float32) for size in (64, 256)},
    "bound-masked": partial(forward_only, masked(cluster(max_error=0.1, fill=None)), 128),
    "cluster-masked": partial(both_ways, masked(cluster()), 128),
    "cluster-lengths": partial(many_lengths, cluster()),
    **{f"8bit-{size}": partial(forward_only, bsa(precision="8bit"), size) for size in (16, 64, 128, 256)},
    "8bit-dense": partial(forward_only, bsa(precision="8bit", sparsity=0), 128),
    "8bit-fill": partial(forward_only, bsa(precision="8bit", fill="centroids"), 128),
    "8bit-cluster": partial(forward_only, cluster(precision="8bit"), 128),
    "8bit-guided": partial(guided, 128, precision="8bit", correction=True, budget="call"),
    **{f"guided-{size}-fp32": partial(guided, size, torch.float32) for size in (24, 256)},
    "8bit-bound": partial(forward_only, cluster(precision="8bit", max_error=0.1), 128),
    "8bit-chunk-64": partial(forward_only, bsa(precision="8bit", chunk=(4, 4, 4)), 128),
    **{f"8bit-default-{size}": partial(default, size) for size in (64, 128)},
    "8bit-default-fp16": partial(default, 128, torch.half),
    **{f"default-{size}": partial(default, size, precision=None) for size in (64, 128)},
    "default-fp16": partial(default, 128, torch.half, precision=None),
    "norm-rope": norm_and_rope,
    "tile-128": partial(both_ways, vidattn.build({"type": "tile"}), 128),
    "lengths": partial(many_lengths, bsa()),
}


def builds(target, case):
    """The distinct kernels that a case launches."""
    found = {}

    def note(kernel, grid):
        found[kernel.hash] = kernel
        return lambda *arguments, stream: None

    triton.runtime.driver.set_active(AbsentGPU(target))
    cache.clear()
    with (
        override(backend="triton"),
        mock.patch.object(CompiledKernel, "__getitem__", note),
        mock.patch.object(Plan, "add", lambda *arguments, **options: None),
    ):
        CASES[case]()
    return list(found.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(LIMITS))
    parser.add_argument("-k", "--cases", nargs="+", default=list(CASES), choices=list(CASES))
    args = parser.parse_args()
    faults = []
    for target in args.targets:
        for case in args.cases:
            if case.startswith("8bit") and not architecture_named(target.replace("_", "")).int8:
                continue
            for kernel in builds(target, case):
                line = {"target": target, "case": case, "kernel": kernel.name, "shared": kernel.metadata.shared}
                if target in WITHOUT_SPILLS and ("default" in case or case == "norm-rope"):
                    line["spills"] = loop_spills(disassembled(kernel.asm["cubin"]))
                print(json.dumps(line), flush=True)
                if kernel.metadata.shared > LIMITS[target] or line.get("spills"):
                    faults.append(line)
    if faults:
        sys.exit(f"too much shared memory, or registers that spill in a loop: {faults}")


if __name__ == "__main__":
    main()
