"""A run's result: the better of its best and latest agents, and never a stale one."""

import json
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from games import Penalties
from helpers import final_state, rows, timeless, tiny, weights, write_settings
from tasks import Walk

import canter
from canter import Agent
from canter.agent.file import Provenance
from canter.cli.options import other_policies
from canter.collect.episodes import Episodes
from canter.core.seeds import Purpose, episode_seed
from canter.evaluation.scores import Evaluator
from canter.training.selection import Selection, best_wins

TURNCOAT = f"{Path(__file__)}:Turncoat"
UNTRAINED = Provenance(learner="ppo", step=0)
FIRST_TRAINING_SEED = episode_seed(0, Purpose.EPISODES)


class Turncoat(Walk):
    """Pays its first action, but the opposite from the 32nd training episode of seed 0 on."""

    seeds: ClassVar[list] = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.sign = -1 if 32 <= (seed or 0) - FIRST_TRAINING_SEED < 10_000 else 1
        return super().reset(seed=seed)

    def step(self, action):
        observation = super().step(action)[0]
        return observation, self.sign * float(action[0]), False, self.age == 8, {}


def settings(**sections):
    return tiny(**{"steps": 1024, "evaluation": {"every": 256}} | sections)


def step_of(agent):
    return agent.provenance.step


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    """A run that ends worse than it was, and what `train` returned."""
    folder = tmp_path_factory.mktemp("spoilt") / "run"
    return folder, canter.train(TURNCOAT, out=folder, settings=settings())


@pytest.fixture
def run(spoilt, tmp_path):
    copy = shutil.copytree(spoilt[0], tmp_path / "runs/run")
    config = copy / "config.yaml"
    before, _, after = config.read_text().partition("  id: ")
    config.write_text(f"{before}  id: {TURNCOAT}\n" + after.partition("\n")[2])
    return copy


def test_train_load_and_resume_give_the_better_agent(spoilt, run, capsys, monkeypatch):
    best, latest = canter.load(run, best=True), canter.load(run, latest=True)
    assert step_of(best) < step_of(latest) == 1024
    assert not capsys.readouterr().err
    assert weights(canter.load(run)) == weights(spoilt[1]) == weights(best) != weights(latest)
    assert f"taking the best agent, of step {step_of(best)}." in capsys.readouterr().err
    with pytest.raises(canter.UsageError, match="best=True or latest=True"):
        canter.load(run, best=True, latest=True)
    monkeypatch.setattr(Selection, "compare", None)
    assert weights(canter.resume(run)) == weights(best)
    resumed = canter.resume(run, settings={"evaluation.result": "latest"})
    assert weights(resumed) == weights(canter.load(run)) == weights(latest)


def test_the_best_agent_loads_when_the_latest_is_damaged(spoilt, run):
    (run / "agent.safetensors").write_bytes(b"cut short")
    assert weights(canter.load(run, best=True)) == weights(spoilt[1])


def test_the_comparison_needs_no_folder_and_plays_fresh_episodes(spoilt):
    def forget(report):
        periodic.update(Turncoat.seeds)
        Turncoat.seeds.clear()

    periodic = set()
    Turncoat.seeds.clear()
    assert weights(canter.train(Turncoat, settings=settings(), callback=forget)) == weights(
        spoilt[1]
    )
    of_best, of_latest = np.array_split(Turncoat.seeds, 2)
    assert set(of_best) == set(of_latest) and len(set(of_best)) >= 4
    assert not periodic & set(of_best)


def test_the_comparison_changes_neither_checkpoints_nor_metrics(spoilt, tmp_path):
    old_way = settings(evaluation={"every": 256, "result": "latest"})
    assert step_of(canter.train(TURNCOAT, out=tmp_path, settings=old_way)) == 1024
    assert step_of(canter.load(tmp_path)) == 1024
    assert (final_state(tmp_path), timeless(tmp_path)) == (
        final_state(spoilt[0]),
        timeless(spoilt[0]),
    )


def test_nothing_is_compared_when_the_best_is_the_latest(monkeypatch):
    monkeypatch.setattr(Selection, "compare", None)
    assert step_of(canter.train(Turncoat, settings=settings(steps=256))) == 256


def test_with_lessons_the_result_is_the_latest():
    lessons = {"kind": "lessons", "parameters": {"level": 1}}
    assert step_of(canter.train(Turncoat, settings=settings(curriculum=lessons))) == 1024


def test_further_training_makes_a_result_stale_until_the_run_ends_again(run, capsys):
    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        canter.resume(run, steps=1280, callback=interrupt)
    assert step_of(canter.load(run)) == 1152
    assert "not compared with the best agent, which best=True takes" in capsys.readouterr().err
    assert step_of(canter.resume(run)) == step_of(canter.load(run)) < 1024


