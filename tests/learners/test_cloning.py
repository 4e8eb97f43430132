"""Cloning alone, cloning beside a learner, and demonstrations in a replay."""

import functools
import json
import shutil

import numpy as np
import pytest
from demo_files import demo_bytes, floats, record
from demo_tasks import Lock, Pier, diver, locksmith, riddler, stroller
from goal_tasks import Bits
from gymnasium import spaces
from helpers import (
    DEMO_TASKS,
    GOAL_TASKS,
    RIDDLE,
    assert_resumes_exactly,
    demonstrate,
    rows,
    shared,
    tiny,
    write_settings,
)
from pytest import approx
from riddle import Riddle
from tasks import UNIT, Quiz

import canter
from canter.demos.finding import read_recording
from canter.experience.demonstrations import DemoSettings

PIER, LOCK = f"{DEMO_TASKS}:Pier", f"{DEMO_TASKS}:Lock"
DELAYED = {"actions": "hybrid", "delay": 2, "mask": True}
MEMORY = {"memory": 16, "sequence": 4, "burn_in": 2}


@pytest.fixture(scope="module")
def riddles(tmp_path_factory):
    return demonstrate(tmp_path_factory.mktemp("riddles"), Riddle(**DELAYED), riddler, 60)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return demonstrate(tmp_path_factory.mktemp("lock"), Lock(), locksmith, 3)


def success(agent, target, **kwargs):
    return canter.evaluate(agent, target, 60, settings={"env.kwargs": kwargs}).success_rate


@pytest.mark.slow
@pytest.mark.parametrize("past", [{"network": MEMORY}, {"env": {"frame_stack": 3}}], ids=str)
def test_cloning_needs_no_environment_learns_from_the_past_and_resumes(past, riddles, tmp_path):
    settings = tiny("bc", checkpoint={"every": 20_000}, **past)
    agent = canter.train(riddles, steps=30_000, out=tmp_path, settings=settings)
    assert success(agent, RIDDLE, **DELAYED) == 1
    assert rows(tmp_path)[-1]["cloning/held_out_loss"] < rows(tmp_path)[0]["cloning/held_out_loss"]
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_cloning_is_scored_in_an_environment_that_is_named(code, cli, tmp_path):
    settings = tiny("bc", env={"id": LOCK}, cloning={"demos": code}, evaluation={"every": 2048})
    assert (
        cli("train", write_settings(tmp_path / "a.yaml", settings), "--steps=4k", "--out=run").code
        == 0
    )
    assert (
        rows(tmp_path / "run")[-1]["eval/success_rate"],
        rows(tmp_path / "run")[-1]["step"],
    ) == (1, 4096)
    assert json.loads(cli("eval", "run", "--best", "--json").out)["success_rate"] == 1


@pytest.mark.slow
def test_held_out_episodes_are_never_trained_on_and_dropout_curbs_memorising(tmp_path):
    rng = np.random.default_rng(0)
    noise = [
        record(floats(rng.normal(size=8)), action={"discrete": [rng.integers(2)]}, done=n % 9 == 8)
        for n in range(90)
    ]
    (tmp_path / "noise.demo").write_bytes(demo_bytes(noise, old_sizes=[2]))

    def last_row(dropout):
        settings, reports = tiny("bc", learner={"dropout": dropout, "held_out": 0.3}), []
        canter.train(
            tmp_path / "noise.demo", steps=30_000, settings=settings, callback=reports.append
        )
        return reports[-1].metrics

    plain, thinned = last_row(0), last_row(0.8)
    assert plain["cloning/accuracy"] == 1
    assert plain["cloning/held_out_accuracy"] < 0.8
    assert thinned["cloning/held_out_loss"] < plain["cloning/held_out_loss"] / 2


