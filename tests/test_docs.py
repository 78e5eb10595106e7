"""The manual's links, paths and example of a filter."""

import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    folders = "pipeline|training|data_prep|cluster|benchmarks|tests|scripts|configs"
    for path in re.findall(rf"`((?:{folders})/[a-z_/.0-9-]*)`", text):
        assert (ROOT / path).exists()


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


def test_the_example_filter_works():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    names = {}
    exec(example, names)
    assert names["Capitals"](max_capitals=0.5).reason("STOP it") == "capitals"
    assert names["Capitals"]().reason("STOP") is None
