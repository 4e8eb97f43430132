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
    """Parameters advance independently. Only episodes begun since the latest advance count."""

    def __init__(self, settings: LessonSettings) -> None:
        self._courses = dict(sorted(settings.parameters.items()))
        self._numbers = dict.fromkeys(self._courses, 0)
        self._smoothed = dict.fromkeys(self._courses, np.nan)
        self._held = np.zeros((0, 2))
        """The latest episodes' returns and successes."""
        self._has_news = False
        ends = (lesson.until for lessons in self._courses.values() for lesson in lessons)
        self._most_held = max((until.episodes for until in ends if until), default=1)

    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        if not self._has_news:
            return
        self._has_news = False
        for name in [name for name in self._courses if self._is_passed(name, progress)]:
            self._numbers[name] += 1
            self._held, self._smoothed = self._held[:0], dict.fromkeys(self._courses, np.nan)
            log.info(f"{name}: lesson {self._numbers[name]} {self._lesson(name).name}".rstrip())

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        values = [self._lesson(name).value.draw(count, rng) for name in self._courses]
        return np.stack(values, axis=1, dtype=np.float64), np.full(count, self.advances)

    def record(self, results: EpisodeResults) -> dict[str, float]:
        fresh = np.stack([results.returns, results.succeeded], 1)[results.tickets == self.advances]
        self._held, self._has_news = np.concatenate([self._held, fresh])[-self._most_held :], True
        staged = (name for name, lessons in self._courses.items() if len(lessons) > 1)
        return {f"curriculum/lesson/{name}": self._numbers[name] for name in staged}

    def snapshot(self) -> Tensors:
        tensors = {f"lesson.{name}": np.array(number) for name, number in self._numbers.items()}
        tensors |= {f"smoothed.{name}": np.array(value) for name, value in self._smoothed.items()}
        return tensors | {"held": self._held, "has_news": np.array(self._has_news)}

    def restore(self, tensors: Tensors) -> None:
        stored = [name.removeprefix("lesson.") for name in tensors if name.startswith("lesson.")]
        if sorted(stored) != list(self._courses):
            problem = f"the run has {', '.join(stored)}. On resume only their lessons can change."
            raise SettingError("curriculum.parameters", problem)
        for name, lessons in self._courses.items():
            self._numbers[name] = min(int(tensors[f"lesson.{name}"]), len(lessons) - 1)
            self._smoothed[name] = float(tensors[f"smoothed.{name}"])
        self._held, self._has_news = np.array(tensors["held"]), bool(tensors["has_news"])

    @property
    def samplers(self) -> dict[str, Sampler]:
        """Those of the lessons in play."""
        return {name: self._lesson(name).value for name in self._courses}

    @property
    def advances(self) -> int:
        return sum(self._numbers.values())

    def _lesson(self, name: str) -> Lesson:
        return self._courses[name][self._numbers[name]]

    def _is_passed(self, name: str, progress: float) -> bool:
        until = self._lesson(name).until
        if until is None or self._numbers[name] == len(self._courses[name]) - 1:
            return False
        if until.progress is not None:
            return progress > until.progress
        return len(self._held) >= until.episodes and self._exceeds(name, until)

    def _exceeds(self, name: str, until: Until) -> bool:
        reward, success = self._held[-until.episodes :].mean(0)
        measure, threshold = (
            (reward, until.reward) if until.success is None else (success, until.success)
        )
        # Smoothing starts from the first measure: from zero, it would flatter negative returns.
        if until.smoothing and not np.isnan(self._smoothed[name]):
            measure += _SMOOTHING * (self._smoothed[name] - measure)
        self._smoothed[name] = float(measure)
        return measure > threshold
