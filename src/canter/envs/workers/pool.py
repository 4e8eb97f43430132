"""The trainer's side of worker processes: starting, calling, watching and ending them.

Workers are fresh interpreters, not forks, and never import the user's script. So they are safe
beside JAX's threads, and work on every platform, in a notebook and without a `__main__` guard.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import cloudpickle
import gymnasium

from canter.core.errors import EnvError, SettingError
from canter.core.system.processes import kill_group, start_group
from canter.envs.building.copies import pickled
from canter.envs.errors import attempt
from canter.envs.factory import EnvFactory
from canter.envs.workers.process import BUSY, CALL, DONE, FAILED, STEP, Worker

T = TypeVar("T")

_START_ALLOWANCE = 5
"""The timeout of a call other than a step, as a multiple of `env.timeout`."""
_SECONDS_TO_CLOSE = 3
PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from canter.envs.workers.process import main; from {module} import {name}; "
    "main({name}(), int(sys.argv[1]))"
)


class WorkerPool:
    """`size` processes that share out `count` instances of an environment.

    Each process holds one `Worker` of the class `kind`. A call raises the `CanterError` that a
    worker raised. Any other exception becomes an `EnvError` with the user's traceback, and so does
    a worker that dies or outlasts `env.timeout`.
    """

    def __init__(self, kind: type[Worker], factory: EnvFactory, count: int, size: int) -> None:
        self.size, self._timeout = size, factory.settings.timeout
        self.placement = f"in {size} worker{'s' * (size > 1)}"
        self.shares = [range(count * n // size, count * (n + 1) // size) for n in range(size)]
        """For each worker, the numbers of its instances."""
        self._processes: list[WorkerProcess] = []
        self._closed = threading.Event()
        recipe = pickled_factory(factory)
        program = PROGRAM.format(module=kind.__module__, name=kind.__name__)
        try:
            self._processes.extend(WorkerProcess(number, program) for number in range(size))
            threading.Thread(target=self._watch, daemon=True, name="canter-watchdog").start()
            self.call_all("register", registrations())
            self.prepared = self.call("build", {n: (recipe, x) for n, x in enumerate(self.shares)})
            """What each worker's `prepare` has returned."""
        except BaseException:
            self.close()
            raise

    def step(self) -> None:
        """Run every worker's `step` at once, and wait for all of them."""
        for process in self._processes:
            process.send(STEP)
        for process in self._processes:
            process.receive(self._timeout)

    def call(
        self, method: str, arguments: Mapping[int, tuple[object, ...]], *, is_step: bool = False
    ) -> list[Any]:
        """Run a method in several workers at once, and return the results in the same order.

        `arguments` maps the number of each worker that is called to that worker's arguments.
        """
        for number, own in arguments.items():
            self._processes[number].send(CALL + pickle.dumps((method, own)))
        timeout = self._timeout * (1 if is_step else _START_ALLOWANCE)
        return [self._processes[number].receive(timeout) for number in arguments]

    def call_all(self, method: str, *arguments: object) -> None:
        """Run a method in every worker, with the same arguments."""
        self.call(method, dict.fromkeys(range(self.size), arguments))

    def call_first(self, method: str, *arguments: object) -> Any:
        """Run a method in the first worker alone, and return its result."""
        return self.call(method, {0: arguments})[0]

    def close(self) -> None:
        """End the workers. One that has not closed its environments in a few seconds is killed."""
        self._closed.set()
        for process in self._processes:
            process.ask_to_end()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for process in self._processes:
            process.end(deadline)

    def _watch(self) -> None:
        """Run the watchdog thread, which kills a worker whose reply is overdue.

        Reading a pipe cannot time out on Windows, and killing the worker ends the read.
        """
        interval = min(self._timeout / 4, 0.5)
        while not self._closed.wait(interval):
            for process in self._processes:
                process.check(interval)


def in_worker(factory: EnvFactory, function: Callable[[object, EnvFactory], T]) -> T:
    """Return `function(env, factory)` for an instance that a short-lived worker builds."""
    with contextlib.closing(WorkerPool(Worker, factory, 1, 1)) as pool:
        return pool.call_first("inspect", function)


class WorkerProcess:
    """One worker process and its two pipes."""

    def __init__(self, number: int, program: str) -> None:
        self._number = number
        self._patience: float | None = None
        """Seconds left for the reply that is being awaited, if one is."""
        self._hung = False
        self._process = start_group(
            [sys.executable, "-c", program, str(os.getpid()), json.dumps(sys.path, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: bytes) -> None:
        try:
            self._requests.write(message)
            self._requests.flush()
        except (OSError, ValueError):
            pass  # It is dead, which `receive` reports.

    def receive(self, timeout: float) -> Any:
        kind = BUSY
        while kind == BUSY:
            self._patience = timeout
            kind = b"" if self._replies.closed else self._replies.read(1)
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
        """Kill the worker if its reply is overdue. Otherwise count `elapsed` against its timeout.

        If the worker has died, its children are killed. The watchdog counts its own intervals and
        does not read the clock, so that time spent suspended does not count.
        """
        patience = self._patience
        if patience is None:
            return
        if self._process.poll() is not None:
            self.kill()  # A child of its own may be holding the pipe open.
        elif patience < 0:
            self._hung = True
            self.kill()
        elif self._patience is patience:
            self._patience = patience - elapsed

    def ask_to_end(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()
        self._replies.close()  # A worker in the middle of a block notices only this.

    def end(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self.kill()
        self._replies.close()

    def kill(self) -> None:
        """End the worker and all that it has started."""
        with contextlib.suppress(OSError):  # Closing the pipe fails if a request was left in it.
            kill_group(self._process)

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


def registrations() -> list[bytes]:
    """Pickle each spec that this process has added to Gymnasium's registry.

    Workers need them if the user's factory calls `gymnasium.make`.
    """
    pickles = []
    for spec in gymnasium.registry.values():
        if not _home_of(spec.entry_point).startswith("gymnasium.envs."):
            with attempt(f"Pickling {spec.id}"):  # Most entries have nothing to do with this run.
                pickles.append(cloudpickle.dumps(spec))
    return pickles


def _home_of(entry_point: object) -> str:
    return str(getattr(entry_point, "__module__", entry_point))


def pickled_factory(factory: EnvFactory) -> bytes:
    """`factory` as bytes for a worker. Raises a `SettingError` if it cannot be pickled."""
    try:
        with factory.configuration.rewound():
            return pickled(factory)
    except Exception as error:  # An object that cannot be pickled may raise any error.
        problem = f"{factory.label} cannot be sent to a worker ({error}). Set it to 0."
        raise SettingError("env.workers", problem) from error
