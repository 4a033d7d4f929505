"""What the package writes as YAML reads back the same."""

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

import vidattn
from vidattn.config import describe
from vidattn.config.parser import parse
from vidattn.config.rules import load
from vidattn.config.writer import dump
from vidattn.variants.registry import VARIANTS

LOOKALIKES = [
    "1e3",
    "1_0",
    "On",
    "oN",
    "Null",
    "nULL",
    "~",
    "010",
    "08",
    "1:30",
    "0x1f",
    "-.iNf",
    "2026-01-01",
    "",
    "<<",
]
AWKWARD = ["a\nb", " a ", "a\N{NO-BREAK SPACE}b", "a: #b", "\x1a", "\x85\u2028", "a " * 1000]
TEXTS = st.text("0123456789+-._eE:% \n'\"#") | st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"))
SCALARS = TEXTS | st.none() | st.booleans() | st.integers(-(2**64), 2**64) | st.floats(allow_nan=False)


@pytest.mark.parametrize("one_line", [False, True])
@given(values=st.lists(SCALARS))
@example(values=LOOKALIKES + AWKWARD)
def test_values_read_back_here_and_in_pyyaml(values, one_line):
    data = {"first": values, "again": values}
    text = dump(data, one_line=one_line)
    assert repr(parse(text, "text")[0]) == repr(yaml.safe_load(text)) == repr(data)
    assert text.isascii() and ("\n" in text) != one_line


@pytest.mark.parametrize("text", LOOKALIKES + AWKWARD)
def test_a_described_variant_keeps_its_text(text, monkeypatch):
    class Labelled(vidattn.Attention):
        def __init__(self, label: str):
            super().__init__()

    monkeypatch.setitem(VARIANTS, "labelled", Labelled)
    config = {"type": "labelled", "label": text}
    assert parse(describe.variant(load(config).rules[0]), "text")[0] == config
