"""A job: the training of one behaviour with one seed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from canter.agent.agent import Agent
from canter.agent.file import Provenance
from canter.collect.base import Block, Collector, Request
from canter.collect.multiagent.scene_runner import SceneRunner
from canter.core.errors import EnvError
from canter.core.ranks import greatest
from canter.distributed.layouts import DeviceLayout
from canter.networks.policy import Policy
from canter.runs.checkpoints import Checkpoint
from canter.runs.folder import RunFolder
from canter.runs.metrics import Row, read_rows
from canter.training.build.parts import JobParts
from canter.training.counters import Counters
from canter.training.interrupts import Interrupts
from canter.training.reports import Report
from canter.training.run_writer import RunWriter, manifest_body
from canter.training.selection import reward_threshold
from canter.training.snapshot import Snapshot
from canter.training.trainer import Trainer

if TYPE_CHECKING:
    from canter.training.hooks.base import Hook

Status = Literal["new", "running", "ended", "failed"]


class Iteration(NamedTuple):
    """The result of collecting one block and learning from it."""

    steps: int
    """How many steps the iteration adds to the job's count."""
    block: Block
    """Its `outcomes` are those of all ranks, and its `seconds` include the update."""
    metrics: dict[str, float]
    """The metrics of the learner and of the collector."""


@dataclass(frozen=True)
class JobOptions:
    """A job's options that are not settings. The defaults suit a single job of `canter train`."""

    runner: SceneRunner | None = None
    """The scene, if the job trains one of a scene's behaviours."""
    stores_scene: bool = False
    """Whether the job's checkpoints hold the scene's own state."""
    lessons: "Hook | None" = None
    """The hook of the scene's curriculum, if this job's episodes decide when lessons advance."""
    shows_progress: bool = True
    deterministic: bool = False
    """Whether the agents take their most likely actions also while they train."""
    hooks: Sequence["Hook"] = ()
    """Hooks to add to the usual ones. They are called just before the user's callback."""
    writes_events: bool = True
    """Whether the rows of metrics also go to TensorBoard."""
    resume_command: str | None = None
    """What the user is told to type after an early stop, in place of `canter resume`."""


