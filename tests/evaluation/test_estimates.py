"""Fitted Q evaluation, on logs in which the true returns are known."""

import functools
import json

import numpy as np
import pytest
from helpers import assert_resumes_exactly, rows, tiny
from offline_tasks import DATA, Corridor, log_of
from pytest import approx

import canter
from canter.experience.held_out import random_episodes

pytestmark = pytest.mark.slow
SETTINGS = {"data": DATA}


@functools.cache
def player(forward, continuous=False):
    """An agent that always steps forward, or never does."""
    env = Corridor(continuous)
    log = log_of(env, forward=0.8 if forward else 0.2)
    settings = tiny("bc", data=DATA, cloning={"demos": log}, evaluation={"every": 0})
    return canter.train(env, steps=20_000, settings=settings)


def true_return(agent, env, steps, gamma=0.99):
    total, (place, _) = 0, env.reset()
    for step in range(steps):
        place, reward, ended, _, _ = env.step(agent.act(place)[0])
        total += gamma**step * reward
        if ended:
            break
    return total


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize(
    "task",
    [{}, {"continuous": True}, {"cliff": True, "offset": -1}, {"scale": 1e5, "offset": -3e6}],
    ids=str,
)
def test_the_estimate_is_the_return_over_as_many_steps_as_the_log_has(forward, task):
    agent, env = player(forward, task.get("continuous", False)), Corridor(**task)
    estimate = canter.estimate(agent, log_of(env, forward=0.5), settings=SETTINGS)
    # The last row of an episode that does not terminate has no next observation.
    longest = Corridor.LIMIT - (not env.cliff)
    assert estimate.estimated_return == approx(
        true_return(agent, env, longest), abs=0.6 * env.scale
    )


@pytest.mark.parametrize("gamma", [0, 0.8, 1])
def test_the_log_and_the_estimate_have_the_same_discount(gamma):
    agent, settings = player(True), SETTINGS | {"rewards.extrinsic.gamma": gamma}
    log = log_of(Corridor(offset=1), forward=1, episodes=20)
    log["move"][-1] = 0  # Or the column would be constant.
    estimate = canter.estimate(agent, log, settings=settings)
    expected = true_return(agent, Corridor(offset=1), Corridor.LIMIT - 1, gamma)
    assert estimate.logged_return == approx(expected)
    assert estimate.estimated_return == approx(expected, rel=0.05)
    assert (estimate.episodes, estimate.action_disagreement) == (20, 0)


def test_a_log_of_one_long_episode_is_estimated_from_many_of_its_steps():
    env = Corridor()
    env.LIMIT = 3000
    log, settings = log_of(env, 0.5, episodes=1), SETTINGS | {"rewards.extrinsic.gamma": 0.9}
    estimate = canter.estimate(player(True), log, settings=settings)
    # The log spends a fifth of its time at each place, from where the prize is 3 to 0 steps late.
    assert estimate.estimated_return == approx(
        10 * np.mean(0.9 ** np.array([3, 2, 1, 0, 0])), rel=0.06
    )
    assert estimate.logged_return == approx(10 * (0.2 + 0.05), rel=0.25)


def test_the_distance_from_the_logs_actions_is_a_share_of_the_choices_or_of_the_range():
    chooser = canter.estimate(player(True), log_of(Corridor(), 0.3), settings=SETTINGS)
    assert (chooser.action_disagreement, chooser.action_distance) == (approx(0.7, abs=0.03), None)
    agent, log = player(True, True), log_of(Corridor(True), 0.3)
    chosen = agent.act_batch(log["place"][:, None])[0].ravel()
    expected = np.sqrt(np.square(chosen - log["move"]).mean()) / 2
    assert canter.estimate(agent, log, settings=SETTINGS).action_distance == approx(expected, 0.03)


