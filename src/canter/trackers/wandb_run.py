"""A run in Weights & Biases."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import wandb

from canter.trackers.base import Outcome, RunDescription, TimedRow, TrackedRun

_PROJECT = "canter"
"""The project of a user who has named none."""
_SECONDS_TO_CONNECT = 15
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "docker": "",
    "host": "",
    "program": "canter",
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
"""Without these, the client sends code, git's state, the console, packages and the host's name."""


class WandbRun(TrackedRun):
    """Logs each row at its step. The client sends in the background, and retries by itself."""

    _has_connected: ClassVar[bool] = False

    def __init__(self, run: RunDescription) -> None:
        try:
            self._run = _started(run)
        except wandb.Error:
            if not WandbRun._has_connected:
                wandb.teardown()  # The client would refuse the next try, as the id is "in use".
            raise
        WandbRun._has_connected = True
        folder = Path(self._run.settings.sync_dir)
        self._note = folder.with_name(f"canter-{run.id}.step")
        """The next step, for an offline resume. `wandb sync` would renumber a repeated row."""
        if self._run.offline:
            self.url, self._next_step = str(folder), 0
            with contextlib.suppress(ValueError):  # Windows has no relative path between drives.
                self.url = os.path.relpath(folder)
            with contextlib.suppress(OSError, ValueError):
                self._next_step = int(self._note.read_text())
        else:
            # `Run.step` would be 0 on a resume, until something is logged.
            self.url, self._next_step = self._run.url, self._run.summary.get("_step", -1) + 1

    def add_rows(self, rows: Sequence[TimedRow]) -> None:
        for row in rows:
            if row.step >= self._next_step:
                self._run.log(row.metrics, step=row.step, commit=True)
                self._next_step = row.step + 1
        if not self._run.disabled:
            self._note.write_text(str(self._next_step))

    def add_video(self, step: int, file: Path) -> None:
        if step >= self._next_step:
            video = wandb.Video(str(file), format="gif" if file.suffix == ".gif" else "mp4")
            self._run.log({"eval/video": video}, step=step, commit=False)

    def add_agent(self, file: Path) -> None:
        artifact = self._run.log_artifact(file, name=f"agent-{self._run.id}", type="model")
        if not (self._run.offline or self._run.disabled):
            artifact.wait()  # Otherwise a failure goes unnoticed.

    def finish(self, outcome: Outcome) -> None:
        # 255 is the code that the client itself gives to Ctrl-C.
        self._run.finish(exit_code={"finished": 0, "failed": 1, "interrupted": 255}[outcome])


def _started(run: RunDescription) -> wandb.Run:
    chosen = wandb.setup().settings
    name, folder = chosen.run_name or run.name, Path(chosen.root_dir).resolve()
    if chosen.run_name and run.group:
        name += run.name.removeprefix(run.group)
    with contextlib.chdir(Path(__file__).parent):  # It would send `./config-defaults.yaml`.
        return wandb.init(
            id=run.id,
            name=name,
            group=chosen.run_group or run.group,
            project=chosen.project or _PROJECT,
            dir=folder,
            config=run.settings,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(init_timeout=_SECONDS_TO_CONNECT, **_PRIVATE),
        )
