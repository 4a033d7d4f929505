"""`vidattn.record`: which kernel ran, and what share of the blocks it kept."""

import gc
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import vidattn
from tests.helpers import oracle, tiny_pipelines
from tests.helpers.host_sync import no_host_sync
from vidattn.backends.triton import gpu
from vidattn.core.settings import override
from vidattn.recording import Call, passes, state

pytestmark = pytest.mark.filterwarnings("ignore:softpick gives")

GRID = 4, 4, 8
SMALL = {"chunk": [1, 4, 8]}  # Four blocks.
HALF = {"type": "bsa", "sparsity": 0.5, **SMALL}


def inputs(device="cpu", length=128, heads=1, size=16, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, length, heads, size, generator=generator).to(device, dtype) for _ in range(3)]


def calls_of(config, tensors, grid=GRID):
    with vidattn.record() as calls:
        vidattn.build(config)(*tensors, grid=grid)
    return list(calls)


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        (HALF, 0.5),
        (HALF | {"fill": "centroids"}, 0.5),
        ({"type": "cluster", "sparsity": 0.5, "block": 64}, 0.5),
        ({"type": "topk", "top_k": 3, **SMALL}, 0.75),
        ({"type": "topk", "top_k": 4, "causal": True, **SMALL}, 10 / 16),
        ({"type": "tile", "window": [1, 1, 1], **SMALL}, 0.25),
        ({"type": "radial", "band": 8, **SMALL}, 1),
        ({"type": "softpick"}, 1),
    ],
)
def test_the_share_of_each_variant(config, kept):
    assert calls_of(config, inputs(heads=2)) == [Call("pytorch", 128, kept)]


def test_a_threshold_is_counted_from_the_mask():
    """Two query blocks weigh four key blocks alike, and keep two. The others put all their weight on one."""
    q, k, v = inputs()
    q[:, :64], q[:, 64:], k[:, :32], k[:, 32:] = 0, 4, 4, 0
    with override(table_size=12):
        assert calls_of({"type": "bsa", "cdf_threshold": 0.6, **SMALL}, (q, k, v)) == [Call("pytorch", 128, 6 / 16)]


def test_context_blocks_count_as_kept():
    tensors = inputs(length=140)
    assert [call.kept for call in calls_of(HALF, tensors)] == [(128 * (64 + 12) + 12 * 140) / 140**2]
    video, context = calls_of({"type": "topk", "top_k": 2, **SMALL}, tensors)
    assert (video.kept, video.side) == ((64 + 12) / 140, None)
    assert (context.queries, context.kept, context.side) == (12, 1, "context")


@pytest.mark.parametrize("name", ["bsa", "topk"])
def test_the_share_is_that_of_the_pairs_with_short_blocks_masked_keys_and_grouped_heads(name):
    grid, chunk = vidattn.Grid(3, 5, 7, start=3), (1, 4, 4)
    q, k, v = oracle.inputs("cpu", 115, batch=2, heads=4, key_heads=2, size=16, dtype=torch.float32)
    key_mask, labels = torch.arange(115) % torch.tensor([[5], [3]]) > 0, oracle.chunk_labels(grid, chunk, 115)
    if name == "bsa":
        config, allowed = {"sparsity": 0.5}, oracle.bsa_allowed(q, k, labels, labels, 0.5, key_mask=key_mask)
    else:
        own = torch.arange(115).where(labels >= 0, -1)
        config, allowed = {"top_k": 2}, oracle.topk_allowed(q, k, labels, own, 2, key_mask=key_mask)[:, :, labels >= 0]
    with vidattn.record() as calls, override(table_size=50):
        vidattn.build({"type": name, "chunk": chunk, **config})(q, k, v, grid=grid, key_mask=key_mask)
    assert calls[0].kept == int(allowed.sum()) / int(key_mask[:, None, None].expand_as(allowed).sum())


def test_the_exact_rows_are_labelled():
    with vidattn.record() as calls:
        vidattn.build({"type": "cluster", "sparsity": 0.5, "block": 64, "correction": True})(*inputs())
    assert [(call.variant, call.side) for call in calls] == [("cluster", None), ("cluster", "exact rows")]
    assert [call.error for call in calls] == [None, None] and "\npytorch (exact rows) " in str(calls)


