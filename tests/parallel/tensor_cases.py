"""What each rank runs to test vidattn under diffusers' tensor parallelism, which gives it a share of the heads."""

import copy
import functools
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import vidattn
from tests.helpers import tiny_models
from tests.parallel.attention_cases import SMALL
from tests.parallel.diffusers_cases import (
    EVEN,
    apply_and_enable,
    assert_cannot_be_tuned,
    assert_close,
    uneven_all_gather,
)

CASES = {}
MODELS = {
    "minimax_h3": functools.partial(tiny_models.minimax_h3, EVEN, num_attention_heads=4),
    "cosmos_3": functools.partial(tiny_models.cosmos_3, EVEN, num_attention_heads=4, num_key_value_heads=2),
}
VARIANTS = {name: keys for name, keys in SMALL.items() if name != "vsa"} | {"sla": SMALL["sla"] | {"head_dim": 32}}


@functools.cache
def mesh():
    """Two ranks share the heads. With four, Ulysses splits the tokens too."""
    if dist.get_world_size() == 2:
        return init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    return init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("tp", "ring", "ulysses"))


def enable(model):
    """Diffusers allows only accelerators, though its sharding runs on a CPU too."""
    ulysses = dict(ulysses_degree=2, ulysses_anything=True)
    context = diffusers.ContextParallelConfig(mesh=mesh(), **ulysses) if mesh().ndim > 1 else None
    config = diffusers.ParallelConfig(context, diffusers.TensorParallelConfig(mesh=mesh()))
    with (
        mock.patch("torch.accelerator.device_count", return_value=1),
        mock.patch("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ("cpu",)),
    ):
        model.enable_parallelism(config=config)


@torch.no_grad()
def video(model, inputs):
    out = model(**inputs)[0]
    return out[-1] if isinstance(out, list) else out


def compare(name, attention, apply_first):
    alone, inputs = MODELS[name]()
    model, config = copy.deepcopy(alone), {"attention": attention}
    apply_and_enable(model, config, lambda: enable(model), apply_first)
    with mock.patch.object(dist, "all_gather", uneven_all_gather):
        out = video(model, inputs)
    assert (out - video(alone, inputs)).abs().max() > 1e-3, "the variant made no difference"
    vidattn.apply(alone, config)
    assert_close(out, video(alone, inputs))


# Diffusers 0.43 has no plan for Cosmos 3, and cannot combine the two kinds of parallelism.
SIZES = {"minimax_h3": (2,)} if tiny_models.OLDEST_DIFFUSERS else {"minimax_h3": (2, 4), "cosmos_3": (2,)}
for name, sizes in SIZES.items():
    for index, (label, attention) in enumerate(VARIANTS.items()):
        CASES[f"tensor-{name}-{label}"] = functools.partial(compare, name, attention, apply_first=index % 2), sizes


def what_needs_every_head_is_refused():
    model, inputs = MODELS["minimax_h3"]()
    enable(model)
    assert_cannot_be_tuned(model)
    vidattn.apply(model, {"attention": {"type": "vsa"}})
    with pytest.raises(ValueError, match="built with heads 4 and head_dim 32, got 2 heads"):
        video(model, inputs)


CASES["tensor-what_needs_every_head_is_refused"] = what_needs_every_head_is_refused, (2,)
