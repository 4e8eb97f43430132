"""Beneath reward wrappers, a PettingZoo game is scored by its own rewards."""

import numpy as np
import pettingzoo
import pytest
from helpers import assert_resumes_exactly, new_policy, rows, tiny
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, aec_to_parallel, parallel_to_aec
from scripted_games import Plain, Race, Turns, opened, play, untrained

import canter
from canter.collect.multiagent.agent_table import AgentTable, AgentTransitions
from canter.collect.multiagent.group_tracker import GroupTracker
from canter.core.errors import UsageError
from canter.envs.multiagent.base import training_reward
from canter.envs.multiagent.pettingzoo.games import game_of
from canter.envs.settings import EnvSettings


class Negated(BaseParallelWrapper):
    def step(self, actions):
        seen, rewards, *rest = self.env.step(actions)
        return seen, {agent: -x for agent, x in rewards.items()}, *rest


class Silenced(Plain, ParallelEnv):
    """It has no `unwrapped` of its own, and passes no reward on."""

    agents = property(lambda self: self.env.agents)

    def __init__(self, env):
        self.env = env

    def reset(self, **arguments):
        return self.env.reset(**arguments)

    def step(self, actions):
        seen, _, *rest = self.env.step(actions)
        return seen, {}, *rest


class HalvedInPlace(BaseWrapper):
    def step(self, action):
        self.env.step(action)
        for table in (self.rewards, self._cumulative_rewards):
            table.update({agent: x / 2 for agent, x in table.items()})


class Steady(Race):
    """Both agents get 1 at each of three steps."""

    metadata, render_mode = {"is_parallelizable": True}, None

    def reset(self, seed=None, options=None):
        return super().reset()[0], {"early": {}, "late": {}}

    def step(self, actions):
        self.age += 1
        self.agents = self.agents if self.age < 3 else []
        values = 1.0, self.age == 3, False, {}
        return self.seen(), *(dict.fromkeys(self.possible_agents, x) for x in values)


@pytest.mark.parametrize(
    "game",
    [
        lambda: Negated(Race()),
        lambda: Silenced(Race()),
        *(lambda x=x: HalvedInPlace(Turns(x)) for x in ("cleared", "cumulative", "abrupt")),
    ],
)
def test_scores_and_winners_go_by_the_games_own_rewards(game):
    agent = untrained(game)
    assert canter.evaluate(agent, game, 2).returns == [6, 3, 6, 3]
    match = canter.evaluate(agent, game, 2, against="random")
    assert match.by_team == {0: (1, 0, 0), 1: (0, 0, 1)}


@pytest.mark.parametrize(
    ("game", "wrapped"),
    [
        (lambda: parallel_to_aec(Negated(Steady())), -6),
        (lambda: HalvedInPlace(parallel_to_aec(Steady())), None),
        (lambda: Negated(aec_to_parallel(BaseWrapper(parallel_to_aec(Steady())))), -6),
    ],
)
def test_own_rewards_are_read_across_conversions(game, wrapped):
    with opened(game) as scene:
        ticks = play(scene, 4 if isinstance(game(), ParallelEnv) else 7)
    entries = np.concatenate([tick.entries["agent"] for tick in ticks])
    assert entries["reward"].sum() == 6
    assert wrapped is None or entries["wrapped_reward"].sum() == wrapped


def test_pettingzoos_standard_wrappers_are_part_of_the_game():
    first, second = (pettingzoo.make("aec", "classic/tictactoe-v3") for _ in range(2))
    plain, halved = game_of(first), game_of(HalvedInPlace(second))
    for game in (plain, halved):
        game.configure(EnvSettings())
    assert plain.meter is None
    halved.start(0, None)
    halved.step([0])
    after_illegal_move = {entry.agent: float(entry.reward) for entry in halved.step([0])}
    assert after_illegal_move == {"player_1": 0, "player_2": -1}


class Renamed(BaseParallelWrapper):
    possible_agents = agents = ["other"]

    def observation_space(self, agent):
        return self.env.observation_space("late")

    def reset(self, **arguments):
        return {"other": self.env.reset(**arguments)[0]["late"]}, {}


def test_a_wrapper_that_renames_agents_needs_the_wrapped_reward_to_be_scored():
    with pytest.raises(UsageError, match=r"renames the agent other.*env\.scored_reward"):
        opened(lambda: Renamed(Race()))
    with opened(lambda: Renamed(Race()), scored_reward="wrapped", restore=False) as scene:
        assert not scene.receive().entries["agent"]["is_wrapped"].any()


def test_a_held_move_is_restored_from_a_checkpoint_without_wrapped_rewards():
    with opened(Race) as scene:
        policy = new_policy(scene.behaviours["agent"].env_info.behaviour)
        entries = scene.receive().entries["agent"][:1]
    group_tracker, agent_table = GroupTracker(policy, 1), AgentTable(policy, 1)
    entries["reward"] = 7
    transitions, records = group_tracker.complete(
        AgentTransitions(np.zeros(1, int), agent_table.records, entries), entries, agent_table
    )
    group_tracker.held = [(transitions, records)]
    older = {name: x for name, x in group_tracker.state().items() if "wrapped" not in name}
    (restored := GroupTracker(policy, 1)).restore(older, agent_table)
    assert training_reward(restored.held[0][0].after).tolist() == [7]


class Choice(Steady):
    """Choice 1 pays 1."""

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        return seen, {agent: float(x) for agent, x in actions.items()}, *rest


@pytest.mark.slow
def test_the_wrapped_reward_is_learned_and_the_games_own_is_logged(tmp_path):
    def make():
        return Negated(Choice())

    agent = canter.train(make, steps=1100, out=tmp_path, settings=tiny(checkpoint={"every": 900}))
    assert agent.act([0])[0] == 0
    assert 0 < rows(tmp_path)[0]["episode/return"] <= 3
    assert_resumes_exactly(tmp_path, make)
