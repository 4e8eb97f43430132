"""Whole searches, from the command line and from Python."""

import json
import re

import pytest
from helpers import tiny, write_settings
from searches import DELAY, Delay
from systems import KILLED

import canter
from canter.runs.yaml_files import read_yaml
from canter.tuning.records import read_search

GAMMA = "rewards.extrinsic.gamma"
HASTY = tiny(
    env={"id": DELAY, "check_instances": False},
    steps=1280,
    evaluation={"every": 640, "episodes": 2},
    rewards={"extrinsic": {"gamma": 0.2}},
)
SMALL = "--seeds", 2, "--workers", 1


@pytest.fixture
def hasty(tmp_path):
    return write_settings(tmp_path / "hasty.yaml", HASTY)


@pytest.mark.slow
def test_a_search_finds_the_discount_goes_on_and_is_drawn(cli, hasty, tmp_path):
    command = "tune", hasty, "--set", "learner.learning_rate=0.02", *SMALL, "--out", "<search>"
    result, folder = cli(*command, "--trials", 2), tmp_path / "<search>"
    assert result.code == 0, result.err
    assert "trial 1 has a mean eval/mean_return of 3, and the defaults 1." in result.out
    best = read_yaml(folder / "best.yaml")[0]
    assert best["rewards"]["extrinsic"]["gamma"] > 0.9
    assert best["learner"]["learning_rate"] == 0.02
    assert "evaluation return 3;" in cli("train", folder / "best.yaml", "--out", "run").out

    before = read_search(folder)
    assert cli(*command, "--trials", 2).out.splitlines()[1:] == result.out.splitlines()[1:]
    assert cli(*command, "--trials", 3).code == 0
    after = read_search(folder)
    assert (after.trials[:2], len(after.trials)) == (before.trials, 3)
    assert after.finals == before.finals
    assert not {run.seed for run in after.finals} & {run.seed for run in after.trials}

    changed = cli(*command, "--trials", 4, "--steps", "2k")
    assert (changed.code, read_search(folder)) == (2, after)
    assert "holds another search: steps was 1280, and is now 2000" in changed.err
    assert "not in this storage" in cli(*command, "--storage", "sqlite:///a.db").err

    assert cli("report", folder).code == 0
    page = (tmp_path / "report.html").read_text()
    assert {"Finalists", "Scores", "Evaluations", GAMMA} < set(re.findall('alt="(.*?)"', page))
    assert "trial 1, the winner" in page
    assert "<search>" not in page
    assert "Make a report of each" in cli("report", folder, "run").err


@pytest.mark.slow
def test_python_searches_the_learners_of_a_local_class_by_any_metric(tmp_path, monkeypatch):
    class Local(Delay):  # As in a notebook, no other process can import it.
        pass

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("canter.tuning.recipes.LEARNERS", ("ppo", "td3", "pqn"))
    settings = HASTY | {"env": {"count": 4}, "learner": dict(HASTY["learner"])}
    del settings["learner"]["kind"], settings["rewards"]
    settings["evaluation"] = {"episodes": 2, "metric": "eval/info/regret", "goal": "min"}
    found = canter.tune(Local, trials=2, settings=settings, seeds=2, workers=1)
    assert [trial["learner.kind"] for trial in found.trials] == ["ppo", "pqn"]
    assert found.default_scores == found.scores == [0, 0]
    assert "Nothing has beaten the defaults" in str(found)
    assert "rewards" not in found.settings
    assert not list(tmp_path.iterdir())
    agent = canter.train(Local, settings=found.settings)
    assert agent.provenance.step <= 1280


@pytest.mark.slow
@pytest.mark.system
def test_a_search_outlives_failing_trials_and_a_kill(python, cli, hasty, tmp_path):
    (armed := tmp_path / "armed").touch()
    (tmp_path / "space.yaml").write_text("env.kwargs.trouble: [raise, exit]")
    settings = HASTY | {"env": HASTY["env"] | {"kwargs": {"trouble": "kill the search"}}}
    settings["env"]["kwargs"]["armed"] = str(armed)
    write_settings(hasty, settings)
    command = "tune", hasty, "--space", "space.yaml", "--trials", 3, *SMALL, "--out", "search"
    command += "--storage", "sqlite:///secret.db"
    assert python("-m", "canter", *command).code == KILLED
    assert [trial.state for trial in read_search(tmp_path / "search").trials] == ["running"]
    assert cli("report", "search").code == 0

    result = cli(*command)
    assert result.code == 0, result.err
    lost, again, *failed = read_search(tmp_path / "search").trials
    assert (lost.state, again.state, again.name) == ("interrupted", "complete", "defaults")
    assert len(failed) == 2
    for trial in failed:
        is_raised = trial.changes["env.kwargs.trouble"] == "raise"
        assert ("the simulator broke" if is_raised else "exit code 7") in trial.error
    assert "the defaults stay" in result.out
    stored = "".join(file.read_text() for file in (tmp_path / "search").iterdir())
    assert "secret" not in stored + result.out + result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ({"learner.lerning_rate": [1, 2]}, "line 1: .* Did you mean 'learner.learning_rate'"),
        ({GAMMA: {"low": 0.9, "high": 1.5}}, "line 1: .*gamma: .* less than or equal to 1"),
    ],
)
def test_a_space_that_cannot_train_is_refused_before_any_trial(space, cause, cli, hasty, tmp_path):
    (tmp_path / "space.json").write_text(json.dumps(space))
    result = cli("tune", hasty, "--space", "space.json", *SMALL, "--out", "search")
    assert result.code == 2
    assert re.search(cause, result.err), result.err
    assert not (tmp_path / "search").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"target": Delay()}, "Give its class, or a function"),
        ({"space": {GAMMA: [0.9, 1]}, "settings": {GAMMA: 1}}, "also given .* one value"),
        ({"space": {"learner.kind": ["ppo", "dqn"]}, "algo": "ppo"}, "also given learner.kind"),
        ({"settings": {"self_play": {}}}, "could not be compared"),
        ({"out": "."}, "best.yaml would be overwritten"),
        ({"out": "best.yaml/below"}, "not a folder"),
        ({"storage": "sqlite:///a.db"}, "Give `out` too"),
        ({"workers": 0}, "`workers` should be a whole number from 1"),
    ],
)
def test_a_wrong_request_is_refused_and_changes_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (own := tmp_path / "best.yaml").write_text("mine")
    with pytest.raises(canter.UsageError, match=cause):
        canter.tune(**{"target": DELAY} | arguments)
    assert (list(tmp_path.iterdir()), own.read_text()) == ([own], "mine")
