"""The tile and radial variants, on every back end."""

import itertools
import math
from fractions import Fraction
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests.helpers import oracle, passes
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE, assert_matches, chunk_labels, inputs, results
from vidattn import Grid
from vidattn.core.settings import override
from vidattn.ops import blocks, cache

SPARSE = {
    "tile": {"type": "tile", "window": (1, 2, 1), "chunk": (2, 4, 8)},
    "radial": {"type": "radial", "band": 0.5, "chunk": (2, 4, 8)},
}
each_config = pytest.mark.parametrize("config", SPARSE.values(), ids=SPARSE)


def boxes(grid, chunk):
    """For each block and axis, where its tokens begin and end."""
    labels = chunk_labels(grid[:3], chunk, math.prod(grid[:3]))
    places = torch.tensor(list(itertools.product(*map(range, grid[:3]))))
    blocks = [places[labels == block].T.tolist() for block in range(labels.max() + 1)]
    return [[(min(axis), max(axis) + 1) for axis in block] for block in blocks]


def tile_keeps(config, sizes, centre, box):
    for size, chunks, side, place, (low, high) in zip(
        sizes, config["window"], config["chunk"], centre, box, strict=True
    ):
        span = min(chunks * side, size)
        first = min(max(place - Fraction(span, 2), 0), size - span)
        if not (first <= Fraction(low + high, 2) < first + span or low < first + Fraction(span, 2) <= high):
            return False
    return True


