"""The manual's examples run, and its generated tables are current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.M | re.S)


def examples(page):
    """A block with a title is a file. Of the rest, Python and `canter` commands are run."""
    for language, title, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if title or language == "python":
            yield title or "python", code
        elif language == "sh":
            yield from (("sh", line) for line in code.splitlines() if line.startswith("canter "))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda page: page.stem)
def test_the_examples_run(page, cli, tmp_path):
    for kind, code in examples(page):
        if kind == "sh":
            result = cli(*shlex.split(code, comments=True)[1:])
            assert result.code == 0, (code, result.err)
        elif kind == "python":
            exec(code, {})
        else:
            (tmp_path / kind).write_text(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")
    ):
        text = (page.parent / (target or page.name)).read_text(encoding="utf-8")
        headings = [line.lstrip("# ").lower().replace(" ", "-") for line in text.splitlines()]
        assert not anchor or anchor in headings


def test_the_generated_tables_are_current():
    for page, text in runpy.run_path(ROOT / "scripts/doc_tables.py")["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, "Run `make docs`."
