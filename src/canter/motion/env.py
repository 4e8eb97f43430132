"""`canter/Mimic-v0`: one humanoid, as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np

from canter.core.seeds import SEED_RANGE
from canter.core.settings import validated
from canter.motion import body
from canter.motion.clips.clip import RATE
from canter.motion.clips.loading import as_clips
from canter.motion.humanoid_batch import HumanoidBatch
from canter.motion.renderer import CHARACTER, REFERENCE, Renderer
from canter.motion.settings import MimicSettings

_ONLY = np.zeros(1, int)


class Mimic(gymnasium.Env):
    """The options of `reset` are new `clips`, and the `clip` and `frame` to start at."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": RATE}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode = render_mode
        self.action_space = gymnasium.spaces.Box(-1, 1, (body.ANGLE_COUNT,))
        self._settings = validated(MimicSettings, settings, "env.kwargs")
        self._clips = as_clips(self._settings.clips, "env.kwargs.clips")
        self._humanoids = self.as_batch(1)
        first = self._humanoids.start(_ONLY, _ONLY, {})[0]
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, first.shape)
        self._stage: Renderer | None = None

    def as_batch(self, lanes: int) -> HumanoidBatch:
        """What Canter trains on, unless this is wrapped."""
        return HumanoidBatch(self._settings, self._clips, lanes)

    @property
    def pose(self) -> np.ndarray:
        """The character's, like a row of a clip."""
        return self._humanoids.poses[0].copy()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seeds = np.array([self.np_random.integers(SEED_RANGE) if seed is None else seed])
        return self._humanoids.start(_ONLY, seeds % SEED_RANGE, options or {})[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        results = self._humanoids.step(_ONLY, np.reshape(action, (1, body.ANGLE_COUNT)))
        reward, terminated, truncated = (each.item() for each in results[1:4])
        info = {name: values.item() for name, values in results.info.items()}
        return results.observations[0], reward, terminated, truncated, info

    def render(self) -> Any:
        if not self.render_mode:
            return None
        self._stage = self._stage or Renderer(CHARACTER, REFERENCE)
        return self._stage.picture(self.pose, self._humanoids.reference(_ONLY).poses[0])

    def close(self) -> None:
        self._humanoids.close()
        if self._stage:
            self._stage.close()
