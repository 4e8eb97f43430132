"""The HTML report."""

import base64
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from gymnasium import spaces
from helpers import NIM, WALK, rows, tiny
from PIL import Image
from tasks import Quiz

import canter
from canter.agent.file import FORMAT
from canter.core.settings import merge
from canter.report.curves import Curve, band, estimate, thinned
from canter.report.episodes import latest_episodes
from canter.report.groups import grouped
from canter.report.histories import read_histories
from canter.report.page import write_report
from canter.report.pictures import pictures
from canter.runs.seed_folder import SeedFolder
from canter.training.diagnosis.checks import findings
from canter.training.run_writer import COMPOSED

MARKUP = "<img src=x onerror=\"document.title='ran'\"> & $x^$"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def report(*runs):
    write_report(runs, out := runs[0].parent / "report.html")
    return Page(out.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("report") / "run"
    canter.train(WALK, steps=2048, out=run, settings=tiny(evaluation={"every": 1024}))
    return run


def copy_of(run, path, changes=None, **replaced):
    """With these metrics in every row, and these lines of its settings replaced."""
    shutil.copytree(run, path)
    lines = (json.dumps(row | (changes or {})) + "\n" for row in rows(run))
    (path / "metrics.jsonl").write_text("".join(lines))
    text = (path / "config.yaml").read_text()
    for key, value in replaced.items():
        text = re.sub(rf"\b{key}: .*", f"{key}: {json.dumps(value)}", text, count=1)
    (path / "config.yaml").write_text(text)
    return path


def titles(run):
    return [finding.title for finding in findings(read_histories([run])[0])]


def test_the_interquartile_mean_ignores_outliers_and_its_interval_narrows():
    assert estimate(np.array([-900, 1, 2, 3, 4, 5, 6, 70.0]))[0] == 3.5
    few, many = (estimate(np.random.default_rng(0).normal(size=n)) for n in (10, 1000))
    assert few[1] < few[0] < few[2]
    assert many[2] - many[1] == pytest.approx(2 * 1.96 * 1.09 / 1000**0.5, rel=0.2)


def test_a_band_covers_only_what_all_seeds_reached():
    x = np.arange(1000.0)
    together = band([thinned(x, 2 * x), Curve(x[10:50], 4 * x[10:50])])
    assert (together.x[0], together.x[-1]) == (10, 49)
    np.testing.assert_allclose(together.middle, 3 * together.x)


def test_seeds_are_grouped_and_the_settings_that_differ_are_listed(trained, tmp_path):
    for seed, score in enumerate((-90, 2, 4, 50)):
        copy_of(trained, tmp_path / f"runs/a/{seed}", {"eval/mean_return": score}, seed=seed)
    page = report(tmp_path / "runs/a", copy_of(trained, tmp_path / "runs/b/0", clip=0.35))
    assert "a (4 seeds)" in page.texts
    assert any(re.fullmatch(r"3 \(-\d+ to \d+\)", text) for text in page.texts)
    after = [x for x in page.texts[page.texts.index("Settings that differ") :] if x]
    assert after[1 : after.index("From the environment's info")] == [
        "a (4 seeds)",
        "b/0",
        "learner.clip",
        "0.2",
        "0.35",
    ]
    assert page.texts.count("episode/return") == 3  # A column, and against steps and seconds.
    assert all(x["src"].startswith("data:") for _, x in page.tags if "src" in x)


def names_of_groups(*paths):
    return [group.name for group in grouped(read_histories(paths))]


def test_only_other_seeds_of_the_same_task_and_learner_are_grouped(trained, tmp_path):
    def copied(name, seed, **card):
        run = copy_of(trained, tmp_path / name, seed=seed)
        tensors, body = FORMAT.read(trained / "agent.safetensors")
        FORMAT.write(run / "agent.safetensors", tensors, merge(body, card))

    copied("a", 0)
    copied("again", 0)
    copied("b", 1)
    copied("held", 2, behaviour={"action_repeat": 2})
    copied("sum", 3, provenance={"learner": COMPOSED})
    copied("sum2", 4, provenance={"learner": COMPOSED})
    assert names_of_groups(tmp_path) == ["a (2 seeds)", "again", "held", "sum", "sum2"]


def test_seeds_at_any_depth_are_found_and_stay_together(trained, tmp_path):
    copy_of(trained, tmp_path / "runs/a", seed=0, id="../my.py:make")
    deep = copy_of(trained, tmp_path / "runs/more/b", seed=1, id="../../my.py:make")
    (tmp_path / "runs/more/config.yaml").write_text("steps: 5")
    (deep / "agent.safetensors").unlink()
    (deep / "metrics.jsonl").write_text('{"step": 128}\n')
    assert {"a (2 seeds)", "my.py:make", "128 to 2,048"} <= set(report(tmp_path / "runs").texts)


def test_a_seed_that_waits_for_its_turn_is_left_out(trained, tmp_path):
    parent = SeedFolder(tmp_path / "runs")
    for seed in (0, 1):
        copy_of(trained, parent.run(seed).path, seed=seed)
    parent.run(2).path.mkdir()
    parent.run(2).config.write_text("seed: 2\n")
    parent.write([0, 1, 2])
    assert names_of_groups(parent.path) == ["runs (2 seeds)"]


def test_no_two_groups_share_a_colour(trained):
    assert len({group.colour for group in grouped(read_histories([trained]) * 20)}) == 20


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({}, None),
        ({"policy/kl": 0.09, "policy/clipped_share": 0.5}, "Updates are too large"),
        ({"policy/entropy": -7}, "Entropy collapsed"),
        ({"critic/explained_variance": 0.01}, "The critic explains nothing"),
        ({"policy/saturated_share": 0.9}, "Actions are saturated"),
        ({"reward/nonzero_share": 0}, "No reward was ever seen"),
        ({"time/environment": 1e4}, "The environment is the bottleneck"),
        ({"faults": 3}, "The environment gave NaN or infinity"),
        ({"eval/faults": 1}, "The environment gave NaN or infinity"),
    ],
)
def test_each_check_fires_alone(trained, tmp_path, changes, title):
    healthy = {"time/environment": 0, "critic/explained_variance": 0.5, "policy/kl": 0.01}
    run = copy_of(trained, tmp_path / "run", healthy | changes)
    assert titles(run) == ([title] if title else [])


