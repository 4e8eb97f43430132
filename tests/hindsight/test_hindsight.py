"""Hindsight: where new goals come from, what they are paid, and that it learns by them."""

import functools
import logging

import gymnasium
import jax
import numpy as np
import pytest
from by_hand import LANES, block_tags, blocks, filled, store_append, tagged
from goal_tasks import Bits, Corridor, Tagged
from gymnasium import spaces
from helpers import (
    GOAL_TASKS,
    WALK,
    assert_resumes_exactly,
    collect,
    new_policy,
    opened,
    rows,
    tiny,
    weights,
)
from hypothesis import given
from pytest import approx
from tasks import Scaled

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.goals import GoalBatch, GoalRewards, Goals
from canter.core.settings import merge
from canter.core.trees import updated
from canter.experience.store import Store
from canter.experience.tape import rows_of
from canter.hindsight.endings import Endings
from canter.training.pipeline import Pipeline

DESIRED, ACHIEVED = "observation.desired_goal", "observation.achieved_goal"


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [4, 11])
@given(history=blocks)
def test_the_index_finds_each_rows_episode(capacity, history):
    store = Store.empty(filled(capacity, [])[0], prioritised=False, indexed=True)
    for number, (present, first) in enumerate(history):
        store = store_append(store, tagged(block_tags(number), first), present)
    starts, ends = extents(store)
    _, model = filled(capacity, history)
    for index, lane in enumerate(model):
        episode_starts = [0, *(t for t, (_, first) in enumerate(lane) if first), len(lane)]
        for t in range(len(lane)):
            assert starts[t, index] == max(x for x in episode_starts if x <= t)
            assert ends[t, index] == min(x for x in episode_starts if x > t) - 1


@jax.jit
def extents(store):
    ring = store.tape.ring
    return store.episodes.extent(ring, np.arange(ring.capacity)[:, None], np.arange(LANES))


def relabelled(task, kind, ticks, updates=0, **sections):
    """A large batch of relabelled windows from one lane, as the original and as the new."""
    layers = SettingLayers()
    layers.add(tiny(kind, **{"hindsight": {}} | sections), "")
    layers.add({"env.count": 1, "learner.batch": 2000, "network.normalize": False}, "")
    settings = resolve(layers)
    with opened(task, count=1, info=(), frame_stack=settings.env.frame_stack) as envs:
        pipeline = Pipeline.create(settings, envs.env_info.behaviour, envs.env_info.info)
        steps = collect(envs, ticks, jax.device_put(pipeline.policy))
        steps = Endings.annotated(steps, pipeline.hindsight.goals, envs.goal_reward_fn)
        replay_updater, lengths = (
            pipeline.replay_updater,
            (pipeline.replay_updater.trained, pipeline.replay_updater.length),
        )

        @jax.jit
        def label(pipeline, steps):
            hindsight, key = pipeline.hindsight.including(steps)[0], jax.random.key(0)
            store = pipeline.empty_store(1).append(
                *rows_of(steps, pipeline.learner.critic_memory_size)
            )
            places = store.draw(jax.random.key(1), replay_updater.windows, replay_updater.trained)
            window = store.tape.window(places.positions, places.lanes, replay_updater.length)
            window = updated(window, weights=window.weights[: replay_updater.trained])
            return (
                hindsight,
                window,
                *hindsight.label(store, places, lengths, pipeline.policy, updates, key),
            )

        hindsight, window, labels, goal_batch = jax.device_get(label(pipeline, steps))
        new = jax.jit(type(hindsight).relabelled)(
            hindsight, window, labels, envs.goal_reward_fn(goal_batch)
        )
    return window, jax.device_get(new)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "updates", "reachable"),
    [
        ("future", 0, lambda step, end: range(step + 1, end + 1)),
        ("final", 0, lambda step, end: [end]),
        ("episode", 0, lambda step, end: range(2 if end == 7 else 0, end + 1)),
        ("cut", 0, lambda step, end: [step + 1]),
        (
            "cut",
            250,
            lambda step, end: range(step + 1, min(step + 1 + (2 if end == 7 else 1), end) + 1),
        ),
    ],
    ids=["future", "final", "episode", "cut at first", "cut halfway"],
)
def test_a_goal_comes_from_the_same_episode_even_a_broken_or_unfinished_one(
    strategy, updates, reachable
):
    # The replay has wrapped. It holds steps 2 to 7 of one episode, and 0 to 3 of the next.
    sections = {"hindsight": {"strategy": strategy}, "replay": {"size": 10}}
    _, window = relabelled(Tagged, "td3", 17, updates, **sections)
    places, goals = (
        window.rows.policy_input.observation[x][0, window.valid[0]] for x in (ACHIEVED, DESIRED)
    )
    is_new = goals[:, 0] >= 0
    assert is_new.mean() == approx(0.8, abs=0.04)
    assert np.array_equal(places[is_new, 0], goals[is_new, 0])
    for tag in np.unique(places[:, 0]):
        pairs = {(p[1], g[1]) for p, g in zip(places, goals, strict=True) if g[0] == tag}
        steps = {int(step) for step, _ in pairs}
        assert steps in ({2, 3, 4, 5, 6}, {0, 1, 2})
        assert pairs == {(step, goal) for step in steps for goal in reachable(step, max(steps) + 1)}


