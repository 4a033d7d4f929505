"""Keys that hold more video than the queries draw a warning if `key_grid` is forgotten, and text does not."""

import warnings
from functools import partial

import pytest
import torch

import vidattn
from tests.helpers.any_variant import build_any
from tests.helpers.oracle import inputs
from vidattn.variants.registry import VARIANTS

pytestmark = pytest.mark.filterwarnings("error:.*key_grid", "ignore:softpick")


def attend(layer, queries, keys, device="meta", **grids):
    return layer(*inputs(device, queries, keys, heads=1, size=4), **grids)


@pytest.mark.parametrize("name", sorted(VARIANTS))
def test_a_forgotten_key_grid(name):
    call = partial(attend, build_any({"type": name}), 3 * 16, 12 * 16, "cpu", grid=(3, 4, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = call()
    assert sum("key_grid" in str(warning.message) for warning in caught) == (name not in ("dense", "softpick"))
    assert torch.equal(call(key_grid=(3, 4, 4)), out)
    assert call(key_grid=(12, 4, 4)).shape == out.shape


@pytest.mark.parametrize(
    ("grid", "queries", "keys"),
    [
        ((3, 30, 52), 3 * 1560, 4 * 1560),
        ((3, 30, 52), 3 * 1560 + 226, 12 * 1560 + 226),
        ((3, 30, 52), 3 * 1560, 12 * 1560 + 77),
        ((3, 15, 26), 3 * 390, 3 * 1560),
    ],
    ids=["one more frame", "text on both sides", "text in the keys", "larger pictures"],
)
def test_more_video_warns(grid, queries, keys):
    with pytest.warns(UserWarning, match="key_grid"):
        attend(vidattn.build({"type": "bsa"}), queries, keys, grid=grid)


@pytest.mark.parametrize(
    ("grid", "in_queries", "in_keys"),
    [
        ((3, 4, 4), 9 * 16, 9 * 16),
        ((3, 4, 4), 0, 77),
        ((4, 8, 8), 0, 64),
        ((21, 16, 16), 0, 512),
        ((1, 30, 52), 0, 1000),
        ((3, 4, 4), 9 * 16, 0),
    ],
)
def test_text_does_not_warn(grid, in_queries, in_keys):
    video = vidattn.Grid(*grid).tokens
    out = attend(vidattn.build({"type": "bsa"}), video + in_queries, video + in_keys, grid=grid)
    assert out.shape[1] == video + in_queries


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_warning_does_not_break_a_graph(dynamic):
    torch.compiler.reset()
    layer = vidattn.build({"type": "bsa"})
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    attend(compiled, 3 * 30, 3 * 30 + 7, "cpu", grid=(3, 5, 6))
    with pytest.warns(UserWarning, match="key_grid"):
        out = attend(compiled, 3 * 30, 12 * 30, "cpu", grid=(3, 5, 6))
    assert torch.equal(out, attend(layer, 3 * 30, 12 * 30, "cpu", grid=(3, 5, 6), key_grid=(3, 5, 6)))
