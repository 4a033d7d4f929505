"""The moments, the centres and the balance of 8-bit attention, on every back end."""

import pytest
import torch

from tests.helpers import oracle, passes
from vidattn.backends import backend_of
from vidattn.backends.eager import eight_bit as twin
from vidattn.core.layouts import Blocks
from vidattn.core.order import SerpentineOrder
from vidattn.core.permutation import Occupancy
from vidattn.core.precision import EightBit, Moments
from vidattn.core.settings import override
from vidattn.core.softmax import Softmax
from vidattn.ops import blocks
from vidattn.ops.attention import Inputs


def statistics(q, k, v, key_mask=None):
    """The fields of `Moments`, stacked."""

    def add_steps(plan, inputs):
        order = SerpentineOrder.of(None, k.shape[1], (1, 1, 128))
        blocking = blocks.Blocking(order, order, Softmax(1.0), 128)
        *jobs, found = blocks.eight_bit_statistics(plan, inputs, blocking, blocks.serpentine_orders(plan, blocking)[1])
        backend_of(plan).permute_and_pool(plan, *jobs)
        return plan.compute((5, *found.moments.key_mean.shape), torch.float32, torch.stack, tuple(found.moments))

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
    moved = (statistics(q, k, v) - before).abs()
    assert moved[[0, 2, 3]].max() < 0.03 and (moved / before)[[1, 4]].max() < 0.06  # One draw in 256 is gone.


def rounding_of(k, v, valid, moments, centroids=False):
    """The values' centre and the balance, stacked, from this back end. The slots hold the keys in reverse."""
    order = torch.arange(k.shape[1], device=k.device).int().flip(0)[None, None]
    layout, given = Blocks(None, None, Occupancy(valid.flip(2), None, None), 64, 64, 0), EightBit(order, moments)
    if centroids:
        layout = layout._replace(centroid_bias=valid.log())
        given = given._replace(key_centroids=k.transpose(1, 2), value_centroids=v.transpose(1, 2))

    def add_steps(plan, *arguments):
        shape = 2, *moments.key_mean.shape
        if plan.target.backend == "eager":
            return plan.compute(shape, torch.float32, lambda *x: torch.stack(twin.find_rounding(*x)), *arguments)
        from vidattn.backends.triton.passes.rounding import find_rounding

        return plan.compute(shape, torch.float32, torch.stack, tuple(find_rounding(plan, *arguments)))

    with override(table_size=128):
        return passes.run(add_steps, k, v, layout, given, 0.3)


def test_with_no_key_nothing_is_centred_or_balanced(device):
    q, k, v = oracle.inputs(device, 70, heads=1)
    nothing = torch.zeros(1, 70, dtype=torch.bool, device=device)
    moments = statistics(q, k, v, nothing)
    centre, balance = rounding_of(k, v, nothing[:, None], Moments(*moments))
    assert not moments.any() and not centre.any() and (balance == 1).all()


@pytest.mark.parametrize("centroids", [False, True], ids=["keys", "centroids"])
def test_the_rounding_follows_the_mean_query_s_attention(device, centroids):
    q, k, v = oracle.inputs(device, 1, 320, batch=2, heads=2, size=40, dtype=torch.float32)
    v, valid = v + 0.1, (torch.arange(320, device=device) % 7 > 0).expand(2, 2, -1).contiguous()
    moments = Moments(k.mean(1), k.var(1), v.mean(1), q[:, 0].contiguous(), torch.ones_like(q[:, 0]))
    out, square = (
        oracle.attention(q.double(), k.double(), x.double(), valid[:, :, None], scale=0.3)[:, 0].float()
        for x in (v, (k - k.mean(1, keepdim=True)).square())
    )
    centre = out.clamp(moments.value_mean.clamp(max=0), moments.value_mean.clamp(min=0))
    v[1, 5, 1], centre[1, 1] = torch.nan, moments.value_mean[1, 1]
    found = rounding_of(k, v, valid, moments, centroids)
    torch.testing.assert_close(found, torch.stack([centre, square.maximum(moments.key_variance) ** 0.25]))
