"""A model runs the attention that it was trained with, and finds its weights in the files that it came from."""

import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file

import vidattn
from tests import ROOT
from tests.diffusers.probes import SPARSE, VSA, fingerprint, own_weights, run, trained
from tests.helpers import tiny_models
from tests.helpers.oracle import ANYWHERE
from tests.helpers.tiny_pipelines import PIPELINES
from vidattn.config.rules import load
from vidattn.config.types import Config
from vidattn.config.writer import config_text
from vidattn.diffusers.forward.hooks import installation_of
from vidattn.diffusers.weights import checkpoints

pytestmark = [
    pytest.mark.usefixtures("hub"),
    pytest.mark.filterwarnings("ignore:the new parameters|.*has newer weights"),
]


def opened(*where, **options):
    return WanTransformer3DModel.from_pretrained(*where, **options).to(ANYWHERE)


def opened_pipeline(folder):
    return WanPipeline.from_pretrained(folder, tokenizer=None, text_encoder=None).to(ANYWHERE)


def runs(model, config):
    return len({config_text(Config(each.rules)) for each in (installation_of(model).config, load(config))}) == 1


def publish(folder, **options):
    """Writes a model as FastWan's publisher does. Returns its inputs, and its output under the preset."""
    model, inputs = tiny_models.wan()
    expected = run(trained(model, "fastwan"), inputs)
    model.save_pretrained(folder, **options)
    file = next(Path(folder).glob("*.safetensors"))
    save_file(
        {name.replace("attn1.processor.variants.vsa_0.", ""): x.clone() for name, x in load_file(file).items()}, file
    )
    return inputs, expected


@pytest.mark.parametrize("config", [VSA, SPARSE], ids=["vsa", "bsa"])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}, {"safe_serialization": False}], ids=str)
def test_a_model_runs_the_config_that_was_saved_with_it(config, options):
    model, inputs = tiny_models.wan()
    trained(model, config).save_pretrained("out", **options)
    vidattn.save(model, "out")
    vidattn.apply(reopened := opened("out"))
    assert torch.equal(run(reopened, inputs), run(model, inputs))
    vidattn.apply(reopened, sparsity=0.1)
    assert runs(reopened, config | {"sparsity": 0.1})
    vidattn.apply(reopened, "auto")
    assert runs(reopened, "auto")
    vidattn.apply(reopened)
    assert torch.equal(run(reopened, inputs), run(model, inputs))


def test_a_model_runs_the_config_under_which_its_weights_last_changed():
    model, _ = tiny_models.wan()
    vidattn.apply(model, "fastwan")
    vidattn.apply(model)
    assert runs(model, "auto")
    trained(model, VSA)
    for other in (lambda: vidattn.apply(model, "fastwan"), lambda: vidattn.remove(model)):
        other()
        vidattn.apply(model)
        assert runs(model, VSA)


def test_each_expert_finds_its_own_config_and_weights_also_without_its_pipeline():
    (pipe, _), (_, inputs) = PIPELINES["wan_22"](), tiny_models.wan()
    pipe.transformer_2.blocks[0].attn1.to_q.weight.detach().neg_()
    pipe.save_pretrained("out")
    trained(pipe.transformer, VSA), trained(pipe.transformer_2, "turbowan")
    vidattn.save(pipe, "out")
    vidattn.apply(reopened := opened_pipeline("out"))
    for name in ("transformer", "transformer_2"):
        models = [opened("out", subfolder=name), opened(f"out/{name}"), opened(f"out/{name}")]
        vidattn.apply(models[0]), vidattn.apply(models[1]), vidattn.apply(models[2], "out")
        expected = run(getattr(pipe, name), inputs)
        assert all(torch.equal(run(each, inputs), expected) for each in (getattr(reopened, name), *models))


@pytest.mark.parametrize("options", [{}, {"variant": "fp16"}], ids=str)
def test_a_publisher_s_gates_need_their_preset_and_then_load_by_themselves(options):
    inputs, expected = publish("out", **options)
    before = fingerprint(model := opened("out", **options))
    for dials in ({}, {"sparsity": 0.8}):
        with pytest.raises(ValueError, match=r'apply\(pipe, "fastwan"\)'):
            vidattn.apply(model, **dials)
    assert fingerprint(model) == before
    with warnings.catch_warnings(action="error"):
        vidattn.apply(model, "fastwan")
    assert torch.equal(run(model, inputs), expected)


