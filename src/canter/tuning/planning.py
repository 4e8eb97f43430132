"""Making a search's plan: which learners, what space, and how many steps for each trial.

Whatever cannot work is refused here, before the first trial and before anything is written.
"""

import logging
import math
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import zip_longest
from pathlib import Path
from typing import Any

from canter.config.evaluation import ESTIMATE
from canter.config.layers import SettingLayers
from canter.core.errors import UsageError, for_caller, nearest, setting_hint
from canter.core.settings import Values
from canter.learners.kinds import is_offline, keeps_replay
from canter.tuning import recipes
from canter.tuning.pool import Call, Pool
from canter.tuning.records import DEFAULTS, EVALUATIONS, LearnerPlan, Plan
from canter.tuning.request import DEFAULT_SECONDS, Request, as_duration
from canter.tuning.schedule import Budget, least_seconds, trial_seconds
from canter.tuning.space import LEARNER, Choices, Range, Space
from canter.tuning.worker import Description, Measurement

log = logging.getLogger(__name__)

_TIMED_SECONDS = 2.0
_PLANNING_SHARE = 0.25
_SLOWEST_OTHER = 3
"""Another learner is left out if its trials take this many times what the budget suits."""
_MAY_COME_LATER = ("eval/info/", "eval/success_rate", "episode/", "info/")
"""Metrics that an untrained agent's first episodes may lack."""
_CHANGES_SCORES = ("env.kwargs", "env.wrappers", "env.max_steps", "env.scored_reward")
_CHANGES_ESTIMATES = (
    recipes.GAMMA,
    "learner.held_out",
    "cloning.demos",
    "data.reward",
    "data.episode",
    "data.termination",
)


