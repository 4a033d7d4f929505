"""Reading configs as people type them, and resolving their rules."""

import re
import sys
import time
import tracemalloc

import pytest

import vidattn
from vidattn import ConfigError
from vidattn.config import describe
from vidattn.config.reader import presets, read
from vidattn.config.rules import load
from vidattn.core.runs import Step
from vidattn.variants import registry
from vidattn.variants.registry import name_of

CLEAN = """\
attention:
  type: sample
  sparsity: 0.75
  chunk: [4, 4, 4]
overrides:
  - steps: {first: 20%}
    attention: {type: dense}
  - layers: [0, -1]
    attention: {type: dense}
"""


class Sample(vidattn.Attention):
    def __init__(self, sparsity: float = 0.5, chunk: tuple[int, int, int] = (1, 1, 1)):
        super().__init__()
        if not 0 <= sparsity < 1:
            raise ValueError(f"sparsity must be below 1, got {sparsity}")
        self.keys = sparsity, chunk


@pytest.fixture(autouse=True)
def _sample(monkeypatch):
    monkeypatch.setitem(registry.VARIANTS, "sample", Sample)


@pytest.fixture
def write(tmp_path):
    def write(content, name="mine.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def _meaning(source):
    rules = load(source).rules
    return [(type(rule.build()), getattr(rule.build(), "keys", None), rule.steps, rule.layers) for rule in rules]


FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "end mark of DOS": CLEAN + "\x1a",
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    **{name: CLEAN.encode(name) for name in ("utf-32", "utf-32-le", "utf-32-be")},
    **{f"marked {name}": ("\ufeff" + CLEAN).encode(name) for name in ("utf-16-be", "utf-32-be")},
    "legacy comment": ("# caf\xe9\n" + CLEAN).encode("cp1252"),
    "no-break spaces": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "trailing blanks": CLEAN.replace("\n", " \t\n"),
    "document marks": f"---\n{CLEAN}---\n",
    "version": "version: 1\n" + CLEAN,
    "capitals": CLEAN.replace("sample", "SAMPLE").replace("dense", "Dense"),
    "percent": CLEAN.replace("0.75", "75%"),
    "exponent": CLEAN.replace("0.75", "75e-2"),
    "quoted": CLEAN.replace("0.75", "'.75'").replace("20%", '"20 %"'),
    "times": CLEAN.replace("[4, 4, 4]", "4x4x4"),
    "commas": CLEAN.replace("[4, 4, 4]", "4, 4, 4"),
    "share as a decimal": CLEAN.replace("20%", "0.2"),
    "type alone": CLEAN.replace("{type: dense}", "dense"),
    "alias": CLEAN.replace("{type: dense}", "&d {type: dense}", 1).replace(": {type: dense}", ": *d"),
    "merge": CLEAN.replace("  type: sample", "  <<: {type: sample, sparsity: 0.1}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_means_what_the_clean_file_does(write, form):
    clean = _meaning(write(CLEAN))
    assert clean[0][1] == (0.75, (4, 4, 4))
    assert _meaning(str(write(FORMS[form], "other.yml"))) == clean


def test_numbers_are_decimal(write):
    assert read(write("a: [010, 08, 1_000, 1e3, 1:30, no, ~, '1']"))[0] == {
        "a": [10, 8, 1000, 1e3, "1:30", False, None, "1"]
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[&a 1, *a, &a 2, *a]", [1, 1, 2, 2]),
        ("[&a 1, &a [*a], *a]", [1, [1], [1]]),
        ("{<<: [{a: 1}, {a: 2, b: 2, c: 2}], c: 3}", {"a": 1, "b": 2, "c": 3}),
        ("[&a {<<: {a: 1}, b: 1}, {b: 2, <<: *a}, *a]", [{"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 1, "b": 1}]),
        ("!!map {1: !!str 1, no: !!int 010, ~: !!seq []}", {"1": "1", "no": 10, "~": []}),
        ("---\n---\n[1]\n...\n--- ~\n", [1]),
    ],
)
def test_anchors_merges_tags_and_documents(write, text, expected):
    assert read(write(text))[0] == expected


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("sparsity", "sparsty", 3, "attention.sparsty: unknown key 'sparsty'. Did you mean 'sparsity'?"),
        ("0.75", "75", 3, "attention.sparsity: sparsity must be below 1, got 75"),
        ("0.75", "no", 3, "not true or false"),
        ("0.75", "0,75", 3, "as in 0.75"),
        ("chunk: [4, 4, 4]", "sparsity: 0.5", 4, "'sparsity' is repeated from line 3"),
        ("overrides:", "attention: dense\noverrides:", 5, "'attention' is repeated from line 1"),
        ("first: 20%", "first: 1, first: 2", 6, "'first' is repeated from line 6"),
        ("first", "frist", 6, "Did you mean 'first'?"),
        ("type: sample", "tpye: sample", 2, "Did you mean 'type'?"),
        ("[4, 4, 4]", "4x4", 4, "too few items"),
        ("sample", "smaple", 2, "Did you mean 'sample'?"),
        ("sample", "\uff53\uff41\uff4d\uff50\uff4c\uff45", 2, "Did you mean 'sample'?"),
        ("overrides", "override", 5, "Did you mean 'overrides'?"),
        ("layers", "layer", 8, "Did you mean 'layers'?"),
        ("[0, -1]", "[0,\n       2]", 9, "overrides[1].layers[1]: Toy has no layer 2. Its layers are 0 to 1"),
        ("[0, -1]", "[-3]", 8, "no layer -3"),
        ("[0, -1]", "0-1", 8, "expected layer numbers"),
        ("[0, -1]", "[]", 8, "at least one layer"),
        ("- layers: [0, -1]\n    ", "- ", 8, "needs 'steps', 'layers', 'tokens', 'pairs' or 'transformer'"),
        ("20%", "120%", 6, "overrides[0].steps.first: expected a count of steps"),
        ("20%", "-1", 6, "expected a count of steps"),
        ("20%", "2.5", 6, "expected a count of steps"),
        ("20%", "1, last: 1", 6, "either 'first', or 'last'"),
        ("first: 20%", "from: 5, to: 5", 6, "'from' must be below 'to'"),
        ("first: 20%", "first:20%", 6, "space after the colon"),
        ("first: 20%", "first: 12,5%", 6, "a comma ends a value"),
        ("{first: 20%}", "10", 6, "expected a mapping with keys among first, last, from, to"),
        ("    attention: {type: dense}\n  -", "  -", 6, "'attention' is missing"),
        ("attention:\n", "version: 2\nattention:\n", 1, "reads version 1, got 2"),
        ("  chunk", "\tchunk", 4, "spaces, not tabs"),
        ("[4, 4, 4]", "[4, 4, 4", 5, "that starts on line 4"),
        ("overrides:", "---\noverrides:", 5, "a second document"),
        ("0.75", "*nowhere", 3, "no complete anchor"),
        ("0.75", "&self [*self]", 3, "no complete anchor"),
        ("0.75", "0.\x0175", 3, "not a text file"),
        ("0.75", "!!python/name:math.pi ''", 3, "is not allowed"),
        ("sparsity", "<<", 3, "can merge only mappings, got 0.75"),
        ("sparsity", "[a]", 3, "a key must be a plain name"),
        (CLEAN, f"```yaml\n{CLEAN}```\n", 1, "belong to Markdown"),
        (" sample", "", 2, "no type is given"),
        (CLEAN, "", 1, "empty"),
        (CLEAN, "\N{ZERO WIDTH NO-BREAK SPACE}\r\n", 1, "empty"),
        (CLEAN, "# nothing yet\n", 1, "empty"),
        (CLEAN, "- dense\n", 1, "expected a mapping"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(write, old, new, line, cause):
    path = write(CLEAN.replace(old, new, 1))
    with pytest.raises(ConfigError, match=f"^{re.escape(str(path))}:{line}: .*{re.escape(cause)}"):
        load(path).by_layer(2, "Toy")


def test_a_tag_runs_no_code(write, tmp_path):
    with pytest.raises(ConfigError, match="not allowed"):
        load(write(f"attention: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']"))
    assert not (tmp_path / "made").exists()


HUGE = {
    "larger than 1 MB": CLEAN + "#" * 1_000_000,
    "levels deep|nesting depth": "a: " + "[" * 400_000,
    "nested more than": "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)),
    "aliases expanded": "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
    "values": "a: [" + "1," * 400_000 + "]",
}


@pytest.mark.parametrize("cause", HUGE)
def test_a_file_that_blows_up_is_refused_at_once(write, cause):
    path, start = write(HUGE[cause]), time.process_time()
    with pytest.raises(ConfigError, match=cause):
        load(path)
    assert time.process_time() - start < 2


@pytest.mark.parametrize("repeat", ["*text", "*list", "{<<: *mapping}"])
def test_aliased_text_counts_each_time(write, repeat):
    anchors = f"&mapping {{a: &list [&text {'x' * 500_000}]}}"
    assert len(read(write(f"[{anchors}{f', {repeat}' * 18}]"))[0]) == 19
    with pytest.raises(ConfigError, match=r"mine\.yaml:1: more than 10,000,000 characters"):
        read(write(f"[{anchors}{f', {repeat}' * 20}]"))


def test_the_work_of_a_merge_is_linear(write):
    def allocated(bases):
        """Copying the merged keys for each base would allocate in proportion to their square."""
        path, total = write("<<: [" + ", ".join(f"{{key{n}: 1}}" for n in range(bases)) + "]"), 0

        def add_growth(frame, event, argument):
            nonlocal total, last
            now, peak = tracemalloc.get_traced_memory()
            total, last = total + peak - last, now
            tracemalloc.reset_peak()
            return add_growth

        last, tracer = 0, sys.gettrace()
        tracemalloc.start()
        sys.settrace(add_growth)
        try:
            assert len(read(path)[0]) == bases
        finally:
            sys.settrace(tracer)
            tracemalloc.stop()
        return total

    assert allocated(2000) < 2.5 * allocated(1000)


@pytest.mark.parametrize("repeat", ["*rule", "{<<: *rule}", "{layers: 1, attention: {<<: *variant}}"])
def test_a_variant_that_aliases_repeat_is_checked_and_described_once(write, repeat, monkeypatch):
    built, init = [], vidattn.Attention.__init__
    monkeypatch.setattr(vidattn.Attention, "__init__", lambda self: built.append(name_of(self)) or init(self))
    first = "&rule {layers: 0, attention: &variant {type: sample, sparsity: 75%}}"
    config = load(write(f"attention: dense\noverrides: [{first}{f', {repeat}' * 100}]"))
    assert len(list(describe.rules(config))) == 102
    assert built == ["dense", "sample"] * 2


def test_what_is_no_config_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"^longact: no such file or preset\. Did you mean 'longcat'"):
        load("longact")
    with pytest.raises(ConfigError, match="a folder"):
        load(tmp_path)
    with pytest.raises(TypeError, match="config must be"):
        load(None)


@pytest.mark.parametrize(
    ("steps", "total", "expected"),
    [
        ({"first": "20%"}, 50, range(10)),
        ({"first": "20%"}, 4, [0]),
        ({"first": "20%"}, 2, []),
        ({"first": "25%"}, 10, range(3)),  # Halves round up.
        ({"first": 0.29}, 50, range(15)),  # In floats, 0.29 * 50 is below 14.5.
        ({"first": 1}, 4, [0]),
        ({"first": 9}, 4, range(4)),
        ({"last": 2}, 5, [3, 4]),
        ({"last": "10%"}, 30, [27, 28, 29]),
        ({"from": 1, "to": 3}, 5, [1, 2]),
        ({"from": 1, "to": "50%"}, 8, [1, 2, 3]),
        ({"from": "50%"}, 4, [2, 3]),
        ({"to": 2}, 4, [0, 1]),
    ],
)
def test_which_steps_a_rule_holds(steps, total, expected):
    rule = load({"attention": "dense", "overrides": [{"steps": steps, "attention": "dense"}]}).rules[1]
    assert [n for n in range(total) if Step(n, total) in rule.steps] == list(expected)


def test_the_last_match_wins():
    wheres = [{"steps": {"first": 1}}, {"layers": [0, -3]}, {"layers": -1, "steps": {"last": 1}}]
    config = load({"attention": "dense", "overrides": [where | {"attention": "dense"} for where in wheres]})
    assert [list(map(config.rules.index, rules)) for rules in config.by_layer(3, "Toy")] == [[2], [1, 0], [3, 1, 0]]


def test_presets_are_found_by_name_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dense").write_text("not a config")
    assert {"bsa", "bsa-warmup", "dense", "longcat"} <= presets().keys()
    assert read("Dense")[0] == {"attention": {"type": "dense"}}
    assert read("longcat")[0] == {"attention": {"type": "bsa", "sparsity": 0.9375, "chunk": [4, 4, 4]}}
    assert read("bsa")[0] == {"attention": {"type": "bsa", "sparsity": 0.875, "chunk": [4, 4, 8]}}


def test_the_spellings_hold_for_bsa(write):
    clean = load(write("attention: {type: bsa, sparsity: 0.75, chunk: [4, 4, 4]}")).rules[0].build()
    for sparsity in ("75%", "75e-2"):
        typed = load(write(f"attention: {{type: BSA, sparsity: {sparsity}, chunk: 4x4x4}}", "a.yml")).rules[0].build()
        assert (type(typed), typed.selection, typed.chunks) == (type(clean), clean.selection, clean.chunks)


@pytest.mark.parametrize("variant", ["bsa", "cluster"])
def test_a_percentage_without_its_sign_is_refused(write, variant):
    with pytest.raises(ConfigError, match=r"mine\.yaml:3: attention\.sparsity: .*from 0 to 1.*75"):
        load(write(f"attention:\n  type: {variant}\n  sparsity: 75"))


@pytest.mark.parametrize("form", ["crlf", "cr", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("typed", "cause"),
    [("  chnuk", "Did you mean 'chunk'"), ("\tchunk", "not tabs"), ("\x01 chunk", "not a text file")],
)
def test_lines_are_counted_in_any_form(write, form, typed, cause):
    text = CLEAN.replace("  chunk", typed)
    content = text.encode(form) if "utf" in form else text.replace("\n", "\r\n" if form == "crlf" else "\r")
    with pytest.raises(ConfigError, match=rf"mine\.yaml:4: .*{cause}"):
        load(write(content))


def test_a_file_of_exactly_1_mb_is_read(write):
    assert _meaning(write(CLEAN.ljust(1_000_000, "#"))) == _meaning(write(CLEAN))


def test_a_value_in_a_legacy_encoding_is_refused(write):
    with pytest.raises(ConfigError, match=r"mine\.yaml:2: not valid text\. Save the file as UTF-8"):
        load(write(CLEAN.replace("sample", "caf\xe9").encode("cp1252")))
