"""Runs requests through LightX2V's runner for Wan, from the prompts' embeddings to the latents, on the CPU.

Its one argument is JSON, with the engine's config, the requests and the file to write.
"""

import importlib
import json
import os
import pkgutil
import sys

import torch


class Cpu:
    """The engine has no CPU platform, but takes new ones."""

    name = "cpu"
    init_device_env = staticmethod(lambda: None)
    is_available = staticmethod(lambda: True)
    get_device = staticmethod(lambda: "cpu")


def main(settings, requests, output):
    sys.path.append(os.environ["LIGHTX2V"])
    os.environ["PLATFORM"] = "cpu"
    pkgutil.resolve_name("lightx2v_platform.registry_factory:PLATFORM_DEVICE_REGISTER")("cpu")(Cpu)
    configs = importlib.import_module("lightx2v.utils.set_config")
    # It offers only 16 bits, whose rounding would hide a small fault.
    pkgutil.resolve_name("lightx2v.utils.envs:DTYPE_MAP")["BF16"] = torch.float32
    empty = torch.empty
    torch.empty = lambda *sizes, pin_memory=False, **options: empty(*sizes, **options)  # Pinning needs a GPU.
    (config := configs.get_default_config()).update(settings)
    if config["parallel"]:
        torch.distributed.init_process_group("gloo")
        configs.set_parallel_config(config)
    runner = pkgutil.resolve_name("lightx2v.models.runners.wan.wan_runner:WanRunner")(config)
    runner.model = runner.load_transformer()
    runner.model.to_cuda()  # To the platform's device, which is the CPU.
    runner.model.set_scheduler(runner.scheduler)
    runner.video_segment_num, results = 1, []
    for request in requests:
        runner.inputs = {"text_encoder_output": torch.load(request["embeddings"])}
        runner.scheduler.prepare(seed=request["seed"], latent_shape=request["shape"])
        results.append(runner.run_segment()[None])
        runner.scheduler.clear()
    if os.environ.get("RANK", "0") == "0":
        torch.save(results, output)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
