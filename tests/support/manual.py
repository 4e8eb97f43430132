"""Reads the code blocks of the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.M | re.S)


def examples(page):
    """A block with a title is a file. Python, JavaScript and `canter` commands are run."""
    for language, title, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if title or language == "python":
            yield title or "python", code
        elif language == "sh":
            yield from (("sh", line) for line in code.splitlines() if line.startswith("canter "))
