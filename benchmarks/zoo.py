"""The table of the zoo: whole calls of every variant and drop-in function in bf16, beside the faster SDPA.

python -m benchmarks.zoo [CALL ...]
"""

from functools import partial

from benchmarks import calls
from benchmarks.calls import Shape
from benchmarks.timing import run_parts, save

WAN_14B, WAN_1B, WAN_SHORT = Shape((21, 45, 80), 40, 128), Shape((21, 30, 52), 12, 128), Shape((10, 30, 52), 12, 128)
WAN_SHORTEST, STREAMING = Shape((7, 30, 50), 12, 128), WAN_1B._replace(queries=4_680)
COGVIDEOX = Shape((13, 30, 45), 30, 64, batch=2)
LONG, PACKED = Shape((1, 1, 32_768), 12, 128), Shape((1, 1, 8_192), 12, 128, batch=4)

SHAPES = {
    "auto": [WAN_14B, WAN_1B, WAN_SHORT, WAN_SHORTEST, STREAMING, COGVIDEOX],
    "fast": [WAN_14B, WAN_1B],
    "dense, 8bit": [WAN_14B, WAN_1B],
    "cluster, 8bit": [WAN_14B, WAN_SHORTEST, STREAMING],
    "bsa": [WAN_14B, WAN_1B, WAN_1B._replace(heads=6, size=256)],
    "topk": [WAN_14B],
    "topk, an eighth": [WAN_1B, COGVIDEOX],
    **{name: [WAN_1B] for name in ("cluster", "bsa, 8bit", "tile", "radial", "vsa", "sla", "nabla", "softpick")},
    "flash_attn_func": [WAN_1B, Shape((1, 1, 8_192), 8, 256), LONG._replace(queries=1)],
    "flash_attn_func, causal": [WAN_1B],
    "flash_attn_func, dropout": [PACKED._replace(batch=2)],
    **{name: [PACKED] for name in calls.CALLS if "varlen" in name or "packed" in name},
    "FSA_topk_sparse_attention": [LONG],
}


def measure(name: str) -> None:
    for shape in SHAPES[name]:
        save("zoo", {f"{name}: {shape}": calls.measure(name, shape, rounds=1 if shape is WAN_14B else 3)})


if __name__ == "__main__":
    run_parts(__doc__, {name: partial(measure, name) for name in SHAPES})
