"""Where the kernels cannot be built, a pipeline learns it before its first step, unless its config needs none."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

import vidattn
from tests.helpers import tiny_pipelines
from vidattn.backends import readiness
from vidattn.cli import main
from vidattn.diffusers.forward.hooks import installation_of

pytestmark = pytest.mark.no_gpu

DENSE_AT_FIRST = {"attention": "cluster", "overrides": [{"steps": {"first": 1}, "attention": "dense"}]}


class PlainPyTorch(vidattn.Attention):
    def forward(self, q, k, v, **_):
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


@pytest.fixture
def move_to_gpu(monkeypatch):
    """Gives a function, after which every device counts as a GPU whose Triton has no C compiler."""

    def move(capability=(8, 6)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr("vidattn.backends.triton.probe.build", mock.Mock(side_effect=RuntimeError))
        monkeypatch.setattr("vidattn.diffusers.forward.fused.has_kernel", lambda device: True)
        monkeypatch.setattr("vidattn.diffusers.forward.fused.norm_rope", mock.Mock(side_effect=RuntimeError))
        monkeypatch.setenv("PATH", "")
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setattr(readiness, "_cause", functools.cache(readiness._cause.__wrapped__))
        fault, is_old_gpu, gpu = readiness.fault, readiness.is_old_gpu, torch.device("cuda")
        monkeypatch.setattr(readiness, "fault", lambda _: fault(gpu))
        monkeypatch.setattr(readiness, "is_old_gpu", lambda _: is_old_gpu(gpu))

    return move


@pytest.fixture
def wan():
    """A pipeline, a function that runs it, and its stock video."""
    pipe, arguments = tiny_pipelines.wan_pipeline()
    generate = functools.partial(tiny_pipelines.generate, pipe, arguments)
    return pipe, generate, generate()


@pytest.mark.parametrize("config", ["bsa", "fastwan", DENSE_AT_FIRST, {"type": "dense", "precision": "8bit"}])
def test_apply_on_the_gpu_raises_and_leaves_the_model_as_it_was(wan, move_to_gpu, config):
    pipe, generate, stock = wan
    vidattn.apply(pipe, "dense")
    before, names = installation_of(pipe.transformer), list(pipe.transformer.state_dict())
    move_to_gpu()
    with pytest.raises(RuntimeError, match="install gcc"):
        vidattn.apply(pipe, config)
    assert installation_of(pipe.transformer) is before and list(pipe.transformer.state_dict()) == names
    assert torch.equal(generate(), stock)


@pytest.mark.parametrize(("config", "min_tokens"), [(DENSE_AT_FIRST, None), ("auto", 2)])
def test_a_model_that_moves_after_apply_raises_before_its_first_block(wan, move_to_gpu, config, min_tokens):
    pipe, generate, stock = wan
    vidattn.apply(pipe, config, min_tokens=min_tokens)
    pipe.transformer.blocks[0].register_forward_pre_hook(block := mock.Mock(return_value=None))
    move_to_gpu()
    with pytest.raises(RuntimeError, match="install gcc"):
        generate()
    assert block.call_count == 0
    vidattn.remove(pipe)
    assert torch.equal(generate(), stock)


@pytest.mark.parametrize("capability", [(7, 5), (8, 6)])
@pytest.mark.parametrize("config", ["dense", "auto", {"type": "plain"}], ids=["dense", "a short video", "your own"])
@pytest.mark.filterwarnings("error:vidattn cannot")
def test_a_config_that_launches_no_kernel_runs(wan, move_to_gpu, monkeypatch, config, capability):
    pipe, generate, stock = wan
    monkeypatch.setitem(vidattn.variants.registry.VARIANTS, "plain", PlainPyTorch)
    move_to_gpu(capability)
    vidattn.apply(pipe, config)
    assert torch.equal(generate(), stock)


def test_on_turing_the_default_warns_and_runs_as_stock_but_another_attention_raises(wan, move_to_gpu):
    pipe, generate, stock = wan
    move_to_gpu((7, 5))
    vidattn.apply(pipe, min_tokens=0)
    with pytest.warns(UserWarning, match=r"8\.0 or more.* `cluster` is left out"):
        assert torch.equal(generate(), stock)
    with pytest.raises(RuntimeError, match="use the stock attention"):
        vidattn.apply(pipe, "fastwan")


def test_tune_stops_before_it_loads_the_model(move_to_gpu, monkeypatch):
    move_to_gpu()
    monkeypatch.setattr("vidattn.pipelines.loading.load_pipeline", pytest.fail)
    with pytest.raises(SystemExit, match=r"error: vidattn cannot run its kernels.*install gcc"):
        main(["tune", "--model", "demo", "--prompt", "none"])