class Planner:
    """Plans one search, by building and timing its runs in the workers of `pool`."""

    def __init__(self, request: Request, budget: Budget, pool: Pool, began: float) -> None:
        """`began` is when the search's time began, by `time.monotonic`."""
        self._request, self._budget, self._pool = request, budget, pool
        self._began = began

    def plan(self, folder: Path) -> Plan:
        request, command = self._request, self._request.command(folder)
        if request.layers.get("self_play") is not None:
            raise UsageError(
                "self_play: an agent's return against itself does not measure it, so trials could "
                "not be compared. Tune against a fixed opponent."
            )
        usual = self._all("describe", [{}], True)[0].result()
        _check_evaluates(usual)
        if usual.settings["evaluation.metric"] == ESTIMATE:
            self._check_estimates_compare()
        if usual.is_exclusive:
            self._pool.size = 1
        described = self._learners(usual)
        spaces = self._own_spaces(described) if request.space else {}
        lengths = self._lengths(described, usual.settings["evaluation.metric"])
        # Some defaults depend on the length of the run.
        sized = [{LEARNER: kind, "steps": steps} for kind, (steps, _) in lengths.items()]
        learners = {
            kind: self._learner_plan(*lengths[kind], each.result().settings, spaces)
            for kind, each in zip(lengths, self._all("describe", sized, False), strict=True)
        }
        if not any(learner.space for learner in learners.values()) and len(learners) == 1:
            fix = for_caller(command="--space", python="`space`")
            raise UsageError(f"all that would be searched is fixed. Fix less, or give {fix}.")
        return Plan(
            identity=uuid.uuid4().hex,
            command=command,
            label=usual.label,
            metric=usual.settings["evaluation.metric"],
            goal=usual.settings["evaluation.goal"],
            seed=usual.settings["seed"],
            learners=learners,
            workers=self._pool.size,
            is_exclusive=usual.is_exclusive,
            worker_bytes=self._pool.worker_bytes,
        )

    def _check_estimates_compare(self) -> None:
        for key in self._request.space or ():
            if key.startswith(_CHANGES_ESTIMATES):
                raise UsageError(
                    f"{self._request.places[key]}: {key}: this changes what the estimate measures, "
                    "so trials could not be compared. Remove it, or name an environment to play in."
                )

    def _learners(self, usual: Description) -> dict[str, Description]:
        """Return the learners to search, led by the one that `canter train` would take."""
        request, kind = self._request, usual.settings[LEARNER]
        asked = (request.space or {}).get(LEARNER)
        if isinstance(asked, Range):
            raise UsageError(f"{request.places[LEARNER]}: {LEARNER}: give a list, as [ppo, sac].")
        if asked:
            found = self._all("describe", [{LEARNER: x} for x in asked.options], False)
            return {kind: usual} | {x.result().settings[LEARNER]: x.result() for x in found}
        is_named = any(map(request.layers.get, (LEARNER, "preset", "warm_start")))
        if request.space or is_named or is_offline(kind):
            return {kind: usual}
        # Without hindsight, which needs a replay, a goal environment rarely gives any reward.
        relabels = usual.settings.get("hindsight.strategy") not in (None, "none")
        others = [x for x in recipes.LEARNERS if x != kind and (keeps_replay(x) or not relabels)]
        found = self._all("describe", [{LEARNER: x} for x in others], False)
        suited = (x.result() for x in found if not isinstance(x.exception(), UsageError))
        return {kind: usual} | {each.settings[LEARNER]: each for each in suited}

    def _own_spaces(self, described: dict[str, Description]) -> dict[str, Space]:
        """Return each learner's part of the user's space, after building a run for each extreme.

        A key applies to the learners that have it, and one of them must.
        """
        space = dict(self._request.space or {})
        asked = space.pop(LEARNER, None)
        listed = [str(x).lower() for x in asked.extremes] if asked else described
        spaces: dict[str, Space] = {kind: {} for kind in described if kind.lower() in listed}
        for key, values in space.items():
            owners = [kind for kind in spaces if key in described[kind].settings] or list(spaces)
            for kind in owners:
                ends = [{LEARNER: kind, key: value} for value in values.extremes]
                built = [self._built(key, x) for x in self._all("describe", ends, False)]
                spaces[kind][key] = _typed(values, built[0].settings.get(key))
            if (
                key.startswith(_CHANGES_SCORES)
                and self._request.layers.get(f"evaluation.{key}") is None
            ):
                log.warning(
                    f"{key} changes the environment that trials are scored in. If it changes the "
                    f"rewards, give evaluation.{key} one value, or the easiest task will win."
                )
        return spaces

    def _built(self, key: str, described: Future[Description]) -> Description:
        """Return the description of a run with a value of the space's `key`, or raise its error."""
        if (error := described.exception()) is None:
            return described.result()
        place = self._request.places[key]
        raise UsageError(str(error) if place in str(error) else f"{place}: {key}: {error}")

    def _lengths(
        self, described: dict[str, Description], metric: str
    ) -> dict[str, tuple[int, float]]:
        """Return the steps and the expected seconds of a trial, for the learners that fit the time.

        If the user gives no steps, each learner gets as many as it can take in the same time.
        """
        has_time, given = math.isfinite(self._budget.seconds), self._request.layers.get("steps")
        timed = _TIMED_SECONDS if has_time or not given else 0
        measured = self._measured(list(described), timed)
        _check_metric(metric, next(iter(measured.values())).metrics)
        left, workers = self._began + self._budget.seconds - time.monotonic(), self._pool.size
        suitable = trial_seconds(left if has_time else DEFAULT_SECONDS, workers)
        lengths: dict[str, tuple[int, float]] = {}
        for kind, each in measured.items():
            most = described[kind].total_steps
            steps = most if given else min(_steps_in(suitable, each), most)
            seconds = steps / each.rate + EVALUATIONS * each.evaluation_seconds
            facts = f"a trial of {steps:,} steps of {kind} takes about {as_duration(seconds)}"
            if not lengths and (least := least_seconds(seconds, workers)) > left:
                raise UsageError(
                    f"{facts}, so the smallest search takes {as_duration(least)} after its start. "
                    "Give it more time, or fewer steps."
                )
            longest = _SLOWEST_OTHER * max(suitable, *(x for _, x in lengths.values()), 0)
            if lengths and has_time and seconds > longest and not self._request.space:
                log.info(f"{kind} is left out, as too slow for this search: {facts}.")
            else:
                lengths[kind] = steps, seconds
        return lengths

    def _measured(self, kinds: list[str], seconds: float) -> dict[str, Measurement]:
        """Time the learners. One that the user did not ask for is left out if it fails or lags."""
        needed = len(kinds) if self._request.space else 1
        found = self._all("measure", [{LEARNER: kind} for kind in kinds], seconds, needed)
        measured = {}
        for place, (kind, each) in enumerate(zip_longest(kinds, found)):
            if place < needed or (each and not each.exception() and each.result()):
                measured[kind] = each.result()
            else:
                log.info(f"{kind} is left out: it failed, or was too slow to start in this time.")
        return measured

    def _learner_plan(
        self, steps: int, seconds: float, defaults: Values, own: dict[str, Space]
    ) -> LearnerPlan:
        """`own` is each searched learner's part of the user's space, if the user gave one."""
        if own:
            return LearnerPlan(
                steps=steps,
                seconds=seconds,
                space=own.get(defaults[LEARNER], {}),
                starts={DEFAULTS: {}},
                is_searched=defaults[LEARNER] in own,
            )
        space = recipes.default_space(defaults, self._request.fixed)
        starts = recipes.starting_points(space, defaults)
        kept = recipes.kept_defaults(space, defaults)
        return LearnerPlan(steps=steps, seconds=seconds, space=space, starts=starts, kept=kept)

    def _all(
        self, method: str, changes: Sequence[Values], option: object, needed: float = math.inf
    ) -> list[Future[Any]]:
        """Call a worker's `method` for the user's settings with each of `changes`, and wait.

        All but the first `needed` calls are stopped, or never made, once planning has had its time.
        """
        waiting: list[SettingLayers] = list(map(self._request.with_changes, changes))
        calls: list[Call] = []
        ended = 0
        while waiting or ended < len(calls):
            if (spent := time.monotonic() - self._began) > self._budget.seconds:
                raise UsageError("the time was up before the first trial. Give the search more.")
            if spent > _PLANNING_SHARE * self._budget.seconds and needed <= len(calls):
                waiting.clear()
                for call in calls[int(needed) :]:
                    call.stop()
            while waiting and self._pool.has_room:
                calls.append(self._pool.start(method, waiting.pop(0), option))
            ended += len(self._pool.wait())
        return [call.future for call in calls]


