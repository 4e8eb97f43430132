"""A wrapper for `logging_cost.py`, which costs the same whether or not it hands `info` on."""

from typing import Any

import gymnasium


class Info(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, kept: bool) -> None:
        super().__init__(env)
        self._kept = kept

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info if self._kept else {}
