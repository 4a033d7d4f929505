"""A value may be spelt in the same ways in a file, in a mapping, for the schema and on the command line."""

import json

import pytest
from jsonschema import Draft7Validator

import vidattn
from vidattn.cli import commands
from vidattn.cli.bench import measuring
from vidattn.config import spellings
from vidattn.config.reader import read
from vidattn.config.rules import load
from vidattn.config.schema import schema_text
from vidattn.variants.registry import VARIANTS


class Keys(vidattn.Attention):
    def __init__(
        self,
        sparsity: float = 0.5,
        gain: float = 1.0,
        count: int | None = 1,
        flag: bool = False,
        size: tuple[int, int, int] = (1, 1, 1),
    ):
        super().__init__()
        self.keys = dict(sparsity=sparsity, gain=gain, count=count, flag=flag, size=size)


VALIDATOR = Draft7Validator(json.loads(schema_text({"keys": Keys})))
SIZES = ["2x4x8", "2X4X8", "2 \N{MULTIPLICATION SIGN} 4 \N{MULTIPLICATION SIGN} 8", "2*4*8", "2, 4, 8", "(2,4,8)"]
SHARES = ["7.5%", "7.5 %", "+07.50%", "0.075", ".075", "+0.075"]
SPELLINGS = [
    *(("size", text, (2, 4, 8)) for text in SIZES),
    *(("sparsity", text, 0.075) for text in SHARES),
    *(("gain", text, 1000.0) for text in ["1e3", "1E+3", "1_000", "01000", "1000.", "100000%"]),
    *(("count", text, 10) for text in ["10", "+10", "010", "1_0", "1__0"]),
    *(("count", text, None) for text in ["none", "None", "NONE"]),
    *(("flag", case(word), truth) for word, truth in spellings.TRUTHS.items() for case in (str.lower, str.title)),
]


@pytest.mark.parametrize("quote", ["", "'"])
@pytest.mark.parametrize(("key", "text", "expected"), SPELLINGS)
def test_the_reader_and_the_schema_take_a_spelling(key, text, expected, quote, tmp_path, monkeypatch):
    monkeypatch.setitem(VARIANTS, "keys", Keys)
    path = tmp_path / "config.yaml"
    path.write_text(f"type: keys\n{key}: {quote}{text}{quote}", encoding="utf-8")
    for value in load(path).rules[0].build().keys[key], vidattn.build({"type": "keys", key: text}).keys[key]:
        assert (value, type(value)) == (expected, type(expected))
    VALIDATOR.validate(read(path)[0])


@pytest.mark.parametrize("text", ["100.1%", "-1%", "1.01", "10", "-0.5", "%", ""])
def test_the_schema_keeps_a_share_within_its_range(text):
    assert not VALIDATOR.is_valid({"type": "keys", "sparsity": text})


@pytest.mark.parametrize("text", SIZES)
def test_the_command_takes_sizes(text, capsys, monkeypatch):
    monkeypatch.setattr(measuring, "SECONDS", 0)
    commands.main(["bench", "dense", "--grid", text, "--heads", "1", "--head-size", "16"])
    assert "grid 2x4x8 " in capsys.readouterr().out


@pytest.mark.parametrize("text", ["750%", "750 %", "75e-1", " 7.5", "07.5"])
def test_the_command_takes_a_share(text):
    with pytest.raises(SystemExit, match=r"^error: budget must be .* got 7\.5$"):
        commands.main(["tune", "--model", ".", "--prompt", "a cat", "--budget", text])


@pytest.mark.parametrize("text", ["100%", "50%", "0%", " 6400.0 % "])
@pytest.mark.parametrize(
    ("name", "key"),
    [("topk", "top_k"), ("cluster", "reuse"), ("cluster", "block"), ("keys", "count"), ("keys", "flag")],
)
def test_a_percentage_is_no_count_or_flag(name, key, text, tmp_path, monkeypatch):
    monkeypatch.setitem(VARIANTS, "keys", Keys)
    path = tmp_path / "config.yaml"
    path.write_text(f"type: {name}\n{key}: {text}", encoding="utf-8")
    message = "boolean|true or false" if key == "flag" else "expected a count, not a percentage"
    for read_config in (lambda: load(path), lambda: vidattn.build({"type": name, key: text})):
        with pytest.raises(vidattn.ConfigError, match=f"{key}: .*({message})"):
            read_config()


@pytest.mark.parametrize("window", ["100%", ["100%", 1, 1]])
def test_a_percentage_is_no_size(window):
    with pytest.raises(vidattn.ConfigError, match="window"):
        vidattn.build({"type": "tile", "window": window})


@pytest.mark.parametrize("value", [10.0, "10.0", "1e1"])
def test_a_whole_decimal_is_still_a_count(value):
    assert vidattn.build({"type": "topk", "top_k": value}).top_k == 10
