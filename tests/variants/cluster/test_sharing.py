"""Guidance branches share `cluster`'s choices: the op, and `AttentionSchedule` as its host."""

import copy
import itertools
import pickle
import threading
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.helpers import cluster_oracle, oracle, passes
from tests.helpers.oracle import ANYWHERE, inputs
from tests.helpers.sharing import CLUSTER, watched
from vidattn import AttentionSchedule, Grid
from vidattn.variants.cluster import sharing
from vidattn.variants.cluster.passes import passes_of

GRID = Grid(3, 9, 10)


def branches(count=2, device=ANYWHERE, length=GRID.tokens, **sizes):
    """q, k and v of some branches, each a little apart from the first."""
    first = inputs(device, length, **{"size": 16, "dtype": torch.float32} | sizes)
    return [[x + 0.2 * number * x.roll(number, 1) for x in first] for number in range(count)]


def schedule(layers=1, **options):
    return partial(AttentionSchedule(CLUSTER | options, layers=layers), grid=GRID, step=0, steps=4)


def with_text(tensors, before, after):
    return [torch.cat([x[:, :before].flip(3), x, -x[:, :after]], 1) for x in tensors]


def test_the_second_branch_is_the_oracle_on_the_first_one_s_choices(device):
    """Its text is longer, and moves the video."""
    first, second = branches(device=device, key_heads=1)
    tensors, attend = with_text(second, 70, 3), schedule(budget="call")
    attend(*with_text(first, 5, 0), branch=0, grid=GRID._replace(start=5))
    found = attend(*tensors, branch=1, grid=(grid := GRID._replace(start=70)))

    # The first branch's video within the second one's text has the same order and mean query.
    leading = [torch.cat([x[:, :70], own, x[:, -3:]], 1) for x, own in zip(tensors, first, strict=True)]
    layer = vidattn.build(CLUSTER | {"budget": "call"})
    choice = cluster_oracle.choice_of(partial(layer, grid=grid), leading, grid)
    own = cluster_oracle.choice_of(partial(layer, grid=GRID._replace(start=5)), with_text(first, 5, 0), GRID)
    choice.keep[:, :, :5, :5] = own.keep[:, :, :5, :5]
    valid, exact = torch.ones(1, 343, dtype=torch.bool, device=device), [x.double() for x in tensors]
    wanted = cluster_oracle.attention(*exact, choice, 64, valid, valid, mean_of=leading[0].double())
    assert (found - wanted).abs().max() < oracle.FLOOR[torch.float32] * 2
    assert (layer(*tensors, grid=grid) - wanted).abs().max() > 0.01


def test_a_batch_gives_what_two_calls_give(device):
    first, second = branches(device=device, heads=1, dtype=torch.half)
    apart = schedule(correction=True)
    outs = [apart(*tensors, branch=number) for number, tensors in enumerate((first, second))]
    with watched() as seen:
        found = schedule(correction=True)(*map(torch.cat, zip(first, second, strict=True)), branch=(0, 1))
    assert seen.pattern() == "s"
    torch.testing.assert_close(found, torch.cat(outs), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "8bit", "correction": True}, {"fill": None}, {"cdf_threshold": 0.5}, {"sparsity": 0}],
    ids=str,
)
def test_each_video_of_a_batch_follows_its_own_first_branch(options):
    (a, b, c), attend, alone = branches(3, batch=2), schedule(**options), vidattn.build(CLUSTER | options)
    mask = torch.arange(GRID.tokens + 9, device=ANYWHERE) < torch.tensor([[279], [272]], device=ANYWHERE)
    a, b, c = (with_text(x, 0, 9) for x in (a, b, c))
    batch = attend(*map(torch.cat, zip(a, b, strict=True)), branch=(0, 1), key_mask=mask.repeat(2, 1))
    third = attend(*c, branch=2, key_mask=mask)
    torch.testing.assert_close(batch[:2], alone(*a, grid=GRID, key_mask=mask))
    for video in (slice(0, 1), slice(1, 2)):
        own = schedule(**options)
        outs = [own(*(x[video] for x in each), branch=n, key_mask=mask[video]) for n, each in enumerate((a, b, c))]
        for found, wanted in zip((batch[2:], third), outs[1:], strict=True):
            torch.testing.assert_close(found[video], wanted, atol=2e-3 if "precision" in options else 1e-5, rtol=0)


