"""Learning rates over a run: final rates, points, and rates that are given on resume."""

import shutil

import pytest
from helpers import JAX_TASKS, TASKS, WALK, assert_resumes_exactly, final_state, rows, tiny
from pytest import approx

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.learners.kinds import LEARNERS
from canter.training.resumed_rates import start_given_rates

UNLIMITED = {"adaptive_kl": 100}


def layers_of(learner, place=""):
    (layers := SettingLayers()).add({"learner": learner}, place)
    return layers


def rates_of(layers, *steps):
    """The actor's rates at these steps, and the critic's."""
    settings = resolve(layers)
    learner, total = settings.learner.for_run_of(settings.total_steps), settings.total_steps
    pairs = [learner.rates(step / total) for step in steps]
    return [[float(rate) for rate in column] for column in zip(*pairs, strict=True)]


def used(run):
    return [row.get("policy/learning_rate") for row in rows(run)]


@pytest.mark.parametrize("kind", [kind for kind in LEARNERS.built_in if kind != "bc"])
def test_every_learner_falls_to_a_final_rate(kind):
    learner = {"kind": kind, "learning_rate": 0.3, "final_learning_rate": 0.1}
    (layers := layers_of(learner)).add({"steps": 1_000_000}, "")
    assert rates_of(layers, 0, 5e5, 1e6) == [approx([0.3, 0.2, 0.1])] * 2


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([[0, 0.3], ["500k", 0.1], ["2M", 0.4]], [0.3, 0.2, 0.1, 0.2]),
        ([["250k", 0.3], ["500k", "1e-1"]], [0.3, 0.3, 0.1, 0.1]),
        ([[0, 0.3], [5e5, 0.3], [5e5, 0.1], [6e5, 0.1]], [0.3, 0.3, 0.1, 0.1]),
        ([[0, 0], ["500k", 0.2]], [0, 0.1, 0.2, 0.2]),
        ([[0, 0.3]], [0.3] * 4),
        ([[0, 0]], [0] * 4),
    ],
)
def test_points_are_joined_by_straight_lines(points, expected):
    assert rates_of(layers_of({"schedule": points}), 0, 25e4, 5e5, 1e6) == [approx(expected)] * 2


def test_a_critics_own_rate_has_the_shape_of_the_points():
    learner = {"schedule": [[0, 0], ["500k", 0.2], ["1M", 0.1]], "critic_learning_rate": 0.6}
    assert rates_of(layers_of(learner), 0, 5e5, 1e6)[1] == approx([0, 0.6, 0.3])


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        ({"schedule": "lineer"}, "schedule: .*Did you mean 'linear'"),
        ({"schedule": 3e-4}, r"schedule: .*or \[step, rate\] points"),
        ({"schedule": []}, r"schedule: .*or \[step, rate\] points"),
        ({"schedule": [0, 3e-4]}, "a whole step and a rate"),
        ({"schedule": [[3e-4, 0]]}, "a whole step and a rate"),
        ({"schedule": [[0, -1]]}, "a whole step and a rate"),
        ({"schedule": [[0, "nan"]]}, "a whole step and a rate"),
        ({"schedule": [[0, True]]}, "a whole step and a rate"),
        ({"schedule": [[9, 0.1], [5, 0.2]]}, "in order of step"),
        ({"schedule": [[0, 0.1], [1.0, 0]]}, "not shares of the run"),
        ({"schedule": "constant", "final_learning_rate": 0}, "final_learning_rate: .*linear"),
        ({"schedule": [[0, 1]], "final_learning_rate": 0}, "final_learning_rate: .*linear"),
    ],
)
def test_a_wrong_schedule_is_explained(learner, message):
    with pytest.raises(canter.UsageError, match=message):
        resolve(layers_of(learner))


OWN_CRITIC = {"learning_rate": 0.4, "critic_learning_rate": 0.8}
POINTS = {"schedule": [[0, 0.4], ["1M", 0.2]], "critic_learning_rate": 0.8}


@pytest.mark.parametrize(
    ("stored", "given", "actor", "critic"),
    [
        ({"learning_rate": 0.4}, {"learning_rate": 0.1}, [0.1, 0.05, 0], [0.1, 0.05, 0]),
        (OWN_CRITIC, {"learning_rate": 0.1}, [0.1, 0.05, 0], [0.4, 0.2, 0]),
        (OWN_CRITIC, {"critic_learning_rate": 0.1}, [0.2, 0.1, 0], [0.1, 0.05, 0]),
        (OWN_CRITIC, OWN_CRITIC, [0.2, 0.1, 0], [0.4, 0.2, 0]),
        (
            OWN_CRITIC | {"schedule": "cosine", "final_learning_rate": 0.1},
            {"learning_rate": 0.3, "critic_learning_rate": None},
            [0.3, 0.2, 0.1],
            [0.3, 0.2, 0.1],
        ),
        (POINTS, {"learning_rate": 0.1}, [0.1, 0.15, 0.2], [0.6, 0.9, 1.2]),
        (POINTS, {"critic_learning_rate": 0.9}, [0.3, 0.25, 0.2], [0.9, 0.75, 0.6]),
        (OWN_CRITIC, {"schedule": POINTS["schedule"]}, [0.3, 0.25, 0.2], [0.6, 0.5, 0.4]),
    ],
)
def test_rates_that_are_given_half_way(stored, given, actor, critic):
    (layers := layers_of(stored)).add({"learner": given, "version": 2}, "--set")
    start_given_rates(layers, layers_of(stored), 500_000)
    assert rates_of(layers, 5e5, 75e4, 1e6) == [approx(actor), approx(critic)]


