"""How long the first guided run of the default waits for its kernels, with an empty Triton cache.

python -m benchmarks.cold_start

It is the time of a first run of two blocks of Wan 1.3B at 81 frames, less that of the second.
"""

import argparse
import os
import tempfile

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
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        vidattn.apply(model)
        first, second = (runs.denoise(model, inputs, runs.STEPS, applied=True) for _ in range(2))
    save("cold_start", {"auto": {"wait s": first - second, "cores": os.cpu_count()}})


if __name__ == "__main__":
    main()
