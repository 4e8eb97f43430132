"""Tiny environments for imitation and exploration, with experts. Workers import this: no JAX."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Pier(gymnasium.Env):
    """Step back or forth along a pier, whose far end finishes the episode. It pays 1 a step."""

    LENGTH, LIMIT = 5, 24

    def __init__(self, camera=False):
        self.camera, self.action_space = camera, spaces.Discrete(2)
        picture = spaces.Box(0, 255, (self.LENGTH + 1, 5, 1), np.uint8)
        self.observation_space = picture if camera else spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.age = int(self.np_random.integers(2)), 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.age = max(self.place + 2 * int(action) - 1, 0), self.age + 1
        return self.observe(), 1.0, self.place == self.LENGTH, self.age == self.LIMIT, {}

    def observe(self):
        if not self.camera:
            return np.float32([self.place / self.LENGTH])
        picture = np.zeros(self.observation_space.shape, np.uint8)
        picture[self.place] = 255
        return picture


def diver(env):
    return 1


def stroller(env):
    """Paces at the very edge, so that a careless copy of it falls off."""
    return int(env.place < env.LENGTH - 1)


class Lock(gymnasium.Env):
    """Pays for `LENGTH` right turns in a row, each one of three. A wrong one starts over."""

    LENGTH = 12
    observation_space, action_space = spaces.Discrete(LENGTH + 1), spaces.Discrete(3)
    CODE = np.random.default_rng(0).integers(3, size=LENGTH)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns = self.age = 0
        return 0, {}

    def step(self, action):
        self.turns, self.age = (self.turns + 1) * int(action == self.CODE[self.turns]), self.age + 1
        is_open = self.turns == self.LENGTH
        return self.turns, float(is_open), is_open, self.age == 20, {"is_success": is_open}


def locksmith(env):
    return env.CODE[env.turns]


def riddler(env):
    choice = 2 if env.joker else int(env.answer > 0)
    aim = np.float32([0.5 * env.answer])
    return {"continuous": aim, "discrete": choice, "hybrid": (aim, choice)}[env.takes]
