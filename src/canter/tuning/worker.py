"""What runs in a search's worker process: it builds, times and trains one run after another.

The process lives as long as the search, so a run finds its programs compiled by an earlier one.
"""

import logging
import pickle
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import psutil

from canter.commands.start import Caller, open_run
from canter.config.evaluation import is_evaluation
from canter.config.layers import SettingLayers
from canter.config.settings import each_setting
from canter.core.errors import RunError
from canter.core.seeds import SEED_RANGE, Purpose, generator
from canter.core.settings import Values
from canter.core.system.machine import use_one_core
from canter.core.trees import to_device
from canter.envs.factory import EnvFactory
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.workers.process import VALUE, Worker
from canter.evaluation.scores import Score
from canter.training.build.environments import find_factory
from canter.training.build.threads import run_threads
from canter.training.display import Display
from canter.training.executors.base import Executor
from canter.training.job import Job
from canter.training.job_builder import JobBuilder
from canter.training.reports import Callback, Report
from canter.training.run import run
from canter.tuning.records import EVALUATIONS

GO_ON, STOP = b"g", b"x"
"""The answers to a `Progress`."""
_SECONDS_BETWEEN_MESSAGES = 0.5
_NEVER = 10**15
_TIMED_ITERATIONS = 3
_LONGEST_COMPILING = 10.0
"""A first evaluation of fewer seconds may be mostly compiling, so a second one is timed."""
_FOR_TRIALS = {"evaluation.result": "latest", "evaluation.patience": None}
"""A trial is scored as it trains, and only pruning ends it early."""


class Description(NamedTuple):
    """What building a run has shown."""

    settings: Values
    """The resolved settings, by dotted key."""
    label: str
    total_steps: int
    behaviours: list[str]
    is_exclusive: bool
    """Whether two runs on one machine could get in each other's way."""


class Measurement(NamedTuple):
    """What a few seconds of training have shown."""

    rate: float
    """Steps a second, once the learner is compiled and updating."""
    iteration_steps: int
    evaluation_seconds: float
    metrics: list[str]
    """The names of the metrics that appeared."""


class Progress(NamedTuple):
    """A message from a run that is training. The worker then waits for `GO_ON` or `STOP`."""

    step: int
    score: float | None
    """The value of `evaluation.metric`, if the run has just been evaluated."""


class Outcome(NamedTuple):
    """How a run has scored."""

    score: float
    is_cut: bool


