"""Measures every published speed figure again, rewrites its data under benchmarks/results/, and redraws the plots.

python -m benchmarks.refresh [NAME ...]

The peers' rows need flash-attn-4 and fastvideo-kernel, and their real blocks need outputs/masks.safetensors, which
`benchmarks.peers masks` writes. The rival's rows need comfy-kitchen. Uneven budgets need outputs/budgets.safetensors,
from `benchmarks.bound error`. The videos' fidelity needs outputs/footage, from `benchmarks.footage_train`.
"""

import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.timing import run_parts

ROOT = Path(__file__).parents[1]
MASKS = "outputs/masks.safetensors"

# For each file of results, the commands that write it. Each has a process of its own, as some change global settings.
COMMANDS = {
    "bound": ["bound time", "bound videos"],
    "cold_start": ["cold_start"],
    "fidelity": ["fidelity outputs/footage --picture docs/images/fidelity.png"],
    "quality": ["quality time", "quality plot outputs/quality.png"],
    "memory": ["memory"],
    "older_gpus": ["older_gpus"],
    "zoo": ["zoo"],
    "runs": ["runs"],
    "trained": ["trained"],
    "training": ["training step"],
    "tune": ["tune demo wan"],
    "peers": ["peers time" + (f" --masks {MASKS}" if (ROOT / MASKS).is_file() else "")],
    "rival": ["rival time", "rival run", "rival videos outputs/footage"],
}


def run(commands: Sequence[str], failed: list[str]) -> None:
    for command in commands:
        module, *arguments = command.split()
        if subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], cwd=ROOT).returncode:
            failed.append(command)


def main() -> None:
    failed: list[str] = []
    run_parts(__doc__, {name: partial(run, commands, failed) for name, commands in COMMANDS.items()})
    if failed:
        sys.exit(f"these failed, so some figures are not new: {', '.join(failed)}")


if __name__ == "__main__":
    main()
