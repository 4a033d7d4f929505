"""`precision: auto`, and `precision` on `dense`. Without a GPU, a CPU stands in for one that gains from 8 bits."""

import contextlib
import functools
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.helpers import oracle, tiny_models
from vidattn.core import capabilities, precision

VARIANTS = [{"type": "dense"}, {"type": "bsa", "sparsity": 0.5}, {"type": "cluster", "correction": True}]
each_variant = pytest.mark.parametrize("config", VARIANTS, ids=lambda config: config["type"])


@pytest.fixture
def gains(monkeypatch):
    monkeypatch.setattr(precision, "gains_from_eight_bits", lambda q, v: True)


def layers(config):
    """The variant in `auto`, in 8 bits and in the inputs' dtype."""
    return (vidattn.build(config | {"precision": name}) for name in ("auto", "8bit", None))


def tensors(device="cpu", dtype=torch.float32):
    return oracle.inputs(device, 400, heads=1, dtype=dtype)


@each_variant
def test_a_cpu_keeps_the_inputs_dtype(config):
    (auto, _, plain), inputs = layers(config), tensors(dtype=torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(auto(*inputs), plain(*inputs))


@each_variant
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_eight_bits_run_just_where_no_gradient_is_needed(config, mode, gains):
    (auto, eight, plain), (q, k, v) = layers(config), tensors()
    with mode():
        assert torch.equal(auto(q, k, v), eight(q, k, v)) and not torch.equal(auto(q, k, v), plain(q, k, v))
    found, wanted = (oracle.results(layer, (q, k, v)) for layer in (auto, plain))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@each_variant
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def test_both_passes_of_any_checkpoint_keep_the_inputs_dtype(config, compiled, gains):
    (auto, eight, plain), (q, k, v) = layers(config), tensors()

    def block(layer, q, gain):
        return (layer(q, k, v) * gain).square()  # With a frozen q, only the gain's gradient reads the result again.

    def results(run, trains_q):
        leaves = [q.clone().requires_grad_(trains_q), torch.tensor(2.0, requires_grad=True)]
        (out := run(*leaves)).sum().backward()
        return out, *(x.grad for x in leaves)

    torch.compiler.reset()
    ours = functools.partial(torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block, auto)
    with torch.no_grad():  # This graph then serves the first pass of a reentrant checkpoint too.
        assert torch.equal(ours(q.clone().requires_grad_(), torch.tensor(2.0, requires_grad=True)), block(eight, q, 2))
    for trains_q in (True, False):
        wanted = results(functools.partial(block, plain), trains_q)
        for reentrant in (True, False):
            found = results(functools.partial(checkpoint, ours, use_reentrant=reentrant), trains_q)
            torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("keys", [{}, {"reuse": 2}], ids=["plain", "stateful"])
def test_a_traced_op_turns_automatic_eight_bits_off_in_a_checkpoint(keys, gains):
    (auto, eight, plain), inputs = layers({"type": "cluster", **keys}), tensors()
    torch.compiler.reset()
    compiled = torch.compile(auto, fullgraph=True, backend="eager")
    with torch.no_grad():
        for _ in range(2):  # With `reuse`, the next call then orders the tokens anew.
            assert torch.equal(compiled(*inputs), eight(*inputs))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # as a checkpoint sets them
            assert torch.equal(compiled(*inputs), plain(*inputs))


@pytest.mark.parametrize("config", [{"chunk": [2, 2, 4]}, {"normalizer": "softpick"}])
@pytest.mark.filterwarnings("ignore:softpick gives")
def test_auto_leaves_what_eight_bits_cannot_run(config, gains):
    auto, plain = (vidattn.build({"type": "bsa", "precision": name, **config}) for name in ("auto", None))
    assert torch.equal(auto(*tensors()), plain(*tensors()))


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "expected"),
    [
        ((9, 0), torch.bfloat16, 128, True),
        ((9, 0), torch.float16, 64, True),
        ((9, 0), torch.float32, 128, False),
        ((9, 0), torch.bfloat16, 32, False),
        ((9, 0), torch.bfloat16, 256, False),
        ((8, 0), torch.bfloat16, 128, True),
        ((8, 6), torch.float16, 64, True),
        ((8, 9), torch.bfloat16, 128, True),
        ((8, 9), torch.bfloat16, 96, False),
        ((8, 6), torch.float32, 128, False),
        ((7, 5), torch.float16, 128, False),
        ((10, 0), torch.bfloat16, 128, False),
        ((12, 0), torch.bfloat16, 128, True),
        ((12, 1), torch.float16, 64, True),
    ],
)
def test_which_gpus_and_heads_are_taken_to_gain(capability, dtype, size, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", None)
    x = SimpleNamespace(is_cuda=True, device="cuda", dtype=dtype, shape=(1, 9, 1, size))
    assert precision.gains_from_eight_bits(x, x) == expected


@pytest.mark.parametrize(("capability", "sizes"), [((8, 9), {64, 128}), ((9, 0), {64, 96, 128}), ((11, 0), set())])
def test_compiled_code_reads_the_table_of_gpus(capability, sizes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", None)

    def gains(x):
        return x + 1 if capabilities.architecture_of(x.device).auto_eight_bits(len(x), len(x)) else x - 1

    torch.compiler.reset()
    compiled = torch.compile(gains, fullgraph=True, dynamic=True, backend="eager")
    assert {size for size in (32, 64, 96, 128, 256) if compiled(torch.zeros(size))[0] > 0} == sizes


@pytest.mark.gpu
@each_variant
def test_this_gpu_runs_eight_bits_if_it_is_hopper(config):
    with vidattn.record() as calls:
        next(layers(config))(*tensors("cuda", torch.bfloat16))
    assert any(call.kernel == "hopper-8bit" for call in calls) == (torch.cuda.get_device_capability() == (9, 0))


def test_dense_steps_of_a_model_round_in_inference_and_train_as_stock(gains):
    model, inputs = tiny_models.wan()
    model.cpu()
    inputs = {name: x.cpu() if torch.is_tensor(x) else x for name, x in inputs.items()}
    stock = model(**inputs)[0]
    vidattn.apply(model, {"type": "dense", "precision": "auto"})
    assert torch.equal(model(**inputs)[0], stock)
    with torch.no_grad():
        assert 0 < (model(**inputs)[0] - stock).norm() / stock.norm() < 0.05
