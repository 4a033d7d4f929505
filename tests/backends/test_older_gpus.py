"""The builds for Ampere and Ada. A newer GPU runs their PTX, and with no GPU a sample of the cases is interpreted."""

from functools import partial

import pytest
import torch

import vidattn
from tests.conftest import older_gpu
from tests.helpers import cluster_oracle, oracle
from tests.helpers.eight_bit import BOUND, error, with_sink
from vidattn import Grid

pytestmark = pytest.mark.slow

GRID, LENGTH = Grid(4, 9, 10, start=9), 380
EIGHT_BIT_BOUNDS = {"sm80": 0.02, "sm86": 0.02, "sm89": BOUND}  # Without fp8, only the logits' 1% remains.


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def each_build(*interpreted):
    """Runs a test on each architecture in each precision. With no GPU, only the pairs given remain."""
    builds = [(name, precision) for name in EIGHT_BIT_BOUNDS for precision in (None, "8bit")]
    cases = [build if build in interpreted else on_gpu(*build) for build in builds]
    return pytest.mark.parametrize(("architecture", "precision"), cases, indirect=["architecture"])


@pytest.fixture
def architecture(request, poison):
    with older_gpu(request.param):
        yield request.param


def assert_output_matches(found, reference, tensors, architecture, precision):
    """Holds an output in 16 bits to the bound of `oracle.assert_matches`, and one in 8 to its architecture's."""
    wanted = reference(*(x.double() for x in tensors))
    if precision is None:
        floor = oracle.FLOOR[found.dtype] * wanted.abs().max().clamp(min=1)
        assert (found - wanted).abs().max() <= 2 * (reference(*tensors) - wanted).abs().max() + floor
    else:
        assert error(found, wanted) < EIGHT_BIT_BOUNDS[architecture]


def bsa_case(chunk, key_chunk, size, dtype, precision=None):
    """Returns bsa with fill, context, a mask and grouped heads, its oracle, and their inputs."""
    q, k, v = oracle.inputs(oracle.ANYWHERE, LENGTH, key_heads=1, size=size, dtype=dtype)
    key_mask = torch.arange(LENGTH, device=q.device)[None] != 99
    labels = [oracle.chunk_labels(GRID, sides, LENGTH) for sides in (chunk, key_chunk)]
    allowed = oracle.bsa_allowed(q, k, *labels, 0.25, key_mask=key_mask)
    options = {"chunk": chunk, "key_chunk": key_chunk, "sparsity": 0.25, "fill": "centroids", "precision": precision}
    layer = partial(vidattn.build({"type": "bsa", **options}), grid=GRID, key_mask=key_mask)
    return layer, partial(oracle.filled_attention, allowed=allowed, groups=labels[1], key_mask=key_mask), (q, k, v)


