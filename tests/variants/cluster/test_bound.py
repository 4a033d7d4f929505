"""`cluster`'s `max_error`, on every back end."""

import math
from functools import partial
from unittest import mock

import pytest
import torch

import vidattn
from tests.helpers import cluster_oracle, oracle, passes
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs
from vidattn import Grid
from vidattn.variants import Cluster
from vidattn.variants.cluster.centroids import ALWAYS, SCORE_CHUNK
from vidattn.variants.cluster.passes import passes_of
from vidattn.variants.cluster.probes import LADDER, SCORE_SAMPLE, ErrorTarget, Levels, ProbeQueries
from vidattn.variants.cluster.tree import Leaves


def bounded(max_error, **options):
    return vidattn.build({"type": "cluster", "block": 64, "max_error": max_error, **options})


def run_pass(name, *arguments):
    passes.run(lambda plan, *rest: getattr(passes_of(plan), name)(plan, *rest), *arguments)


def head_errors(out, q, k, v):
    dense = oracle.attention(q.float(), k.float(), v.float())
    return ((out - dense).norm(dim=(1, 3)) / dense.norm(dim=(1, 3))).flatten()


def kept(layer, *tensors):
    with vidattn.record() as calls:
        layer(*tensors)
    return calls[0].kept


def mixed_heads():
    """2,048 tokens. Two heads are scenes, one is noise, and in one all queries are nearly equal."""
    scene = [x[:, :2048, :, :64] for x in cluster_oracle.scene(ANYWHERE)]
    q, k, v = inputs(ANYWHERE, 2048, dtype=torch.float32)
    q[:, :, 1] = q[:, :1, 1] + 0.01 * q[:, :, 1]
    return [torch.cat(pair, 2) for pair in zip(scene, (q, k, v), strict=True)]


def watch_trial(layer, tensors, grid):
    """Returns a call's choice, and its scores, probes, limits and squares."""
    modules, seen = [], []
    passes.run(lambda plan, _: modules.append(passes_of(plan)), tensors[0])
    measure = modules[0].measure_errors

    def watched(plan, trial, probes, limits, scale, into):
        measure(plan, trial, probes, limits, scale, into)
        plan.call(lambda *x: seen.extend(map(torch.clone, x)), trial.scores, *probes, limits, into)

    with mock.patch.object(modules[0], "measure_errors", watched):
        return cluster_oracle.choice_of(layer, tensors, grid), *seen


@pytest.mark.parametrize("fill", ["centroids", None])
def test_probes_output_and_gradients_equal_the_oracle(device, fill):
    """With context, a mask and query heads in a group; and with more keys than queries, and values in two parts."""
    if fill:
        tensors, grid, key_grid = inputs(device, 133, key_heads=1, size=16), Grid(2, 7, 9, start=5), None
    else:
        tensors = inputs(device, 70, 190, heads=1, size=24, value_size=40, dtype=torch.float32)
        grid, key_grid = Grid(1, 7, 10), Grid(1, 19, 10)
    q, k, v = (x.double() for x in tensors)
    mask = (torch.rand(k.shape[:2], generator=torch.Generator().manual_seed(4)) < 0.9).to(device)
    layer = partial(bounded(0.5, fill=fill), grid=grid, key_grid=key_grid, key_mask=mask)
    choice, scores, slots, weights, limits, squares = watch_trial(layer, tensors, grid)

    def sparse(q, k, v, choice=choice):
        if fill:
            return cluster_oracle.attention(q, k, v, choice, 64, mask, mask)
        return oracle.attention(q, k, v, choice.allowed(64) & mask[:, None, None])

    dense = oracle.attention(q, k, v, mask[:, None, None])
    keeps = (scores >= limit[..., None, None] for limit in limits.unbind(2)[:-1])
    errors = [sparse(q, k, v, choice._replace(keep=keep)) - dense for keep in keeps]
    expected = cluster_oracle.probe_squares([*errors, dense], choice, slots) * weights[..., None]
    torch.testing.assert_close(squares.double(), expected, rtol=0, atol=oracle.FLOOR[tensors[0].dtype] * expected.max())
    assert not choice.keep.all() and choice.keep[scores == ALWAYS].all()
    if fill:
        assert_matches(layer, sparse, tensors)