def test_a_random_goal_comes_from_any_episode():
    _, window = relabelled(Tagged, "td3", 17, hindsight={"strategy": "random", "share": 1})
    places, goals = (
        window.rows.policy_input.observation[x][0, window.valid[0]] for x in (ACHIEVED, DESIRED)
    )
    assert len(set(zip(places[:, 0], goals[:, 0], strict=True))) == 3 * 3


@pytest.mark.slow
def test_long_windows_of_stacked_frames_get_one_goal_for_each_episode_and_its_own_rewards():
    sections = {
        "env": {"frame_stack": 2},
        "network": {"memory": 4, "sequence": 10},
        "replay": {"n_step": 3},
        "hindsight": {"share": 1},
    }
    _, window = relabelled(Tagged, "sac", 40, **sections)
    places, frames = (window.rows.policy_input.observation[x] for x in (ACHIEVED, DESIRED))
    places, goals, counts = places[:, :, -1], frames[:, :, -1], window.weights > 0
    assert np.array_equal(frames[:, :, 0], goals)
    assert np.array_equal(goals[:-1][window.valid], goals[1:][window.valid])
    assert np.array_equal(goals[:10, :, 0][counts], places[:10, :, 0][counts])
    assert (goals[:10, :, 1] > places[:10, :, 1])[counts].all()
    assert counts[9].any()
    paid = (places == goals).all(-1) - places[..., 1] / 8
    assert window.rows.reward[1:][window.valid] == approx(paid[1:][window.valid])


@pytest.mark.slow
@pytest.mark.parametrize("says_so", [True, False], ids=["compute_terminated", "inferred"])
@pytest.mark.parametrize("ends", [True, False], ids=["ends on success", "goes on"])
def test_an_ending_goes_with_its_goal_and_a_crash_stays(ends, says_so):
    task = functools.partial(Corridor, ends, says_so)
    old, new = relabelled(task, "dqn", 300, hindsight={"strategy": "episode"}, replay={"n_step": 1})
    seen, valid = new.rows.policy_input.observation, new.valid[0]
    arrived, crashed = seen[ACHIEVED][1] == seen[DESIRED][1], new.rows.action.discrete[1, :, 0] == 2
    assert np.array_equal(new.rows.terminal[1][valid], (crashed | (arrived & ends))[valid])
    assert np.array_equal(new.rows.reward[1][valid], np.where(crashed, -0.5, arrived)[valid])
    assert (old.rows.terminal & ~new.rows.terminal)[1, valid].any() == ends


def whole_batches(achieved, desired, info):
    return info["toll"] - np.abs(achieved - desired).sum(-1)


def silently_single(achieved, desired, info):
    return np.sum(info["toll"]) - np.abs(achieved - desired).sum()


def lists_of_dicts(achieved, desired, info):
    return np.array([each["toll"] for each in info]) - np.abs(achieved - desired).sum(axis=1)


@pytest.mark.parametrize(
    ("rule", "calls"), [(whole_batches, 2), (silently_single, 3), (lists_of_dicts, 1)]
)
def test_compute_reward_is_called_in_whichever_way_it_takes(rule, calls):
    env, counted = Tagged(), []
    env.compute_reward = lambda *arguments: counted.append(1) or rule(*arguments)
    ones, tolls = np.ones((4, 2), np.float32), np.float32([10, 20, 30, 40])
    desired = {DESIRED: ones * np.float32([[1], [2], [3], [np.nan]])}
    goal_batch = GoalBatch({DESIRED: ones}, desired, {"toll": tolls}, tolls < 40)
    with opened(lambda: env, count=1, info=()) as envs:
        assert envs.goal_reward_fn(goal_batch).reward.tolist() == [10, 18, 26, 0]
        counted.clear()
        envs.goal_reward_fn(goal_batch)
    assert len(counted) == calls


