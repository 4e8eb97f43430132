"""Training all behaviours of a scene, each in a job of its own."""

import logging
from collections.abc import Callable, Iterable, Mapping

from canter.agent.file import read_agent
from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.collector import MultiAgentCollector
from canter.collect.multiagent.scene_runner import SceneRunner
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentStep, SceneClosedError
from canter.runs.folder import RunFolder
from canter.training.executors.base import Executor
from canter.training.executors.sequential import collect_and_learn
from canter.training.interrupts import Interrupts
from canter.training.job import Iteration, Job

log = logging.getLogger(__name__)


class MultiAgentExecutor(Executor):
    """Steps a scene until some behaviour's block is full, and then trains that behaviour.

    All jobs end together, when every behaviour that has appeared has taken its steps.
    """

    def __init__(
        self, runner: SceneRunner, make_job: Callable[[BehaviourInfo], Job], interrupts: Interrupts
    ) -> None:
        """`make_job` builds a behaviour's job when that behaviour first appears in the scene."""
        super().__init__([])
        self._runner, self._make_job, self._interrupts = runner, make_job, interrupts
        self._collectors: dict[Job, MultiAgentCollector] = {}
        self._last_trained: Job | None = None
        self._awaited: set[str] = set()
        self._is_closed = self._has_told_of_waiting = False
        runner.on_new_behaviour = self._add_job
        runner.observers.append(self._observe)

    def wait_for(self, runs: Iterable[RunFolder], total_steps: Callable[[str], int]) -> None:
        """On resume, do not end before each stored behaviour that has steps left has appeared."""
        stored = (read_agent(run.agent) for run in runs if run.agent.exists())
        steps = {policy.behaviour.name: provenance.step for policy, provenance in stored}
        self._awaited = {name for name, step in steps.items() if 0 < step < total_steps(name)}

    def step(self) -> Mapping[Job, Iteration]:
        if job := self._last_trained:
            job.collector.begin(job.request())
        known, self._last_trained = len(self.jobs), None
        try:
            self._runner.admit_behaviours()
            while len(self.jobs) == known and not self._is_over():
                if job := next((job for job, x in self._collectors.items() if x.is_full), None):
                    self._last_trained = job
                    return {job: collect_and_learn(job)}
                self._runner.tick(self._interrupts.allowed)
        except SceneClosedError as closed:
            if not self.jobs:
                raise
            log.info(str(closed))
            self._is_closed = True
        return {}

    def jobs_to_end(self) -> list[Job]:
        return self.jobs_that_are("running") if self._is_over() else []

    def _add_job(self, info: BehaviourInfo) -> None:
        self.jobs.append(job := self._make_job(info))
        assert isinstance(job.collector, MultiAgentCollector)
        self._collectors[job] = job.collector
        job.collector.begin(job.request())

    def _is_over(self) -> bool:
        if self._is_closed or any(job.is_stopping for job in self.jobs):
            return True
        unfinished = {job.behaviour for job in self.jobs if not job.is_finished}
        if len(unfinished) == len(self.jobs):
            return False
        appeared = set().union(*self._runner.env.teams.values())
        if not appeared or appeared & unfinished:
            return False
        awaited = self._awaited - appeared
        if awaited and not self._has_told_of_waiting:
            self._has_told_of_waiting = True
            log.info(f"Waiting for {', '.join(sorted(awaited))} to appear. Ctrl-C ends the run.")
        return not awaited

    def _observe(self, step: MultiAgentStep, _: Mapping[str, AgentTransitions]) -> None:
        """Add a Unity game's statistics to all jobs' metrics, and save them if a player crashed."""
        for job in self.jobs:
            for statistic in step.statistics:
                job.counters.add_statistic(statistic)
            if step.has_crashed:  # The next crash may be the one that ends the run.
                job.save()