@pytest.mark.slow
def test_a_run_follows_its_points_over_a_resume(tmp_path):
    points = [[0, 0.004], [256, 0.002], [512, 0.001]]
    learner = UNLIMITED | {"schedule": points}
    del (settings := tiny(learner=learner))["learner"]["learning_rate"]
    canter.train(WALK, steps=256, out=tmp_path, settings=settings)
    canter.resume(tmp_path, steps=768)
    assert used(tmp_path) == approx([0.004, 0.003, 0.002, 0.0015, 0.001, 0.001])


@pytest.mark.slow
def test_points_take_the_place_of_the_critics_default_rate(tmp_path):
    settings = {"learner.schedule": [[0, 1e-5]], "evaluation.every": 0}
    canter.train("Pendulum-v1", "sac", steps=1, out=tmp_path, settings=settings)
    assert "critic_learning_rate: null" in (tmp_path / "config.yaml").read_text()


@pytest.mark.parametrize("rate", [0.002, 0.01], ids=["new", "as at the start"])
def test_a_rate_given_on_resume_is_the_next_and_outlives_a_kill(rate, tmp_path):
    settings = tiny(learner={"adaptive_kl": 1e-9}, checkpoint={"every": 128, "keep": 9})
    canter.train(WALK, steps=256, out=tmp_path, settings=settings)
    canter.resume(tmp_path, steps=768, settings={"learner.learning_rate": rate})
    # Every update has halved the rate, besides the schedule.
    expected = [0.01, 0.01 / 2 / 2, rate, rate * 0.75 / 2, rate * 0.5 / 4, rate * 0.25 / 8]
    assert used(tmp_path) == approx(expected, rel=1e-6)
    assert_resumes_exactly(tmp_path)
    unbroken = final_state(tmp_path)
    for kept, changes in ((256, {}), (512, {"steps": 768, "learner.learning_rate": rate})):
        for step in range(kept + 128, 769, 128):
            shutil.rmtree(tmp_path / "checkpoints" / str(step))
        canter.resume(tmp_path, settings=changes)
        assert final_state(tmp_path) == unbroken


@pytest.mark.slow
def test_a_replay_learner_takes_a_rate_from_the_command(cli, tmp_path):
    settings = tiny("dqn", metrics={"every": 32})
    canter.train(f"{TASKS}:Doors", steps=128, out=tmp_path / "run", settings=settings)
    result = cli("resume", "run", "--steps", 192, "--set", "learner.learning_rate=2e-3")
    assert "rate goes on from 0.002." in result.err
    assert used(tmp_path / "run")[-2:] == approx([0.002, 0.001])


@pytest.mark.slow
def test_each_seed_takes_the_rate_at_its_own_step(tmp_path):
    def stop_the_first_early(report):
        return report.seed != 0

    options = {"settings": tiny(learner=UNLIMITED), "callback": stop_the_first_early}
    canter.train(f"{JAX_TASKS}:JaxDoors", steps=256, seeds=2, out=tmp_path, **options)
    canter.resume(tmp_path, steps=512, settings={"learner": {"learning_rate": 0.006}})
    assert used(tmp_path / "seed-0") == approx([0.01, 0.006, 0.004, 0.002])
    assert used(tmp_path / "seed-1") == approx([0.01, 0.005, 0.006, 0.003])


def resumed_with(stored, rate):
    before = SettingLayers().over({"version": 2, "learner": stored})
    (layers := before.over(before.values)).add({"learner.learning_rate": rate}, "settings")
    start_given_rates(layers, before, 500_000)
    return rates_of(layers, 5e5, 1e6)[0]


def test_a_given_rate_replaces_points_even_if_it_is_the_unused_stored_one():
    stored = {"schedule": [[0, 0.3], ["1M", 0.1]], "learning_rate": 0.001}
    assert resumed_with(stored, 0.001) == approx([0.001, 0.1])


def test_a_given_rate_below_the_final_one_does_not_rise():
    stored = {"learning_rate": 0.3, "final_learning_rate": 0.1}
    assert resumed_with(stored, 0.01) == approx([0.01, 0.01])


def test_a_rate_beside_points_is_refused():
    with pytest.raises(canter.UsageError, match="Remove one of the two"):
        resolve(layers_of({"schedule": [[0, 0.3]], "learning_rate": 0.1}))


@pytest.mark.slow
def test_a_new_run_from_a_resumed_runs_settings_starts_its_schedule_at_once(tmp_path):
    canter.train(WALK, steps=128, out=tmp_path / "old", settings=tiny(learner=UNLIMITED))
    canter.resume(tmp_path / "old", steps=256, settings={"learner.learning_rate": 0.004})
    canter.train(tmp_path / "old/config.yaml", out=tmp_path / "new")
    assert used(tmp_path / "new") == approx([0.004, 0.002])
