"""Times every variant and drop-in function at seeded random shapes, and lists those that fall furthest short.

python -m benchmarks.shapes [CALL ...] [--seed N] [--draws N] [--worst N]

A call that computes an eighth of the pairs should be 8 times as fast as SDPA. Its efficiency is its speed over that.
Half the shapes are small, where a call's fixed cost shows, and half are large. They are ranked apart.
"""

import argparse
import random
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import calls
from benchmarks.calls import Shape
from benchmarks.timing import Row, hardware, require_gpu

TOKENS = {"small": (4_000, 12_000), "large": (25_000, 60_000)}
_MAX_CHANNELS = 200_000_000  # in q, which holds a dense call under a second
_SQUARE = "varlen", "packed", "FSA", "bsa_3d", "causal", "window"  # These calls get as many queries as keys.


def draw(name: str, scale: str, generator: random.Random) -> Shape:
    low, high = TOKENS[scale]
    while True:
        grid = generator.randint(2, 33), generator.randint(14, 48), generator.randint(20, 80)
        group, size = generator.choice([1, 1, 1, 4]), generator.choice([64, 96, 128, 128, 128, 256])
        shape = Shape(grid, group * generator.randint(1, 40 // group), size, generator.choice([1, 1, 2, 3]), group)
        if low <= shape.tokens <= high and shape.batch * shape.tokens * shape.heads * size <= _MAX_CHANNELS:
            break
    if generator.random() < 0.25 and not any(word in name for word in _SQUARE):
        return shape._replace(queries=generator.randint(1, min(4, grid[0])) * grid[1] * grid[2])
    return shape


def cases(names: Sequence[str], seed: int, draws: int) -> Iterator[tuple[str, str, Shape]]:
    """Yields each call with a scale and a shape. A call's shapes do not depend on which others are named."""
    for name in names:
        generator = random.Random(f"{seed} {name}")
        for scale in list(TOKENS) * draws:
            yield name, scale, draw(name, scale, generator)


def worst(rows: Mapping[str, Row], count: int) -> list[str]:
    found = [
        (row[f"{way} ratio"] * row["share"], f"{row[f'{way} ratio']:5.2f}x on {row['share']:4.0%}  {way:8}  {case}")
        for case, row in rows.items()
        for way in ("forward", "backward")
        if f"{way} ratio" in row
    ]
    return [f"{efficiency:4.2f}  {text}" for efficiency, text in sorted(found)[:count]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calls", nargs="*", default=list(calls.CALLS), help="; ".join(calls.CALLS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=2, help="of each scale, for each call")
    parser.add_argument("--worst", type=int, default=12, help="how many of each scale to list")
    args = parser.parse_args()
    if unknown := set(args.calls) - set(calls.CALLS):
        parser.error(f"unknown calls {sorted(unknown)}: choose from {list(calls.CALLS)}")
    require_gpu(parser, "timing a call")
    print(hardware(), flush=True)
    rows: dict[str, dict[str, Row]] = {scale: {} for scale in TOKENS}
    for name, scale, shape in cases(args.calls, args.seed, args.draws):
        rows[scale][f"{name}: {shape}"] = calls.measure(name, shape, rounds=1, duration=20)
    for scale, own in rows.items():
        print(f"\nThe least efficient {scale} calls:", *worst(own, args.worst), sep="\n")


if __name__ == "__main__":
    main()
