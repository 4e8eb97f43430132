"""One script of episodes, as each kind of environment plays it. Workers import this: no JAX here.

An observation is `[age, ending, position]`, and each step pays 1. An episode has `LENGTH` steps,
and draws its ending at the start. Actions move the position.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

LENGTH = 5
TERMINATES, TRUNCATES, BREAKS = range(3)
"""An episode that `BREAKS` observes NaN at the age of 2. If it is played on, it terminates."""
OBSERVATIONS, ACTIONS = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-1, 1, (1,))


class Life:
    def __init__(self, rng):
        self.age, self.ending, self.position = 0, int(rng.integers(3)), rng.normal()

    def observe(self):
        position = np.nan if (self.age, self.ending) == (2, BREAKS) else self.position
        return np.float32([self.age, self.ending, position])

    def flags(self):
        is_over = self.age == LENGTH
        return is_over and self.ending != TRUNCATES, is_over and self.ending == TRUNCATES

    def step(self, action):
        assert self.age < LENGTH, "stepped past the end of an episode"
        self.age, self.position = self.age + 1, self.position + action[0]
        return self.observe(), 1.0, *self.flags(), {}


class Scripted(gymnasium.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.life = Life(self.np_random)
        return self.life.observe(), {}

    def step(self, action):
        return self.life.step(action)


class _TwoAgents:
    metadata, possible_agents = {}, ["a", "b"]

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def begin(self, seed):
        rng, self.agents = np.random.default_rng(seed), list(self.possible_agents)
        self.lives = {agent: Life(rng) for agent in self.agents}


class ScriptedParallel(_TwoAgents, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {agent: life.observe() for agent, life in self.lives.items()}, {}

    def step(self, actions):
        results = [self.lives[agent].step(action) for agent, action in actions.items()]
        self.agents = [agent for agent, life in self.lives.items() if life.age < LENGTH]
        return tuple(dict(zip(actions, x, strict=True)) for x in zip(*results, strict=True))


class ScriptedTurns(_TwoAgents, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.agent_selection, self.infos = "a", {agent: {} for agent in self.agents}
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))

    def observe(self, agent):
        return self.lives[agent].observe()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self._cumulative_rewards[mover] = self.lives[mover].step(action)[1]
        self.agent_selection = "b" if mover == "a" else "a"
        for agent, life in self.lives.items() if mover == "b" else ():
            self.terminations[agent], self.truncations[agent] = life.flags()
        return None
