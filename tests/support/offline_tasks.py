"""A tiny task for learning from logs, and logs of it as dicts of arrays."""

import gymnasium
import numpy as np
from gymnasium import spaces

DATA = {
    "observation": "place",
    "action": "move",
    "reward": "reward",
    "episode": "episode",
    "termination": "ended",
}


class Corridor(gymnasium.Env):
    """A step back pays a little at once. Standing at the far end pays much, but takes four steps.

    `prize` is what the far end pays. With `cliff`, it also terminates the episode. Every reward is
    multiplied by `scale`, and then `offset` is added.
    """

    LENGTH, LIMIT = 4, 12
    observation_space = spaces.Box(0, LENGTH, (1,))

    def __init__(self, continuous=False, prize=1.0, cliff=False, scale=1.0, offset=0.0):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.prize, self.cliff, self.scale, self.offset = prize, cliff, scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.age = 0
        return np.float32([0]), {}

    def step(self, action):
        is_forward = float(np.ravel(action)[0]) > 0
        self.place = min(max(self.place + 2 * is_forward - 1, 0), self.LENGTH)
        self.age += 1
        has_arrived = self.place == self.LENGTH
        reward = self.offset + self.scale * (self.prize * has_arrived + 0.1 * (not is_forward))
        ended = has_arrived and self.cliff
        return np.float32([self.place]), reward, ended, self.age == self.LIMIT, {}


def log_of(env, forward=0.45, episodes=200, seed=0):
    """What a player does who steps forward with the chance `forward`, as columns for `DATA`."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        (place, _), is_over = env.reset(), False
        while not is_over:
            move = int(rng.random() < forward)
            if isinstance(env.action_space, spaces.Box):
                move = (2 * move - 1) * rng.uniform(0.2, 1)
            after, reward, ended, is_cut, _ = env.step(move)
            rows.append((place[0], move, reward, episode, ended))
            place, is_over = after, ended or is_cut
    return dict(zip(DATA.values(), map(np.array, zip(*rows, strict=True)), strict=True))


def moves_forward(agent):
    """Whether the agent steps forward, at each place before the far end."""
    places = np.arange(Corridor.LENGTH, dtype="f")[:, None]
    return (np.ravel(agent.act_batch(places)[0]) > 0).tolist()
