"""Registering and building variants, and the dense one."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
import torch
from pydantic import Field
from torch.nn import functional as F

import vidattn
from tests.helpers.oracle import ANYWHERE
from vidattn import ConfigError
from vidattn.variants import registry

if TYPE_CHECKING:
    from decimal import Decimal


@dataclasses.dataclass
class Box:
    side: int


class Typed(vidattn.Attention):
    def __init__(
        self,
        share: float | None = 0.5,
        size: "tuple[int, int, int]" = (1, 1, 1),
        mode: Literal["soft", "hard"] = "soft",
        count: Annotated[int, Field(gt=0)] = 1,
        label: str = "",
        flag: bool = False,
        box: Box = None,
        exotic: "Decimal | None" = None,
    ):
        super().__init__()
        if share is not None and share > 1:
            raise ValueError(f"with this size, share must be at most 1, got {share}")
        self.keys = dict(share=share, size=size, mode=mode, count=count, label=label, flag=flag, box=box, exotic=exotic)


class Untyped(vidattn.Attention):
    def __init__(self, needed, share=0.5, size=(1, 1)):
        super().__init__()
        self.keys = dict(needed=needed, share=share, size=size)


class Forwarding(Typed):
    def __init__(self, extra: int = 0, **others):
        super().__init__(**others)
        self.given = others


class Bare(vidattn.Attention):
    pass


@pytest.fixture(autouse=True)
def _variants(monkeypatch):
    monkeypatch.setattr(registry, "VARIANTS", dict(registry.VARIANTS))
    for cls in (Typed, Untyped, Forwarding, Bare):
        assert vidattn.register(cls.__name__)(cls) is cls


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("share", "75%", 0.75),
        ("share", "87.5 %", 0.875),
        ("share", "75e-2", 0.75),
        ("share", 1, 1.0),
        ("share", None, None),
        ("share", "None", None),
        ("size", [4, 4, 8], (4, 4, 8)),
        ("size", "4x4x8", (4, 4, 8)),
        ("size", "4 \N{MULTIPLICATION SIGN} 4 X 8", (4, 4, 8)),
        ("size", "(4, 4, 8)", (4, 4, 8)),
        ("mode", "Hard", "hard"),
        ("count", "3", 3),
        ("label", "75%", "75%"),
        ("flag", True, True),
        ("box", {"side": "2"}, Box(2)),
        ("box", None, None),
        ("exotic", "as it is", "as it is"),
    ],
)
def test_annotations_convert_the_values(key, given, expected):
    value = vidattn.build({"type": "typed", key: given}).keys[key]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "typed", "shrae": 1}, "config: shrae: unknown key 'shrae'. Did you mean 'share'?"),
        ({"type": "typed", "share": "lots"}, "share: input should be a valid number"),
        ({"type": "typed", "share": "0,75"}, "as in 0.75"),
        ({"type": "typed", "share": False}, "not true or false"),
        ({"type": "typed", "share": 75}, "config: share: with this size, share must be at most 1, got 75"),
        ({"type": "typed", "size": [True, 4, 4]}, "not true or false"),
        ({"type": "typed", "size": "4x4"}, "size: too few items, got '4x4'"),
        ({"type": "typed", "size": [4, 4, 4, 4]}, "at most 3 items"),
        ({"type": "typed", "count": 1.5}, "count: input should be a valid integer"),
        ({"type": "typed", "count": 0}, "greater than 0"),
        ({"type": "typed", "mode": "firm"}, "'soft' or 'hard'"),
        ({"type": "untyped"}, "the key 'needed' is missing"),
        ({"type": "forwarding", "shrae": 1}, "config: shrae: .*unexpected keyword"),
        ({"type": "bare", "share": 1}, "unknown key 'share'"),
        ({"type": "dense", 3: 1}, "unknown key 3"),
        ({"type": "desne"}, "type: unknown type 'desne'. Did you mean 'dense'?"),
        ({"type": ["dense"]}, "unknown type"),
        ({"tpye": "dense"}, "Did you mean 'type'?"),
        ({}, "'type' is missing"),
        ("dense", "expected a mapping such as {type: dense}"),
    ],
)
def test_a_wrong_mapping_names_its_key(config, message):
    with pytest.raises(ConfigError, match=message):
        vidattn.build(config)


def test_without_annotations_the_defaults_guide_and_lists_are_not_shared():
    config = {"type": "untyped", "needed": ["1x1"], "share": "25%", "size": "2x3"}
    keys = vidattn.build(config).keys
    assert keys == dict(needed=["1x1"], share=0.25, size=(2, 3))
    assert keys["needed"] is not config["needed"]


def test_only_the_given_keys_are_passed_and_a_base_class_converts_its_own():
    assert vidattn.build({"type": "forwarding", "extra": 1, "size": "1x2x3"}).given == {"size": (1, 2, 3)}


def test_a_variant_without_forward_says_so():
    with pytest.raises(NotImplementedError, match="Bare must define forward"):
        vidattn.build({"type": " BARE "})(None, None, None)


def test_register_refuses_clashes_but_not_a_redefinition():
    with pytest.raises(ValueError, match=r"taken by vidattn\.variants\.dense\.Dense"):
        vidattn.register("Dense")(Bare)
    with pytest.raises(TypeError, match=r"subclass of vidattn\.Attention"):
        vidattn.register("linear")(torch.nn.Linear)
    with pytest.raises(TypeError, match="takes the name"):
        vidattn.register(Bare)
    with pytest.raises(ValueError, match="name must consist"):
        vidattn.register("two words")
    for _ in range(2):

        @vidattn.register("cell")
        class Cell(vidattn.Attention):
            pass

        assert type(vidattn.build({"type": "cell"})) is Cell


@pytest.mark.slow
def test_importing_loads_neither_diffusers_nor_triton():
    code = "import sys, vidattn; vidattn.build({'type': 'dense'}); print({'diffusers', 'triton'} & set(sys.modules))"
    root = Path(vidattn.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "set()"


def _qkv(kv_heads=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 9, 4, 16), (2, 11, kv_heads, 16), (2, 11, kv_heads, 16)
    return [torch.randn(shape, generator=generator).to(ANYWHERE, dtype).requires_grad_() for shape in shapes]


def _sdpa(q, k, v, **options):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("masked", [False, True])
def test_dense_is_sdpa_bit_for_bit(dtype, kv_heads, masked):
    q, k, v = _qkv(kv_heads, dtype)
    key_mask = torch.arange(22, device=ANYWHERE).view(2, 11) % 3 > 0 if masked else None
    mask = key_mask[:, None, None] if masked else None
    out = vidattn.build({"type": "dense"})(q, k, v, grid=(1, 3, 3), key_mask=key_mask, scale=0.3)
    assert torch.equal(out, _sdpa(q, k, v, attn_mask=mask, scale=0.3, enable_gqa=kv_heads < 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dense_ignores_masked_keys_whatever_they_hold(dtype):
    q, k, v = _qkv(2, dtype)
    key_mask = torch.arange(11, device=ANYWHERE) < torch.tensor([[5], [0]], device=ANYWHERE)
    with torch.no_grad():
        k[~key_mask], v[~key_mask] = torch.nan, torch.inf
    out = vidattn.build({"type": "dense"})(q, k, v, key_mask=key_mask)
    expected = _sdpa(q[:1], k[:1, :5], v[:1, :5], enable_gqa=True)
    tolerance = dict(atol=1e-5 if dtype == torch.float32 else 5e-2, rtol=1e-2)
    torch.testing.assert_close(out[:1], expected, **tolerance)
    gradients = torch.autograd.grad(out.sum(), (q, k, v))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), (q, k, v)), **tolerance)
    assert not any(x.any() for x in (out[1], gradients[0][1], gradients[1][~key_mask], gradients[2][~key_mask]))


def test_dense_checks_its_input():
    dense, (q, k, v) = vidattn.build({"type": "dense"}), _qkv()
    with pytest.raises(ValueError, match=r"^grid .* needs 10 tokens"):
        dense(q, k, v, grid=(1, 2, 5))
    with pytest.raises(ValueError, match=r"^key_grid .* needs 12 tokens"):
        dense(q, k, v, key_grid=(1, 2, 6))
    with pytest.raises(TypeError, match="key_mask must be bool"):
        dense(q, k, v, key_mask=torch.ones(2, 11, device=ANYWHERE))
