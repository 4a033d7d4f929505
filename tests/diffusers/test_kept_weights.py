"""A variant's weights belong to the model, and `save` writes their true values or refuses."""

import copy
import gc
import os
import pickle
import random
import shutil
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import vidattn
from tests.diffusers.probes import LEARNED, VSA, own_weights, run, trained, video
from tests.helpers import tiny_models
from tests.helpers.tiny_pipelines import PIPELINES
from vidattn.diffusers.weights import kept
from vidattn.variants.registry import VARIANTS

pytestmark = [pytest.mark.usefixtures("hub"), pytest.mark.filterwarnings("ignore:the new parameters")]
FILE = "out/vidattn.safetensors"


def trained_wan(config=VSA):
    model, inputs = tiny_models.wan()
    return model, inputs, run(trained(model, config), inputs)


def from_folder(inputs, *config):
    vidattn.apply(model := tiny_models.wan()[0], "out")
    if config:
        vidattn.apply(model, *config)
    return run(model, inputs)


ASIDE = {
    "dense": lambda model: vidattn.apply(model, "dense"),
    "another variant": lambda model: vidattn.apply(model, "turbowan"),
    "one layer": lambda model: vidattn.apply(
        model, {"attention": VSA, "overrides": [{"layers": 0, "attention": "bsa"}]}
    ),
    "no bias": lambda model: vidattn.apply(model, VSA | {"bias": False}),
    "remove": vidattn.remove,
}


@pytest.mark.parametrize("aside", ASIDE)
def test_the_same_tensors_come_back_and_copies_have_them_too(aside):
    model, inputs, expected = trained_wan()
    before = own_weights(model)
    ASIDE[aside](model)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        vidattn.apply(each, VSA)
        assert torch.equal(run(each, inputs), expected)
    assert all(x is before[name] for name, x in own_weights(model).items())


def test_remove_gives_the_stock_state_dict():
    model, inputs, _ = trained_wan()
    vidattn.remove(model)
    stock = tiny_models.wan()[0]
    assert model.state_dict().keys() == stock.state_dict().keys() and torch.equal(
        run(model, inputs), run(stock, inputs)
    )


def test_weights_that_were_aside_follow_a_cast_of_the_model_and_otherwise_keep_their_dtype():
    model = trained(tiny_models.wan()[0].bfloat16(), VSA)
    for x in own_weights(model).values():
        x.data = x.data.float()
    for cast, dtype in [(lambda: None, torch.float32), (model.half, torch.half)]:
        vidattn.remove(model)
        cast()
        vidattn.apply(model, VSA)
        assert {x.dtype for x in own_weights(model).values()} == {dtype}


def test_loading_fills_the_tensors_that_an_optimizer_has():
    model, inputs, expected = trained_wan()
    vidattn.save(model, "out")
    before = own_weights(trained(model, VSA))
    vidattn.apply(model, "out")
    assert torch.equal(run(model, inputs), expected) and all(x is before[n] for n, x in own_weights(model).items())


@pytest.mark.parametrize("weights", [None, "out"])
def test_a_new_warm_up_starts_from_the_trained_weights(weights):
    model, inputs, expected = trained_wan()
    vidattn.save(model, "out")
    vidattn.apply(model, {"attention": VSA, "warmup": [{"first": 1, "sparsity": VSA["sparsity"]}]}, weights=weights)
    vidattn.set_step(model, 0, 4)
    assert torch.equal(run(model, inputs), expected)


def test_an_adapter_on_the_gates_stays_through_another_apply():
    model, inputs, _ = trained_wan()
    model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    expected, before = run(model, inputs), own_weights(model)
    for config in (VSA | {"sparsity": 0.1}, "dense", VSA):
        vidattn.apply(model, config)
    assert torch.equal(run(model, inputs), expected) and all(x is before[n] for n, x in own_weights(model).items())


@pytest.mark.gpu
def test_large_unused_weights_leave_the_gpu_unless_they_are_being_trained(monkeypatch):
    monkeypatch.setattr(kept, "_LARGE", 0)
    model, inputs, expected = trained_wan()
    gate = next(iter(own_weights(model).values()))
    loss = video(model, inputs).sum()
    vidattn.apply(model, "dense")
    loss.backward()
    del loss
    vidattn.apply(model, "dense")
    assert gate.is_cuda and gate.grad.any()
    vidattn.apply(model, VSA)
    model.zero_grad()
    gc.collect()
    vidattn.remove(model)
    assert not gate.is_cuda
    vidattn.apply(model, VSA)
    assert torch.equal(run(model, inputs), expected)