@pytest.mark.slow
def test_real_runs_that_go_wrong_are_found_out(tmp_path):
    def found(name, mark, **sections):
        def quiz():
            return Quiz(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (2,)), mark=mark)

        canter.train(quiz, steps=4096, out=tmp_path / name, settings=tiny(**sections))
        return set(titles(tmp_path / name))

    rng = np.random.default_rng(0)
    assert "No reward was ever seen" in found("unpaid", lambda secret, action: 0)
    greedy = found("greedy", lambda secret, action: action.sum() + rng.normal(0, 0.1))
    assert greedy >= {"Actions are saturated", "The critic explains nothing"}


@pytest.mark.slow
def test_a_game_is_told_from_a_single_agents_task(trained, tmp_path):
    canter.train(NIM, steps=128, out=tmp_path, settings=tiny(evaluation={"every": 128}))
    assert "eval/action_variation" in rows(tmp_path)[-1]
    assert [run.is_scene for run in read_histories([tmp_path, trained])] == [True, False]


def test_a_cut_line_and_a_run_with_no_episode_still_give_a_report(trained, tmp_path):
    cut, new = (copy_of(trained, tmp_path / name) for name in ("cut", "new"))
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2100, "odd": "text", "policy/loss": NaN}\n{"step": 9999, "epis')
    assert "2,100" in report(cut).texts
    (new / "metrics.jsonl").write_text('{"step": 5, "seconds": 1, "policy/loss": 1}\n')
    assert "No episode has ended yet." in report(new).texts
    for name in ("metrics.jsonl", "agent.safetensors"):
        (new / name).unlink()
    assert "No episode has ended yet." in report(new).texts


def test_a_run_reports_on_itself_while_it_trains(tmp_path):
    pages = []

    def watch(row):
        pages.extend([report(tmp_path / "run")] if row.step == 256 else [])

    canter.train(WALK, steps=384, out=tmp_path / "run", settings=tiny(), callback=watch)
    assert "128" in pages[0].texts


def test_mistakes_are_named(cli, trained):
    assert "absent does not exist" in cli("report", "absent").err
    assert "not the name of an .html file" in cli("report", trained, "--out=config.yaml").err


@pytest.mark.slow
def test_the_parts_that_have_pictures_get_them(tmp_path):
    def shown(name, target, steps, settings):
        canter.train(target, steps=steps, out=tmp_path / name, settings=settings)
        return [picture.title for picture in pictures(read_histories([tmp_path / name])[0])]

    filmed = tiny("softq", evaluation={"every": 999, "video": "gif"}, replay={"size": 200})
    assert shown("soft", "canter/MultiGoal-v0", 384, filmed) == [
        "The agent at step 384",
        "Soft Q and sampled actions",
        "Paths",
    ]
    episodes = latest_episodes(read_histories([tmp_path / "soft"])[0], ["observation"], 40)
    for track in (episode["observation"] for episode in episodes):  # The replay has wrapped round.
        assert np.abs(track[0]).max() < 0.5
        assert np.abs(np.diff(track, axis=0)).max() <= 1.001
    curriculum = {"kind": "reverse", "starts": 4, "old_starts": 2, "walks": 8}
    settings = tiny(env={"count": 16, "max_steps": 40}, curriculum=curriculum)
    assert shown("maze", "canter/Maze-v0", 5000, settings) == ["Starts of the reverse curriculum"]


@pytest.mark.slow
def test_a_browser_shows_a_users_text_as_text(trained, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    changes = {MARKUP: 1, "curriculum/lesson/wall": 2, "self_play/rating": 1200}
    report(trained, copy_of(trained, tmp_path / MARKUP, changes, id=MARKUP))
    file, shot = trained.parent / "report.html", tmp_path / "page.png"
    flags = "--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"
    flags += (
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--screenshot={shot}",
        "--window-size=1200,1400",
    )
    page = Page(subprocess.check_output([browser, *flags, file.as_uri()], text=True, timeout=120))
    assert page.texts.count(MARKUP) >= 3
    assert {"curriculum/lesson/wall", "self_play/rating"} < set(page.texts)
    assert "ran" not in page.texts
    sources = [x["src"] for tag, x in page.tags if tag == "img"]
    assert all(b"<svg" in base64.b64decode(source.partition(",")[2]) for source in sources)
    with Image.open(shot) as image:
        pixels = np.asarray(image.convert("RGB"), int)[500:]
    assert (np.abs(pixels - (0xD5, 0x5E, 0)).max(-1) < 30).sum() > 300  # The second run's lines.


@pytest.mark.slow
def test_a_score_of_unfinished_episodes_is_marked(trained, tmp_path):
    cut = copy_of(trained, tmp_path / "cut", {"eval/cut": 2})
    whole = copy_of(trained, tmp_path / "whole")
    marked = [sum("(cut short)" in text for text in report(run).texts) for run in (cut, whole)]
    assert marked == [2, 0]
