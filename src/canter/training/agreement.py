"""Checking that the ranks of a multi-host run agree, and stopping them together."""

import importlib.metadata
import json
import logging
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax
from pydantic_core import to_jsonable_python

from canter.config.settings import each_setting
from canter.core.errors import UsageError
from canter.core.ranks import gather, greatest, rank_count, wait_for_all
from canter.core.system.threads import thread_count
from canter.distributed.cluster import is_coordinator_exposed
from canter.runs.checkpoints import Checkpoint, Checkpoints
from canter.runs.folder import RunFolder
from canter.training.build.parts import JobParts
from canter.training.interrupts import Interrupts

log = logging.getLogger(__name__)


class AgreedInterrupts(Interrupts):
    """Stops all ranks between two iterations when any one gets a signal.

    Saving needs every rank, so a run that fails in any other way is not saved.
    """

    may_save = False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        yield

    def check(self) -> None:
        if number := greatest(self._pending or 0):
            self._pending, self.may_save = number, True
            super().check()


def check_same_machines(folder: Path | None) -> None:
    """Refuse ranks that differ in versions, devices, threads or run folder. Call this first."""
    facts = {
        name: importlib.metadata.version(name) for name in ("canter", "jax", "jaxlib", "numpy")
    }
    facts["Python"] = platform.python_version().rpartition(".")[0]
    _check_same({f"the version of {name}": version for name, version in facts.items()})
    _check_same({"the devices": [device.platform for device in jax.local_devices()]})
    _check_same({"the run folder": folder and folder.name})
    if len(set(threads := gather(thread_count()))) > 1:
        raise UsageError(
            f"the ranks have started JAX with {threads} CPU threads, so their weights would round "
            "differently and drift apart. Set PJRT_NPROC to one number for all ranks."
        )
    if is_coordinator_exposed():
        log.warning(
            "The coordinator has no authentication, and listens on every interface. Give "
            "jax.distributed.initialize the coordinator's address as coordinator_bind_address too."
        )


def check_same_run(parts: JobParts) -> None:
    """Refuse ranks that differ in their settings, spaces or demonstrations."""
    if rank_count() > 1:
        settings = {key: value for key, _, value in each_setting(parts.settings)}
        spaces = {"the environment's spaces": str(parts.env_info.behaviour)}
        _check_same(settings | spaces | {"the demonstrations": parts.demonstrations.checksums})


def check_shared(folder: RunFolder) -> None:
    """Refuse a run folder that some rank cannot see. Rank 0 must have written `config.yaml`."""
    wait_for_all()
    if not all(seen := gather(folder.config.exists())):
        raise UsageError(
            f"rank {seen.index(False)} does not see what rank 0 writes in {folder.path}. "
            "Put the run on a file system that all hosts share."
        )


def agreed_checkpoint(checkpoints: Checkpoints, rank: int) -> Checkpoint | None:
    """Return this rank's part of the newest checkpoint that is intact on all ranks, or None."""
    limit = None
    while True:
        checkpoint = checkpoints.newest(rank=rank, at_most=limit)
        steps = gather(checkpoint.step if checkpoint else -1)
        if (limit := min(steps)) == max(steps):
            return checkpoint


def _check_same(facts: Mapping[str, object]) -> None:
    first, *others = gather(to_jsonable_python(facts, fallback=lambda x: type(x).__name__))
    for rank, theirs in enumerate(others, 1):
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                ours, found = (json.dumps(each.get(name)) for each in (first, theirs))
                raise UsageError(
                    f"the ranks differ in {name}: rank 0 has {ours}, and rank {rank} has {found}. "
                    "Start all with the same command, files and installation."
                )
