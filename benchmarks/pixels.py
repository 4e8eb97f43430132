"""84x84 grey frames that cost next to nothing to make, so that only learning is timed."""

from typing import Any

import gymnasium
import numpy as np


class Pixels(gymnasium.Env):
    """Shows noise, of which a bright corner says which action pays."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self) -> None:
        self._frames = np.random.default_rng(0).integers(128, size=(64, 84, 84, 1), dtype=np.uint8)
        for index, frame in enumerate(self._frames):
            top, left = 42 * (index % 2), 42 * (index // 2 % 2)
            frame[top : top + 42, left : left + 42] += 127

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(action == self._index % 4)
        return self._show(), reward, False, False, {}

    def _show(self) -> np.ndarray:
        self._index = int(self.np_random.integers(len(self._frames)))
        return self._frames[self._index]


gymnasium.register("Pixels-v0", Pixels, max_episode_steps=200)
