"""The manual's links lead somewhere, and the files that it names exist."""

import itertools
import re
from collections import Counter
from urllib.parse import unquote

import pytest

from support import manual

FOLDERS = "benchmarks|docs|examples|include|scripts|src|tests"


def anchors(page):
    """By GitHub's rule, under which a repeated heading gets a number."""
    seen = Counter()
    for opening, inline in itertools.pairwise(manual.tokens(page)):
        if opening.type == "heading_open":
            slug = re.sub(r"[^\w\- ]", "", inline.content.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(page):
    """Each link within the repository, as a path from its root and an anchor."""
    targets = [span.attrs["href"] for span in manual.spans(page, "link_open")]
    for target in targets + [span.attrs["src"] for span in manual.spans(page, "image")]:
        if "://" not in target:
            path, _, anchor = unquote(target).partition("#")
            whole = ((manual.ROOT / page).parent / path).resolve() if path else (manual.ROOT / page).resolve()
            yield str(whole.relative_to(manual.ROOT.resolve())), anchor


def test_links_lead_to_files_and_headings():
    broken = [
        f"{page}: {path}#{anchor}"
        for page in manual.PAGES
        for path, anchor in links(page)
        if not (manual.ROOT / path).exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


@pytest.mark.parametrize("page", manual.PAGES)
def test_the_files_that_a_page_names_exist(page):
    code = [each.content for each in manual.spans(page, "code_inline")] + [b.text for b in manual.blocks(page, "sh")]
    paths = re.findall(rf"(?<![\w/.$-])(?:{FOLDERS})/[\w/.*-]*\w", re.sub(r"\S*<\S+", "", "\n".join(code)))
    assert [path for path in paths if not any(manual.ROOT.glob(path))] == []


def test_the_readme_lists_every_page():
    assert set(manual.PAGES[1:]) <= {path for path, _ in links("README.md")}
