"""Many humanoids that imitate clips, stepped together with no loop over them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.core.batches import BatchStep
from canter.core.errors import SettingError, suggest
from canter.core.system.machine import core_count
from canter.motion import body
from canter.motion.clips.clip import RATE, Clip
from canter.motion.clips.loading import as_clips
from canter.motion.observations import Openings, sense
from canter.motion.physics import Physics
from canter.motion.references import Frames, Library
from canter.motion.rewards import Reward
from canter.motion.settings import MimicSettings

_GOAL_RADIUS = 0.3
_TOUCHING, _ALOFT = 0.01, 0.15
"""A link has fallen when it is below the first, while its reference is above the second."""
_IS_FOOT = np.isin(np.arange(len(body.LINKS)), body.FEET)
_GOLDEN = (5**0.5 - 1) / 2
_OPTIONS = ("clips", "clip", "frame")


class HumanoidBatch:
    """A lane's episode follows from its seed, its options and its actions alone."""

    def __init__(self, settings: MimicSettings, clips: Sequence[Clip], lanes: int) -> None:
        self._settings, self._reward = settings, Reward(settings.reward)
        self._physics = Physics(min(settings.threads or core_count(), lanes))
        self._clips, self._library = list(clips), Library(clips)
        self._episode_starts = Openings.of(self._library.frames)
        self.horizon = round(settings.horizon * RATE)
        self.poses = np.zeros((lanes, body.POSE_SIZE))
        self.velocities = np.zeros((lanes, body.POSE_SIZE - 1))
        self._rows, self._ages = np.zeros((2, lanes), int)

    def reference(self, lanes: np.ndarray) -> Frames:
        rows = self._rows[lanes]
        return Frames(*(column[rows] for column in self._library.frames))

    def start(self, lanes: np.ndarray, seeds: np.ndarray, options: Mapping[str, Any]) -> np.ndarray:
        """In the pose and at the speed of a frame. Consecutive seeds spread evenly over all."""
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise SettingError(
                "options", f"there is no '{unknown[0]}'. {suggest(unknown[0], _OPTIONS)}"
            )
        given = options.get("clips")
        if given is not None and (clips := as_clips(given, "options.clips")) != self._clips:
            self._clips = clips
            self._library, self._rows = self._library.renewed(clips, self._rows)
            self._episode_starts = Openings.of(self._library.frames)
        turns, numbers = np.divmod(seeds, len(self._clips))
        if "clip" in options:
            numbers[:] = _chosen(options, "clip", len(self._clips))
        counts = np.array([len(clip.poses) - 1 for clip in self._clips])[numbers]
        # A start just before a clip's end would succeed whatever the policy did.
        margins = np.array([0 if clip.loops else RATE for clip in self._clips])[numbers]
        frames: Any = (turns * _GOLDEN % 1 * np.maximum(counts - margins, 0)).astype(int)
        if "frame" in options:
            frames = _chosen(options, "frame", counts.min())
        rows = self._library.starts(self._clips)[numbers] + frames
        self._rows[lanes], self._ages[lanes] = rows, 0
        self.poses[lanes] = self._episode_starts.poses[rows]
        self.velocities[lanes] = self._library.frames.velocities[rows]
        return self._episode_starts.observations[rows]

    def step(self, lanes: np.ndarray, actions: np.ndarray) -> BatchStep:
        """An action moves the targets away from the clip's next angles."""
        settings, frames = self._settings, self._library.frames
        rates = frames.rates[self._rows[lanes]]
        self._rows[lanes] += frames.hops[self._rows[lanes]]
        self._ages[lanes] += 1
        wanted = self.reference(lanes)
        targets = wanted.poses[:, body.ANGLES] + settings.action_scale * actions.clip(-1, 1)
        poses, velocities, diverged = self._physics.step(
            self.poses[lanes], self.velocities[lanes], targets, rates
        )
        self.poses[lanes], self.velocities[lanes] = poses, velocities
        observations, placement, gaps = sense(poses, velocities, wanted)
        errors = np.sqrt(np.square(gaps.centres).sum(-1))
        is_down = (placement.clearances < _TOUCHING) & (wanted.clearances > _ALOFT) & ~_IS_FOOT
        failed = (is_down | (errors > settings.tolerance)).any(1) | diverged
        has_arrived = np.hypot(*(wanted.goals - poses[:, :2]).T) < _GOAL_RADIUS
        is_through = (self._ages[lanes] >= self.horizon) | (wanted.hops == 0) | has_arrived
        succeeded = is_through & ~failed
        info = {"is_success": succeeded, "link_error": errors.mean(1), "diverged": diverged}
        return BatchStep(observations, self._reward(gaps) * ~failed, failed, succeeded, info)

    def close(self) -> None:
        self._physics.close()


def _chosen(options: Mapping[str, Any], name: str, count: int) -> int:
    if options[name] not in range(count):
        problem = f"should be a whole number from 0 to {count - 1}, not {options[name]!r:.40}."
        raise SettingError(f"options.{name}", problem)
    return int(options[name])