def test_probes_follow_their_chances(device):
    """Over more slots than one chunk. One query lies far from its leaf's mean, and one is not finite."""
    q = inputs(device, 4200, heads=1, size=16, dtype=torch.float32)[0]
    q[0, 4150] *= 8
    q[0, 7] = math.nan
    order, mask = torch.arange(4224, device=device).int(), torch.arange(4200, device=device) % 5 != 1
    order[4200:] = -1
    probes = ProbeQueries(
        *(torch.empty(1, 1, 384, 3, dtype=kind, device=device) for kind in (torch.int32, torch.float32))
    )
    leaves = Leaves(q.new_zeros(1, 1, 132, 16), order)
    run_pass("draw_probes", q, mask[None], order[None, None], leaves, probes)
    powers = q[0, :, 0].double().norm(dim=1).pow(4).nan_to_num(0)
    chances, (slots, weights) = (1 + powers / powers[mask].mean()) * mask, (x.flatten() for x in probes)
    torch.testing.assert_close(weights.double(), 1 / chances[slots], rtol=1 / 256, atol=0)
    drawn, due = slots.bincount(minlength=4200).cumsum(0), chances.cumsum(0) / chances.sum() * len(slots)
    assert (drawn - due).abs().max() < 2


def test_levels_are_shares_of_the_video_s_live_pairs(device):
    scores = torch.randint(1, 3000, (1, 1, 2 * SCORE_CHUNK), generator=torch.Generator().manual_seed(9)).short()
    scores[..., :1000], scores[..., 1000:3000] = ALWAYS, 0
    scores, drawn = scores.to(device)[:, :, None, :9000], torch.arange(SCORE_SAMPLE) * 9000 // SCORE_SAMPLE
    levels = Levels(*(torch.empty(1, 1, 8, dtype=kind, device=device) for kind in (torch.int32, torch.int64)))
    run_pass("make_levels", scores, drawn.to(device), 1000, levels)
    assert torch.equal(levels.counts, (scores >= levels.limits[..., None]).sum(3)) and levels.counts.max() == 7000
    assert ((levels.counts.cpu() - 1000) / 6000 - torch.tensor(LADDER) / 256).abs().max() < 0.02


def test_counts_are_interpolated(device):
    cases = [  # the error at each level, and the video's pairs to keep
        ([0.3, 0.15, 0.05, 0.04, 0.03, 0.02, 0.01], 200 * 2**0.5),
        ([0.3, 0.05, 0.05, 0.12, 0.04, 0.02, 0.01], 800 * 2**0.25),
        ([0.9, 0.8, 0.7, 0.6, 0.5, 0.3, 0.2], 12800 - 6400 / 4),
        ([0.09, 0.08, 0.07, 0.06, 0.05, 0.04, 0.03], 100),
    ]
    sums = torch.tensor([[*errors, 1] for errors, _ in cases] + [[0] * 8]).square().to(device)
    squares = sums[None, :, None, None] * torch.rand(1, 5, 128, 2, 1, device=device)
    counts = (50 + 100 * 2 ** torch.arange(8, device=device)).repeat(1, 5, 1)
    found = torch.empty(1, 5, dtype=torch.int64, device=device)
    for least in (0, 500):
        run_pass("interpolate_counts", squares, counts, ErrorTarget(0.1, least, 50), found)
        expected = torch.tensor([50 + count for _, count in cases] + [150]).clamp(min=least)
        assert (found.cpu() - expected).abs().max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "options"), [(0.05, {}), (0.1, {"fill": None}), (0.1, {"block": 256})], ids=str)
