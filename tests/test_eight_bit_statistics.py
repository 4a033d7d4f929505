"""The centres and the balance of 8-bit attention, on every back end."""

import pytest
import torch

from tests import oracle, passes
from vidattn.backends import backend_of
from vidattn.core.order import SerpentineOrder
from vidattn.core.settings import override
from vidattn.core.softmax import Softmax
from vidattn.ops import blocks
from vidattn.ops.attention import Inputs


def statistics(q, k, v, key_mask=None):
    """The centres of k and of v, and the balance."""

    def add_steps(plan, inputs):
        order = SerpentineOrder.of(None, k.shape[1], (1, 1, 128))
        blocking = blocks.Blocking(order, order, Softmax(1.0), 128)
        *jobs, found = blocks.eight_bit_statistics(plan, inputs, blocking, blocks.serpentine_orders(plan, blocking)[1])
        backend_of(plan).permute_and_pool(plan, *jobs)
        parts = found.key_centre, found.value_centre, found.balance
        return plan.compute((3, *found.balance.shape), torch.float32, torch.stack, parts)

    return passes.run(add_steps, Inputs(q, k, v, key_mask))


@pytest.mark.parametrize(("heads", "length"), [(4, 700), (20, 50)])
def test_the_kernel_agrees_with_its_twin(kernel_device, poison, heads, length):
    q, k, v = oracle.inputs(kernel_device, length, batch=2, heads=heads, key_heads=2, size=40)
    key_mask = torch.rand(2, length, generator=torch.Generator().manual_seed(0)).to(kernel_device) < 0.8
    k[..., 3] *= 30
    q[..., 4:6] = k[..., 5:7] = k[1, :, 1] = 0
    q[0, 0], v[1, 0] = torch.inf, torch.nan
    found = statistics(q, k, v, key_mask)
    with override(backend="eager"):
        torch.testing.assert_close(found, statistics(q, k, v, key_mask), rtol=1e-4, atol=1e-5)


def test_one_huge_token_moves_nothing(device):
    q, k, v = oracle.inputs(device, 700, heads=1)
    before = statistics(q, k, v)
    for x in (q, k, v):
        x[:, 0] *= 1000  # Every sample holds the first token.
    assert (statistics(q, k, v) - before).abs().max() < 0.03  # One draw in 256 is gone.


def test_with_no_key_nothing_is_centred_or_balanced(device):
    found = statistics(*oracle.inputs(device, 70, heads=1), torch.zeros(1, 70, dtype=torch.bool, device=device))
    assert not found[:2].any() and (found[2] == 1).all()
