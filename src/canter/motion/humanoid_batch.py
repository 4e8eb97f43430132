"""A batch of humanoids that imitate clips, stepped together without a Python loop."""

from collections.abc import Mapping, Sequence

import numpy as np

from canter.core.batches import BatchStep
from canter.core.errors import SettingError, suggest
from canter.core.system.machine import core_count
from canter.motion import body
from canter.motion.clips.clip import RATE, Clip
from canter.motion.clips.loading import as_clips
from canter.motion.observations import StartStates, observe
from canter.motion.physics import Physics
from canter.motion.pushes import Pushes
from canter.motion.references import ClipLibrary, ReferenceFrames, start_count
from canter.motion.rewards import ImitationReward
from canter.motion.settings import MimicSettings

_GOAL_RADIUS = 0.3
_TOUCHING, _ALOFT = 0.01, 0.15
"""Heights in metres, for detecting a fall.

The character has fallen if a link other than a foot is below `_TOUCHING` while the same link of the
reference is above `_ALOFT`.
"""
_IS_FOOT = np.isin(np.arange(len(body.LINKS)), body.FEET)
_GOLDEN_FRACTION = (5**0.5 - 1) / 2
_OPTIONS = ("clips", "clip", "frame")


class HumanoidBatch:
    """The `Simulator` behind `canter/Mimic-v0`, with one humanoid in each lane.

    A lane's episode depends only on its own seed, options and actions.
    """

    def __init__(self, settings: MimicSettings, clips: Sequence[Clip], lanes: int) -> None:
        self._settings, self._reward = settings, ImitationReward(settings.reward)
        self._physics = Physics(min(settings.threads or core_count(), lanes))
        self._pushes = Pushes(settings, lanes)
        self._clips, self._library = list(clips), ClipLibrary(clips)
        self._start_states = StartStates.of(self._library.frames)
        self.horizon = round(settings.horizon * RATE)
        self.poses = np.zeros((lanes, body.POSE_SIZE))
        self.velocities = np.zeros((lanes, body.POSE_SIZE - 1))
        self._rows, self._ages = np.zeros((2, lanes), int)
        self._error_sums = np.zeros(lanes)

    def reference(self, lanes: np.ndarray) -> ReferenceFrames:
        """The clip frame that each of `lanes` should match now."""
        rows = self._rows[lanes]
        return ReferenceFrames(*(column[rows] for column in self._library.frames))

    def playing(self, lane: int) -> tuple[Clip, int]:
        """The clip of one lane's episode, and the index of its current frame."""
        return self._library.locate(int(self._rows[lane]))

    def start(
        self, lanes: np.ndarray, seeds: np.ndarray, options: Mapping[str, object]
    ) -> np.ndarray:
        """Start each of `lanes` in the pose and velocity of a clip frame, and return observations.

        The seed picks the clip and the frame, so that consecutive seeds spread evenly over all
        frames.
        """
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise SettingError(
                "options", f"there is no '{unknown[0]}'. {suggest(unknown[0], _OPTIONS)}"
            )
        given = options.get("clips")
        if given is not None and (clips := as_clips(given, "options.clips")) != self._clips:
            self._clips = clips
            self._library, self._rows = self._library.renewed(clips, self._rows)
            self._start_states = StartStates.of(self._library.frames)
        turns, numbers = np.divmod(seeds, len(self._clips))
        if "clip" in options:
            numbers[:] = _index_option(options, "clip", len(self._clips))
        counts = np.array([len(clip.poses) - 1 for clip in self._clips])[numbers]
        starts = np.array([start_count(clip) for clip in self._clips])[numbers]
        frames = (turns * _GOLDEN_FRACTION % 1 * starts).astype(int)
        if "frame" in options:
            frames[:] = _index_option(options, "frame", counts.min())
        rows = self._library.starts(self._clips)[numbers] + frames
        self._rows[lanes], self._ages[lanes], self._error_sums[lanes] = rows, 0, 0
        self.poses[lanes] = self._start_states.poses[rows]
        self.velocities[lanes] = self._start_states.velocities[rows]
        self._pushes.start(lanes, seeds)
        return self._start_states.observations[rows]

    def step(self, lanes: np.ndarray, actions: np.ndarray) -> BatchStep:
        """Advance each of `lanes` by one clip frame.

        The PD targets are the joint angles of the clip's next frame, plus the scaled action.
        """
        settings, frames = self._settings, self._library.frames
        rates = frames.rates[self._rows[lanes]]
        pushes = self._pushes.forces(lanes, self._ages[lanes])
        self._rows[lanes] += frames.hops[self._rows[lanes]]
        self._ages[lanes] += 1
        reference = self.reference(lanes)
        actions = actions.clip(-settings.action_limit, settings.action_limit)
        targets = reference.poses[:, body.ANGLES] + settings.action_scale * actions
        poses, velocities, diverged = self._physics.step(
            self.poses[lanes], self.velocities[lanes], targets, rates, pushes
        )
        self.poses[lanes], self.velocities[lanes] = poses, velocities
        observations, placement, differences = observe(poses, velocities, reference)
        errors = np.sqrt(np.square(differences.centres).sum(-1))
        is_down = (placement.clearances < _TOUCHING) & (reference.clearances > _ALOFT) & ~_IS_FOOT
        # To catch itself after a push, a character has to step away from the clip.
        tolerances = settings.tolerance * (1 + self._pushes.is_recent(lanes, self._ages[lanes]))
        fell = is_down.any(1) | diverged
        failed = fell | (errors > tolerances[:, None]).any(1)
        has_arrived = np.hypot(*(reference.goals - poses[:, :2]).T) < _GOAL_RADIUS
        is_through = (self._ages[lanes] >= self.horizon) | (reference.hops == 0) | has_arrived
        succeeded = is_through & ~failed
        self._error_sums[lanes] += (link_error := errors.mean(1))
        info = {
            "is_success": succeeded,
            "link_error": link_error,
            "mean_link_error": self._error_sums[lanes] / self._ages[lanes],
            "fell": fell,
            "diverged": diverged,
        }
        return BatchStep(observations, self._reward(differences) * ~failed, failed, succeeded, info)

    def close(self) -> None:
        self._physics.close()


def _index_option(options: Mapping[str, object], name: str, count: int) -> int:
    indices: Sequence[object] = range(count)
    if options[name] not in indices:
        problem = f"should be a whole number from 0 to {count - 1}, not {options[name]!r:.40}."
        raise SettingError(f"options.{name}", problem)
    return indices.index(options[name])