def test_a_pattern_of_ones_own_is_recorded():
    pattern = vidattn.BlockPattern.from_mask(torch.eye(4, dtype=torch.bool)[None, None], 32)
    with vidattn.record() as calls:
        vidattn.attention(*inputs(heads=2), pattern=pattern)
    assert list(calls) == [Call("pytorch", 128, 0.25)]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (HALF | {"chunk": [2, 4, 8]}, "tile"),
        pytest.param(HALF | {"chunk": [2, 4, 8], "precision": "8bit"}, "tile-8bit", marks=pytest.mark.gpu),
        ({"type": "topk", "top_k": 1, "chunk": [2, 4, 8]}, "per-token"),
    ],
)
def test_the_kernels_are_named(kernel_device, config, name):
    name = name.replace("tile", "hopper" if gpu.architecture().wgmma else "triton")
    assert calls_of(config, inputs(kernel_device, size=64, dtype=torch.float16)) == [Call(name, 128, 0.5)]


def test_a_pipeline_prints_as_a_table():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    pipe.to("cpu")
    arguments = {name: x.cpu() if torch.is_tensor(x) else x for name, x in arguments.items()}
    arguments |= dict(height=128, width=128, num_frames=5, guidance_scale=1.0)
    overrides = [{"layers": 1, "attention": HALF | {"sparsity": 0.75}}, {"steps": {"first": 1}, "attention": "dense"}]
    vidattn.apply(pipe, {"attention": HALF, "overrides": overrides})
    with vidattn.record() as calls:
        latents = tiny_pipelines.generate(pipe, arguments)
    assert torch.equal(tiny_pipelines.generate(pipe, arguments), latents)
    assert [call.kept for call in calls] == [1, 1, *[0.5, 0.25] * 3]
    assert str(calls).splitlines() == [
        "Kernel   Calls  Queries  Blocks kept",
        "sdpa     2      128      100.0%",
        "pytorch  6      128      37.5% (25.0% to 50.0%)",
    ]


def test_recordings_nest_and_end_with_an_exception():
    dense, tensors = vidattn.build({"type": "dense"}), inputs()
    with pytest.raises(KeyError), vidattn.record() as outer:
        assert str(outer) == "No attention ran through vidattn."
        dense(*tensors)
        with vidattn.record() as inner:
            dense(*tensors)
        raise KeyError
    dense(*tensors)
    assert (len(outer), len(inner)) == (2, 1)


@pytest.mark.parametrize("error", [False, True])
def test_a_recording_holds_neither_inputs_nor_masks(error):
    tensors, keep = inputs(), torch.ones(1, 1, 4, 4, dtype=torch.bool)
    references = [weakref.ref(x) for x in (*tensors, keep)]
    with vidattn.record(error=error) as calls:
        vidattn.attention(*tensors, pattern=vidattn.BlockPattern.from_mask(keep, 32))
        vidattn.build(HALF)(*tensors, grid=GRID)
    del tensors, keep
    gc.collect()
    assert all(reference() is None for reference in references)
    assert len(calls) == 2


def test_nothing_is_counted_outside_a_recording(monkeypatch):
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.namespace == "aten"
            return op(*args, **kwargs or {})

    monkeypatch.setattr(passes, "_pairs", lambda *_: pytest.fail("counted"))
    monkeypatch.setattr(state, "new_entry", lambda *_: pytest.fail("noted"))
    with vidattn.record(error=True):
        pass
    vidattn.build(HALF)(*inputs(), grid=GRID)
    with Ops():
        vidattn.build({"type": "dense"})(*inputs())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_code_is_recorded_without_a_recompile(backend):
    dense, sparse = vidattn.build({"type": "dense"}), vidattn.build(HALF)
    counter = CompileCounterWithBackend(backend)
    both = torch.compile(lambda q, k, v: sparse(dense(q, k, v), k, v, grid=GRID), backend=counter, fullgraph=True)
    q, k, v = inputs("cuda" if backend == "inductor" else "cpu")
    before = both(q.requires_grad_(), k, v)
    with vidattn.record() as calls:
        out = both(q, k, v)
        out.sum().backward()
    assert torch.equal(out, before) and torch.equal(both(q, k, v), before)
    assert list(calls) == [Call("sdpa", 128, 1), Call("triton" if q.is_cuda else "pytorch", 128, 0.5)]
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_recording_waits_for_nothing_and_leaves_cuda_graphs_alone():
    dense, sparse = vidattn.build({"type": "dense"}), vidattn.build(HALF)
    q, k, v = inputs("cuda")

    def both(q):
        return sparse(dense(q, k, v), k, v, grid=GRID)

    expected, graphed = both(q), torch.compile(both, mode="reduce-overhead", fullgraph=True)
    with vidattn.record() as calls:
        with no_host_sync():
            both(q)
        for _ in range(4):
            torch.testing.assert_close(graphed(q), expected)
    assert [call.kept for call in calls] == [1, 0.5] * 2  # The eager call, and the one before the capture.
