"""What each rank runs to test vidattn under diffusers' `enable_parallelism`, against the same model in one process."""

import contextlib
import copy
import functools
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import vidattn
from tests.helpers import oracle, tiny_models
from tests.helpers.placed import Placed
from tests.parallel.attention_cases import BSA, DENSE, SMALL, SOFTPICK
from vidattn.config.rules import load
from vidattn.diffusers.forward.hooks import installation_of, temporarily_installed
from vidattn.diffusers.installation import Installation
from vidattn.variants.registry import VARIANTS

CASES = {}
EVEN, UNEVEN = (4, 4, 6), (5, 5, 5)  # 96 tokens divide by 2, 3 and 4, and 125 by none of them


def pan2(grid):
    """The text refiner is left to diffusers, whose ring cannot run on a CPU."""
    model, inputs = tiny_models.pan2(grid)
    del model.context_refiner[:]
    return model, inputs


MODELS = tiny_models.MODELS | {"pan2": pan2}


@functools.cache
def mesh(ring):
    return init_device_mesh("cpu", (ring, dist.get_world_size() // ring), mesh_dim_names=("ring", "ulysses"))


def enable(model, method, anything=False, plan=None):
    ranks = dist.get_world_size()
    ring = {"ulysses": 1, "ring": ranks, "both": 2}[method]
    options = {f"{method}_anything": True} if anything else {}
    config = diffusers.ContextParallelConfig(ring, ranks // ring, mesh=mesh(ring), **options)
    with mock.patch("torch.accelerator.device_count", return_value=1):
        model.enable_parallelism(config=config, cp_plan=plan)


def apply_and_enable(target, config, enable_parallelism, apply_first):
    steps = [enable_parallelism, lambda: vidattn.apply(target, config)]
    for step in reversed(steps) if apply_first else steps:
        step()


def uneven_all_gather(outputs, x, group):
    """Diffusers joins the model's output with an `all_gather` of uneven sizes, which NCCL has and gloo lacks."""
    for rank, output in enumerate(outputs):
        dist.broadcast(output.copy_(x) if rank == group.rank() else output, group=group, group_src=rank)


def results(model, inputs, train):
    with torch.set_grad_enabled(train):
        out = model(**inputs)[0]
    if not train:
        return out, None
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)))
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return out, torch.cat([grad.flatten() for grad in grads])


def assert_close(got, want):
    error, bound = (got - want).abs().max(), oracle.FLOOR[torch.float32] * want.abs().max().clamp(min=1)
    assert error <= bound, f"off by {error:.2e}, more than {bound:.2e}"


def compare(
    name, method, attention, grid=EVEN, apply_first=False, train=True, checkpointing=False, plan=None, anything=False
):
    alone, inputs = MODELS[name](grid)
    model, config = copy.deepcopy(alone), attention if "attention" in attention else {"attention": attention}
    apply_and_enable(model, config, lambda: enable(model, method, anything, plan and plan(model)), apply_first)
    if checkpointing:
        model.enable_gradient_checkpointing()
    with mock.patch.object(dist, "all_gather", uneven_all_gather) if anything else contextlib.nullcontext():
        out, grads = results(model, inputs, train)
    if train:
        dist.all_reduce(grads)
    stock = results(alone, inputs, False)[0]
    vidattn.apply(alone, config)
    wanted = results(alone, inputs, train)
    assert_close(out, wanted[0])
    if train:
        assert_close(grads, wanted[1])
    assert attention is DENSE or (out - stock).abs().max() > 1e-3, "the variant made no difference"


def add(label, sizes, name, method, *arguments, **options):
    CASES[f"diffusers-{name}-{method}-{label}"] = functools.partial(compare, name, method, *arguments, **options), sizes


def position():
    model, inputs = tiny_models.wan(EVEN)
    with mock.patch.dict(VARIANTS, placed=Placed), mock.patch.object(Placed, "seen", []) as seen:
        apply_and_enable(model, {"type": "placed"}, lambda: enable(model, "ulysses"), apply_first=False)
        vidattn.set_step(model, 3, 7)
        results(model, inputs, train=False)
        q, group = torch.ones(1, 4, 2, 8), dist.group.WORLD
        with pytest.raises(ValueError, match="the layer and the step"):
            vidattn.parallel_attention(Placed(), q, q, q, ulysses=group, step=dist.get_rank(), steps=7)
    assert seen == [(0, 3, 7), (1, 3, 7)]


CASES["diffusers-wan-ulysses-position"] = position, (2,)