@pytest.mark.parametrize(
    ("rule", "rewards"),
    [
        (lambda achieved, desired, info: float(np.max(info["toll"]) > 0), [0, 1, 0]),
        (lambda achieved, desired, info: achieved[..., 0] - np.sum(info["toll"]), [1, -4, 1]),
        (lambda achieved, desired, info: 7, [7, 7, 7]),
    ],
)
def test_a_rule_that_only_seemed_to_take_batches_is_found_out_later(rule, rewards):
    env, goals = Tagged(), {DESIRED: np.ones((3, 2), np.float32)}
    env.compute_reward = rule
    with opened(lambda: env, count=1, info=()) as envs:
        for tolls in np.float32([[0, 0, 0], [0, 5, 0]]):
            goal_rewards = envs.goal_reward_fn(
                GoalBatch(goals, goals, {"toll": tolls}, np.ones(3, bool))
            )
    assert goal_rewards.reward.tolist() == rewards


@pytest.mark.parametrize(("best", "ends"), [(1.0, True), (0.0, False)])
def test_before_any_success_only_a_goal_that_pays_is_taken_to_end(best, ends):
    extras = {"goal.best_reward": np.float32([best]), "goal.reached": np.array([False])}
    goal_rewards = GoalRewards(np.float32([best]), None)
    assert Endings().terminal(np.array([False]), extras, goal_rewards).tolist() == [ends]


def test_an_info_entry_that_changes_its_shape_does_not_end_the_run(caplog):
    class Touching(Tagged):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info | {"contacts": [0] * int(self.place[1])}

    with opened(Touching, info=()) as envs:
        assert collect(envs, 5).extras["info.toll"][-1] == approx(5 / 8)
    assert caplog.text.count("info['contacts'] is [0, 0]") == 1


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_vector_environment_gives_each_steps_own_info(mode):
    vector = lambda: gymnasium.vector.SyncVectorEnv([Tagged] * 2, autoreset_mode=mode)  # noqa: E731
    with opened(vector, info=()) as envs:
        steps = collect(envs, 20)
        judged = Endings.annotated(
            steps, Goals.of(envs.env_info.behaviour.observation), envs.goal_reward_fn
        )
    assert judged.extras["goal.reward"][steps.kept] == approx(steps.reward[steps.kept])
    assert steps.reward[steps.kept].min() == -7 / 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [Corridor, lambda: gymnasium.vector.SyncVectorEnv([Corridor] * 4)],
    ids=["single", "vector"],
)
def test_values_stay_below_the_one_reward_that_an_episode_can_earn(task, tmp_path):
    """The task never asks for goal 1, so only relabelling can teach that goal's value."""
    settings = tiny("dqn", rewards={"extrinsic": {"gamma": 0.9}}, hindsight={"strategy": "episode"})
    canter.train(task, steps=3000, out=tmp_path, settings=settings)
    cells, goals = np.array([0, 0, 1]), np.array([1, 2, 2])
    seen = {"observation": cells, "achieved_goal": cells, "desired_goal": goals}
    assert canter.load_critic(tmp_path).values(seen) == approx([1, 0.9, 1], abs=0.05)


@pytest.mark.slow
def test_a_discrete_goal_environment_is_solved_by_default_and_not_without_hindsight(tmp_path):
    agent = canter.train(Bits, steps=20_000, out=tmp_path, settings={"evaluation": {"every": 0}})
    assert agent.provenance.learner == "dqn"
    assert canter.evaluate(agent, Bits, episodes=50).success_rate > 0.8
    assert rows(tmp_path)[-1]["episode/success_rate"] > 0.7
    settings = {"evaluation": {"every": 0}, "hindsight": {"strategy": "none"}}
    plain = canter.train(Bits, steps=20_000, settings=settings)
    assert canter.evaluate(plain, Bits, episodes=50).success_rate < 0.2


