"""The custom ops among PyTorch's machinery: strides, compilation, graphs, autocast and memory."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vidattn
from tests.helpers import oracle
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs, results
from vidattn import Grid
from vidattn.core.settings import override

SPARSE = {
    "bsa": vidattn.build({"type": "bsa", "sparsity": 0.6, "chunk": [4, 4, 4]}),
    "topk": vidattn.build({"type": "topk", "top_k": 2, "chunk": [4, 4, 4]}),
    "cluster": vidattn.build({"type": "cluster", "sparsity": 0.6, "block": 64}),
}
CALLS = {"dense": vidattn.attention} | {name: partial(x, grid=Grid(4, 5, 7, start=3)) for name, x in SPARSE.items()}
DEFAULTS = {"dense": vidattn.attention} | {name: vidattn.build({"type": name}) for name in SPARSE}
EXTRAS = [vidattn.build({"type": "cluster", **more}) for more in ({"correction": True}, {"precision": "8bit"})]
OTHERS = {
    "correction": {"type": "cluster", "sparsity": 0.6, "block": 64, "correction": True},
    "bound": {"type": "cluster", "max_error": 0.4, "block": 64},
    "fill": {"type": "bsa", "sparsity": 0.6, "chunk": [4, 4, 4], "fill": "centroids"},
    "tile": {"type": "tile", "window": [1, 1, 1], "chunk": [4, 4, 4]},
    "radial": {"type": "radial", "band": 0.2, "chunk": [4, 4, 4]},
}
EVERY_OP = CALLS | {name: partial(vidattn.build(x), grid=Grid(4, 5, 7, start=3)) for name, x in OTHERS.items()}
PATTERN = vidattn.BlockPattern.from_mask(torch.eye(3, dtype=torch.bool, device=ANYWHERE)[None, None], 64)
EVERY_OP["pattern"] = partial(vidattn.attention, pattern=PATTERN)
EVERY_OP["masked"] = partial(vidattn.attention, key_mask=torch.arange(150, device=ANYWHERE)[None] % 3 > 0)
each_layer = pytest.mark.parametrize("layer", SPARSE.values(), ids=SPARSE)
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
each_default = pytest.mark.parametrize("call", DEFAULTS.values(), ids=DEFAULTS)


def offset_by_one(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


LAYOUTS = {
    "unbind": lambda *x: torch.stack(x, 2).unbind(2),
    "heads first": lambda *x: [t.transpose(1, 2).contiguous().transpose(1, 2) for t in x],
    "every second": lambda *x: [t.repeat_interleave(2, 3)[..., ::2] for t in x],
    "offset": lambda *x: map(offset_by_one, x),
}


def assert_same(found, expected):
    for got, want in zip(found, expected, strict=True):
        torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-3)


@each_call
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides(device, call, layout):
    tensors = inputs(device, 150)
    assert_same(results(lambda *x: call(*layout(*x)), tensors), results(call, tensors))


@each_call
def test_expanded_gradient(device, call):
    leaves = [x.requires_grad_() for x in inputs(device, 150)]
    out = call(*leaves)
    expected = torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
    assert_same(torch.autograd.grad(out.sum(), leaves), expected)


@each_default
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_beyond_32_bits(kernel_device, call, dim):
    tensors = inputs(kernel_device, 3, batch=3 if dim == 0 else 1, heads=3 if dim == 2 else 1)
    strides = [2**30 if i == dim else stride for i, stride in enumerate(tensors[0].stride())]
    # A wrapped offset lands in the first half, so it gives wrong numbers and no crash. Untouched pages cost nothing.
    storage = torch.empty(2**32 + 2**13, dtype=torch.half, device=kernel_device)
    spread = [storage.as_strided(x.shape, strides, 2**31 + 2048 * i).copy_(x) for i, x in enumerate(tensors)]
    assert_same(results(call, spread), results(call, tensors))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "vidattn":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("call", EVERY_OP.values(), ids=EVERY_OP)
def test_a_call_is_one_op_each_way_and_passes_opcheck(call):
    with Recorder() as recorder:
        results(call, inputs(ANYWHERE, 150, heads=4, key_heads=2))
    (op, args), (backward_op, backward_args) = recorder.calls
    assert backward_op.name() == f"{op.name()}_backward"
    args, backward_args = (
        [x.detach() if isinstance(x, torch.Tensor) else x for x in own] for own in (args, backward_args)
    )
    args[0].requires_grad_()
    torch.library.opcheck(op, args)
    torch.library.opcheck(backward_op, backward_args)


@pytest.mark.slow
@each_layer
@pytest.mark.parametrize("dynamic", [None, True])
def test_fullgraph_at_several_lengths(layer, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager" if dynamic else "inductor")
    for index, grid in enumerate([(5, 6, 7), (6, 9, 10), (7, 11, 5)]):
        tensors = inputs(ANYWHERE, Grid(*grid).tokens + 7)
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_same(results(partial(compiled, grid=grid), tensors), results(partial(layer, grid=grid), tensors))


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_the_correction_compiles_whole_with_a_mask(training):
    torch.compiler.reset()
    layer = vidattn.build(OTHERS["correction"])
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, grid in enumerate([(5, 6, 7), (6, 9, 10), (7, 11, 5)]):
        tensors = [x.requires_grad_(training) for x in inputs(ANYWHERE, Grid(*grid).tokens + 7)]
        options = {"grid": grid, "key_mask": torch.arange(tensors[0].shape[1], device=ANYWHERE)[None] % 5 > 0}
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_same([compiled(*tensors, **options)], [layer(*tensors, **options)])


@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: torch.empty(3),
        lambda x: torch.empty_like(x),
        lambda x: torch.empty_strided((3,), (1,)),
        lambda x: x.new_empty(3),
    ],
)
def test_the_poison_reaches_every_way_to_allocate(poison, allocate):
    assert allocate(torch.zeros(3)).isnan().all()


def test_the_poison_shows_an_output_that_no_kernel_wrote(poison, monkeypatch):
    monkeypatch.setattr("vidattn.backends.eager.forward", lambda *arguments: "none")
    assert vidattn.attention(*inputs("cpu", 20)).isnan().all()


@each_call
def test_meta_tensors(call):
    assert call(*inputs("meta", 150)).shape == (1, 150, 2, 64)


@pytest.mark.parametrize("name", ["bsa", "fill", "topk", "cluster"])
def test_saved_tensors_may_come_back_with_other_strides(device, name):
    def reverse_strides(x):
        dims = [*range(x.ndim)][::-1]
        return x.permute(dims).contiguous().permute(dims)

    tensors = inputs(device, 150, size=16)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, reverse_strides):
        found = results(EVERY_OP[name], tensors)
    assert_same(found, results(EVERY_OP[name], tensors))


@pytest.mark.parametrize("name", [*CALLS, *OTHERS])
def test_a_mask_may_be_from_inference_mode_or_be_refilled(name):
    tensors, key_mask = inputs(ANYWHERE, 150), torch.arange(150, device=ANYWHERE)[None] % 3 > 0
    expected = results(partial(EVERY_OP[name], key_mask=key_mask), tensors)
    with torch.inference_mode():
        frozen = key_mask.clone()

    def refilling(q, k, v):
        k, v = k.clone(), v.clone()
        out = EVERY_OP[name](q, k, v, key_mask=key_mask)
        with torch.no_grad():
            for x in (key_mask, k, v):
                x.zero_()
        return out

    for call in (partial(EVERY_OP[name], key_mask=frozen), refilling):
        assert_same(results(call, tensors), expected)


def test_topk_s_result_with_context_may_be_edited_in_place():
    call, tensors = CALLS["topk"], inputs(ANYWHERE, 150)
    assert_same(results(lambda *x: call(*x).mul_(2), tensors), results(lambda *x: 2 * call(*x), tensors))


def test_the_correction_trains_under_vmap():
    call, tensors = EVERY_OP["correction"], inputs("cpu", 150, dtype=torch.float32)
    assert_same(results(lambda *x: torch.vmap(call)(*(t[None] for t in x))[0], tensors), results(call, tensors))


@pytest.mark.parametrize("name", [*CALLS, *OTHERS])
def test_a_default_dtype_of_float64(name):
    tensors = inputs(ANYWHERE, 150)
    torch.set_default_dtype(torch.float64)
    try:
        found = EVERY_OP[name](*tensors)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same([found], [EVERY_OP[name](*tensors)])


@each_call
def test_autocast(call):
    q, k, v = inputs(ANYWHERE, 150, dtype=torch.bfloat16)
    with torch.autocast(ANYWHERE, torch.bfloat16):
        out = call(q.float(), k.float(), v)
    assert torch.equal(out, call(q, k, v))


@each_call
def test_training_after_inference_mode(call):
    tensors = inputs(ANYWHERE, 157)
    with torch.inference_mode():
        out = call(*tensors)
    assert torch.equal(results(call, tensors)[0], out)


@each_call
def test_a_second_derivative_is_refused(call):
    q, k, v = (x.requires_grad_() for x in inputs("cpu", 150))
    (grad,) = torch.autograd.grad(call(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiated only once"):
        grad.sum().backward()


@each_call
def test_small_slabs(call):
    tensors = inputs("cpu", 150)
    expected = results(call, tensors)
    with override(table_size=1):
        assert_same(results(call, tensors), expected)


@pytest.mark.slow
@each_default
def test_pytorch_path_holds_no_square_matrix(call):
    def largest_allocation(length):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            results(call, inputs("cpu", length, heads=1, size=16))
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < largest_allocation(8192) <= 2 * largest_allocation(4096)


@pytest.mark.slow
def test_works_without_triton_and_leaves_diffusers_unloaded():
    program = (
        "import sys; sys.modules['triton'] = None; import torch, vidattn; x = torch.ones(1, 300, 1, 8);"
        "assert (vidattn.build({'type': 'bsa'})(x, x, x) == 1).all() and 'diffusers' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer", [*SPARSE.values(), vidattn.build({"type": "bsa", "cdf_threshold": 0.5})], ids=[*SPARSE, "mass"]
)
def test_no_host_sync(layer):
    q, k, v = (x.requires_grad_() for x in inputs("cuda", 1234))
    key_mask = torch.rand(1, 1234, device="cuda") < 0.9
    with no_host_sync():
        layer(q, k, v, grid=(9, 11, 12), key_mask=key_mask).sum().backward()
    assert q.grad.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("call", [*CALLS.values(), *EXTRAS], ids=[*CALLS, "correction", "8bit"])
def test_graph_replay_follows_new_inputs(call):
    tensors = inputs("cuda", 150)
    call(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call(*tensors)
    for x in tensors:
        x.copy_(x.flip(1))
    graph.replay()
    assert torch.equal(out, call(*tensors))


@pytest.mark.gpu
@each_default
def test_more_heads_than_a_launch_grid_is_high(call):
    assert_matches(call, oracle.attention, inputs("cuda", 2, batch=256, heads=256))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPARSE)
def test_results_repeat_bit_for_bit(deterministic, name):
    layer = partial(DEFAULTS[name], grid=(13, 30, 45))
    tensors = inputs("cuda", 13 * 30 * 45 + 226, heads=8, size=128, dtype=torch.bfloat16)
    first = results(layer, tensors)
    for _ in range(3):
        assert all(map(torch.equal, results(layer, tensors), first))
