"""Numbers may come from NumPy or as tensors, and flash-attn's arguments in every form that it takes."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import vidattn
from tests.helpers import oracle
from tests.helpers.any_variant import build_any
from tests.helpers.oracle import ANYWHERE, assert_matches, inputs
from tests.helpers.transforms import CHUNK, CONFIGS, heads_first
from vidattn import Grid, compat, variants

pytestmark = pytest.mark.filterwarnings("ignore:softpick")

small = partial(inputs, ANYWHERE, 70, size=16, dtype=torch.float32)
CU = torch.tensor([0, 30, 70], dtype=torch.int32, device=ANYWHERE)
on_device = partial(torch.tensor, device=ANYWHERE)
FLOATS = {"float32": np.float32, "float64": np.float64, "array": np.array, "tensor": on_device}
INTEGERS = {"int32": np.int32, "uint8": np.uint8, "array": np.array, "tensor": on_device}
SEQUENCES = {"array": np.array, "tensor": on_device} | {
    f"tuple of {name}": lambda values, kind=kind: tuple(map(kind, values)) for name, kind in INTEGERS.items()
}
each_float = pytest.mark.parametrize("number", FLOATS.values(), ids=FLOATS)
each_integer = pytest.mark.parametrize("integer", INTEGERS.values(), ids=INTEGERS)
each_sequence = pytest.mark.parametrize("sequence", SEQUENCES.values(), ids=SEQUENCES)


def flash_calls(q, k, v):
    """The six functions, with all arguments before `dropout_p`."""
    kv, qkv = torch.stack([k, v], 2), torch.stack([q, k, v], 2)
    return [
        partial(compat.flash_attn_func, q, k, v),
        partial(compat.flash_attn_kvpacked_func, q, kv),
        partial(compat.flash_attn_qkvpacked_func, qkv),
        partial(compat.flash_attn_varlen_func, q[0], k[0], v[0], CU, CU, 40, 40),
        partial(compat.flash_attn_varlen_kvpacked_func, q[0], kv[0], CU, CU, 40, 40),
        partial(compat.flash_attn_varlen_qkvpacked_func, qkv[0], CU, 40),
    ]


def fsa(q, k, v, block_size=16, scale=None):
    chosen = q.new_zeros((2, 70, 1), dtype=torch.int32)
    return compat.FSA_topk_sparse_attention(q[0], k[0], v[0], chosen, block_size, CU, scale)


def test_a_window_and_a_scale_as_tensors_equal_the_oracle(device):
    options = {"window_size": torch.tensor([20, 3]), "softmax_scale": torch.tensor(0.25, device=device)}
    reference = partial(oracle.attention, allowed=oracle.window(70, 70, 20, 3).to(device), scale=0.25)
    assert_matches(partial(compat.flash_attn_func, **options), reference, inputs(device, 70, heads=1))


@each_sequence
def test_a_window_by_keyword_or_by_position(sequence):
    for call in flash_calls(*small()):
        expected = call(window_size=(5, 2))
        assert torch.equal(call(window_size=sequence([5, 2])), expected)
        assert torch.equal(call(0.0, None, False, sequence([5, 2])), expected)


@each_float
def test_flash_attn_s_numbers(number):
    for call in flash_calls(*small()):
        torch.manual_seed(0)
        expected = call(0.25, 0.5, softcap=2.0)
        torch.manual_seed(0)
        assert torch.equal(call(number(0.25), number(0.5), softcap=number(2.0)), expected)


@pytest.mark.parametrize("flag", [int, np.bool_, torch.tensor, lambda truth: truth or None])
@pytest.mark.parametrize("truth", [False, True])
def test_flash_attn_s_flags(flag, truth):
    for call in flash_calls(*small()):
        found, expected = (call(causal=x, deterministic=x, return_attn_probs=x) for x in (flag(truth), truth))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "option", [{"softcap": -1.0}, {"softcap": False}, {"dropout_p": False}, {"window_size": (-2, -9)}]
)
def test_other_ways_to_switch_a_feature_off(option):
    for call in flash_calls(*small()):
        assert torch.equal(call(**option), call())


def test_block_table_may_only_be_none():
    q, k, v = (x[0] for x in small())
    call = partial(compat.flash_attn_varlen_func, q, k, v, CU, CU, 40, 40)
    assert torch.equal(call(block_table=None), call())
    assert torch.equal(call(0.0, None, False, (-1, -1), 0.0, None, False, False, None), call())
    pages = q.new_zeros(2, 256, 2, 16)
    with pytest.raises(ValueError, match="block_table must be None: a paged KV cache"):
        compat.flash_attn_varlen_func(q, pages, pages, CU, CU, 40, 40, block_table=CU.new_zeros(2, 1))


@each_float
def test_every_scale(number):
    calls = [vidattn.attention, compat.parallel_softpick_attn, fsa]
    calls += [build_any(config) for config in [*CONFIGS.values(), {"type": "dense"}]]
    calls.append(lambda *x, scale: heads_first(compat.flash_attn_bsa, 16, 16, 0.5, None, scale)(*x))
    tensors = small()
    for call in calls:
        assert torch.equal(call(*tensors, scale=number(0.5)), call(*tensors, scale=0.5))


@each_float
def test_the_numbers_of_a_variant(number):
    def layers(number):
        yield from (variants.BlockSparse(number(0.5), number(0.25)), variants.Cluster(number(0.5)))
        yield from (variants.Radial(number(0.5)), variants.Softpick(number(0.5)))

    assert list(map(repr, layers(number))) == list(map(repr, layers(float)))


@each_sequence
def test_grids_and_chunks(sequence):
    def outputs(sequence):
        grid, chunk = sequence([2, 5, 7]), sequence(CHUNK)
        yield variants.BlockSparse(0.5, chunk=chunk)(*tensors, grid=grid, key_grid=sequence([4, 4, 4]))
        yield variants.Tile(sequence([1, 1, 2]), chunk)(*tensors, grid=Grid(*sequence([4, 4, 4, 3])))
        yield heads_first(compat.flash_attn_bsa_3d, grid, grid, 0.5, None, chunk, chunk)(*tensors)
        yield layer(tensors[0].flatten(2), grid)

    tensors, layer = small(), vidattn.SelfAttention(32, 2).to(ANYWHERE)
    assert all(map(torch.equal, outputs(sequence), outputs(tuple)))


@each_integer
def test_sizes(integer):
    def outputs(integer):
        q, k, v = tensors
        yield heads_first(compat.flash_attn_bsa, integer(16), integer(32), 0.5, None, None)(q, k, v)
        yield fsa(q, k, v, integer(16))
        yield vidattn.attention(q, k, v, pattern=vidattn.BlockPattern.from_mask(keep, integer(32)))
        yield compat.flash_attn_varlen_func(q[0], k[0], v[0], CU, CU, integer(40), integer(40), 0, None, 0, True)[2]
        torch.manual_seed(0)
        yield vidattn.SelfAttention(integer(8), integer(4), kv_heads=integer(2), head_dim=integer(128)).to_k.weight

    tensors, keep = small(), torch.eye(3, dtype=torch.bool, device=ANYWHERE)[None, None]
    assert all(map(torch.equal, outputs(integer), outputs(int)))


def test_a_scale_s_derivative_is_not_dropped():
    tensors, scale = small(), torch.tensor(0.5, requires_grad=True)
    with pytest.raises(ValueError, match="softmax_scale is read as a number and gets no derivative"):
        compat.flash_attn_func(*tensors, softmax_scale=scale)
    with torch.no_grad():
        assert torch.equal(vidattn.attention(*tensors, scale=scale), vidattn.attention(*tensors, scale=0.5))
        with forward_ad.dual_level(), pytest.raises(ValueError, match="gets no derivative"):
            vidattn.attention(*tensors, scale=forward_ad.make_dual(scale, scale))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window_size": torch.tensor([1.0, 2.0])}, TypeError, "window_size must be two integers"),
        ({"window_size": np.array([1, 2, 3])}, TypeError, "window_size must be two integers"),
        ({"window_size": torch.tensor(1)}, TypeError, "window_size must be two integers"),
        ({"softmax_scale": torch.ones(2)}, TypeError, "softmax_scale must be a number"),
        ({"softmax_scale": np.float32("nan")}, ValueError, "softmax_scale must be finite"),
        ({"causal": torch.ones(4, 4, dtype=torch.bool)}, TypeError, "causal must be True or False"),
    ],
)
def test_wrong_arrays(options, error, message):
    with pytest.raises(error, match=message):
        compat.flash_attn_func(*small(), **options)


@pytest.mark.parametrize("grid", [np.array([2.0, 5.0, 7.0]), torch.tensor([[2, 5, 7]]), (np.True_, 5, 7), np.int64(3)])
def test_wrong_grids(grid):
    with pytest.raises(TypeError, match="grid must be a Grid or three integers"):
        variants.BlockSparse()(*small(), grid=grid)


@pytest.mark.slow
def test_a_scale_under_fullgraph_is_traced_or_refused_by_name():
    def attend(scale):
        return compat.flash_attn_func(*tensors, softmax_scale=scale)

    torch.compiler.reset()
    compiled, tensors = torch.compile(attend, fullgraph=True, backend="aot_eager"), small()
    for scale in (0.5, 0.25):
        assert torch.equal(compiled(np.float64(scale)), attend(scale))
    with pytest.raises(RuntimeError, match="softmax_scale must be a Python number"):
        compiled(torch.tensor(0.5))


@pytest.mark.slow
def test_arrays_under_torch_compile():
    def model(q, k, v):
        return compat.flash_attn_func(q, k, v, 0.0, 1 / np.sqrt(q.shape[3]), False, window)

    torch.compiler.reset()
    compiled, tensors = torch.compile(model, backend="aot_eager"), small()
    for window in (torch.tensor([5, 2]), torch.tensor([9, 0])):
        expected = compat.flash_attn_func(*tensors, window_size=window.tolist())
        assert torch.equal(compiled(*tensors), expected)
