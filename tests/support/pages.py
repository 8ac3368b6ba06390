"""The manual's pages as CommonMark sees them: snippets, links and anchors."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))


@dataclass(frozen=True)
class Snippet:
    page: str
    heading: str
    language: str
    code: str
    remark: str  # the HTML comment just above the fence


def snippets(page):
    found, heading, tokens = [], "", _tokens(page)
    for before, token in pairwise(tokens):
        if before.type == "heading_open":
            heading = token.content
        if token.type == "fence":
            remark = re.fullmatch(r"<!--\s*(.*?)\s*-->\s*", before.content, re.DOTALL)
            found.append(Snippet(page, heading, token.info.strip(), token.content, remark[1] if remark else ""))
    return found


def links(page):
    children = [child for token in _tokens(page) for child in token.children or []]
    return [target for child in children if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub makes them."""
    tokens = _tokens(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())
