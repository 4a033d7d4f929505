"""vidattn.SelfAttention."""

from functools import partial

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import vidattn
from tests.helpers import oracle
from tests.helpers.oracle import ANYWHERE
from vidattn import Grid, SelfAttention

pytestmark = pytest.mark.filterwarnings("ignore:softpick gives other results")

GRID = Grid(3, 5, 7, start=4)
SPARSE = {"type": "bsa", "sparsity": 0.5, "chunk": [1, 4, 4]}


def make(attention="dense", **options):
    torch.manual_seed(0)
    layer = SelfAttention(48, 4, attention, **{"kv_heads": 2, "head_dim": 32, **options})
    for name, weight in layer.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return layer


def tokens(length=GRID.tokens + 9, batch=2):
    return torch.randn(batch, length, 48, generator=torch.Generator().manual_seed(1))


def turns(grid, length, theta):
    """Each pair of 32 channels as a complex factor: 6 pairs for the frame, 5 for the row and 5 for the column."""
    places = torch.cartesian_prod(*map(torch.arange, grid[:3])).double()
    rates = [theta ** -(torch.arange(pairs).double() / pairs) for pairs in (6, 5, 5)]
    angles = torch.zeros(length, 16, dtype=torch.double)
    angles[grid.start : grid.start + len(places)] = places @ torch.block_diag(*rates)
    return (1j * angles).exp()[:, None]


def by_hand(weights, x, attend, theta=10_000.0):
    def project(name, x):
        return F.linear(x, weights[f"to_{name}.weight"], weights.get(f"to_{name}.bias"))

    def prepare(name):
        y = project(name, x).unflatten(2, (-1, 32))
        if f"norm_{name}.weight" in weights:
            y = y / (y.square().mean(3, keepdim=True) + 1e-6).sqrt() * weights[f"norm_{name}.weight"]
        y = torch.view_as_complex(y.unflatten(3, (-1, 2))) * turns(GRID, x.shape[1], theta).to(x.device)
        return torch.view_as_real(y).flatten(3)

    return project("out", attend(prepare("q"), prepare("k"), project("v", x).unflatten(2, (-1, 32))).flatten(2))


def check(layer, attend, device="cpu", key_mask=None, theta=10_000.0):
    names = [name for name, _ in layer.named_parameters()]
    tensors = [x.to(device) for x in (tokens(batch=1 if key_mask is None else 2), *layer.parameters())]

    def ours(x, *weights):
        named = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(layer, named, (x, GRID), {"key_mask": key_mask})

    def reference(x, *weights):
        named = {name: weight.double() for name, weight in zip(names, weights, strict=True)}
        return by_hand(named, x.double(), attend, theta).to(x.dtype)

    oracle.assert_matches(ours, reference, tensors)


@pytest.mark.parametrize("options", [{}, {"bias": False, "qk_norm": False, "kv_heads": None, "rope_theta": 100}])
def test_dense_with_context_and_a_key_mask(options):
    key_mask = torch.arange(GRID.tokens + 9) >= torch.tensor([0, 3])[:, None]
    attend = partial(oracle.attention, allowed=key_mask[:, None, None])
    check(make(**options), attend, key_mask=key_mask, theta=options.get("rope_theta", 10_000.0))


def test_sparse_variant_gets_the_grid():
    def attend(q, k, v):
        labels = oracle.chunk_labels(GRID, (1, 4, 4), q.shape[1])
        return oracle.attention(q, k, v, oracle.bsa_allowed(q, k, labels, labels, 0.5))

    check(make(SPARSE), attend)


def test_on_each_back_end(device):
    check(make({"type": "bsa", "sparsity": 0, "chunk": [4, 4, 4]}), oracle.attention, device)


class Spy(vidattn.Attention):
    def forward(self, q, k, v, **_):
        self.q = q
        return q


