"""How long the first guided run of the default waits for its kernels, with an empty Triton cache.

python -m benchmarks.cold_start

It is the time of `apply` and a first run of two blocks of Wan 1.3B at 81 frames, less that of the second.
"""

import argparse
import os
import tempfile
import time

import vidattn
from benchmarks import runs
from benchmarks.timing import require_gpu, save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.parse_args()
    require_gpu(parser, "compiling the kernels")
    spec = runs.with_blocks(runs.MODELS["wan-1.3b"], 2)
    model = runs.random_model(spec)
    inputs = runs.prepared(spec.inputs(model.config, (21, 30, 52)), "cuda")
    runs.denoise(model, inputs, 1, applied=False)  # PyTorch's own libraries load here.
    apply = vidattn.apply  # This imports it.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        start = time.perf_counter()
        apply(model)  # It builds one kernel, to see that Triton works.
        first = time.perf_counter() - start + runs.denoise(model, inputs, runs.STEPS, applied=True)
        second = runs.denoise(model, inputs, runs.STEPS, applied=True)
    save("cold_start", {"auto": {"wait s": first - second, "cores": os.cpu_count()}})


if __name__ == "__main__":
    main()
