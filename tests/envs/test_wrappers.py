"""Wrappers that change rewards or normalise: returns are the task's own, and agents are whole."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from habit_tasks import Plain
from helpers import collect, new_policy, opened, tiny
from tasks import Scaled

import canter
from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import StepOutcomes
from canter.evaluation.play import play_episodes
from canter.evaluation.recordings import EpisodeRecorder
from canter.evaluation.runners import episode_runner


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1, *rest


def clipped():
    return wrappers.ClipReward(Plain(), -1, 1)


def marked(env):
    return wrappers.RecordEpisodeStatistics(env)


REWARDS = {
    "no marker": (clipped, {}, 1, 10),
    "marker inside": (lambda: Bonus(marked(Plain())), {}, 11, 10),
    "marker between": (lambda: Scaled(marked(Scaled(Plain(), 2)), 3), {}, 60, 20),
    "the factory's own wrapper": (lambda: Bonus(Plain()), {}, 11, 11),
    "env.wrappers": (Plain, {"wrappers": [f"{__file__}:Bonus"]}, 11, 10),
    "a registered task": (lambda: Bonus(gymnasium.make("CartPole-v1")), {}, 2, 1),
    "action repeat": (clipped, {"action_repeat": 5}, 5, 50),
    "frame skip": (lambda: wrappers.MaxAndSkipObservation(clipped(), 5), {}, 5, 50),
    "workers": (clipped, {"workers": 1}, 1, 10),
    "as in 0.1.0": (clipped, {"scored_reward": "wrapped"}, 1, 1),
    "vector wrapper": (
        lambda: wrappers.vector.ClipReward(SyncVectorEnv([Plain] * 2), 0, 1),
        {},
        1,
        10,
    ),
    "async": (lambda: AsyncVectorEnv([clipped] * 2), {}, 1, 10),
    **{
        mode.name: (functools.partial(SyncVectorEnv, [clipped] * 2, autoreset_mode=mode), {}, 1, 10)
        for mode in AutoresetMode
    },
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize(("make", "settings", "learned", "scored"), REWARDS.values(), ids=REWARDS)
def test_the_learner_gets_the_wrapped_reward_and_returns_the_tasks(make, settings, learned, scored):
    with opened(make, **settings) as envs:
        steps = collect(envs, 7)
    assert set(steps.reward[steps.decided]) == {learned}
    assert set(StepOutcomes.of(steps).reward[steps.decided]) == {scored}


def test_evaluations_give_the_tasks_return_and_recordings_the_learners_rewards():
    with opened(clipped) as envs:
        behaviour, recorded = envs.env_info.behaviour, []
        recorder = EpisodeRecorder(behaviour, "", recorded.append)
        policy = ActingPolicy(new_policy(behaviour))
        played = play_episodes(episode_runner(envs), policy, 2, seed=0, observers=[recorder])
    assert played.returns.tolist() == [50, 50]
    assert [episode.reward.sum() for episode in recorded] == [5, 5]


def test_a_threshold_is_dropped_where_returns_are_in_other_units():
    def scaled():
        return Scaled(gymnasium.make("CartPole-v1"))

    for make, threshold in [(scaled, 475), (lambda: marked(scaled()), None)]:
        with opened(make) as envs:
            assert envs.env_info.reward_threshold == threshold


def usual_stack():
    env = wrappers.NormalizeObservation(marked(Plain(pay=500)))
    bounded = gymnasium.spaces.Box(-10, 10, (1,))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), bounded)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))


def vector_stack():
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([lambda: Plain(pay=500)] * 2))
    return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(env), -10, 10)


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize(
    "make",
    [
        usual_stack,
        vector_stack,
        lambda: wrappers.FlattenObservation(wrappers.FrameStackObservation(usual_stack(), 2)),
        lambda: SyncVectorEnv([usual_stack] * 2),
        lambda: AsyncVectorEnv([usual_stack] * 2),
    ],
)
def test_normalisers_and_their_clips_are_switched_off(make, caplog):
    with opened(make) as envs:
        steps = collect(envs, 7)
    assert envs.env_info.normalized == {"observation", "reward"}
    assert set(steps.before.observation["observation"].ravel()) == {100}
    assert set(steps.reward[steps.decided]) == {500}
    assert "outside its bounds" not in caplog.text


class Squash(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return np.tanh(observation), *rest


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("TransformObservation", lambda env: wrappers.TransformObservation(env, np.tanh, None)),
        ("TransformReward", lambda env: wrappers.TransformReward(env, lambda r: r + 1)),
        ("Squash", Squash),
        ("Bonus", Bonus),
    ],
)
def test_a_wrapper_that_needs_normalised_values_is_refused(name, wrap):
    with (
        pytest.raises(canter.CanterError, match=f"Put {name} inside Normalize"),
        opened(lambda: wrap(usual_stack())) as envs,
    ):
        collect(envs, 7)


def test_a_users_object_normalises_after_a_run_as_before():
    env = usual_stack()
    with opened(env, count=1) as envs:
        assert set(collect(envs, 7).reward.ravel()) == {500}
    observation, _ = env.reset()
    assert abs(observation[0]) < 1
    assert env.step(0)[1] <= 10


@pytest.mark.slow
def test_the_agent_takes_the_normalisers_over_and_an_older_one_keeps_the_wrappers():
    settings = tiny(network={"normalize": False})
    agent = canter.train(usual_stack, steps=128, settings=settings)
    (moments,) = agent.policy.preprocessor.moments.values()
    assert moments.mean == pytest.approx(100)
    assert canter.evaluate(agent, usual_stack, 1).returns == [2500]
    assert agent.behaviour.env_settings["keep_normalizers"] is False
    with opened(usual_stack, keep_normalizers=True) as envs:
        assert abs(collect(envs, 7).before.observation["observation"]).max() <= 10
