"""`vsa`, `sla` and `nabla`, against oracles that follow their papers."""

import itertools
import json
import math
import timeit
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import vidattn
from benchmarks import timing
from benchmarks import trained as benchmark
from tests.helpers import oracle
from tests.helpers.blocks_oracle import block_labels, label_means, some_keys, with_nan
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs, results
from vidattn import ConfigError, Grid

DIM = 8
each_name = pytest.mark.parametrize("name", ["vsa", "sla", "nabla"])


def build(name, heads=2, size=16, **keys):
    sizes = {"vsa": dict(dim=DIM, heads=heads, head_dim=size), "sla": dict(head_dim=size), "nabla": {}}
    return vidattn.build({"type": name, **sizes[name], **keys})


class Scores:
    """The logits of all pairs of blocks, [B, H, query blocks, key blocks], and -inf for a block with no key."""

    def __init__(self, q, k, grids, chunks, mask, scale, parts=()):
        (self.query_labels, self.rows), (self.key_labels, self.columns) = (
            block_labels(grid, chunk, x.shape[1], tiled=True)
            for grid, chunk, x in zip(grids, chunks, (q, k), strict=True)
        )
        if parts:
            runs = [torch.arange(length) // math.prod(chunks[0]) for length in parts]
            firsts = itertools.accumulate((int(own[-1]) + 1 for own in runs), initial=self.rows)
            self.query_labels[: sum(parts)] = self.key_labels[: sum(parts)] = torch.cat([*map(torch.add, runs, firsts)])
        key_means, filled = label_means(k.repeat_interleave(q.shape[2] // k.shape[2], 2), self.key_labels, mask)
        logits = label_means(q, self.query_labels)[0] @ key_means.mT * scale
        self.logits, self.mask = logits.masked_fill(~filled[:, None, None], -math.inf), mask
        self.video = self.logits[..., : self.rows, : self.columns].detach()

    def best(self, count):
        return self.video.argsort(descending=True, stable=True).argsort() < count

    def allowed(self, video):
        keep = torch.ones_like(self.logits, dtype=torch.bool)
        keep[..., : self.rows, : self.columns] = video
        return keep[:, :, self.query_labels][..., self.key_labels] & self.mask[:, None, None]


def vsa_oracle(q, k, grids, mask, scale, sparsity=0.8, chunk=(4, 4, 4), parts=()):
    chosen = Scores(q.double(), k.double(), grids, (chunk, chunk), mask, scale, parts)
    allowed = chosen.allowed(chosen.best(max(1, math.ceil((1 - sparsity) * chosen.columns))))

    def attend(q, k, v, x, weight, bias):
        scores = Scores(q, k, grids, (chunk, chunk), mask, scale, parts)
        values = label_means(v.repeat_interleave(q.shape[2] // v.shape[2], 2), scores.key_labels, mask)[0]
        weights = scores.logits.clamp(min=torch.finfo(q.dtype).min).softmax(3)
        coarse = (weights @ values)[:, :, scores.query_labels].transpose(1, 2)
        return oracle.attention(q, k, v, allowed, scale=scale) + (x @ weight.T + bias).view_as(coarse) * coarse

    return attend


def sla_oracle(q, k, grids, mask, scale, sparsity=0.9, block=128, key_block=64):
    rows = [grid and Grid(1, 1, grid.tokens, grid.start) for grid in grids]
    chosen = Scores(q.double(), k.double(), rows, ((1, 1, block), (1, 1, key_block)), mask, scale)
    allowed = chosen.allowed(chosen.best(max(1, int(round(1 - sparsity, 9) * chosen.columns))))

    def attend(q, k, v, weight, bias):
        keys, values = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        weights = torch.einsum("bqhd,bkhd->bhqk", q.softmax(3), keys.softmax(3)) * mask[:, None, None]
        linear = torch.einsum("bhqk,bkhd->bqhd", weights / (weights.sum(3, keepdim=True) + 1e-5), values)
        return oracle.attention(q, k, v, allowed, scale=scale) + linear @ weight.T + bias

    return attend


def nabla_oracle(q, k, grids, mask, scale, cdf_threshold=0.9, window=(11, 3, 3), chunk=(1, 8, 8)):
    """The grids may differ in their frames, by whole tiles."""
    chosen = Scores(q.double(), k.double(), grids, (chunk, chunk), mask, scale)
    shares = chosen.video.softmax(3)
    better = (shares[..., None, :] * (shares[..., None, :] > shares[..., None])).sum(4)
    queries, keys = (
        torch.tensor(list(itertools.product(*(range(-(-n // c)) for n, c in zip(grid, chunk, strict=False)))))
        for grid in grids
    )
    queries[:, 0] += (grids[1].frames - grids[0].frames) // chunk[0]
    near = ((queries[:, None] - keys).abs() <= torch.tensor(window) // 2).all(2).to(q.device)
    return partial(oracle.attention, allowed=chosen.allowed((better <= cdf_threshold) | near), scale=scale)


ORACLES = {"vsa": vsa_oracle, "sla": sla_oracle, "nabla": nabla_oracle}
SMALL = {
    "vsa": dict(sparsity=0.7, chunk=(2, 2, 4)),
    "sla": dict(sparsity=0.6, block=32, key_block=16),
    "nabla": dict(cdf_threshold=0.4, window=(3, 1, 2), chunk=(2, 4, 2)),
}
LARGE = {"vsa": dict(sparsity=0.5), "sla": dict(sparsity=0.5), "nabla": dict(cdf_threshold=0.4, window=(1, 1, 1))}


def as_function(layer, q, **call):
    """Returns the layer as a function of q, k, v, any input and its parameters, and random values for the last two."""
    shapes = {name: x.shape for name, x in layer.named_parameters()}
    gated, generator = hasattr(layer, "to_gate_compress"), torch.Generator().manual_seed(5)
    more = [(*q.shape[:2], DIM)] * gated + list(shapes.values())

    def function(q, k, v, *more):
        hidden = {"hidden_states": more[0]} if gated else {}
        return functional_call(layer, dict(zip(shapes, more[gated:], strict=True)), (q, k, v), call | hidden)

    return function, [torch.randn(shape, generator=generator).to(q) / 2 for shape in more]


def case(name, keys, device, grids, lengths, masked=True, scale=None, precision=None, **sizes):
    """Returns the variant, its oracle, and their arguments. Blocks differ in their means, as those of a video do."""
    q, k, v = inputs(device, *lengths, **dict(heads=2, key_heads=1, size=16) | sizes)
    q, k = (x + torch.sin(torch.arange(x.shape[1], device=device) / 9)[:, None, None].to(x) / 2 for x in (q, k))
    mask = some_keys(len(q), k.shape[1], device) if masked else torch.ones_like(k[:, :, 0, 0], dtype=torch.bool)
    layer = build(name, q.shape[2], v.shape[3], precision=precision, **keys)
    call = dict(grid=grids[0], key_grid=grids[1], key_mask=mask if masked else None, scale=scale)
    function, more = as_function(layer, q, **call)
    reference = ORACLES[name](q, k, grids, mask, scale or q.shape[3] ** -0.5, **keys)
    return with_nan(function, mask), reference, [q, k, v, *more]


@each_name
def test_the_published_blocks_equal_the_oracle(device, name):
    grid = Grid(1, 9, 15, start=3) if name == "nabla" else Grid(5, 7, 4, start=3)
    assert_matches(*case(name, LARGE[name], device, (grid, grid), (grid.tokens + 7,), heads=1, size=64))


def test_vsa_starts_a_tile_at_each_part_of_the_context(device):
    grid, parts = Grid(3, 4, 5, start=45), (5, 33, 7)
    (q, k, v), mask = inputs(device, 105, heads=2, key_heads=1, size=16), some_keys(2, 105, device)
    mask, layer = mask[: len(q)], build("vsa", **SMALL["vsa"], split_context=True)
    function, more = as_function(layer, q, grid=grid, key_mask=mask, context_parts=parts)
    reference = vsa_oracle(q, k, (grid, grid), mask, 16**-0.5, **SMALL["vsa"], parts=parts)
    assert_matches(with_nan(function, mask), reference, [q, k, v, *more])
    with pytest.raises(ValueError, match=r"context_parts .* must add up"):
        as_function(layer, q, grid=grid, context_parts=(5, 33))[0](q, k, v, *more)


@pytest.mark.slow
@each_name
@settings(max_examples=15)
@given(
    sizes=st.tuples(*[st.integers(1, 7)] * 3),
    context=st.tuples(*[st.sampled_from([0, 3, 21])] * 2),
    earlier=st.sampled_from([0, 2]),
    masked=st.booleans(),
    scale=st.sampled_from([None, 0.6]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_any_grid(name, sizes, context, earlier, masked, scale, dtype):
    grids = Grid(*sizes, context[0]), Grid(sizes[0] + earlier, *sizes[1:], context[1])
    lengths = [grid.tokens + sum(context) for grid in grids]
    shapes = dict(batch=2, heads=4, key_heads=2, value_size=8, dtype=dtype)
    assert_matches(*case(name, SMALL[name], ANYWHERE, grids, lengths, masked, scale, **shapes))


@pytest.mark.parametrize("name", ["vsa", "nabla"])
def test_a_negative_scale_keeps_the_blocks_with_the_highest_logits(name):
    grid = Grid(4, 6, 7, start=3)
    assert_matches(*case(name, SMALL[name], ANYWHERE, (grid, grid), (grid.tokens + 7,), scale=-0.6))


@pytest.mark.parametrize("scale", [-0.6, 0, torch.tensor(-1.0)], ids=str)
def test_sla_refuses_a_scale_that_is_not_positive(scale):
    with pytest.raises(ValueError, match="sla needs a scale above 0"):
        build("sla").to(ANYWHERE)(*inputs(ANYWHERE, 150, size=16), scale=scale)


def test_sla_without_its_linear_branch_is_its_sparse_attention_and_has_no_weights():
    grid, (q, k, v) = Grid(4, 6, 7, start=3), inputs(ANYWHERE, 175, size=16)
    layer = vidattn.build({"type": "sla", "linear": False, **SMALL["sla"]})
    whole = sla_oracle(q, k, (grid, grid), torch.ones_like(k[:, :, 0, 0], dtype=torch.bool), 0.25, **SMALL["sla"])
    sparse = lambda q, k, v: whole(q, k, v, q.new_zeros(16, 16), q.new_zeros(16))  # noqa: E731
    assert_matches(partial(layer, grid=grid), sparse, [q, k, v])
    assert not layer.state_dict()


@each_name
def test_no_grid_is_one_row(name):
    tensors = inputs(ANYWHERE, 150, size=16)
    function, more = as_function(build(name, **SMALL[name]), tensors[0])
    row = {"vsa": dict(chunk=(1, 1, 16)), "sla": {}, "nabla": dict(chunk=(1, 1, 16), window=(1, 1, 6))}[name]
    on_row, _ = as_function(build(name, **SMALL[name] | row), tensors[0], grid=(1, 1, 150))
    assert torch.equal(function(*tensors, *more), on_row(*tensors, *more))


@pytest.mark.parametrize("dominant", [False, True])
def test_nabla_keeps_the_tile_that_crosses_the_threshold(dominant):
    shares = torch.tensor([0.7, 0.15, 0.1, 0.05] if dominant else [0.4, 0.3, 0.2, 0.1], device=ANYWHERE)
    k = shares.log().repeat_interleave(16)[None, :, None, None]
    layer, v = build("nabla", cdf_threshold=0.5, window=(1, 1, 1), chunk=(1, 4, 4)), torch.eye(64).to(k)[None, :, None]
    used = layer(torch.ones_like(k), k, v, grid=(4, 4, 4))[0, -1, 0, ::16] != 0
    assert used.tolist() == [True, not dominant, False, True]


def test_nablas_window_stretches_to_larger_pictures():
    q, k = torch.ones(1, 32, 1, 1, device=ANYWHERE), -torch.arange(64.0, device=ANYWHERE).view(1, 64, 1, 1)
    layer, v = build("nabla", cdf_threshold=0, window=(1, 1, 1), chunk=(1, 1, 16)), torch.eye(64).to(k)[None, :, None]
    used = layer(q, k / 16, v, grid=(1, 2, 16), key_grid=(1, 4, 16))[0, ::16, 0, ::16] != 0
    assert used.tolist() == [[True, False, False, False], [True, False, True, False]]


@each_name
def test_eight_bits(name):
    grid = Grid(5, 9, 10, start=3)
    function, reference, tensors = case(name, LARGE[name], ANYWHERE, (grid, grid), (460,), precision="8bit", size=64)
    exact = reference(*(x.double() for x in tensors))
    sparse = reference(*(x.double() * (index < 3) for index, x in enumerate(tensors)))
    assert 0.005 < (function(*tensors) - exact).norm() / sparse.norm() < 0.06
    with pytest.raises(ValueError, match="8bit is for inference"):
        results(function, tensors)


@each_name
def test_auto_takes_eight_bits_only_outside_training(monkeypatch, name):
    monkeypatch.setattr("vidattn.core.precision.gains_from_eight_bits", lambda *_: True)
    grid = Grid(2, 9, 10)
    (auto, _, tensors), (eight, *_), (plain, *_) = (
        case(name, LARGE[name], "cpu", (grid, grid), (180,), precision=kind) for kind in ("auto", "8bit", None)
    )
    assert torch.equal(auto(*tensors), eight(*tensors)) and not torch.equal(auto(*tensors), plain(*tensors))
    assert all(map(torch.equal, results(auto, tensors), results(plain, tensors)))
    leaves = [x.requires_grad_() for x in tensors]
    assert torch.equal(checkpoint(auto, *leaves, use_reentrant=True), plain(*leaves))


@pytest.mark.parametrize(("name", "layer"), [("vsa", "to_gate_compress"), ("sla", "proj_l")])
def test_parameters_start_at_zero_and_draw_no_random_numbers(name, layer):
    before = torch.get_rng_state()
    weights = build(name).state_dict()
    assert list(weights) == [f"{layer}.weight", f"{layer}.bias"] and not any(x.any() for x in weights.values())
    assert torch.equal(torch.get_rng_state(), before)
    assert list(build("vsa", bias=False).state_dict()) == ["to_gate_compress.weight"]


def test_given_the_video_alone_the_gate_of_the_context_is_zero():
    tensors, layer = inputs(ANYWHERE, 100, size=16), build("vsa", bias=False, **SMALL["vsa"]).to(ANYWHERE)
    torch.nn.init.constant_(layer.to_gate_compress.weight, 0.5)
    x = torch.zeros(1, 100, DIM, device=ANYWHERE)
    x[:, 7:97] = tensors[0][:, 7:97, 0, :DIM]
    whole, video, closed = (layer(*tensors, hidden_states=y, grid=Grid(3, 5, 6, 7)) for y in (x, x[:, 7:97], x * 0))
    torch.testing.assert_close(video, whole)
    assert (whole - closed).abs().max() > 0.1


def test_slas_sums_do_not_overflow_fp16():
    q, k, v = inputs(ANYWHERE, 16, 2000, size=16)
    layer = build("sla").to(q)
    torch.nn.init.eye_(layer.proj_l.weight)
    torch.testing.assert_close(layer(q, k, torch.full_like(v, 1000)), torch.full_like(q, 2000))


@each_name
def test_autocast_chooses_as_16_bits_do(name):
    grid = Grid(4, 6, 7)
    function, _, tensors = case(name, SMALL[name], ANYWHERE, (grid, grid), (170,), dtype=torch.bfloat16)
    with torch.autocast(ANYWHERE, torch.bfloat16):
        out = function(*(x.float() for x in tensors))
    assert torch.equal(out, function(*tensors))


@each_name
def test_no_keys_give_zero(name):
    tensors = inputs(ANYWHERE, 5, 0, size=16)
    function, more = as_function(build(name), tensors[0])
    assert not function(*tensors, *more).any()


@pytest.mark.slow
@each_name
def test_compiles_whole(name):
    torch.compiler.reset()
    layer = build(name, **SMALL[name]).to(ANYWHERE)
    for parameter in layer.parameters():
        torch.nn.init.constant_(parameter, 0.1)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    tensors = inputs(ANYWHERE, 101, key_heads=1, size=16, dtype=torch.float32)
    call = dict(grid=Grid(3, 5, 6, 4), key_mask=some_keys(1, 101, ANYWHERE))
    call |= {"hidden_states": tensors[0][:, 4:94, 0, :DIM]} if name == "vsa" else {}
    torch.testing.assert_close(results(partial(compiled, **call), tensors), results(partial(layer, **call), tensors))


@pytest.mark.gpu
@each_name
def test_a_large_grid_with_no_host_sync(name):
    grid = Grid(9, 18, 22, start=5)
    function, reference, tensors = case(name, {}, "cuda", (grid, grid), (grid.tokens + 77,), size=128)
    with no_host_sync():
        function(*tensors)
    assert_matches(function, reference, tensors)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "vsa", "dim": 8, "heads": 2}, "'head_dim' is missing"),
        ({"type": "vsa", "dim": 0, "heads": 2, "head_dim": 16}, "dim must be at least 1"),
        ({"type": "vsa", "dim": 8, "heads": 2, "head_dim": 16, "sparsity": 80}, "sparsity must be a share"),
        ({"type": "sla"}, "head_dim is missing"),
        ({"type": "sla", "head_dim": 16, "key_block": 48}, "key_block must be 16, 32"),
        ({"type": "sla", "head_dim": 16, "block": 32, "precision": "8bit"}, "at least 64"),
        ({"type": "nabla", "window": [3, 0, 3]}, "window must be at least 1"),
        ({"type": "nabla", "cdf_threshold": 1.5}, "cdf_threshold must be a share"),
    ],
)
def test_wrong_keys_are_named(config, message):
    with pytest.raises(ConfigError, match=message):
        vidattn.build(config)


def test_wrong_tensors_are_named():
    tensors, x = inputs("cpu", 20, size=16), torch.zeros(1, 20, DIM)
    with pytest.raises(TypeError, match="hidden_states"):
        build("vsa")(*tensors)
    with pytest.raises(ValueError, match=r"hidden_states must have the shape .* \[1, 20, 8\]"):
        build("vsa")(*tensors, hidden_states=x[:, :19], grid=(2, 3, 3))
    with pytest.raises(ValueError, match="vsa was built with heads 4 and head_dim 8"):
        build("vsa", heads=4, size=8)(*tensors, hidden_states=x)
    with pytest.raises(ValueError, match="sla was built with head_dim 8"):
        build("sla", size=8)(*tensors)


def test_the_benchmark_runs_at_toy_size(tmp_path, monkeypatch):
    """Only the GPU's clock, memory and cuDNN are replaced. The publishers' code needs a GPU."""
    monkeypatch.setattr(timing, "RESULTS", tmp_path)
    monkeypatch.setattr(timing, "milliseconds", lambda call: 1000 * timeit.timeit(call, number=1))
    monkeypatch.setattr(timing, "random_inputs", lambda n, heads, size: inputs(ANYWHERE, n, heads=heads, size=size))
    monkeypatch.setattr(timing, "sdpa", oracle.attention)
    monkeypatch.setattr(benchmark, "publishers_calls", lambda *_: {})
    monkeypatch.setattr(benchmark, "kandinsky", lambda *_: oracle.attention)
    for name in ("WAN", "KANDINSKY"):
        monkeypatch.setattr(benchmark, name, (Grid(2, 8, 8 if name == "WAN" else 16), 1, 16))
    benchmark.at_wan_size()
    benchmark.at_kandinsky_size()
    rows = json.loads((tmp_path / "trained.json").read_text())
    wan, kandinsky = ["cuDNN", "bsa", "bsa from the tools", "vsa", "sla"], ["cuDNN", "nabla", "Kandinsky's nabla"]
    assert [name.partition(": ")[2] for name in rows] == wan + kandinsky
    assert all(row["forward ms"] > 0 and row["backward ms"] > 0 for row in rows.values())
