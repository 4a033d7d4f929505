"""Starts SGLang Diffusion's server and workers, sends requests, and saves each one's latents at the end.

Its one argument is JSON, with the server's arguments, the requests and the file to write.
"""

import importlib
import json
import pkgutil
import sys
from typing import Any
from unittest import mock

import torch


def split_as_on_gpus() -> None:
    """Makes the engine choose its parallelism as on GPUs. On a CPU, it counts no ranks for the guidance branches."""
    module = pkgutil.resolve_name("sglang.multimodal_gen.runtime.server_args.server_args")
    adjust = module.ServerArgs._adjust_parallelism

    def wrapper(arguments: Any) -> None:
        with mock.patch.object(module.current_platform, "is_cpu", lambda: False):
            adjust(arguments)

    module.ServerArgs._adjust_parallelism = wrapper


def main(server, requests, output):
    generator = importlib.import_module("sglang.multimodal_gen").DiffGenerator
    split_as_on_gpus()
    exact = dict(dit_precision="fp32", text_encoder_precisions=("fp32",))
    with generator.from_pretrained(host="127.0.0.1", **exact, **server) as engine:
        results = [engine.generate(x | dict(save_output=False, return_trajectory_latents=True)) for x in requests]
    torch.save([x.trajectory_latents[:, -1] for x in results], output)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
