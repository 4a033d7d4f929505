"""Runs a script of this folder in the engines' Python."""

import json
import os
import subprocess
from pathlib import Path

import torch

from tests.helpers.processes import TORCHRUN, cpu_environment


def engine_python():
    return os.path.abspath(os.environ["ENGINE_PYTHON"])


def engine_environment(config):
    environment = cpu_environment() | {"VIDATTN_CONFIG": str(config or ""), "SGLANG_HOST_IP": "127.0.0.1"}
    del environment["TRITON_INTERPRET"]
    return environment


def launch(script, folder, config, ranks=1, **arguments):
    """Returns what the script saved and what it printed, or raises the latter."""
    command = [engine_python(), *(TORCHRUN[1:] if ranks == 2 else [])]
    command += [Path(__file__).with_name(f"{script}.py"), json.dumps(arguments | {"output": "results.pt"})]
    with open(folder / "log", "w+") as log:
        done = subprocess.run(command, cwd=folder, env=engine_environment(config), stdout=log, stderr=log, timeout=900)
    printed = (folder / "log").read_text()
    if done.returncode:
        raise RuntimeError(printed)
    return torch.load(folder / "results.pt"), printed


def error(result, expected):
    return float((result - expected).norm() / expected.norm())