def radial_keeps(config, sizes, centre, box):
    frames, rows = (abs(centre[axis] - Fraction(sum(box[axis]), 2)) for axis in (0, 1))
    reach, limit = Fraction(config["band"]) * sizes[1], 2
    while frames >= limit:
        reach, limit = reach / 2, limit * 2
    skipped = round(frames / config["chunk"][0]) % max(1, config["chunk"][1] // reach)
    return box[0][0] == 0 or (not skipped and (rows <= reach or box[1][0] <= centre[1] <= box[1][1]))


def allowed_by(config, grid, key_grid, queries, keys):
    """[Sq, Sk], pair by pair and in exact arithmetic, by the words of docs/patterns.md."""
    keeps, chunk = {"tile": tile_keeps, "radial": radial_keeps}[config["type"]], config["chunk"]
    key_boxes, table = boxes(key_grid, chunk), []
    for box in boxes(grid, chunk):
        frame, row, column = (Fraction(low + high, 2) for low, high in box)
        frame = max(frame + key_grid[0] - grid[0], Fraction(1, 2))
        centre = frame, row * key_grid[1] / grid[1], column * key_grid[2] / grid[2]
        table.append([*(keeps(config, key_grid[:3], centre, other) for other in key_boxes), True])
    table.append([True] * (len(key_boxes) + 1))  # Context has the label -1.
    return torch.tensor(table)[chunk_labels(grid, chunk, queries)][:, chunk_labels(key_grid, chunk, keys)]


def check(config, tensors, grid, key_grid=None, key_mask=None, scale=None):
    q, k, _ = tensors
    allowed = allowed_by(config, grid, key_grid or grid, q.shape[1], k.shape[1]).to(q.device)
    assert not allowed.all()
    allowed = allowed if key_mask is None else allowed & key_mask[:, None, None]
    layer = partial(vidattn.build(config), grid=grid, key_grid=key_grid, key_mask=key_mask, scale=scale)
    assert_matches(layer, partial(oracle.attention, allowed=allowed, scale=scale), tensors)


@pytest.fixture
def seen(monkeypatch):
    """The mask [Sq, Sk] that a config hands to the kernel, which does not run."""

    def find(config, queries, keys=None, device="cpu", **grids):
        q, k, v = inputs(device, queries, keys, heads=1, size=1)
        key_orders, found = [], []

        def spread(layout, key_order):
            slots = (x.flatten().cpu() for x in (layout.query_order, key_order))
            rows, columns = (x.argsort()[(x < 0).sum() :] // layout.key_block for x in slots)
            found.append(layout.keep[0, 0].cpu()[rows][:, columns])
            assert layout.max_pairs == (layout.keep.sum() if key_orders[1] == "triton" else layout.keep.numel())

        cache.clear()
        with monkeypatch.context() as patch:
            patch.setattr(
                blocks,
                "permute",
                lambda plan, _, __, orders, ___: key_orders.extend((orders.keys, plan.target.backend)),
            )
            patch.setattr(blocks, "forward", lambda plan, *rest: plan.call(spread, rest[3], key_orders[0]))
            vidattn.build(config)(q, k, v, **grids)
        cache.clear()
        return found[0]

    return find


@each_config
def test_context_a_mask_and_grouped_heads(device, config):
    key_mask = torch.rand(2, 180, generator=torch.Generator().manual_seed(4)) < 0.8
    key_mask[1, 5:130] = False
    tensors = inputs(device, 180, batch=2, key_heads=1, size=16)
    check(config, tensors, Grid(7, 5, 5, start=2), key_mask=key_mask.to(device))


@each_config
def test_keys_with_their_own_grid(device, config):
    check(config, inputs(device, 3 * 4 * 7, 9 * 8 * 4, heads=1, size=16), (3, 4, 7), (9, 8, 4), scale=-0.3)


@pytest.mark.parametrize("window", [(3, 3, 3), (1, 2, 4), (2, 9, 1)])
def test_tile_is_a_box_of_chunks_on_a_grid_that_divides(seen, window):
    counts, chunk, axes = (5, 4, 5), (2, 2, 4), []
    for count, side, chunks in zip(counts, chunk, window, strict=True):
        own = torch.arange(count * side) // side
        first = (own - chunks // 2).clamp(max=count - chunks).clamp(min=0)[:, None]
        axes.append((first <= own) & (own < first + chunks))
    box = torch.kron(torch.kron(axes[0], axes[1]), axes[2])
    assert torch.equal(seen({"type": "tile", "window": window, "chunk": chunk}, 1600, grid=(10, 8, 20)), box)


@pytest.mark.parametrize("grid", [(21, 30, 52), (21, 45, 80), (13, 30, 45), (33, 45, 80), (5, 30, 52), (1, 30, 52)])
def test_tile_keeps_about_the_box_on_grids_that_do_not_divide(grid, monkeypatch):
    masks = []
    monkeypatch.setattr(blocks, "forward", lambda plan, *rest: plan.call(masks.append, rest[3].keep))
    vidattn.build({"type": "tile"})(*inputs(ANYWHERE, math.prod(grid), heads=1, size=1), grid=grid)
    (keep,) = masks
    share = math.prod(min(1, side / size) for side, size in zip((12, 12, 24), grid, strict=True))
    assert keep.float().mean().item() == pytest.approx(share, rel=0.1)
    assert keep[0, 0].diagonal().all()


def test_radial_halves_its_band_and_then_skips_frames(seen):
    allowed = seen({"type": "radial", "band": 0.25, "chunk": (1, 1, 16)}, 18 * 256, grid=(18, 16, 16))
    rows = allowed.view(18, 16, 16, 18, 16, 16)[17, 8, 0, :, :, 0].flip(0)
    assert rows.sum(1).tolist() == [9, 9, 5, 5, 3, 3, 3, 3, 1, 0, 1, 0, 1, 0, 1, 0, 1, 16]
    assert rows[2].nonzero().flatten().tolist() == [6, 7, 8, 9, 10]
    assert allowed[:, :256].all()


@pytest.mark.parametrize("key_grid", [None, (1, 1, 185)])
def test_without_a_grid_blocks_are_runs(seen, key_grid):
    def runs(**config):
        allowed = seen({"chunk": (2, 2, 4), **config}, 150, 185, key_grid=key_grid)
        assert torch.equal(allowed, allowed[::16, ::16][torch.arange(150) // 16][:, torch.arange(185) // 16])
        return [row.nonzero().flatten().tolist() for row in allowed[::16, ::16]]

    # The 10 runs of queries lie at the last 10 of the 12 runs of keys.
    assert runs(type="tile", window=(1, 3, 1)) == [[n - 1, n, n + 1] for n in (*range(2, 11), 10)]
    assert runs(type="radial") == [
        [j for j in range(12) if j == 0 or abs(i - j) in (0, 1, 2, 4, 8)] for i in range(2, 12)
    ]


@settings(max_examples=40)
@given(
    st.one_of(
        st.fixed_dictionaries({"type": st.just("tile"), "window": st.tuples(*[st.integers(1, 4)] * 3)}),
        st.fixed_dictionaries({"type": st.just("radial"), "band": st.sampled_from([0.125, 0.75, 1.0, 2.0])}),
    ),
    st.sampled_from([(4, 4, 4), (2, 2, 4), (1, 4, 8), (8, 2, 2), (1, 1, 32)]),
    st.builds(Grid, st.integers(1, 11), st.integers(1, 9), st.integers(1, 9), st.integers(0, 40)),
    st.none() | st.tuples(st.integers(1, 11), st.integers(1, 2), st.integers(0, 40)),
    st.integers(0, 40),
)
def test_the_mask_on_any_grid(seen, device, config, chunk, grid, change, after):
    key_grid = grid if change is None else Grid(change[0], grid.height * change[1], grid.width, change[2])
    config, lengths = config | {"chunk": chunk}, [x.start + x.tokens + after for x in (grid, key_grid)]
    allowed = seen(config, *lengths, device, grid=grid, key_grid=key_grid)
    assert torch.equal(allowed, allowed_by(config, grid, key_grid, *lengths))
    assert allowed[:, key_grid.start : key_grid.start + key_grid.tokens].any(1).all()
    assert change is not None or allowed.diagonal().all()


@each_config
@settings(max_examples=10)
@given(st.builds(Grid, st.integers(7, 11), st.integers(7, 9), st.integers(4, 9), st.integers(0, 9)), st.integers(0, 9))
def test_any_grid(config, grid, after):
    check(config, inputs(ANYWHERE, grid.start + grid.tokens + after, heads=1, size=16, dtype=torch.float32), grid)


@each_config
def test_one_token(device, config):
    assert_matches(partial(vidattn.build(config), grid=(1, 1, 1)), oracle.attention, inputs(device, 1, heads=1))


@each_config
def test_small_slabs(seen, config):
    with override(table_size=30):
        assert torch.equal(seen(config, 600, grid=(7, 9, 9)), allowed_by(config, (7, 9, 9), (7, 9, 9), 600, 600))


@each_config
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_empty_inputs(config, batch, queries, keys):
    out, *grads = results(vidattn.build(config), inputs(ANYWHERE, queries, keys, batch=batch))
    assert out.shape == (batch, queries, 2, 64) and not any(x.any() for x in (out, *grads))


@each_config
def test_autocast(config):
    layer = partial(vidattn.build(config), grid=(7, 7, 5))
    q, k, v = inputs(ANYWHERE, 245, dtype=torch.bfloat16)
    with torch.autocast(ANYWHERE, torch.bfloat16):
        out = layer(q.float(), k.float(), v)
    assert torch.equal(out, layer(q, k, v))


@pytest.mark.slow
@each_config
@pytest.mark.parametrize("dynamic", [None, True])
def test_fullgraph_at_several_sizes(deterministic, config, dynamic):
    torch.compiler.reset()
    layer = vidattn.build(config)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for index, grid in enumerate([(5, 6, 7), (6, 9, 10), (7, 11, 5), (4, 8, 16)]):
        tensors = inputs(ANYWHERE, math.prod(grid) + 7, size=16)
        with torch.compiler.set_stance("fail_on_recompile" if index >= 2 else "default"):
            found = results(partial(compiled, grid=grid), tensors)
        assert all(map(torch.equal, found, results(partial(layer, grid=grid), tensors)))


@pytest.mark.gpu
@each_config
def test_a_new_size_waits_for_nothing(config):
    q, k, v = (x.requires_grad_() for x in inputs("cuda", 260))
    with no_host_sync():
        vidattn.build(config)(q, k, v, grid=Grid(7, 7, 5, start=5)).sum().backward()
    assert q.grad.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("config", [{"type": "tile"}, {"type": "radial"}, {"type": "radial", "band": 0.3}], ids=str)
@pytest.mark.parametrize("grid", [(21, 45, 80), (129, 7, 9), (33, 34, 60)], ids=str)
def test_the_cpu_counts_the_pairs_that_the_gpu_keeps(config, grid):
    from vidattn.backends import triton

    def see(kind, k, params):
        counts.append((params.layout.max_pairs, int(params.layout.keep.sum())))

    counts = []
    with passes.watching(triton, see):
        vidattn.build(config)(*inputs("cuda", math.prod(grid), heads=1), grid=grid)
    ((room, kept),) = counts
    assert room == kept


@pytest.mark.parametrize("grid", [None, (4, 8, 8)])
def test_the_widest_window_keeps_everything(grid):
    tensors = inputs("cpu", 256, heads=1, size=16)
    layer = vidattn.build({"type": "tile", "window": [2**63 - 1] * 3, "chunk": [1, 4, 4]})
    assert_matches(partial(layer, grid=grid), oracle.attention, tensors)


@pytest.mark.gpu
@each_config
def test_graph_replay_follows_new_inputs(config):
    layer, tensors = partial(vidattn.build(config), grid=Grid(7, 7, 5, start=5)), inputs("cuda", 260)
    layer(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*tensors)
    for x in tensors:
        x.copy_(x.flip(1))
    graph.replay()
    assert torch.equal(out, layer(*tensors))


def test_defaults():
    assert vidattn.build({"type": "tile"}).extra_repr() == "window=(3, 3, 3), chunk=(4, 4, 8)"
    assert vidattn.build({"type": "radial"}).extra_repr() == "band=1.0, chunk=(4, 4, 8)"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "tile", "window": (3, 0, 3)}, "window must be at least 1 chunk"),
        ({"type": "tile", "window": (99999999999999999999, 1, 1)}, "window must be at most"),
        ({"type": "tile", "window": (3, 3)}, "window: too few items"),
        ({"type": "tile", "chunk": (3, 3, 3)}, "chunk must hold 16, 32"),
        ({"type": "radial", "band": 0}, "band must be above 0"),
        ({"type": "radial", "band": math.nan}, "band must be finite"),
    ],
)
def test_wrong_config(config, message):
    with pytest.raises(vidattn.ConfigError, match=message):
        vidattn.build(config)
