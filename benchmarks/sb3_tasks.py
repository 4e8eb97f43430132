"""Environments of random observations in every kind of space, for `sb3_import.py` and its peer."""

import importlib
import os
from collections import OrderedDict

import numpy as np

IS_GYM = bool(os.environ.get("SB3_USES_GYM"))
"""SB3 1.x needs Gym, with its older interface."""
gym = importlib.import_module("gym" if IS_GYM else "gymnasium")
spaces = gym.spaces


def image(*shape: int) -> spaces.Box:
    return spaces.Box(0, 255, shape, np.uint8)


def in_order(**entries: spaces.Space) -> spaces.Dict:
    return spaces.Dict(OrderedDict(entries))


OBSERVATIONS = {
    "vector": lambda: spaces.Box(-3, 9, (5,), np.float32),
    "far": lambda: spaces.Box(np.array([1e7, -1e-3]), np.array([1e7 + 9, 1e-3]), dtype=np.float64),
    "table": lambda: spaces.Box(0, 1, (21, 22), np.float32),
    "bytes": lambda: spaces.Box(0, 255, (6,), np.uint8),
    "discrete": lambda: spaces.Discrete(7),
    "choices": lambda: spaces.MultiDiscrete([3, 4]),
    "bits": lambda: spaces.MultiBinary(5),
    "channels last": lambda: image(44, 52, 3),
    "channels first": lambda: image(2, 52, 44),
    "floats": lambda: spaces.Box(0, 1, (1, 44, 44), np.float32),
    "dict": lambda: in_order(
        z=spaces.Box(-2, 5, (3,), np.float32),
        camera=image(44, 52, 1),
        k=spaces.Discrete(3),
        b=spaces.MultiBinary(2),
        a=image(36, 36, 3),
    ),
    "boxes": lambda: in_order(z=spaces.Box(-2, 5, (3,), np.float32), camera=image(44, 52, 1)),
}
ACTIONS = {
    "box": lambda: spaces.Box(np.float32([-2, 0, -0.1]), np.float32([2, 5, 0.4])),
    "discrete": lambda: spaces.Discrete(4),
    "choices": lambda: spaces.MultiDiscrete([3, 2, 4]),
    "bits": lambda: spaces.MultiBinary(3),
}


class Noise(gym.Env):
    """Gives random observations and rewards, and keeps its latest observation in `seen`."""

    def __init__(self, observation: str, action: str) -> None:
        self.observation_space, self.action_space = OBSERVATIONS[observation](), ACTIONS[action]()
        # SB3 copies the space, which Gym's cannot do once it is seeded under NumPy 2.
        self._source = OBSERVATIONS[observation]()
        self._source.seed(0)
        self._rng = np.random.default_rng(0)

    def reset(self, *, seed: int | None = None, options: object = None) -> object:
        self.seen = self._source.sample()
        return self.seen if IS_GYM else (self.seen, {})

    def step(self, action: object) -> tuple:
        self.seen = self._source.sample()
        return self.seen, 3 * self._rng.random(), *[False] * (1 if IS_GYM else 2), {}


class MaskedNoise(Noise):
    def action_masks(self) -> np.ndarray:
        space = self.action_space
        sizes = [2] * space.n if isinstance(space, spaces.MultiBinary) else None
        sizes = sizes or np.ravel(getattr(space, "nvec", None) if space.shape else space.n)
        draws = [self._rng.random(size) for size in sizes]
        return np.concatenate([(x > 0.4) | (x == x.max()) for x in draws])
