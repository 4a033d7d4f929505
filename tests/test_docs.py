"""The manual stays short, and its links lead somewhere."""

import re

import pytest

from tests import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.no_gpu


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall(r"^#+ (.*)", prose(page), re.M)}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_the_manual_has_at_most_20_000_words():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 20_000


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    assert [
        (x.name, anchor) for x, anchor in links(page) if not x.exists() or (anchor and anchor not in anchors(x))
    ] == []


def test_every_page_and_picture_is_linked():
    linked = {target for page in MANUAL for target, _ in links(page)}
    assert {*MANUAL, *(ROOT / "docs/images").iterdir()} - linked == set()
