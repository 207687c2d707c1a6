"""The manual's pages, and their code. A page's Python blocks run in order, as one script."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
# What may follow "python" on a block's first line, and where the block then runs.
NEEDS = {
    "": "in tests/docs, on the GPU if there is one",
    "gpu": "there too, but only on a GPU",
    "ranks": "on four processes that share the CPU",
    "fleet": "in tests/paddlepaddle, on two processes",
    "compat": "in tests/compat, since it changes what imports find",
    "download": "nowhere, since it needs a large model. It is compiled",
}


class Block(NamedTuple):
    page: str
    line: int  # That of the opening fence.
    language: str
    needs: str
    text: str

    def compile(self):
        """Tracebacks, and Triton, then find its lines in the page."""
        return compile("\n" * self.line + self.text, str(ROOT / self.page), "exec")


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks(page, language, *needs):
    """Those that need one of `needs`, or by default all."""
    fences = [token for token in tokens(page) if token.type == "fence"]
    found = [Block(page, each.map[0] + 1, *each.info.partition(" ")[::2], each.content) for each in fences]
    return [block for block in found if block.language == language and (not needs or block.needs in needs)]


def spans(page, kind):
    """The inline tokens of one type, such as "code_inline"."""
    return [span for token in tokens(page) for span in token.children or () if span.type == kind]


def run(page, *needs):
    """Returns the script's globals. A YAML block that names its file on its first line is first saved there."""
    for block in blocks(page, "yaml"):
        if named := re.match(r"# (\S+\.yaml)\n", block.text):
            Path(named[1]).write_text(block.text)
    chosen, names = blocks(page, "python", *needs), {"__name__": "__main__"}
    assert chosen, f"{page} has no such block"
    for block in chosen:
        exec(block.compile(), names)
    return names
