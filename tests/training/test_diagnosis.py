"""Saying that a run has not learned, and never saying so of a run that may have."""

import logging

import numpy as np
import pytest
from gymnasium import spaces
from helpers import rows, tiny
from tasks import Quiz

import canter
from canter.envs.describe import describe
from canter.envs.settings import EnvSettings
from canter.report.histories import read_histories
from canter.training.diagnosis import progress
from canter.training.diagnosis.checks import closing_warning, findings
from canter.training.diagnosis.history import History, series_by_name

LEVER, SWITCH = spaces.Box(-1, 1, (1,)), spaces.Discrete(3)
ROWS = 20

STILL = "The policy has learned to stand still"
MAYBE_STILL = "The policy may have learned to stand still"
STUCK = "The policy is stuck on one action"
FLAT = "The run shows no sign of learning"
STALLED = "Evaluations are no better than the first"
LARGE = "Updates are too large"


def history(metrics, settings=None, *, action=LEVER, steps=100_000, is_scene=False):
    """Each metric is a value for every row, one value for all rows, or None to leave it out."""
    counts = np.arange(1, ROWS + 1)
    usual = {"step": counts * steps // ROWS, "updates": counts, "episodes": 10 * counts}
    usual |= {"episode/length": 500, "eval/std_return": 1}
    columns = {k: np.broadcast_to(x, ROWS) for k, x in (usual | metrics).items() if x is not None}
    table = [{name: float(x[row]) for name, x in columns.items()} for row in range(ROWS)]
    settings = {"evaluation.every": "auto", "evaluation.episodes": 10} | (settings or {})
    behaviour = describe(LEVER, action, EnvSettings(), masked=False)
    return History(settings, behaviour, series_by_name(table), is_scene)


def returns(training, evaluation, variation=0.5, threshold=None):
    return {
        "episode/return": training,
        "eval/mean_return": evaluation,
        "eval/action_variation": variation,
        "eval/reward_threshold": threshold,
    }


def rising(first, last):
    return last + (first - last) * 0.6 ** np.arange(ROWS)


def title(run):
    """The title of the closing warning, which is also the first finding of the report."""
    if warning := closing_warning(run):
        assert warning == findings(run)[0]
    return warning and warning.title


STANDING = returns(rising(-22, -1), rising(-0.3, 0), variation=0.005, threshold=90)
LOST = returns(-200, -200, threshold=-110)
LEAPING = {"policy/kl": 0.09, "policy/clipped_share": 0.5}
OLD = {"eval/action_variation": None, "eval/reward_threshold": None}


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (STANDING, STILL),
        (STANDING | OLD, MAYBE_STILL),
        (LOST, FLAT),
        (LOST | OLD, FLAT),
        (returns(-200, None, None), FLAT),
        (returns(np.linspace(20, 10, ROWS), 9), FLAT),
        (returns(-200, -200, variation=0), STUCK),
        (returns(rising(20, 60), 60, variation=0, threshold=475), STUCK),
        (returns(rising(20, 60), 60, threshold=475), STALLED),
        (returns(rising(13, 22), 9), STALLED),  # Only the held noise has faded.
        (returns(rising(-50, 1300), rising(900, 1300), threshold=6000) | LEAPING, LARGE),
    ],
)
def test_a_failure_is_named(metrics, expected):
    assert title(history(metrics)) == expected


