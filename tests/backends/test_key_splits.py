"""Few queries on many keys, where programs take a share of the keys each."""

from functools import partial

import pytest
import torch

import vidattn
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches, inputs
from vidattn.compat import flash_attn_func
from vidattn.core.settings import override


@pytest.mark.parametrize(
    ("queries", "keys", "splits", "window"),
    [
        (1, 700, 3, (-1, -1)),
        (128, 130, 4, (-1, -1)),
        (150, 600, 2, (-1, 0)),
        (40, 900, 3, (500, 7)),
        (200, 90, 2, (-1, 0)),
    ],
)
def test_the_shares_join_to_plain_attention(kernel_device, poison, queries, keys, splits, window):
    """Some shares have no key, and in the last case some queries have none."""
    tensors, allowed = inputs(kernel_device, queries, keys, batch=2, key_heads=1), oracle.window(queries, keys, *window)
    attend, allowed = partial(flash_attn_func, window_size=window), allowed.to(kernel_device)
    with override(key_splits=splits):
        assert_matches(attend, partial(oracle.attention, allowed=allowed), tensors)
        lse = attend(*tensors, return_attn_probs=True)[1]
    exact = oracle.weights(*(x.double() for x in tensors[:2]), allowed)[1]
    torch.testing.assert_close(lse.double(), exact, atol=1e-3, rtol=0)


def test_shares_whose_keys_are_all_masked(kernel_device, poison):
    valid = (torch.arange(600) < torch.tensor([[200], [0]])).to(kernel_device)
    reference = partial(oracle.attention, allowed=valid[:, None, None])
    with override(key_splits=2):
        assert_matches(partial(vidattn.attention, key_mask=valid), reference, inputs(kernel_device, 70, 600, batch=2))


def test_dropout_drops_the_same_weights(kernel_device):
    def attend(splits):
        torch.manual_seed(0)
        with override(key_splits=splits):
            return flash_attn_func(*inputs(kernel_device, 5, 500), dropout_p=0.3)

    torch.testing.assert_close(attend(3), attend(1), atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_one_query_on_many_keys(poison, size):
    assert_matches(flash_attn_func, oracle.attention, inputs("cuda", 1, 20_001, heads=6, key_heads=2, size=size))