@each_build(("sm80", None), ("sm80", "8bit"), ("sm89", "8bit"))
@pytest.mark.parametrize(
    ("depth", "key_depth", "size"), [(4, 4, 80), on_gpu(8, 8, 128), on_gpu(8, 4, 48)], ids=["64", "128", "128-64"]
)
def test_bsa(architecture, precision, depth, key_depth, size):
    layer, reference, tensors = bsa_case((4, 4, depth), (4, 4, key_depth), size, torch.bfloat16, precision)
    with vidattn.record() as calls:
        found = layer(*tensors)
    assert_output_matches(found, reference, tensors, architecture, precision)
    assert [call.kernel for call in calls] == ["triton-8bit" if precision else "triton"]


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["sm80", "sm86", "sm89"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gradients(architecture, dtype):
    oracle.assert_matches(*bsa_case((4, 4, 8), (4, 4, 8), 128, dtype))


@each_build(("sm80", "8bit"))
def test_cluster(architecture, precision):
    """The queries share a direction, so that the centroids' biases are far from the log of their sizes."""
    q, k, v = oracle.inputs(oracle.ANYWHERE, 330, heads=1, size=128, dtype=torch.bfloat16)
    tensors, everyone = (q + 1, k, v), q.new_ones(q.shape[:2], dtype=torch.bool)
    layer = vidattn.build({"type": "cluster", "block": 128, "sparsity": 0.5, "precision": precision})
    choice = cluster_oracle.choice_of(layer, tensors, Grid(330, 1, 1))
    reference = partial(cluster_oracle.attention, choice=choice, block=128, key_mask=everyone, query_mask=everyone)
    assert_output_matches(layer(*tensors), reference, tensors, architecture, precision)


@each_build(("sm80", "8bit"))
def test_every_key(architecture, precision):
    tensors = oracle.inputs(oracle.ANYWHERE, 100, 300, heads=1, size=128, dtype=torch.bfloat16)
    layer = vidattn.build({"type": "dense", "precision": precision} if precision else {"type": "bsa", "sparsity": 0})
    assert_output_matches(layer(*tensors), oracle.attention, tensors, architecture, precision)


@pytest.mark.parametrize("architecture", ["sm89"], indirect=True)
def test_a_sink_leaves_the_other_keys_their_bits(architecture):
    tensors = with_sink(oracle.ANYWHERE, 4096, queries=16, share=0.99)
    found = vidattn.build({"type": "dense", "precision": "8bit"})(*tensors)
    assert_output_matches(found, oracle.attention, tensors, architecture, "8bit")


@pytest.mark.parametrize("architecture", ["sm80"], indirect=True)
def test_values_in_bf16_are_not_rounded_again(architecture):
    """Equal logits give the mean value, which is small beside any error that all values share."""
    q, k, v = oracle.inputs(oracle.ANYWHERE, 16, 1024, heads=1, size=128, dtype=torch.bfloat16)
    found = vidattn.build({"type": "dense", "precision": "8bit"})(0 * q, k, v)
    assert error(found, v.double().mean(1, keepdim=True).expand_as(found)) < 2**-8


@pytest.mark.parametrize("architecture", ["sm80"], indirect=True)
@pytest.mark.parametrize("precision", [None, "8bit"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow in the interpreter
def test_late_logits_far_above_the_first_ones(architecture, precision):
    """A rise of 40 stays within the fixed maximum's range, 80 leaves it, and 300 overflows fp32."""
    q, k, v = oracle.inputs(oracle.ANYWHERE, 128, 256, heads=1, size=128, dtype=torch.bfloat16)
    q[..., 0] = k[..., 0] = 0
    k[:, 200, :, 0] = 32
    layer = vidattn.build({"type": "bsa", "sparsity": 0, "precision": precision})
    before = layer(q, k, v)
    q[0, :3, 0, 0] = torch.tensor([40, 80, 300]).to(q) * 128**0.5 / 32
    found = layer(q, k, v)
    if precision is None:
        assert_output_matches(found, oracle.attention, (q, k, v), architecture, precision)
        assert torch.equal(found[:, 3:], before[:, 3:])
    else:
        assert all(error(row, v[0, 200]) < EIGHT_BIT_BOUNDS[architecture] for row in found[0, :3])
        assert found.isfinite().all()


@pytest.mark.parametrize("architecture", ["sm80"], indirect=True)
def test_a_row_that_is_computed_again_has_its_lse(architecture):
    q, k, v = oracle.inputs(oracle.ANYWHERE, 128, 256, heads=1, size=128, dtype=torch.bfloat16)
    k[:, 200] = 7 * q[:, 5]
    pattern = vidattn.BlockPattern.from_mask(torch.ones(1, 1, 1, 2, dtype=torch.bool, device=q.device), block_size=128)
    _, lse = vidattn.attention(q, k, v, pattern=pattern, return_lse=True)
    torch.testing.assert_close(lse.double(), oracle.weights(q.double(), k.double())[1], rtol=1e-5, atol=1e-4)
