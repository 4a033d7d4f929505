"""The file of q, k and v."""

import json

import pytest
import torch
from safetensors.torch import save_file

from vidattn import Grid
from vidattn.recording.samples import Sample, load_samples, save_samples

pytestmark = pytest.mark.no_gpu

X = torch.randn(1, 2, 30, 8, generator=torch.Generator().manual_seed(0)).transpose(1, 2)
SAMPLE = Sample(X, X, X, Grid(2, 3, 4, start=6), layer=3, step=7, steps=20)


def test_samples_come_back_as_they_were_saved(tmp_path):
    half = X.bfloat16().requires_grad_()
    samples = [SAMPLE, Sample(half, half[:, :, :1], half[:, :, 1:, :4], None, None, None, None, scale=0.25)]
    save_samples(tmp_path / "qkv.safetensors", samples)
    for found, saved in zip(load_samples(tmp_path / "qkv.safetensors"), samples, strict=True):
        torch.testing.assert_close(found[:3], saved[:3], rtol=0, atol=0)
        assert found[3:] == saved[3:]
        assert type(found.grid) is type(saved.grid)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([SAMPLE._replace(grid=(4, 4, 4))], "needs 64 tokens"),
        ([SAMPLE._replace(step=20)], "step 20 of 20"),
        ([SAMPLE._replace(layer=1.5)], "layer must be"),
        ([SAMPLE._replace(q=X[0])], "q must have the shape"),
    ],
)
def test_wrong_samples_are_not_saved(tmp_path, samples, message):
    with pytest.raises(ValueError, match=message):
        save_samples(tmp_path / "qkv.safetensors", samples)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "is not a file of q, k and v, as `vidattn compare"),
        ({"format": "vidattn.qkv", "version": "2"}, "has version 2 of the format"),
        ({"format": "vidattn.qkv", "version": "1", "samples": "[{"}, "is damaged"),
        ({"format": "vidattn.qkv", "version": "1", "samples": "[]"}, "holds no samples"),
        ({"format": "vidattn.qkv", "version": "1", "samples": json.dumps([{"grid": None}])}, "is damaged.*0.k"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, header, message):
    save_file({"0.q": X.contiguous()}, tmp_path / "other.safetensors", header)
    with pytest.raises(ValueError, match=f"other.safetensors .*{message}"):
        load_samples(tmp_path / "other.safetensors")


def test_a_missing_or_cut_file_is_refused(tmp_path):
    path = tmp_path / "qkv.safetensors"
    with pytest.raises(ValueError, match="no such file"):
        load_samples(path)
    with pytest.raises(OSError, match="cannot be written"):
        save_samples(tmp_path / "absent" / "qkv.safetensors", [SAMPLE])
    save_samples(path, [SAMPLE])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"qkv\.safetensors is damaged"):
        load_samples(path)