def test_weights_in_memory_come_before_those_in_the_files():
    inputs, _ = publish("out")
    expected = run(model := trained(opened("out"), "fastwan"), inputs)
    vidattn.remove(model)
    vidattn.apply(model, "fastwan")
    assert torch.equal(run(model, inputs), expected)


def test_a_saved_config_s_file_brings_its_weights():
    model, inputs = tiny_models.wan()
    vidattn.save(trained(model, VSA), "out")
    shutil.copy("out/vidattn.yaml", "out/edited.yaml")
    for arguments, options in [(["out/vidattn.yaml"], {}), (["out/edited.yaml"], {}), ([], {"weights": "out"})]:
        vidattn.apply(fresh := tiny_models.wan()[0], *arguments, **options)
        assert torch.equal(run(fresh, inputs), run(model, inputs))
    schedule = vidattn.AttentionSchedule("out/vidattn.yaml", layers=2, dim=64, heads=2, head_dim=32).to(ANYWHERE)
    torch.testing.assert_close(list(schedule.parameters()), list(own_weights(model).values()), rtol=0, atol=0)


@pytest.mark.parametrize("last", ["save", "save_pretrained"])
@pytest.mark.parametrize("config", [(), ("out",), (VSA,)], ids=["no config", "the folder", "a mapping"])
def test_the_file_that_was_written_last_has_the_weights(last, config):
    model, inputs = tiny_models.wan()
    writers = {"save": lambda: vidattn.save(model, "out"), "save_pretrained": lambda: model.save_pretrained("out")}
    trained(model, VSA)
    for write in writers.values():
        write()
    trained(model, VSA)
    writers[last]()
    vidattn.apply(reopened := opened("out"), *config)
    assert torch.equal(run(reopened, inputs), run(model, inputs))


@pytest.mark.parametrize("kind", ["vsa", "sla"])
def test_a_released_folder_is_found_and_can_be_saved_again(kind):
    shutil.copytree(ROOT / "tests/released/50bc2a3/saved" / kind, "out")
    vidattn.apply(model := opened("out"))
    assert runs(model, "out/vidattn.yaml") and all(x.all() for x in own_weights(model).values())
    vidattn.save(trained(model, "out/vidattn.yaml"), "out")
    vidattn.apply(reopened := opened("out"))
    torch.testing.assert_close(own_weights(reopened), own_weights(model), rtol=0, atol=0)


def test_a_model_that_was_trained_on_with_another_variant_does_not_run_the_saved_one():
    model, inputs = tiny_models.wan()
    vidattn.save(trained(model, VSA), "out")
    trained(model, "turbowan").save_pretrained("out")
    with pytest.raises(ValueError, match="turbowan"):
        vidattn.apply(reopened := opened("out"))
    vidattn.apply(reopened, "turbowan")
    assert torch.equal(run(reopened, inputs), run(model, inputs))


def test_one_expert_that_was_saved_alone_goes_to_that_expert_or_is_refused():
    (pipe, _), (_, inputs) = PIPELINES["wan_22"](), tiny_models.wan()
    pipe.save_pretrained("out")
    second = trained(opened("out/transformer_2"), VSA)
    vidattn.save(second, "out")
    vidattn.apply(reopened := opened_pipeline("out"))
    assert runs(reopened.transformer, "auto") and torch.equal(run(reopened.transformer_2, inputs), run(second, inputs))
    Path("out/vidattn.safetensors").unlink()
    vidattn.save(trained(pipe.transformer_2, VSA), "out")
    with pytest.raises(ValueError, match="does not tell which"):
        vidattn.apply(opened_pipeline("out"))


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_a_cast_is_no_training(cast):
    vidattn.apply(model := trained(tiny_models.wan()[0], VSA), sparsity=0.1)
    vidattn.apply(model.to(cast))
    assert runs(model, VSA)


def test_the_config_of_another_save_brings_its_own_weights_and_needs_them():
    model, inputs = tiny_models.wan()
    for folder in "ab":
        vidattn.save(trained(model, VSA), folder)
    fresh = tiny_models.wan()[0]
    for folder in "ab":
        vidattn.apply(fresh, f"{folder}/vidattn.yaml")
    assert torch.equal(run(fresh, inputs), run(model, inputs))
    Path("b/vidattn.safetensors").unlink()
    with pytest.raises(ValueError, match=r"no vidattn\.safetensors lies beside it"):
        vidattn.apply(tiny_models.wan()[0], "b/vidattn.yaml")


