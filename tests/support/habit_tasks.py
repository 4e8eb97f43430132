"""Environments with their authors' habits: shared state, late masks. Workers import this."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

ANY = spaces.Box(-np.inf, np.inf, (1,))
CLOCK = {"moves": 0}
RULES = {"pay": 1.0}


class Plain(gymnasium.Env):
    """Episodes of five steps, each of which pays `pay` and shows `reading`."""

    observation_space, action_space = ANY, spaces.Discrete(2)

    def __init__(self, pay=10.0, reading=100.0):
        self.pay, self.reading, self.steps = pay, reading, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age, self.steps = self.age + 1, self.steps + 1
        return self.observe(), self.pay, self.age >= 5, False, {}

    def observe(self):
        return np.float32([self.reading])


class SharedClock(Plain):
    """Its sharing shows only in the length of an episode, which should be 40."""

    def reset(self, *, seed=None, options=None):
        CLOCK["moves"] = 0
        return super().reset(seed=seed)

    def step(self, action):
        CLOCK["moves"] += 1
        return self.observe(), 1.0, CLOCK["moves"] >= 40, False, {}


class SharedFile(Plain):
    def __init__(self, path):
        super().__init__()
        self.path = Path(path)

    def reset(self, *, seed=None, options=None):
        self.path.write_text(str(seed))
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([int(self.path.read_text())])


class Ruled(Plain):
    def step(self, action):
        self.pay = RULES["pay"]
        return super().step(action)


class Turnstile(gymnasium.Env):
    """From its `since`th step on, one choice of five is allowed, and another at each step."""

    observation_space, action_space = ANY, spaces.Discrete(5)

    def __init__(self, where="info", since=1):
        self.where, self.since, self.steps, self.mask = where, since, 0, None
        if where == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        self.age, self.mask = 0, None
        return self.show()

    def step(self, action):
        if self.mask is not None and not self.mask[action]:
            FORBIDDEN.append(action)
            raise AssertionError("a forbidden action")
        self.age, self.steps = self.age + 1, self.steps + 1
        self.mask = np.arange(5) == self.age % 5 if self.steps >= self.since else None
        observation, info = self.show()
        return observation, 1.0, self.age >= 7, False, info

    def show(self):
        if self.where == "attribute" and (self.mask is not None or "action_mask" in vars(self)):
            self.action_mask = self.mask
        is_told = self.where == "info" and self.mask is not None
        return np.float32([self.age]), {"action_mask": self.mask} if is_told else {}


FORBIDDEN = []
"""What `Turnstile` was given in this process, since a trial swallows errors."""