NARROW = {"id": "canter/Point-v0", "kwargs": {"radius": 0.25}, "max_steps": 16}
"""Too small a goal for chance to teach anything in these runs."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sections"),
    [
        ("sac", {"replay": {"priority": "td", "n_step": 2}}),
        ("td3", {"network": {"memory": 8, "sequence": 4, "burn_in": 2}}),
        ("softq", {"rewards": {"extrinsic": {"weight": 10}}}),
        ("ddpg", {"hindsight": {"strategy": "model"}, "env": {"frame_stack": 2}}),
    ],
    ids=["sac, priorities", "td3, memory", "softq", "ddpg, model"],
)
def test_each_learner_reaches_a_narrow_goal_and_resumes_exactly(kind, sections, tmp_path):
    sizes = {"steps": 6000, "checkpoint": {"every": 5500}, "replay": {"size": 7000}}
    settings = merge(tiny(kind, env=NARROW, learner={"updates_per_step": 0.5}), sizes, sections)
    agent = canter.train(NARROW["id"], out=tmp_path, settings=settings)
    score = canter.evaluate(agent, NARROW["id"], episodes=50, settings={"env": NARROW})
    assert score.success_rate > 0.7
    assert_resumes_exactly(tmp_path)
    if kind == "ddpg":
        errors = [row["model/held_out_error"] for row in rows(tmp_path)]
        assert errors[-1] < 0.2 < errors[0]


@pytest.mark.slow
def test_the_supervised_term_alone_teaches_the_way():
    # With no reward the critic says nothing, so only imitation can move the policy.
    sections = {"hindsight": {"strategy": "model"}, "rewards": {"extrinsic": {"weight": 0}}}
    settings = tiny("ddpg", env=NARROW, learner={"action_penalty": 0}, **sections)
    agent = canter.train(NARROW["id"], steps=2000, settings=settings)
    goals = np.float32([[1.5, 1.5], [-1.5, 1.5], [1.5, -1.5], [-1.5, -1.5]])
    seen = {"observation": 0 * goals, "achieved_goal": 0 * goals, "desired_goal": goals}
    assert (agent.act_batch(seen)[0] * np.sign(goals) > 0.2).all()


@pytest.mark.slow
def test_workers_change_nothing_and_a_host_run_resumes_mid_episode(tmp_path):
    def run(workers, out=None):
        sections = {"env": {"workers": workers}, "checkpoint": {"every": 160}}
        settings = tiny("td3", learner={"warmup": 3}, replay={"size": 60}, **sections)
        return canter.train(f"{GOAL_TASKS}:Tagged", steps=256, out=out, settings=settings)

    assert weights(run(0, tmp_path)) == weights(run(2))
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_a_wrapper_that_changes_rewards_is_noticed(caplog):
    with caplog.at_level(logging.WARNING):
        canter.train(lambda: Scaled(Corridor()), steps=64, settings=tiny("dqn"))
    assert caplog.text.count("paid a reward that its compute_reward does not give") == 1


@pytest.mark.slow
def test_a_wrapper_that_changes_most_rewards_stops_the_run_unless_allowed(monkeypatch):
    def train(**env):
        return canter.train(lambda: Scaled(Corridor()), steps=64, settings=tiny("dqn", env=env))

    monkeypatch.setattr("canter.training.hooks.watches.GoalRewardWatch.WINDOW", 32)
    with pytest.raises(canter.RunError, match="two different rewards"):
        train()
    assert train(check_goal_rewards=False).provenance.step == 64


def test_a_relative_goal_is_read_as_an_offset():
    with opened(Tagged) as envs:
        inputs = {"desired_goal": {"relative_to": "achieved_goal"}}
        policy = new_policy(envs.env_info.behaviour, normalize=False, inputs=inputs)
    seen = {ACHIEVED: np.float32([[[1, 2]]]), DESIRED: np.float32([[[5, 3]]])}
    assert np.ravel(policy.preprocessor(seen, None, None).leaves[DESIRED]).tolist() == [4, 1]


def without_rule():
    env = Tagged()
    env.compute_reward = None
    return env


def lopsided():
    env = Tagged()
    env.observation_space = spaces.Dict(
        dict(env.observation_space) | {"desired_goal": env.action_space}
    )
    return env


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (
            WALK,
            {"hindsight": {}},
            "has no goals: its observation has no achieved_goal and no desired",
        ),
        (without_rule, {"hindsight": {}}, "has no goals: it has no compute_reward"),
        (lopsided, {"hindsight": {}}, "its two goals differ in form"),
        (Tagged, {"hindsight": {}, "env.drop": ["achieved_goal"]}, "has no achieved_goal entry"),
        (Tagged, {"hindsight": {}, "learner.kind": "ppo"}, "hindsight: ppo keeps no replay.* sac"),
        (Tagged, {"hindsight.strategy": "futur"}, "Did you mean 'future'"),
        (Tagged, {"hindsight.shares": 1}, "Did you mean 'hindsight.share'"),
        (Bits, {"hindsight.strategy": "model"}, "the model predicts real numbers.* Use future"),
        (Tagged, {"network.inputs.desired_goal.relative_to": "achieved"}, "mean 'achieved_goal'"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(task, settings, message, tmp_path):
    with pytest.raises(canter.UsageError, match=message):
        canter.train(task, out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()