def _check_evaluates(usual: Description) -> None:
    if not usual.settings["evaluation.every"]:
        fix = f"If a second instance can run, give {setting_hint('evaluation.every', 'auto')}."
        if is_offline(usual.settings[LEARNER]) and not usual.settings["env.id"]:
            fix = f"Name an environment to play in, with {setting_hint('env.id', 'ID')}."
        raise UsageError(
            f"trials are compared by their evaluations, and a run of {usual.label} has none. {fix}"
        )
    if len(usual.behaviours) > 1:
        log.warning(f"All behaviours get the same settings. {usual.behaviours[0]} is scored.")


def _check_metric(metric: str, known: list[str]) -> None:
    """Refuse a metric that the run did not have, unless a better agent may yet bring it."""
    if metric in known:
        return
    group, _, name = metric.rpartition("/")
    siblings = [x.rpartition("/")[2] for x in known if x.rpartition("/")[0] == group]
    scores = [x for x in known if x.startswith(("eval/", "episode/", "info/"))]
    problem = f"evaluation.metric: a short run had no '{metric}', only {', '.join(scores):.400}."
    if nearest(name, siblings) or not metric.startswith(_MAY_COME_LATER):
        raise UsageError(problem)
    log.warning(f"{problem} A trial that ends without it fails.")


def _steps_in(seconds: float, measured: Measurement) -> int:
    """The steps of a trial that takes about `seconds`, as a round number."""
    training = max(seconds - EVALUATIONS * measured.evaluation_seconds, seconds / 2)
    least = max(EVALUATIONS * measured.iteration_steps, 2000)  # Past a replay learner's warm-up.
    return int(float(f"{max(training * measured.rate, least):.2g}"))


def _typed(values: Range | Choices, resolved: object) -> Range | Choices:
    """Mark a range as one of whole numbers if its setting, `resolved` for the low end, is one.

    An environment's argument has no declared type, so there the ends decide.
    """
    if isinstance(values, Choices):
        return values
    kinds = {type(resolved)} if resolved is not None else {type(values.low), type(values.high)}
    return values.model_copy(update={"is_whole": kinds == {int}})
