"""precision: 8bit, on every back end. With no GPU, test_older_gpus.py interprets a sample of the kernels' cases."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vidattn
from tests.conftest import older_gpu, on_kernels
from tests.helpers import oracle
from tests.helpers.eight_bit import BOUND, error, with_sink
from tests.helpers.oracle import bsa_allowed, chunk_labels, inputs
from vidattn import Grid
from vidattn.core.settings import override


@pytest.fixture(params=["eager", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("sm80", "sm89", "native"))])
def device(request, poison):
    """Each back end in turn: PyTorch, the builds without and with fp8 of older GPUs, and this GPU's own."""
    if request.param == "eager":
        yield torch.device("cpu")
        return
    with on_kernels(portable=False) if request.param == "native" else older_gpu(request.param):
        yield torch.device("cuda")


def eight_bit(**options):
    return vidattn.build({"type": "bsa", "precision": "8bit", **options})


def check(tensors, grid, chunk=(4, 4, 8), key_chunk=None, key_mask=None, sparsity=0.5, fill=None):
    q, k, _ = tensors
    labels = chunk_labels(grid, chunk, q.shape[1]), chunk_labels(grid, key_chunk or chunk, k.shape[1])
    reference = partial(oracle.filled_attention, groups=labels[1], key_mask=key_mask) if fill else oracle.attention
    wanted = reference(*(x.double() for x in tensors), bsa_allowed(q, k, *labels, sparsity, key_mask=key_mask))
    layer = eight_bit(chunk=chunk, key_chunk=key_chunk, sparsity=sparsity, fill=fill)
    assert error(layer(*tensors, grid=grid, key_mask=key_mask), wanted) < BOUND


@pytest.mark.parametrize("fill", [None, "centroids"])
def test_context_a_mask_and_groups(device, fill):
    key_mask = torch.rand(2, 900, generator=torch.Generator().manual_seed(4)) < 0.8
    tensors = inputs(device, 900, batch=2, key_heads=1, size=128, dtype=torch.bfloat16)
    check(tensors, Grid(7, 11, 11, start=9), key_mask=key_mask.to(device), fill=fill)


@pytest.mark.parametrize(
    ("size", "value_size", "chunks"),
    [(64, 64, [(4, 4, 4), (4, 4, 4)]), (96, 48, [(4, 4, 4), (4, 8, 8)]), (8, 256, [(4, 8, 8), (4, 4, 4)])],
)
def test_sizes(device, size, value_size, chunks):
    check(inputs(device, 630, heads=1, size=size, value_size=value_size), (7, 9, 10), *chunks)


@settings(max_examples=4)
@given(st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9)))
def test_any_grid(device, grid):
    check(inputs(device, Grid(*grid).tokens, heads=1), grid)


