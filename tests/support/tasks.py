"""Tiny Gymnasium environments whose right answers are known. Workers import this: no JAX here."""

import os
import random
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,))
ANY = spaces.Box(-np.inf, np.inf, (1,))


class Counter(gymnasium.Env):
    """Observes its step count and pays 1 a step. Its episodes end in the way that it is told."""

    observation_space, action_space = ANY, UNIT

    def __init__(self, length=3, terminated=False, truncated=True, blind=False):
        self.length, self.flags, self.blind = length, (terminated, truncated), blind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        assert self.count < self.length, "stepped past the end of an episode"
        self.count += 1
        over = self.count == self.length
        info = {"is_success": True} if over and self.flags[0] else {}
        return self.observe(), 1.0, over and self.flags[0], over and self.flags[1], info

    def observe(self):
        return np.array([0 if self.blind else self.count], np.float32)


class Walk(gymnasium.Env):
    """A noisy walk to the origin, with episodes of uneven length that end in both ways.

    `trouble` strikes once this instance has taken `at` steps, or at each multiple of `every`. It
    strikes only while the file `armed` exists, if one is named.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, trouble=None, at=None, every=None, armed=None, offset=0.0):
        self.trouble, self.at, self.every, self.armed = trouble, at, every, armed
        self.offset, self.lifetime, self.closed = offset, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.age = self.np_random.uniform(-1, 1, 2), 0
        return self.position + self.offset, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.lifetime += 1
        self.age += 1
        self.position = self.position + 0.2 * action + self.np_random.normal(0, 0.05, 2)
        distance = np.linalg.norm(self.position)
        observation, reward = self.position + self.offset, -distance
        is_due = self.lifetime == self.at or (self.every and self.lifetime % self.every == 0)
        if is_due and (self.armed is None or os.path.exists(self.armed)):  # noqa: PTH110
            observation, reward = self.make_trouble(observation, reward)
        return observation, reward, distance < 0.15, self.age >= 23, {"success": distance < 0.15}

    def make_trouble(self, observation, reward):
        match self.trouble:
            case "raise":
                raise ZeroDivisionError("the simulator broke")
            case "exit":
                os._exit(7)
            case "hang":
                time.sleep(600)
            case "SIGINT" | "SIGTERM" | "SIGBREAK":
                signal.raise_signal(signal.Signals[self.trouble])
            case "SIGKILL":
                os.kill(os.getpid(), 9)
            case "nan":
                observation = np.array([0, np.nan])
            case "infinite reward":
                reward = -np.inf
            case "huge":
                observation = np.array([0, 1e20])
            case "shape":
                observation = np.zeros(3)
            case "unseeded":
                self.position += random.random()
        return observation, reward

    def close(self):
        self.closed = True


class Quiz(gymnasium.Env):
    """One step: `ask(rng)` gives an observation and a secret, and `mark` scores the action."""

    def __init__(self, observation_space, action_space, ask=None, mark=lambda secret, action: 0):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        self.ask, self.mark = ask or (lambda rng: (observation_space.sample(), None)), mark

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation, self.secret = self.ask(self.np_random)
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation, float(self.mark(self.secret, action)), True, False, {}


class Doors(gymnasium.Env):
    """Four doors, numbered from 2, of which a higher one pays more. A random few are locked."""

    def __init__(self, source="info", sealed=False):
        self.source, self.sealed = source, sealed
        self.action_space, self.observation_space = spaces.Discrete(4, start=2), UNIT
        if source == "observation":
            self.observation_space = spaces.Dict(view=UNIT, action_mask=spaces.MultiBinary(4))
        if source == "method":
            self.action_masks = lambda: self.open

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = (self.np_random.permutation(4) < 2) & (not self.sealed)
        return self.show()

    def step(self, action):
        assert self.open[action - 2], "a locked door was chosen"
        reward = action - 2 == np.flatnonzero(self.open).max()
        self.open = np.zeros(4, bool)  # Nothing is allowed once it is over, which is harmless.
        observation, info = self.show()
        return observation, float(reward), True, False, info

    def show(self):
        view, mask = np.zeros(1, np.float32), self.open.astype(np.int8)
        if self.source == "observation":
            return {"view": view, "action_mask": mask}, {}
        return view, {"action_mask": mask} if self.source == "info" else {}


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor=10):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor


def walk_vector():
    return gymnasium.vector.SyncVectorEnv([Walk] * 4)