class Job:
    """Ties together one behaviour's collector, trainer, counters, hooks and run folder.

    An executor runs the job's iterations. Between them, the loop in `run` calls the methods from
    `start` to `fail`, which call the hooks.
    """

    def __init__(
        self,
        parts: JobParts,
        options: JobOptions,
        collector: Collector,
        counters: Counters,
        hooks: Sequence["Hook"],
        *,
        is_resumed: bool,
    ) -> None:
        self.parts, self.settings, self.options = parts, parts.settings, options
        self.collector, self.trainer, self.counters = collector, Trainer(parts), counters
        self.hooks, self.is_resumed = hooks, is_resumed
        self.behaviour = parts.env_info.behaviour.name
        self.interrupts = Interrupts()
        self.status: Status = "new"
        self.is_stopping = False
        """Set this to save and end the job after the current iteration."""
        self.writer: RunWriter | None = None
        """None for a run without a folder."""
        self.is_staged = False
        """Whether `writer` writes to a hidden folder, which has yet to replace an older run."""
        self.result: Agent | None = None
        """Once the job has ended, the better of its best and its latest agent."""
        self.current_starts: np.ndarray | None = None
        """From a curriculum, `[lane, size]`: how the episodes that are under way began."""
        self.next_starts: np.ndarray | None = None
        """From a curriculum, `[tick, lane, size]`: how episodes begin in the next iteration."""
        self.reward_threshold = reward_threshold(parts.evaluation_info, parts.settings)
        self.is_out_of_patience = False
        """Whether `evaluation.patience` evaluations in a row have brought no gain."""
        self.rows: list[Row] = []
        """The rows of metrics, if there is no folder to hold them."""
        self.best: tuple[Policy, Provenance] | None = None
        """The best agent so far."""
        self.saved_step, self._has_unsaved = counters.step, not is_resumed
        self._clock = time.perf_counter()

    @property
    def is_finished(self) -> bool:
        return self.has_all_steps or self.is_solved or self.is_out_of_patience

    @property
    def has_all_steps(self) -> bool:
        return self.counters.step >= self.settings.total_steps

    @property
    def is_solved(self) -> bool:
        """Whether the latest evaluation reached the reward threshold, in whole episodes."""
        counters, threshold = self.counters, self.reward_threshold
        if threshold is None or counters.score is None:
            return False
        return counters.score >= threshold and not (counters.score_cut or counters.score_faults)

    def start(self) -> None:
        self.status, self._clock = "running", time.perf_counter()
        for hook in self.hooks:
            hook.on_start(self)
        self.do_what_is_due()  # A resumed job may have stopped just before a report.

    def prepare(self) -> None:
        for hook in self.hooks:
            hook.before_iteration(self)

    def record(self, iteration: Iteration) -> None:
        """Add an iteration's steps and metrics to the counters, and call `Hook.on_iteration`."""
        self._has_unsaved, self.counters.updates = True, self.trainer.updates
        self.counters.add_iteration(*iteration, self.parts.env_info)
        for hook in self.hooks:
            hook.on_iteration(self, iteration)

    def do_what_is_due(self) -> None:
        """Evaluate, write a row of metrics and save, each only if it is due at the current step."""
        counters, report = self.counters, None
        if counters.step > counters.reported_step:
            measured = {k: x for hook in self.hooks for k, x in hook.measure(self).items()}
            is_due = self.has_passed(self.settings.metrics.every, counters.reported_step)
            if measured or is_due or self.has_all_steps:
                report = self._report(measured)
        for hook in self.hooks:
            hook.between_iterations(self, report)

    def end(self) -> None:
        for hook in reversed(self.hooks):
            hook.on_end(self)
        self.status = "ended"

    def fail(self) -> None:
        self.status = "failed"
        for hook in reversed(self.hooks):
            hook.on_failure(self)

    def request(self) -> Request:
        """What the collector is to collect in the next iteration."""
        counters, settings = self.counters, self.settings
        return Request(
            self.trainer.acting_policy(counters, deterministic=self.options.deterministic),
            settings.learner.rollout,
            counters.iterations,
            counters.step,
            settings.total_steps,
            self.next_starts,
        )

    def has_passed(self, every: int, since: int) -> bool:
        """Whether the step count has passed a multiple of `every` after the step `since`."""
        return every > 0 and self.counters.step // every > since // every

    def agent(self) -> Agent:
        """A copy of the latest agent."""
        return Agent(self.trainer.policy, self.provenance())

    def history(self) -> list[Row]:
        """The run's rows of metrics so far, including those from before a resume."""
        if not self.writer:
            return [dict(row) for row in self.rows]
        step = self.counters.reported_step
        return [row for row in read_rows(self.writer.folder.path) if row["step"] <= step]

    def provenance(self) -> Provenance:
        """The latest agent's step and rating, and its score if it was evaluated at this step."""
        counters = self.counters
        is_scored = counters.evaluated_step == counters.step
        return Provenance(
            learner=self.settings.learner.kind,
            step=counters.step,
            score=counters.score if is_scored else None,
            rating=counters.rating,
            cut=counters.score_cut * is_scored,
            faults=counters.score_faults * is_scored,
            trained_with_masks=counters.trained_with_masks,
            unity_package=self.parts.env_info.unity_package,
        )

    def open_writer(self, folder: RunFolder) -> RunWriter:
        """Open and return a `RunWriter` for `folder`, which the job uses from now on.

        The caller must have locked the folder, and must close the writer.
        """
        self.writer = RunWriter(
            folder,
            self.settings,
            self.counters.reported_step,
            writes_events=self.options.writes_events,
        )
        return self.writer

    def save(self, *, always: bool = False) -> None:
        """Write a checkpoint and the latest agent, if anything has changed since the last ones."""
        if not self.writer or not (self._has_unsaved or always):
            return
        self._read_clock()
        with self.timing("saving"):
            self.writer.save(self.trainer.policy, self.provenance(), self._checkpoint())
        self.saved_step, self._has_unsaved = self.counters.step, False
        for hook in self.hooks:
            hook.on_checkpoint(self)

    def snapshot(self) -> Snapshot:
        """The state of a job that has stopped, from which a run without a folder is resumed."""
        self._read_clock()
        return Snapshot(self.settings, self._checkpoint(), self.best, self.history())

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the time spent inside the `with` block to the metric `time/PHASE`."""
        began = time.perf_counter()
        yield
        self.counters.seconds_by_phase[phase] += time.perf_counter() - began

    @contextmanager
    def naming_step(self, when: str = "after step {:,} of the run") -> Iterator[None]:
        """Add the current step to the message of an error that the environment raises."""
        try:
            yield
        except EnvError as error:
            raise EnvError(f"{when.format(self.counters.step)}, {error}") from error.__cause__

    def _checkpoint(self) -> Checkpoint:
        """This rank's tensors, with the content of a `Manifest` as the body."""
        tensors = self.trainer.state() | self.collector.state()
        tensors |= {name: x for hook in self.hooks for name, x in hook.state().items()}
        policy, layout = self.trainer.policy, DeviceLayout.of(self.trainer.shards)
        checksums, counters = self.parts.demonstrations.checksums, self.counters
        body = manifest_body(self.settings, policy, self.provenance(), counters, checksums, layout)
        return Checkpoint(counters.step, tensors, body)

    def _report(self, measured: dict[str, float]) -> Report:
        self._read_clock()
        row = self.counters.row() | measured
        report = Report(row, self.agent, self.settings.seed, self.behaviour)
        try:
            for hook in self.hooks:
                hook.on_report(self, report)
        finally:
            # If a callback has raised, the counters' row stays open, and a resume reports it again.
            if self.writer:
                self.writer.append(row)
        self.is_stopping |= bool(greatest(report.stop_requested))
        self.counters.close_row(measured)
        if not self.writer:
            self.rows.append(row)
        self._has_unsaved = True
        return report

    def _read_clock(self) -> None:
        previous, self._clock = self._clock, time.perf_counter()
        self.counters.seconds += self._clock - previous
