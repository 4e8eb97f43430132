"""A curriculum for motion imitation, whose episodes start more often where the policy fails."""

from collections.abc import Sequence

import numpy as np

from canter.core.tensors import Tensors
from canter.curricula.base import EpisodeResults
from canter.curricula.settings import FramesSettings
from canter.envs.settings import EnvSettings
from canter.envs.starts.episode_starts import ParameterStarts
from canter.motion.clips.clip import RATE, Clip
from canter.motion.references import start_count

FRAME_STARTS = ParameterStarts(("clip", "frame"), frozenset({"clip", "frame"}))

_MOST_SECTIONS = 512
"""In long clips, neighbouring frames share one difficulty, so that each is measured often."""
_BLAME_FRAMES = 2 * RATE
"""A failure counts less against its start by a factor of e for each this many frames between."""
_MEMORY = 0.9
"""The share of a difficulty that remains after one more episode from there."""


class Frames:
    """Measures how difficult each start frame is, and draws the difficult ones more often.

    A difficulty is a running mean, from 0 to 1, of how soon the episodes from there have failed.
    The start frames of all clips are numbered through, and an episode's ticket is that number.
    """

    def __init__(self, settings: FramesSettings, clips: Sequence[Clip], env: EnvSettings) -> None:
        self._settings, self._env = settings, env
        counts = np.array([start_count(clip) for clip in clips])
        numbers = np.repeat(np.arange(len(clips)), counts)
        self._starts = np.column_stack([numbers, np.concatenate([*map(np.arange, counts)])])
        """`[start, 2]`: the clip and the frame."""
        self._even = 1 / (len(clips) * counts[numbers])
        """The chance of each start if all clips are played equally often."""
        self._difficulties = np.ones(min(len(numbers), _MOST_SECTIONS))
        self._sections = np.arange(len(numbers)) * len(self._difficulties) // len(numbers)

    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        """Do nothing. `record` keeps the difficulties up to date."""

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        # The tiny constant gives even chances if nothing has failed for a very long time.
        weights = self._even * (self._difficulties[self._sections] + 1e-9)
        focus = self._settings.focus
        chances = focus * weights / weights.sum() + (1 - focus) * self._even
        tickets = rng.choice(len(chances), count, p=chances)
        return self._starts[tickets].astype(float), tickets

    def record(self, results: EpisodeResults) -> dict[str, float]:
        failed = ~results.succeeded & (results.lengths != self._env.max_steps)
        scores = failed * np.exp(-results.lengths * self._env.action_repeat / _BLAME_FRAMES)
        # After a resume with shorter clips, a ticket may be from the earlier ones.
        sections, size = self._sections.take(results.tickets, mode="clip"), len(self._difficulties)
        tries = np.bincount(sections, minlength=size)
        means = np.bincount(sections, scores, size) / np.maximum(tries, 1)
        self._difficulties += (1 - _MEMORY**tries) * (means - self._difficulties)
        clip, frame = self._starts[self._difficulties[self._sections].argmax()].tolist()
        return {"curriculum/hardest_clip": clip, "curriculum/hardest_frame": frame}

    def snapshot(self) -> Tensors:
        return {"difficulties": self._difficulties.copy()}

    def restore(self, tensors: Tensors) -> None:
        # A resumed run may have been given other clips, of which the stored values say nothing.
        if len(tensors["difficulties"]) == len(self._difficulties):
            self._difficulties = np.array(tensors["difficulties"])