@pytest.mark.parametrize("aside", [name for name in ASIDE if name != "remove"])
def test_saving_under_another_config_keeps_them_in_the_file(aside):
    model, inputs, expected = trained_wan()
    vidattn.save(model, "out")
    before = load_file(FILE).keys()
    ASIDE[aside](model)
    vidattn.save(model, "out")
    vidattn.apply(reopened := tiny_models.wan()[0], "out")
    vidattn.save(reopened, "out")
    assert load_file(FILE).keys() >= before and torch.equal(from_folder(inputs, VSA), expected)


OFFLOADS = {
    "sequential": accelerate.cpu_offload,
    "leaves to disk": lambda m, device: m.enable_group_offload(
        device, offload_type="leaf_level", offload_to_disk_path="x"
    ),
    "blocks to disk": lambda m, device: m.enable_group_offload(
        device, num_blocks_per_group=1, offload_to_disk_path="x"
    ),
    "blocks": lambda m, device: m.enable_group_offload(device, num_blocks_per_group=1, low_cpu_mem_usage=True),
    "streamed": lambda m, device: m.enable_group_offload(device, num_blocks_per_group=1, use_stream=True),
}
each_offload = pytest.mark.parametrize(
    "offload", [pytest.param(name, marks=[pytest.mark.gpu] * (name == "streamed")) for name in OFFLOADS]
)


@each_offload
@pytest.mark.parametrize("config", [VSA, LEARNED], ids=["vsa", "learned"])
def test_offloaded_weights_are_saved_and_handed_over_by_their_true_values(offload, config):
    model, inputs, expected = trained_wan(config)
    OFFLOADS[offload](model, model.device)
    for applied in (config, "dense", config):
        vidattn.apply(model, applied)
        run(model, inputs)
        vidattn.save(model, "out")
        assert torch.equal(from_folder(inputs, config), expected)
    assert torch.equal(run(model, inputs), expected)


@each_offload
@pytest.mark.parametrize("had_weights", [False, True])
def test_weights_load_into_an_offloaded_model(offload, had_weights):
    source, inputs, expected = trained_wan()
    vidattn.save(source, "out")
    model = trained_wan()[0] if had_weights else tiny_models.wan()[0]
    OFFLOADS[offload](model, model.device)
    vidattn.apply(model, "out")
    assert all(torch.equal(run(model, inputs), expected) for _ in range(2))


class Quantised(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda gate: setattr(gate, "weight", torch.nn.Parameter(gate.weight.detach().as_subclass(Quantised))),
        lambda gate: setattr(gate, "weight", torch.nn.Parameter(gate.weight.char(), requires_grad=False)),
        lambda gate: gate.to("meta"),
        lambda gate: gate.register_buffer("scale", torch.ones(())),
        torch.nn.utils.parametrizations.weight_norm,
    ],
    ids=["a subclass", "int8", "meta", "a scale", "a parametrization"],
)
def test_values_that_cannot_be_read_are_refused(change):
    model = trained_wan()[0]
    change(model.blocks[1].attn1.processor.variants.vsa_0.to_gate_compress)
    for config in (VSA, "dense"):
        vidattn.apply(model, config)
        with pytest.raises(ValueError, match=r"vsa_0\.to_gate_compress.*cannot be read"):
            vidattn.save(model, "out")
    assert not os.path.exists("out")


@pytest.mark.no_gpu
def test_fsdp_s_shards_are_saved_and_loaded_in_full_precision():
    model, inputs = tiny_models.wan()
    expected = run(trained(model, VSA), inputs)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        before = own_weights(model)
        model.unshard()  # As after a forward with no backward pass.
        vidattn.save(model, "out")
        assert torch.equal(from_folder(inputs), expected)
        before[next(iter(before))].detach().zero_()
        vidattn.apply(model, "out")
        assert all(x is before[name] for name, x in own_weights(model).items())
        vidattn.save(model, "out")
    finally:
        dist.destroy_process_group()
    assert torch.equal(from_folder(inputs), expected)


@pytest.mark.parametrize("alike", [False, True], ids=["two experts", "the same stock weights"])
def test_another_transformer_s_weights_are_not_overwritten(alike):
    pipe = PIPELINES["wan_22"]()[0]
    if alike:
        pipe.transformer_2 = copy.deepcopy(pipe.transformer)
    else:
        pipe.transformer_2.blocks[0].attn1.to_q.weight.detach().neg_()
    vidattn.save(trained(pipe, VSA).transformer, "out")
    before = Path(FILE).read_bytes()
    with pytest.raises(ValueError, match="would drop"):
        vidattn.save(pipe.transformer_2, "out")
    with pytest.raises(ValueError, match=r"lacks the tensor transformer_2\."):
        vidattn.apply(pipe.transformer_2, "out")
    assert Path(FILE).read_bytes() == before
    vidattn.save(pipe, "out")
    with pytest.raises(ValueError, match=r"transformer_2\..*would drop"):
        vidattn.save(pipe.transformer, "out")