def test_only_the_files_that_a_model_came_from_count():
    inputs, expected = publish("out", variant="ema")
    (plain := tiny_models.wan()[0]).blocks[0].attn1.to_q.weight.detach().mul_(1.1)
    plain.save_pretrained("out")
    shutil.copytree("out", "checkpoint"), shutil.move("checkpoint", "out"), Path("out/vae").mkdir()
    Path("out/vae/diffusion_pytorch_model.safetensors").write_text("version https://git-lfs")
    vidattn.apply(ema := opened("out", variant="ema"), "fastwan")
    assert torch.equal(run(ema, inputs), expected)
    for model in (opened("out"), WanTransformer3DModel.from_config(ema.config)):
        vidattn.apply(model)
        assert runs(model, "auto")


def test_a_relative_path_is_found_after_a_change_of_directory(monkeypatch):
    model, inputs = tiny_models.wan()
    trained(model, VSA).save_pretrained("out")
    vidattn.save(model, "out")
    first, second = opened("out"), opened("out")
    monkeypatch.setenv("PWD", str(Path.cwd()))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    vidattn.apply(first)
    assert torch.equal(run(first, inputs), run(model, inputs))
    shutil.rmtree("../out")
    with pytest.warns(UserWarning, match="cannot find 'out'"):
        vidattn.apply(second)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache of the hub. `cache.add(revision)` returns that revision's folder on the hub, and its snapshot."""
    cache = SimpleNamespace(root=tmp_path / "elsewhere", fetched=[])

    def add(revision):
        return tmp_path / "remote" / revision, cache.root / "models--owner--name/snapshots" / revision

    def tree(repo_id, revision, cache_dir):
        remote = add(revision)[0]
        return [SimpleNamespace(path=path.relative_to(remote).as_posix()) for path in remote.rglob("*")]

    def download(name, *, allow_patterns, revision, cache_dir):
        assert (name, cache_dir) == ("owner/name", cache.root)
        remote, snapshot = add(revision)
        for file in allow_patterns:
            if (remote / file).is_file() and not (snapshot / file).exists():
                cache.fetched.append(shutil.copy(remote / file, snapshot / file).name)
        return str(snapshot)

    cache.add = add
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", tree)
    monkeypatch.setattr(checkpoints, "snapshot_download", download)
    return cache


@pytest.mark.parametrize("arguments", [{}, {"config": "owner/name"}, {"config": VSA, "weights": "owner/name"}], ids=str)
def test_the_hub_is_read_at_the_model_s_revision_and_into_its_cache(cache, arguments):
    (pipe, _), (remote, snapshot) = PIPELINES["wan"](), cache.add("abc")
    pipe.save_pretrained(snapshot)
    vidattn.save(trained(pipe, VSA), remote)
    vidattn.apply(reopened := opened_pipeline(snapshot), **arguments)
    torch.testing.assert_close(own_weights(reopened.transformer), own_weights(pipe.transformer), rtol=0, atol=0)


def test_an_ordinary_model_downloads_nothing(cache, monkeypatch):
    PIPELINES["wan_22"]()[0].save_pretrained(snapshot := cache.add("abc")[1])
    monkeypatch.setattr(checkpoints, "snapshot_download", None)
    for model in (opened_pipeline(snapshot), opened(snapshot, subfolder="transformer_2")):
        vidattn.apply(model)
        assert runs(getattr(model, "transformer", model), "auto")


def test_a_transformer_from_the_hub_is_told_among_the_cached_revisions_by_its_weights(cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.root))
    (other := tiny_models.wan()[0]).blocks[0].attn1.to_q.weight.detach().neg_()
    inputs, expected = publish(folder := cache.add("abc")[1] / "transformer")
    other.save_pretrained(cache.add("def")[1] / "transformer")
    (model := opened(folder)).register_to_config(_name_or_path="owner/name")
    vidattn.apply(model, "fastwan")
    assert torch.equal(run(model, inputs), expected)

    publish(cache.add("def")[1] / "transformer")
    (model := opened(folder)).register_to_config(_name_or_path="owner/name")
    with pytest.raises(ValueError, match="cannot tell whether"):
        vidattn.apply(model, "fastwan")