def test_offsets_and_scales_cost_no_precision(device):
    q, k, v = inputs(device, 1024, heads=1)
    v = v * 4.0 ** (torch.arange(1024, device=device) // 128 % 3).to(v)[:, None, None]
    wanted = oracle.attention(q.double(), k.double(), v.double())
    assert error(eight_bit(sparsity=0)(q, k + 16, v + 64) - 64, wanted) < 1.5 * BOUND  # fp16 rounds these too


@pytest.mark.parametrize(("keys", "place"), [(2048, 0), (2048, 2047), (75_600, 77), (75_600, 70_000)])
@pytest.mark.parametrize("variant", [{"type": "dense"}, {"sparsity": 0, "chunk": (4, 4, 4)}], ids=["dense", "bsa"])
def test_a_sink_leaves_the_other_keys_their_bits(device, variant, keys, place):
    tensors = with_sink(device, keys, place=place)
    assert error(eight_bit(**variant)(*tensors), oracle.attention(*(x.double() for x in tensors))) < BOUND


@pytest.mark.parametrize("share", [0.95, 0.999])
def test_a_sink_among_centroids(device, share):
    tensors = with_sink(device, 30_000, share=share)
    options = {"type": "cluster", "block": 64}
    assert error(eight_bit(**options)(*tensors), vidattn.build(options)(*tensors)) < BOUND


def test_tiles_far_below_the_maximum_do_not_overflow(device):
    """Each tile's logits are 30 below those of the one before, and its values a thousand times as small."""
    q, k, v = inputs(device, 64, 2048, heads=1, dtype=torch.bfloat16)
    tiles = (torch.arange(2048, device=device) // 128)[:, None]
    q, v = 0 * q, (v * 1e-3 ** tiles[..., None]).to(v)
    q[..., 0], k[..., 0] = 8, -30.0 * tiles
    assert error(eight_bit(type="dense")(q, k, v), oracle.attention(q.double(), k.double(), v.double())) < BOUND


def with_outliers(q, k, factor):
    factors = torch.ones(q.shape[3]).index_fill(0, torch.tensor([3, 17, 18, 60]), factor).to(q)
    return q / factors, k * factors


@pytest.mark.parametrize("factor", [30, 1 / 30, 1000])
def test_outlier_channels_cost_no_precision(device, factor):
    q, k, v = inputs(device, 256, heads=4, key_heads=2)
    wanted, layer = oracle.attention(q.double(), k.double(), v.double()), eight_bit(type="dense")
    assert error(layer(*with_outliers(q, k, factor), v), wanted) < 1.05 * error(layer(q, k, v), wanted)


@pytest.mark.parametrize("flaw", ["huge query", "NaN query", "zero channels", "rare channels"])
def test_the_balance_survives(device, flaw):
    q, k, v = inputs(device, 256, 1000, heads=1)
    q, k = with_outliers(q, k, 30)
    if flaw.endswith("query"):
        q[:, 0] *= 1000 if flaw == "huge query" else torch.nan  # Every sample holds the first token.
    else:
        q[..., [3, 5, 6]] = k[..., [6, 7]] = 0
    if flaw == "rare channels":
        q[:, 100, :, 5] = k[:, 1, :, 7] = 2
    wanted = oracle.attention(q.double(), k.double(), v.double())
    assert error(eight_bit(type="dense")(q, k, v)[:, 1:], wanted[:, 1:]) < BOUND


def test_padding_sways_no_other_row(device):
    tensors, layer = inputs(device, 300, heads=1), eight_bit(type="dense")
    real = (torch.arange(300, device=device) % 3 > 0)[None]
    padded = (x.masked_fill(~real[..., None, None], torch.nan) for x in tensors)
    assert torch.equal(layer(*padded, key_mask=real)[real], layer(*tensors, key_mask=real)[real])


def test_long_rows_lose_no_bits(device):
    """Weights of 1 and values that are equal within each block are exact in fp8, so only the sums can go wrong."""
    q, k, v = inputs(device, 128, 65_536, heads=1)
    v = torch.where(torch.arange(65_536, device=device) % 256 < 128, 1, -1).to(v)[None, :, None, None].expand_as(v)
    k = (v / 8).contiguous()
    q = torch.full_like(q, 8)
    assert (eight_bit(sparsity=0)(q, k, v.contiguous()) - 1).abs().max() < 5e-3


def test_masked_nan_and_rows_with_no_key(device):
    q, k, v = inputs(device, 300, batch=2, heads=1)
    key_mask = torch.stack([torch.arange(300) % 3 > 0, torch.zeros(300, dtype=torch.bool)]).to(device)
    layer = partial(eight_bit(), key_mask=key_mask)
    out = layer(q, *(x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v)))
    assert torch.equal(out, layer(q, k, v)) and not out[1].any()


def test_cluster(device):
    tensors = inputs(device, 2500, heads=1, size=128, dtype=torch.bfloat16)
    assert 0 < error(eight_bit(type="cluster")(*tensors), vidattn.build({"type": "cluster"})(*tensors)) < BOUND


def to_as_on_ada(x, *arguments, **options):
    """For sm89, Triton casts fp32 to fp8 by way of fp16, which it cuts short. So near ties round the other way."""
    if arguments == (torch.float8_e4m3fn,):
        x = (x.view(torch.int32) & -(2**13)).view(torch.float32)
    return torch._C.TensorBase.to(x, *arguments, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(  # those with P.V in fp8
    ("device", "to"), [("sm89", to_as_on_ada), ("native", torch.Tensor.to)], indirect=["device"], ids=["sm89", "native"]
)
def test_the_kernels_round_as_their_twin(device, to, monkeypatch):
    """Only the weights round apart, as the tiles differ in length. Here each has a key with the row's maximum."""
    q, k, v = inputs(device, 256, heads=1, size=128)
    q[..., 0], k[..., 0] = 8, 0
    k[:, ::32] = 0
    k[:, ::32, :, 0] = 8
    found = eight_bit(type="dense")(q, k, v)
    monkeypatch.setattr(torch.Tensor, "to", to)
    with override(backend="eager"):
        twin = eight_bit(type="dense")(q, k, v)
    assert error(found, twin) < error(twin, oracle.attention(q.double(), k.double(), v.double())) / 5


def test_refusals(device):
    with pytest.raises(ValueError, match="for inference"):
        eight_bit()(*(x.requires_grad_() for x in inputs(device, 10)))
    for options, message in [({"chunk": (2, 4, 4)}, "at least 64"), ({"normalizer": "softpick"}, "does not apply")]:
        with pytest.raises(vidattn.ConfigError, match=message):
            eight_bit(**options)


def test_dense_sees_every_key(device):
    q, k, v = inputs(device, 200, 333, batch=2, heads=4, key_heads=2)
    key_mask = torch.rand(2, 333, generator=torch.Generator().manual_seed(0)).to(device) < 0.7
    wanted = oracle.attention(q.double(), k.double(), v.double(), key_mask[:, None, None], scale=0.1)
    found = eight_bit(type="dense")(q, k, v, grid=(2, 10, 10), key_mask=key_mask, scale=0.1)
    assert 0.005 < error(found, wanted) < BOUND
    with pytest.raises(ValueError, match="precision 8bit is for inference"):
        eight_bit(type="dense")(q.requires_grad_(), k, v)


@pytest.mark.parametrize(("length", "size"), [(1, 128), (129, 128), (700, 128), (1500, 64)])
def test_dense_at_any_length(device, length, size):
    """On Hopper three tiles of queries share a program, so a head's last one may be short. One sample has no key."""
    tensors = inputs(device, length, 1111, batch=2, size=size, dtype=torch.bfloat16)
    key_mask = torch.tensor([[True], [False]], device=device).expand(2, 1111)
    found = eight_bit(type="dense")(*tensors, key_mask=key_mask)
    assert error(found[:1], oracle.attention(*(x[:1].double() for x in tensors))) < BOUND and not found[1].any()