HEALTHY = {
    "learning": returns(np.linspace(20, 90, ROWS), np.linspace(30, 99, ROWS), threshold=475),
    "learning, with no evaluations": returns(rising(20, 90), None, None),
    "learning only in evaluations": returns(20, np.linspace(20, 90, ROWS)),
    "solved by the first evaluation": returns(rising(20, 500), 500),
    "solved behind its exploration noise": returns(20, 500),
    "solved from the start": returns(500, 500, threshold=475) | LEAPING,
    "always successful": returns(1, 1) | {"eval/success_rate": 1},
    "ever more successful": returns(-9, -9) | {"episode/success_rate": rising(0, 0.5)},
    "nearly at its threshold": returns(rising(20, 450), 450, threshold=475),
    "best with one action": returns(rising(3, 10), 10, variation=0),
    "best with one action, at no cost": STANDING | {"episode/length": 1, **OLD},
    "best when still": STANDING | {"eval/reward_threshold": 0.1},
    "holding a target": returns(rising(-900, -5), -5),
    "hurrying to a goal": returns(rising(-500, -5), -5, 0) | {"episode/length": rising(500, 5)},
    "cut short in evaluations": returns(rising(-900, -300), -2, 0.1) | {"eval/cut": 10},
    "good until it collapsed": returns(20, [20, 400] + [9] * (ROWS - 2), 0, threshold=475),
    "slow to end an episode": returns([np.nan] * 10 + [70] * 10, 70),
    "without training episodes": returns(None, 70, variation=0),
    "still warming up": LOST | {"updates": 0},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_nothing_is_said_of_a_run_that_is(name):
    assert title(history(HEALTHY[name])) is None


@pytest.mark.parametrize(
    "how",
    [
        {"steps": 10_000},
        {"is_scene": True},
        {"settings": {"warm_start": "runs/earlier"}},
        {"settings": {"self_play.window": 10}},
        {"settings": {"curriculum.kind": "lessons"}},
        {"settings": {"rewards.extrinsic.weight": 0}},
    ],
)
def test_returns_are_judged_only_where_they_should_have_risen(how):
    assert not findings(history(LOST, **how))


def test_evaluations_from_before_they_were_turned_off_are_ignored():
    stale = returns(rising(20, 200), [9] * 3 + [np.nan] * (ROWS - 3), variation=0, threshold=475)
    assert title(history(stale)) == STUCK
    assert title(history(stale, {"evaluation.every": 0})) is None


def test_a_rise_is_told_from_noise():
    def share_warned_of(rise):
        curves = np.linspace(0, rise, ROWS) + np.random.default_rng(0).normal(size=(100, ROWS))
        return np.mean([title(history(returns(x, None, None))) == FLAT for x in curves])

    assert share_warned_of(rise=0) > 0.7
    assert share_warned_of(rise=5) == 0


def test_the_warning_gives_the_returns_a_cause_and_a_remedy():
    assert closing_warning(history(LOST, action=SWITCH)).text == (
        "In 100,000 steps, training returns went from -200 to -200, and evaluations went from -200 "
        "to -200. The reward threshold is -110. The likely cause is that all training episodes "
        "earned the same, so none shows a better way. Next, set learner.hold: 32 and "
        "learner.hold_until: 0.2, to hold exploration noise for several decisions."
    )
    assert "fine if no higher return is possible" in closing_warning(history(LOST | OLD)).text


def test_another_finding_is_given_as_the_cause():
    falling = returns(np.linspace(20, 10, ROWS), 9) | LEAPING
    text = closing_warning(history(falling)).text
    assert "KL divergence of 0.09, with 50% of the samples clipped" in text
    assert text.endswith("set learner.adaptive_kl: 0.02.")
    limited = history(falling, {"learner.adaptive_kl": 0.02})
    assert closing_warning(limited).text.endswith("lower learner.learning_rate.")


def test_updates_of_the_size_that_was_asked_for_are_not_too_large():
    assert title(history(LEAPING, {"learner.adaptive_kl": 0.07})) is None


def test_a_policy_that_hardly_changes_is_not_blamed_on_the_observation():
    frozen = {"policy/kl": 0, "policy/clipped_share": 0, "critic/explained_variance": 0}
    text = closing_warning(history(returns(np.linspace(20, 10, ROWS), 9) | frozen)).text
    assert text.endswith("raise learner.learning_rate.")


def test_a_policy_that_waits_for_its_first_reward_is_not_said_to_be_stuck_or_slow():
    still = {"policy/kl": 0, "policy/clipped_share": 0, "policy/learning_rate": 0}
    metrics = returns(0, 0, variation=0) | still | {"reward/nonzero_share": 0}
    settings = {"learner.wait_for_reward": True, "learner.learning_rate": 1e-3}
    found = findings(history(metrics, settings, action=SWITCH))
    assert [each.title for each in found] == [FLAT, "No reward was ever seen"]
    assert found[1].text.endswith("does not train its policy until the first reward.")


def test_rare_rewards_are_not_blamed_on_the_observation():
    rare = {"reward/nonzero_share": np.eye(ROWS)[5] / 1000, "critic/explained_variance": -2}
    assert "explores too little" in closing_warning(history(returns(0, 0) | rare)).text


@pytest.mark.parametrize(
    ("settings", "action", "remedy"),
    [
        ({"learner.hold": 1, "replay.size": 9}, LEVER, "set learner.hold: 32, to"),
        ({"learner.hold": 64, "replay.size": 9}, LEVER, "raise learner.hold, to"),
        ({"learner.hold": 64, "learner.hold_until": 0.2}, SWITCH, "raise learner.hold_until"),
        ({"learner.hold": 64, "learner.hold_share": 0.1}, SWITCH, "raise learner.hold_share"),
        ({}, spaces.Box(-1, 1, (8,)), "add a curriculum"),
    ],
)
def test_the_way_to_explore_more_follows_from_the_settings(settings, action, remedy):
    assert remedy in closing_warning(history(LOST, settings, action=action)).text


def test_the_divergences_of_separate_ratios_are_not_added_up():
    wide = spaces.Box(-1, 1, (8,))
    assert title(history(LEAPING, action=wide)) == LARGE
    assert title(history(LEAPING, {"learner.separate_ratios": True}, action=wide)) is None


def indifferent():
    """Every action earns the same. There is one observation, so a policy takes one action."""
    return Quiz(LEVER, SWITCH, lambda rng: (np.zeros(1, np.float32), None), lambda *_: -1)


@pytest.mark.slow
def test_a_run_warns_at_its_end_of_what_its_report_finds(tmp_path, monkeypatch, caplog):
    def warnings():
        said = [x.message for x in caplog.records if x.levelno == logging.WARNING]
        caplog.clear()
        return [message for message in said if "likely cause" in message]

    monkeypatch.setattr(progress, "_FEWEST_STEPS", 512)
    settings = tiny(evaluation={"every": 256})
    canter.train(indifferent, steps=1024, settings=settings)
    (without_folder,) = warnings()
    assert STUCK in without_folder

    canter.train(
        indifferent, steps=1024, out=tmp_path, settings=settings, callback=lambda x: x.step < 896
    )
    assert not warnings()
    canter.resume(tmp_path, indifferent)
    assert warnings() == [without_folder]
    assert rows(tmp_path)[-1]["eval/action_variation"] == 0
    assert without_folder.endswith(findings(read_histories([tmp_path])[0])[0].text)


@pytest.mark.slow
def test_evaluations_record_the_reward_threshold_even_if_it_does_not_end_the_run(tmp_path):
    canter.train("CartPole-v1", steps=128, out=tmp_path, settings=tiny(evaluation={"every": 128}))
    assert rows(tmp_path)[-1]["eval/reward_threshold"] == 475
