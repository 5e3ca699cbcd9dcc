"""The manual's pages, as a Markdown reader sees them."""

import dataclasses
import functools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

_PARSER = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")


@dataclasses.dataclass(frozen=True)
class Block:
    page: Path
    heading: str
    language: str
    marker: str  # The comment above it, if any.
    code: str

    @property
    def name(self):
        return f"{self.page.name}#{self.heading} {self.language}"

    @property
    def prints(self):
        return re.findall(r"(?:#|//) Prints: (.+)", self.code)


@functools.cache
def _tokens(page):
    return _PARSER.parse((ROOT / page).read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def _anchor(heading):
    words = "".join(child.content for child in heading.children)
    return re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")


def _with_previous(page):
    return zip([None, *_tokens(page)], _tokens(page), strict=False)


def anchors(page):
    pairs = _with_previous(page)
    return {_anchor(token) for before, token in pairs if before and before.type == "heading_open"}


def links(page):
    targets = (child.attrs.get("href") or child.attrs.get("src") for child in _inline(page))
    return [target for target in targets if target]


def code_spans(page):
    return [child.content for child in _inline(page) if child.type == "code_inline"]


def prose(page):
    """The text of each paragraph and cell, without its code, after its heading's anchor."""
    heading = ""
    for before, token in _with_previous(page):
        if before and before.type == "heading_open":
            heading = _anchor(token)
        elif token.type == "inline":
            words = (child.content for child in token.children if child.type == "text")
            yield heading, " ".join(words)


def blocks(page):
    heading = ""
    for before, token in _with_previous(page):
        if before and before.type == "heading_open":
            heading = _anchor(token)
        elif token.type in ("fence", "code_block"):
            comment = before.type == "html_block" and re.match(r"<!-- (.*) -->", before.content)
            yield Block(page, heading, token.info, comment[1] if comment else "", token.content)


BLOCKS = [block for page in PAGES for block in blocks(page)]
