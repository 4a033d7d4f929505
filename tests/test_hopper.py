"""Shapes that reach each build of the GPU's own kernels, at ragged lengths. compute-sanitizer runs these as well."""

from functools import partial

import pytest
import torch

import vidattn
from tests import oracle
from tests.oracle import assert_matches, inputs, results
from vidattn.compat import flash_attn_func, parallel_softpick_attn

pytestmark = pytest.mark.gpu


def random_pattern(batch, heads, queries, keys, blocks):
    shape = batch, heads, -(-queries // blocks[0]), -(-keys // blocks[1])
    keep = torch.rand(shape, generator=torch.Generator().manual_seed(2)).cuda() < 0.6
    allowed = keep.repeat_interleave(blocks[0], 2).repeat_interleave(blocks[1], 3)[:, :, :queries, :keys]
    return vidattn.BlockPattern.from_mask(keep, blocks), allowed


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("blocks", [(128, 128), (64, 256)], ids=str)
def test_blocks(poison, size, blocks):
    pattern, allowed = random_pattern(2, 4, 1500, 1333, blocks)
    key_mask = torch.arange(1333, device="cuda") < torch.tensor([[1333], [700]], device="cuda")
    tensors = inputs("cuda", 1500, 1333, batch=2, heads=4, key_heads=2, size=size, dtype=torch.bfloat16)
    ours = partial(vidattn.attention, pattern=pattern, key_mask=key_mask)
    assert_matches(ours, partial(oracle.attention, allowed=allowed & key_mask[:, None, None]), tensors)


@pytest.mark.parametrize("size", [48, 128])
def test_windows(poison, size):
    ours = partial(flash_attn_func, window_size=(500, 70))
    reference = partial(oracle.attention, allowed=oracle.window(777, 1201, 500, 70).cuda())
    assert_matches(ours, reference, inputs("cuda", 777, 1201, size=size))


def test_softpick(poison):
    reference = partial(oracle.attention, allowed=oracle.window(999, 999, right=0).cuda(), softpick=1e-6)
    assert_matches(parallel_softpick_attn, reference, inputs("cuda", 999, size=128, dtype=torch.bfloat16))


def test_very_negative_logits_beside_holes(poison):
    q, k, v = inputs("cuda", 130, size=128)
    assert_matches(vidattn.attention, oracle.attention, [torch.full_like(q, 4), k / 8 - 4, v])


def test_deterministic_flag():
    tensors, attend = inputs("cuda", 5000, size=128), partial(flash_attn_func, deterministic=True)
    assert all(map(torch.equal, results(attend, tensors), results(attend, tensors)))


@pytest.mark.parametrize("dtype", [torch.half, torch.float32], ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (24, 16), (16, 64), (32, 128), (256, 16), (200, 256)])
def test_unequal_head_sizes(poison, dtype, size, value_size):
    pattern, allowed = random_pattern(1, 2, 300, 333, (128, 128))
    tensors = inputs("cuda", 300, 333, size=size, value_size=value_size, dtype=dtype)
    assert_matches(partial(vidattn.attention, pattern=pattern), partial(oracle.attention, allowed=allowed), tensors)


@pytest.mark.parametrize("size", [64, 128])
def test_more_tiles_than_multiprocessors(poison, size):
    """Resident programs then take several, of any length, none included."""
    pattern, allowed = random_pattern(1, 200, 390, 260, (128, 128))
    tensors = inputs("cuda", 390, 260, heads=200, size=size, dtype=torch.bfloat16)
    assert_matches(partial(vidattn.attention, pattern=pattern), partial(oracle.attention, allowed=allowed), tensors)
