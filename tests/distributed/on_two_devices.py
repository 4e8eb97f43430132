"""Tests that need two devices. `test_scaling.py` runs them in a process that has those."""

import functools
import logging

import jax
import numpy as np
import pytest
from demo_tasks import Pier, stroller
from env_kinds import settings_of
from helpers import (
    DEMO_TASKS,
    GOAL_TASKS,
    JAX_TASKS,
    RIDDLE,
    SACRIFICE,
    WALK,
    assert_resumes_exactly,
    collect,
    demonstrate,
    final_state,
    new_pipeline,
    opened,
    rows,
    tiny,
    write_settings,
)

import canter
from canter.commands import compose as composition
from canter.core.tensors import to_tensors
from canter.core.trees import as_key, to_device, updated
from canter.distributed.shards import Shards
from canter.experience.tape import rows_of
from canter.learners.kinds import LEARNERS, is_offline, keeps_replay
from canter.maths.moments import RunningMoments
from canter.rewards.learned import pairs_of
from canter.training.pipeline import Pipeline
from canter.training.replay_updater import UpdateArgs

ONE, TWO = Shards.on(jax.devices()[:1]), Shards.on(jax.devices())
KEY, PROGRESS = np.uint32([1, 2]), np.float32(0.1)
SMALL = {"hidden": [32], "batch": 64}
OWN = ("tape.", "lanes.", "running_return", "open_returns", ".past.")
"""The only tensors in which devices may differ."""
ON_POLICY = [kind for kind in LEARNERS if not (keeps_replay(kind) or is_offline(kind))]


@pytest.fixture
def same_noise(monkeypatch):
    """For each sample of a batch, so that it does not matter which device has which."""

    def draw(original, key, shape=(), *more, **named):
        return jax.numpy.broadcast_to(original(key, shape[1:], *more, **named), shape)

    for name in ("normal", "uniform"):
        monkeypatch.setattr(jax.random, name, functools.partial(draw, getattr(jax.random, name)))
    jax.clear_caches()
    yield
    jax.clear_caches()


def played(kind, **sections):
    """A pipeline, and steps that the devices share unevenly: one lane idles for half the time."""
    rng = np.random.default_rng(0)
    is_discrete = "continuous" not in LEARNERS[kind].actions
    target, kwargs = (RIDDLE, {"actions": "discrete"}) if is_discrete else (WALK, {})
    with opened(target, 4, kwargs=kwargs) as envs:
        settings = tiny(kind, **sections)
        settings["learner"] |= {"batch": 128} | ({"group_size": 2} if kind == "poca" else {})
        settings["cloning"] = {"demos": "unread"} if kind == "bc" else None
        pipeline = new_pipeline(envs.env_info.behaviour, settings)
        steps = collect(envs, 32, pipeline.policy)
    steps.decided[16:, 0] = steps.first[16:, 0] = False
    extras = {k: rng.random((32, 4, *x.shape)).round().astype(x.dtype) for k, x in pipeline.extras}
    return pipeline, updated(steps, extras=extras, opening_extras=extras)


