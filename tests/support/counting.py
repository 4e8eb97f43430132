"""One task in each Python form of environment: six steps that each cost 1, whatever the action.

EnvPool's MountainCar with a limit of six steps is the same task, with the same spaces, so that all
these environments share their compiled programs. Workers import this: no JAX here.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

LENGTH = 6
SEEN, CHOICES = spaces.Box(np.float32([-1.2, -0.07]), np.float32([0.6, 0.07])), spaces.Discrete(3)


def picture(age):
    return np.full((4, 4, 3), 40 * age, np.uint8)


class Count(gymnasium.Env):
    observation_space, action_space = SEEN, CHOICES

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.age, self.cost = 0, (options or {}).get("cost", 1)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.float32([self.age / 10, 0]), -self.cost, self.age == LENGTH, False, {}

    def render(self):
        return picture(self.age)


def vector(render_mode=None):
    return gymnasium.vector.SyncVectorEnv([lambda: Count(render_mode)] * 4)


class JaxCount:
    observation_space, action_space = SEEN, CHOICES

    def reset(self, key, options=None):
        return (0, 1.0 * (options or {}).get("cost", 1)), np.zeros(2, np.float32)

    def step(self, state, action, key):
        age, cost = state[0] + 1, state[1]
        return (age, cost), age * np.float32([0.1, 0]), -cost, age == LENGTH, False, {}

    def render(self, state):
        return picture(state[0])


class CountTogether(ParallelEnv):
    metadata, possible_agents = {}, ["one", "other"]

    def __init__(self, render_mode=None):
        self.render_mode, self.count = render_mode, Count()

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICES

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, x) for x in self.count.reset(options=options))

    def step(self, actions):
        result = tuple(dict.fromkeys(self.agents, x) for x in self.count.step(0))
        self.agents = [] if self.count.age == LENGTH else self.agents
        return result

    def render(self):
        return self.count.render()


class _DoubledTogether(BaseParallelWrapper):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: 2 * reward for agent, reward in rewards.items()}, *rest


def doubled(env):
    """A wrapper that doubles every reward."""
    if isinstance(env, ParallelEnv):
        return _DoubledTogether(env)
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)
