"""The manual as the tests read it: its pages, their fenced examples and their tables."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
# In the order of the README's table, since a page's examples go on from those before.
PAGES = [README, *(ROOT / name for name in re.findall(r"^\| \[.*?\]\((.*?)\)", README.read_text(), re.MULTILINE))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    page: str
    kind: str  # sh, python or yaml
    text: str  # one command, or a whole block of the others


def examples():
    """Every line of a shell block is a command. In a block of any other kind, so is one that looks like ours."""
    for page in PAGES:
        for kind, block in FENCED.findall(page.read_text()):
            if kind in ("python", "yaml"):
                yield Example(page.name, kind, block)
                continue
            starts = r"(?=\S)" if kind in ("sh", "bash") else r"(?:\$ |(?=facedist ))"
            for command in re.findall(rf"^{starts}(.*?)(?: +#.*)?$", block.replace("\\\n", ""), re.MULTILINE):
                yield Example(page.name, "sh", command)


def prose(page):
    return FENCED.sub("", page.read_text())


def rows(page, heading):
    """Of each table on a page whose first row starts with `heading`: the names in the first cell, and the second."""
    text = (ROOT / "docs" / page).read_text()
    for table in re.findall(rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE):
        for row in table.splitlines():
            names, second = row.split("|")[1:3]
            yield from ((name, second.strip()) for name in re.findall("`(.*?)`", names))