def test_a_run_that_was_killed_before_its_comparison_makes_it_on_resume(spoilt, run):
    (run / "canter-result.json").unlink()
    assert weights(canter.resume(run)) == weights(canter.load(run)) == weights(spoilt[1])


def test_commands_take_the_result_and_say_so(spoilt, run, cli):
    step, returns = step_of(spoilt[1]), {}
    for flags, said in [((), "best"), (("--best",), "best"), (("--latest",), "latest")]:
        result = cli("eval", run, "--json", "--episodes=4", *flags)
        assert f"taking the {said} agent" in result.err
        returns[flags] = json.loads(result.out)["mean_return"]
    assert returns[()] == returns["--best",] > returns["--latest",]
    assert cli("eval", run, "--best", "--latest").code == 2
    described = json.loads(cli("inspect", run, "--json").out)["result"]
    assert (described["agent"], described["step"]) == ("best", step)
    ending = cli("resume", run).out
    assert "1,024 steps" in ending and f"the result is the best agent, of step {step}" in ending
    fresh = json.loads((run / "canter-result.json").read_text())["comparison"]["best_return"]
    assert f"{spoilt[1].provenance.score:.5g}" != f"{fresh:.5g}"
    assert f"return {fresh:.5g};" in ending
    for flags, expected in [((), step), (("--latest",), 1024)]:
        assert cli("export", run, "--out=a.onnx", *flags).code == 0
        assert json.loads(cli("inspect", "a.onnx", "--json").out)["step"] == expected


def test_a_warm_start_takes_the_latest_agent_which_fits_the_critic(run):
    frozen = tiny(learner={"learning_rate": 0})
    started = canter.train(Turncoat, steps=128, settings=frozen, warm_start=run)
    name = "actor.head.mean.weight"
    assert weights(started)[name] == weights(canter.load(run, latest=True))[name]


@pytest.mark.slow
def test_the_summary_of_seeds_is_of_their_results(spoilt, cli, tmp_path):
    file = write_settings(tmp_path / "a.yaml", settings(env={"id": TURNCOAT}))
    assert "the result is the best agent" in cli("train", file, "--seeds=1", "--out=all").out
    summary = json.loads((tmp_path / "all/summary.json").read_text())
    assert summary["runs"]["seed-0"]["result_step"] == step_of(spoilt[1])
    assert summary["mean"] > rows(tmp_path / "all/seed-0")[-1]["eval/mean_return"]


@pytest.mark.slow
def test_each_behaviour_has_a_result_and_plays_beside_the_others(tmp_path, monkeypatch, caplog):
    def play(evaluator, policy, *_, **__):
        """Later agents score less. It notes which companions the evaluator would field."""
        companions.append(
            {k: weights(Agent(x, UNTRAINED)) for k, x in evaluator.runner._companions().items()}
        )
        return episodes(str(-len(companions)))._replace(success=np.zeros(1))

    companions = []
    monkeypatch.setattr(Evaluator, "play", play)
    agent = canter.train(Penalties, out=tmp_path, settings=settings(steps=512))
    kicker, keeper = (canter.load(tmp_path, behaviour=name) for name in ("kicker", "keeper"))
    assert weights(agent) == weights(kicker) == companions[-1]["kicker"]
    assert max(step_of(kicker), step_of(keeper)) < 512
    caplog.set_level("INFO", "canter")
    for latest in (False, True):
        caplog.clear()
        cast = other_policies(tmp_path, "kicker", str(tmp_path), latest=latest)
        assert weights(Agent(cast.opponents["keeper"], UNTRAINED)) == weights(keeper)
        assert (weights(Agent(cast.companions["keeper"], UNTRAINED)) == weights(keeper)) != latest
        taken = [message.split("taking the ")[1].split()[0] for message in caplog.messages]
        assert taken == ["latest" if latest else "best", "best", "best"]


def episodes(text):
    """Returns, each marked `f` if a fault ended its episode and `c` if that was cut."""
    words = text.split()
    faulty, cut = (np.array([mark in word for word in words]) for mark in "fc")
    return Episodes(np.array([float(word.rstrip("fc")) for word in words]), None, None, faulty, cut)


@pytest.mark.parametrize(
    ("best", "latest", "wins"),
    [
        ("5 6", "3 4", True),
        ("3 4", "5 6", False),
        ("5 5", "5 5", False),
        ("-99 101", "-100 100", False),  # The lead is nothing beside the spread.
        ("-50 -60", "-1f -2f", True),
        ("-1f -2f", "-50 -60", False),
        ("100 100 100", "400 400 90f", False),
    ],
)
def test_who_wins_a_comparison(best, latest, wins):
    assert best_wins(episodes(best), episodes(latest)) == wins
