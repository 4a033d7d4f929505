"""The segments in which Hopper's backward pass takes a long video. Its kernel runs on them in test_hopper.py."""

from functools import partial
from unittest import mock

import pytest
import torch

import vidattn
from tests.helpers.oracle import inputs, results
from vidattn.backends.triton.sm90.segments import query_segments, segment_count
from vidattn.core.layouts import Blocks
from vidattn.core.permutation import Occupancy
from vidattn.core.settings import override
from vidattn.ops import cache


def blocks_of(tokens, block, share):
    count = tokens // block
    keep, order = torch.empty(1, 1, count, count, device="meta"), torch.empty(1, 1, tokens, device="meta")
    return Blocks(keep, order, None, block, block, int(share * count * count))


@pytest.mark.parametrize(
    ("tokens", "block", "width", "share", "count"),
    [
        (32_768, 64, 128, 1 / 8, 1),
        (76_800, 128, 128, 1 / 8, 1),
        (76_800, 64, 128, 1 / 8, 2),
        (153_600, 128, 64, 1 / 8, 1),
        (153_600, 128, 128, 1 / 8, 4),
        (768_000, 128, 128, 1 / 8, 18),
        (768_000, 128, 128, 1 / 400, 1),
    ],
)
def test_only_long_lists_over_long_heads_are_cut(tokens, block, width, share, count):
    assert segment_count(blocks_of(tokens, block, share), width, narrow=block == 64) == count


@pytest.mark.parametrize("count", [2, 3, 6, 9])
@pytest.mark.parametrize("fill_group", [0, 32])
def test_each_query_block_is_in_one_segment(count, fill_group):
    keep = torch.rand(2, 3, 7, 5, generator=torch.Generator().manual_seed(0)) < 0.5
    counts = torch.full((2, 3, 5), 64)
    layout = Blocks(
        keep, torch.arange(7 * 64)[None, None], Occupancy(None, counts, counts), 64, 64, 35, fill_group, in_order=True
    )

    def build(plan, layout):
        segments = list(query_segments(plan, layout, 2, 3, count))
        assert 1 < len(segments) <= count and not any(own.in_order for own in segments)
        assert all(own.keep.shape[2] * 64 == own.query_order.shape[2] for own in segments)
        assert not fill_group or all(own.keep.is_contiguous() for own in segments)
        keeps, orders = zip(*(own[:2] for own in segments), strict=True)
        wholes = (layout.keep, keeps), (layout.query_order, orders)
        return [plan.compute(x.shape, x.dtype, torch.cat, parts, 2) for x, parts in wholes]

    assert all(map(torch.equal, cache.run_planned(build, layout), layout[:2]))


def test_the_lists_of_all_segments_share_the_room_of_the_whole(kernel_device, poison):
    from vidattn.backends.triton.passes.lists import block_lists

    keep = (torch.rand(1, 2, 9, 5, generator=torch.Generator().manual_seed(0)) < 0.4).to(kernel_device)
    counts, most = torch.full((1, 2, 5), 64, dtype=torch.int32, device=kernel_device), int(keep.sum((2, 3)).max())
    layout = Blocks(keep, counts.new_zeros(1, 1, 9 * 64), Occupancy(None, counts, counts), 64, 64, most)

    def build(plan, layout):
        lists = [block_lists(plan, own, 1, 2, True, 1, pairs=False) for own in query_segments(plan, layout, 1, 2, 3)]
        assert all(own.entries is lists[0].entries for own in lists)
        return [lists[0].entries, *(own.headers for own in lists)]

    entries, *headers = cache.run_planned(build, layout)
    assert len(entries) == 2 * most
    for own, kept in zip(headers, keep.split(3, 2), strict=True):
        for (offset, _, length), column in zip(own.flatten(0, 2).tolist(), kept.mT.flatten(0, 2), strict=True):
            assert entries[offset : offset + length].tolist() == column.nonzero().flatten().tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bsa", "cluster", "radial"])
def test_a_long_video_has_the_gradients_of_one_launch(poison, kind):
    from vidattn.backends.triton import gpu
    from vidattn.backends.triton.sm90 import backward

    layer, tensors = vidattn.build({"type": kind}), inputs("cuda", 100_000, heads=1, size=128)
    attend = partial(layer, grid=(25, 50, 80))
    with mock.patch.object(backward, "query_segments", wraps=query_segments) as cut:
        results(attend, tensors)
        found = results(attend, tensors)  # from the cached plan
    assert cut.call_count == gpu.architecture().wgmma
    with override(segments=1):
        expected = results(attend, tensors)
    for x, y in zip(found, expected, strict=True):
        assert (x.float() - y.float()).norm() <= 1e-3 * y.float().norm()
