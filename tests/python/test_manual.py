"""The manual's links and paths lead somewhere."""

import re

import pytest

from manual import DOCS, PAGES, ROOT

# The table of main loops gives its paths from the second.
PATH_ROOTS = (ROOT, ROOT / "src/ops")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """Each relative link as a file and an anchor, which may be empty."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name if name else page), anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_readme_links_to_every_page():
    assert DOCS
    assert set(DOCS) <= {file for file, _ in links(ROOT / "README.md")}


@pytest.mark.parametrize("name", ["architecture.md", "kernels.md"])
def test_named_paths_exist(name):
    paths = re.findall(r"`([\w.]+/[\w./-]*)`", prose(ROOT / "docs" / name))
    assert paths
    assert not [path for path in paths if not any((root / path).exists() for root in PATH_ROOTS)]
