"""Which kernel takes a call, as docs/kernels.md says."""

from itertools import product

import pytest
import torch

from vidattn.backends.triton import table, tiles
from vidattn.core.layouts import Band, Blocks, Tokens
from vidattn.core.params import AttentionParams
from vidattn.core.settings import override
from vidattn.core.softmax import Softmax

SOME = torch.zeros(1, 1, 128)  # for a table whose contents do not matter


def blocks(size):
    return Blocks(SOME, SOME, None, size, size, 1)


def kernels(architecture, layout=None, sizes=(64, 64), dtype=torch.half, softcap=0.0, **options):
    q, v = (torch.empty(1, 128, 2, size, dtype=dtype) for size in sizes)
    params = AttentionParams(layout or Band(), Softmax(1.0, softcap=softcap), **options)
    with override(architecture=architecture):
        features = table.features_of(q, v, params, (q, v))
        return " ".join(table.choose(rows, features).name for rows in (table.FORWARD, table.BACKWARD))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({}, "hopper hopper"),
        ({"layout": blocks(64), "sizes": (40, 48)}, "hopper hopper"),
        ({"layout": blocks(32)}, "triton triton"),
        ({"sizes": (32, 32)}, "triton triton"),
        ({"sizes": (136, 136)}, "hopper hopper"),
        ({"sizes": (36, 36)}, "triton triton"),  # Rows of 72 bytes are not aligned.
        ({"dtype": torch.float32}, "triton triton"),
        ({"layout": Band(query_bounds=torch.zeros(2))}, "hopper hopper"),
        ({"layout": Band(query_bounds=torch.zeros(3))}, "hopper triton"),  # sequences of 64 tokens
        ({"dropout": SOME}, "triton triton"),
        ({"softcap": 30.0}, "hopper triton"),
        ({"deterministic": True}, "hopper triton"),
        ({"sizes": (64, 128)}, "hopper triton"),
        ({"layout": Tokens(SOME, SOME, 64, False)}, "per-token per-token"),
    ],
)
def test_on_hopper_and_elsewhere(call, expected):
    assert kernels("sm90", **call) == expected
    for architecture in ("sm80", "sm100", "gfx942"):
        assert kernels(architecture, **call) == expected.replace("hopper", "triton")


@pytest.mark.parametrize(
    ("architecture", "size", "name"),
    [
        ("sm90", 36, "hopper-8bit"),
        ("sm90", 256, "triton-8bit"),
        ("sm80", 128, "triton-8bit"),
        ("sm86", 64, "triton-8bit"),
        ("sm89", 64, "triton-8bit"),
        ("sm120", 64, "triton-8bit"),
    ],
)
def test_eight_bits(architecture, size, name):
    assert kernels(architecture, blocks(64), (size, size), eight_bit=SOME).split()[0] == name


def test_eight_bits_are_refused_on_amd():
    with pytest.raises(ValueError, match="precision 8bit needs an NVIDIA GPU, got gfx942"):
        kernels("gfx942", blocks(64), eight_bit=SOME)


@pytest.mark.parametrize("kind", ["forward", "query_grads", "key_grads", "token_forward", "token_grads"])
def test_on_hopper_every_warp_has_rows_of_its_own(kind):
    """Triton 3.6 has built kernels that read out of bounds where two warpgroups shared 64 rows of a narrow head."""
    with override(architecture="sm90"):
        found = {tiles.tiles_for(kind, size, item_size) for size in (16, 64, 128, 256) for item_size in (2, 4)}
    rows = {each: each.block_n if kind in ("key_grads", "token_grads") else each.block_m for each in found}
    assert [each for each in found if each.num_warps > max(4, rows[each] // 16)] == []


@pytest.mark.parametrize("kind", ["key_grads", "token_grads"])
def test_on_hopper_warpgroups_share_rows_only_between_two_wide_heads(kind):
    sharing = set()
    for size, value_size, dtype in product((16, 64, 128, 256), (16, 64, 128, 256), (torch.half, torch.float32)):
        with override(architecture="sm90"):
            found = tiles.backward_tiles(kind, *(torch.empty(1, 1, 1, n, dtype=dtype) for n in (size, value_size)))
        if found.num_warps > max(4, found.block_n // 16):
            sharing.add((size, value_size, dtype))
    assert sharing == {(256, 256, torch.half)}
