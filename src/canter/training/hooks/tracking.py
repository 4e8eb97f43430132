"""Sending a job's settings, metrics, videos and result to a tracker."""

import contextlib
import logging
import re
import secrets
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from canter.config.paths import map_paths, relative
from canter.config.settings import Settings
from canter.core.errors import CanterError, for_caller
from canter.core.ranks import rank
from canter.core.settings import Values
from canter.core.tensors import Tensors
from canter.runs.folder import RunFolder
from canter.runs.seed_folder import SeedFolder
from canter.trackers.base import Outcome, RunDescription, TimedRow
from canter.trackers.secrets import shareable, without_credentials
from canter.trackers.tracker import Tracker
from canter.trackers.uploader import Message
from canter.training.hooks.base import Hook
from canter.training.job import Job
from canter.training.reports import Report

log = logging.getLogger(__name__)

_ID = "tracked_id"
"""The tensor that holds the id of a tracked run that has no folder."""
_last_steps: dict[str, int] = {}
"""For each such run of this process, by id, the step of the last row that was sent."""


class TrackingHook(Hook):
    """Sends a job to `tracker`, which is None without `--track` and on ranks other than 0.

    A run's folder stores its id, and nothing about where it was sent or whether to send it.
    """

    def __init__(self, tracker: Tracker | None) -> None:
        self._tracker, self._id, self._is_open = tracker, "", False

    def set_up(self, job: Job, checkpoint: Tensors | None) -> None:
        if checkpoint and _ID in checkpoint:
            self._id = np.asarray(checkpoint[_ID]).tobytes().hex()
            if _last_steps.get(self._id, 0) > job.counters.step:  # A second branch from one agent.
                self._id = ""

    def on_start(self, job: Job) -> None:
        folder = job.writer and job.writer.folder
        if folder and folder.tracked_id and not self._tracker and rank() == 0:
            flag = for_caller(command="--track", python="track=")
            log.info(f"Nothing goes to this run's tracker without {flag}. It can catch up later.")

    def between_iterations(self, job: Job, report: Report | None) -> None:
        # With --force, a run may yet be discarded, and its files are not in their places.
        if not self._tracker or job.is_staged:
            return
        with self._never_failing():
            if not self._is_open:
                self._open(job)  # This sends the rows so far, the newest among them.
            if report and report.step > self._sent_step:
                is_filmed = job.parts.video_recorder and job.counters.evaluated_step == report.step
                clips = job.writer.folder.clips if job.writer and is_filmed else {}
                self._send_row(report.metrics, clips)
        self._tracker.check()

    def state(self) -> Tensors:
        return {_ID: np.frombuffer(bytes.fromhex(self._id), np.uint8)} if self._id else {}

    def on_end(self, job: Job) -> None:
        self.between_iterations(job, None)
        if not (self._tracker and self._is_open):
            return
        with self._never_failing():
            if job.result:
                job.result.save(file := self._tracker.new_folder() / "agent.safetensors")
                self._tracker.send(Message(self._run, "agent", str(file)), file)
        self._finish("finished")

    def on_failure(self, job: Job) -> None:
        is_signal = isinstance(sys.exception(), KeyboardInterrupt | SystemExit)
        self._finish("interrupted" if is_signal else "failed")

    def _open(self, job: Job) -> None:
        assert self._tracker
        folder = job.writer.folder if job.writer else None
        stored = folder.tracked_id if folder else self._id
        self._run = stored if re.fullmatch("[0-9a-f]{16}", stored) else secrets.token_hex(8)
        if folder:
            folder.write_tracked_id(self._run)
            flag = for_caller(command=f"--track {self._tracker.name}", python="the same `track`")
            self._tracker.advice = f" A resume with {flag} sends what it lacks, also after the end."
        self._id, self._sent_step = "" if folder else self._run, -1
        description = RunDescription(self._run, *_names(job, folder), _flat_settings(job.settings))
        self._tracker.send(Message(self._run, "open", description))
        self._is_open = True
        clips = folder.clips if folder else {}
        for row in job.history():
            self._send_row(row, clips)

    def _send_row(self, row: Mapping[str, object], clips: Mapping[int, Path]) -> None:
        assert self._tracker
        metrics = {_encodable(k): x for k, x in row.items() if isinstance(x, int | float)}
        self._sent_step = step = int(metrics.pop("step"))
        if clip := clips.get(step):
            self._tracker.send(Message(self._run, "video", (step, str(clip.resolve()))), clip)
        self._tracker.send(
            Message(self._run, "row", TimedRow(step, metrics, time.time_ns() // 10**6))
        )
        if self._id:
            _last_steps[self._id] = step

    def _finish(self, outcome: Outcome) -> None:
        if self._tracker and self._is_open:
            self._tracker.send(Message(self._run, "finish", outcome))
            self._is_open = False

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CanterError) as error:
            assert self._tracker
            self._tracker.warn("has not got all of the run", str(error))


def _names(job: Job, folder: RunFolder | None) -> tuple[str, str | None]:
    """The tracked run's name, such as `pole/seed-1`, and the name of its group if it has one."""
    behaviour = f"/{job.behaviour}" if job.options.runner else ""
    if not folder:
        label = without_credentials(job.parts.env_info.label)
        return f"{label}/seed-{job.settings.seed}{behaviour}", label
    root = folder.root.resolve()
    if SeedFolder(root.parent).exists:
        return f"{root.parent.name}/{root.name}{behaviour}", root.parent.name
    return root.name + behaviour, root.name if behaviour else None


def _flat_settings(settings: Settings) -> Values:
    """The settings by dotted key, with no secrets, and with paths from the working folder."""

    def leaves(value: object, key: str) -> Iterator[tuple[str, object]]:
        if not (isinstance(value, dict) and value):
            yield _encodable(key[1:]), value
            return
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}")

    return dict(leaves(shareable(map_paths(settings.model_dump(), relative, Path.cwd())), ""))


def _encodable(name: str) -> str:
    """`name` with escapes for the code points that UTF-8 cannot hold."""
    return name.encode(errors="backslashreplace").decode()