@pytest.mark.parametrize("head_dim", [6, 64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rotation_is_wan_s_also_far_along_in_bf16(head_dim, dtype):
    layer = SelfAttention(8, 1, Spy(), head_dim=head_dim, qk_norm=False).to(dtype)
    layer.to_q.bias.data = torch.tensor([1, 0], dtype=dtype).repeat(head_dim // 2)
    layer(torch.zeros(1, 301 * 6, 8, dtype=dtype), (301, 2, 3))
    cos, sin = WanRotaryPosEmbed(head_dim, (1, 1, 1), 512)(torch.zeros(1, 1, 301, 2, 3))
    expected = torch.stack([cos[..., ::2], sin[..., ::2]], 4).flatten(3).float()
    torch.testing.assert_close(layer.attention.q.float(), expected, atol=4e-3 if dtype.itemsize == 2 else 1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["bsa", "softpick", SPARSE])
def test_weights_file_is_the_same_for_every_variant(tmp_path, attention):
    path, trained = tmp_path / "layer.safetensors", make(attention)
    save_file(trained.state_dict(), path)
    with safe_open(path, "pt") as file:
        assert {name: file.get_slice(name).get_shape() for name in file.keys()} == {  # noqa: SIM118 (not iterable)
            "to_q.weight": [128, 48],
            "to_q.bias": [128],
            "to_k.weight": [64, 48],
            "to_k.bias": [64],
            "to_v.weight": [64, 48],
            "to_v.bias": [64],
            "norm_q.weight": [32],
            "norm_k.weight": [32],
            "to_out.weight": [48, 128],
            "to_out.bias": [48],
        }
    with torch.device("meta"):
        loaded, dense = make(attention), make()
    for layer in (loaded, dense):
        layer.load_state_dict(load_file(path), assign=True)
    assert torch.equal(loaded(tokens(), GRID), trained(tokens(), GRID))
    assert torch.equal(dense(tokens(), GRID), make()(tokens(), GRID))


@pytest.mark.filterwarnings("error")
def test_autocast():
    layer, x = make().to(ANYWHERE), tokens().to(ANYWHERE)
    with torch.autocast(ANYWHERE, torch.bfloat16):
        out = layer(x, GRID)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), layer(x, GRID), atol=1e-2, rtol=0)


@pytest.mark.slow
def test_fullgraph_at_several_grids():
    torch.compiler.reset()
    layer = make({**SPARSE, "chunk": [4, 4, 4]}).to(ANYWHERE)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for index, grid in enumerate([(5, 6, 7), (6, 9, 10), (7, 11, 5)]):
        x = [tokens(Grid(*grid).tokens + 7).to(ANYWHERE)]
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            torch.testing.assert_close(*(oracle.results(partial(call, grid=grid), x) for call in (compiled, layer)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SelfAttention(48, 5), ValueError, "heads must divide dim, 48, unless head_dim is given, got 5"),
        (lambda: SelfAttention(48, 0), ValueError, "heads must be at least 1"),
        (lambda: SelfAttention(48.0, 4), TypeError, "dim must be an integer"),
        (lambda: SelfAttention(512, 1), ValueError, "head_dim .* 6 to 256, got 512"),
        (lambda: make(head_dim=33), ValueError, "must be even"),
        (lambda: make(kv_heads=3), ValueError, "kv_heads must divide the 4 heads, got 3"),
        (lambda: make(rope_theta=0), ValueError, "rope_theta must be above 0"),
        (lambda: make("bas"), vidattn.ConfigError, "Did you mean 'bsa'"),
        (lambda: make(torch.nn.Identity()), TypeError, "attention must be a type's name"),
        (lambda: make()(tokens()[0], GRID), ValueError, r"x must have the shape \[B, S, dim\]"),
        (lambda: make()(tokens()[..., :8], GRID), ValueError, r"x must have the shape \[B, S, 48\]"),
        (lambda: make()(tokens(20), GRID), ValueError, "needs 109 tokens, but the sequence has 20"),
        (lambda: make()(tokens(), None), TypeError, "grid must be a Grid"),
        (lambda: make()(tokens(), GRID, key_mask=torch.ones(2, 114)), TypeError, "key_mask must be bool"),
    ],
)
def test_wrong_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