def test_a_script_may_run_again_but_not_drop_what_it_saved_before():
    vidattn.save(trained_wan()[0], "out")
    gc.collect()
    model, inputs, expected = trained_wan()
    vidattn.save(model, "out")
    vidattn.apply(other := tiny_models.wan()[0], "bsa")
    with pytest.raises(ValueError, match="would drop"):
        vidattn.save(other, "out")
    assert torch.equal(from_folder(inputs), expected)


def test_a_config_loads_only_with_its_own_weights_and_may_be_edited():
    model, inputs, expected = trained_wan()
    vidattn.save(model, "out")
    vidattn.save(trained(model, VSA), "new")
    text = Path("out/vidattn.yaml").read_text()
    shutil.copy("new/vidattn.yaml", "out")  # As after a kill between the two renames.
    for config, options in [("out", {}), ("out/vidattn.yaml", {}), ("out/vidattn.yaml", {"weights": "out"})]:
        with pytest.raises(ValueError, match="come from different saves"):
            vidattn.apply(tiny_models.wan()[0], config, **options)
    Path("out/vidattn.yaml").write_text(text + "min_tokens: 5\n")
    assert torch.equal(from_folder(inputs), expected)


@pytest.mark.parametrize("alike", [False, True], ids=["other stock weights", "the same, while the first is alive"])
def test_another_bare_transformer_s_weights_are_not_overwritten(alike):
    first, second = trained_wan()[0], tiny_models.wan()[0]
    vidattn.save(first, "out")
    if not alike:
        del first
        gc.collect()
        second.blocks[0].attn1.to_q.weight.detach().neg_()
    with pytest.raises(ValueError, match="another transformer"):
        vidattn.save(trained(second, VSA), "out")


def test_untrained_weights_do_not_replace_trained_ones():
    vidattn.save(trained_wan()[0], "out")
    gc.collect()
    vidattn.apply(model := tiny_models.wan()[0], VSA)
    with pytest.raises(ValueError, match="its own are untrained"):
        vidattn.save(model, "out")


def test_a_resumed_run_replaces_the_saves_of_the_run_before():
    model = trained_wan()[0]
    for folder in ("out", "last"):
        vidattn.save(trained(model, VSA), folder)
    (resumed := tiny_models.wan()[0]).blocks[0].attn1.to_q.weight.detach().add_(0.01)
    vidattn.apply(resumed, "last")
    vidattn.save(trained(resumed, VSA), "out")
    assert torch.equal(*(x.cpu() for x in (min(load_file(FILE).items())[1], min(own_weights(resumed).items())[1])))


def test_a_tensor_that_a_changed_key_displaced_stays_in_the_file():
    model = trained_wan(LEARNED)[0]
    gain = model.blocks[0].attn1.processor.variants.learned_0.gain.item()
    vidattn.apply(model, LEARNED | {"gain": 7})
    vidattn.save(model, "out")
    vidattn.apply(reopened := tiny_models.wan()[0], "out")
    vidattn.save(reopened, "out")
    assert [load_file(FILE)[f"transformer.layers.0.learned_0.gain{mark}"].item() for mark in ("", "~")] == [7, gain]


def test_saving_after_remove_writes_the_trained_config():
    model, inputs, expected = trained_wan()
    vidattn.remove(model)
    vidattn.save(model, "out")
    assert torch.equal(from_folder(inputs), expected)


@pytest.mark.parametrize("change", ["disable_adapters", "unload_lora"])
def test_gates_that_were_aside_follow_what_happened_to_the_adapters(change):
    model, inputs, expected = trained_wan()
    model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    vidattn.apply(model, "dense")
    getattr(model, change)()
    vidattn.apply(model, VSA)
    assert torch.equal(run(model, inputs), expected)


def test_weights_from_another_generator_than_pytorch_s_are_kept(monkeypatch):
    class Drawn(vidattn.variants.Dense):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(random.random()))

    monkeypatch.setitem(VARIANTS, "drawn", Drawn)
    before = own_weights(model := trained_wan({"type": "drawn"})[0])
    vidattn.apply(model, {"type": "drawn"})
    assert all(x is before[name] for name, x in own_weights(model).items())
