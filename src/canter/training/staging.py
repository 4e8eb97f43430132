"""`--force`: writing a new run in a hidden folder until it can take the older run's place."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from canter.core.ranks import rank, wait_for_all
from canter.runs.folder import RunFolder
from canter.runs.replacement import Replacement
from canter.training.job import Job

log = logging.getLogger(__name__)


class StagedRun:
    """Tracks the jobs of a new run that writes to a hidden folder while `path` holds an older run.

    If `commit` has not been called when `stack` closes, the new run is discarded.
    """

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.replacement, self.is_committed = Replacement(path), False
        self._stack = stack
        self._folders: dict[Job, RunFolder] = {}
        stack.callback(self._discard)

    def add(self, job: Job, folder: RunFolder) -> None:
        """Note that the job is to write to `folder` after `commit`."""
        self._folders[job], job.is_staged = folder, True

    def commit(self) -> None:
        """Replace the older run, and let the jobs write to their final folders."""
        self.is_committed = True
        for job in self._folders:
            assert job.writer
            job.writer.close()  # Windows cannot move a file that is open.
        if rank() == 0:
            self.replacement.commit()
        wait_for_all()
        for job, folder in self._folders.items():
            self._stack.enter_context(closing(job.open_writer(folder)))
            job.is_staged = False

    def _discard(self) -> None:
        if not self.is_committed and rank() == 0:
            self.replacement.discard()
            log.warning(
                f"The new run ended before its first update, so {self.replacement.path} still "
                "holds the old one."
            )
