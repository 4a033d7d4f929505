import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import diffusers
import pytest
import tokenizers
import torch
import transformers
import yaml

import vidattn
from tests import ROOT
from tests.helpers import tiny_pipelines
from tests.helpers.any_variant import build_any
from vidattn.cli import commands
from vidattn.config.arguments import value_schemas
from vidattn.config.reader import presets
from vidattn.config.rules import load
from vidattn.diffusers.models.families import FAMILIES
from vidattn.recording import stopwatch
from vidattn.variants.registry import VARIANTS

DENSE = "{type: dense}"
TINY_BENCH = ["--grid", "2x8x16", "--heads", 1, "--head-size", 32]
TINY_TUNE = ["--prompt", "a cat", "--frames", 5, "--height", 128, "--width", 256, "--steps", 2]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        commands.main([str(argument) for argument in argv])
        return [re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def _sparse_takes_half(monkeypatch):
    monkeypatch.setattr(
        stopwatch, "timed", lambda _, work: (work(), lambda: 0.5 if hasattr(work.func, "selection") else 1)
    )


@pytest.fixture(scope="module")
def wan_folder(tmp_path_factory):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 1}, "<unk>"))
    text = transformers.UMT5Config(vocab_size=2, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = transformers.UMT5EncoderModel(text)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    parts = tiny_pipelines.wan_pipeline()[0].components | dict(tokenizer=tokenizer, text_encoder=encoder)
    folder = tmp_path_factory.mktemp("wan")
    diffusers.WanPipeline(**parts).save_pretrained(folder)
    return folder


def test_list_names_everything(run):
    names = [row[0] for row in run("list")]
    assert names == ["Variants:", *sorted(VARIANTS), "Presets:", *presets(), "Models:", *FAMILIES]
    assert all(len(row) == 2 for row in run("list", "presets") + run("list", "variants"))


def test_check_fills_in_defaults_and_resolves_the_rules(run):
    Path("my.yaml").write_text(
        "attention: {type: BSA, sparsity: 75%}\n"
        "overrides:\n"
        "  - {steps: {first: 20%}, attention: dense}\n"
        "  - {steps: {last: 1}, layers: [0, 1, -1], attention: dense}\n"
    )
    _, default, first, last, _ = run("check", "my.yaml")
    assert default == ["all", "all", "{type: bsa, sparsity: 0.75, chunk: [4, 4, 8], normalizer: softmax}"]
    assert [first, last] == [["first 20%", "all", DENSE], ["last 1", "0, 1, -1", DENSE]]
    assert run("check", "my.yaml", "--layers", 6, "--steps", 10)[1:] == [
        ["0-1", "0-5", DENSE],
        ["2-8", "0-5", default[2]],
        ["9", "0-1, 5", DENSE],
        ["9", "2-4", default[2]],
    ]


def test_check_shows_sizes_and_transformers_where_a_config_selects_by_them(run):
    Path("my.yaml").write_text(
        "attention: bsa\n"
        "overrides:\n"
        "  - {tokens: {below: 12000}, attention: dense}\n"
        "  - {transformer: transformer_2, layers: [0], attention: dense}\n"
    )
    headings, default, small, second, _ = run("check", "my.yaml")
    assert headings == ["Steps", "Layers", "Tokens", "Transformer", "Attention"]
    assert [small, second] == [["all", "all", "below 12000", "all", DENSE], ["all", "0", "all", "transformer_2", DENSE]]
    assert run("check", "my.yaml", "--layers", 3, "--steps", 2)[1:] == [
        ["0-1", "0-2", "below 12000", "transformer_2", DENSE],
        ["0-1", "0", "above 11999", "transformer_2", DENSE],
        ["0-1", "1-2", "above 11999", "transformer_2", default[4]],
        ["0-1", "0-2", "below 12000", "others", DENSE],
        ["0-1", "0-2", "above 11999", "others", default[4]],
    ]


# Between them, these set every key of every variant to a value other than its default.
CHANGED = [
    {"type": "bsa", "sparsity": "60%", "chunk": "2x4x8", "key_chunk": [4, 4, 8], "fill": "centroids"},
    {"type": "bsa", "cdf_threshold": 0.4, "normalizer": "softpick"},
    {"type": "bsa", "precision": "8bit"},
    {"type": "dense", "precision": "8bit"},
    {"type": "cluster", "sparsity": 0.6, "block": 64, "correction": "yes", "reuse": 2, "budget": "call"},
    {"type": "cluster", "cdf_threshold": "40%", "fill": "none", "precision": "8bit"},
    {"type": "cluster", "max_error": "50%"},
    {"type": "topk", "top_k": 3, "chunk": [2, 4, 8], "causal": True, "normalizer": "softpick"},
    {"type": "softpick", "eps": "1e-2", "causal": True},
    {"type": "tile", "window": [1, 2, 1], "chunk": [2, 4, 8]},
    {"type": "radial", "band": 0.2, "chunk": [2, 4, 8]},
    {"type": "nabla", "cdf_threshold": 0.3, "window": [1, 1, 1], "chunk": [2, 4, 8], "precision": "8bit"},
    {"type": "sla", "head_dim": 16, "sparsity": 0.6, "block": 64, "key_block": 128, "precision": "8bit"},
    {"type": "sla", "head_dim": 16, "linear": False},
    {"type": "vsa", "dim": 16, "heads": 1, "head_dim": 16, "sparsity": 0.6, "chunk": [2, 4, 8], "bias": False},
    {"type": "vsa", "dim": 16, "heads": 1, "head_dim": 16, "precision": "8bit"},
    {"type": "vsa", "dim": 16, "heads": 1, "head_dim": 16, "split_context": True},
]


@torch.no_grad()
def outputs(attention):
    """What a variant gives in three calls, as one with `reuse` depends on the calls before."""
    variant, generator = build_any(attention, weight=0.1), torch.Generator().manual_seed(0)
    calls = torch.randn(3, 3, 1, 1024, 2 if attention["type"] == "cluster" else 1, 16, generator=generator)
    with_context = {"grid": vidattn.Grid(3, 16, 16, start=256), "context_parts": (100, 156)}
    options = with_context if attention["type"] == "vsa" else {"grid": (4, 16, 16)}
    return torch.stack([variant(q, k, v, **options) for q, k, v in calls])


def test_the_changed_configs_set_every_key():
    built_in = {name: cls for name, cls in VARIANTS.items() if cls.__module__.startswith("vidattn.")}
    keys = {(name, key) for name, cls in built_in.items() for key in value_schemas(cls)}
    assert {(config["type"], key) for config in CHANGED for key in config.keys() - {"type"}} == keys


@pytest.mark.filterwarnings("ignore:softpick gives")
@pytest.mark.parametrize("config", CHANGED, ids="-".join)
def test_each_changed_key_shows_in_the_outputs(config):
    changed = outputs(config)
    for dropped in config.keys() - {"type", "dim", "heads", "head_dim"}:
        assert not torch.equal(outputs({key: config[key] for key in config.keys() - {dropped}}), changed), dropped


@pytest.mark.filterwarnings("ignore:softpick gives")
@pytest.mark.parametrize("config", [*presets(), *CHANGED], ids=lambda c: c if isinstance(c, str) else "-".join(c))
def test_check_prints_mappings_that_mean_the_same(run, config):
    if isinstance(config, dict):
        Path("my.yaml").write_text(yaml.safe_dump(config))
    rows = run("check", "my.yaml" if isinstance(config, dict) else config)[1:]
    for rule, printed in zip(load(config).rules, (row[-1] for row in rows if len(row) > 1), strict=True):
        Path("printed.yaml").write_text(printed)
        assert torch.equal(outputs(load("printed.yaml").rules[0].attention), outputs(rule.attention))


@pytest.mark.usefixtures("_sparse_takes_half")
def test_tune_loads_a_saved_pipeline_and_writes_both_files(run, wan_folder):
    printed = run("tune", "--model", wan_folder, *TINY_TUNE, "--budget", "50%", "--candidates", "bsa-warmup")
    assert "2.00x" in printed[0][0]
    assert [rule.attention for rule in load("tuned.yaml").rules] == [load("bsa-warmup").rules[0].attention]
    assert "num_frames 5, height 128, width 256, 2 steps, prompt 'a cat'" in Path("tuned.yaml").read_text()
    assert Path("tuned.tuning.png").is_file()


@pytest.mark.usefixtures("_sparse_takes_half")
def test_the_example_tunes_the_demo_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tune.py", "--frames", "1", "--steps", "1", "--candidates", "bsa"])
    runpy.run_path(str(ROOT / "examples/tune.py"), run_name="__main__")
    assert load(tmp_path / "outputs/tuned.yaml").rules


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["tnue"], "invalid choice"),
        (["check", "bsa-warmpu"], "Did you mean 'bsa-warmup'"),
        (["check", "bsa", "--layers", 2], "together"),
        (["bench", "--grid", "21x30"], "three sizes"),
        (["bench", "--grid", "0x3x3"], "above 0"),
        (["bench", *TINY_BENCH, "--head-size", 300], "head size from 1 to 256"),
        (["tune", "--prompt", "a cat"], "--model"),
        (["tune", "--model", "./missing", *TINY_TUNE], "neither a folder nor a hub name"),
        (["tune", "--model", ".", *TINY_TUNE], "no model_index.json"),
        (["tune", "--model", ".", *TINY_TUNE, "--budget", 5], "as 0.05 is 5%"),
        (["tune", "--model", ".", *TINY_TUNE, "--budget", "low"], "such as 0.05 or 5%"),
        (["tune", "--model", ".", *TINY_TUNE, "--seed", 2**64], "64 bits"),
        (["tune", "--model", ".", *TINY_TUNE, "--output", "my.txt"], ".yaml or .yml"),
        (["tune", "--model", ".", *TINY_TUNE, "--candidates", "dense"], "other than dense"),
    ],
)
def test_wrong_input_gives_one_line(run, capsys, tmp_path, argv, message):
    with pytest.raises(SystemExit) as stop:
        run(*argv)
    (line,) = (capsys.readouterr().err if stop.value.code == 2 else stop.value.code).splitlines()
    assert line.startswith("error: ") and message in line
    assert not any(tmp_path.iterdir())


def test_the_pipelines_own_refusal_gives_one_line(run, wan_folder):
    with pytest.raises(SystemExit, match=r"^error: .*divisible by 16"):
        run("tune", "--model", wan_folder, *TINY_TUNE, "--height", 30)


@pytest.mark.slow
def test_the_module_runs_without_importing_diffusers_or_the_compiler():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"] == {"vidattn": "vidattn.cli:main"}
    command = [sys.executable, "-X", "importtime", "-m", "vidattn", "list", "models"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.split() == list(FAMILIES)
    assert not re.search(r"\| +(diffusers|torch\._dynamo)$", result.stderr, re.MULTILINE)
