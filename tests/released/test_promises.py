"""What a release promised still holds: each folder here was written by that commit, with `write.py`."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file

import vidattn
from tests.released import write
from vidattn.config.reader import presets
from vidattn.variants.registry import VARIANTS

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASES = [path.parent for path in sorted(HERE.glob("*/signatures.json"))]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def with_file(name):
    """Runs a test on the releases that have this file."""
    return pytest.mark.parametrize("release", [x for x in RELEASES if (x / name).exists()], ids=lambda path: path.name)


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text(encoding="utf-8"))


def breaks(old, new):
    """The ways in which a call that fits the parameters `old` could fail or change under `new`."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = now.pop(name)
        if kind != new_kind and (kind, new_kind) != ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is {new_kind}"
        if kind in POSITIONAL and position != new_position:
            yield f"{name} moved"
        if default is not None and default != new_default:
            yield f"{name} has the default {new_default}"
    yield from (f"{name} is required" for name, (_, kind, default) in now.items() if not default and "VAR" not in kind)


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda a, b=2, *, c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_a_broken_signature_is_seen(new, broken):
    assert any(breaks(write._parameters(lambda a, b=1, *, c=2: None), write._parameters(new))) == broken


def test_signatures(release):
    released, current = stored(release, "signatures"), write.signatures()
    assert not released.keys() - current.keys()
    faults = {name: list(breaks(old, current[name])) for name, old in released.items() if old is not None}
    assert not {name: found for name, found in faults.items() if found}


def test_flags(release):
    current = write.flags(ROOT)
    for command, flags in stored(release, "interface")["flags"].items():
        assert set(flags) <= set(current[command]), command


def test_fields_of_a_recording(release):
    released = stored(release, "interface")["record"]
    assert write.record_fields()[: len(released)] == released


@pytest.mark.filterwarnings("ignore:softpick")
def test_config_files_run_what_they_ran(release):
    """A variant may have gained keys since."""
    schedules = stored(release, "interface")["schedules"]
    assert schedules.keys() - presets().keys() == {"tuned"}
    for name, rows in schedules.items():
        for old, new in zip(rows, write.schedule(release / "configs" / f"{name}.yaml"), strict=True):
            assert old[:-1] == new[:-1] and yaml.safe_load(old[-1]).items() <= yaml.safe_load(new[-1]).items(), name


@pytest.mark.filterwarnings("ignore:softpick")
@pytest.mark.parametrize("name", write.EXACT)
@with_file("exact.safetensors")
def test_exact_variants_keep_their_results(release, device, name):
    tensors = load_file(release / "exact.safetensors", device=str(device))
    for part, found in write.exact_results(write.EXACT[name], tensors).items():
        expected = tensors[f"{name}.{part}"]
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * max(1, float(expected.abs().max())))


@with_file("runs.safetensors")
def test_weights_of_self_attention(release):
    layer, runs = write.self_attention(), load_file(release / "runs.safetensors")
    layer.load_state_dict(load_file(release / "self_attention.safetensors"))
    torch.testing.assert_close(layer(runs["x"], write.GRID), runs["layer"])


@with_file("runs.safetensors")
def test_weights_of_a_user_s_variant(release, monkeypatch):
    monkeypatch.setitem(VARIANTS, "gained", write.Gained)
    model, runs = write.gained_wan(), load_file(release / "runs.safetensors")
    model.load_state_dict(load_file(release / "user_variant.safetensors"))
    assert not torch.allclose(*runs["wan"], atol=1e-3)
    torch.testing.assert_close(write.wan_steps(model, runs["latents"], runs["text"]), runs["wan"])


@with_file("saved")
@pytest.mark.parametrize("kind", write.SAVED)
@pytest.mark.parametrize("way", ["folder", "weights", "the model's own file"])
def test_a_saved_folder_gives_its_results(release, kind, way):
    folder, runs = release / "saved" / kind, load_file(release / "saved/runs.safetensors")
    model = WanTransformer3DModel.from_pretrained(folder)
    if way == "folder":
        vidattn.apply(model, folder)
    else:
        file = "" if way == "weights" else "diffusion_pytorch_model.safetensors"
        vidattn.apply(model, write.SAVED[kind], weights=folder / file)
    torch.testing.assert_close(write.wan_steps(model, runs["latents"], runs["text"]), runs[kind])


def test_a_subclass_of_a_variant_can_wrap_its_forward():
    class Doubled(vidattn.variants.BlockSparse):
        def forward(self, q, k, v, **options):
            return 2 * super().forward(q, k, v, **options)

    q, k, v = torch.randn(3, 1, 300, 1, 8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Doubled(0.5)(q, k, v), 2 * vidattn.variants.BlockSparse(0.5)(q, k, v))
