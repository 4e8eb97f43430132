"""Tiny environments for hindsight and curricula. Workers import this: no JAX here."""

import gymnasium
import numpy as np
from gymnasium import spaces


def goal_space(entry):
    return spaces.Dict(observation=entry, achieved_goal=entry, desired_goal=entry)


def seen(position, goal):
    return {"observation": position, "achieved_goal": position, "desired_goal": goal}


class Corridor(gymnasium.Env):
    """Three cells. It starts in the first, and pays 1 in the last. The third action crashes."""

    observation_space, action_space = goal_space(spaces.Discrete(3)), spaces.Discrete(3)

    def __init__(self, ends=True, says_so=True):
        self.ends = ends
        if says_so:
            self.compute_terminated = lambda achieved, desired, info: ends and achieved == desired

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.age = 0, 0
        return seen(0, 2), {}

    def step(self, action):
        self.cell, self.age = int(np.clip(self.cell + (-1, 1, 0)[action], 0, 2)), self.age + 1
        info = {"crashed": bool(action == 2), "note": "text is not kept"}
        terminated = info["crashed"] or (self.ends and self.cell == 2)
        reward = self.compute_reward(self.cell, 2, info)
        return seen(self.cell, 2), reward, terminated, self.age == 6, info

    def compute_reward(self, achieved, desired, info):
        return -0.5 if info["crashed"] else float(achieved == desired)


class Tagged(gymnasium.Env):
    """Achieves (its episode's random tag, its step), and desires what it never achieves."""

    observation_space = goal_space(spaces.Box(-np.inf, np.inf, (2,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32([self.np_random.integers(10**6), 0])
        return seen(self.place, np.float32([-1, -1])), {}

    def step(self, action):
        self.place = self.place + np.float32([0, 1])
        info = {"toll": self.place[1] / 8}
        observation = seen(self.place, np.float32([-1, -1]))
        return observation, -info["toll"], False, self.place[1] == 7, info

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - info["toll"]


class Bits(gymnasium.Env):
    """Flip one bit at a time to match the goal, which chance almost never does."""

    def __init__(self, size=12):
        self.observation_space = goal_space(spaces.MultiBinary(size))
        self.action_space = spaces.Discrete(size)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.age = (
            self.np_random.integers(2, size=(2, self.action_space.n)),
            0,
        )
        return seen(self.bits.copy(), self.goal), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.age += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        flags = reward == 0, self.age == len(self.bits)
        return seen(self.bits.copy(), self.goal), reward, *flags, {"is_success": flags[0]}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0


class Ladder(gymnasium.Env):
    """Pays at the top. A wrong move slips three rungs, so chance never gets there from the foot."""

    TOP = 24
    observation_space, action_space = spaces.Discrete(TOP + 1), spaces.Discrete(2)
    goal_state = (TOP,)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.reset_to([(options or {}).get("rung", 0)])

    def reset_to(self, state):
        self.rung, self.age = int(state[0]), 0
        return self.rung, {}

    def read_state(self):
        return [self.rung]

    def step(self, action):
        self.rung = int(np.clip(self.rung + (1 if action == self.rung % 2 else -3), 0, self.TOP))
        self.age += 1
        is_up = self.rung == self.TOP
        return self.rung, float(is_up), is_up, self.age >= 30, {"is_success": is_up}


class Dial(gymnasium.Env):
    """One step, which pays its option `pay`. `played` lists the options of every reset."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.played = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.played.append(options)
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), self.played[-1]["pay"], True, False, {}
