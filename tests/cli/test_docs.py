"""The manual's examples run, and its generated tables are current."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from manual import BLOCK, ROOT, examples

from canter.config.file import plain_settings
from canter.config.settings import default_settings
from canter.learners.kinds import LEARNERS
from canter.runs.yaml_files import parse_yaml, read_yaml
from canter.training.job import Job

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda page: page.stem)
def test_the_examples_run(page, cli, tmp_path, monkeypatch):
    if not any(kind.endswith(".mjs") for kind, _ in examples(page)):  # JavaScript's must learn.
        end_runs_early(monkeypatch)
    monkeypatch.syspath_prepend(tmp_path)  # As for a script in that folder.
    for kind, code in examples(page):
        if kind == "sh":
            result = cli(*shlex.split(code, comments=True)[1:])
            assert result.code == 0, (code, result.err)
        elif kind == "python":
            exec(code, {})
        else:
            (tmp_path / kind).write_text(code)
    for script in tmp_path.glob("*.mjs"):
        assert int(run_javascript(script)) > 100  # A pole that nobody balances falls in 20 steps.


def end_runs_early(monkeypatch):
    """Make each run, new or resumed, end with its first update. Other tests check the learning."""
    at_start, has_all = {}, Job.has_all_steps.fget

    def has_updated(job):
        return job.counters.updates > at_start.setdefault(job, job.counters.updates)

    monkeypatch.setattr(Job, "has_all_steps", property(lambda x: has_updated(x) or has_all(x)))


def run_javascript(script):
    modules = Path(sys.prefix, "node/node_modules")
    if not modules.exists():
        pytest.skip("the rest passed, but `make test` found no npm to install onnxruntime-web with")
    (script.parent / "node_modules").symlink_to(modules)
    return subprocess.check_output(["node", script.name], cwd=script.parent, timeout=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")
    ):
        file = page.parent / (target or page.name)
        assert file.is_file(), target
        text = "" if file.suffix in (".jpg", ".gif") else file.read_text(encoding="utf-8")
        titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        headings = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
        assert not anchor or anchor in headings


def test_the_generated_tables_are_current():
    for page, text in runpy.run_path(ROOT / "scripts/doc_tables.py")["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, "Run `make docs`."


def test_the_schema_takes_every_settings_file_of_the_manual_and_no_mistake(tmp_path):
    schema = json.loads((ROOT / "docs/settings.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    check = jsonschema.Draft202012Validator(schema)
    files = [read_yaml(file)[0] for file in (ROOT / "examples").glob("*.yaml")]
    blocks = (block for page in PAGES for block in BLOCK.findall(page.read_text(encoding="utf-8")))
    files += [parse_yaml(code, "") for kind, _, code in blocks if kind == "yaml" and "env:" in code]
    for kind in LEARNERS.built_in:
        files.append(plain_settings(default_settings(kind, hindsight={}), tmp_path))
    for content in files:
        check.validate(content)
    for mistake in (
        {"step": 5},
        {"steps": "many"},
        {"learner": {"kind": "sac", "clip": 0.1}},
        {"rewards": {"rnd": {"wieght": 1}}},
        {"network": {"activation": "reluu"}},
    ):
        assert not check.is_valid(mistake), mistake
