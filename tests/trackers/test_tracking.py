"""What is sent to a tracker, and when, without any client."""

import os
from pathlib import Path

import pytest
from helpers import WALK, tiny, write_settings

import canter
from canter.commands import seeds
from canter.trackers.kinds import TRACKERS
from canter.trackers.secrets import HIDDEN, shareable
from canter.trackers.tracker import Tracker
from canter.trackers.uploader import Message, Uploader


class Flaky:
    """A tracked run that refuses the calls in `refused`, and lists the others in `taken`."""

    url = None

    def __init__(self):
        self.refused, self.taken = set(), []

    def open(self, run):
        self.take("open", run.id)
        return self

    def take(self, name, content):
        if name in self.refused:
            raise ConnectionError(name)
        self.taken.append(content)

    def add_rows(self, rows):
        self.take("row", [row.step for row in rows])

    def add_video(self, step, file):
        self.take("video", file.name)

    def finish(self, outcome):
        self.take("finish", outcome)


@pytest.mark.parametrize(
    ("refused", "first", "later"),
    [
        ("open", [], ["a", [1, 2], "3.gif", [3], "finished"]),
        ("row", ["a", "3.gif"], [[1, 2, 3], "finished"]),
        ("video", ["a", [1, 2], [3]], ["3.gif", "finished"]),
    ],
)
def test_what_a_tracker_refuses_is_sent_later_and_holds_up_nothing_else(refused, first, later):
    run, told = Flaky(), []
    uploader = Uploader(run.open, lambda status, text: told.append(status))
    one, two, three = (("row", (step, {}, 0)) for step in (1, 2, 3))
    opening, video = ("open", ("a", "name", None, {})), ("video", (3, "3.gif"))
    messages = opening, one, two, video, three, ("finish", "finished")
    uploader.waiting, run.refused = [Message("a", *each) for each in messages], {refused}
    uploader.send(is_last=False)
    assert (run.taken, told.count("failed"), "caught up" in told) == (first, 1, False)
    run.refused = set()
    uploader.send(is_last=False)
    assert (run.taken, uploader.waiting, told[-1]) == (first + later, [], "caught up")


def test_the_open_runs_of_a_killed_trainer_are_ended():
    uploader = Uploader((run := Flaky()).open, lambda status, text: None)
    opening = [Message(name, "open", (name, "name", None, {})) for name in "ab"]
    uploader.waiting = [*opening, Message("a", "finish", "finished")]
    uploader.send(is_last=False)
    uploader.abandon()
    assert run.taken == ["a", "finished", "b", "interrupted"]


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": "hunter2"},
        {"broker": {"accessToken": ["hunter2"]}},
        {"DB_PASSWORD": "hunter2"},
        {"url": "postgres://me:hunter2@host/db"},
        {"url": "https://host/prices?sig=hunter2"},
        {"source": "Server=host;Pwd=hunter2;"},
        {"args": ["--token", "hunter2"]},
        {"account": "hunter2abcdefghijklmnopqrstuvwxyz"},
        {"account": "from-hunter2-variable"},
    ],
)
def test_secrets_are_hidden(kwargs, monkeypatch):
    monkeypatch.setenv("BROKER_SECRET", "from-hunter2-variable")
    shared = str(shareable({"env": {"kwargs": kwargs, "wrappers": [{"kwargs": kwargs}]}}))
    assert ("hunter2" in shared, shared.count(HIDDEN)) == (False, 2)


def test_ordinary_settings_are_not_hidden():
    kwargs = {"ticker": "AAPL", "monkeys": 3, "passengers": [1.5, None], "file": "data/2025.csv"}
    settings = {"env": {"kwargs": kwargs}, "hindsight": {"key": "goal"}}
    assert shareable(settings) == settings
    assert shareable({"table": Path("x")}) == {"table": type(Path()).__name__}


def test_the_clients_telemetry_is_off_and_the_callers_variables_stay(monkeypatch):
    monkeypatch.setattr(os, "environ", {"WANDB_RUN_ID": "theirs", "WANDB_PROJECT": "mine"})
    expected = {"WANDB_PROJECT": "mine", "WANDB_ERROR_REPORTING": "false"}
    assert TRACKERS["wandb"].variables() == expected
    assert TRACKERS["mlflow"].variables()["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert len(os.environ) == 2


@pytest.fixture
def sent(monkeypatch):
    """The messages for the uploader, which is not started."""
    messages = []
    monkeypatch.setattr(Tracker, "send", lambda self, message, file=None: messages.append(message))
    return messages


@pytest.mark.parametrize(
    ("error", "outcome"), [(KeyboardInterrupt, "interrupted"), (ZeroDivisionError, "failed")]
)
def test_the_tracker_is_told_how_a_run_ended(error, outcome, sent, tmp_path):
    def fail(report):
        if report.step == 256:
            raise error

    with pytest.raises(error):
        canter.train(WALK, steps=512, out=tmp_path, settings=tiny(), callback=fail, track="wandb")
    assert [message.kind for message in sent] == ["open", "row", "finish"]
    assert sent[-1].content == outcome


def test_a_new_run_never_takes_another_runs_id(sent, tmp_path):
    options = {"steps": 128, "settings": tiny(), "track": "MLflow"}
    canter.train(WALK, out=tmp_path / "run", **options)
    canter.train(WALK, out=tmp_path / "next", warm_start=tmp_path / "run", **options)
    canter.train(WALK, out=tmp_path / "run", force=True, **options)
    canter.resume(tmp_path / "run", track="mlflow")
    first, warm, forced, resumed = (message.run for message in sent if message.kind == "open")
    assert (len({first, warm, forced}), resumed) == (3, forced)


def test_a_run_in_memory_goes_on_and_a_second_branch_is_a_new_run(sent):
    agent = canter.train(WALK, steps=128, settings=tiny(), track="wandb")
    for _ in range(2):
        canter.resume(agent, steps=256, track="wandb")
    first, resumed, branch = (message.run for message in sent if message.kind == "open")
    assert first == resumed != branch
    assert [x.content.step for x in sent if x[:2] == (branch, "row")] == [128, 256]


def test_seeds_in_other_processes_get_the_flag(cli, monkeypatch, tmp_path):
    started = {}
    monkeypatch.setattr(seeds, "run_side_by_side", lambda commands, _: started.update(commands))
    file = write_settings(tmp_path / "settings.yaml", tiny(env={"id": WALK}))
    assert cli("train", file, "--seeds", 2, "--track", "wandb").code == 0
    assert [command[:3] for command in started.values()] == [["resume", "--track", "wandb"]] * 2


def test_only_the_flag_names_a_tracker(cli, tmp_path):
    result = cli("train", WALK, "--track", "wanb", "--out", "run")
    assert (result.code, "Did you mean 'wandb'?" in result.err) == (2, True)
    file = write_settings(tmp_path / "theirs.yaml", {"env": {"id": WALK}, "track": "wandb"})
    assert cli("train", file, "--out", "run").code == 2
    assert not (tmp_path / "run").exists()