def sparse_call_of(preset):
    """A preset's variant with a budget for each head, as on one process, and dense attention in the first layer."""
    first = {"layers": [0], "attention": {"type": "dense", "precision": "auto"}}
    return {"attention": {**load(preset).rules[0].attention, "budget": "head"}, "overrides": [first]}


def two_blocks(model):
    """Helios's plan names the 40 blocks of the released model."""
    return {name: part for name, part in model._cp_plan.items() if name.split(".")[1] in "*01"}


for method in ("ulysses", "ring"):
    add("enabled-first", (2,), "wan", method, BSA)
    add("applied-first-uneven", (3, 4), "wan", method, BSA, UNEVEN, apply_first=True, anything=True)
    add("checkpointed", (2,), "wan", method, BSA, checkpointing=True)
    add("text-split-apart", (3,), "pan2", method, BSA, UNEVEN, anything=True)
    add("text-mask", (2,), "ltx", method, BSA, apply_first=method == "ring")
    for preset in ("auto", "fast", "ltx"):
        add(f"preset-{preset}", (2,), "wan", method, sparse_call_of(preset), (4, 6, 8))
    add("history", (2,), "helios", method, BSA, train=False, plan=two_blocks, anything=True)
add("bsa", (4,), "wan", "both", BSA, checkpointing=True)
# The rule goes by the queries of all ranks: the video's 192, and PAN2's text.
for name, limit in (("wan", 150), ("pan2", 193)):
    by_size = {"attention": SMALL["cluster"], "overrides": [{"tokens": {"below": limit}, "attention": DENSE}]}
    add("cluster-by-size", (2,), name, "ring", by_size, (4, 6, 8), anything=True)
add("dense", (2,), "wan", "ring", DENSE)
add("softpick", (2,), "wan", "ring", SOFTPICK)
add("topk", (2,), "wan", "ulysses", SMALL["topk"])
add("bsa", (2,), "wan_token_timesteps", "ring", BSA)
add("bsa", (2,), "chronoedit", "ring", BSA)
add("bsa", (2,), "minimax_h3", "ulysses", BSA, train=False, anything=True)


def removing_leaves_diffusers_own_parallelism():
    model, inputs = tiny_models.wan(EVEN)
    stock = results(model, inputs, False)[0]
    vidattn.apply(model, "bsa")
    enable(model, "ulysses")
    vidattn.remove(model)
    assert_close(results(model, inputs, False)[0], stock)


def what_cannot_run_is_refused_in_either_order():
    late_tile = {"attention": BSA, "overrides": [{"steps": {"last": 1}, "attention": {"type": "tile"}}]}
    for name, config, error, words in (
        ("wan", late_tile, ValueError, "ring attention runs bsa, cluster, dense and softpick, got tile"),
        ("hunyuan", "bsa", NotImplementedError, "HunyuanVideoTransformer3DModel is not supported with context"),
    ):
        model, inputs = tiny_models.MODELS[name]()
        vidattn.apply(model, config)
        enable(model, "ring", plan={})
        with pytest.raises(error, match=words):
            model(**inputs)
        vidattn.remove(model)
        with pytest.raises(error, match=words):
            vidattn.apply(model, config)
        assert installation_of(model) is None


def ltx_2_is_refused_where_stock_fails():
    model, inputs = tiny_models.ltx_2(EVEN)
    inputs |= {"encoder_hidden_states": inputs["encoder_hidden_states"][:, :6], "encoder_attention_mask": None}
    inputs |= {"audio_encoder_hidden_states": inputs["encoder_hidden_states"], "audio_encoder_attention_mask": None}
    enable(model, "ulysses")
    with pytest.raises(RuntimeError, match="size of tensor"):
        results(model, inputs, False)
    with pytest.raises(NotImplementedError, match="between audio and video"):
        vidattn.apply(model, "bsa")


def assert_cannot_be_tuned(model):
    watcher = Installation(model, load("dense"), None, None)
    with pytest.raises(NotImplementedError, match="Tune in one process"), temporarily_installed(model, watcher):
        pass


def tuning_is_refused():
    model = tiny_models.wan()[0]
    enable(model, "ulysses")
    assert_cannot_be_tuned(model)


for case in (
    removing_leaves_diffusers_own_parallelism,
    what_cannot_run_is_refused_in_either_order,
    ltx_2_is_refused_where_stock_fails,
    tuning_is_refused,
):
    CASES[f"diffusers-{case.__name__}"] = case, (2,)