def test_a_run_with_no_environment_estimates_resumes_and_reports(cli, tmp_path):
    settings = tiny("iql", data=DATA, checkpoint={"every": 30_000})
    settings["evaluation"] = {"every": 30_000}
    agent = canter.train(
        log_of(Corridor(), episodes=600), steps=60_000, out=tmp_path / "run", settings=settings
    )
    last = rows(tmp_path / "run")[-1]
    assert last["eval/estimated_return"] == approx(true_return(agent, Corridor(), 11), rel=0.15)
    assert last["eval/logged_return"] < 2 < last["eval/estimated_return"]
    assert agent.provenance.score is None and "eval/mean_return" not in last
    assert canter.load(tmp_path / "run", best=True).provenance.picked_by.keys() == {
        "eval/estimated_return"
    }
    assert_resumes_exactly(tmp_path / "run")
    shown = json.loads(cli("eval", "run", "--json").out)
    assert shown["estimated_return"] == approx(last["eval/estimated_return"])
    assert shown["episodes"] == 120
    assert cli("report", "run").code == 0
    assert "eval/estimated_return" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_estimate_reads_only_the_held_out_episodes():
    log = log_of(Corridor(), episodes=100)
    first = np.arange(len(log["place"])) % Corridor.LIMIT == 0
    split = random_episodes(first, 0.2)
    is_held = np.zeros_like(first)
    is_held[split.rows(np.arange(split.held_from, len(first)))] = True
    log["reward"] = np.where(is_held, 2.0, -50.0)
    settings = tiny("iql", data=DATA, rewards={"extrinsic": {"gamma": 1}})
    del settings["evaluation"]
    last = canter.train(log, steps=2000, settings=settings).history[-1]
    assert (last["eval/estimated_return"], last["eval/logged_return"]) == approx((22, 22))
    assert last["critic/value"] < 0


def test_a_search_compares_its_trials_by_the_estimate():
    settings = tiny("iql", data=DATA, metrics={"every": 8192})
    del settings["evaluation"]
    log, space = log_of(Corridor(), forward=0.4), {"learner.beta": [0.0, 1e-3]}
    found = canter.tune(
        log, steps=60_000, trials=2, seeds=2, space=space, settings=settings, workers=1
    )
    defaults, cloned = (trial["score"] for trial in found.trials)
    assert cloned < 3 < 5 < defaults
    with pytest.raises(canter.UsageError, match="changes what the estimate measures"):
        canter.tune(
            log, space={"rewards.extrinsic.gamma": [0.9, 0.99]}, settings=settings, workers=1
        )


def test_an_evaluation_with_nothing_to_estimate_from_is_refused():
    log, asked = log_of(Corridor(), episodes=5), {"evaluation.every": 1000}
    for lack in ({"data": DATA | {"reward": None}}, {"data": DATA, "learner.held_out": 0}):
        with pytest.raises(
            canter.UsageError, match=r"need rewards in the data and a learner\.held_out"
        ):
            canter.train(log, settings=asked | lack)
    with pytest.raises(canter.UsageError, match="has no rewards"):
        canter.estimate(player(True), log, settings={"data": DATA | {"reward": None}})


def test_a_log_that_pays_every_step_alike_is_not_estimated(capsys):
    log = log_of(Corridor(scale=0, offset=1), episodes=20)
    agent = canter.train(log, steps=1, settings={"data": DATA, "network.hidden": [4]})
    assert "eval/estimated_return" not in agent.history[-1]
    assert "name that column as data.termination" in capsys.readouterr().err
    with pytest.raises(canter.UsageError, match="pays every step alike"):
        canter.estimate(agent, log, settings=SETTINGS)


def test_a_changed_or_moved_log_is_not_taken_for_the_runs_own(cli, tmp_path):
    def write(episodes):
        log = log_of(Corridor(), episodes=episodes)
        lines = [log, *(map(str, row) for row in zip(*log.values(), strict=True))]
        (tmp_path / "log.csv").write_text("\n".join(map(",".join, lines)))

    write(15)
    canter.train("log.csv", steps=1, out="run", settings=tiny("iql", data=DATA))
    assert "from 3 episodes" in cli("eval", "run").out
    write(20)
    assert "has changed since the run" in cli("eval", "run").err
    assert "from 20 episodes" in cli("eval", "run", "--data", "log.csv").out
    (tmp_path / "log.csv").unlink()
    assert "--data PATH" in cli("eval", "run").err
    with pytest.raises(canter.UsageError, match="data is kept by default"):
        canter.train(Corridor, warm_start="run/agent.safetensors")
