"""Whatever text a config holds, an error about it is one short line that a terminal can print."""

import json
from typing import Annotated

import pytest
from pydantic import AfterValidator

import vidattn
from vidattn import ConfigError
from vidattn.config.rules import load
from vidattn.variants.registry import VARIANTS


def refuse(text):
    raise ValueError(f"{text} is refused")


class Echo(vidattn.Attention):
    """Repeats the text in the messages of its constructor and of pydantic."""

    def __init__(self, label: str = "", checked: Annotated[str, AfterValidator(refuse)] = "", **others):
        super().__init__(**others)
        raise ValueError(f"label {label} is refused")


TEXTS = {"codes": "\x1b[2J\x07\r\nfake\x9b\u202e", "long": "x" * 300_000, "long codes": "\x1b" * 50_000}
# Each is a file with @ for the text, and the cause that its error must still name.
FILES = {
    "{type: bsa, ? @ : 1}": "unknown key",
    "{attention: bsa, ? @ : 1}": "unknown key",
    "{attention: bsa, overrides: [{steps: {? @ : 1}, attention: bsa}]}": "unknown key",
    "{? @ : 1, ? @ : 2}": "is repeated from line 1",
    "{? @ : {<<: @}}": "can merge only mappings",
    "{attention: {? @ : 1}}": "'type' is missing",
    "{type: @}": "unknown type",
    "{version: @}": "reads version 1",
    "{type: bsa, sparsity: @}": "valid number",
    "{type: bsa, chunk: [@, 4, 4]}": "valid integer",
    "{type: bsa, fill: @}": "'centroids'",
    "{attention: bsa, overrides: @}": "expected a list",
    "{attention: bsa, overrides: [{layers: @, attention: bsa}]}": "expected layer numbers",
    "{attention: bsa, overrides: [{steps: {first: @}, attention: bsa}]}": "expected a count of steps",
    "{type: echo, label: @}": "is refused",
    "{type: echo, checked: @}": "is refused",
    "{type: echo, ? @ : 1}": "unexpected keyword",
    "@": "expected a mapping",
}


def message_of(source):
    with pytest.raises(ConfigError) as raised:
        load(source)
    message = str(raised.value)
    assert message.isprintable() and len(message) < 1000
    return message


@pytest.fixture
def message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(VARIANTS, "echo", Echo)

    def message(text, name="mine.yaml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return message_of(name)

    return message


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("file", FILES)
def test_text_in_a_key_or_a_value(message, file, text):
    found = message(file.replace("@", json.dumps(TEXTS[text])))
    assert found.startswith("mine.yaml:1: ") and FILES[file] in found


LONG = {
    "no complete anchor": "type: *" + "a" * 900_000,
    "is not allowed": "type: !" + "%1B" * 300_000 + " bsa",
    "decimal point": "type: bsa\nsparsity: 0," + "5" * 900_000,
    "reads version 1": "version: [&a [" + f"{'x' * 50}, " * 6 + "], &b [" + "*a, " * 6 + "], [" + "*b, " * 6 + "]]",
    "can merge only": "".join(f"{{{letter * 40}: " for letter in "abcdefghijklmnopqrstuvwxyz") + "{<<: 1}" + "}" * 26,
}


@pytest.mark.parametrize("cause", LONG)
def test_a_long_anchor_tag_number_list_or_path(message, cause):
    assert cause in message(LONG[cause])


@pytest.mark.parametrize("text", TEXTS)
def test_text_in_place_of_a_file_name(text):
    assert "': no such file or preset" in message_of(TEXTS[text])


def test_only_an_unusual_name_is_quoted(message):
    assert message("attention: {type: bsa, top_k: 1}", "my config.yaml").startswith(
        "my config.yaml:1: attention.top_k: "
    )
    found = message('attention: {type: bsa, "a.b\\e": 1}', "my\x1b.yaml")
    assert found.startswith(r"'my\x1b.yaml':1: attention['a.b\x1b']: unknown key 'a.b\x1b'. ")
