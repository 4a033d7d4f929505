"""What each rank runs to test whole pipelines and `examples/generate.py`, against the same in one process."""

import functools
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import vidattn
from tests import pipelines
from tests.helpers import saved_pipelines
from tests.parallel.attention_cases import BSA
from tests.parallel.diffusers_cases import apply_and_enable, assert_close, enable
from vidattn.config.rules import load
from vidattn.config.types import Config
from vidattn.pipelines import clips

CASES = {}


def _build(name):
    if name != "ltx_no_condition":
        return pipelines.CASES[name]()
    # With no condition, this pipeline passes one timestep for all tokens, as [B, 1].
    case = pipelines.CASES["ltx_condition"]()
    return case._replace(arguments=pipelines.CASES["ltx"]().arguments)


def through_the_pipeline(name, method, apply_first):
    case, config = _build(name), {"attention": BSA}
    stock = case.generate()
    vidattn.apply(case.pipe, config)
    wanted = case.generate()
    vidattn.remove(case.pipe)
    apply_and_enable(case.pipe, config, lambda: enable(case.pipe.transformer, method), apply_first)
    found = case.generate()
    if method == "ulysses":  # Diffusers' own ring cannot run on a CPU.
        vidattn.remove(case.pipe)
        assert_close(case.generate(), stock)
    assert_close(found, wanted)
    assert (found - stock).abs().max() > 1e-3, "the variant made no difference"


for way in [
    ("ltx", "ulysses", False),
    ("ltx", "ulysses", True),
    ("ltx_image", "ulysses", True),
    ("ltx_condition", "ring", False),
    ("ltx_no_condition", "ulysses", False),
    ("wan_ti2v", "ring", True),
]:
    CASES[f"pipeline-{'-'.join(map(str, way))}"] = functools.partial(through_the_pipeline, *way), (2,)


def guidance_branches_share(name, method):
    """Each rank's heads have a budget of their own, and here each rank has one head."""
    case, size = _build(name), {"height": 128, "width": 256}
    rules = load("auto", min_tokens=0).rules
    by_head = Config(tuple(replace(rule, attention={**rule.attention, "budget": "head"}) for rule in rules))
    vidattn.apply(case.pipe, by_head)
    wanted = case.generate(**size, num_inference_steps=1)
    vidattn.apply(case.pipe, min_tokens=0)
    enable(case.pipe.transformer, method)
    with vidattn.record() as calls:
        found = case.generate(**size, num_inference_steps=1)
    assert [call.shared for call in calls if call.side is None] == [False, False, True, True]
    assert_close(found, wanted)


for method in ("ulysses", "ring"):
    CASES[f"pipeline-wan-{method}-guidance"] = functools.partial(guidance_branches_share, "wan", method), (2,)


def _script(name, *flags):
    """Returns the pipeline that the script loaded, and every video that it generated."""
    clip_of, videos = clips.clip_of, []

    def noting(*arguments):
        videos.append(torch.from_numpy((clip := clip_of(*arguments)).video))
        return clip

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(clips, "clip_of", noting):
        case = _build(name)
        case.arguments["num_inference_steps"] = 2
        pipe, _ = saved_pipelines.run_generate(
            case, Path(folder), "--compare", "--config=bsa-warmup", *flags, output="video.png"
        )
    return pipe, torch.stack(videos)


def the_script_offloads_under_torchrun(name):
    """`--compare` warms up, measures and makes two videos, and offloading renews its hooks after each."""
    _, wanted = _script(name)
    torchrun = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": str(dist.get_world_size())}
    with mock.patch.dict(os.environ, torchrun), saved_pipelines.offloading_to_the_cpu(), vidattn.record() as calls:
        pipe, found = _script(name, "--offload")
    assert hasattr(pipe.transformer, "_hf_hook") and pipe.transformer._parallel_config is not None
    assert len(found) == 2 and {call.kernel for call in calls} == {"sdpa", "pytorch"}
    assert_close(found, wanted)


for name in ("wan_ti2v", "ltx"):
    CASES[f"pipeline-{name}-script-offload"] = functools.partial(the_script_offloads_under_torchrun, name), (2,)