@pytest.mark.slow
def test_a_cloned_gaussian_is_as_wide_as_the_demonstrations(tmp_path):
    rng, env = (
        np.random.default_rng(0),
        Quiz(UNIT, UNIT, lambda rng: (np.zeros(1, "f"), 0), lambda *_: 0),
    )
    dataset = demonstrate(tmp_path, env, lambda env: rng.normal(0.3, 0.1, 1).astype("f"), 100)
    agent = canter.train(dataset, steps=60_000, settings=tiny("bc"))
    actions, _ = agent.act_batch(np.zeros((2000, 1)), deterministic=False)
    assert (actions.mean(), actions.std()) == approx((0.3, 0.1), abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PushBlock", "Hallway"])
def test_a_clone_of_a_real_recording_beats_its_commonest_action(name, tmp_path):
    file = shared(f"mlagents/demos/Expert{name}.demo")
    canter.train(file, "bc", steps=50_000, out=tmp_path)
    recording = read_recording(DemoSettings(demos=str(file)))
    actions = recording.action["action"][~recording.first]
    held = actions[-len(actions) // 10 :]
    assert rows(tmp_path)[-1]["cloning/held_out_accuracy"] > np.bincount(held).max() / len(held)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_cloning_beside_a_learner_opens_the_lock_and_then_fades(kind, code, tmp_path):
    cloning = {"demos": code, "until": 0.75} | ({"updates": 2} if kind == "ppo" else {})
    settings = tiny(kind, cloning=cloning, checkpoint={"every": 3072})
    assert success(canter.train(LOCK, steps=4000, out=tmp_path, settings=settings), LOCK) == 1
    early, last = rows(tmp_path)[2], rows(tmp_path)[-1]
    assert (early["cloning/weight"], last["cloning/weight"]) == (approx(0.9, abs=0.05), 0)
    assert "cloning/loss" not in last
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_cloning_beside_a_learner_trains_its_memory(riddles):
    """The learner's own rate is nothing to speak of, and it is paid nothing."""
    settings = tiny(
        env={"kwargs": DELAYED},
        network=MEMORY,
        learner={"learning_rate": 1e-6},
        rewards={"extrinsic": {"weight": 0}},
        cloning={"demos": riddles, "weight": 1e4, "until": None, "updates": 2},
    )
    assert success(canter.train(RIDDLE, steps=3000, settings=settings), RIDDLE, **DELAYED) == 1


@pytest.mark.slow
def test_a_seeded_replay_opens_the_lock(code, tmp_path):
    settings = tiny("dqn", replay={"demos": code, "size": 4000}, checkpoint={"every": 1024})
    assert success(canter.train(LOCK, steps=2000, out=tmp_path, settings=settings), LOCK) == 1
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_the_q_filter_lets_a_goal_task_outgrow_poor_demonstrations(tmp_path):
    def bungler(env):
        """Flips a bit that is right, if there is one."""
        return int(np.argmax(env.bits == env.goal))

    demos = {"demos": demonstrate(tmp_path / "set", Bits(4), bungler, 40)}

    def trained(**cloning):
        # With two cloning steps for each update, one run in four never outgrows them.
        cloning |= demos | {"until": None, "updates": 1}
        settings = tiny("sac", env={"kwargs": {"size": 4}}, replay=demos, cloning=cloning)
        settings["network"]["hidden"] = [64, 64]
        agent = canter.train(f"{GOAL_TASKS}:Bits", steps=3000, settings=settings)
        return success(agent, f"{GOAL_TASKS}:Bits", size=4)

    assert trained() > trained(q_filter=False) + 0.3


@pytest.mark.slow
def test_demonstrations_move_with_their_project_and_a_change_is_reported(tmp_path, caplog):
    project = tmp_path / "project"
    dataset = demonstrate(project, Pier(), diver)
    canter.train(dataset, steps=1024, out=project / "run", settings=tiny("bc"))
    project = project.rename(tmp_path / "moved")
    canter.resume(project / "run", steps=2048)
    assert "changed" not in caplog.text
    shutil.rmtree(project / "shown")
    demonstrate(project, Pier(), stroller)
    canter.resume(project / "run", steps=3072)
    assert "expert-v0 has changed since the checkpoint" in caplog.text


@pytest.mark.parametrize(
    ("kind", "sections", "problem"),
    [
        ("trpo", {}, "trpo cannot clone: .* Use a run of bc as warm_start="),
        ("dqn", {}, "dqn cannot clone: .* Use replay.demos"),
        ("ppo", {"cloning.q_filter": True}, "ppo has no Q-function"),
        ("bc", {"cloning.until": 1}, "cloning.until: bc learns from demonstrations alone"),
        ("bc", {"rewards.rnd": {}}, "rewards.rnd: bc learns from demonstrations alone"),
        ("bc", {"cloning.demos": None}, "cloning.demos: name some"),
        (
            "bc",
            {"env.id": None, "evaluation.every": 9, "learner.held_out": 0},
            "no environment to play",
        ),
        ("sac", {"replay.size": 20}, "replay.size: the demonstrations do not fit"),
    ],
)
def test_a_use_that_cannot_work_is_refused(kind, sections, problem, code):
    settings = {"cloning.demos": code} | ({"replay.demos": code} if kind == "sac" else {})
    with pytest.raises(canter.UsageError, match=problem):
        canter.train(LOCK, kind, settings=settings | sections)


@pytest.mark.slow
def test_a_clone_keeps_its_actions_past_open_bounds_and_in_another_learner(tmp_path):
    def cloned(name, space, value, **network):
        task = functools.partial(Quiz, UNIT, space)
        demos = demonstrate(tmp_path / name, task(), lambda env: np.float32([value]), 200)
        settings = tiny("bc", network=network)
        agent = canter.train(demos, steps=20_000, out=tmp_path / name / "run", settings=settings)
        assert agent.act(np.zeros(1))[0] == approx([value], rel=0.06)
        return task, tmp_path / name / "run"

    task, run = cloned("open", spaces.Box(-np.inf, np.inf, (1,)), 3)
    assert canter.train(task, steps=1, warm_start=run).provenance.learner == "ppo"
    task, run = cloned("squashed", spaces.Box(-1, 1, (1,)), 0.9, squash=True)
    agent = canter.train(task, steps=1, warm_start=run, settings=tiny("sac"))
    assert agent.act(np.zeros(1))[0] == approx([0.9], abs=0.08)
    task, run = cloned("clipped", spaces.Box(-1, 1, (1,)), 0.9)
    with pytest.raises(canter.UsageError, match=r"other actions\. Train .* again with .*squash"):
        canter.train(task, steps=1, warm_start=run, settings=tiny("sac"))