class TrialWorker(Worker):
    """Trains runs for a search. Each method takes a run's whole settings, and writes no file."""

    def set_up(self, factory: bytes, registrations: list[bytes]) -> None:
        """`factory` is the pickled function that builds the environment, or a pickled None."""
        use_one_core()
        self.register(registrations)
        self._factory = pickle.loads(factory)

    def memory(self) -> int:
        return psutil.Process().memory_info().rss

    def describe(self, layers: SettingLayers, is_first: bool) -> Description:
        """Build the run, which raises what `canter train` would.

        Only the search's first description prints warnings, and finds out `is_exclusive`.
        """
        with self._opened(layers, None, warns=is_first) as (executor, _):
            while not executor.jobs:  # A scene's jobs appear with its agents.
                executor.step()
        job = executor.jobs[0]
        with ExitStack() as stack:
            may_be_exclusive = is_first and not isinstance(job.parts.envs, JaxEnvs)
            factory = find_factory(job.settings, self._factory, stack) if may_be_exclusive else None
            return Description(
                {key: value for key, _, value in each_setting(job.settings)},
                job.parts.env_info.label,
                job.settings.total_steps,
                [each.behaviour for each in executor.jobs],
                bool(factory and _is_exclusive(factory)),
            )

    def measure(self, layers: SettingLayers, seconds: float) -> Measurement | None:
        """Train for `seconds` after the first update, and then evaluate. None after a `STOP`."""
        layers.add(_FOR_TRIALS | {"evaluation.every": _NEVER, "metrics.every": 1}, "")
        times: list[tuple[int, float]] = []
        names: set[str] = set()

        def note(report: Report) -> bool:
            if report.behaviour != executor.jobs[0].behaviour:
                return True
            names.update(report.metrics)
            if report.metrics["updates"]:
                times.append((report.step, report.metrics["seconds"]))
            is_timed = len(times) > _TIMED_ITERATIONS and times[-1][1] > times[1][1] + seconds
            return not is_timed and self._tell(Progress(report.step, None))

        with self._opened(layers, note) as (executor, builder):
            run(executor, builder.interrupts)
            if self._is_stopped:
                return None
            job = executor.jobs[0]
            metrics, evaluating = _timed_evaluation(job)
            if seconds and evaluating < _LONGEST_COMPILING:
                metrics, evaluating = _timed_evaluation(job)
        names.update(metrics)
        counters = job.counters
        # The second update may compile too. A very short run has nothing better than its total.
        first, last = (0, 0.0), (counters.step, counters.seconds)
        if len(times) > _TIMED_ITERATIONS:
            first, last = times[1], times[-2]
        rate = (last[0] - first[0]) / max(last[1] - first[1], 1e-3)
        return Measurement(rate, counters.step // counters.iterations, evaluating, sorted(names))

    def train(self, layers: SettingLayers, is_final: bool) -> Outcome | None:
        """Train a run and return its score, or None if it was told to `STOP`.

        A trial's score is the mean of its last two evaluations. A finalist trains as `canter train`
        would, and its result is scored in episodes that it has never played.
        """
        if not is_final:
            every = max(layers.get("steps") // EVALUATIONS, 1)
            layers.add(_FOR_TRIALS | {"evaluation.every": every}, "")
        scores: list[Outcome | None] = []
        values: list[float] = []

        def note(report: Report) -> bool:
            job, row = executor.jobs[0], report.metrics
            if report.behaviour != job.behaviour:
                return True
            if (metric := job.settings.evaluation.metric) in row:
                values.append(row[metric])
            if not is_evaluation(row):
                return self._tell(Progress(report.step, None))
            # A metric of training has a value in many rows between two evaluations.
            value = statistics.fmean(values) if values and not row.get("eval/faults") else None
            scores.append(None if value is None else Outcome(value, "eval/cut" in row))
            values.clear()
            return self._tell(Progress(report.step, value))

        with self._opened(layers, note) as (executor, builder):
            run(executor, builder.interrupts)
            job = executor.jobs[0]
            return None if self._is_stopped else _outcome(job, scores, is_final=is_final)

    @contextmanager
    def _opened(
        self, layers: SettingLayers, callback: Callback | None, *, warns: bool = False
    ) -> Iterator[tuple[Executor, JobBuilder]]:
        layers.add({"evaluation.video": None}, "")
        self._is_stopped, self._told_at = False, time.monotonic()
        with ExitStack() as stack, layers.locating():
            stack.enter_context(run_threads(layers, {}))
            display = stack.enter_context(Display(quiet=True))
            display.setLevel(logging.WARNING if warns else logging.CRITICAL)
            builder = JobBuilder(stack, display, callback)
            yield open_run(builder, layers, Caller(self._factory), None, resumes=False), builder

    def _tell(self, progress: Progress) -> bool:
        """Send `progress` if it is news, and return whether the run is to go on."""
        is_due = time.monotonic() > self._told_at + _SECONDS_BETWEEN_MESSAGES
        if not self._is_stopped and (is_due or progress.score is not None):
            self.replies.write(VALUE + pickle.dumps(progress))
            self.replies.flush()
            self._is_stopped, self._told_at = self.requests.read(1) != GO_ON, time.monotonic()
        return not self._is_stopped


def _is_exclusive(factory: EnvFactory) -> bool:
    """Whether the environment may be hardware, takes fixed ports, or limits its instances."""
    if factory.is_unity or not factory.settings.restore:
        return True
    if not factory.builds_in_workers:
        factory.peek()
    return factory.max_instances is not None


def _outcome(job: Job, scores: list[Outcome | None], *, is_final: bool) -> Outcome:
    """Score a finished job, whose evaluations gave `scores`. Raises a `RunError` if it has none."""
    metric = job.settings.evaluation.metric
    if is_final and Score.measures(metric):
        score = _fresh_score(job)
        value = None if score.faults else score.metrics.get(metric)
        scores = [None if value is None else Outcome(value, bool(score.cut))]
    if not (scores and scores[-1]):
        raise RunError(
            f"its last evaluation gave no {metric}, or NaN or infinity ended one of the episodes."
        )
    last = list(filter(None, scores[-2:]))
    return Outcome(statistics.fmean(x.score for x in last), any(x.is_cut for x in last))


def _timed_evaluation(job: Job) -> tuple[dict[str, float], float]:
    """Evaluate an ended job once more, and return the metrics and the seconds that it took."""
    began, estimator = time.perf_counter(), job.parts.estimator
    result = estimator.estimate(job.trainer.policy) if estimator else _fresh_score(job)
    return result.metrics, time.perf_counter() - began


def _fresh_score(job: Job) -> Score:
    """Score an ended job's result in other episodes than those by which that result was chosen."""
    assert job.parts.evaluator and job.result
    seed = int(generator(job.settings.seed, Purpose.EVALUATION, 2).integers(SEED_RANGE))
    episodes = job.settings.evaluation.episodes
    return job.parts.evaluator.score(to_device(job.result.policy), episodes, seed)