def replayed(pipeline, steps):
    tape = pipeline.empty_store(4).tape.resized(64).append(*rows_of(steps))
    return jax.device_get(tape.window(np.arange(64) // 2, np.arange(64) % 4, 1))


def assert_alike(before, one, two):
    before, one, two = (to_tensors(each) for each in (before, one, two))
    shared = [name for name in one if not any(part in name for part in OWN)]
    assert sum(not np.array_equal(before[name], one[name]) for name in shared) > 4
    for name in shared:
        size = np.abs(one[name] - before[name]).max(initial=0)
        np.testing.assert_allclose(two[name], one[name], 1e-5, 0.01 * size + 1e-7, err_msg=name)


@pytest.mark.parametrize("kind", ON_POLICY)
def test_update_of_a_rollout(kind):
    # A bound so wide that the line search has to go back.
    pipeline, steps = played(kind, learner={"target_kl": 30} if kind == "trpo" else {})
    results = []
    for shards in (ONE, TWO):
        own = to_device(pipeline.with_lanes(4 // shards.count))
        state = shards.replicate((own, own.empty_store(4 // shards.count)))
        args = shards.replicate(UpdateArgs(PROGRESS, np.int32(0), KEY))
        after = shards.compile(Pipeline.learn)(
            *state, shards.join(shards.scatter_lanes(steps)), args
        )
        results.append(shards.split(after)[-1])
    (one, _, said), (two, _, also_said) = results
    assert_alike(pipeline, one, two)
    assert jax.tree.map(float, also_said) == pytest.approx(jax.tree.map(float, said), 0.01, 1e-4)
    assert 0 < said.get("policy/step_fraction", 0.5) < 1


@pytest.mark.parametrize("kind", [kind for kind in LEARNERS if kind not in ON_POLICY])
def test_update_of_a_batch(kind, same_noise):
    def update(pipeline, window):
        learner = pipeline.learner
        for _ in range(2):  # TD3's policy moves at every other one.
            learner = learner.update(pipeline.rewards(window), PROGRESS, as_key(KEY))[0]
        return learner

    pipeline, steps = played(kind)
    window = replayed(pipeline, steps)
    one, two = (
        x.first(x.compile(update)(x.replicate(pipeline), x.join(x.scatter_lanes(window))))
        for x in (ONE, TWO)
    )
    assert_alike(pipeline.learner, one, two)


@pytest.mark.parametrize("kind", ["gail", "curiosity", "rnd"])
def test_update_of_a_reward(kind, same_noise):
    def update(reward, window):
        shown = pairs_of(window)
        shown = shown._replace(before=shown.after) if kind == "gail" else None
        return reward._stepped(pairs_of(window), shown, as_key(KEY))[0]

    section = SMALL | ({"demos": "unread", "bottleneck": 4} if kind == "gail" else {})
    pipeline, steps = played("sac", rewards={kind: section})
    reward, window = pipeline.rewards.streams[kind], replayed(pipeline, steps)
    one, two = (
        x.first(x.compile(update)(x.replicate(reward), x.join(x.scatter_lanes(window))))
        for x in (ONE, TWO)
    )
    assert_alike(reward, one, two)


def test_update_of_a_normaliser_counts_the_spread_between_devices():
    values = np.tile(np.float32([0, 10]), (3, 1))
    arguments = TWO.join(TWO.scatter_lanes((values, np.ones((3, 2), bool))))
    moments = TWO.compile(RunningMoments.including)(
        TWO.replicate(RunningMoments.empty()), *arguments
    )
    assert [(part.count, part.mean, part.variance) for part in TWO.split(moments)] == [
        (6, 5, 25)
    ] * 2


def assert_whole(run):
    names = [name for name in final_state(run) if name.startswith("device/1/")]
    assert [name for name in names if not any(part in name for part in OWN)] == []
    assert_resumes_exactly(run)


def test_run_learns_in_a_jax_environment_and_goes_on_with_one_device(tmp_path, caplog):
    target, settings = f"{JAX_TASKS}:JaxWalk", tiny(checkpoint={"every": 4096})
    with caplog.at_level(logging.INFO):
        agent = canter.train(target, steps=6144, out=tmp_path, settings=settings)
    assert "learning on 2 CPU devices" in caplog.text
    assert canter.evaluate(agent, target, 50).success_rate > 0.9
    assert_whole(tmp_path)
    agent = canter.resume(tmp_path, steps=6272, settings={"device": "cpu:1"})
    assert "episodes restart: it ran on 2 devices, and now has 1 device" in caplog.text
    assert canter.evaluate(agent, target, 50).success_rate > 0.9


def test_run_with_hindsight_and_priorities_refills_its_replay_on_one_device(tmp_path):
    settings = tiny("dqn", replay={"priority": "td"}, checkpoint={"every": 256})
    canter.train(f"{GOAL_TASKS}:Bits", steps=384, out=tmp_path, settings=settings)
    assert_whole(tmp_path)
    assert final_state(tmp_path).keys() > {"device/1/agent.tape.rows.reward"}
    before = rows(tmp_path)[-1]["updates"]
    canter.resume(tmp_path, steps=448, settings={"device": "cpu:0"})
    assert rows(tmp_path)[-1]["updates"] == before > 0


def test_run_with_every_reward_and_with_cloning(tmp_path):
    shown = {"demos": demonstrate(tmp_path / "set", Pier(), stroller, 3)}
    rewards = {"gail": SMALL | shown, "curiosity": SMALL, "rnd": SMALL}
    settings = tiny("sac", rewards=rewards, cloning=shown, replay=shown, checkpoint={"every": 128})
    canter.train(f"{DEMO_TASKS}:Pier", steps=192, out=tmp_path / "a", settings=settings)
    assert_whole(tmp_path / "a")
    settings = tiny("bc", checkpoint={"every": 1024})
    canter.train(shown["demos"], steps=2048, out=tmp_path / "b", settings=settings)
    assert_whole(tmp_path / "b")


def test_run_leaves_a_replay_that_can_be_composed_from_after_it_has_wrapped(tmp_path):
    settings = tiny("softq", replay={"size": 64}, learner={"warmup": 1000})
    agent = canter.train(WALK, steps=96, out=tmp_path, settings=settings)
    tapes = composition.ParentRun.read(tmp_path, agent.policy).tapes
    assert sum(tape.ring.size.sum() for tape in tapes) == 64
    windows = [tape.window(*tape.ring.draw(jax.random.key(0), 64), 1) for tape in tapes]
    first, second = (window.rows.policy_input.observation["observation"] for window in windows)
    assert np.all(first != 0) and np.all(second != 0) and np.any(first != second)


def test_run_of_a_scene(tmp_path):
    env = {"count": 3, "agents": {"*": {"group": "pair"}}}
    settings = tiny("poca", env=env, checkpoint={"every": 256})
    canter.train(SACRIFICE, steps=384, out=tmp_path, settings=settings)
    assert_whole(tmp_path)


@pytest.mark.parametrize("kind", ["Vector", "EnvPool", "Unity"])
def test_run_of_each_other_kind_of_environment(kind, tmp_path):
    file = write_settings(tmp_path / "a.yaml", settings_of(kind, tmp_path))
    canter.train(file, out=(run := tmp_path / "run"))
    second = [name for name in final_state(run) if name.startswith("device/1/")]
    assert second and all(any(part in name for part in OWN) for name in second)
    assert (rows(run)[-1]["episode/return"], rows(run)[-1]["updates"] > 0) == (-6, True)


@pytest.mark.parametrize("key", ["env.count", "learner.batch"])
def test_run_whose_sizes_do_not_divide_is_refused(key):
    with pytest.raises(canter.UsageError, match=f"{key}: 5 .* over 2 devices. Make it 6, or"):
        canter.train(WALK, settings={key: 5})
