"""Versions that are too old are refused by name."""

import platform
import runpy

import diffusers
import pytest
import torch

import vidattn
from tests.helpers import tiny_models
from vidattn.core import versions
from vidattn.diffusers.extra import require
from vidattn.diffusers.forward.hooks import installation_of


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0a0+eb65b36914.nv26.02", "2.11.0.dev20260101+cu130", "3.0"])
def test_any_build_of_a_pytorch_that_is_new_enough_passes(version):
    assert not versions.is_too_old("torch", version)


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (torch, "__version__", "2.9.1+cu128", "PyTorch 2.11 or later, and this is 2.9.1"),
        (platform, "python_version", lambda: "3.10.11", "Python 3.11 or later, and this is 3.10.11"),
    ],
)
def test_an_old_python_or_pytorch_is_refused(monkeypatch, owner, name, value, message):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(ImportError, match=message):
        runpy.run_path(versions.__file__)


def test_a_model_of_an_old_diffusers_names_the_extra(monkeypatch):
    model = tiny_models.wan()[0]
    monkeypatch.setattr(diffusers, "__version__", "0.35.2")
    require.cache_clear()
    with pytest.raises(ImportError, match=r"diffusers 0\.43 or later, but 0\.35\.2 is installed.*\[diffusers\]"):
        vidattn.apply(model, "bsa")
    assert installation_of(model) is None
