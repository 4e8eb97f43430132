"""Between a curriculum and the lanes: dealing out openings, and telling it how each went."""

from contextlib import ExitStack

import numpy as np

from canter.collect.episodes import EpisodeTracker, StepOutcomes
from canter.config.settings import Settings
from canter.core.errors import SettingError
from canter.core.seeds import Purpose, generator
from canter.core.tensors import Tensors
from canter.curricula.base import Curriculum, EpisodeResults
from canter.curricula.lessons import Lessons, parameter_starts
from canter.curricula.reverse import Reverse
from canter.curricula.settings import LessonSettings, ReverseSettings, SuppliedSettings
from canter.curricula.supplied import Supplied
from canter.envs.factory import EnvFactory
from canter.envs.starts.episode_starts import EpisodeStarts, StateStarts, SuppliedStarts
from canter.envs.starts.walks import open_walker

_OWN = "lanes."


def open_curriculum(
    run: Settings, factory: EnvFactory, stack: ExitStack
) -> tuple[Curriculum, EpisodeStarts]:
    if isinstance(settings := run.curriculum, SuppliedSettings):
        function = settings.function
        if not (callable(function) or (isinstance(function, str) and ":" in function)):
            raise SettingError("curriculum.function", "name one, as in `file.py:fresh_options`.")
        episode_starts = SuppliedStarts(function, run.seed)
        return Supplied(episode_starts, settings.every, run.total_steps), episode_starts
    if isinstance(settings, LessonSettings):
        return Lessons(settings), parameter_starts(settings)
    assert isinstance(settings, ReverseSettings)
    walker = open_walker(factory, stack)
    return Reverse(settings, walker), StateStarts(walker.size)


class Coach:
    """Every lane is dealt an opening for every tick, and uses it if its episode ends there.

    So no environment calls back, and a new lesson compiles nothing.
    """

    playing: np.ndarray
    """`[lane, size]`: the openings of the episodes that are under way."""

    def __init__(self, curriculum: Curriculum, settings: Settings) -> None:
        self._curriculum, self._settings = curriculum, settings
        self._lanes = settings.env.count
        self._tracker = EpisodeTracker(np.zeros(self._lanes), np.zeros(self._lanes, int))

    def start(self) -> None:
        self.playing, self._tickets = (dealt[0] for dealt in self._draw(0, 0, ticks=1))

    def deal(self, iteration: int, step: int) -> np.ndarray:
        """`[tick, lane, size]`."""
        self._dealt = self._draw(iteration + 1, step, self._settings.learner.rollout)
        return self._dealt[0]

    def review(self, outcomes: StepOutcomes) -> dict[str, float]:
        """Once the ticks of the latest deal have been played and learned from."""
        episode_starts, tickets = (
            np.concatenate([current[None], dealt])
            for current, dealt in zip((self.playing, self._tickets), self._dealt, strict=True)
        )
        # For each tick, and then for the next block: which of those the lane's episode began with.
        used = (outcomes.last | outcomes.faulty) * np.arange(1, len(tickets))[:, None]
        began = np.maximum.accumulate(np.pad(used, [(1, 0), (0, 0)])), np.arange(self._lanes)
        tickets = tickets[began]
        self.playing, self._tickets = episode_starts[began[0][-1], began[1]], tickets[-1]
        episodes = self._tracker.add(outcomes)
        assert self._settings.curriculum
        succeeded = self._settings.curriculum.successes(episodes.returns, episodes.success)
        ended = tickets[:-1][outcomes.decided & outcomes.last]
        return self._curriculum.record(
            EpisodeResults(ended, episodes.returns, episodes.lengths, succeeded)
        )

    def snapshot(self) -> Tensors:
        own = {"opening": self.playing, "ticket": self._tickets, **vars(self._tracker)}
        return self._curriculum.snapshot() | {_OWN + name: x for name, x in own.items()}

    def restore(self, tensors: Tensors) -> None:
        self._curriculum.restore(tensors)
        self.playing, self._tickets, *tracker = (
            np.array(tensors[_OWN + name]) for name in ("opening", "ticket", "returns", "lengths")
        )
        self._tracker = EpisodeTracker(*tracker)

    def _draw(self, counter: int, step: int, ticks: int) -> tuple[np.ndarray, np.ndarray]:
        seed, progress = self._settings.seed, step / self._settings.total_steps
        self._curriculum.prepare(progress, generator(seed, Purpose.WALKS, counter))
        rng = generator(seed, Purpose.OPENINGS, counter)
        episode_starts, tickets = self._curriculum.draw(ticks * self._lanes, rng)
        return episode_starts.reshape(ticks, self._lanes, -1), tickets.reshape(ticks, self._lanes)
