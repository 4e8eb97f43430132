"""PettingZoo games whose rewards are known in advance, and ways to step them with no run."""

from contextlib import closing

import numpy as np
from gymnasium import spaces
from helpers import new_policy
from pettingzoo import AECEnv, ParallelEnv

import canter
from canter.agent.file import Provenance
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.opening import open_scene
from canter.envs.settings import EnvSettings


class Plain:
    metadata, possible_agents = {}, ["early", "late"]

    def observation_space(self, agent):
        return spaces.Box(-99, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def render(self):
        return np.full((4, 4, 3), 20 * self.age % 256, np.uint8)


class Race(Plain, ParallelEnv):
    """Each step pays 1 to whoever acts. `early` leaves after step 1, and gets `bonus` at step 3."""

    def __init__(self, length=3, bonus=5.0, stays_listed=False, leaves=True, render_mode=None):
        self.length, self.bonus, self.stays_listed = length, bonus, stays_listed
        self.leaves = leaves

    def reset(self, seed=None, options=None):
        self.agents, self.age = list(self.possible_agents), 0
        return self.seen(), {}

    def seen(self):
        return {agent: np.float32([self.age % 9]) for agent in self.possible_agents}

    def step(self, actions):
        self.age += 1
        ended = {"early": self.leaves, "late": self.age == self.length}
        rewards = dict.fromkeys(actions, 1.0)
        rewards |= {"early": self.bonus} if self.age == 3 and self.leaves else {}
        self.agents = [x for x in self.agents if self.stays_listed or not ended[x]]
        self.agents = [] if ended["late"] else self.agents
        return self.seen(), rewards, ended, {}, {}


class Turns(Plain, AECEnv):
    """`early` leaves at move 1, and gets 5 at move 3, with the tables kept in one of four ways."""

    def __init__(self, books="cleared", length=4):
        self.books, self.length, self.buffer = books, length, np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.age = list(self.possible_agents), "early", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        self.buffer[:] = 10 * self.possible_agents.index(agent) + self.age % 9
        return self.buffer

    def step(self, action):
        mover, totals = self.agent_selection, self._cumulative_rewards
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.age += 1
        if self.books != "stale":
            self._clear_rewards()
        self.rewards[mover] = totals[mover] = 1
        if self.age == 3:
            (totals if self.books == "cumulative" else self.rewards)["early"] = 5
        self.terminations[mover] = mover == "early" or self.age == self.length
        if self.books == "abrupt" and self.age == self.length:
            self.agents = []
        self.agent_selection = "late"
        return self._deads_step_first()


def opened(factory, is_contest=False, **settings):
    source = EnvFactory(EnvSettings(**{"count": 1} | settings), factory)
    return closing(open_scene(source, 0, is_contest=is_contest))


def play(scene, count):
    ticks = [scene.receive()]
    while len(ticks) < count:
        scene.answer({"agent": np.zeros((np.sum(~ticks[-1].entries["agent"]["done"]), 1), "f")})
        ticks.append(scene.receive())
    return ticks


def untrained(factory):
    with opened(factory) as scene:
        policy = new_policy(scene.behaviours["agent"].env_info.behaviour)
    return canter.Agent(policy, Provenance(learner="ppo", step=0))
