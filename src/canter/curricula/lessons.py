"""Parameters that are drawn for each episode, from distributions that change lesson by lesson."""

import logging

import numpy as np

from canter.core.errors import SettingError
from canter.core.tensors import Tensors
from canter.curricula.base import EpisodeResults
from canter.curricula.settings import Lesson, LessonSettings, Until
from canter.envs.starts.episode_starts import ParameterStarts
from canter.envs.starts.samplers import Sampler

log = logging.getLogger(__name__)

_SMOOTHING = 0.25


def parameter_starts(settings: LessonSettings) -> ParameterStarts:
    """Return the names of the lessons' parameters, and which are integers, for the environment.

    Raises a `SettingError` if there are no parameters.
    """
    if not settings.parameters:
        problem = "lessons need some, as in `parameters: {mass: {uniform: [1, 2]}}`."
        raise SettingError("curriculum.parameters", problem)
    whole = (
        name
        for name, lessons in settings.parameters.items()
        if all(type(lesson.value.constant) is int for lesson in lessons)
    )
    return ParameterStarts(tuple(sorted(settings.parameters)), frozenset(whole))


class Lessons:
    """A curriculum that samples reset parameters from each parameter's current lesson.

    Each parameter advances through its own lessons. Only episodes that began after the latest
    advance of any parameter count towards the next one.
    """

    def __init__(self, settings: LessonSettings) -> None:
        self._lessons = dict(sorted(settings.parameters.items()))
        self._numbers = dict.fromkeys(self._lessons, 0)
        self._smoothed = dict.fromkeys(self._lessons, np.nan)
        self._recent = np.zeros((0, 2))
        """`[episode, 2]`: the return and the success of the latest episodes."""
        self._has_new_results = False
        ends = (lesson.until for lessons in self._lessons.values() for lesson in lessons)
        self._max_recent = max((until.episodes for until in ends if until), default=1)

    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        if not self._has_new_results:
            return
        self._has_new_results = False
        for name in [name for name in self._lessons if self._is_passed(name, progress)]:
            self._numbers[name] += 1
            self._recent, self._smoothed = self._recent[:0], dict.fromkeys(self._lessons, np.nan)
            log.info(f"{name}: lesson {self._numbers[name]} {self._lesson(name).name}".rstrip())

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        values = [self._lesson(name).value.draw(count, rng) for name in self._lessons]
        return np.stack(values, axis=1, dtype=np.float64), np.full(count, self.advances)

    def record(self, results: EpisodeResults) -> dict[str, float]:
        fresh = np.stack([results.returns, results.succeeded], 1)[results.tickets == self.advances]
        self._recent, self._has_new_results = (
            np.concatenate([self._recent, fresh])[-self._max_recent :],
            True,
        )
        staged = (name for name, lessons in self._lessons.items() if len(lessons) > 1)
        return {f"curriculum/lesson/{name}": self._numbers[name] for name in staged}

    def snapshot(self) -> Tensors:
        tensors = {f"lesson.{name}": np.array(number) for name, number in self._numbers.items()}
        tensors |= {f"smoothed.{name}": np.array(value) for name, value in self._smoothed.items()}
        return tensors | {"held": self._recent, "has_news": np.array(self._has_new_results)}

    def restore(self, tensors: Tensors) -> None:
        stored = [name.removeprefix("lesson.") for name in tensors if name.startswith("lesson.")]
        if sorted(stored) != list(self._lessons):
            problem = f"the run has {', '.join(stored)}. On resume only their lessons can change."
            raise SettingError("curriculum.parameters", problem)
        for name, lessons in self._lessons.items():
            self._numbers[name] = min(int(tensors[f"lesson.{name}"]), len(lessons) - 1)
            self._smoothed[name] = float(tensors[f"smoothed.{name}"])
        self._recent, self._has_new_results = np.array(tensors["held"]), bool(tensors["has_news"])

    @property
    def samplers(self) -> dict[str, Sampler]:
        """The sampler of each parameter's current lesson."""
        return {name: self._lesson(name).value for name in self._lessons}

    @property
    def advances(self) -> int:
        """How many lessons have been passed, over all parameters. `draw` returns it as each id."""
        return sum(self._numbers.values())

    def _lesson(self, name: str) -> Lesson:
        return self._lessons[name][self._numbers[name]]

    def _is_passed(self, name: str, progress: float) -> bool:
        until = self._lesson(name).until
        if until is None or self._numbers[name] == len(self._lessons[name]) - 1:
            return False
        if until.progress is not None:
            return progress > until.progress
        return len(self._recent) >= until.episodes and self._exceeds(name, until)

    def _exceeds(self, name: str, until: Until) -> bool:
        reward, success = self._recent[-until.episodes :].mean(0)
        measure, threshold = (
            (reward, until.reward) if until.success is None else (success, until.success)
        )
        # Smoothing starts from the first measure: from zero, it would flatter negative returns.
        if until.smoothing and not np.isnan(self._smoothed[name]):
            measure += _SMOOTHING * (self._smoothed[name] - measure)
        self._smoothed[name] = float(measure)
        return measure > threshold
