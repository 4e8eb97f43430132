"""`env.max_steps`, `env.action_repeat` and `env.wrappers` in scenes."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from games import Nim
from helpers import WALK, assert_resumes_exactly, rows, tiny
from pettingzoo.utils import BaseParallelWrapper
from scripted_games import Race, Turns, opened, play

import canter
from canter.core.errors import SettingError
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import training_reward
from canter.envs.multiagent.opening import open_scene
from canter.envs.settings import EnvSettings
from canter.runs.migrations import migrated_settings


class Scaled(BaseParallelWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def step(self, actions):
        seen, rewards, *rest = self.env.step(actions)
        return seen, {agent: x * self.factor for agent, x in rewards.items()}, *rest


def tripled(env):
    return Scaled(env, 3)


class Alternating(Turns):
    """The agents take turns for ever. Each move pays the mover 1, and the other agent 10."""

    def step(self, action):
        mover, self.age = self.agent_selection, self.age + 1
        self.agent_selection = other = self.agents[mover == "early"]
        self.rewards = {mover: 1, other: 10}
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()


HERE = Path(__file__)
SCALED = {"id": f"{HERE}:Scaled", "kwargs": {"factor": 3}}


def entries(step, *fields):
    """Those fields of each entry, after the number of its agent."""
    return step.entries["agent"][["agent", *fields]].tolist()


def test_a_parallel_game_is_truncated_after_max_steps():
    with opened(lambda: Race(length=99, leaves=False), max_steps=2) as scene:
        steps = play(scene, 5)
        assert scene.behaviours["agent"].env_info.max_steps == 2
    assert [step.ended_games for step in steps] == [(), (), (0,), (), (0,)]
    assert entries(steps[2], "interrupted", "reward")[:2] == [(0, True, 1), (1, True, 1)]
    assert steps[2].entries["agent"]["seen"]["observation"].ravel().tolist() == [2, 2, 0, 0]


def test_a_game_that_ends_at_the_limit_has_terminated():
    with opened(Race, max_steps=3) as scene:
        assert entries(play(scene, 4)[3], "done", "interrupted")[:2] == [(0, 1, 0), (1, 1, 0)]


@pytest.mark.parametrize("wrappers", [[], ["ClipRewardV1"]])
def test_a_turn_based_game_is_truncated_once_an_agent_has_had_its_moves(wrappers):
    with opened(Alternating, max_steps=2, wrappers=wrappers) as scene:
        steps = play(scene, 5)
    assert [step.ended_games for step in steps] == [()] * 4 + [(0,)]
    # The agent that waits has had only the reward for its own move.
    assert entries(steps[4], "interrupted", "reward") == [(0, 1, 11), (1, 1, 1), (0, 0, 0)]
    assert steps[4].entries["agent"]["seen"]["observation"].ravel().tolist() == [4, 14, 0]


def test_a_repeat_adds_up_rewards_until_each_agent_ends():
    with opened(lambda: Race(length=6), action_repeat=4) as scene:
        steps = play(scene, 3)
        assert scene.behaviours["agent"].env_info.behaviour.action_repeat == 4
    assert entries(steps[1], "done", "reward") == [(1, False, 4)]
    assert entries(steps[2], "done", "reward")[:2] == [(0, True, 1 + 5), (1, True, 2)]


def test_a_limit_counts_decisions_and_not_repeated_steps():
    settings = {"action_repeat": 3, "max_steps": 2, "wrappers": [SCALED]}
    with opened(lambda: Race(length=99, leaves=False), **settings) as scene:
        last = play(scene, 3)[2].entries["agent"][0]
    assert (last["interrupted"], last["seen"]["observation"][0]) == (True, 6)
    assert (last["reward"], training_reward(last)) == (3, 9)


@pytest.mark.parametrize("cause", ["mask", "newcomer"])
def test_a_repeat_stops_when_an_action_is_forbidden_or_an_agent_joins(cause):
    class Changing(Race):
        def reset(self, seed=None, options=None):
            seen, _ = super().reset()
            self.agents = ["late"]
            return seen, {"late": {"action_mask": np.ones(2)}}

        def step(self, actions):
            *outcome, _ = super().step(actions)
            is_now = self.age == 2
            self.agents += ["early"] * (is_now and cause == "newcomer")
            return *outcome, {"late": {"action_mask": [not (is_now and cause == "mask"), True]}}

    with opened(lambda: Changing(length=99, leaves=False), action_repeat=5) as scene:
        assert entries(play(scene, 2)[1], "reward")[0] == (1, 2)


@pytest.mark.parametrize("target", [Race, Race()])
@pytest.mark.parametrize("wrapper", [SCALED, f"{HERE}:tripled"])
def test_a_named_wrapper_changes_what_is_learned_and_not_what_is_scored(target, wrapper):
    with opened(target, count=2, wrappers=[wrapper]) as scene:
        paid = play(scene, 2)[1].entries["agent"]
    assert (paid["reward"].tolist(), training_reward(paid).tolist()) == ([1, 1], [3, 3])


def test_a_listed_conversion_lets_a_turn_based_wrapper_take_a_parallel_game():
    class Named(Race):
        metadata, render_mode = {"name": "race"}, None

        def reset(self, seed=None, options=None):
            return super().reset()[0], {agent: {} for agent in self.agents}

        def step(self, actions):
            never = dict.fromkeys(self.agents, False)
            return self.seen(), never, never, never, {agent: {} for agent in self.agents}

    with opened(Named, wrappers=["parallel_to_aec", "AssertOutOfBoundsWrapper"]) as scene:
        assert [entries(step) for step in play(scene, 2)] == [[(0,)], [(1,)]]


@pytest.mark.parametrize(
    ("target", "wrapper", "message"),
    [
        (Race, "ClipAction", "ClipAction is a Gymnasium wrapper.*PettingZoo game"),
        (Race, "ClipRewardV1", "wraps turn-based games.*parallel_to_aec"),
        (Nim, "ClipRewardParallelV1", "wraps parallel games.*aec_to_parallel"),
        (Nim, "TerminateIlegalWrapper", "Did you mean 'TerminateIllegalWrapper'"),
        (Race, {"id": SCALED["id"], "kwargs": {"factor": 1, "size": 2}}, "env.wrappers.0.size"),
        (WALK, "ClipRewardV1", "wraps PettingZoo games, and this is a Gymnasium"),
    ],
)
def test_a_wrapper_that_does_not_fit_is_refused(target, wrapper, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.train(target, settings=tiny(env={"wrappers": [wrapper]}))


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("wrappers", ["ClipAction"], "sensors or rewards in Unity"),
        ("workers", 2, "already a process.*env.count"),
        ("action_repeat", 2, "Decision Period"),
        ("max_steps", 9, "Max Step"),
    ],
)
def test_unity_refuses_what_is_the_games_own_to_set(name, value, fix):
    factory = EnvFactory(EnvSettings(id="unity:editor", count=1, **{name: value}))
    with pytest.raises(SettingError, match=f"env.{name}: .*{fix}"), closing(open_scene(factory, 0)):
        pass


def test_a_stored_unity_run_loses_the_workers_that_it_never_had():
    stored = {"version": 1, "env": {"id": "unity:Walker", "workers": 4}}
    assert migrated_settings(stored)["env"]["workers"] == "auto"


@pytest.mark.slow
def test_a_run_keeps_its_limit_and_its_repeat_on_resume_and_in_evaluation(tmp_path):
    def endless():
        return Race(length=0, leaves=False)

    env = {"action_repeat": 2, "max_steps": 5, "wrappers": [SCALED]}
    settings = tiny(env=env, checkpoint={"every": 128})
    agent = canter.train(endless, steps=384, out=tmp_path, settings=settings)
    assert (rows(tmp_path)[-1]["episode/return"], rows(tmp_path)[-1]["episode/length"]) == (10, 5)
    assert canter.load(tmp_path).behaviour.action_repeat == 2
    # Three decisions reach the end of this game only if each is repeated.
    short = {"evaluation.max_steps": 3}
    assert canter.evaluate(agent, lambda: Race(length=6, leaves=False), 1, settings=short).cut == 0
    assert_resumes_exactly(tmp_path, endless)
