"""The peak memory of the default's call beside the stock attention's, with room to spare and with none.

python -m benchmarks.memory

A peak counts the output, but not q, k and v. The call is that of a first step, which keeps most keys.
"""

import argparse
from functools import partial

import torch

import vidattn
from benchmarks.timing import milliseconds, peak_bytes, require_gpu, save, sdpa
from benchmarks.zoo import WAN_1B, WAN_14B
from vidattn.core.settings import override


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.parse_args()
    require_gpu(parser, "measuring memory")
    for shape in (WAN_14B, WAN_1B):
        tensors = shape.inputs()
        auto = partial(vidattn.AttentionSchedule("auto", layers=1), *tensors, grid=shape.grid, step=0, steps=50)
        for name, call, free in (("stock", partial(sdpa, *tensors), None), ("auto", auto, None), ("groups", auto, 0)):
            with override(free_bytes=free):
                save("memory", {f"{name}: {shape}": {"ms": milliseconds(call, 100), "GB": peak_bytes(call) / 1e9}})


if __name__ == "__main__":
    main()
