"""A run in MLflow."""

import contextlib
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import filelock
import mlflow
from mlflow.entities import Metric, Param, Run, RunTag

from canter.trackers.base import Outcome, RunDescription, TimedRow, TrackedRun
from canter.trackers.kinds import PARENT_RUN

_ID_TAG = "canter.id"
"""MLflow chooses its runs' ids, so a resume finds its run by this tag."""
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_SQLITE = "sqlite:///"
_LONGEST_NAME = 240


def allowed_name(name: str) -> str:
    """Return `name` if MLflow takes it, or else a similar name that no other name shares."""
    parts = (re.sub(r"[^\w.\- ]", "_", part).rstrip(". ") or "_" for part in name.split("/"))
    allowed = re.sub(r"^\.\.", "_", "/".join(parts))[:_LONGEST_NAME]
    return name if allowed == name else f"{allowed}-{zlib.crc32(name.encode()):08x}"


class MlflowRun(TrackedRun):
    """Stores settings as parameters, and videos and the agent as artifacts."""

    def __init__(self, run: RunDescription) -> None:
        uri = mlflow.get_tracking_uri()
        # Seeds start together, and two processes that create one database's tables would break it.
        is_file = uri.startswith(_SQLITE) and Path(uri.removeprefix(_SQLITE)).parent.is_dir()
        lock = filelock.FileLock(f"{uri.removeprefix(_SQLITE)}.lock") if is_file else None
        with lock or contextlib.nullcontext():
            self._client = mlflow.MlflowClient()
            found = self._found_or_created(run)
        self._id, self._last_step = found.info.run_id, found.data.metrics.get("step", -1)
        self._client.update_run(self._id, "RUNNING")
        self._add_settings(run, found.data.params)
        self._videos: set[str] | None = None
        if uri.startswith("http"):
            self.url = f"{uri.rstrip('/')}/#/experiments/{found.info.experiment_id}/runs/{self._id}"
        else:
            self.url = f"run {self._id} in {uri}"

    def _found_or_created(self, run: RunDescription) -> Run:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment and (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            experiment = mlflow.set_experiment(name).experiment_id
        experiment = experiment or "0"
        if found := self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'"):
            return found[0]
        # The client, unlike `mlflow.start_run`, adds no tags about the user, the code or git.
        tags = {"canter.group": run.group, "mlflow.parentRunId": os.environ.get(PARENT_RUN)}
        given = {key: value for key, value in tags.items() if value} | {_ID_TAG: run.id}
        return self._client.create_run(experiment, tags=given, run_name=run.name)

    def _add_settings(self, run: RunDescription, stored: dict[str, str]) -> None:
        """A parameter cannot change, so a value that a resume has changed becomes a tag."""
        values = {allowed_name(key): str(value) for key, value in run.settings.items()}
        new = [Param(key, value) for key, value in values.items() if key not in stored]
        changed = [
            RunTag(allowed_name(f"resumed.{key}"), value)
            for key, value in values.items()
            if stored.get(key, value) != value
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def add_rows(self, rows: Sequence[TimedRow]) -> None:
        # `step` is the last of its row, so it tells a resume which rows have arrived whole.
        metrics = [
            Metric(allowed_name(name), value, row.milliseconds, row.step)
            for row in rows
            if row.step > self._last_step
            for name, value in (row.metrics | {"step": row.step}).items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._last_step = max(self._last_step, rows[-1].step)

    def add_video(self, step: int, file: Path) -> None:
        if self._videos is None:
            self._videos = {each.path for each in self._client.list_artifacts(self._id, "videos")}
        if f"videos/{file.name}" not in self._videos:
            self._client.log_artifact(self._id, str(file), "videos")

    def add_agent(self, file: Path) -> None:
        self._client.log_artifact(self._id, str(file))

    def finish(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, _STATUS[outcome])