def test_each_head_meets_the_bound_with_few_keys(bound, options):
    """The last head is within the bound at the lowest level."""
    tensors = mixed_heads()
    errors = head_errors(bounded(bound, **options)(*tensors), *tensors) / bound
    assert (errors < 1.15).all() and (errors[:3] > 0.7).all()


def test_a_head_depends_on_no_other():
    layer, tensors = bounded(0.1), mixed_heads()
    noise, easy = ([x[:, :, head, None] for x in tensors] for head in (2, 3))
    assert kept(layer, *noise) > 0.9 and kept(layer, *easy) < 0.04
    together = layer(*(torch.cat(pair) for pair in zip(easy, noise, strict=True)))
    torch.testing.assert_close(together, torch.cat([layer(*easy), layer(*noise)]), atol=1e-5, rtol=0)


def test_a_few_large_queries_are_found():
    """Four rows hold most of the output's norm, and an even sample would often miss them."""
    q, k, v = (x[:, :, :1] for x in cluster_oracle.scene(ANYWHERE))
    q[:, 5::1024] = 8 * inputs(ANYWHERE, 4, heads=1, size=128)[0]
    v = inputs(ANYWHERE, 4096, heads=1, size=128, dtype=torch.float32)[0]
    assert head_errors(bounded(0.1)(q, k, v), q, k, v) < 0.115


def test_with_sparsity_the_larger_count_is_kept():
    noise, easy = ([x[:, :1024, head, None] for x in mixed_heads()] for head in (2, 3))
    both = bounded(0.1, sparsity=0.75)
    assert torch.equal(both(*easy), Cluster(0.75, block=64)(*easy))
    assert torch.equal(both(*noise), bounded(0.1)(*noise))


def test_a_bound_of_zero_is_dense():
    tensors = inputs(ANYWHERE, 500, dtype=torch.float32)
    assert_matches(bounded(0), oracle.attention, tensors)


def test_padding_and_a_spoilt_query_sway_no_budget():
    q, k, v = (x[:, :1024, :1] for x in mixed_heads())
    mask = torch.arange(1024, device=ANYWHERE)[None] < 900
    layer = partial(bounded(0.1), key_mask=mask)
    spoilt = [x.masked_fill(~mask[..., None, None], math.nan) for x in (q, k, v)]
    assert torch.equal(layer(*spoilt)[:, :900], layer(q, k, v)[:, :900])
    assert not bounded(0.1)(q, k, v, key_mask=mask & False).any()
    q[0, 0] = math.nan
    assert head_errors(bounded(0.1)(q, k, v)[:, 1:], q[:, 1:], k, v) < 0.115


@pytest.mark.parametrize("options", [{"reuse": 2}, {"correction": True}, {"precision": "8bit"}], ids=str)
def test_other_keys_leave_the_budget_as_it_is(options):
    tensors = [x[:, :1024, :2].half() for x in mixed_heads()]
    assert 0.1 < kept(bounded(0.05, **options), *tensors) == kept(bounded(0.05), *tensors) < 0.9


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "8bit"])
def test_a_cuda_graph_measures_each_replay(precision):
    layer, tensors = bounded(0.1, precision=precision), [x.half() for x in mixed_heads()]
    layer(*tensors)
    with no_host_sync():
        first = layer(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*tensors)
    for x in tensors:
        x.copy_(x.flip(2))
    graph.replay()
    assert torch.equal(out, first.flip(2))


@pytest.mark.parametrize("max_error", [-0.1, 10, math.nan, True, "tight"])
def test_a_bound_that_is_no_share_is_refused(max_error):
    with pytest.raises(vidattn.ConfigError, match="max_error"):
        bounded(max_error)


def test_a_threshold_is_refused_beside_it():
    with pytest.raises(vidattn.ConfigError, match="max_error and cdf_threshold"):
        bounded(0.1, cdf_threshold=0.9)