@settings(max_examples=4)
@given(st.integers(1, 20), st.integers(1, 300), st.integers(0, 2), st.integers(0, 2))
def test_a_mask_survives_packing(device, rows, columns, context_rows, context_columns):
    keep = (torch.rand(1, 2, rows + 1, columns + 3, generator=torch.Generator().manual_seed(0)) < 0.5).to(device)
    bits = torch.empty(1, 2, rows, -(-columns // 8), dtype=torch.uint8, device=device)
    found = torch.zeros(2, 2, rows + context_rows, columns + context_columns, dtype=torch.bool, device=device)
    passes.run(lambda plan, *x: passes_of(plan).pack_mask(plan, *x), keep, columns, bits)
    passes.run(lambda plan, *x: passes_of(plan).unpack_mask(plan, *x), found, columns, bits)
    wanted = torch.ones_like(found)
    wanted[:, :, :rows, :columns] = keep[:, :, :rows, :columns]
    assert torch.equal(found, wanted)


def test_guidance_multiplies_less_error():
    first = cluster_oracle.scene(ANYWHERE)
    second = [x + 0.01 * x.roll(1, 1) for x in first]
    dense = torch.lerp(oracle.attention(*second), oracle.attention(*first), 4)

    def error(*numbers):
        attend = AttentionSchedule({"preset": "auto", "min_tokens": 0}, layers=1)
        prompted, empty = (
            attend(*x, step=9, steps=20, branch=n) for x, n in zip((first, second), numbers, strict=True)
        )
        return (empty.lerp(prompted, 4) - dense).norm()

    assert error(0, 1) < error(None, None) / 2


def test_under_a_bound_only_the_order_is_shared():
    (first, second), options = branches(), {"sparsity": None, "max_error": 0.3}
    second[2] = second[2] + 10  # With this offset it needs fewer keys.
    attend, reusing = schedule(**options), vidattn.build(CLUSTER | options | {"reuse": 2})
    with vidattn.record() as calls:
        for number, tensors in enumerate((first, second)):
            assert torch.equal(attend(*tensors, branch=number), reusing(*tensors, grid=GRID))
    assert [call.shared for call in calls[::2]] == [False, True] and calls[2].kept < calls[0].kept / 2


def denoise(attend, seen, counts, layers=2, **options):
    """Runs a step with each number of branches. Returns the bytes that are kept after each branch."""
    kept, tensors = [], branches(3)
    for step, count in enumerate(counts):
        for branch in range(count):
            for layer in range(layers):
                attend(*tensors[branch], layer=layer, step=step, steps=len(counts), branch=branch, **options)
            kept.append(seen.bytes())
    return kept


@pytest.mark.parametrize(
    ("counts", "shared", "kept"),
    [
        ([2, 2, 2], "-s-s-s", "xxx.x."),
        ([3, 3], "-ss-ss", "xxxxx."),
        ([1, 1, 1], "---", "x.."),
        ([1, 1, 2, 2], "-----s", "x...x."),
        ([2, 1, 1], "-s--", "xxx."),
        ([2], "-s", "x."),
    ],
    ids=str,
)
def test_state_is_kept_only_for_the_branches_that_the_step_before_had(counts, shared, kept):
    with watched(layers=2) as seen:
        sizes = denoise(schedule(layers=2), seen, counts)
    assert (seen.pattern(), "".join("x" if size else "." for size in sizes)) == (shared, kept)


def test_the_state_of_wan_14b_at_720p_fits_1_3_gb(monkeypatch):
    sizes = []

    def plan_only(build, call, *rest):
        target = vidattn.ops.cache._target(torch.device("cpu"), 0, False)
        outputs = build(
            plan := vidattn.backends.plan.Plan(target), call._replace(inputs=placeholders(plan, call)), *rest
        )
        sizes.append(sum(x.nbytes for x in outputs[1:]))
        raise InterruptedError

    def placeholders(plan, call):
        return call.inputs._make([*(plan.empty_like(x) for x in call.inputs[:3]), None])

    monkeypatch.setattr(sharing, "run_planned", plan_only)
    q = torch.zeros((), dtype=torch.bfloat16).expand(1, 75_600, 40, 128)
    with pytest.raises(InterruptedError):
        AttentionSchedule("auto", layers=40)(q, q, q, layer=0, step=0, steps=50, grid=(21, 45, 80), branch=0)
    assert 1.2e9 < 40 * sizes[0] < 1.3e9


def test_a_host_may_run_all_branches_of_a_layer_in_turn_and_skip_some():
    attend, tensors = schedule(layers=2), branches()
    with watched() as seen:
        for step, calls in enumerate([[(0, 0), (0, 1), (1, 0), (1, 1)]] * 2 + [[(0, 1), (1, 0), (0, 0)]]):
            for layer, branch in calls:
                attend(*tensors[branch], layer=layer, step=step, branch=branch)
        assert not seen.bytes()
    assert seen.pattern() == "-s-s" * 2 + "--s"


@pytest.mark.parametrize(
    "change", [{"step": 1}, {"run": "other"}, {"branch": None}, {"branch": 0}, {"layer": 1}], ids=str
)
def test_nothing_else_shares(change):
    attend, (first, second) = schedule(layers=2), branches()
    attend(*first, layer=0, branch=0)
    found = attend(*second, **{"layer": 0, "branch": 1} | change)
    assert torch.equal(found, vidattn.build(CLUSTER)(*second, grid=GRID))


@pytest.mark.parametrize(
    "steps", [[{"step": 0}, {"step": 1}], [{"step": None, "steps": None}] * 2], ids=["0 1", "none"]
)
@pytest.mark.parametrize(("order", "shared"), [((0, 1, 0, 1), "-s-s"), ((0, 0, 1, 1), "----")])
def test_two_windows_of_a_step_never_share(order, shared, steps):
    attend, tensors = schedule(layers=2), branches(1)[0]
    with watched(layers=2) as seen:
        for step, branch, layer in itertools.product(steps, order, range(2)):
            attend(*tensors, layer=layer, branch=branch, **step)
    assert seen.pattern() == shared * 2


def test_another_size_thread_or_copy_shares_nothing():
    attention, (first, second) = AttentionSchedule(CLUSTER, layers=1), branches()
    attention(*first, step=0, steps=4, branch=0)
    with watched() as seen:
        for other in (copy.deepcopy(attention), pickle.loads(pickle.dumps(attention))):
            other(*second, step=0, steps=4, branch=1)
        (thread := threading.Thread(target=partial(attention, *second, step=0, steps=4, branch=1))).start()
        thread.join()
        attention(*(x[:, :200] for x in second), step=0, steps=4, branch=1)
    assert seen.pattern() == "----"


def test_runs_that_take_turns_keep_their_own_choices():
    attend, tensors = schedule(), branches(3)
    attend(*tensors[0], branch=0)
    wanted = attend(*tensors[2], branch=1)
    for run, own in ((-1, tensors[0]), (-2, tensors[1])):  # These two have one hash.
        attend(*own, branch=0, run=run)
    assert torch.equal(attend(*tensors[2], branch=1, run=-1), wanted)
    assert not torch.equal(attend(*tensors[2], branch=1, run=-2), wanted)


def test_cancelled_runs_do_not_pile_up():
    class Request:
        pass

    attend, tensors = schedule(), branches(1)[0]
    with watched() as seen:
        attend(*tensors, branch=0, run=(request := Request()))
        one = seen.bytes()
        del request
        assert one and not seen.bytes()
        for run in range(30):
            attend(*tensors, branch=0, run=run)
        assert seen.bytes() == 8 * one


def test_reuse_counts_every_branch_as_a_call(monkeypatch):
    orderings, order = [], sharing.op.content_orders
    monkeypatch.setattr(
        sharing.op, "content_orders", lambda plan, *x: (plan.call(orderings.append, 1), order(plan, *x))
    )
    with watched() as seen:
        kept = denoise(schedule(reuse=4), seen, [2] * 5, layers=1)
    assert (seen.pattern(), len(orderings), kept[-1]) == ("-s" * 5, 3, 0)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_a_call_with_gradients_shares_nothing(reentrant):
    attend, (first, second) = schedule(), branches()
    out = vidattn.build(CLUSTER)(q := second[0].requires_grad_(), *second[1:], grid=GRID)
    attend(*first, branch=0)
    wrap = (lambda f, *x: f(*x)) if reentrant is None else partial(checkpoint, use_reentrant=reentrant)
    (found := wrap(partial(attend, branch=1), *second)).sum().backward()
    assert torch.equal(found, out) and torch.allclose(q.grad, *torch.autograd.grad(out.sum(), q), atol=1e-5)


@torch.no_grad()
def test_vmap_runs_and_shares_nothing():
    (first, second), attend = branches(), schedule()
    attend(*first, branch=0)
    found = torch.func.vmap(partial(attend, branch=1))(*(x[None] for x in second))
    assert torch.equal(found[0], vidattn.build(CLUSTER)(*second, grid=GRID))


@pytest.mark.slow
@pytest.mark.parametrize(
    "runs", [[None] * 3, range(4), "ab", [object(), object()]], ids=["none", "int", "str", "object"]
)
@torch.no_grad()
def test_a_compiled_block_shares_as_an_eager_one(runs):
    torch.compiler.reset()
    attention, tensors, graphs = AttentionSchedule(CLUSTER, layers=3), branches(), []

    def block(attention, tensors, step, branch, run):
        return attention(*tensors, grid=GRID, step=step, steps=4, branch=branch, run=run)

    def generate(block, run):
        steps = ((step, branch, own) for step in range(4) for branch in range(2) for own in attention)
        return [block(own, tensors[branch], step, branch, run) for step, branch, own in steps]

    wanted, whole = generate(block, None), type(runs[0]) is not object
    compiled = torch.compile(block, fullgraph=whole, backend=lambda graph, _: graphs.append(graph) or graph)
    with watched(layers=3) as seen:
        assert all(all(map(torch.equal, generate(compiled, run), wanted)) for run in runs)
        assert not seen.bytes()
    assert seen.pattern() == "-s" * 4 * len(runs) and len(graphs) <= 7


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_shares_nothing():
    attend, (first, second) = schedule(), branches(dtype=torch.half)
    wanted = attend(*second, branch=0)
    attend(*first, branch=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = attend(*second, branch=1)
    graph.replay()
    assert torch.equal(found, wanted)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"branch": -1}, ValueError, "branch must be a number from 0"),
        ({"branch": (0, 0)}, ValueError, "a different one for each"),
        ({"branch": ()}, ValueError, "branch must be"),
        ({"branch": "cond"}, TypeError, "branch must be an integer"),
        ({"branch": (0, 1)}, ValueError, "2 equal parts of the batch, but that has 1"),
        ({"branch": 0, "run": ([],)}, TypeError, "run must be hashable"),
        ({"branch": 0, "layer": None}, TypeError, "needs the argument layer"),
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        schedule(layers=2)(*branches(1)[0], **{"layer": 0} | given)
