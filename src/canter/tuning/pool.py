"""A search's worker processes, as the process that runs the search sees them."""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Self

from canter.core.errors import RunError, UsageError
from canter.envs.building.copies import pickled
from canter.envs.workers.pool import PROGRAM, WorkerProcess, registrations
from canter.envs.workers.process import CALL
from canter.training.interrupts import Interrupts
from canter.tuning.worker import GO_ON, STOP, Progress, TrialWorker

_POLL_SECONDS = 0.25
SECONDS_TO_STOP = 2.0
"""A worker that has not ended its run this long after being told to is killed."""
_MOST_GROWTH = 10**9
"""A worker is replaced once it has gained this many bytes, by leaks or by compiled programs."""
_VARIABLES = {
    # The workers share an accelerator, of whose memory each would otherwise take most.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}
_PROGRAM = f"import os; os.environ.update({_VARIABLES} | dict(os.environ)); " + PROGRAM.format(
    module=TrialWorker.__module__, name=TrialWorker.__name__
)


@dataclass
class _Worker:
    process: WorkerProcess
    is_set_up: bool = False
    first_bytes: int = 0
    """Its memory after its first run."""


@dataclass(eq=False)
class Call:
    """A call of a `TrialWorker` method that is under way, or whose `future` has its result."""

    worker: _Worker
    future: Future[Any] = field(init=False)
    kill_at: float = math.inf

    @property
    def is_stopped(self) -> bool:
        return self.kill_at < math.inf

    def stop(self) -> None:
        self.kill_at = min(self.kill_at, time.monotonic() + SECONDS_TO_STOP)


class Pool:
    """Runs calls side by side, each in a worker process. Workers start when they are first needed.

    As a context manager it defers signals, which `wait` raises, and in the end stops all workers.
    """

    def __init__(self, size: int, factory: object) -> None:
        """`factory` is the function that builds the environment, if no setting names it."""
        try:
            self._set_up = pickled(factory), registrations()
        except Exception as error:  # An object that cannot be pickled may raise any error.
            raise UsageError(
                f"the environment's factory cannot be sent to the trials' processes ({error}). "
                "Open files, connections and locks inside it, and not beside it."
            ) from None
        self.size = size
        self.timeout = math.inf
        """A worker that is silent for this many seconds has hung, and is killed."""
        self.worker_bytes = 0
        """The most memory that a worker has had after a call."""
        self._threads, self._interrupts = ThreadPoolExecutor(size), Interrupts()
        self._calls: list[Call] = []
        self._idle: list[_Worker] = []
        self._started = 0

    def __enter__(self) -> Self:
        self._interrupts.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for call in self._calls:
                call.stop()
            while self._calls:
                self._collect()
            self._threads.shutdown()
            for worker in self._idle:  # It has closed its environments, and has nothing to lose.
                _kill(worker)
        finally:
            self._interrupts.__exit__()

    @property
    def has_room(self) -> bool:
        return len(self._calls) < self.size

    def start(
        self, method: str, *arguments: object, listener: Callable[[Progress], bool] | None = None
    ) -> Call:
        """Begin a call. `listener` gets its progress in another thread, and may return False."""
        if not self._idle:
            self._idle.append(_Worker(WorkerProcess(self._started, _PROGRAM)))
            self._started += 1
        call = Call(self._idle.pop())
        call.future = self._threads.submit(self._serve, call, method, arguments, listener)
        self._calls.append(call)
        return call

    def wait(self) -> list[Call]:
        """Wait briefly, and return the calls that have ended. Raises a signal's exception."""
        ended = self._collect()
        self._interrupts.check()
        return ended

    def _collect(self) -> list[Call]:
        if not self._calls:
            time.sleep(_POLL_SECONDS)
        wait([call.future for call in self._calls], _POLL_SECONDS, FIRST_COMPLETED)
        ended = [call for call in self._calls if call.future.done()]
        self._calls = [call for call in self._calls if call not in ended]
        self._idle += [call.worker for call in ended if call.worker.is_set_up]
        for call in self._calls:
            call.worker.process.check(_POLL_SECONDS)
            if time.monotonic() > call.kill_at:
                call.worker.is_set_up = False
                call.worker.process.kill()
        return ended

    def _serve(
        self,
        call: Call,
        method: str,
        arguments: tuple[object, ...],
        listener: Callable[[Progress], bool] | None,
    ) -> Any:
        """Make one call, in a thread. A worker that cannot be trusted afterwards is ended."""
        worker, is_sound = call.worker, False
        try:
            if not worker.is_set_up:
                self._ask(worker, "set_up", *self._set_up)
                worker.is_set_up = True
            try:
                reply = self._ask(worker, method, *arguments)
                while isinstance(reply, Progress):
                    goes_on = not call.is_stopped and (not listener or listener(reply))
                    worker.process.send(GO_ON if goes_on else STOP)
                    reply = worker.process.receive(self.timeout)
            except (UsageError, RunError):
                is_sound = worker.process.is_alive
                raise
            used = self._ask(worker, "memory")
            self.worker_bytes = max(self.worker_bytes, used)
            worker.first_bytes = worker.first_bytes or used * (method == "train")
            is_sound = not worker.first_bytes or used < worker.first_bytes + _MOST_GROWTH
            return reply
        finally:
            if not is_sound:
                _kill(worker)

    def _ask(self, worker: _Worker, method: str, *arguments: object) -> Any:
        worker.process.send(CALL + pickled((method, arguments)))
        return worker.process.receive(self.timeout)


def _kill(worker: _Worker) -> None:
    worker.is_set_up = False
    worker.process.ask_to_end()
    worker.process.end(time.monotonic())
