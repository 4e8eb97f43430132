"""A curriculum for motion imitation, whose episodes start more often just before failures."""

from collections.abc import Sequence

import numpy as np

from canter.core.tensors import Tensors
from canter.curricula.base import EpisodeResults
from canter.curricula.settings import FramesSettings
from canter.envs.settings import EnvSettings
from canter.envs.starts.episode_starts import ParameterStarts
from canter.motion.clips.clip import Clip
from canter.motion.references import start_count

FRAME_STARTS = ParameterStarts(("clip", "frame"), frozenset({"clip", "frame"}))

_LEADS = np.arange(10, 40)
"""How many frames before a failure the extra episodes start.

The mistake that causes a fall is made a third of a second or more before the fall is detected.
"""
_EPISODES_REMEMBERED = 400
"""A failure's weight falls by a factor of e in this many episodes."""


class Frames:
    """Counts recent failures at each frame of the clips, and draws start frames accordingly.

    The frames of all clips are numbered through, clip after clip. An episode's ticket is the number
    of its start frame, from which its length gives the frame where it failed.
    """

    def __init__(self, settings: FramesSettings, clips: Sequence[Clip], env: EnvSettings) -> None:
        self._settings, self._env = settings, env
        sizes = np.array([len(clip.poses) - clip.loops for clip in clips])
        self._clips = np.repeat(np.arange(len(clips)), sizes)
        self._frames = np.concatenate([np.arange(size) for size in sizes])
        self._sizes = sizes[self._clips]
        self._loops = np.array([clip.loops for clip in clips])[self._clips]
        self._starts = np.array([start_count(clip) for clip in clips])[self._clips]
        self._failures = np.zeros(len(self._frames))

    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        """Do nothing. `record` keeps the counts up to date."""

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        tickets = rng.choice(len(self._frames), count, p=self._chances())
        return np.column_stack([self._clips[tickets], self._frames[tickets]]).astype(float), tickets

    def record(self, results: EpisodeResults) -> dict[str, float]:
        failed = ~results.succeeded & (results.lengths != self._env.max_steps)
        lengths = results.lengths[failed] * self._env.action_repeat
        ends = self._moved(results.tickets[failed], lengths)
        self._failures *= np.exp(-len(failed) / _EPISODES_REMEMBERED)
        self._failures += np.bincount(ends, minlength=len(self._failures))
        likeliest = self._chances().argmax()
        return {
            "curriculum/hardest_clip": float(self._clips[likeliest]),
            "curriculum/hardest_frame": float(self._frames[likeliest]),
        }

    def snapshot(self) -> Tensors:
        return {"failures": self._failures.copy()}

    def restore(self, tensors: Tensors) -> None:
        # A resumed run may have been given other clips, of which the counts say nothing.
        if len(tensors["failures"]) == len(self._failures):
            self._failures = np.array(tensors["failures"])

    def _chances(self) -> np.ndarray:
        """The probability of starting at each frame. Without failures, every clip has the same."""
        even = (self._frames < self._starts) / self._starts / (self._clips[-1] + 1)
        if not len(places := np.flatnonzero(self._failures)):
            return even
        origins = self._moved(places[:, None], -_LEADS)
        # A start in a clip's last second is not allowed, so it moves to the latest one that is.
        origins -= np.maximum(self._frames[origins] - self._starts[origins] + 1, 0)
        weights = np.repeat(self._failures[places], len(_LEADS))
        focused = np.bincount(origins.ravel(), weights, len(even)) / weights.sum()
        return self._settings.focus * focused + (1 - self._settings.focus) * even

    def _moved(self, numbers: np.ndarray, by: np.ndarray) -> np.ndarray:
        """The frames that lie `by` after `numbers`: round a loop, or else up to the clip's ends."""
        frames, sizes = self._frames[numbers], self._sizes[numbers]
        later = frames + by
        within = np.where(self._loops[numbers], later % sizes, later.clip(0, sizes - 1))
        return numbers - frames + within
