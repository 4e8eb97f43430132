"""Tracked runs, with the real clients: W&B's against a server on loopback, MLflow's on a file."""

import contextlib
import json
import logging
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import GAMES, JAX_TASKS, WALK, final_state, rows, tiny, weights, write_settings
from tasks import Walk
from wandb_server import WandbServer

import canter
from canter.trackers import tracker

pytestmark = pytest.mark.slow

ODD_NAMES = ["info/profit ($)", "info/profit (%)", "info/../é\n", "info/" + "x" * 300]
SECRET = "correct-horse"


class Filmed(Walk):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, **_):
        super().__init__()

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


def log_odd_names(report):
    for number, name in enumerate(ODD_NAMES):
        report.log(name, report.step + number)


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Both clients keep to this machine and to the test's folder."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    with contextlib.closing(WandbServer()) as server:
        variables = {
            "WANDB_BASE_URL": server.url,
            "WANDB_API_KEY": "k" * 40,
            "WANDB_ERROR_REPORTING": "false",
            **{f"WANDB_{x}_DIR": str(tmp_path / "own") for x in ("CACHE", "CONFIG", "DATA")},
            "NETRC": str(tmp_path / "netrc"),
            "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@mock.patch("canter.trackers.tracker.PATIENCE", 400)  # Under Wine a client may start that slowly.
def train_and_resume(track):
    """Train until a kill that comes after the last checkpoint, and resume with one change."""
    kwargs = {"login": {"password": SECRET}, "feed": f"db://me:{SECRET}@host", "year": 2025}
    kwargs["store"] = f"host=x password = {SECRET} user=me"
    settings = tiny(
        env={"kwargs": kwargs},
        evaluation={"every": 256, "video": "gif"},
        checkpoint={"every": 128},
    )

    def stop_half_way(report):
        log_odd_names(report)
        return report.step < 256

    canter.train(Filmed, "ppo", 512, 0, "run", settings, stop_half_way, track=track)
    shutil.rmtree("run/checkpoints/256")
    changes = {"checkpoint.keep": 5}
    return canter.resume("run", Filmed, settings=changes, callback=log_odd_names, track=track)


@pytest.mark.system
def test_wandb_gets_one_whole_run_and_nothing_else(server, tmp_path, caplog):
    Path("config-defaults.yaml").write_text(f"mine: {{value: {SECRET}}}")
    agent = train_and_resume("wandb")
    ((name, run),) = server.runs.items()
    config, history = json.loads(run["config"]), server.history[name]
    assert (run["displayName"], run["project"], run["exitcode"]) == ("run", "canter", 0)
    assert [config[key]["value"] for key in ("checkpoint.keep", "env.kwargs.year")] == [5, 2025]
    assert [row["_step"] for row in history] == [128, 256, 384, 512]
    for found, row in zip(history, rows(tmp_path / "run"), strict=True):
        assert found.keys() >= row.keys() - {"step"}
        assert all(found[key] == row[key] for key in ("critic/loss", *ODD_NAMES))
    for step in (256, 512):
        video = server.uploads.pop(history[step // 128 - 1]["eval/video"]["path"])
        assert video == Path(f"run/videos/{step}.gif").read_bytes()
    Path("sent.safetensors").write_bytes(server.uploads.pop("agent.safetensors"))
    assert weights(canter.load("sent.safetensors")) == weights(agent)
    assert server.uploads.keys() <= {"config.yaml", "wandb-summary.json", "manifest"}
    assert (run.get("host"), run.get("commit"), run.get("repo")) == (None, None, None)
    assert SECRET.encode() not in server.received
    assert not warnings_in(caplog)

    before, server.received = server.received, b""
    options = {"steps": 640, "settings": {"evaluation.video": None}}
    canter.resume("run", Filmed, **options)
    canter.train(Filmed, warm_start="run", steps=128, settings=tiny())
    assert (bool(before), server.received) == (True, b"")
    assert "Nothing goes to this run's tracker without track=" in caplog.text


@pytest.mark.system
def test_mlflow_gets_one_whole_run_below_the_callers_own(tmp_path, caplog):
    import mlflow

    client = mlflow.MlflowClient()
    experiment = client.create_experiment("mine", (tmp_path / "artifacts").as_uri())
    with mlflow.start_run(experiment_id=experiment) as own:
        agent = train_and_resume("mlflow")
        assert mlflow.active_run() is own
        assert not client.get_run(own.info.run_id).data.metrics
    (run,) = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{own.info.run_id}'")
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert (run.data.params["steps"], run.data.tags["resumed.checkpoint.keep"]) == ("512", "5")
    assert not [tag for tag in run.data.tags if tag.startswith(("mlflow.source", "mlflow.user"))]
    assert SECRET not in str(run.data)
    written = rows(tmp_path / "run")
    assert len(run.data.metrics) == len(set().union(*written))
    losses = client.get_metric_history(run.info.run_id, "critic/loss")
    assert [(x.step, x.value) for x in losses] == [(x["step"], x["critic/loss"]) for x in written]
    odd = [value for name, value in run.data.metrics.items() if name[-9:-8] == "-"]
    assert sorted(odd) == [512, 513, 514, 515]
    files = tmp_path / "artifacts" / run.info.run_id / "artifacts"
    assert sorted(file.name for file in files.glob("videos/*")) == ["256.gif", "512.gif"]
    assert weights(canter.load(files / "agent.safetensors")) == weights(agent)
    assert not warnings_in(caplog)


def test_a_callers_offline_wandb_run_stays_open_and_keeps_canter_offline(server, caplog):
    import wandb

    try:
        own = wandb.init(mode="offline", project="mine", settings={"console": "off"})
        agent = canter.train(WALK, steps=128, settings=tiny(), track="wandb")
        canter.resume(agent, steps=256, track="wandb")
        assert wandb.run is own
        own.log({"still": 1})
    finally:
        wandb.finish()
        wandb.teardown()
    first, second = sorted(
        x for x in Path("wandb").glob("offline-*/*.wandb") if own.id not in x.name
    )
    assert first.name == second.name
    for file in (first, second):  # The second does not repeat the first one's row.
        counts = [file.read_bytes().count(x) for x in (b"critic/loss", b"mine", b"agent-")]
        assert (counts[0], all(counts)) == (first.read_bytes().count(b"critic/loss"), True)
    assert (server.received, warnings_in(caplog)) == (b"", [])


@pytest.mark.parametrize("step", [0, 256], ids=["start", "later"])
def test_a_tracker_that_hangs_costs_one_warning(step, server, monkeypatch, tmp_path, caplog):
    def hang(report):
        if report.step == max(step, 128):
            for _ in range(1200):  # The client's own start must not count as the hang.
                if server.runs if step else server.received:
                    break
                time.sleep(0.05)
            server.is_up.clear()
            monkeypatch.setattr(tracker, "PATIENCE", 0.3)

    if not step:
        server.is_up.clear()
    canter.train(WALK, steps=384, out="run", settings=tiny(), callback=hang, track="wandb")
    (warning,) = warnings_in(caplog)
    assert warning.startswith("wandb ") and "answer" in warning
    canter.train(WALK, steps=384, out="plain", settings=tiny())
    assert final_state(tmp_path / "run") == final_state(tmp_path / "plain")


def test_a_run_that_had_no_login_is_sent_by_a_resume(server, monkeypatch, cli, tmp_path):
    file = write_settings(tmp_path / "settings.yaml", tiny(env={"id": WALK}, steps=256))
    monkeypatch.delenv("WANDB_API_KEY")
    result = cli("train", file, "--out", "run", "--track", "wandb")
    assert (result.code, result.err.count("warning"), "API key" in result.err) == (0, 1, True)
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    assert "warning" not in cli("resume", "run", "--track", "wandb").err
    assert [[row["_step"] for row in x] for x in server.history.values()] == [[128, 256]]
    assert "agent.safetensors" in server.uploads


def names_in(server):
    assert all(server.history[name] for name in server.runs)
    return sorted((run["displayName"], run["groupName"]) for run in server.runs.values())


def test_each_seed_is_a_run_of_one_group(server):
    target = f"{JAX_TASKS}:JaxDoors"
    canter.train(target, steps=128, seeds=2, out="doors", settings=tiny(), track="wandb")
    assert names_in(server) == [("doors/seed-0", "doors"), ("doors/seed-1", "doors")]


def test_each_behaviour_is_a_run_of_one_group_also_in_place_of_an_older_run(server):
    canter.train(WALK, steps=128, out="game", settings=tiny())
    agents = {"player_0": {"behaviour": "first"}, "player_1": {"behaviour": "second"}}
    options = {"settings": tiny(env={"agents": agents}), "force": True, "track": "wandb"}
    canter.train(f"{GAMES}:Nim", steps=256, out="game", **options)
    assert names_in(server) == [("game/first", "game"), ("game/second", "game")]
