"""Runs SGLang's real HunyuanVideo, HunyuanVideo 1.5, LTX-2 and MiniMax H3 with the plug-in. See `check_wan.py`."""

import pytest
import yaml

from tests.serving.engines.launch import error, launch

VARIANT = {"type": "bsa", "sparsity": 0.75, "chunk": [1, 4, 4]}


@pytest.fixture(scope="module")
def without_plug_in(tmp_path_factory):
    return launch("run_sglang_models", tmp_path_factory.mktemp("stock"), None, variant=VARIANT)[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_plug_in_finds_each_models_video(ranks, without_plug_in, tmp_path):
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(VARIANT))
    results, log = launch("run_sglang_models", tmp_path, config, ranks, variant=VARIANT)
    errors = {name: [error(results[name][0], x) for x in both] for name, both in without_plug_in.items()}
    print(
        *(f"\n{name}: from the reference: {own:.1e}, from dense: {dense:.1e}" for name, (dense, own) in errors.items())
    )
    assert len(errors) == 4 and "vidattn leaves" not in log
    assert all(own < 1e-5 < dense / 100 for dense, own in errors.values())
