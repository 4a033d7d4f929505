"""A drop-in function's result can be viewed: it is contiguous, or for `flash_attn_bsa` has q's layout."""

from functools import partial
from itertools import permutations

import pytest
import torch

from tests.helpers import oracle
from tests.helpers.oracle import ANYWHERE, assert_matches, bsa_allowed, inputs
from vidattn import compat

CU = torch.tensor([0, 30, 70], device=ANYWHERE)


def stored_as(x, order):
    """Returns x with its dimensions in this order in memory."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def bsa(q, k, v):
    return compat.flash_attn_bsa(q, k, v, 16, 16, 0.5, None, None)


def bsa_3d(q, k, v):
    return compat.flash_attn_bsa_3d(q, k, v, (2, 5, 7), (2, 5, 7), 0.5, None, (1, 4, 4), (1, 4, 4))


def fsa(q, k, v):
    return compat.FSA_topk_sparse_attention(q, k, v, q.new_zeros((3, 70, 1), dtype=torch.int32), 16, CU)


def contiguous_like(q):
    return q.new_empty(q.shape)


# The function, q's shape, and the strides of its result.
CASES = {
    "flash": (compat.flash_attn_func, (2, 70, 3, 8), contiguous_like),
    "varlen": (lambda *x: compat.flash_attn_varlen_func(*x, CU, CU, 40, 40), (70, 3, 8), contiguous_like),
    "bsa": (bsa, (2, 3, 70, 8), torch.empty_like),
    "bsa 3d": (bsa_3d, (2, 3, 70, 8), contiguous_like),
    "fsa": (fsa, (70, 3, 8), contiguous_like),
    "softpick": (compat.parallel_softpick_attn, (2, 70, 3, 8), contiguous_like),
}


@pytest.mark.parametrize(("call", "shape", "allocate"), CASES.values(), ids=CASES)
def test_strides_are_as_documented(call, shape, allocate):
    q, k, v = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).to(ANYWHERE)
    expected = call(q, k, v)
    dense = [stored_as(q, order) for order in permutations(range(q.ndim))]
    for own in (*dense, torch.stack([q, k, v], -3).select(-3, 0), torch.cat([q, k], -1)[..., :8]):
        out = call(own, k, v)
        assert out.stride() == allocate(own).stride()
        torch.testing.assert_close(out, expected)


def test_a_broadcast_q_gives_a_contiguous_result():
    q, k, v = inputs(ANYWHERE, 70, batch=2)
    for own in (q[:1], q[:, :1], q[:, :, :1]):
        assert compat.flash_attn_func(own.expand(q.shape), k, v).is_contiguous()


def test_softmax_lse_and_probs_are_contiguous():
    tensors = [stored_as(x, (0, 2, 1, 3)) for x in inputs(ANYWHERE, 70, batch=2)]
    batched = compat.flash_attn_func(*tensors, 0.5, return_attn_probs=True)
    packed = compat.flash_attn_varlen_func(*(x[0] for x in tensors), CU, CU, 40, 40, 0.5, return_attn_probs=True)
    assert all(x.is_contiguous() for x in (*batched[1:], *packed[1:]))


def test_with_no_keys():
    q = torch.ones(2, 3, 70, 8)
    assert bsa(q, q[:, :, :0], q[:, :, :0]).is_contiguous()


def test_the_kernels_write_a_contiguous_q_s_layout(device):
    def viewed(*tensors):
        out = compat.flash_attn_bsa(*(x.transpose(1, 2).contiguous() for x in tensors), 64, 64, 0.5, None, None)
        return out.view(-1).view(out.shape).transpose(1, 2)

    q, k, v = inputs(device, 150, batch=2)
    labels = torch.arange(150) // 64
    assert_matches(viewed, partial(oracle.attention, allowed=bsa_allowed(q, k, labels, labels, 0.5)), [q, k, v])


@pytest.mark.slow
def test_strides_under_torch_compile():
    def model(q):
        return bsa(q, q, q), compat.flash_attn_func(*[q.transpose(1, 2)] * 3)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (70, 90):
        q = torch.randn(2, 3, length, 8, device=ANYWHERE)
        with torch.compiler.set_stance("fail_on_recompile" if length == 90 else "default"):
            torch.testing.assert_close(compiled(q), model(q), check_stride=True)
