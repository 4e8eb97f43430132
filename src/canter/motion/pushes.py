"""Random horizontal pushes on the pelvis, from which a character has to recover."""

import numpy as np

from canter.motion.clips.clip import RATE
from canter.motion.settings import PUSH_SECONDS, MimicSettings

_PUSH_FRAMES = round(PUSH_SECONDS * RATE)
_RECOVERY_FRAMES = round(1.5 * RATE)


class Pushes:
    """Decides when and how each lane is pushed, from the seed of its episode alone.

    The pause before each push is drawn from half to one and a half times its mean, so that a policy
    cannot tell when to expect one.
    """

    def __init__(self, settings: MimicSettings, lanes: int) -> None:
        self._impulses = np.broadcast_to(settings.push, 2)
        self._mean_pause = settings.push_every * RATE - _PUSH_FRAMES
        self._generators: dict[int, np.random.Generator] = {}
        self._begins = np.full(lanes, np.inf)
        """The episode's age, in frames, at which each lane's current or next push begins."""
        self._earlier = np.full(lanes, -np.inf)
        """The age at which the push before that began."""
        self._forces = np.zeros((lanes, 3))

    def start(self, lanes: np.ndarray, seeds: np.ndarray) -> None:
        """Plan the first push of a new episode in each of `lanes`."""
        if self._impulses.any():
            for lane, seed in zip(lanes.tolist(), seeds.tolist(), strict=True):
                self._generators[lane] = np.random.default_rng(seed)
                self._begins[lane] = -np.inf
                self._plan(lane, 0)

    def forces(self, lanes: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """The world force on each of `lanes` in its next frame, as `[lane, 3]` in newtons.

        `ages` are the frames that their episodes have had so far.
        """
        is_over = ages >= self._begins[lanes] + _PUSH_FRAMES
        for lane, age in zip(lanes[is_over].tolist(), ages[is_over].tolist(), strict=True):
            self._plan(lane, age)
        return self._forces[lanes] * (ages >= self._begins[lanes])[:, None]

    def is_recent(self, lanes: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Whether each of `lanes`, at these ages, may still be recovering from a push."""
        return (ages > self._begins[lanes]) | (ages <= self._earlier[lanes] + _RECOVERY_FRAMES)

    def _plan(self, lane: int, age: int) -> None:
        rng, self._earlier[lane] = self._generators[lane], self._begins[lane]
        self._begins[lane] = age + round(rng.uniform(0.5, 1.5) * self._mean_pause)
        force, angle = rng.uniform(*self._impulses) / PUSH_SECONDS, rng.uniform(0, 2 * np.pi)
        self._forces[lane] = force * np.cos(angle), force * np.sin(angle), 0
