"""The JSON schema for editors agrees with the loader."""

import pytest
from jsonschema import Draft7Validator

from tests import ROOT
from tests.helpers.schema import PUBLISHED, VALIDATOR
from vidattn import ConfigError
from vidattn.config.arguments import value_schemas
from vidattn.config.reader import presets, read
from vidattn.config.rules import load
from vidattn.config.schema import schema_text
from vidattn.variants.registry import VARIANTS

BUILT_IN = {name: cls for name, cls in VARIANTS.items() if cls.__module__.startswith("vidattn.")}


def override(where):
    return f"{{attention: bsa, overrides: [{{{where}, attention: dense}}]}}"


@pytest.fixture
def file(tmp_path):
    def file(text):
        (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
        return tmp_path / "config.yaml"

    return file


def test_the_published_schema_is_current():
    assert schema_text(BUILT_IN) + "\n" == PUBLISHED, "run `vidattn schema > configs/schema.json`"
    Draft7Validator.check_schema(VALIDATOR.schema)


def test_every_key_has_a_hint():
    cases = VALIDATOR.schema["definitions"]["variant"]["allOf"]
    assert all(key["description"] for case in cases for key in case["then"]["properties"].values())


def test_the_docs_name_every_preset_and_key():
    docs = (ROOT / "docs/configs.md").read_text(encoding="utf-8")
    names = {*presets(), *BUILT_IN, *(key for cls in BUILT_IN.values() for key in value_schemas(cls))}
    assert not {name for name in names if f"`{name}`" not in docs}


@pytest.mark.parametrize("preset", presets())
def test_a_preset_is_valid(preset):
    VALIDATOR.validate(read(preset)[0])


@pytest.mark.filterwarnings("ignore:softpick gives")
@pytest.mark.parametrize(
    "text",
    [
        *(f"attention: {{type: bsa, sparsity: {share}}}" for share in ("75%", "87.5 %", "75e-2", "'0.75'", "0")),
        *(f"attention: {{type: tile, chunk: {sizes}}}" for sizes in ("4x4x8", "'(4, 4, 8)'", "[4, 4, 8]")),
        "attention: {type: BSA, sparsity: null, cdf_threshold: 90%, fill: Centroids, precision: 8bit}",
        "attention: {type: cluster, fill: none, block: 64, correction: true}",
        "attention: {type: topk, top_k: 8, causal: 'yes', normalizer: softpick}",
        "attention: {type: softpick, eps: 1e-5}",
        "attention: {type: radial, band: 150%}",
        "{version: 1, attention: Dense, overrides: }",
        "{type: bsa, sparsity: 0.5}",
        *map(override, ["layers: 0", "layers: [0, -1], steps: {last: 5}", "steps: {first: 0.2}"]),
        *map(override, ["steps: {from: 5, to: 50%}", "steps: {to: 100%}"]),
        *map(override, ["tokens: {below: 12_000}", "tokens: {above: '5', below: 9}", "transformer: Transformer_2"]),
    ],
)
def test_a_spelling_is_valid(file, text):
    load(file(text))
    VALIDATOR.validate(read(file(text))[0])


@pytest.mark.parametrize(
    "text",
    [
        *(f"attention: {{type: bsa, sparsity: {share}}}" for share in ("75", "'75'", "120%", "-0.5", "no", "high")),
        *(f"attention: {{type: bsa, chunk: {sizes}}}" for sizes in ("4x4", "[4, 4]", "[0, 4, 8]", "128")),
        "attention: {type: bsa, sparsty: 0.5}",
        "attention: {type: BSA, top_k: 4}",
        "attention: {type: bsa, fill: centroid}",
        "attention: {type: cluster, cdf_threshold: 90}",
        "attention: {type: topk, top_k: 2.5}",
        "attention: {type: bas}",
        "attention: {sparsity: 0.5}",
        "attention: bas",
        "{type: dense, sparsity: 0.5}",
        "{attention: bsa, sparsity: 0.5}",
        "{attention: bsa, override: []}",
        "{attention: bsa, overrides: {layers: 0, attention: dense}}",
        "{attention: bsa, overrides: [{attention: dense}]}",
        "{attention: bsa, overrides: [{layers: 0}]}",
        "{attention: bsa, version: 2}",
        "overrides: []",
        "[bsa]",
        *map(override, ["layer: 0", "layers: []", "layers: 0-3", "steps: 10", "steps: {}", "steps: {first: 2.5}"]),
        *map(override, ["steps: {first: 120%}", "steps: {first: -1}", "steps: {first: 1, to: 2}"]),
        *map(override, ["tokens: 12000", "tokens: {}", "tokens: {below: 12k}", "tokens: {below: 20%}"]),
        *map(override, ["tokens: {under: 5}", "tokens: {above: -1}", "transformer: 2", "transformer: transformer2"]),
    ],
)
def test_a_mistake_is_invalid(file, text):
    with pytest.raises(ConfigError):
        load(file(text))
    assert not VALIDATOR.is_valid(read(file(text))[0])
