"""The lessons of a trainer file's `environment_parameters`, which end by ML-Agents' rules."""

import itertools
import logging
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from canter.envs.multiagent.base import MultiAgentEnv
from canter.mlagents.parameter_schema import CriteriaSection, LessonSection, ParameterSection

log = logging.getLogger(__name__)

_SMOOTHING, _OVERDUE = 0.25, 0.01


class MLAgentsCurriculum:
    """Tracks each parameter's lesson, and sends the lesson's sampler to the game.

    Unlike Canter's own lessons, each lesson names the behaviour whose episodes end it, and it is
    checked at every step of the game.
    """

    def __init__(
        self, parameters: Mapping[str, ParameterSection], reached: Mapping[str, int], seed: int
    ) -> None:
        self._courses = {name: parameter.curriculum for name, parameter in parameters.items()}
        self.numbers = {
            name: min(reached.get(name, 0), len(lessons) - 1)
            for name, lessons in self._courses.items()
        }
        self._smoothed = dict.fromkeys(self._courses, 0.0)
        lengths, counter = defaultdict[str, int](lambda: 1), itertools.count(seed)
        self._seeds = {}
        self._missed: set[str] = set()
        for name, lessons in self._courses.items():
            for number, lesson in enumerate(lessons):
                own = lesson.value.sampler_parameters.seed
                self._seeds[name, number] = own if own >= 0 else next(counter)
                if end := lesson.completion_criteria:
                    lengths[end.behavior] = max(lengths[end.behavior], end.min_lesson_length)
        self._returns = {name: deque[float](maxlen=most) for name, most in lengths.items()}

    def announce(self, scene: MultiAgentEnv) -> None:
        """Send each parameter's current sampler to the scene."""
        for name, number in self.numbers.items():
            scene.set_parameter(name, self._lesson(name).value.sampler, self._seeds[name, number])

    def record(self, behaviour: str, returns: Iterable[float]) -> None:
        """Keep the returns of a behaviour's finished episodes."""
        if behaviour in self._returns:
            self._returns[behaviour].extend(returns)

    def review(self, progress: Mapping[str, float], scene: MultiAgentEnv) -> None:
        """Advance each parameter whose lesson's criteria are met, and send the new samplers.

        The scene is also reset if a finished lesson has `require_reset`.

        `progress` is the share of its steps that each behaviour has taken.
        """
        ends = {
            name: self._lesson(name).completion_criteria
            for name, number in self.numbers.items()
            if number < len(self._courses[name]) - 1
        }
        passed = {
            name: end for name, end in ends.items() if end and self._is_met(name, end, progress)
        }
        for name, end in passed.items():
            self.numbers[name] += 1
            log.info(f"{name}: lesson {self.numbers[name]} {self._lesson(name).name}".rstrip())
            if end.require_reset:
                scene.reset()
        if passed:
            self.announce(scene)
            for held in self._returns.values():
                held.clear()

    def _lesson(self, name: str) -> LessonSection:
        return self._courses[name][self.numbers[name]]

    def _is_met(self, name: str, end: CriteriaSection, progress: Mapping[str, float]) -> bool:
        held = self._returns[end.behavior]
        is_overdue = end.behavior not in progress and max(progress.values(), default=0) > _OVERDUE
        if is_overdue and end.behavior not in self._missed:
            self._missed.add(end.behavior)
            log.warning(f"The lesson of {name} goes by '{end.behavior}', which has not appeared.")
        if end.behavior not in progress or len(held) < end.min_lesson_length:
            return False
        if end.measure == "progress":
            return progress[end.behavior] > end.threshold
        if not held:
            return False
        measure = statistics.fmean(held)
        if end.signal_smoothing:
            self._smoothed[name] = measure = measure + _SMOOTHING * (self._smoothed[name] - measure)
        return measure > end.threshold
