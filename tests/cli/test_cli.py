"""The command line: results on standard output, progress and errors on standard error."""

import json
import re
from pathlib import Path

import pytest
import typer
from helpers import WALK, rows, tiny, write_settings
from races import build_torcs

from canter.cli.commands import app

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.yaml"))


@pytest.fixture
def settings_file(tmp_path):
    return write_settings(tmp_path / "walk.yaml", tiny(env={"id": WALK}, evaluation={"every": 128}))


def test_help_does_not_import_jax(python):
    result = python("-X", "importtime", "-m", "canter", "--help")
    assert result.code == 0
    assert all(command in result.out for command in ("train", "resume", "eval", "inspect"))
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "typer" in imported
    assert "jax" not in imported


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_help_shows_no_python_types(command, cli):
    result = cli(command, "--help")
    assert result.code == 0 and "--help" in result.out
    assert not re.search(r"<[a-z]+[\[>]|x>=|\{[A-Z]+\}", result.out)


def test_train_resume_eval_and_inspect(cli, settings_file, tmp_path):
    trained = cli("train", settings_file, "--steps", "0.25k", "--seed", 3)
    assert trained.code == 0
    assert trained.out.startswith(f"{Path('runs/walk')}: 256 steps, evaluation return")
    assert "ppo, seed 3" in trained.err
    assert cli("resume", "runs/walk", "--steps", "384").code == 0
    assert rows(tmp_path / "runs/walk")[-1]["step"] == 384
    assert cli("train", settings_file, "--steps", 1, "--from", "runs/walk").code == 0
    assert (tmp_path / "runs/walk-2").is_dir()

    def score(*flags):
        return json.loads(cli("eval", "runs/walk", "--episodes", 4, "--json", *flags).out)

    keys = ["episodes", "mean_return", "std_return", "success_rate", "returns", "info"]
    assert list(score()) == keys
    assert len(score("--best")["returns"]) == 4
    assert score() == score()
    for flags in (["--seed", 9], ["--sample"], ["--set", "env.max_steps=1"]):
        assert score(*flags)["returns"] != score()["returns"]
    assert "over 20 episodes, success rate" in cli("eval", "runs/walk/best.safetensors").out

    run = json.loads(cli("inspect", "runs/walk", "--json").out)
    assert (run["kind"], run["step"], run["settings"]["seed"]) == ("run", 384, 3)
    assert "kind: agent" in cli("inspect", "runs/walk/agent.safetensors").out


@pytest.mark.slow
def test_success_is_null_where_it_is_not_reported_and_prints_stay_off_the_results(cli, tmp_path):
    (tmp_path / "my_env.py").write_text(
        "from tasks import Counter\ndef make():\n    print('hello')\n    return Counter()"
    )
    file = write_settings(tmp_path / "settings.yaml", tiny(env={"id": "my_env.py:make"}))
    assert "hello" not in cli("train", file, "--steps", 1, "--out", "run").out
    score = json.loads(cli("eval", "run", "--json").out)
    assert (score["mean_return"], score["success_rate"]) == (3, None)
    assert "has not been evaluated" in cli("eval", "run", "--best").err


def test_inspect_runs_nothing_that_a_file_names(cli, tmp_path):
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    env = {"id": "trap.py:make", "wrappers": ["absent.py:Wrapper"]}
    file = write_settings(tmp_path / "settings.yaml", {"env": env, "learner": {"kind": "sac"}})
    described = json.loads(cli("inspect", file, "--json").out)
    assert described["kind"] == "settings"
    assert described["settings"]["env"]["id"] == "trap.py:make"
    assert described["settings"]["replay"]["size"] == 1_000_000
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train CartPol-v1", "Did you mean 'CartPole-v1'"),
        (
            "train CartPole-v1 --algo pp0",
            "--algo: learner.kind: there is no learner 'pp0'. Did you",
        ),
        ("train CartPole-v1 --steps lots", "--steps: steps: should be a whole number"),
        ("train CartPole-v1 --envs 0", "--envs: env.count"),
        ("train CartPole-v1 --set learner.bach=3", "--set: learner.bach: "),
        ("train CartPole-v1 --set learner.batch", "write KEY=VALUE"),
        ("train CartPole-v1 --set network.hidden=[1", "not valid YAML"),
        ("train CartPole-v1 --from nowhere", "nowhere does not exist"),
        ("train absent.yaml", "cannot read absent.yaml"),
        ("resume nowhere", "nowhere does not exist"),
        ("resume .", "not a Canter run"),
        ("eval nowhere", "nowhere does not exist"),
        ("inspect nowhere", "nowhere does not exist"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(arguments, expected, cli, tmp_path):
    result = cli(*arguments.split())
    assert (result.code, result.out) == (2, "")
    assert expected in result.err
    assert len(result.err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_trains(example, cli, tmp_path):
    pytest.importorskip("mujoco", reason="the mujoco extra is not installed")
    flags = ["--steps", 1, "--set", "evaluation.episodes=1", "--set", "env.workers=0"]
    if "Torcs" in (text := example.read_text()):
        flags += ["--set", f"env.kwargs={json.dumps(build_torcs(tmp_path), default=str)}"]
    assert cli("train", example, "--out", "run", *flags).code == 0
    merit = "self_play/rating" if "self_play" in text else "eval/mean_return"
    assert merit in rows(tmp_path / "run")[-1]
