"""Gymnasium environments spread over a few worker processes, each stepping many of them.

Workers are fresh interpreters, not forks, and never import the user's script. So they are safe
beside JAX's threads, and work on every platform, in a notebook and without a `__main__` guard.
"""

import contextlib
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import psutil

from canter.core.errors import EnvError, SettingError
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.spaces import Offsets
from canter.envs.checks.probes import Findings
from canter.envs.copies import pickled
from canter.envs.env_info import EnvInfo
from canter.envs.factory import EnvFactory
from canter.envs.host.step_buffer import step_buffer_dtype
from canter.envs.host.worker import CALL, DONE, FAILED, STEP, map_records

_START_ALLOWANCE = 5
_SECONDS_TO_CLOSE = 3
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from canter.envs.host.worker import main; main(int(sys.argv[1]))"
)


class WorkerEnvs:
    replayable = True
    records: np.ndarray

    def __init__(self, factory: EnvFactory, lanes: int, workers: int) -> None:
        self.lanes, self.workers = lanes, workers
        self.placement = f"in {workers} worker{'s' * (workers > 1)}"
        self._timeout = factory.settings.timeout
        self._file: Path | None = None
        self._processes: list[_Process] = []
        self._closed = threading.Event()
        try:
            self._start(_pickled(factory), [lanes * n // workers for n in range(workers + 1)])
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int) -> None:
        self._call("reset", [(seed,)] * len(self._processes))

    def step(self) -> None:
        for worker in self._processes:
            worker.send(STEP)
        for worker in self._processes:
            worker.receive(self._timeout)

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        worker = self._processes[0]
        worker.send(CALL + pickle.dumps(("goal_reward_fn", (goal_batch,))))
        return worker.receive(self._timeout * _START_ALLOWANCE)

    def examine(self, *, compares: bool) -> Findings:
        """What `probes.examine` finds in the first worker."""
        worker = self._processes[0]
        worker.send(CALL + pickle.dumps(("examine", (compares,))))
        return worker.receive(self._timeout * _START_ALLOWANCE)

    def find_offsets(self) -> Offsets:
        """What `offsets.find_offsets` gives in the first worker."""
        return self._call("find_offsets", [()] * len(self._processes))[0]

    def close(self) -> None:
        self._closed.set()
        for worker in self._processes:
            worker.ask_to_end()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for worker in self._processes:
            worker.end(deadline)
        self.records = np.empty(0)  # Unmaps the file.
        self._remove_file()

    def _start(self, recipe: bytes, edges: list[int]) -> None:
        shares = list(itertools.pairwise(edges))
        self._processes.extend(_Process(number) for number in range(len(shares)))
        threading.Thread(target=self._watch, daemon=True, name="canter-watchdog").start()
        self._call("register", [(_registrations(),)] * len(shares))
        self.env_info: EnvInfo = self._call(
            "build", [(recipe, end - start) for start, end in shares]
        )[0]
        dtype = step_buffer_dtype(self.env_info)
        # A plain file, because `multiprocessing.shared_memory` leaves a tracker process running.
        descriptor, name = tempfile.mkstemp(prefix="canter-board-")
        self._file = Path(name)
        with os.fdopen(descriptor, "wb") as file:
            file.write(bytes(self.lanes * dtype.itemsize))
        self.records = map_records(self._file, dtype)
        self._call("attach", [(self._file, start) for start, _ in shares])
        self._remove_file()

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        for worker, own in zip(self._processes, arguments, strict=True):
            worker.send(CALL + pickle.dumps((method, own)))
        return [worker.receive(self._timeout * _START_ALLOWANCE) for worker in self._processes]

    def _watch(self) -> None:
        """Pipes cannot time out on Windows, so a late worker is killed, which ends the read."""
        interval = min(self._timeout / 4, 0.5)
        while not self._closed.wait(interval):
            for worker in self._processes:
                worker.check(interval)

    def _remove_file(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # Windows refuses while the file is mapped.
                self._file.unlink(missing_ok=True)


class _Process:
    def __init__(self, number: int) -> None:
        self._number = number
        self._patience: float | None = None
        """Seconds left for the reply that is being awaited, if one is."""
        self._hung = False
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, str(os.getpid()), json.dumps(sys.path, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # So that what it starts can be ended with it.
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def send(self, message: bytes) -> None:
        try:
            self._requests.write(message)
            self._requests.flush()
        except OSError:
            pass  # It is dead, which `receive` reports.

    def receive(self, timeout: float) -> Any:
        self._patience = timeout
        kind = self._replies.read(1)
        self._patience = None
        if kind == DONE:
            return None
        if not kind:
            raise EnvError(f"worker {self._number} {self._fate(timeout)}")
        value = pickle.load(self._replies)
        if kind == FAILED:
            raise EnvError(f"worker {self._number}: {value}") if type(value) is EnvError else value
        return value

    def check(self, elapsed: float) -> None:
        """Counts the watchdog's own ticks, so time spent suspended is not held against a worker."""
        patience = self._patience
        if patience is None:
            return
        if self._process.poll() is not None:
            self._kill()  # A child of its own may be holding the pipe open.
        elif patience < 0:
            self._hung = True
            self._kill()
        elif self._patience is patience:
            self._patience = patience - elapsed

    def ask_to_end(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()

    def end(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self._kill()
        self._process.wait()
        self._replies.close()

    def _kill(self) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            if sys.platform == "win32":
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def _fate(self, timeout: float) -> str:
        self.end(time.monotonic() + _SECONDS_TO_CLOSE)
        if self._hung:
            return (
                f"hung: it gave no answer for {timeout:g} s, and was stopped. "
                "If the environment is just slow, raise env.timeout."
            )
        code = self._process.returncode
        cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
        return f"died with exit code {code}{cause}"


def _registrations() -> list[bytes]:
    """What this process has added to Gymnasium's registry, for a factory that calls `make`."""
    pickles = []
    for spec in gymnasium.registry.values():
        if not _home_of(spec.entry_point).startswith("gymnasium.envs."):
            with contextlib.suppress(Exception):  # Most entries have nothing to do with this run.
                pickles.append(cloudpickle.dumps(spec))
    return pickles


def _home_of(entry_point: Any) -> str:
    return str(getattr(entry_point, "__module__", entry_point))


def _pickled(factory: EnvFactory) -> bytes:
    try:
        with factory.configuration.rewound():
            return pickled(factory)
    except Exception as error:
        problem = f"{factory.label} cannot be sent to a worker ({error}). Set it to 0."
        raise SettingError("env.workers", problem) from None
