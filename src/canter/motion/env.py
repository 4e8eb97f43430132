"""`canter/Mimic-v0`: one humanoid, as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np

from canter.core.seeds import SEED_RANGE
from canter.core.settings import Values, validated
from canter.motion import body
from canter.motion.clips.clip import RATE, Clip
from canter.motion.clips.loading import as_clips
from canter.motion.humanoid_batch import HumanoidBatch
from canter.motion.renderer import CHARACTER, REFERENCE, Renderer
from canter.motion.settings import MimicSettings

_LANE_0 = np.zeros(1, int)


class Mimic(gymnasium.Env):
    """A simulated humanoid that is rewarded for imitating motion clips.

    Keyword arguments are the fields of `MimicSettings`. The options of `reset` are `clips`, which
    replaces the clips, and the `clip` and `frame` to start at.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": RATE}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **settings: object) -> None:
        self.render_mode = render_mode
        self._settings = validated(MimicSettings, settings, "env.kwargs")
        limit = self._settings.action_limit
        self.action_space = gymnasium.spaces.Box(-limit, limit, (body.ANGLE_COUNT,))
        self._clips = as_clips(self._settings.clips, "env.kwargs.clips")
        self._humanoids = self.as_batch(1)
        first = self._humanoids.start(_LANE_0, _LANE_0, {})[0]
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, first.shape)
        self._renderer: Renderer | None = None

    def as_batch(self, lanes: int) -> HumanoidBatch:
        """A simulator of `lanes` humanoids, which Canter trains on unless this env is wrapped."""
        return HumanoidBatch(self._settings, self._clips, lanes)

    @property
    def worker_kwargs(self) -> Values:
        """The keyword arguments with which a worker process builds the same environment.

        They hold the loaded clips, so that no worker reads and retargets them again.
        """
        return dict(self._settings) | {"clips": self._clips, "threads": self._settings.threads or 1}

    @property
    def pose(self) -> np.ndarray:
        """The character's current pose, laid out like a row of `Clip.poses`."""
        return self._humanoids.poses[0].copy()

    @property
    def clips(self) -> list[Clip]:
        """The clips of the `clips` setting."""
        return list(self._clips)

    @property
    def clip(self) -> Clip:
        """The clip that the character is imitating in this episode."""
        return self._humanoids.playing(0)[0]

    @property
    def frame(self) -> int:
        """The index of the frame of `clip` that the character should match now."""
        return self._humanoids.playing(0)[1]

    @property
    def horizon(self) -> int:
        """The steps after which an episode has succeeded."""
        return self._humanoids.horizon

    def reset(
        self, *, seed: int | None = None, options: Values | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        seeds = np.array([self.np_random.integers(SEED_RANGE) if seed is None else seed])
        return self._humanoids.start(_LANE_0, seeds % SEED_RANGE, options or {})[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        results = self._humanoids.step(_LANE_0, np.reshape(action, (1, body.ANGLE_COUNT)))
        reward, terminated, truncated = (each.item() for each in results[1:4])
        info = {name: values.item() for name, values in results.info.items()}
        return results.observations[0], reward, terminated, truncated, info

    def render(self) -> Any:
        if not self.render_mode:
            return None
        self._renderer = self._renderer or Renderer(CHARACTER, REFERENCE)
        return self._renderer.picture(self.pose, self._humanoids.reference(_LANE_0).poses[0])

    def close(self) -> None:
        self._humanoids.close()
        if self._renderer:
            self._renderer.close()
