"""The parts of the quality benchmark that users run on their own models."""

import json
import sys

import pytest
from safetensors.torch import save_file

from benchmarks import quality
from benchmarks.capture import capture
from tests import tiny_models, tiny_pipelines
from vidattn import registry


@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_capture_and_measure(name, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "VARIANTS", dict(registry.VARIANTS))
    pipe, arguments = tiny_pipelines.PIPELINES[name]()
    tensors = capture(pipe, {key: x for key, x in arguments.items() if key != "output_type"}, 1, 1, 1)
    assert tensors["q"].shape[:3] == tiny_models.GRID
    save_file(tensors, tmp_path / "tiny.safetensors")
    results = tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["", "error", str(tmp_path / "tiny.safetensors"), "--results", str(results)])
    quality.main()
    (column,) = json.loads(results.read_text()).values()
    # The tiny grid is one block, so every variant is exact.
    assert column["values"].keys() == quality.candidates(tiny_models.GRID).keys()
    assert max(column["values"].values()) < 1e-3
