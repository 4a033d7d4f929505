"""Variants with parameters, in a model."""

import accelerate
import pytest
import torch

import vidattn
from tests.diffusers.probes import LEARNED, own_weights, run, video
from tests.helpers import tiny_models

WARM_UP = [{"steps": {"first": 1}, "attention": "dense"}]


@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_each_model_gives_its_sizes_and_its_layers_input(name):
    model, inputs = tiny_models.MODELS[name]()
    stock = run(model, inputs)
    vidattn.apply(model, LEARNED)
    assert not torch.equal(run(model, inputs), stock)


def test_the_layer_s_input_is_that_of_to_q():
    (model, inputs), seen = tiny_models.wan(), []
    vidattn.apply(model, LEARNED)
    layer = model.blocks[1].attn1
    for module in (layer.to_q, layer.processor.variants.learned_0.gate):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    run(model, inputs)
    assert len(seen) == 2 and seen[0] is seen[1]


def test_another_apply_keeps_the_weights_their_names_and_their_optimizer():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, LEARNED)
    before, optimizer = own_weights(model), torch.optim.SGD(model.parameters(), 0.1)
    vidattn.apply(model, {"attention": LEARNED | {"sparsity": 0.9}, "overrides": WARM_UP})
    assert own_weights(model).keys() == before.keys() and all(
        x is before[name] for name, x in own_weights(model).items()
    )
    vidattn.set_step(model, 1, 2)
    video(model, inputs).square().sum().backward()
    optimizer.step()
    assert model.blocks[0].attn1.processor.variants.learned_0.gain != 1


def test_a_weight_that_a_changed_key_sets_starts_anew():
    model, _ = tiny_models.wan()
    vidattn.apply(model, LEARNED)
    before = own_weights(model)
    vidattn.apply(model, LEARNED | {"gain": 3})
    assert all(x == 3 if name.endswith("gain") else x is before[name] for name, x in own_weights(model).items())


@pytest.mark.parametrize("overrides", [[], WARM_UP])
@pytest.mark.parametrize("numbers", [(1, 0), (2, 1)], ids=["alone", "saved with a warm-up"])
def test_names_by_the_rule_s_place_still_load(numbers, overrides):
    config = {"attention": LEARNED, "overrides": [{"steps": {"last": 1}, "attention": LEARNED}, *overrides]}
    (trained, _), (model, _) = tiny_models.wan(), tiny_models.wan()
    for each in (trained, model):
        torch.manual_seed(each is model)
        vidattn.apply(each, config)
    old = {
        name.replace("learned_0", str(numbers[0])).replace("learned_1", str(numbers[1])): x
        for name, x in trained.state_dict().items()
    }
    model.load_state_dict(old)
    torch.testing.assert_close(own_weights(model), own_weights(trained), rtol=0, atol=0)


def test_mochi_gives_each_samples_call_that_samples_input():
    (model, inputs), seen = tiny_models.mochi(), []
    vidattn.apply(model, LEARNED)
    layer = model.transformer_blocks[0].attn1
    for module in (layer.to_q, layer.processor.variants.learned_0.gate):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    run(model, inputs)
    assert len(seen) == 3 and torch.equal(seen[0], torch.cat(seen[1:]))


def test_an_input_of_another_batch_size_is_refused():
    schedule, q = vidattn.AttentionSchedule(LEARNED, layers=1, dim=8, heads=1, head_dim=8), torch.randn(1, 4, 1, 8)
    with pytest.raises(ValueError, match="same batch size"):
        schedule(q, q, q, hidden_states=torch.randn(2, 4, 8))


def test_weights_follow_their_rule_when_another_of_its_type_goes():
    model, late = tiny_models.wan()[0], [{"steps": {"from": "50%"}, "attention": LEARNED}]
    vidattn.apply(model, {"attention": LEARNED, "overrides": late})
    gain = model.blocks[0].attn1.processor.variants.learned_1.gain
    vidattn.apply(model, {"attention": "dense", "overrides": late})
    assert model.blocks[0].attn1.processor.variants.learned_0.gain is gain


OFFLOADS = {
    "sequential": accelerate.cpu_offload,
    "leaves": lambda model, device: model.enable_group_offload(device, offload_type="leaf_level"),
}


@pytest.mark.filterwarnings("ignore:the new parameters")
@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
def test_weights_are_made_where_an_offloaded_layer_computes(offload, monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda device: torch.cpu)
    model = tiny_models.wan()[0]
    offload(model, torch.device("meta"))  # It stands in for a GPU.
    vidattn.apply(model, "turbowan")
    assert {x.device.type for x in own_weights(model).values()} == {"meta"}


@pytest.mark.filterwarnings("ignore:the new parameters")
@pytest.mark.parametrize("change", [*OFFLOADS, "casting"])
def test_another_apply_keeps_the_hooks_of_the_weights(change, tmp_path):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, "fastwan")
    for x in own_weights(model).values():
        torch.nn.init.normal_(x)
    if change == "casting":
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        with pytest.raises(ValueError, match="save before you enable layerwise casting"):
            vidattn.save(model, tmp_path)
    else:
        OFFLOADS[change](model, model.device)
    expected = run(model, inputs)
    vidattn.apply(model, "fastwan")
    assert torch.equal(run(model, inputs), expected)
