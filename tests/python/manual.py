"""The manual's pages, and the blocks of code in them."""

import shlex
from pathlib import Path
from string import Template
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]


class Block(NamedTuple):
    page: Path
    line: int
    language: str  # Empty for a block that is indented or names none.
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


BLOCKS = [
    Block(page, token.map[0] + 1, token.info, token.content)
    for page in PAGES
    for token in MarkdownIt().parse(page.read_text("utf-8"))
    if token.type in ("fence", "code_block")
]


def blocks(language, page=None):
    return [block for block in BLOCKS if block.language == language and page in (None, block.page)]


def pages_with(language):
    return [page for page in PAGES if blocks(language, page)]


def commands(page):
    """The words of each shell command, with its variables filled in, and what `echo` pipes into it."""
    variables = {}
    for block in blocks("sh", page):
        for line in block.text.replace("\\\n", " ").splitlines():
            words = [Template(word).safe_substitute(variables) for word in shlex.split(line, comments=True)]
            if len(words) == 1 and "=" in words[0]:
                variables.update([words[0].split("=", 1)])
            elif words[:1] == ["echo"] and words[2:3] == ["|"]:
                yield words[3:], words[1]
            elif words:
                yield words, None
